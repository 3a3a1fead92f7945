"""Fleet-wide drains: the entries of one ConfigMap, which every instance follows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lbservice.base.address import Address
from lbservice.base.errors import BadInput
from lbservice.base.text import quoted
from lbservice.config import values
from lbservice.config.fields import Fields, parse_json
from lbservice.discovery.asker import shaped

_KEYS = ["server", "timeout", "over", "reason", "by"]


@dataclass(frozen=True, slots=True)
class FleetOrder:
    """Times count from when an instance first sees the order, so that no clocks need to agree."""

    server: Address
    timeout: float | None = None
    over: float | None = None
    reason: str = ""
    by: str = ""


def collection_path(config_map: str) -> str:
    return f"/api/v1/namespaces/{config_map.partition('/')[0]}/configmaps"


def parse_order(entry: object) -> FleetOrder:
    """A bare address, or a JSON object."""
    text = values.text(entry)
    if not text.startswith("{"):
        return FleetOrder(values.address(text))
    # Instances of different versions follow the same map.
    fields = Fields(parse_json(text, "it"), _KEYS, foreign=True)
    return FleetOrder(
        fields.need("server", values.address),
        fields.get("timeout", values.duration, None),
        fields.get("over", values.duration, None),
        fields.get("reason", values.reason, ""),
        fields.get("by", values.reason, ""),
    )


def entries_in(config_map: Any) -> dict[str, object]:
    return shaped(config_map.get("data") or {}, dict[str, object])


def read_orders(entries: Mapping[str, object]) -> tuple[dict[str, FleetOrder], dict[str, str]]:
    """The orders, and what is wrong with the other entries. Both are by key."""
    if len(entries) > values.MAX_SERVERS:
        raise BadInput(f"more than the limit of {values.MAX_SERVERS} entries")
    orders, problems = {}, {}
    for key, entry in entries.items():
        try:
            orders[key] = parse_order(entry)
        except BadInput as error:
            problems[key] = f"the fleet entry {quoted(key)} is not understood: {error}"
    return orders, problems
