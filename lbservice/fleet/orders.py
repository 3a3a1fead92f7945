"""Fleet-wide drains: the entries of one ConfigMap, which every instance follows."""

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


def watch_path(config_map: str) -> str:
    # With this selector, RBAC can limit list and watch to the one name.
    return f"{collection_path(config_map)}?fieldSelector=metadata.name%3D{config_map.partition('/')[2]}"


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


class FleetOrders:
    """An entry that is spoilt in an edit keeps its earlier meaning, so that a typo lifts no drain."""

    def __init__(self) -> None:
        self._orders: dict[str, FleetOrder] = {}
        self.problems: list[str] = []

    def read(self, config_maps: list[dict[str, object]]) -> list[FleetOrder]:
        data = config_maps[0] if config_maps else {}
        if len(data) > values.MAX_SERVERS:
            raise BadInput(f"more than the limit of {values.MAX_SERVERS} entries")
        orders, problems = {}, []
        for key, entry in data.items():
            try:
                orders[key] = parse_order(entry)
            except BadInput as error:
                problems.append(f"the fleet entry {quoted(key)} is not understood: {error}")
                if key in self._orders:
                    orders[key] = self._orders[key]
        self._orders, self.problems = orders, problems[:10]
        return list(orders.values())
