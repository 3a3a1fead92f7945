"""The API's JSON documents, apart from those of pools and servers, which are their snapshots."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from lbservice.admin.server import Request
from lbservice.base.text import printable, rfc3339
from lbservice.net.tunnel import OutboundProxy
from lbservice.registry import Kind
from lbservice.reporting.snapshot import IncidentSnapshot, PoolSnapshot, ServerSnapshot, StateName, Time
from lbservice.store.records import KINDS, Record


class Error(Struct):
    """The answer to a request that failed."""

    error: Annotated[str, Meta(description="What went wrong, in words.")]


class Pools(Struct):
    """All the pools of this lbservice."""

    pools: Annotated[list[PoolSnapshot], Meta(description="One entry for each pool.")]


class ChangedPools(Pools):
    """All the pools, after a reload."""

    changed: Annotated[
        bool, Meta(description="False if the request changed nothing, as when it is repeated.")
    ]


class ChangedPool(PoolSnapshot, frozen=True, kw_only=True):
    """A pool, after a change."""

    changed: Annotated[
        bool, Meta(description="False if the request changed nothing, as when it is repeated.")
    ]


class ChangedServer(ServerSnapshot, frozen=True, kw_only=True):
    """A server, after a change."""

    changed: Annotated[
        bool, Meta(description="False if the request changed nothing, as when it is repeated.")
    ]


class Event(Struct, omit_defaults=True):
    """One entry of the history. The fields that do not apply to its kind are left out."""

    id: Annotated[int, Meta(description="The event's number. Later events have higher numbers.")]
    time: Annotated[Time, Meta(description="When it happened.")]
    pool: Annotated[str, Meta(description="The pool's name.")]
    server: Annotated[
        str, Meta(description="The server, as host:port. Empty if the event concerns the whole pool.")
    ]
    kind: Annotated[
        str,
        Meta(
            description="What happened. The manual's page on the history explains each kind.",
            extra_json_schema={"enum": list(KINDS)},
        ),
    ]
    reason: Annotated[str, Meta(description="Why it happened, in a few words. It may be empty.")]
    detail: Annotated[str, Meta(description="More about it, in words. It may be empty.")]
    previous: Annotated[
        StateName | None, Meta(description="For a transition, the server's state before it.")
    ] = field(default=None, name="from")
    to: Annotated[StateName | None, Meta(description="For a transition, the server's state after it.")] = None
    count: Annotated[
        int | None, Meta(description="How many connections were closed, lost, rescued or the like.")
    ] = None
    actor: Annotated[str | None, Meta(description="Who gave the order that caused the event.")] = None
    cause: Annotated[str | None, Meta(description="How a check or a dial failed, such as timeout.")] = None
    began: Annotated[
        Time | None,
        Meta(description="When the trouble began. For a gradual closing of connections, when that began."),
    ] = None

    @classmethod
    def of(cls, record: Record) -> "Event":
        moved = record.kind == Kind.TRANSITION
        return cls(
            record.id,
            Time(record.time),
            record.pool,
            record.server,
            record.kind,
            record.reason,
            record.detail,
            previous=record.previous if moved else None,
            to=record.state if moved else None,
            count=record.closed,
            actor=record.actor or None,
            cause=record.cause,
            began=None if record.began is None else Time(record.began),
        )


class Incidents(Struct):
    """One page of a pool's incidents."""

    incidents: Annotated[list[IncidentSnapshot], Meta(description="The incidents, newest first.")]
    next: Annotated[
        int | None, Meta(description="To get the next page, give this as `before`. Null on the last page.")
    ]


class History(Struct):
    """One page of the history."""

    events: Annotated[list[Event], Meta(description="The events, newest first.")]
    next: Annotated[
        int | None, Meta(description="To get the next page, give this as `before`. Null on the last page.")
    ]


class LoginLink(Struct):
    """A way to log a browser in without typing the token."""

    url: Annotated[str, Meta(description="The link. It works once, within ten minutes.")]


def plain_settings(value: Any) -> Any:
    """Settings name the files that hold secrets. The only secret in them is a proxy's login."""
    if isinstance(value, OutboundProxy):
        return "set; not shown, since it may hold a login"
    if dataclasses.is_dataclass(value):
        value = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.repr}
    if isinstance(value, Mapping):
        return {str(key): plain_settings(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return list(map(plain_settings, value))
    return value if isinstance(value, bool | int | float | None) else printable(str(value), 1000)


def encode(document: object) -> bytes:
    # Time is the only type in a document that msgspec does not know.
    return msgspec.json.format(msgspec.json.encode(document, enc_hook=rfc3339), indent=0)


def answer(request: Request, document: object) -> bytes:
    body = encode(document) + b"\n"
    request.setHeader("Content-Type", "application/json")
    request.setHeader("Content-Length", str(len(body)))
    return body
