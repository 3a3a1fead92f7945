"""The registry's one door. The package's docstring says how its parts work together."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from lbservice.base.address import Address
from lbservice.base.outcome import Fault, Finding
from lbservice.base.text import span
from lbservice.registry.closing import Closing
from lbservice.registry.drains import Drains
from lbservice.registry.events import CloseOrder, Event, Kind, Reason, Tally
from lbservice.registry.evidence import Evidence
from lbservice.registry.failback import Failback
from lbservice.registry.pace import CheckNeed, need_of
from lbservice.registry.placement import Placement
from lbservice.registry.preference import Returns
from lbservice.registry.racing import HelloBudget, may_join_race
from lbservice.registry.roster import Roster
from lbservice.registry.rules import Rules
from lbservice.registry.server import Drain, Server
from lbservice.registry.stampede import StampedeGuard
from lbservice.registry.states import ACTIVE, PREFERRED, Status, Trigger
from lbservice.registry.transfer import ExportedRegistry, Parts, export_parts, restore_parts

T = TypeVar("T")


class Registry:
    """``emit`` receives each event. ``wake`` asks for ``advance`` to be called. Neither may call in."""

    def __init__(
        self, rules: Rules, node: str, now: float, emit: Callable[[Event], None], wake: Callable[[], None]
    ) -> None:
        roster = self._roster = Roster(rules, node, emit)
        self.guard = StampedeGuard(roster)
        self.drains = Drains(roster)
        self._evidence = Evidence(roster, self.guard)
        self._placement = Placement(roster, self.guard)
        self._failback = Failback(roster, self._placement, self._evidence, self.guard)
        self._returns = Returns(roster, self._placement)
        self._closing = Closing(roster, self._placement, self.guard)
        self._hellos = HelloBudget(rules)
        self.servers, self.rows = roster.servers, roster.rows
        self.status, self.status_since = Status.DOWN, now
        # Grows whenever the dial order or the set of servers may have changed.
        self.version = 0
        self._wake = wake
        # The latest sign of trouble or operator's order, which wakes the checks that rest.
        self._news_at = now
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
        return [address for address, row in self.rows.items() if row.listed]

    @property
    def pinned(self) -> Address | None:
        return self._placement.pinned

    def home(self) -> Address | None:
        server = self._placement.home()
        return server.address.named if server else None

    # Settings, discovery and operators

    def set_rules(self, rules: Rules, now: float) -> None:
        self._roster.set_rules(rules)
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

    def set_records(self, name: Address, ips: Sequence[str], now: float) -> None:
        if self._roster.set_records(name, ips, now):
            self._settle(now)

    def drain(self, address: Address, drain: Drain, now: float, asked: Drain | None = None) -> None:
        self.drains.add(address, drain, now, asked or drain)
        self._after_news(now)

    def undrain(self, address: Address, now: float, actor: str) -> None:
        self.drains.lift(address, now, actor)
        self._after_news(now)

    def restore_drains(
        self, local: Mapping[Address, Drain], fleet: Mapping[Address, Drain], now: float
    ) -> None:
        """Take up the marks of an earlier run, whose events are in the history already."""
        self.drains.local, self.drains.fleet = dict(local), dict(fleet)
        self._settle(now)

    def set_fleet_drains(self, drains: Mapping[Address, Drain], now: float) -> None:
        if self.drains.set_fleet(drains, now):
            self._after_news(now)

    def failback(
        self, address: Address | None, over: float, now: float, actor: str, phase: float = 1.0
    ) -> None:
        self._failback.start(address, over, now, actor, phase)
        self._after_news(now)

    # Handover

    def export(self) -> ExportedRegistry:
        """Encode it at once, since it shares the servers' records."""
        return export_parts(self._parts(), self.status, self.status_since)

    def restore(self, exported: ExportedRegistry) -> None:
        """For a new registry. It decides nothing until it is given its rules and its members."""
        restore_parts(self._parts(), exported)
        self.status, self.status_since = exported.status, exported.status_since

    def _parts(self) -> Parts:
        return Parts(self._roster, self.drains, self._placement, self._failback, self.guard, self._returns)

    # Checks

    def check_need(self, address: Address, now: float) -> CheckNeed:
        return need_of(self.servers[address], self._placement, self.rules, self._news_at, now)

    def check_finished(self, address: Address, finding: Finding, began: float, now: float) -> bool | None:
        """Whether the check counted as a pass, as a failure, or (None) as nothing."""
        return self._weigh(address, now, lambda s: self._evidence.count_check(s, finding, began, now))

    def check_answered_late(self, address: Address, finding: Finding, began: float, now: float) -> None:
        self._weigh(address, now, lambda s: self._evidence.count_late_answer(s, finding, began, now))

    def _weigh(self, address: Address, now: float, count: Callable[[Server], T]) -> T:
        """Count a fact about a server, and settle if it has changed anything that others depend on."""
        server = self.servers[address]
        before, was_well = _standing(server), _is_well(server)
        result = count(server)
        if was_well and not _is_well(server):
            self._after_news(now)
        elif _standing(server) != before:
            self._settle(now)
        elif self._seeking_refuge or (server.failing and server.connections):
            self._wake()
        return result

    # Dials and connections

    def first_choice(self) -> Address | None:
        server = self._placement.first()
        return server.address if server else None

    def good_choice(self) -> Address | None:
        """The first choice, if any server is good."""
        placement = self._placement
        if placement.favourite is not None:
            return placement.favourite.address
        return placement.least_loaded.first().address if placement.least_loaded else None

    def dial_order(self) -> list[Address]:
        return [server.address for server in self._placement.order()]

    def may_join_race(self, candidate: Address, racing: Iterable[Address]) -> bool:
        return may_join_race(self.servers[candidate], [self.servers[address] for address in racing])

    def is_last_resort(self, address: Address) -> bool:
        return self.servers[address].last_resort

    def dial_started(self, address: Address) -> int:
        """A ticket for ``dial_won``. Each dial ends in that, ``dial_failed`` or ``dial_abandoned``."""
        server = self.servers[address]
        server.dials += 1
        server.last_turn = self._roster.turn = self._roster.turn + 1
        if least_loaded := self._placement.least_loaded:
            least_loaded.update(server)
        return server.departures

    def dial_abandoned(self, address: Address) -> None:
        server = self.servers[address]
        server.dials -= 1
        self._load_fell(server)

    def dial_failed(self, address: Address, fault: Fault, began: float, now: float) -> None:
        self.dial_abandoned(address)
        self._weigh(address, now, lambda s: self._evidence.count_failed_dial(s, fault, began, now))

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
            # It may become ACTIVE, or its checks may have to wake. Otherwise only a closing can follow.
            if server.connections > 1 or server.last_resort:
                self._wake()
            elif self._placement.activate_beside_others(server, now):
                self._announce_change()
            else:
                self._settle(now)
        return serial

    def connected_at_once(self, address: Address, now: float) -> int:
        """``dial_started`` and ``dial_won`` in one, for a dial to ``good_choice`` that needed no wait."""
        server, roster = self.servers[address], self._roster
        if server.state is not ACTIVE or self._placement.least_loaded:
            serial = self.dial_won(address, self.dial_started(address), now)
            assert serial is not None
            return serial
        server.connections += 1
        server.last_turn = roster.turn = roster.turn + 1
        roster.next_serial += 1
        return roster.next_serial - 1

    def connection_closed(self, address: Address, serial: int) -> None:
        server = self.servers[address]
        server.connections -= 1
        if server.evictions:
            for eviction in server.evictions.values():
                if serial < eviction.before:
                    eviction.remaining -= 1
        if self._placement.least_loaded or not server.listed:
            self._load_fell(server)

    def _load_fell(self, server: Server) -> None:
        if least_loaded := self._placement.least_loaded:
            least_loaded.update(server)
        if not server.listed and not server.connections:
            self._wake()

    # What clients meet

    def hello_seen(self) -> None:
        self._hellos.earn(self._roster.rules)

    def may_repeat_hello(self, candidate: Address, racing: Iterable[Address]) -> bool:
        """A yes is spent from the pool's budget for extra ClientHellos."""
        return self._hellos.spend(self.servers[candidate], [self.servers[address] for address in racing])

    def has_passed_since(self, address: Address, moment: float) -> bool:
        server = self.servers.get(address)
        return server is not None and server.health.has_passed_since(moment)

    def race_lost(self, address: Address, how: str, began: float, now: float) -> None:
        """Another server has quickly answered a client that this one did not."""
        self._hellos.refill(self.rules)
        self.client_turned_away(address, how, began, now)

    def client_turned_away(self, address: Address, how: str, began: float, now: float) -> None:
        if address in self.servers:
            self._weigh(address, now, lambda s: self._evidence.suspect(s, how, began, now))

    def client_answered(self, address: Address, now: float) -> None:
        self.servers[address].suspicion.unanswered, self._evidence.client_answered_at = 0, now

    def client_unanswered(self, address: Address, began: float, now: float) -> None:
        self._weigh(address, now, lambda s: self._evidence.count_unanswered_client(s, began, now))

    # The record

    def note_order_done(self, order: CloseOrder, count: int, now: float) -> None:
        if order.reason is Reason.FAILURE:
            self.guard.note_closing(order.server, now)
        trouble = self.servers[order.server].health.trouble
        to = next((a.named for a in self.dial_order() if a != order.server), None)
        facts = {"actor": order.actor, "began": order.began, "to": to, "cause": trouble and trouble.cause}
        self._roster.record(Kind.CLOSED, order.server, now, order.reason, order.detail, count=count, **facts)

    def note_count(self, tally: Tally, count: int, now: float) -> None:
        """Of what happened to connections without an order."""
        kind, address, reason, detail, to = tally
        if kind is not Kind.LOST or reason:
            self._roster.record(kind, address, now, reason, detail, count=count, to=to and to.named)
        elif address is not None and address in self.servers:
            self._evidence.count_ended_connections(self.servers[address], count, now)

    # Time

    def advance(self, now: float, last_byte: Callable[[Address], float]) -> list[CloseOrder]:
        """Apply what time has brought. The caller obeys the orders, notes the closings, and asks again."""
        self._deadline = math.inf
        if self._expire(now):
            self._settle(now)
        self._deadline = min(self._deadline, self._returns.advance(now))
        carrying = [server for server in self.servers.values() if server.connections]
        self._seeking_refuge = any(server.failing for server in carrying)
        verdicts = [self._closing.judge(server, last_byte(server.address), now) for server in carrying]
        self._deadline = min([self._deadline, *(v for v in verdicts if not isinstance(v, CloseOrder))])
        return [verdict for verdict in verdicts if isinstance(verdict, CloseOrder)]

    def next_deadline(self) -> float | None:
        return None if self._deadline == math.inf else self._deadline

    def _expire(self, now: float) -> bool:
        """Whether anything has come to its end."""
        rules, changed = self.rules, False
        for server in list(self.servers.values()):
            if not (server.wanted or server.connections or server.dials):
                self._roster.forget(server)
                changed = True
                continue
            if server.state is PREFERRED and self._is_due(server.since + rules.preferred_for, now):
                reason = f"{span(rules.preferred_for)} without a failure"
                changed |= self._roster.move(server, Trigger.AGED, now, reason)
            if (hold := server.setbacks.hold) and self._is_due(hold.until, now):
                self._evidence.lift_hold(server, now, "it has stayed good")
                changed = True
            if (falls := server.setbacks.falls) and now > falls[-1] + rules.fall_memory:
                falls.clear()
        if self.guard.is_on and self._is_due(self.guard.until, now):
            self.guard.end(now, f"no server has failed for {span(rules.guard_for)}")
            changed = True
        return changed

    def _is_due(self, moment: float, now: float) -> bool:
        if moment > now:
            self._deadline = min(self._deadline, moment)
        return moment <= now

    def _after_news(self, now: float) -> None:
        self._news_at = now
        self._settle(now)

    def _settle(self, now: float) -> None:
        self.drains.review(now)
        self._placement.review(now)
        self._failback.review()
        if (status := self._find_status()) is not self.status:
            self.status, self.status_since = status, now
        self._announce_change()

    def _announce_change(self) -> None:
        self.version += 1
        self._wake()

    def _find_status(self) -> Status:
        listed, servers = self.listed, self.servers.values()
        if self.good:
            all_good = len({server.address.named for server in self.good}) == len(listed)
            return Status.OK if all_good else Status.DEGRADED
        if not listed and any(server.is_default and server.passing_standby for server in servers):
            # With no list there is nothing to have fallen back from.
            return Status.OK
        return Status.FALLBACK if any(server.dialable for server in servers) else Status.DOWN


def _standing(server: Server) -> object:
    """All that a fact can change about a server's place in the order, or about its next check."""
    suspicion = server.suspicion
    return (
        server.state,
        server.is_own,
        server.health.phase,
        server.slow,
        suspicion.since,
        suspicion.doubted_at,
    )


def _is_well(server: Server) -> bool:
    return server.health.trouble is None and not server.suspect
