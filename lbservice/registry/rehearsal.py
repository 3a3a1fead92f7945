"""A preview is a rehearsal: the real change is made on a copy of the registry, whose clock is run on.

Each server's checks go on as they last did, a new server's pass, and no client comes or goes. What a second
copy does without the change would happen anyway, and is told apart.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from lbservice.base.address import Address
from lbservice.base.outcome import Outcome
from lbservice.registry import observe
from lbservice.registry.closing import Wait
from lbservice.registry.events import CloseOrder, Event, Reason
from lbservice.registry.order import Criterion
from lbservice.registry.registry import Registry
from lbservice.registry.rules import Rules
from lbservice.registry.state import Check, Condition, Server
from lbservice.registry.states import Status

Change = Callable[[Registry, float], object]
_CHECKS_IN_A_TURN = 200
# One server's pass can turn another's 401 into a failure. This many such steps are followed.
_LONGEST_CHAIN = 4


class Batch(NamedTuple):
    """The connections that are closed for one reason. The times are in seconds from the change, at the
    earliest and at the latest."""

    connections: int
    first: float
    last: float

    def plus(self, other: "Batch | None") -> "Batch":
        if other is None:
            return self
        count = self.connections + other.connections
        return Batch(count, min(self.first, other.first), max(self.last, other.last))


_Closed = dict[Address, dict[Reason, Batch]]


class Destination(NamedTuple):
    """Where new clients go. With no address they are refused."""

    addresses: tuple[Address, ...]
    # Whether the pool is content with them. With an empty list, it is content with a default that works.
    is_good: bool
    is_default: bool


class Detour(NamedTuple):
    """By the time of the first closing, new clients no longer go where they did just after the change."""

    to: Destination
    # One new connection before then would make the earlier destination ACTIVE, and so keep it the choice.
    only_if_idle: bool


@dataclass(frozen=True, slots=True)
class Rehearsal:
    # What the change closes, or closes sooner; what is closed with or without it; and what it saves.
    closings: Mapping[Reason, Batch]
    anyway: Mapping[Reason, Batch]
    spared: int
    # How many connections it leaves waiting for something that does not come, such as a good server.
    waiting: Mapping[Wait, int]
    # Just before the change, just after it, and once the checks have caught up with it.
    before: Destination
    next: Destination
    later: Destination
    detour: Detour | None
    events: Sequence[Event]
    # Once the checks have caught up: each server's condition, and which servers are kept to fall back on.
    conditions: Mapping[Address, Condition]
    standbys: Collection[Address]

    @property
    def closes(self) -> int:
        return sum(batch.connections for batch in self.closings.values())

    @property
    def within(self) -> float | None:
        return max((batch.last for batch in self.closings.values()), default=None)


def rehearse(
    registry: Registry, change: Change, last_byte: Callable[[Address], float], now: float
) -> Generator[None, None, Rehearsal]:
    """Raises what the change raises. It yields between pieces of its work, so that traffic can run."""
    before = _destination(registry)
    with_it = _Run(registry, last_byte, now)
    yield
    without = _Run(with_it.registry, with_it.last_byte, now)
    yield
    with with_it.registry.listening() as events:
        change(with_it.registry, now)
    destination = _destination(with_it.registry)
    yield from with_it.play()
    yield from without.play()

    closings, anyway = _tell_apart(with_it.closed, without.closed)
    spared = (without.losses() - with_it.losses()).total()
    waiting: Counter[Wait] = Counter()
    for (_, wait), count in (with_it.waiting() - without.waiting()).items():
        waiting[wait] += count
    return Rehearsal(
        closings,
        anyway,
        spared,
        waiting,
        before,
        destination,
        with_it.later,
        with_it.detour,
        events,
        with_it.conditions,
        with_it.standbys,
    )


def _tell_apart(with_it: _Closed, without: _Closed) -> tuple[dict[Reason, Batch], dict[Reason, Batch]]:
    """The change's own closings, and those of connections that would have gone no later without it."""
    own: dict[Reason, Batch] = {}
    anyway: dict[Reason, Batch] = {}
    for server, batches in with_it.items():
        matched = 0
        for reason, batch in sorted(batches.items(), key=lambda item: item[1].last):
            by_then = sum(
                usual.connections for usual in without.get(server, {}).values() if usual.last <= batch.last
            )
            common = min(batch.connections, by_then - matched)
            matched += common
            for table, count in ((anyway, common), (own, batch.connections - common)):
                if count:
                    table[reason] = batch._replace(connections=count).plus(table.get(reason))
    return own, anyway


