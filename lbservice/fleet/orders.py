"""Orders for every node, in one ConfigMap that every instance follows.

Drains are its entries, one for each server and holder. Other orders are annotations, since a node warns of
any entry that is not a drain.

Each order from a command has a stamp: the time in milliseconds, and always above the ConfigMap's last one. A
node reports the latest stamp that it has heard, so that an old report can never pass for an answer.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from lbservice.base.address import Address
from lbservice.base.documents import decode_as, parse_json
from lbservice.base.errors import BadInput
from lbservice.base.text import quoted
from lbservice.config import values
from lbservice.config.fields import Fields
from lbservice.fleet.report import Stamp
from lbservice.fleet.roll import ROLL, RollPulse

T = TypeVar("T")

STAMP = "lbservice/stamp"
FAILBACK = "lbservice/failback"
UNDRAIN = "lbservice/undrain"
FORGET = "lbservice/forget"
# Set by deploy/fleet-rbac.yaml, to tell the nodes that they may report now.
REPORTING = "lbservice/reporting"

_MOST_PROBLEMS = 10


class Metadata(Struct, rename="camel"):
    name: str = ""
    uid: str = ""
    resource_version: str = ""
    annotations: dict[str, str] | None = None


class ConfigMap(Struct):
    metadata: Metadata
    data: dict[str, str] | None = None


@dataclass(frozen=True, slots=True)
class DrainOrder:
    """Times count from when an instance first sees the order, so that no clocks need to agree."""

    server: Address
    timeout: float | None = None
    over: float | None = None
    reason: str = ""
    by: str = ""
    stamp: int = 0
    holder: str = ""
    # For operators only, in a stamp's units: when the closings end, counting its earlier drains.
    deadline: int = 0
    # For operators only: it was given with force, or in spite of a guard.
    forced: bool = False
    # A connection that is never quiet is not closed, but left to the server's own graceful shutdown.
    leave_busy: bool = False


class UndrainOrder(Struct, frozen=True, omit_defaults=True):
    """Only a record, for operators to follow. What lifts a drain is the removal of its entry."""

    stamp: Stamp
    server: str
    by: str = ""


class FailbackOrder(Struct, frozen=True, omit_defaults=True):
    stamp: Stamp
    over: Annotated[float, Meta(ge=0, le=10**9)] = 0.0
    # With none, each node returns to its own first choice.
    server: str | None = None
    by: str = ""
    # A connection that is never quiet stays where it is.
    leave_busy: bool = False


class ForgetOrder(Struct, frozen=True, omit_defaults=True):
    stamp: Stamp
    server: str
    by: str = ""


Order = DrainOrder | UndrainOrder | FailbackOrder | ForgetOrder
Annotation = TypeVar("Annotation", UndrainOrder, FailbackOrder, ForgetOrder)


@dataclass(frozen=True, slots=True)
class Orders:
    # By their keys in the ConfigMap.
    drains: Mapping[str, DrainOrder] = field(default_factory=dict)
    stamp: int = 0
    undrain: UndrainOrder | None = None
    failback: FailbackOrder | None = None
    # The latest few, so that a node that was away hears them all.
    forgets: tuple[ForgetOrder, ...] = ()
    problems: tuple[str, ...] = ()
    expects_reports: bool = False
    exists: bool = False
    # Left out of comparisons, so that a roll's beat is no new order for every node to answer.
    roll: RollPulse | None = field(default=None, compare=False)

    @property
    def drained(self) -> set[str]:
        return {str(order.server) for order in self.drains.values()}

    def holds_on(self, server: object) -> dict[str, DrainOrder]:
        return {key: order for key, order in self.drains.items() if str(order.server) == str(server)}


def collection_path(config_map: str) -> str:
    return f"/api/v1/namespaces/{config_map.partition('/')[0]}/configmaps"


def object_path(config_map: str) -> str:
    return f"{collection_path(config_map)}/{config_map.partition('/')[2]}"


def actor_name(by: str) -> str:
    return f"fleet ({by})" if by else "fleet"


def parse_order(entry: object, key: str = "") -> DrainOrder:
    """A bare address, or a JSON object. An entry that names nobody is held in the name of its key."""
    text = values.text(entry)
    if not text.startswith("{"):
        return DrainOrder(values.address(text), holder=key)
    # Instances of different versions follow the same map.
    fields = Fields(parse_json(text, "it"), DrainOrder.__match_args__, foreign=True)
    by, stamp = fields.get("by", values.reason, ""), partial(decode_as, kind=Stamp)
    return DrainOrder(
        fields.need("server", values.address),
        # Commands write any number of seconds here, and an entry that is refused would drain nothing.
        fields.get("timeout", values.seconds_in, None),
        fields.get("over", values.seconds_in, None),
        fields.get("reason", values.reason, ""),
        by,
        fields.get("stamp", stamp, 0),
        fields.get("holder", values.reason, by or key),
        fields.get("deadline", stamp, 0),
        fields.get("forced", values.boolean, False),
        fields.get("leave_busy", values.boolean, False),
    )


class OrderReader:
    """An entry that is spoilt in an edit keeps its earlier meaning, so that a typo lifts no drain."""

    def __init__(self, understood: Mapping[str, str] | None = None) -> None:
        # The text that each entry had when it was last understood.
        self.understood = dict(understood or {})

    def read(self, config_map: ConfigMap | None) -> Orders:
        entries = (config_map and config_map.data) or {}
        annotations = (config_map and config_map.metadata.annotations) or {}
        if len(entries) > values.MAX_SERVERS:
            raise BadInput(f"more than the limit of {values.MAX_SERVERS} entries")
        problems = []
        self.understood = {key: text for key, text in self.understood.items() if key in entries}
        for key, text in entries.items():
            try:
                parse_order(text)
                self.understood[key] = text
            except BadInput as error:
                problems.append(f"the fleet entry {quoted(key)} is not understood: {error}")

        def annotation(key: str, read: Callable[[object], T]) -> T | None:
            try:
                return read(parse_json(annotations[key], "it")) if key in annotations else None
            except BadInput as error:
                problems.append(f"the fleet annotation {quoted(key)} is not understood: {error}")
                return None

        return Orders(
            drains={key: parse_order(text, key) for key, text in self.understood.items()},
            stamp=annotation(STAMP, partial(decode_as, kind=Stamp)) or 0,
            undrain=annotation(UNDRAIN, lambda found: _checked(decode_as(found, UndrainOrder))),
            failback=annotation(FAILBACK, lambda found: _checked(decode_as(found, FailbackOrder))),
            forgets=annotation(
                FORGET, lambda found: tuple(map(_checked, decode_as(found, list[ForgetOrder])))
            )
            or (),
            problems=tuple(problems[:_MOST_PROBLEMS]),
            expects_reports=REPORTING in annotations,
            exists=config_map is not None,
            roll=_pulse(annotations.get(ROLL, "")),
        )


def _pulse(record: str) -> RollPulse | None:
    """None if there is no record. One that is spoilt is for the operators' commands to complain of."""
    with suppress(BadInput):
        return decode_as(parse_json(record, "it"), RollPulse)
    return None


def _checked(order: Annotation) -> Annotation:
    server = None if order.server is None else str(values.address(order.server))
    return replace(order, server=server, by=values.reason(order.by) if order.by else "")
