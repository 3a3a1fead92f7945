"""The registry's one door. The package's docstring says how its parts work together."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from lbservice.base.address import Address
from lbservice.base.outcome import Fault, Finding
from lbservice.base.text import span
from lbservice.registry.closing import judge
from lbservice.registry.drains import Drains
from lbservice.registry.events import CloseOrder, Event, Kind
from lbservice.registry.evidence import count_check, count_failed_dial
from lbservice.registry.failback import Failback
from lbservice.registry.health import Phase
from lbservice.registry.placement import Placement, may_join_race
from lbservice.registry.roster import Roster
from lbservice.registry.rules import Rules
from lbservice.registry.server import Drain, Server
from lbservice.registry.states import ACTIVE, PREFERRED, Status, Trigger


class Registry:
    """``emit`` receives each event. ``wake`` asks for ``advance`` to be called. Neither may call in."""

    def __init__(
        self, rules: Rules, node: str, now: float, emit: Callable[[Event], None], wake: Callable[[], None]
    ) -> None:
        self._roster = Roster(rules, node, emit)
        self._placement = Placement(self._roster)
        self._failback = Failback(self._roster, self._placement)
        self.drains = Drains(self._roster)
        self.servers = self._roster.servers
        self.status, self.status_since = Status.DOWN, now
        # Grows whenever the dial order or the set of servers may have changed.
        self.version = 0
        self._wake = wake
        self._turn = 0
        self._deadline = math.inf
        # Whether a failing server has connections: any check may then supply the refuge that frees them.
        self._seeking_refuge = False

        # Questions that one part answers alone. None changes anything.
        self.find = self._roster.find
        self.can_spare = self.drains.can_spare
        self.plan_drain = self.drains.plan
        self.plan_failback = self._failback.plan

    @property
    def rules(self) -> Rules:
        return self._roster.rules

    @property
    def default(self) -> Address | None:
        return self._roster.default

    @property
    def good(self) -> list[Server]:
        return self._placement.good

    @property
    def listed(self) -> list[Address]:
        return [address for address, server in self.servers.items() if server.listed]

    # Settings, discovery and operators

    def set_rules(self, rules: Rules, now: float) -> None:
        self._roster.rules = rules
        self._settle(now)

    def set_members(
        self,
        listed: Sequence[Address],
        default: Address | None,
        kept: Collection[Address],
        now: float,
        why: str,
        actor: str | None = None,
    ) -> None:
        """Replace the list, the default and the servers kept to fall back on."""
        self._roster.set_members(listed, default, kept, now, why, actor)
        self._settle(now)

    def drain(self, address: Address, drain: Drain, now: float) -> None:
        self.drains.add(address, drain, now)
        self._settle(now)

    def undrain(self, address: Address, now: float, actor: str) -> None:
        self.drains.lift(address, now, actor)
        self._settle(now)

    def restore_drains(
        self, local: Mapping[Address, Drain], fleet: Mapping[Address, Drain], now: float
    ) -> None:
        """Take up the marks of an earlier run, whose events are in the history already."""
        self.drains.local, self.drains.fleet = dict(local), dict(fleet)
        self._settle(now)

    def set_fleet_drains(self, drains: Mapping[Address, Drain], now: float) -> None:
        self.drains.set_fleet(drains, now)
        self._settle(now)

    def failback(self, address: Address | None, over: float, now: float, actor: str) -> None:
        self._failback.start(address, over, now, actor)
        self._settle(now)

    # Checks

    def check_pace(self, address: Address) -> float:
        """The time between two checks of this server, in intervals."""
        server = self.servers[address]
        if server.kept and not server.is_default and self.good and not server.connections:
            return 10.0
        return 0.5 if server.health.phase is Phase.STUMBLING else 1.0

    def dial_failed_since(self, address: Address, moment: float) -> bool:
        return self.servers[address].health.dial_failed_at >= moment

    def check_finished(self, address: Address, finding: Finding, began: float, now: float) -> bool | None:
        """Whether the check counted as a pass, as a failure, or (None) as nothing."""
        server = self.servers[address]
        before = _standing(server)
        ok = count_check(self._roster, server, finding, began, now)
        self._after_evidence(server, before, now)
        return ok

    def _after_evidence(self, server: Server, before: object, now: float) -> None:
        if _standing(server) != before:
            self._settle(now)
        elif self._seeking_refuge or (server.failing and server.connections):
            self._wake()

    # Dials and connections

    def first_choice(self) -> Address | None:
        server = self._placement.active or self._placement.first()
        return server.address if server else None

    def dial_order(self) -> list[Address]:
        return [server.address for server in self._placement.order()]

    def may_join_race(self, candidate: Address, racing: Iterable[Address]) -> bool:
        return may_join_race(self.servers[candidate], (self.servers[address] for address in racing))

    def is_last_resort(self, address: Address) -> bool:
        return self.servers[address].last_resort

    def dial_started(self, address: Address) -> int:
        """A ticket for ``dial_won``. Each dial ends in that, ``dial_failed`` or ``dial_abandoned``."""
        server = self.servers[address]
        server.dials += 1
        server.last_turn = self._turn = self._turn + 1
        if least_loaded := self._placement.least_loaded:
            least_loaded.update(server)
        return server.departures

    def dial_abandoned(self, address: Address) -> None:
        server = self.servers[address]
        server.dials -= 1
        self._load_fell(server)

    def dial_failed(self, address: Address, fault: Fault, began: float, now: float) -> None:
        self.dial_abandoned(address)
        server = self.servers[address]
        before = _standing(server)
        count_failed_dial(self._roster, server, fault, began, now)
        self._after_evidence(server, before, now)

    def dial_won(self, address: Address, ticket: int, now: float) -> int | None:
        """The new connection's serial number; None if the server was drained or removed meanwhile."""
        server = self.servers[address]
        if server.state is not ACTIVE and (ticket != server.departures or not server.dialable):
            self.dial_abandoned(address)
            return None
        serial = self._roster.next_serial
        self._roster.next_serial = serial + 1
        server.dials -= 1
        server.connections += 1
        if server.state is not ACTIVE:
            if not server.good:
                self._wake()
            elif self._placement.active is None:
                self._settle(now)
        return serial

    def connection_closed(self, address: Address, serial: int) -> None:
        server = self.servers[address]
        server.connections -= 1
        if server.evictions:
            for eviction in server.evictions.values():
                if serial < eviction.before:
                    eviction.remaining -= 1
        self._load_fell(server)

    def _load_fell(self, server: Server) -> None:
        if least_loaded := self._placement.least_loaded:
            least_loaded.update(server)
        if not server.listed and not server.connections:
            self._wake()

    def note_closing(
        self, address: Address, count: int, reason: str, detail: str, now: float, actor: str | None = None
    ) -> None:
        self._roster.record(Kind.CLOSED, address, now, reason, detail, count=count, actor=actor)

    # Time

    def advance(self, now: float, last_byte: Callable[[Address], float]) -> list[CloseOrder]:
        """Apply what time has brought. The caller obeys the orders, notes the closings, and asks again."""
        self._deadline, changed = math.inf, False
        for server in list(self.servers.values()):
            if not (server.wanted or server.connections or server.dials):
                del self.servers[server.address]
                changed = True
            elif server.state is PREFERRED and self._is_due(server.since + self.rules.preferred_for, now):
                reason = f"{span(self.rules.preferred_for)} without a failure"
                changed |= self._roster.move(server, Trigger.AGED, now, reason)
        if changed:
            self._settle(now)

        carrying = [server for server in self.servers.values() if server.connections]
        self._seeking_refuge = any(server.failing for server in carrying)
        verdicts = [judge(s, self._roster, self.good, last_byte(s.address), now) for s in carrying]
        self._deadline = min([self._deadline, *(v for v in verdicts if not isinstance(v, CloseOrder))])
        return [verdict for verdict in verdicts if isinstance(verdict, CloseOrder)]

    def next_deadline(self) -> float | None:
        return None if self._deadline == math.inf else self._deadline

    def _is_due(self, moment: float, now: float) -> bool:
        if moment > now:
            self._deadline = min(self._deadline, moment)
        return moment <= now

    def _settle(self, now: float) -> None:
        self.drains.review(now)
        self._placement.review(now)
        self._failback.review()
        if (status := self._find_status()) is not self.status:
            self.status, self.status_since = status, now
        self.version += 1
        self._wake()

    def _find_status(self) -> Status:
        if self.good:
            return Status.OK if len(self.good) == len(self.listed) else Status.DEGRADED
        return Status.FALLBACK if any(s.dialable for s in self.servers.values()) else Status.DOWN


def _standing(server: Server) -> object:
    """All that a fact can change about a server's place in the order."""
    return (server.state, server.is_own, server.health.phase)
