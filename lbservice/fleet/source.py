"""Follows the fleet's ConfigMap."""

from collections.abc import Callable
from typing import Any

from lbservice.base.text import plural
from lbservice.discovery.follower import Follower
from lbservice.discovery.sources import Source, SourceContext
from lbservice.discovery.watch import Watcher
from lbservice.fleet.orders import FleetOrder, FleetOrders, entries_in, watch_path


class FleetSource(Source):
    def __init__(
        self, context: SourceContext, config_map: str, on_orders: Callable[[list[FleetOrder]], None]
    ) -> None:
        super().__init__(context, "fleet drains")
        self._config_map = config_map
        self._on_orders = on_orders
        self._orders = FleetOrders()
        self._watcher = Watcher(context.clock, self._asker, watch_path(config_map), self._report, entries_in)
        self._follower = Follower(self.health, self._watcher.follow)

    @property
    def warnings(self) -> list[str]:
        return [*super().warnings, *self._orders.problems]

    def _report(self, config_maps: list[Any]) -> None:
        known = self._orders.problems
        orders = self._orders.read(config_maps)
        for problem in self._orders.problems:
            if problem not in known:
                self._context.log.warning(problem)
        self.health.succeeded(f"{plural(len(orders), 'drain')}, watching the ConfigMap {self._config_map}")
        self._on_orders(orders)
