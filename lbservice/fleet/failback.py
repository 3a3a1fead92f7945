"""A node's part in a fleet-wide failback."""

import random
from collections.abc import Callable

from lbservice.base.address import parse_address
from lbservice.base.clock import Alarm, Clock
from lbservice.base.errors import NotFound, Refused
from lbservice.fleet.describe import bounded, has_let_go
from lbservice.fleet.orders import FailbackOrder, actor_name
from lbservice.fleet.report import FailbackReport, Step
from lbservice.registry import Registry
from lbservice.reporting.snapshot import PoolSnapshot

# An order may arrive just after a start or an undrain, before the checks have found every server good.
_PATIENCE = 10.0
_LOOK_EVERY = 0.5


class FailbackRun:
    """Carries out one order, and tells ``on_end`` how that went."""

    def __init__(
        self,
        clock: Clock,
        registry: Registry,
        snapshot: Callable[[], PoolSnapshot],
        order: FailbackOrder,
        on_end: Callable[[FailbackReport], None],
    ) -> None:
        self._clock = clock
        self._registry = registry
        self._snapshot = snapshot
        self._order = order
        self._patient_until = clock.seconds() + _PATIENCE
        self._target: str | None = None
        self._ends_at = 0.0
        self._on_end = on_end
        self._alarm = Alarm(clock, self._look)
        self._alarm.set(0)

    def stop(self) -> None:
        self._alarm.clear()

    def _look(self) -> None:
        pool = self._snapshot()
        try:
            if not self._target:
                self._begin(pool)
            elif self._is_done(pool):
                self._on_end(FailbackReport(self._order.stamp, Step.DONE))
                return
        except (Refused, NotFound) as refusal:
            if self._target or self._clock.seconds() >= self._patient_until:
                self._on_end(FailbackReport(self._order.stamp, Step.SET_ASIDE, bounded(str(refusal))))
                return
        self._alarm.set(_LOOK_EVERY)

    def _begin(self, pool: PoolSnapshot) -> None:
        order, now = self._order, self._clock.seconds()
        is_settling = any(server.state in ("UNCHECKED", "RECOVERING") for server in pool.servers)
        if is_settling and not order.server and now < self._patient_until:
            return
        target = parse_address(order.server) if order.server else self._registry.home()
        if target is None:
            raise Refused("no server is good, so there is none to fail back to")
        actor, phase = actor_name(order.by), 1 - random.random()
        self._registry.failback(target, order.over, now, actor, phase=phase, leave_busy=order.leave_busy)
        self._target, self._ends_at = str(target), now + order.over

    def _is_done(self, pool: PoolSnapshot) -> bool:
        if not any(server.good for server in pool.servers if server.address == self._target):
            raise Refused(f"{self._target} is no longer good, so the failback stopped")
        if all(has_let_go(server) for server in pool.servers if server.address != self._target):
            return True
        overdue = self._clock.seconds() - self._ends_at
        # Under spread, connections are meant to stay on every server.
        if pool.policy == "spread":
            return overdue > 0
        if overdue > _PATIENCE:
            raise Refused(f"connections remain on servers other than {self._target}")
        return False
