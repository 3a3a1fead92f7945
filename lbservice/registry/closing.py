"""The whole answer to "why was this connection closed?". The driver and the pages read the same ``Fate``.

There are three kinds of closing:

- A *failure* closes a failing server's connections, once another server is a refuge and the grace is over.
- An *automatic failback* empties a STANDBY once a listed server is good.
- An *eviction* carries out a drain, a removal, a failback or ``return_after`` by its deadline.

The last two are planned, and so wait a little for a moment at which a connection has no request in flight.
"""

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from lbservice.base.outcome import Outcome
from lbservice.base.text import exact_span
from lbservice.registry.events import CloseOrder, Reason
from lbservice.registry.rules import Rules
from lbservice.registry.state import NEVER, ROUNDING, Check, Eviction, Failing, Passes, Server, Trouble

_EVERY_SERIAL = range(sys.maxsize)
_SIGNS_OF_A_STALL = (Outcome.ERROR, Outcome.TIMEOUT, Outcome.NO_SOURCE)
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
    # The graces of a failing server.
    SHUTTING_DOWN = auto()
    FINISHING = auto()
    SLOW = auto()
    SENDING = auto()
    # These have no deadline.
    SHARES = auto()
    NO_REFUGE = auto()
    COMMON_STALL = auto()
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
    # What must be closed before that, whatever its number: the connections that a failing server ignores.
    ignored: CloseOrder | None = None
    # The servers whose checks will decide, with when each of those checks should begin.
    checks: Mapping[Server, float] = field(default_factory=dict)


def fates(server: Server, last_byte: float, now: float) -> Iterator[Fate]:
    """This changes nothing. ``last_byte`` is when the server last sent a client anything."""
    if not server.connections:
        return
    if server.failing and (trouble := server.trouble):
        yield _for_failure(server, trouble, last_byte, now)
    if server.row.is_standby:
        yield from _for_automatic_failback(server, now)
    for reason, eviction in server.evictions.items():
        if eviction.surplus:
            yield _for_eviction(server, reason, eviction, now)


def take_orders(server: Server, last_byte: float, now: float) -> tuple[list[CloseOrder], float]:
    """Returns the orders to carry out now, and when to ask again."""
    for eviction in server.evictions.values():
        if eviction.total is None and now >= eviction.opens_at:
            eviction.total = eviction.surplus
    its_fates = list(fates(server, last_byte, now))
    server.due_since = {
        fate.reason: server.due_since.get(fate.reason, now)
        for fate in its_fates
        if _is_waiting_for_quiet(server, fate, now)
    }
    for fate in its_fates:
        server.pool.checks_due.update(fate.checks)
        if _waits_out_a_stall(server, fate):
            server.stretch.spared_at = now
    order = min((fate.order for fate in its_fates if fate.order), key=_what_it_spares, default=None)
    orders = [each for each in (*(fate.ignored for fate in its_fates), order) if each]
    if server.trouble and any(each.reason is Reason.FAILURE for each in orders):
        server.trouble.last_closing_at = now
    if order and order.reason is Reason.FAILURE and order.count < server.connections:
        server.stretch.share = order.count
    return orders, min((fate.due for fate in its_fates if fate.due > now), default=math.inf)


def _what_it_spares(order: CloseOrder) -> float:
    """Of a server's orders, the one that spares the fewest connections is carried out first."""
    return order.pause or 0.0


# Failures


