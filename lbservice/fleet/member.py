"""One pool's part in the fleet: it follows the orders, passes them to the registry, and reports back."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lbservice.base.address import Address, parse_address
from lbservice.base.clock import WallClock
from lbservice.base.documents import decode_as
from lbservice.base.errors import BadInput
from lbservice.config.credentials import Credentials, connection_inputs
from lbservice.config.settings import PoolSettings
from lbservice.config.values import LONGEST_REASON
from lbservice.discovery.asker import Asker
from lbservice.discovery.sources import SourceContext
from lbservice.fleet.describe import describe
from lbservice.fleet.failback import FailbackRun
from lbservice.fleet.mailbox import Mailbox
from lbservice.fleet.orders import DrainOrder, FailbackOrder, OrderReader, Orders, actor_name, parse_order
from lbservice.fleet.past import NodePast
from lbservice.fleet.report import FailbackReport, Report, Step
from lbservice.fleet.reporter import Reporter
from lbservice.fleet.roll import RollWatch
from lbservice.fleet.source import FleetSource
from lbservice.registry import Drain, Registry
from lbservice.reporting.snapshot import PoolSnapshot, RollState
from lbservice.store.records import dump_drains
from lbservice.store.store import Store

_MEMORY = "fleet orders"


class _Memory(Struct, frozen=True):
    """What a restart must not forget about the ConfigMap that was followed."""

    config_map: str
    understood: dict[str, str]
    failback: FailbackReport | None
    # The highest stamp ever heard. An order at or below it has come back from an older copy.
    newest: int = 0


def _joined(texts: Iterable[str], between: str) -> str:
    return between.join(dict.fromkeys(filter(None, texts)))[:LONGEST_REASON]


class FleetMember:
    """``took_over`` says that the pool has connections from an earlier process."""

    def __init__(
        self,
        context: SourceContext,
        registry: Registry,
        store: Store,
        wall: WallClock,
        snapshot: Callable[[], PoolSnapshot],
        past: NodePast,
        forget: Callable[[Address, str], object],
        took_over: bool,
    ) -> None:
        self.source: FleetSource | None = None
        self._context = context
        self._registry = registry
        self._store = store
        self._wall = wall
        self._snapshot = snapshot
        self._past = past
        self._forget = forget
        self._is_starting = not took_over
        self._inputs: object = None
        self._asker = Asker(context.clock, context.servers)
        self._config_map: str | None = None
        self._reader = OrderReader()
        self._orders: Orders | None = None
        self._memory: _Memory | None = None
        self._reporter: Reporter | None = None
        self._failback: FailbackRun | None = None
        # When each drain was lifted, until its server passes a check: it may have just been stopped.
        self._lifted_at: dict[Address, float] = {}
        self._roll = RollWatch()

    @property
    def roll_state(self) -> RollState | None:
        if self.source is None:
            return None
        return self._roll.state(self._context.clock.seconds(), can_hear=not self.source.health.failing)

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
            self._set_drains(Orders(), {})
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
        self._roll.hear(orders.roll, self._context.clock.seconds())
        memory = self._memory
        # With no memory of the ConfigMap, this node is newer than its orders, which may be months old.
        newest = max(memory.newest, memory.failback.stamp if memory.failback else 0) if memory else math.inf
        lifts = [orders.undrain] if orders.undrain and orders.undrain.stamp > newest else []
        self._set_drains(orders, {parse_address(order.server): actor_name(order.by) for order in lifts})
        for order in orders.forgets:
            if order.stamp > newest:
                self._forget(parse_address(order.server), actor_name(order.by))
        failback = self._take_failback(orders.failback, newest)
        stamps = [orders.stamp, failback.stamp if failback else 0, *(order.stamp for order in orders.forgets)]
        highest = max(int(newest) if memory else 0, *stamps)
        self._remember(_Memory(self._config_map, dict(self._reader.understood), failback, highest))
        if orders != self._orders:
            self._orders = orders
            self._reporter.orders_changed(orders.expects_reports)

    def _set_drains(self, orders: Orders, lifted_by: dict[Address, str]) -> None:
        now = self._context.clock.seconds()
        holds = defaultdict(list)
        for order in orders.drains.values():
            holds[order.server].append(order)
        drains = {server: self._drain_of(held, now) for server, held in holds.items()}
        self._is_starting = False
        before = self._registry.drains.fleet
        self._registry.set_fleet_drains(drains, now, lifted_by)
        if (after := self._registry.drains.fleet) != before:
            self._lifted_at |= dict.fromkeys(before.keys() - after.keys(), now)
            self._store.save_soon(self._pool.name, "fleet", dump_drains(after, self._wall))

    def _drain_of(self, holds: list[DrainOrder], now: float) -> Drain:
        """The earliest deadline of the holders', and all of their names and reasons."""

        def timing(order: DrainOrder) -> tuple[float, float]:
            usual = max(self._pool.drain_timeout, order.over or 0)
            timeout = usual if order.timeout is None else order.timeout
            return timeout, timeout if order.over is None else min(order.over, timeout)

        # A node that starts during a drain gets no time: the operator may have heard that all have left.
        timeout, over = (0.0, 0.0) if self._is_starting else min(map(timing, holds))
        reason = _joined((order.reason for order in holds), "; ")
        actor = actor_name(_joined((order.by for order in holds), ", "))
        # Any other holder is promised an empty server.
        leave_busy = all(order.leave_busy for order in holds)
        return Drain(
            now, now + timeout, over, reason, actor, True, 1 - random.random(), leave_busy=leave_busy
        )

    def _take_failback(self, order: FailbackOrder | None, newest: float) -> FailbackReport | None:
        """Starts a failback that is new. Returns the answer to give about it after a restart."""
        last = self._memory.failback if self._memory else None
        if order is None or (last and last.stamp == order.stamp):
            return last
        if order.stamp <= newest:
            return last if self._failback else FailbackReport(order.stamp, Step.DONE)
        if self._failback is not None:
            self._failback.stop()
        self._failback = FailbackRun(
            self._context.clock, self._registry, self._snapshot, order, self._failback_ended
        )
        return FailbackReport(order.stamp, Step.SET_ASIDE, "lbservice restarted before it had finished")

    def _failback_ended(self, outcome: FailbackReport) -> None:
        assert self._memory is not None
        self._failback = None
        self._remember(replace(self._memory, failback=outcome))

    def _still_unproven(self) -> set[str]:
        registry = self._registry
        self._lifted_at = {
            address: moment
            for address, moment in self._lifted_at.items()
            if (row := registry.rows.get(address))
            and not any(registry.has_passed_since(server.address, moment) for server in row.servers)
        }
        return set(map(str, self._lifted_at))

    def _describe(self) -> Report | None:
        if not (self._config_map and self._orders and self._memory):
            return None
        failback = self._memory.failback
        if failback and self._failback:
            failback = FailbackReport(failback.stamp, Step.WORKING)
        heard, newest = self._orders.stamp, self._memory.newest
        home, unproven = self._registry.home(), self._still_unproven()
        report = describe(self._snapshot(), self._config_map, heard, home, failback, unproven)
        newest_heard = newest if newest > heard else 0
        report = replace(report, in_cluster=self._pool.in_cluster, newest_heard=newest_heard)
        return self._past.added_to(report)

    def _recall(self) -> _Memory | None:
        with suppress(BadInput):
            memory = decode_as(self._store.saved(self._pool.name, _MEMORY), _Memory)
            for text in memory.understood.values():
                parse_order(text)
            if memory.config_map == self._pool.fleet:
                return memory
        return None

    def _remember(self, memory: _Memory | None) -> None:
        self._memory, record = memory, msgspec.to_builtins(memory)
        if record != self._store.saved(self._pool.name, _MEMORY):
            self._store.save_soon(self._pool.name, _MEMORY, record)
