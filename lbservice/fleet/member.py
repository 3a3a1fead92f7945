"""One pool's part in the fleet: it follows the orders, and passes them to the registry."""

import random

from lbservice.base.address import Address
from lbservice.base.clock import WallClock
from lbservice.config.credentials import Credentials, connection_inputs
from lbservice.config.settings import PoolSettings
from lbservice.discovery.sources import SourceContext
from lbservice.fleet.orders import FleetOrder
from lbservice.fleet.source import FleetSource
from lbservice.registry.drains import merge
from lbservice.registry.registry import Registry
from lbservice.registry.server import Drain
from lbservice.store.records import dump_drains
from lbservice.store.store import Store


class FleetMember:
    def __init__(
        self,
        context: SourceContext,
        registry: Registry,
        store: Store,
        wall: WallClock,
        snapshot: object = None,
    ) -> None:
        self.source: FleetSource | None = None
        self._context = context
        self._registry = registry
        self._store = store
        self._wall = wall
        self._inputs: object = None

    def configure(self, pool: PoolSettings, credentials: Credentials) -> None:
        self._pool = pool
        inputs = (connection_inputs(pool, credentials), pool.fleet)
        if inputs == self._inputs:
            return
        self._inputs = inputs
        self.stop()
        if not pool.fleet:
            self._obey([])
        elif not credentials.waiting:
            self.source = FleetSource(self._context, pool.fleet, self._obey)

    def stop(self) -> None:
        if self.source is not None:
            self.source.stop()
            self.source = None

    def _obey(self, orders: list[FleetOrder]) -> None:
        now = self._context.clock.seconds()
        drains: dict[Address, Drain] = {}
        for order in orders:
            usual = max(self._pool.drain_timeout, order.over or 0)
            timeout = usual if order.timeout is None else order.timeout
            over = timeout if order.over is None else min(order.over, timeout)
            actor = f"fleet ({order.by})" if order.by else "fleet"
            drain = Drain(now, now + timeout, over, order.reason, actor, True, 1 - random.random())
            drains[order.server] = merge(drains.get(order.server), drain)
        before = self._registry.drains.fleet
        self._registry.set_fleet_drains(drains, now)
        if (after := self._registry.drains.fleet) != before:
            self._store.save_soon(self._pool.name, "fleet", dump_drains(after, self._wall))