def _for_failure(server: Server, trouble: Trouble, last_byte: float, now: float) -> Fate:
    rules, count = server.pool.rules, server.connections

    def order(why: str, count: int = count, serials: range = _EVERY_SERIAL) -> CloseOrder:
        detail = f"{trouble.detail}, {why}"
        return CloseOrder(server.address, count, serials, Reason.FAILURE, detail, began=trouble.since)

    if rules.strict:
        return Fate(Reason.FAILURE, count, Wait.DEADLINE, now, now, order("and the pool is strict"))
    refuges = find_refuges(server)
    if not refuges:
        return Fate(Reason.FAILURE, count, Wait.NO_REFUGE)
    # Until when the failing server is known not to be hung, by the errors with which it answers.
    answers_until = trouble.error_answered_at + rules.recent_byte
    awaited = {
        other: _checks_against_a_stall(server, trouble, other, now < answers_until) for other in refuges
    }
    refuge = next((other for other, checks in awaited.items() if not checks), None)
    if refuge is None:
        checks = min(awaited.values(), key=lambda checks: max(checks.values()))
        return Fate(Reason.FAILURE, count, Wait.COMMON_STALL, due=answers_until, checks=checks)
    why = f"while {refuge.address.label} {'is only slow' if refuge.slow else 'works'}"
    silent_at, check = last_byte + rules.recent_byte, server.evidence.last_check
    # Whatever closes only some of the connections waits for another failed check before it closes more.
    failed_again = check is not None and check.began > trouble.last_closing_at

    wait, deadline = _grace(server, trouble, refuge)
    due = min(deadline, silent_at) if wait is Wait.SENDING else deadline
    in_shares = server.pool.guard is not None and (now < silent_at or trouble.cause is Outcome.ERROR)
    ignored, unproven_from = None, server.evidence.unproven_from
    if wait is Wait.SENDING and failed_again and server.last_serial >= unproven_from:
        # A server can keep serving old connections while it ignores new ones. So a recent connection gets the
        # grace, or waits for its share, only if it has carried data itself.
        recent = order(why, serials=range(unproven_from, sys.maxsize))
        ignored = replace(recent, silent_since=now - rules.recent_byte)
    if now < due:
        fate = Fate(Reason.FAILURE, count, wait, deadline, due, ignored=ignored)
        return replace(fate, wait=Wait.SHARES, deadline=math.inf) if in_shares else fate
    share_wait = rules.longest_share_wait * rules.interval
    if in_shares and ignored and trouble.last_closing_at == NEVER:
        # The size of a share is settled only once the ignored connections have gone.
        return Fate(Reason.FAILURE, count, Wait.SHARES, due=min(now + share_wait, silent_at), ignored=ignored)
    if in_shares:
        share = min(max(server.stretch.share, math.ceil(count / rules.guard_shares)), count)
        next_share_at = trouble.last_closing_at + share_wait
        is_due = failed_again or now >= next_share_at
        some = order(f"{why}; in batches, since the stampede guard is on", share) if is_due else None
        due = min((moment for moment in (silent_at, next_share_at) if moment > now), default=math.inf)
        return Fate(Reason.FAILURE, count, Wait.SHARES, due=due, order=some, ignored=ignored)
    return Fate(Reason.FAILURE, count, Wait.DEADLINE, now, now, order(why))


def _grace(server: Server, trouble: Trouble, refuge: Server) -> tuple[Wait, float]:
    """Why a failing server may still be serving its connections, and until when they are left to it."""
    rules, stretch = server.pool.rules, server.stretch
    announced_at = stretch.shutdown_announced_at if trouble.announced_shutdown else None
    until = announced_at + rules.drain_timeout if announced_at else stretch.began + rules.grace
    is_unanswered = trouble.cause in (Outcome.TIMEOUT, Outcome.NO_SOURCE) and not server.slow
    if is_unanswered and refuge.slow:
        patience = rules.sending_patience_factor * _time_to_answer(refuge)
        until = max(until, _unanswered_since(server, trouble) + patience)
    # The first row that applies gives the grace. SENDING also ends when the server falls silent.
    graces = (
        (is_unanswered, Wait.SENDING, until),
        (announced_at, Wait.SHUTTING_DOWN, until),
        (server.slow, Wait.SLOW, until),
        (trouble.cause is Outcome.REFUSED, Wait.FINISHING, until),
    )
    return next(((wait, end) for applies, wait, end in graces if applies), (Wait.DEADLINE, NEVER))


