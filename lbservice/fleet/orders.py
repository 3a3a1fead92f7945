"""Orders for every node, in one ConfigMap that every instance follows.

Drains are its entries. Other orders are annotations, which the first release does not read.

Each order from a command has a stamp: the time in milliseconds, and always above the ConfigMap's last one. A
node reports the latest stamp that it has heard, so that an old report can never pass for an answer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from msgspec import Meta, Struct
from msgspec.structs import replace

from lbservice.base.address import Address
from lbservice.base.errors import BadInput
from lbservice.base.text import quoted
from lbservice.config import values
from lbservice.config.fields import Fields, parse_json
from lbservice.discovery.asker import shaped
from lbservice.fleet.report import Stamp

T = TypeVar("T")

STAMP = "lbservice/stamp"
FAILBACK = "lbservice/failback"
UNDRAIN = "lbservice/undrain"
# Set by deploy/fleet-rbac.yaml, to tell the nodes that they may report now.
REPORTING = "lbservice/reporting"

_DRAIN_KEYS = ["server", "timeout", "over", "reason", "by", "stamp"]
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


Order = DrainOrder | UndrainOrder | FailbackOrder


@dataclass(frozen=True, slots=True)
class Orders:
    # By their keys in the ConfigMap.
    drains: Mapping[str, DrainOrder] = field(default_factory=dict)
    stamp: int = 0
    undrain: UndrainOrder | None = None
    failback: FailbackOrder | None = None
    problems: tuple[str, ...] = ()
    expects_reports: bool = False
    exists: bool = False

    @property
    def drained(self) -> set[str]:
        return {str(order.server) for order in self.drains.values()}


def collection_path(config_map: str) -> str:
    return f"/api/v1/namespaces/{config_map.partition('/')[0]}/configmaps"


def object_path(config_map: str) -> str:
    return f"{collection_path(config_map)}/{config_map.partition('/')[2]}"


def actor_name(by: str) -> str:
    return f"fleet ({by})" if by else "fleet"


def parse_order(entry: object) -> DrainOrder:
    """A bare address, or a JSON object."""
    text = values.text(entry)
    if not text.startswith("{"):
        return DrainOrder(values.address(text))
    # Instances of different versions follow the same map.
    fields = Fields(parse_json(text, "it"), _DRAIN_KEYS, foreign=True)
    return DrainOrder(
        fields.need("server", values.address),
        fields.get("timeout", values.duration, None),
        fields.get("over", values.duration, None),
        fields.get("reason", values.reason, ""),
        fields.get("by", values.reason, ""),
        fields.get("stamp", lambda value: shaped(value, Stamp), 0),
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

        def annotation(key: str, kind: type[T]) -> T | None:
            try:
                return _parse_annotation(annotations[key], kind) if key in annotations else None
            except BadInput as error:
                problems.append(f"the fleet annotation {quoted(key)} is not understood: {error}")
                return None

        return Orders(
            drains={key: parse_order(text) for key, text in self.understood.items()},
            stamp=annotation(STAMP, Stamp) or 0,
            undrain=annotation(UNDRAIN, UndrainOrder),
            failback=annotation(FAILBACK, FailbackOrder),
            problems=tuple(problems[:_MOST_PROBLEMS]),
            expects_reports=REPORTING in annotations,
            exists=config_map is not None,
        )


def _parse_annotation(text: str, kind: type[T]) -> T:
    order = shaped(parse_json(text, "it"), kind)
    if not isinstance(order, UndrainOrder | FailbackOrder):
        return order
    server = None if order.server is None else str(values.address(order.server))
    return replace(order, server=server, by=values.reason(order.by) if order.by else "")
