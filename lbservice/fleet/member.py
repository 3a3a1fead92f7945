"""One pool's part in the fleet: it follows the orders, passes them to the registry, and reports back."""

import random
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lbservice.base.address import Address
from lbservice.base.clock import WallClock
from lbservice.base.errors import BadInput
from lbservice.config.credentials import Credentials, connection_inputs
from lbservice.config.settings import PoolSettings
from lbservice.discovery.asker import Asker, shaped
from lbservice.discovery.sources import SourceContext
from lbservice.fleet.describe import describe
from lbservice.fleet.failback import Failback
from lbservice.fleet.mailbox import Mailbox
from lbservice.fleet.orders import OrderReader, Orders, actor_name, parse_order
from lbservice.fleet.report import FailbackReport, Report, Step
from lbservice.fleet.reporter import Reporter
from lbservice.fleet.source import FleetSource
from lbservice.registry.drains import merge
from lbservice.registry.registry import Registry
from lbservice.registry.server import Drain
from lbservice.reporting.snapshot import PoolSnapshot
from lbservice.store.records import dump_drains
from lbservice.store.store import Store

_MEMORY = "fleet orders"


class _Memory(Struct, frozen=True):
    """What a restart must not forget about the ConfigMap that was followed."""

    config_map: str
    understood: dict[str, str]
    failback: FailbackReport | None


class FleetMember:
    def __init__(
        self,
        context: SourceContext,
        registry: Registry,
        store: Store,
        wall: WallClock,
        snapshot: Callable[[], PoolSnapshot],
    ) -> None:
        self.source: FleetSource | None = None
        self._context = context
        self._registry = registry
        self._store = store
        self._wall = wall
        self._snapshot = snapshot
        self._inputs: object = None
        self._asker = Asker(context.clock, context.servers)
        self._config_map: str | None = None
        self._reader = OrderReader()
        self._orders: Orders | None = None
        self._memory: _Memory | None = None
        self._reporter: Reporter | None = None
        self._failback: Failback | None = None

    def configure(self, pool: PoolSettings, credentials: Credentials) -> None:
        self._pool = pool
        inputs = (connection_inputs(pool, credentials), pool.fleet)
        if inputs == self._inputs:
            return
        self._inputs = inputs
        if pool.fleet != self._config_map:
            self.stop()
            self._config_map, self._memory = pool.fleet, self._recall()
            self._reader = OrderReader(self._memory.understood if self._memory else {})
        if not pool.fleet:
            self._set_drains(Orders())
            self._remember(None)
        elif credentials.waiting:
            self.stop()
        else:
            self._connect(pool.fleet)

    def stop(self) -> None:
        for part in (self._reporter, self._failback, self.source):
            if part is not None:
                part.stop()
        self._reporter = self._failback = self.source = self._orders = None
        self._asker.close()

    def _connect(self, config_map: str) -> None:
        """With new credentials, only the connections are made anew."""
        context, mailbox = self._context, Mailbox(self._asker.send, lambda: self._snapshot().node)
        reporter = self._reporter or Reporter(context.clock, self._wall, context.log, mailbox, self._describe)
        reporter.use(mailbox)
        self._asker.close()
        if self.source is not None:
            self.source.stop()
        self._reporter = reporter
        self.source = FleetSource(context, config_map, self._obey, self._reader, lambda: reporter.warnings)

    def _obey(self, orders: Orders) -> None:
        assert self._config_map and self._reporter
        self._set_drains(orders)
        self._remember(_Memory(self._config_map, dict(self._reader.understood), self._take_failback(orders)))
        if orders != self._orders:
            self._orders = orders
            self._reporter.orders_changed(orders.expects_reports)

    def _set_drains(self, orders: Orders) -> None:
        now = self._context.clock.seconds()
        drains: dict[Address, Drain] = {}
        for order in orders.drains.values():
            usual = max(self._pool.drain_timeout, order.over or 0)
            timeout = usual if order.timeout is None else order.timeout
            over = timeout if order.over is None else min(order.over, timeout)
            drain = Drain(
                now, now + timeout, over, order.reason, actor_name(order.by), True, 1 - random.random()
            )
            drains[order.server] = merge(drains.get(order.server), drain)
        before = self._registry.drains.fleet
        self._registry.set_fleet_drains(drains, now)
        if (after := self._registry.drains.fleet) != before:
            self._store.save_soon(self._pool.name, "fleet", dump_drains(after, self._wall))

    def _take_failback(self, orders: Orders) -> FailbackReport | None:
        """Starts a failback that is new. Returns the answer to give about it after a restart."""
        order, last = orders.failback, self._memory.failback if self._memory else None
        if order is None or (last and last.stamp == order.stamp):
            return last
        # With no memory of the ConfigMap, this node is newer than the order, which may be months old.
        if self._memory is None:
            return FailbackReport(order.stamp, Step.DONE)
        if self._failback is not None:
            self._failback.stop()
        self._failback = Failback(
            self._context.clock, self._registry, self._snapshot, order, self._failback_ended
        )
        return FailbackReport(order.stamp, Step.SET_ASIDE, "lbservice restarted before it had finished")

    def _failback_ended(self, outcome: FailbackReport) -> None:
        assert self._memory is not None
        self._failback = None
        self._remember(replace(self._memory, failback=outcome))

    def _describe(self) -> Report | None:
        if not (self._config_map and self._orders and self._memory):
            return None
        failback = self._memory.failback
        if failback and self._failback:
            failback = FailbackReport(failback.stamp, Step.WORKING)
        return describe(
            self._snapshot(), self._config_map, self._orders.stamp, self._registry.home(), failback
        )

    def _recall(self) -> _Memory | None:
        with suppress(BadInput):
            memory = shaped(self._store.saved(self._pool.name, _MEMORY), _Memory)
            for text in memory.understood.values():
                parse_order(text)
            if memory.config_map == self._pool.fleet:
                return memory
        return None

    def _remember(self, memory: _Memory | None) -> None:
        self._memory, record = memory, msgspec.to_builtins(memory)
        if record != self._store.saved(self._pool.name, _MEMORY):
            self._store.save_soon(self._pool.name, _MEMORY, record)
