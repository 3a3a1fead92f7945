"""The registry's one door. The package's docstring says how its parts work together."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from lbservice.base.address import Address
from lbservice.base.outcome import Fault, Finding, Outcome
from lbservice.base.text import span
from lbservice.registry.blame import Blame
from lbservice.registry.closing import Closing
from lbservice.registry.drains import Drains
from lbservice.registry.events import CloseOrder, Event, Kind, Reason, Tally
from lbservice.registry.evidence import Evidence
from lbservice.registry.failback import Failbacks
from lbservice.registry.health import Check, Phase, Recheck
from lbservice.registry.placement import Placement
from lbservice.registry.preference import Returns
from lbservice.registry.racing import HelloBudget, may_join_race
from lbservice.registry.roster import Roster
from lbservice.registry.rules import Rules
from lbservice.registry.server import Drain, Server
from lbservice.registry.stampede import StampedeGuard
from lbservice.registry.states import ACTIVE, PREFERRED, Status, Trigger

T = TypeVar("T")


class Registry:
    """``emit`` receives each event. ``wake`` asks for ``advance`` to be called. Neither may call in.

    Outside this package, the parts may be read, but are changed only through the methods here.
    """

    def __init__(
        self, rules: Rules, node: str, now: float, emit: Callable[[Event], None], wake: Callable[[], None]
    ) -> None:
        roster = self.roster = Roster(rules, node, emit)
        self.guard = StampedeGuard(roster)
        self.drains = Drains(roster)
        self._blame = Blame(roster)
        self.evidence = Evidence(roster, self.guard, self._blame)
        self.placement = Placement(roster, self.guard)
        self.failbacks = Failbacks(roster, self.placement, self._blame, self.guard)
        self.returns = Returns(roster, self.placement)
        self._closing = Closing(roster, self.placement, self.guard)
        self._hellos = HelloBudget(rules)
        self.servers, self.rows = roster.servers, roster.rows
        self.status, self.status_since = Status.DOWN, now
        # Grows whenever the dial order, the set of servers or the pace of checks may have changed.
        self.version = 0
        self.wake = wake
        # The latest sign of trouble or operator's order, which wakes the checks that rest.
        self.news_at = now
        self._deadline = math.inf
        # Whether a failing server has connections: any check may then supply the refuge that frees them.
        self.seeks_refuge = False

        # Questions that one part answers alone. None changes anything.
        self.find = roster.find
        self.can_spare = self.drains.can_spare
        self.plan_drain = self.drains.plan
        self.plan_failback = self.failbacks.plan
        self.choice = self.placement.choice
        self.fates = self._closing.fates

    @property
    def rules(self) -> Rules:
        return self.roster.rules

    @property
    def default(self) -> Address | None:
        return self.roster.default

    @property
    def good(self) -> list[Server]:
        return self.placement.good

    @property
    def listed(self) -> list[Address]:
        return [address for address, row in self.rows.items() if row.listed]

    def home(self) -> Address | None:
        server = self.placement.home()
        return server.address.named if server else None

    # Settings, discovery and operators

    def set_rules(self, rules: Rules, now: float) -> None:
        self.roster.set_rules(rules)
        self.settle(now)

    def set_members(
        self,
        listed: Sequence[Address],
        default: Address | None,
        kept: Collection[Address],
        now: float,
        why: str,
        actor: str | None = None,
        awaited: Mapping[Address, bool] | None = None,
    ) -> None:
        """Replace the list, the default and the servers kept to fall back on.

        The ``awaited`` ones are checked even if they are not kept. Each comes with whether it is missing.
        """
        self.roster.set_members(listed, default, kept, now, why, actor, awaited or {})
        self.settle(now)

    def set_records(self, name: Address, ips: Sequence[str], now: float) -> None:
        if self.roster.set_records(name, ips, now):
            self.settle(now)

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
        self.settle(now)

    def set_fleet_drains(
        self, drains: Mapping[Address, Drain], now: float, lifted_by: Mapping[Address, str] | None = None
    ) -> None:
        if self.drains.set_fleet(drains, lifted_by or {}, now):
            self._after_news(now)

    def failback(
        self,
        address: Address | None,
        over: float,
        now: float,
        actor: str,
        phase: float = 1.0,
        leave_busy: bool = False,
    ) -> None:
        """With ``leave_busy``, a connection that is never quiet stays where it is."""
        self.failbacks.start(self.plan_failback(address), over, now, actor, phase, leave_busy)
        self._after_news(now)

    # Checks

    def check_finished(
        self,
        address: Address,
        finding: Finding,
        began: float,
        now: float,
        is_fresh: bool = True,
        is_overdue: bool = False,
    ) -> bool | None:
        """Whether the check counted as a pass, as a failure, or (None) as nothing."""
        check = Check(began, now, finding.outcome, finding.detail, is_fresh, is_overdue)
        self.evidence.note_warnings(self.servers[address], finding)
        return self._weigh(address, now, lambda server: self.evidence.count_check(server, check))

    def check_is_late(self, address: Address, now: float) -> None:
        self._weigh(address, now, lambda server: self._blame.note_bad_check(server, "was late", now))

    def _weigh(self, address: Address, now: float, count: Callable[[Server], T]) -> T:
        """Count a fact about a server, and settle if it has changed anything that others depend on."""
        server = self.servers[address]
        before, was_well = _standing(server), _is_well(server)
        result = count(server)
        if was_well and not _is_well(server):
            self._after_news(now)
        elif _standing(server) != before:
            self.settle(now)
        elif self.seeks_refuge or (server.failing and server.connections):
            self.wake()
        return result

    # Dials and connections

    def first_choice(self) -> Address | None:
        server = self.placement.first()
        return server.address if server else None

    def good_choice(self) -> Address | None:
        """The first choice, if any server is good."""
        placement = self.placement
        if placement.favourite is not None:
            return placement.favourite.address
        return placement.least_loaded.first().address if placement.least_loaded else None

    def good_choices(self) -> list[Address]:
        """The good servers that take new clients: one, or several if clients are spread."""
        if favourite := self.placement.favourite:
            return [favourite.address]
        return [server.address for server in self.good if server in self.placement.next_in_line]

    def dial_order(self) -> list[Address]:
        return [server.address for server in self.placement.order()]

    def may_join_race(self, candidate: Address, racing: Iterable[Address]) -> bool:
        return may_join_race(self.servers[candidate], [self.servers[address] for address in racing])

    def is_last_resort(self, address: Address) -> bool:
        return self.servers[address].last_resort

    def dial_started(self, address: Address) -> int:
        """A ticket for ``dial_won``. Each dial ends in that, ``dial_failed`` or ``dial_abandoned``."""
        server = self.servers[address]
        server.dials += 1
        server.last_turn = self.roster.turn = self.roster.turn + 1
        if least_loaded := self.placement.least_loaded:
            least_loaded.update(server)
        return server.departures

    def dial_abandoned(self, address: Address) -> None:
        server = self.servers[address]
        server.dials -= 1
        self._load_fell(server)

    def dial_failed(self, address: Address, fault: Fault, began: float, now: float) -> None:
        self.dial_abandoned(address)
        if fault.outcome is not Outcome.LOCAL:
            self.request_recheck(
                address, f"a client could not dial it ({fault.detail})", now, dial_failed=True
            )
            self._weigh(address, now, lambda s: self.evidence.count_failed_dial(s, fault, began, now))

    def dial_won(self, address: Address, ticket: int, now: float) -> int | None:
        """The new connection's serial number; None if the server was drained or removed meanwhile."""
        server = self.servers[address]
        if server.state is not ACTIVE and (ticket != server.departures or not server.dialable):
            self.dial_abandoned(address)
            return None
        serial = self.roster.next_serial
        self.roster.next_serial = serial + 1
        server.dials -= 1
        server.connections += 1
        server.last_serial = serial
        if server.state is not ACTIVE:
            # It may become ACTIVE, or its checks may have to wake. Otherwise only a closing can follow.
            if server.connections > 1 or server.last_resort:
                self.wake()
            elif self.placement.activate_beside_others(server, now):
                self._announce_change()
            else:
                self.settle(now)
        return serial

    def connected_at_once(self, address: Address, now: float) -> int:
        """``dial_started`` and ``dial_won`` in one, for a dial to ``good_choice`` that needed no wait."""
        server, roster = self.servers[address], self.roster
        if server.state is not ACTIVE or self.placement.least_loaded:
            serial = self.dial_won(address, self.dial_started(address), now)
            assert serial is not None
            return serial
        server.connections += 1
        serial = server.last_serial = roster.next_serial
        roster.next_serial = serial + 1
        return serial

    def connection_found(self, address: Address, now: float) -> int:
        """Count a connection that we did not dial, such as a pod's in the kernel. Returns its serial number.

        It may be on a server that is drained or has left the list. It is then closed with the others there.
        """
        server, roster = self.servers[address], self.roster
        serial = server.last_serial = roster.next_serial
        roster.next_serial = serial + 1
        server.connections += 1
        has_left = not self.rows[address.named].wanted
        for reason, eviction in server.evictions.items():
            if reason is Reason.DRAIN or (reason is Reason.REMOVAL and has_left):
                eviction.before, eviction.remaining = roster.next_serial, server.connections
        if has_left and Reason.REMOVAL not in server.evictions:
            roster.evict(server, Reason.REMOVAL, now, now + self.rules.drain_timeout)
        if least_loaded := self.placement.least_loaded:
            least_loaded.update(server)
        if server.state is not ACTIVE and server.connections == 1:
            self.settle(now)
        elif not server.good:
            self.wake()
        return serial

    def connection_closed(self, address: Address, serial: int) -> None:
        server = self.servers[address]
        server.connections -= 1
        if server.evictions:
            for eviction in server.evictions.values():
                if serial < eviction.before:
                    eviction.remaining -= 1
        if self.placement.least_loaded or not server.listed:
            self._load_fell(server)

    def _load_fell(self, server: Server) -> None:
        if least_loaded := self.placement.least_loaded:
            least_loaded.update(server)
        if not server.listed and not server.connections:
            self.wake()

    # What clients meet

    def hello_seen(self) -> None:
        self._hellos.clients += 1

    def may_repeat_hello(self, candidate: Address, racing: Iterable[Address], now: float) -> bool:
        """A yes is spent from the pool's budget for extra ClientHellos."""
        rivals = [self.servers[address] for address in racing]
        return self._hellos.spend(self.servers[candidate], rivals, self.rules, now)

    def has_passed_since(self, address: Address, moment: float) -> bool:
        server = self.servers.get(address)
        return (
            server is not None
            and server.health.phase is Phase.PASSING
            and server.health.has_passed_since(moment)
        )

    def race_lost(self, address: Address, how: str, now: float) -> None:
        """Another server did better with the same bytes."""
        if address in self.servers:
            self._weigh(address, now, lambda server: self._blame.mark_suspect(server, how, now))

    def request_recheck(self, address: Address, why: str, now: float, dial_failed: bool = False) -> None:
        """A client has fared badly, which may be its own fault."""
        health = self.servers[address].health
        if health.recheck is None or (dial_failed and not health.turns_clients_away):
            health.recheck = Recheck(now, why, dial_failed)
            self._announce_change()

    # The record

    def note_order_done(self, order: CloseOrder, count: int, now: float, of_pods: int = 0) -> None:
        trouble = self.servers[order.server].health.trouble
        to = next((a.named for a in self.dial_order() if a != order.server), None)
        facts = {"actor": order.actor, "began": order.began, "to": to, "cause": trouble and trouble.cause}
        self.roster.record(
            Kind.CLOSED, order.server, now, order.reason, order.detail, count=count, of_pods=of_pods, **facts
        )

    def note_count(self, tally: Tally, count: int, now: float) -> None:
        """Of what happened to connections without an order."""
        kind, address, reason, detail, to, from_pod = tally
        of_pods = count * from_pod
        if kind is not Kind.LOST or reason:
            self.roster.record(
                kind, address, now, reason, detail, count=count, of_pods=of_pods, to=to and to.named
            )
        elif address is not None and address in self.servers:
            self.evidence.count_ended_connections(self.servers[address], count, now, of_pods)

    # Time

    def advance(self, now: float, last_byte: Callable[[Address], float]) -> list[CloseOrder]:
        """Apply what time has brought. The caller obeys the orders, notes the closings, and asks again."""
        self._deadline = math.inf
        if self._expire(now):
            self.settle(now)
        self._deadline = min(self._deadline, self.returns.advance(now))
        # One that has just been emptied must forget how long its last closing waited.
        carrying = [server for server in self.servers.values() if server.connections or server.due_since]
        self.seeks_refuge = any(server.failing and server.connections for server in carrying)
        orders = []
        for server in carrying:
            order, due = self._closing.take_order(server, last_byte(server.address), now)
            orders += [order] if order else []
            self._deadline = min(self._deadline, due)
        return orders

    def next_deadline(self) -> float | None:
        return None if self._deadline == math.inf else self._deadline

    def _expire(self, now: float) -> bool:
        """Whether anything has come to its end."""
        rules, changed = self.rules, False
        for server in list(self.servers.values()):
            is_in_use = server.wanted or server.connections or server.dials
            if not is_in_use and (server.outdated or not self.rows[server.address.named].awaited):
                self.roster.forget(server)
                changed = True
                continue
            if server.state is PREFERRED and self._is_due(server.since + rules.preferred_for, now):
                reason = f"{span(rules.preferred_for)} without a failure"
                changed |= self.roster.move(server, Trigger.AGED, now, reason)
            setbacks = server.setbacks
            if setbacks.demotion and self._is_due(setbacks.demotion.until, now):
                self._blame.end_demotion(server, now)
                changed = True
            if setbacks.falls and server.good and now > setbacks.falls[-1] + rules.fall_memory:
                setbacks.falls = ()
        if self.guard.is_on and self._is_due(self.guard.until, now):
            self.guard.end(now, f"no server has failed for {span(rules.guard_for)}")
            changed = True
        return changed

    def _is_due(self, moment: float, now: float) -> bool:
        if moment > now:
            self._deadline = min(self._deadline, moment)
        return moment <= now

    def _after_news(self, now: float) -> None:
        self.news_at = now
        self.settle(now)

    def settle(self, now: float) -> None:
        """Work out again all that follows from the servers' records."""
        self.drains.review(now)
        self.placement.review(now)
        self.failbacks.review()
        if (status := self._find_status()) is not self.status:
            self.status, self.status_since = status, now
        self._announce_change()

    def _announce_change(self) -> None:
        self.version += 1
        self.wake()

    def _find_status(self) -> Status:
        listed, servers = self.listed, self.servers.values()
        if self.good:
            all_good = len({server.address.named for server in self.good}) == len(listed)
            none_missing = not any(row.missing for row in self.rows.values())
            return Status.OK if all_good and none_missing else Status.DEGRADED
        if not listed and any(s.passing_standby and s.address.named == self.default for s in servers):
            # With no list there is nothing to have fallen back from.
            return Status.OK
        return Status.FALLBACK if any(server.dialable for server in servers) else Status.DOWN


def _standing(server: Server) -> object:
    """All that a fact can change about a server's place in the order, or about its next check."""
    return server.state, server.is_own, server.health.phase, server.suspect, server.health.turns_clients_away


def _is_well(server: Server) -> bool:
    return server.health.trouble is None and not server.suspect