def find_refuges(failing: Server) -> list[Server]:
    """Clients are moved only if another server passed a check while theirs was failing.

    So one refused dial moves nobody, and nor do servers that stumble and recover together.
    """
    check, trouble, servers = failing.evidence.last_check, failing.trouble, failing.pool.servers.values()
    if check is None or check.ok or trouble is None:
        return []
    seen_failing_at = _seen_failing_at(failing)
    refuges = [other for other in servers if _passed_meanwhile(other, trouble, seen_failing_at)]
    if refuges or failing.slow:
        return refuges
    return [other for other in servers if _is_only_slow(other, _unanswered_since(failing, trouble), check)]


def _seen_failing_at(failing: Server) -> float:
    """An answer may tell of the moment when its check began. Silence also tells of its last ``timeout``."""
    check = failing.evidence.last_check
    if check is None:
        return NEVER
    return check.ended - failing.pool.rules.timeout if check.outcome is Outcome.TIMEOUT else check.began


def _passed_meanwhile(other: Server, trouble: Trouble, seen_failing_at: float) -> bool:
    return (
        other.steady_since is not None
        and other.steady_since < seen_failing_at
        and other.has_passed_since(trouble.since)
        and (other.good or other.passing_standby)
    )


def _checks_against_a_stall(
    failing: Server, trouble: Trouble, refuge: Server, answers: bool
) -> dict[Server, float]:
    """The checks that must still show that the two servers are not in one stall, and when each may begin.

    When etcd stalls, each API server goes on passing its checks for a time of its own. When any stall ends,
    the servers recover one after another. Either way, one server looks like a refuge for a moment.
    """
    spread, works_since = failing.pool.rules.stall_spread, _works_since(refuge)
    if trouble.cause not in _SIGNS_OF_A_STALL:
        return {}
    if works_since > trouble.since:
        # The refuge may only be the first to recover.
        proof_at = works_since + spread
        return {failing: proof_at} if _seen_failing_at(failing) < proof_at - ROUNDING else {}
    last_late_at, spared_at = refuge.evidence.last_late_at, failing.stretch.spared_at
    if max(works_since, last_late_at) + spread < spared_at < trouble.since:
        # Its clients were spared in its last failure, of which the refuge then showed no sign.
        return {}
    barely_passed_at = refuge.evidence.barely_passed_at
    if barely_passed_at > trouble.since and not answers:
        # That may have been the end of a stall which was just too short to fail the refuge. The wait is
        # bounded, or a refuge that is always so slow would keep the clients on a hung server.
        proof_at = min(barely_passed_at, trouble.since + spread) + spread
    elif answers or last_late_at + spread > trouble.since:
        # The refuge may only be the last to fail.
        proof_at = trouble.since + spread
    elif refuge.slow:
        return {}
    else:
        # The failing server seems simply hung. A stall may have begun at any time during its first failed
        # check, so a pass from before that check timed out proves nothing.
        proof_at = trouble.since + failing.pool.rules.timeout
    return {} if refuge.has_passed_since(proof_at - ROUNDING) else {refuge: proof_at}


def _waits_out_a_stall(failing: Server, fate: Fate) -> bool:
    """Whether its clients are being spared for ``stall_spread``, and not just for one more check."""
    if fate.wait is not Wait.COMMON_STALL or failing.trouble is None:
        return False
    return max(fate.checks.values()) >= failing.trouble.since + failing.pool.rules.stall_spread


def _works_since(refuge: Server) -> float:
    health = refuge.health
    if isinstance(health, Failing) and health.slow_since is not None:
        return health.slow_since
    return health.run.since if isinstance(health.run, Passes) else math.inf


