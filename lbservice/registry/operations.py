"""What operators can force: drain and failback."""

from collections.abc import Mapping
from dataclasses import dataclass

from lbservice.base.address import Address
from lbservice.base.errors import NotFound, Refused
from lbservice.base.text import plural, span
from lbservice.registry.closing import level_quotas
from lbservice.registry.drains import merge
from lbservice.registry.events import Kind, Reason
from lbservice.registry.eviction import Eviction
from lbservice.registry.roster import Roster
from lbservice.registry.server import Drain, Policy, Server
from lbservice.registry.states import ACTIVE, Trigger

MAX_DRAINS = 5000


@dataclass(frozen=True, slots=True)
class FailbackPlan:
    target: Server
    # The servers that lose connections, and how many each keeps.
    keeps: Mapping[Server, int]

    @property
    def closes(self) -> int:
        return sum(server.connections - keep for server, keep in self.keeps.items())


class Operations(Roster):
    """A ``plan_`` method validates and changes nothing, so that a change can be stored before it applies."""

    def find(self, address: Address) -> Server:
        try:
            return self.servers[address]
        except KeyError:
            raise NotFound(f"{address} is not a server of this pool") from None

    def can_spare(self, address: Address) -> bool:
        return any((s.good or s.passing_standby) and s.address != address for s in self.servers.values())

    def plan_drain(self, address: Address, drain: Drain, force: bool) -> Drain:
        old = self.drains.local.get(address)
        if old is None:
            self.find(address)
            if not force and not self.can_spare(address):
                raise Refused(
                    f"draining {address} would leave no working server, and cut this node off; "
                    "bring another one up first, or use force"
                )
            if len(self.drains.local) >= MAX_DRAINS:
                raise Refused(f"this pool has {MAX_DRAINS} drains already; lift some first")
        return merge(old, drain)

    def drain(self, address: Address, drain: Drain, now: float) -> None:
        if self.drains.local.get(address) != drain:
            self.drains.local[address] = drain
            self._record_drain(address, drain, now)
            self._settle(now)

    def undrain(self, address: Address, now: float, actor: str) -> None:
        if self.drains.local.pop(address, None):
            self._record(Kind.UNDRAIN, address, now, "drain lifted", actor=actor)
            self._settle(now)

    def restore_drains(
        self, local: Mapping[Address, Drain], fleet: Mapping[Address, Drain], now: float
    ) -> None:
        """Take up the marks of an earlier run, whose events are in the history already."""
        self.drains.local, self.drains.fleet = dict(local), dict(fleet)
        self._settle(now)

    def set_fleet_drains(self, drains: Mapping[Address, Drain], now: float) -> None:
        old = self.drains.fleet
        self.drains.fleet = {address: merge(old.get(address), drain) for address, drain in drains.items()}
        for address in [address for address in old if address not in drains]:
            self._record(Kind.UNDRAIN, address, now, "fleet drain lifted", actor="fleet")
        for address, drain in self.drains.fleet.items():
            if drain != old.get(address):
                self._record_drain(address, drain, now)
        self._settle(now)

    def _record_drain(self, address: Address, drain: Drain, now: float) -> None:
        server = self.servers.get(address)
        left = drain.deadline - now
        detail = f"closes {plural(server.connections if server else 0, 'connection')} "
        detail += f"in {span(left)}" if left > 0 else "now"
        if drain.over:
            detail += f", spread over the last {span(drain.over)}"
        if drain.fleet:
            detail = f"fleet-wide; {detail}"
        reason = drain.reason or ("fleet drain" if drain.fleet else "drain")
        self._record(Kind.DRAIN, address, now, reason, detail, actor=drain.actor)

    def plan_failback(self, address: Address | None) -> FailbackPlan:
        if address is not None:
            target = self.find(address)
            if not target.good:
                condition = (
                    "drained" if target.drain else target.state.name if target.listed else "not listed"
                )
                raise Refused(f"{address} is {condition}; failback needs a listed, undrained, healthy server")
        elif self.good:
            target = self._ranked([s for s in self.good if s.state is ACTIVE] or self.good)[0]
        else:
            raise Refused("no server is good, so there is none to fail back to")
        if self.rules.policy is Policy.SPREAD:
            keeps = level_quotas(self.good)
        else:
            keeps = {server: 0 for server in self.servers.values() if server is not target}
        return FailbackPlan(target, {s: keep for s, keep in keeps.items() if s.connections > keep})

    def failback(self, address: Address | None, over: float, now: float, actor: str) -> None:
        plan = self.plan_failback(address)
        target = plan.target
        detail = f"closes {plural(plan.closes, 'connection')} " + (f"over {span(over)}" if over else "now")
        self._record(Kind.FAILBACK, target.address, now, Reason.FORCED_FAILBACK, detail, actor=actor)
        self._end_failback()
        self._failback_target = target
        for server, keep in plan.keeps.items():
            server.evictions[Reason.FORCED_FAILBACK] = Eviction(
                self._next_serial, server.connections, now + over, over, keep, actor=actor
            )
        if self._active and self._active is not target:
            self._move(self._active, Trigger.RELIEVED, now, Reason.FORCED_FAILBACK, f"to {target.address}")
        self._move(target, Trigger.CHOSEN, now, Reason.FORCED_FAILBACK)
        self._settle(now)
