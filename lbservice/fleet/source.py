"""Follows the fleet's ConfigMap."""

from collections.abc import Callable

from lbservice.base.text import plural
from lbservice.discovery.follower import Follower
from lbservice.discovery.sources import Source, SourceContext
from lbservice.discovery.watch import Watcher
from lbservice.fleet.orders import FleetOrder, collection_path, entries_in, read_orders


class FleetSource(Source):
    def __init__(
        self, context: SourceContext, config_map: str, on_orders: Callable[[list[FleetOrder]], None]
    ) -> None:
        super().__init__(context, "fleet drains")
        self._config_map = config_map
        self._on_orders = on_orders
        self._orders: dict[str, FleetOrder] = {}
        self._problems: list[str] = []
        # With this selector, RBAC can limit list and watch to the one name.
        path = f"{collection_path(config_map)}?fieldSelector=metadata.name%3D{config_map.partition('/')[2]}"
        self._watcher = Watcher(context.clock, self._asker, path, self._report, entries_in)
        self._follower = Follower(self.health, self._watcher.follow)

    @property
    def warnings(self) -> list[str]:
        return [*super().warnings, *self._problems]

    def _report(self, config_maps: list[dict[str, object]]) -> None:
        orders, problems = read_orders(config_maps[0] if config_maps else {})
        # An entry that is spoilt in an edit keeps its earlier meaning, so that a typo lifts no drain.
        self._orders = orders = orders | {key: self._orders[key] for key in problems.keys() & self._orders}
        known, self._problems = self._problems, list(problems.values())[:10]
        for problem in self._problems:
            if problem not in known:
                self._context.log.warning(problem)
        self.health.succeeded(f"{plural(len(orders), 'drain')}, watching the ConfigMap {self._config_map}")
        self._on_orders(list(orders.values()))