def _is_only_slow(other: Server, unanswered_since: float, failed: Check) -> bool:
    """Whether it answered within a span long enough for a slow server, and the failing one did not."""
    last_pass = other.evidence.last_pass
    if not (other.slow and other.dialable and last_pass):
        return False
    return unanswered_since < failed.ended - _time_to_answer(other) < last_pass.ended


def _time_to_answer(slow: Server) -> float:
    return (slow.trouble.slowest if slow.trouble else 0.0) + slow.pool.rules.timeout


def _unanswered_since(failing: Server, trouble: Trouble) -> float:
    last_pass = failing.evidence.last_pass
    return max(trouble.since, last_pass.ended) if last_pass else trouble.since


# Automatic failback


def _for_automatic_failback(server: Server, now: float) -> Iterator[Fate]:
    # Connections from the server's time in the list wait for their removal instead.
    earlier, reason = server.evictions.get(Reason.REMOVAL), Reason.AUTOMATIC_FAILBACK
    count = server.connections - (earlier.remaining if earlier else 0)
    # Clients that a server has just turned away would be turned away again.
    trusted = next((s for s in server.pool.lineup.good if not (s.suspect or s.turns_clients_away)), None)
    if count and trusted:
        serials, began = (
            range(earlier.before if earlier else 0, sys.maxsize),
            server.due_since.get(reason, now),
        )
        order = CloseOrder(server.address, count, serials, reason, f"{trusted.address} is good", began=began)
        yield _at_a_quiet_moment(
            server, Fate(reason, count, Wait.PLANNED, began, now, order), now, lambda _: count
        )
    elif count and any(other.listed for other in server.pool.servers.values()):
        yield Fate(reason, count, Wait.NO_TRUSTED_SERVER)


# Evictions


def evict(server: Server, reason: Reason, now: float, deadline: float, **terms: Any) -> None:
    """Have the connections that are open now closed by the deadline. ``terms`` are ``Eviction``'s fields."""
    earlier, waiting_since = server.evictions.get(reason), server.due_since.pop(reason, None)
    server.evictions[reason] = Eviction(server.pool.next_serial, server.connections, now, deadline, **terms)
    if earlier and not earlier.leave_busy and waiting_since is not None and deadline <= now:
        # One overdue drain has taken another's place. Its wait for a quiet moment does not begin again.
        server.due_since[reason] = max(waiting_since, deadline)


def include_latest(server: Server, now: float) -> None:
    """Its latest connection was found, not dialled, so it may be on a server that is drained or has left."""
    has_left = not server.row.wanted
    for reason, eviction in server.evictions.items():
        if reason is Reason.DRAIN or (reason is Reason.REMOVAL and has_left):
            eviction.before, eviction.remaining = server.pool.next_serial, server.connections
    if has_left and Reason.REMOVAL not in server.evictions:
        evict(server, Reason.REMOVAL, now, now + server.pool.rules.drain_timeout)


def _for_eviction(server: Server, reason: Reason, eviction: Eviction, now: float) -> Fate:
    if reason is Reason.REMOVAL and not server.pool.lineup.good:
        return Fate(reason, eviction.surplus, Wait.NO_GOOD_SERVER)
    rules = server.pool.rules
    due, count = _next_step(eviction, now, rules)
    detail = f"spread over {exact_span(eviction.over)}" if eviction.over else _AT_ONCE[reason]
    serials = range(eviction.before)
    order = CloseOrder(server.address, count, serials, reason, detail, eviction.actor, eviction.began)
    fate = Fate(reason, eviction.surplus, Wait.PLANNED, eviction.deadline, due, order if count else None)
    if eviction.leave_busy:
        return _only_at_a_quiet_moment(server, fate, now)
    return _at_a_quiet_moment(server, fate, now, lambda moment: _next_step(eviction, moment, rules)[1])


