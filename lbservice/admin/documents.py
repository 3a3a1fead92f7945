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
    error: str


class Pools(Struct):
    pools: list[PoolSnapshot]


class ChangedPools(Pools):
    changed: bool


class ChangedPool(PoolSnapshot, frozen=True, kw_only=True):
    changed: bool


class ChangedServer(ServerSnapshot, frozen=True, kw_only=True):
    changed: bool


class Event(Struct, omit_defaults=True):
    """One entry of the history. Its server is empty if it concerns the whole pool."""

    id: int
    time: Time
    pool: str
    server: str
    kind: Annotated[str, Meta(extra_json_schema={"enum": list(KINDS)})]
    reason: str
    detail: str
    previous: StateName | None = field(default=None, name="from")
    to: StateName | None = None
    count: int | None = None
    actor: str | None = None
    cause: Annotated[str | None, Meta(description="How a check or a dial failed, such as timeout.")] = None
    began: Annotated[
        Time | None, Meta(description="When the trouble began, or the gradual closing of connections.")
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
    incidents: list[IncidentSnapshot]
    next: int | None


class History(Struct):
    events: list[Event]
    next: int | None


class LoginLink(Struct):
    url: str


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