def _destination(registry: Registry) -> Destination:
    choice = registry.choice()
    addresses = dict.fromkeys(server.address.named for server in choice.sharing) if choice else ()
    is_good = registry.status in (Status.OK, Status.DEGRADED)
    return Destination(tuple(addresses), is_good, list(addresses) == [registry.default])


def _detour(registry: Registry, earlier: Destination) -> Detour | None:
    present, choice = _destination(registry), registry.choice()
    if present.addresses == earlier.addresses:
        return None
    passed_over = choice.passed_over if choice else {}
    # Being ACTIVE outranks these two criteria.
    nearly_chosen = [*passed_over.get(Criterion.RESTARTED, ()), *passed_over.get(Criterion.HASH, ())]
    left_out = {server.address.named for server in nearly_chosen if server.good} - {*present.addresses}
    return Detour(present, len(earlier.addresses) == 1 and earlier.addresses[0] in left_out)


class _Run:
    later: Destination
    detour: Detour | None = None

    def __init__(self, registry: Registry, last_byte: Callable[[Address], float], now: float) -> None:
        self.registry = registry.copy()
        self.closed: _Closed = {}
        self.conditions: dict[Address, Condition] = {}
        self.standbys: set[Address] = set()
        self._has_caught_up = False
        self._began = self._now = self._previous = now
        recently = now - registry.rules.recent_byte
        self._sending = {
            a for a, server in registry.servers.items() if server.connections and last_byte(a) > recently
        }

    def last_byte(self, address: Address) -> float:
        return math.inf if address in self._sending else -math.inf

    def losses(self) -> Counter[Address]:
        return Counter(
            {a: sum(b.connections for b in batches.values()) for a, batches in self.closed.items()}
        )

    def waiting(self) -> Counter[tuple[Address, Wait]]:
        servers, fates = self.registry.servers.items(), self.registry.fates
        return Counter(
            {(a, f.wait): f.count for a, s in servers for f in fates(s, self.last_byte(a), self._now)}
        )

    def play(self) -> Generator[None, None, None]:
        registry, rules, gap = self.registry, self.registry.rules, self._time_for_a_round()
        steps_left = rules.rehearsal_work // (len(registry.servers) + 1)
        # Checks have caught up when this many rounds have moved no server on. Closings may call for more.
        enough = max(rules.rise, rules.fall) + 1
        rounds, caught_up, last_round, next_round = 0, enough, 0, self._now + gap
        while True:
            if self._close_what_is_due() or registry.state.checks_due:
                last_round = rounds + 1 + registry.seeks_refuge
            yield
            self._previous, deadline = self._now, registry.next_deadline() or math.inf
            steps_left -= 1
            if steps_left < 0:
                deadline = max(deadline, 2 * self._now - self._began + gap)
            if rounds < max(caught_up, last_round) and next_round <= deadline:
                self._now = max(self._now, next_round)
                has_changed = yield from self._repeat_checks(gap)
                rounds, next_round = rounds + 1, self._now + gap
                if has_changed and rounds <= caught_up:
                    caught_up = min(rounds + enough, _LONGEST_CHAIN * enough)
                if rounds == caught_up:
                    self._note_outcome()
            elif deadline < math.inf:
                self._now = deadline
            else:
                return

    def _note_outcome(self) -> None:
        """The checks have caught up with the change."""
        rows = self.registry.rows
        self._has_caught_up, self.later = True, _destination(self.registry)
        self.conditions = {address: row.best.condition for address, row in rows.items()}
        self.standbys = {address for address, row in rows.items() if row.wanted and not row.listed}

    def _time_for_a_round(self) -> float:
        """The longest that it may take until each check that matters has begun afresh, and ended."""
        servers, gap = self.registry.servers.values(), _longest_interval(self.registry.rules)
        if all(server.steady_since is not None for server in servers if server.connections):
            return gap
        checks = filter(None, (server.evidence.last_check for server in servers))
        return max([gap, *(2 * (check.ended - check.began) for check in checks)])

    def _repeat_checks(self, gap: float) -> Generator[None, None, bool]:
        """Returns whether that moved any server on, towards good or towards failing."""
        registry, now = self.registry, self._now
        progress = [observe.progress(server) for server in registry.servers.values()]
        # A new server is checked at once, and then at its own pace, even if others make the round long.
        checks_of_a_newcomer = math.ceil(gap / _longest_interval(registry.rules))
        any_is_proven = observe.another_passes(registry.state, None)
        # What a 401 or 403 counts as depends on the other servers' checks, so those come first.
        for number, server in enumerate(sorted(registry.servers.values(), key=_was_not_let_in), 1):
            evidence = server.evidence
            last = evidence.last_pass if server.slow else evidence.last_check
            check = last or Check(now, now, Outcome.PASSED, "")
            # A 401 or 403 is a pass only while no good server answers better.
            is_steady = _is_sound(server) if any_is_proven else server.steady_since is not None
            if registry.seeks_refuge or evidence.recheck or not is_steady:
                again = replace(check, began=now - (check.ended - check.began), ended=now, is_fresh=True)
                if again.is_overdue and not server.failing:
                    observe.count_check(server, replace(again, outcome=Outcome.TIMEOUT, is_overdue=False))
                for _ in range(1 if last else checks_of_a_newcomer):
                    observe.count_check(server, again)
            if not number % _CHECKS_IN_A_TURN:
                yield
        registry.settle(now)
        return progress != [observe.progress(server) for server in registry.servers.values()]

    def _close_what_is_due(self) -> bool:
        closed = False
        while orders := [
            o for o in self.registry.advance(self._now, self.last_byte) if o.silent_since is None
        ]:
            if self._has_caught_up and not self.closed:
                self.detour = _detour(self.registry, self.later)
            for order in orders:
                self._obey(order)
            closed = True
        return closed

    def _obey(self, order: CloseOrder) -> None:
        server = self.registry.servers[order.server]
        for serial in [serial for serial in _serials(server) if serial in order.serials][: order.count]:
            self.registry.connection_closed(order.server, serial)
        # What depends on a check may come sooner than it does here. A stride may have passed a deadline.
        first, last, eviction = self._began, self._now, server.evictions.get(order.reason)
        if eviction and eviction.deadline > self._previous:
            last = min(self._now, eviction.deadline)
            first = first if self._checks_may_hasten(server) else last
        batch = Batch(order.count, round(first - self._began, 3), round(last - self._began, 3))
        batches = self.closed.setdefault(order.server, {})
        batches[order.reason] = batch.plus(batches.get(order.reason))

    def _checks_may_hasten(self, server: Server) -> bool:
        """Whether a check may start a closing of the server's connections, or already has in this run."""
        return (
            not _is_sound(server)
            or self.registry.drains.is_set_aside(server.key.name)
            or any(eviction.began > self._began for eviction in server.evictions.values())
        )


def _longest_interval(rules: Rules) -> float:
    return rules.interval * (1 + rules.jitter)


def _was_not_let_in(server: Server) -> bool:
    check = server.evidence.last_check
    return check is not None and check.outcome is Outcome.UNAUTHORIZED


def _is_sound(server: Server) -> bool:
    check = server.evidence.last_check
    return server.steady_since is not None and (check is None or check.outcome is Outcome.PASSED)


def _serials(server: Server) -> list[int]:
    """Stand-ins for its connections, oldest first. All that matters of one is which evictions concern it."""
    serials: list[int] = []
    for eviction in sorted(server.evictions.values(), key=lambda eviction: eviction.before):
        serials += [eviction.before - 1] * (eviction.remaining - len(serials))
    return serials + [server.last_serial] * (server.connections - len(serials))
