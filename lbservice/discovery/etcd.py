"""etcd's voting members."""

from msgspec import Struct, field

from lbservice.base.address import Address, is_loopback, is_wildcard, parse_address
from lbservice.base.documents import decode_as
from lbservice.base.errors import BadInput
from lbservice.base.outcome import Cause, Fault
from lbservice.net import grpc
from lbservice.net.http import HttpClient
from lbservice.net.json_api import HttpFault, fetch_json, not_understood

MEMBER_LIST = "/v3/cluster/member/list"
_MEMBER_LIST_CALL = "/etcdserverpb.Cluster/MemberList"
_LARGEST_MESSAGE = 64 * 1024
# Field numbers in etcd's rpc.proto.
_MEMBERS, _NAME, _CLIENT_URLS, _IS_LEARNER = 2, 2, 4, 5


class _Member(Struct, rename="camel"):
    name: str | None = None
    is_learner: bool = False
    urls: list[str] | None = field(default=None, name="clientURLs")


class _MemberList(Struct):
    members: list[_Member]


class MemberQuestion:
    """Asks the HTTP gateway, or gRPC where that fails, and starts with whichever worked last."""

    def __init__(self) -> None:
        self._ways = [_through_gateway, _through_grpc]

    async def __call__(self, client: HttpClient) -> list[Address]:
        scheme = "https" if client.access.tls else "http"
        try:
            return await self._ways[0](client, scheme)
        except Fault as first:
            try:
                servers = await self._ways[1](client, scheme)
            except Fault as second:
                if isinstance(first, HttpFault):
                    first.detail += f"; over gRPC: {second.detail}"
                    first.cause = Cause.FORBIDDEN if second.cause is Cause.FORBIDDEN else first.cause
                raise first from None
        self._ways.reverse()
        return servers


async def _through_gateway(client: HttpClient, scheme: str) -> list[Address]:
    return await fetch_json(client, MEMBER_LIST, lambda answer: servers_in_members(answer, scheme), b"{}")


async def _through_grpc(client: HttpClient, scheme: str) -> list[Address]:
    message = await grpc.call(client, _MEMBER_LIST_CALL, _LARGEST_MESSAGE)
    try:
        return servers_in_message(message, scheme)
    except BadInput as error:
        raise not_understood(error) from None


def servers_in_message(message: bytes, scheme: str) -> list[Address]:
    members = [
        _Member(
            b"".join(fields[_NAME]).decode(errors="replace"),
            grpc.is_true(fields[_IS_LEARNER]),
            [url.decode(errors="replace") for url in fields[_CLIENT_URLS]],
        )
        for fields in map(grpc.fields_of, grpc.fields_of(message)[_MEMBERS])
    ]
    return _servers_among(members, scheme)


def servers_in_members(answer: object, scheme: str) -> list[Address]:
    return _servers_among(decode_as(answer, _MemberList).members, scheme)


def _servers_among(members: list[_Member], scheme: str) -> list[Address]:
    """One address for each member, so that draining it drains the member."""
    servers = []
    for member in members:
        # A member has no name until it has started, and a learner rejects real requests.
        if member.name and not member.is_learner:
            urls = [url for url in member.urls or [] if url.startswith(("http://", "https://"))]
            urls.sort(
                key=lambda url: (not url.startswith(f"{scheme}:"), is_loopback(parse_address(url).host))
            )
            servers += [address for address in map(parse_address, urls) if not is_wildcard(address.host)][:1]
    return servers
