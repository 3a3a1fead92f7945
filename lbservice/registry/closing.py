"""When a server's connections are closed, and why. The driver and the pages read the same ``Fate``."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

from lbservice.base.outcome import Outcome
from lbservice.base.text import exact_span
from lbservice.registry.events import CloseOrder, Reason
from lbservice.registry.eviction import Eviction
from lbservice.registry.health import NEVER, Trouble
from lbservice.registry.placement import Placement
from lbservice.registry.refuge import find_refuge, time_to_answer, unanswered_since
from lbservice.registry.roster import Roster
from lbservice.registry.server import Server
from lbservice.registry.stampede import StampedeGuard
from lbservice.registry.states import STANDBY

_EVERY_SERIAL = range(sys.maxsize)
_AT_ONCE = {
    Reason.REMOVAL: "it left the list, and drain_timeout is over",
    Reason.DRAIN: "the drain's deadline has come",
    Reason.FORCED_FAILBACK: "ordered at once",
}


class Wait(Enum):
    """Why the connections are still open."""

    DEADLINE = auto()
    # A planned closing: before its deadline, and after it while connections are still busy.
    PLANNED = auto()
    QUIET = auto()
    # The same for one that leaves busy connections, and then those that it has left.
    PLANNED_IF_QUIET = auto()
    QUIET_OR_LEFT = auto()
    LEFT = auto()
    # The four graces of a failing server.
    SHUTTING_DOWN = auto()
    FINISHING = auto()
    SLOW = auto()
    SENDING = auto()
    # These have no deadline.
    SHARES = auto()
    NO_REFUGE = auto()
    NO_GOOD_SERVER = auto()
    NO_TRUSTED_SERVER = auto()


@dataclass(frozen=True, slots=True)
class Fate:
    """What one rule has in store for ``count`` of a server's connections, if nothing changes."""

    reason: Reason
    count: int
    wait: Wait
    # By when they have all gone, and when the rule must be asked again.
    deadline: float = math.inf
    due: float = math.inf
    # What must be closed now.
    order: CloseOrder | None = None


def _what_it_spares(order: CloseOrder) -> tuple[float, bool]:
    """Of a server's orders, the one that spares the fewest connections is carried out first."""
    return order.pause or 0.0, order.silent_since is not None


