"""The registry's one door. The package's docstring says how the files behind it work together."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

import msgspec

from lbservice.base.address import Address
from lbservice.base.endings import ConnectionEnding
from lbservice.base.outcome import Fault, Finding, Outcome
from lbservice.base.text import span
from lbservice.base.token_bucket import TokenBucket
from lbservice.registry import closing, drains, observe, order, orders
from lbservice.registry.closing import Fate
from lbservice.registry.events import CloseOrder, Event, Kind, Reason, Tally
from lbservice.registry.order import Choice
from lbservice.registry.orders import FailbackPlan
from lbservice.registry.pace import Pace
from lbservice.registry.rules import Rules
from lbservice.registry.state import Check, Drain, Drains, Guard, PoolState, Row, Server
from lbservice.registry.states import ACTIVE, Status

T = TypeVar("T")
# The serial numbers of each server's connections.
Serials = Mapping[Address, Sequence[int]]


class Registry:
    """``emit`` receives each event. ``wake`` asks for ``advance`` to be called. Neither may change anything.

    Outside this package, the values that it hands out may be read, but are changed only through its methods.
    """

    def __init__(
        self, rules: Rules, node: str, now: float, emit: Callable[[Event], None], wake: Callable[[], None]
    ) -> None:
        self.wake = wake
        # Grows whenever the dial order, the set of servers or the pace of checks may have changed.
        self.version = 0
        self._deadline = math.inf
        # Whether a failing server has connections. Any check may then supply the refuge that frees them.
        self.seeks_refuge = False
        self._use(_empty_state(rules, now), rules, node, emit)

    def _use(self, state: PoolState, rules: Rules, node: str, emit: Callable[[Event], None]) -> None:
        state.link(rules, node, emit)
        self.state, self.servers, self.rows = state, state.servers, state.rows
        # Every connection reads the lineup, and finds it sooner here than in the state.
        self._lineup = state.lineup = order.line_up_as_it_is(state)

    # Copies and handovers

    def export(self) -> bytes:
        """The whole state, in the form that ``STATE_VERSION`` names."""
        return msgspec.msgpack.encode(self.state)

    def copy(self) -> "Registry":
        """A registry with the same state, whose events go nowhere."""
        twin = Registry(self.rules, self.state.node, 0.0, lambda event: None, lambda: None)
        twin._use(_decode(self.export()), self.rules, self.state.node, twin.state.emit)
        return twin

    def take_over(self, exported: bytes | None, serials: Serials, now: float) -> None:
        """Carry on from another process's state, with the connections that really came from that process.

        With no state, each server that has connections is a STANDBY until the list is given. A state that
        cannot be read raises ``msgspec.DecodeError``, and changes nothing.
        """
        state = _empty_state(self.rules, now) if exported is None else _decode(exported)
        state.link(self.rules, self.state.node, self.state.emit)
        for address in serials:
            if address not in state.servers:
                row = Row(address.named, now, is_standby=True, is_inherited=True)
                state.add_server(state.rows.setdefault(row.address, row), address)
        for address, server in state.servers.items():
            numbers = serials.get(address, ())
            server.connections, server.dials = len(numbers), 0
            server.last_serial = max(server.last_serial, max(numbers, default=-1))
            state.next_serial = max(state.next_serial, server.last_serial + 1)
            for eviction in server.evictions.values():
                eviction.remaining = sum(number < eviction.before for number in numbers)
        self._use(state, state.rules, state.node, state.emit)
        self._announce_change()

    # Questions. None of them changes anything.

    @property
    def rules(self) -> Rules:
        return self.state.rules

    @property
    def default(self) -> Address | None:
        return self.state.default

    @property
    def status(self) -> Status:
        return self.state.status

    @property
    def status_since(self) -> float:
        return self.state.status_since

    @property
    def drains(self) -> Drains:
        return self.state.drains

    @property
    def guard(self) -> Guard | None:
        return self.state.guard

    @property
    def good(self) -> list[Server]:
        return self._lineup.good

    @property
    def listed(self) -> list[Address]:
        return [address for address, row in self.rows.items() if row.listed]

    def find(self, address: Address) -> Row:
        """Raises ``NotFound``."""
        return self.state.find(address)

    def home(self) -> Address | None:
        server = orders.home(self.state)
        return server.key.name if server else None

    def choice(self) -> Choice | None:
        return order.choice(self.state)

    def first_choice(self) -> Address | None:
        server = order.first_choice(self.state)
        return server.address if server else None

    def good_choice(self) -> Address | None:
        """The first choice, if any server is good."""
        lineup = self._lineup
        if lineup.favourite is not None:
            return lineup.favourite.address
        return lineup.least_loaded.first().address if lineup.least_loaded else None

    def good_choices(self) -> list[Address]:
        """The good servers that take new clients: one, or several if clients are spread."""
        return [server.address for server in self._lineup.next_in_line]

    def takes_new_clients(self, row: Row) -> bool:
        return any(server in self._lineup.next_in_line for server in row.servers)

    def dial_order(self) -> list[Address]:
        return [server.address for server in order.dial_order(self.state)]

    def may_join_race(self, candidate: Address, racing: Iterable[Address]) -> bool:
        return order.may_join_race(self.servers[candidate], [self.servers[address] for address in racing])

    def is_last_resort(self, address: Address) -> bool:
        return self.servers[address].last_resort

    def has_passed_since(self, address: Address, moment: float) -> bool:
        server = self.servers.get(address)
        return server is not None and server.steady_since is not None and server.has_passed_since(moment)

    def fates(self, server: Server, last_byte: float, now: float) -> Iterator[Fate]:
        return closing.fates(server, last_byte, now)

    def pace(self, address: Address, random: Callable[[], float]) -> Pace:
        return Pace(self.servers[address], random)

    def can_spare(self, address: Address) -> bool:
        return drains.can_spare(self.state, address)

    def plan_drain(self, address: Address, drain: Drain, force: bool) -> Drain:
        return drains.plan(self.state, address, drain, force)

    def plan_failback(self, address: Address | None) -> FailbackPlan:
        return orders.plan_failback(self.state, address)

    # Settings, discovery and operators

    def set_rules(self, rules: Rules, now: float) -> None:
        self.state.use_rules(rules)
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
        """Replace the list, the default and the servers that are kept to fall back on.

        The ``awaited`` ones are checked even if they are not kept. Each comes with whether it is missing.
        """
        orders.set_members(self.state, listed, default, kept, awaited or {}, now, why, actor)
        self.settle(now)

    def set_records(self, name: Address, ips: Sequence[str], now: float) -> None:
        if orders.set_records(self.state, name, ips, now):
            self.settle(now)

    def drain(self, address: Address, drain: Drain, now: float, asked: Drain | None = None) -> None:
        drains.add(self.state, address, drain, now, asked or drain)
        self._after_news(now)

    def undrain(self, address: Address, now: float, actor: str) -> None:
        drains.lift(self.state, address, now, actor)
        self._after_news(now)

    def restore_drains(
        self, local: Mapping[Address, Drain], fleet: Mapping[Address, Drain], now: float
    ) -> None:
        """Take up the drains of an earlier run, whose events are in the history already."""
        self.drains.local, self.drains.fleet = dict(local), dict(fleet)
        self.settle(now)

    def set_fleet_drains(
        self, fleet: Mapping[Address, Drain], now: float, lifted_by: Mapping[Address, str] | None = None
    ) -> None:
        if drains.set_fleet(self.state, fleet, lifted_by or {}, now):
            self._after_news(now)

    def failback(
        self,
        address: Address | None,
        over: float,
        now: float,
        actor: str,
        phase: float = 1.0,
        leave_busy: bool = False,
    ) -> bool:
        """Returns whether it changed anything. With ``leave_busy``, connections that are never quiet stay."""
        state, plan = self.state, self.plan_failback(address)
        pinned, was_failing_back = state.pinned, orders.is_failing_back(state)
        with self.listening() as events:
            orders.start_failback(state, plan, over, now, actor, phase, leave_busy)
            self._after_news(now)
        has_effects = any(event.kind is not Kind.FAILBACK for event in events)
        return has_effects or bool(plan.keeps) or was_failing_back or state.pinned != pinned

    @contextmanager
    def listening(self) -> Iterator[list[Event]]:
        """Collects the events that are emitted meanwhile."""
        emit, events = self.state.emit, list[Event]()

        def collect(event: Event) -> None:
            events.append(event)
            emit(event)

        self.state.emit = collect
        try:
            yield events
        finally:
            self.state.emit = emit

    # Checks

    def check_finished(
        self,
        address: Address,
        finding: Finding,
        began: float,
        now: float,
        is_fresh: bool = True,
        is_overdue: bool = False,
        is_answered: bool = True,
    ) -> bool | None:
        """Returns whether the check counted as a pass, as a failure, or (None) as nothing."""
        check = Check(began, now, finding.outcome, finding.detail, is_fresh, is_overdue, is_answered)
        observe.note_warnings(self.servers[address], finding)
        return self._observe(address, now, lambda server: observe.count_check(server, check))

    def check_is_late(self, address: Address, now: float) -> None:
        self._observe(address, now, lambda server: observe.count_late_check(server, now))

    def _observe(self, address: Address, now: float, count: Callable[[Server], T]) -> T:
        """Count a fact about a server, and settle if that has changed anything that others depend on."""
        server = self.servers[address]
        before, was_well = _position(server), _is_well(server)
        result = count(server)
        if was_well and not _is_well(server):
            self._after_news(now)
        elif _position(server) != before:
            self.settle(now)
        elif self.seeks_refuge or (server.failing and server.connections):
            self.wake()
        return result

    # Dials and connections

    def dial_started(self, address: Address) -> int:
        """Returns a ticket for ``dial_won``. A dial ends in that, ``dial_failed`` or ``dial_abandoned``."""
        server, state = self.servers[address], self.state
        server.dials += 1
        server.last_turn = state.turn = state.turn + 1
        if least_loaded := self._lineup.least_loaded:
            least_loaded.update(server)
        return server.departures

    def dial_abandoned(self, address: Address) -> None:
        server = self.servers[address]
        server.dials -= 1
        self._load_fell(server)

    def dial_failed(self, address: Address, fault: Fault, began: float, now: float) -> None:
        self.dial_abandoned(address)
        if fault.outcome is not Outcome.LOCAL:
            why = f"a client could not dial it ({fault.detail})"
            self.request_recheck(address, why, now, dial_failed=True)
            self._observe(address, now, lambda server: observe.count_failed_dial(server, fault, began, now))

    def dial_won(self, address: Address, ticket: int, now: float) -> int | None:
        """Returns the connection's serial number, or None if the server was drained or removed meanwhile."""
        server, state, lineup = self.servers[address], self.state, self._lineup
        is_active = server is lineup.active or server.state is ACTIVE
        if not is_active and (ticket != server.departures or not server.dialable):
            self.dial_abandoned(address)
            return None
        server.dials -= 1
        server.connections += 1
        serial = server.last_serial = state.next_serial
        state.next_serial = serial + 1
        if is_active:
            return serial
        if server.connections > 1 or server.last_resort:
            # The server's state cannot change, but the connection may have to be closed.
            self.wake()
        elif lineup.spreads and server in lineup.front:
            # Settling for each of hundreds of servers would take long.
            observe.activate(server, now)
            self._announce_change()
        else:
            self.settle(now)
        return serial

    def connected_at_once(self, address: Address, now: float) -> int:
        """``dial_started`` and ``dial_won`` in one, for a dial to ``good_choice`` that needed no wait."""
        server, state, lineup = self.servers[address], self.state, self._lineup
        if server is not lineup.active and server.state is not ACTIVE:
            serial = self.dial_won(address, self.dial_started(address), now)
            assert serial is not None
            return serial
        server.connections += 1
        serial = server.last_serial = state.next_serial
        state.next_serial = serial + 1
        if lineup.least_loaded:
            lineup.least_loaded.update(server)
        return serial

    def connection_found(self, address: Address, now: float) -> int:
        """Count a connection that we did not dial, such as a pod's in the kernel. Returns its serial number.

        It may be on a server that is drained or has left the list. It is then closed with the others there.
        """
        server, state = self.servers[address], self.state
        server.connections += 1
        serial = server.last_serial = state.next_serial
        state.next_serial = serial + 1
        closing.include_latest(server, now)
        if least_loaded := self._lineup.least_loaded:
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
        if server is not self._lineup.active:
            self._load_fell(server)

    def _load_fell(self, server: Server) -> None:
        if least_loaded := self._lineup.least_loaded:
            least_loaded.update(server)
        if not server.connections and not server.listed:
            self.wake()

    # What clients meet

    def hello_seen(self) -> None:
        self.state.hellos_seen += 1

    def may_repeat_hello(self, candidate: Address, racing: Iterable[Address], now: float) -> bool:
        """A yes is spent from the pool's budget for extra ClientHellos."""
        return order.spend_extra_hello(self.servers[candidate], [self.servers[a] for a in racing], now)

    def note_first_second(self, address: Address, was_dropped: bool) -> None:
        """A new connection has lasted a second, or its server has ended it before that."""
        server = self.servers[address]
        if server.drops_clients is not was_dropped:
            server.drops_clients = was_dropped
            if least_loaded := self._lineup.least_loaded:
                least_loaded.follow_drops(server)

    def race_lost(self, address: Address, how: str, now: float) -> None:
        """Another server did better with the same bytes."""
        if address in self.servers:
            self._observe(address, now, lambda server: observe.mark_suspect(server, how, now))

    def request_recheck(self, address: Address, why: str, now: float, dial_failed: bool = False) -> None:
        """A client has fared badly, which may be its own fault."""
        if observe.request_recheck(self.servers[address], why, now, dial_failed):
            self._announce_change()

    # The record

    def note_order_done(
        self, order: CloseOrder, count: int, now: float, of_pods: int = 0
    ) -> ConnectionEnding:
        """Returns how those connections ended: they were moved only if another server works."""
        trouble = self.servers[order.server].trouble
        if order.reason is Reason.FAILURE:
            observe.note_clients_cut(self.servers[order.server])
        others = (self.servers[address] for address in self.dial_order() if address != order.server)
        to = next((s.address.named for s in others if s.good or s.is_passing or s.slow), None)
        ending = ConnectionEnding.MOVED if to else ConnectionEnding.LOST
        facts = {"actor": order.actor, "began": order.began, "to": to, "cause": trouble and trouble.cause}
        counts = {"count": count, "of_pods": of_pods, "ending": ending}
        self.state.record(Kind.CLOSED, order.server, now, order.reason, order.detail, **facts, **counts)
        return ending

    def note_count(self, tally: Tally, count: int, now: float) -> None:
        """Record what has happened to connections without an order."""
        kind, address, reason, detail, to, from_pod, ending = tally
        server = self.servers.get(address) if address and kind is Kind.LOST else None
        facts = {"to": to and to.named, "cause": server.trouble.cause if server and server.trouble else None}
        counts = {"count": count, "of_pods": count if from_pod else 0, "ending": ending}
        self.state.record(kind, address, now, reason, detail, **facts, **counts)

    def was_lost(self, address: Address, ended_at: float) -> bool | None:
        """Whether a connection that the server ended at that time was lost. None until its checks tell."""
        server = self.servers.get(address)
        return server is not None and observe.was_lost(server, ended_at)

    # Time

    def advance(self, now: float, last_byte: Callable[[Address], float]) -> list[CloseOrder]:
        """Apply what time has brought. The caller obeys the orders, notes the closings, and asks again."""
        self._deadline = math.inf
        if self._expire(now):
            self.settle(now)
        self._deadline = min(self._deadline, orders.return_to_preferred(self.state, now))
        # A server that has just been emptied must forget how long its last closing waited.
        carrying = [server for server in self.servers.values() if server.connections or server.due_since]
        self.seeks_refuge = any(server.failing and server.connections for server in carrying)
        close_orders, checks_due, self.state.checks_due = [], self.state.checks_due, {}
        for server in carrying:
            its_orders, due = closing.take_orders(server, last_byte(server.address), now)
            close_orders += its_orders
            self._deadline = min(self._deadline, due)
        if self.state.checks_due != checks_due:
            self.version += 1
        return close_orders

    def next_deadline(self) -> float | None:
        return None if self._deadline == math.inf else self._deadline

    def _expire(self, now: float) -> bool:
        """Returns whether anything has come to its end."""
        state, changed = self.state, False
        for server in list(self.servers.values()):
            if not (server.wanted or orders.is_still_needed(server)):
                state.forget(server)
                changed = True
                continue
            if (until := observe.preferred_until(server)) and self._is_due(until, now):
                observe.end_preference(server, now)
                changed = True
            if (demotion := server.setbacks.demotion) and self._is_due(demotion.until, now):
                observe.clear(server, now, "it has stayed good", demotion=True)
                changed = True
        if state.guard and self._is_due(state.guard.until, now):
            observe.end_guard(
                state, now, f"no server has failed under another's clients for {span(self.rules.guard_for)}"
            )
            changed = True
        return changed

    def _is_due(self, moment: float, now: float) -> bool:
        if moment > now:
            self._deadline = min(self._deadline, moment)
        return moment <= now

    def _after_news(self, now: float) -> None:
        self.state.news_at = now
        self.settle(now)

    def settle(self, now: float) -> None:
        """Make the decisions that follow from a change of the state."""
        state = self.state
        drains.review(state, now)
        self._lineup = state.lineup = order.line_up(state, now)
        orders.review_failback(state)
        if (status := self._find_status()) is not state.status:
            state.status, state.status_since = status, now
        self._announce_change()

    def _announce_change(self) -> None:
        self.version += 1
        self.wake()

    def _find_status(self) -> Status:
        listed, servers = self.listed, self.servers.values()
        if self.good:
            passive = [
                server for server in servers if server.is_passive and server.listed and not server.drained
            ]
            all_sound = len({server.row for server in (*self.good, *passive)}) == len(listed)
            none_missing = not any(row.missing for row in self.rows.values())
            return Status.OK if all_sound and none_missing else Status.DEGRADED
        if not listed and any(server.passing_standby and server.row.is_default for server in servers):
            # With no list there is nothing to have fallen back from.
            return Status.OK
        return Status.FALLBACK if any(server.dialable for server in servers) else Status.DOWN


def _empty_state(rules: Rules, now: float) -> PoolState:
    return PoolState(Status.DOWN, now, now, TokenBucket(rules.hello_reserve, rules.hellos_per_second))


def _decode(exported: bytes) -> PoolState:
    return msgspec.msgpack.decode(exported, type=PoolState)


def _position(server: Server) -> object:
    """All that a fact can change about a server's place in the order, or about its next check."""
    return observe.progress(server), server.is_own, server.suspect, server.turns_clients_away


def _is_well(server: Server) -> bool:
    return server.trouble is None and not server.suspect