def _next_step(eviction: Eviction, now: float, rules: Rules) -> tuple[float, int]:
    """When connections are next to be closed, and how many if that time has come."""
    total, over, opens_at = eviction.total, eviction.over, eviction.opens_at
    if now >= eviction.deadline:
        return opens_at, eviction.surplus
    if not total:
        return opens_at, 0
    steps = min(total, rules.most_closing_steps, math.ceil(over / rules.shortest_closing_step))
    gone = total - eviction.surplus
    # By the end of step n, counted from 0, total * (n + 1) // steps have gone.
    step = math.ceil((gone + 1) * steps / total) - 1
    due = min(opens_at + over * (step + eviction.phase) / steps, eviction.deadline)
    if now < due:
        return due, 0
    latest = max(step, math.floor((now - opens_at) / over * steps - eviction.phase))
    return due, total * (latest + 1) // steps - gone


# Quiet moments. ``quiet.py`` tells whether one connection is quiet.


def _at_a_quiet_moment(server: Server, fate: Fate, now: float, due_by: Callable[[float], int]) -> Fate:
    """The longer a planned closing has waited, the less quiet it asks for, and in the end none.

    ``due_by`` says how many of the connections that are still open were due to be closed by a time.
    """
    if fate.order is None:
        return fate
    rules, since = server.pool.rules, server.due_since.get(fate.reason, now)
    order, waited = replace(fate.order, pause=rules.long_pause), now - since
    patience = (
        rules.long_pause_on_standby_for if fate.reason is Reason.AUTOMATIC_FAILBACK else rules.long_pause_for
    )
    if now >= since + patience:
        pace = _pace_to_catch_up(fate.deadline - since, patience, rules)
        if count := due_by(min(since + max(waited - patience, 0) * pace, now)):
            order = replace(order, count=count, pause=rules.short_pause)
    if now >= since + rules.quiet_wait and (count := due_by(max(now - rules.quiet_wait, since))):
        order = replace(order, count=count, pause=None)
    if order.pause is None:
        order = replace(order, detail=f"{order.detail}; no quiet moment came")
    return _waiting(fate, order, Wait.QUIET, since, now, rules)


def _is_waiting_for_quiet(server: Server, fate: Fate, now: float) -> bool:
    if fate.order or fate.wait is Wait.LEFT:
        return fate.reason is not Reason.FAILURE
    # Between two steps of a gradual closing, it is remembered that the connections left have no long pauses.
    waited = now - server.due_since.get(fate.reason, now)
    return fate.wait is Wait.PLANNED and waited >= server.pool.rules.long_pause_for


def _pace_to_catch_up(window: float, lost: float, rules: Rules) -> float:
    """A gradual closing that has lost some of its window goes this much faster, to meet its deadline."""
    fastest = rules.fastest_catching_up
    return min(window / (window - lost), fastest) if window > lost else fastest


def _only_at_a_quiet_moment(server: Server, fate: Fate, now: float) -> Fate:
    """For a drain or a failback that leaves the connections that stay busy."""
    rules, since = server.pool.rules, server.due_since.get(fate.reason, now)
    fate = replace(fate, wait=Wait.PLANNED_IF_QUIET)
    if fate.order is None:
        return fate
    if now >= max(fate.deadline, since) + rules.quiet_wait:
        return Fate(fate.reason, fate.count, Wait.LEFT)
    return _waiting(fate, replace(fate.order, pause=rules.long_pause), Wait.QUIET_OR_LEFT, since, now, rules)


def _waiting(fate: Fate, order: CloseOrder, wait: Wait, since: float, now: float, rules: Rules) -> Fate:
    """While an order waits for quiet, it is given again and again. ``wait`` holds after the deadline."""
    latest = max(fate.deadline, since) + rules.quiet_wait
    is_patient = order.pause == rules.long_pause
    again = rules.look_for_long_pause_every if is_patient else rules.look_for_short_pause_every
    fate = replace(fate, order=order, due=min(now + again, latest))
    return fate if now < fate.deadline else replace(fate, wait=wait, deadline=latest)