class Closing:
    def __init__(self, roster: Roster, placement: Placement, guard: StampedeGuard) -> None:
        self._roster = roster
        self._placement = placement
        self._guard = guard

    def fates(self, server: Server, last_byte: float, now: float) -> Iterator[Fate]:
        """Changes nothing. ``last_byte`` is when the server last sent a client anything."""
        if server.connections:
            if server.failing and (trouble := server.health.trouble):
                yield self._for_failure(server, trouble, last_byte, now)
            if server.state is STANDBY:
                yield from self._for_automatic_failback(server, now)
            yield from self._for_deadlines(server, now)

    def take_order(self, server: Server, last_byte: float, now: float) -> tuple[CloseOrder | None, float]:
        """The order to carry out now, if any, and when to ask again."""
        for eviction in server.evictions.values():
            if eviction.total is None and now >= eviction.opens_at:
                eviction.total = eviction.surplus
        fates = list(self.fates(server, last_byte, now))
        server.due_since = {
            fate.reason: server.due_since.get(fate.reason, now)
            for fate in fates
            if fate.reason is not Reason.FAILURE and (fate.order or fate.wait is Wait.LEFT)
        }
        order = min((fate.order for fate in fates if fate.order), key=_what_it_spares, default=None)
        if order and order.reason is Reason.FAILURE and server.health.trouble:
            server.health.trouble.last_closing_at = now
            if order.count < server.connections:
                server.setbacks.share = order.count
        return order, min((fate.due for fate in fates if fate.due > now), default=math.inf)

    def _for_failure(self, server: Server, trouble: Trouble, last_byte: float, now: float) -> Fate:
        rules, count = self._roster.rules, server.connections

        def order(why: str, count: int = count, serials: range = _EVERY_SERIAL) -> CloseOrder:
            detail = f"{trouble.detail}, {why}"
            return CloseOrder(server.address, count, serials, Reason.FAILURE, detail, began=trouble.since)

        if rules.strict:
            return Fate(Reason.FAILURE, count, Wait.DEADLINE, now, now, order("and the pool is strict"))
        refuge = find_refuge(server, self._roster.servers.values(), rules)
        if refuge is None:
            return Fate(Reason.FAILURE, count, Wait.NO_REFUGE)
        why = f"while {refuge.address.label} {'is only slow' if refuge.slow else 'works'}"
        silent_at, check = last_byte + rules.recent_byte, server.health.last_check
        # Whatever closes only some of them waits for another failed check before it closes more.
        failed_again = check is not None and check.began > trouble.last_closing_at

        wait, deadline = self._grace(server, trouble, refuge)
        due = min(deadline, silent_at) if wait is Wait.SENDING else deadline
        shares = self._guard.is_on and (now < silent_at or trouble.cause is Outcome.ERROR)
        if now < due:
            fate = Fate(Reason.FAILURE, count, wait, deadline, due)
            fate = replace(fate, wait=Wait.SHARES, deadline=math.inf) if shares else fate
            if wait is Wait.SENDING and failed_again and server.has_unproven_connections:
                # It may serve only its older connections. The newer ones must show their own signs of life.
                unproven = order(why, serials=range(server.health.unproven_from, sys.maxsize))
                return replace(fate, order=replace(unproven, silent_since=now - rules.recent_byte))
            return fate
        if shares:
            share = min(max(server.setbacks.share, math.ceil(count / rules.guard_shares)), count)
            some = order(f"{why}; a share at a time, for the stampede guard", share) if failed_again else None
            return Fate(
                Reason.FAILURE, count, Wait.SHARES, due=silent_at if silent_at > now else math.inf, order=some
            )
        return Fate(Reason.FAILURE, count, Wait.DEADLINE, now, now, order(why))

    def _grace(self, server: Server, trouble: Trouble, refuge: Server) -> tuple[Wait, float]:
        rules, setbacks = self._roster.rules, server.setbacks
        announced_at = setbacks.shutdown_announced_at if trouble.announced_shutdown else None
        until = announced_at + rules.drain_timeout if announced_at else setbacks.stretch_began + rules.grace
        if trouble.cause in (Outcome.TIMEOUT, Outcome.NO_SOURCE) and not server.slow:
            if refuge.slow:
                patience = rules.sending_patience_factor * time_to_answer(refuge, rules)
                until = max(until, unanswered_since(server) + patience)
            return Wait.SENDING, until
        if announced_at:
            return Wait.SHUTTING_DOWN, until
        if server.slow:
            return Wait.SLOW, until
        return (Wait.FINISHING, until) if trouble.cause is Outcome.REFUSED else (Wait.DEADLINE, NEVER)

    def _for_automatic_failback(self, server: Server, now: float) -> Iterator[Fate]:
        # Connections from its time in the list wait for the removal rule.
        earlier, reason = server.evictions.get(Reason.REMOVAL), Reason.AUTOMATIC_FAILBACK
        count = server.connections - (earlier.remaining if earlier else 0)
        # Clients that a server has just turned away would be turned away again.
        good = self._placement.good
        trusted = next(
            (other for other in good if not (other.suspect or other.health.turns_clients_away)), None
        )
        if count and trusted:
            serials = range(earlier.before if earlier else 0, sys.maxsize)
            order = CloseOrder(server.address, count, serials, reason, f"{trusted.address} is good")
            began = server.due_since.get(reason, now)
            fate = Fate(reason, count, Wait.PLANNED, began, now, replace(order, began=began))
            yield self._at_a_quiet_moment(server, fate, now, lambda _: count)
        elif count and any(other.listed for other in self._roster.servers.values()):
            yield Fate(reason, count, Wait.NO_TRUSTED_SERVER)

    def _for_deadlines(self, server: Server, now: float) -> Iterator[Fate]:
        for reason, eviction in server.evictions.items():
            if not eviction.surplus:
                continue
            if reason is Reason.REMOVAL and not self._placement.good:
                yield Fate(reason, eviction.surplus, Wait.NO_GOOD_SERVER)
            else:
                yield self._for_deadline(server, reason, eviction, now)

    def _for_deadline(self, server: Server, reason: Reason, eviction: Eviction, now: float) -> Fate:
        rules = self._roster.rules
        due, count = eviction.next_step(now, rules)
        detail = f"spread over {exact_span(eviction.over)}" if eviction.over else _AT_ONCE[reason]
        serials = range(eviction.before)
        order = CloseOrder(server.address, count, serials, reason, detail, eviction.actor, eviction.began)
        fate = Fate(reason, eviction.surplus, Wait.PLANNED, eviction.deadline, due, order if count else None)
        if eviction.leave_busy:
            return self._only_at_a_quiet_moment(server, fate, now)
        return self._at_a_quiet_moment(server, fate, now, lambda moment: eviction.next_step(moment, rules)[1])

    def _at_a_quiet_moment(
        self, server: Server, fate: Fate, now: float, due_by: Callable[[float], int]
    ) -> Fate:
        """The longer a planned closing has waited, the less quiet it asks for, and in the end none.

        ``due_by`` says how many of the connections that are still open were due to be closed by a time.
        """
        if fate.order is None:
            return fate
        rules, since = self._roster.rules, server.due_since.get(fate.reason, now)
        order = replace(fate.order, pause=rules.long_pause)
        for waited, pause in ((rules.long_pause_for, rules.short_pause), (rules.quiet_wait, None)):
            if now >= since + waited and (count := due_by(max(now - waited, since))):
                order = replace(order, count=count, pause=pause)
        if order.pause is None:
            order = replace(order, detail=f"{order.detail}; no quiet moment came")
        return self._waiting(fate, order, Wait.QUIET, since, now)

    def _only_at_a_quiet_moment(self, server: Server, fate: Fate, now: float) -> Fate:
        """For a drain or a failback that leaves the connections that stay busy."""
        rules, since = self._roster.rules, server.due_since.get(fate.reason, now)
        fate = replace(fate, wait=Wait.PLANNED_IF_QUIET)
        if fate.order is None:
            return fate
        if now >= max(fate.deadline, since) + rules.quiet_wait:
            return Fate(fate.reason, fate.count, Wait.LEFT)
        return self._waiting(
            fate, replace(fate.order, pause=rules.long_pause), Wait.QUIET_OR_LEFT, since, now
        )

    def _waiting(self, fate: Fate, order: CloseOrder, wait: Wait, since: float, now: float) -> Fate:
        """While an order waits for quiet, it is given again and again. ``wait`` holds after the deadline."""
        rules = self._roster.rules
        latest = max(fate.deadline, since) + rules.quiet_wait
        is_patient = order.pause == rules.long_pause
        again = rules.look_for_long_pause_every if is_patient else rules.look_for_short_pause_every
        fate = replace(fate, order=order, due=min(now + again, latest))
        return fate if now < fate.deadline else replace(fate, wait=wait, deadline=latest)
