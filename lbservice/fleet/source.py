"""Follows the fleet's ConfigMap."""

from collections.abc import Callable
from functools import partial

from lbservice.base.documents import decode_as
from lbservice.base.text import plural
from lbservice.discovery.follower import Follower
from lbservice.discovery.sources import Source, SourceContext
from lbservice.discovery.watch import Watcher
from lbservice.fleet.orders import ConfigMap, OrderReader, Orders, collection_path


class FleetSource(Source):
    """``reader`` may outlive it, since a source is made anew whenever the credentials change."""

    def __init__(
        self,
        context: SourceContext,
        config_map: str,
        on_orders: Callable[[Orders], None],
        reader: OrderReader | None = None,
        more_warnings: Callable[[], list[str]] = list,
    ) -> None:
        super().__init__(context, "fleet drains")
        self._config_map = config_map
        self._on_orders = on_orders
        self._reader = reader or OrderReader()
        self._more_warnings = more_warnings
        self._problems: tuple[str, ...] = ()
        # With this selector, RBAC can limit list and watch to the one name.
        path = f"{collection_path(config_map)}?fieldSelector=metadata.name%3D{config_map.partition('/')[2]}"
        self._watcher = Watcher(
            context.clock, self._asker, path, self._report, partial(decode_as, kind=ConfigMap)
        )
        self._follower = Follower(self.health, self._watcher.follow)

    @property
    def warnings(self) -> list[str]:
        return [*super().warnings, *self._problems, *self._more_warnings()]

    def _report(self, config_maps: list[ConfigMap]) -> None:
        orders = self._reader.read(config_maps[0] if config_maps else None)
        for problem in orders.problems:
            if problem not in self._problems:
                self._context.log.warning(problem)
        self._problems = orders.problems
        drains = plural(len(orders.drains), "drain")
        self.health.succeeded(f"{drains}, watching the ConfigMap {self._config_map}")
        self._on_orders(orders)
