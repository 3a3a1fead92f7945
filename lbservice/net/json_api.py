"""Requests to the JSON APIs of Kubernetes and etcd. An answer that cannot be used is raised as a Fault."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from lbservice.base.documents import decode_as, parse_json
from lbservice.base.errors import BadInput
from lbservice.base.outcome import Cause, Fault, Outcome
from lbservice.base.text import printable
from lbservice.net.http import HttpClient, Response

T = TypeVar("T")

LARGEST_ANSWER = 2 * 1024 * 1024
_LONGEST_RETRY_AFTER = 600


class HttpFault(Fault):
    """An answer with a status that we cannot use. ``retry_after`` is the wait that a 429 asks for."""

    def __init__(self, status: int, message: str, retry_after: int = 0) -> None:
        cause = Cause.FORBIDDEN if status in (401, 403) else None
        super().__init__(Outcome.ERROR, f"HTTP {status}: {printable(message.strip())}", cause)
        self.status, self.retry_after = status, retry_after


class Status(msgspec.Struct):
    """The body of an error, as Kubernetes and etcd both write it."""

    message: str = ""
    code: int = 0


def fault_in(response: Response) -> HttpFault:
    if response.status == 429:
        header = response.headers.get(b"retry-after", b"").strip()
        seconds = min(int(header[:9]), _LONGEST_RETRY_AFTER) if header.isdigit() else 1
        return HttpFault(429, f"asked to wait {seconds} s", seconds)
    message = ""
    with suppress(BadInput):
        message = decode_as(parse_json(response.body, "it"), Status).message
    return HttpFault(response.status, message or response.body[:200].decode(errors="replace"))


async def fetch_json(client: HttpClient, path: str, read: Callable[[Any], T], body: bytes | None = None) -> T:
    response = await client.fetch("GET" if body is None else "POST", path, LARGEST_ANSWER, body)
    if response.status != 200:
        raise fault_in(response)
    try:
        return read(parse_json(response.body, "it"))
    except BadInput as error:
        raise not_understood("it is too large" if response.truncated else error) from None


def not_understood(why: object) -> Fault:
    return Fault(Outcome.ERROR, f"its answer is not understood: {why}")
