"""The API's JSON documents, apart from those of pools and servers, which are their snapshots."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct, field

from lbservice.admin.server import Request
from lbservice.base.text import rfc3339
from lbservice.registry.events import Kind
from lbservice.reporting.snapshot import PoolSnapshot, StateName, Time
from lbservice.store.records import Record


class Error(Struct):
    error: str


class Pools(Struct):
    pools: list[PoolSnapshot]


class Event(Struct, omit_defaults=True):
    id: int
    time: Time
    pool: str
    server: str
    kind: Annotated[str, Meta(extra_json_schema={"enum": list(Kind)})]
    reason: str
    detail: str
    previous: StateName | None = field(default=None, name="from")
    to: StateName | None = None
    count: int | None = None
    actor: str | None = None

    @classmethod
    def of(cls, r: Record) -> "Event":
        states = (r.previous, r.state) if r.kind == Kind.TRANSITION else (None, None)
        return cls(
            r.id,
            Time(r.time),
            r.pool,
            r.server,
            r.kind,
            r.reason,
            r.detail,
            *states,
            r.closed,
            r.actor or None,
        )


class History(Struct):
    events: list[Event]
    next: int | None


class LoginLink(Struct):
    url: str


def encode(document: object) -> bytes:
    # Time is the only type in a document that msgspec does not know.
    return msgspec.json.format(msgspec.json.encode(document, enc_hook=rfc3339), indent=0)


def answer(request: Request, document: object) -> bytes:
    body = encode(document) + b"\n"
    request.setHeader("Content-Type", "application/json")
    request.setHeader("Content-Length", str(len(body)))
    return body
