"""etcd's voting members."""

from msgspec import Struct, field

from lbservice.base.address import Address, is_loopback, is_wildcard, parse_address
from lbservice.discovery.asker import shaped

MEMBER_LIST = "/v3/cluster/member/list"


class _Member(Struct, rename="camel"):
    name: str | None = None
    is_learner: bool = False
    urls: list[str] | None = field(default=None, name="clientURLs")


class _MemberList(Struct):
    members: list[_Member]


def servers_in_members(answer: object, scheme: str) -> list[Address]:
    """One address for each member, so that draining it drains the member."""
    servers = []
    for member in shaped(answer, _MemberList).members:
        # A member has no name until it has started, and a learner rejects real requests.
        if member.name and not member.is_learner:
            urls = [url for url in member.urls or [] if url.startswith(("http://", "https://"))]
            urls.sort(
                key=lambda url: (not url.startswith(f"{scheme}:"), is_loopback(parse_address(url).host))
            )
            servers += [address for address in map(parse_address, urls) if not is_wildcard(address.host)][:1]
    return servers
