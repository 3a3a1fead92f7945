"""etcd's voting members."""

from typing import Any

from lbservice.base.address import Address, is_loopback, is_wildcard, parse_address

MEMBER_LIST = "/v3/cluster/member/list"


def servers_in_members(answer: Any, scheme: str) -> list[Address]:
    """One address for each member, so that draining it drains the member."""
    servers = []
    for member in answer["members"]:
        # A member has no name until it has started, and a learner rejects real requests.
        if member.get("isLearner") or not member.get("name"):
            continue
        urls = [url for url in member.get("clientURLs") or [] if url.startswith(("http://", "https://"))]
        ranked = sorted(
            (not url.startswith(f"{scheme}://"), is_loopback(address.host), place, address)
            for place, url in enumerate(urls)
            if not is_wildcard((address := parse_address(url)).host)
        )
        servers += [entry[-1] for entry in ranked[:1]]
    return servers
