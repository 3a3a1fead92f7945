"""Everything that changes a server's health, or its state. A fact and a time go in, and events come out.

A pass makes an unchecked or a failing server ``Recovering``, and ``rise`` passes in a row make it ``Good``.
Any server is ``Failing`` after ``fall`` failed checks in a row, or after one failure that leaves no doubt. A
pass that comes after the check's timeout is still a failure, but shows that a failing server is only slow.
"""

from typing import Any

from msgspec.structs import replace

from lbservice.base.address import Address
from lbservice.base.outcome import Fault, Finding, Outcome
from lbservice.base.text import span
from lbservice.registry.events import Kind
from lbservice.registry.state import (
    Check,
    Demotion,
    DemotionKind,
    Evidence,
    Exodus,
    Failing,
    Good,
    Guard,
    Health,
    Passes,
    PoolState,
    Recheck,
    Recovering,
    Row,
    Server,
    Stretch,
    Trouble,
    Unchecked,
)
from lbservice.registry.states import ACTIVE, HEALTHY, PREFERRED, State

LACKS_CREDENTIALS = (
    "the check lacks credentials, so it cannot tell whether the server is ready; "
    "give it a client certificate or a token"
)
# One of these fails a listed server, without waiting for ``fall`` of them.
_DECISIVE = (Outcome.SHUTDOWN, Outcome.OWN_ADDRESS)
_SIGNS_OF_RESTART = (Outcome.SHUTDOWN, Outcome.REFUSED)
_PASSED, _FAILED, _FAILED_DIAL = "successful health check", "failed health check", "failed dial"


# Moves between states


def _move(server: Server, health: Health, now: float, reason: str, detail: str = "", **facts: Any) -> None:
    """Give the server another verdict, and record what operators see of that."""
    shown_before, was_failing = server.row.state, server.failing
    server.health = health
    if server.row.state is not shown_before:
        record_transition(server.row, shown_before, now, reason, detail, server.address, **facts)
    elif server.failing != was_failing:
        # A STANDBY keeps its state, and so does a name that has a better address.
        kind = Kind.OUTAGE if server.failing else Kind.RETURN
        server.pool.record(kind, server.address, now, reason, detail, **facts)


def record_transition(
    row: Row,
    previous: State,
    now: float,
    reason: str,
    detail: str = "",
    at: Address | None = None,
    **facts: Any,
) -> None:
    """If the row no longer shows ``previous``. ``at`` is the one of its addresses that made the change."""
    if row.state is not previous:
        row.since = now
        row.best.pool.record(
            Kind.TRANSITION, at or row.address, now, reason, detail, previous=previous, **facts
        )


def _set_rank(server: Server, rank: State, now: float, reason: str, detail: str = "") -> None:
    if isinstance(server.health, Good) and server.state is not rank:
        _move(server, Good(server.health.run, rank, now), now, reason, detail)


def activate(
    server: Server, now: float, reason: str = "successful dial", detail: str = "it carries traffic"
) -> None:
    """A good server takes the traffic."""
    _set_rank(server, ACTIVE, now, reason, detail)


def relieve(server: Server, now: float, reason: str, detail: str = "") -> None:
    """If the server is ACTIVE, it no longer is."""
    if server.state is ACTIVE:
        _set_rank(server, HEALTHY, now, reason, detail)


def end_preference(server: Server, now: float) -> None:
    _set_rank(server, HEALTHY, now, f"{span(server.pool.rules.preferred_for)} without a failure")


def preferred_until(server: Server) -> float | None:
    health = server.health
    if isinstance(health, Good) and health.rank is PREFERRED and not server.row.is_standby:
        return health.since + server.pool.rules.preferred_for
    return None


def set_standby(row: Row, is_standby: bool, now: float) -> None:
    """A STANDBY that joins the list starts afresh, as a server that has just been started does."""
    if row.is_standby == is_standby:
        return
    previous, row.is_standby = row.state, is_standby
    if not is_standby:
        for server in row.servers:
            server.health, server.evidence = Unchecked(), Evidence(server.evidence.last_check)
            server.setbacks.restarted, server.setbacks.falls = True, _recent_falls(server, now)
    record_transition(row, previous, now, "leaving the list" if is_standby else "joining the list")


def progress(server: Server) -> object:
    """A value that changes when a check or a dial moves the server on, towards good or towards failing."""
    return type(server.health), type(server.health.run), server.steady_since, server.slow, server.is_passive


# Checks and dials


def note_warnings(server: Server, finding: Finding) -> None:
    if finding.outcome is Outcome.LOCAL:
        server.check_warning = f"the last check did not count: {finding.detail}"
    elif finding.outcome is Outcome.UNAUTHORIZED and not another_passes(server.pool, server):
        server.check_warning = finding.warning or LACKS_CREDENTIALS
    elif finding.outcome is not Outcome.TIMEOUT:
        server.check_warning = finding.warning
    server.certificate = finding.certificate or server.certificate


def count_check(server: Server, check: Check) -> bool | None:
    """Returns whether the check counted as a pass, as a failure, or (None) as nothing."""
    evidence, trouble, detail = server.evidence, server.trouble, check.detail
    passed = _is_pass(server, check.outcome)
    if check.is_overdue:
        is_outdated = trouble is None or check.began < max(trouble.since, evidence.last_hard_failure_at)
    else:
        is_outdated = passed and check.began <= evidence.last_hard_failure_at
    if is_outdated or check.outcome is Outcome.LOCAL:
        return None
    if check.outcome is Outcome.UNAUTHORIZED and another_passes(server.pool, server):
        detail += ", though another server lets it in"
    if check.is_overdue:
        detail += f", but only after {span(check.ended - check.began)}"
    check = evidence.last_check = replace(check, ok=passed and not check.is_overdue, detail=detail)
    if passed:
        evidence.last_pass = check
    if check.ok:
        _count_pass(server, check)
    else:
        _count_failed_check(server, check, is_only_late=passed)
    return check.ok


def _is_pass(server: Server, outcome: Outcome) -> bool:
    if outcome is not Outcome.UNAUTHORIZED:
        return outcome is Outcome.PASSED
    # A 401 or 403 shows that the process answers, and no more. A starting API server answers so to everyone.
    pool = server.pool
    is_only_a_fallback = server.row.is_standby and any(other.listed for other in pool.servers.values())
    return not (pool.rules.strict or is_only_a_fallback or another_passes(pool, server))


def another_passes(pool: PoolState, server: Server | None) -> bool:
    """Whether a good server other than this one gave its last check a proper pass, and not a 401 or 403."""
    checks = (s.evidence.last_check for s in pool.servers.values() if s is not server and s.good)
    return any(check and check.ok and check.outcome is Outcome.PASSED for check in checks)


def _count_pass(server: Server, check: Check) -> None:
    health, rules, now = server.health, server.pool.rules, check.ended
    if rules.fall == 1 and now - check.began > rules.late_after * rules.timeout:
        # With that setting a late check gets no second opinion, and so has not been reported.
        server.evidence.last_late_at = now
    if now - check.began > rules.barely_after * rules.timeout:
        server.evidence.barely_passed_at = now
    passes = health.run if isinstance(health.run, Passes) else Passes(check.began)
    passes.count += 1
    if passes.steady_since is None and passes.count >= rules.rise:
        passes.steady_since = now
    if isinstance(health, Good | Recovering):
        health.run = passes
    else:
        _move(server, Recovering(passes), now, _PASSED, check.detail)
    if isinstance(server.health, Recovering) and passes.steady_since is not None:
        _rise(server, passes, check.detail, now)
    if isinstance(server.health, Good) and not server.row.is_standby:
        server.setbacks.restarted = False
    if check.is_fresh:
        _count_pass_on_new_connection(server, check)


def _rise(server: Server, passes: Passes, detail: str, now: float) -> None:
    setbacks = server.setbacks
    has_just_started = setbacks.restarted or not setbacks.falls
    _move(server, Good(passes, PREFERRED if has_just_started else HEALTHY, now), now, _PASSED, detail)
    if server.row.is_standby:
        return
    if setbacks.falls:
        setbacks.demotion = _demotion_after_recovery(server, now) or setbacks.demotion
    if demotion := setbacks.demotion:
        detail = f"{demotion.why}, so it stays behind the other good servers for {span(demotion.until - now)}"
        server.pool.record(Kind.HOLD_DOWN, server.address, now, demotion.kind, detail)


def _demotion_after_recovery(server: Server, now: float) -> Demotion | None:
    rules, guard, falls = server.pool.rules, server.pool.guard, len(server.setbacks.falls)
    repeats, why = falls - 1, f"it failed {falls} times within {span(rules.fall_memory)}"
    if guard and guard.refuge == server.key and not repeats:
        repeats, why = 1, "it failed soon after taking another server's clients"
    hold_down = min(rules.hold_down * repeats, max(rules.fall_memory, rules.hold_down))
    if hold_down > rules.warm_up:
        return Demotion(DemotionKind.HOLD_DOWN, now + hold_down, why)
    if rules.warm_up:
        return Demotion(DemotionKind.WARM_UP, now + rules.warm_up, "it has just recovered")
    return None


def _count_failed_check(server: Server, check: Check, is_only_late: bool) -> None:
    rules, now, earlier_cause = server.pool.rules, check.ended, server.trouble and server.trouble.cause
    cause = Outcome.TIMEOUT if is_only_late else check.outcome
    trouble = _add_failure(server, check.began, cause, check.detail, is_hard=cause is not Outcome.TIMEOUT)
    if isinstance(server.health, Failing):
        server.health.slow_since = (server.health.slow_since or now) if is_only_late else None
    if check.is_answered and check.outcome is Outcome.ERROR:
        trouble.error_answered_at = now
    if server.is_passive and not trouble.failed_checks:
        # If an outage follows, it began with this check.
        trouble.since = check.began
    if check.is_overdue:
        # The check was counted when it timed out. Any time beyond the limit was a stall of our own.
        trouble.slowest = max(trouble.slowest, min(now - check.began, rules.longest_check))
    else:
        trouble.failed_checks += 1
    is_decisive = trouble.cause in _DECISIVE and not server.row.is_standby
    falls = is_decisive or trouble.failed_checks >= rules.fall
    _weigh_failure(server, trouble, trouble.cause is not earlier_cause, falls, _FAILED, now)
    _blame_for_check(server, "failed", now)


def count_late_check(server: Server, now: float) -> None:
    server.evidence.last_late_at = now
    _blame_for_check(server, "was late", now)


def count_failed_dial(server: Server, fault: Fault, began: float, now: float) -> None:
    # The fault may have ended since this dial began, so leave the verdict to the next check.
    if fault.outcome is Outcome.NO_SOURCE or server.has_passed_since(began):
        return
    earlier_cause = server.trouble and server.trouble.cause
    trouble = _add_failure(server, now, fault.outcome, fault.detail, is_hard=True)
    if isinstance(server.health, Failing):
        server.health.slow_since = None
    # Other changes of cause are left to the checks, so that a flood of dials cannot flood the history.
    is_news = trouble.cause is not earlier_cause and trouble.cause is Outcome.REFUSED
    falls = not server.row.is_standby
    _weigh_failure(server, trouble, is_news and falls, falls, _FAILED_DIAL, now)


def _add_failure(server: Server, began: float, cause: Outcome, detail: str, *, is_hard: bool) -> Trouble:
    """A hard failure is any but a check's timeout."""
    evidence, trouble = server.evidence, server.trouble
    if trouble is None:
        trouble = server.health.run = Trouble(began, cause, detail)
    elif began >= evidence.last_hard_failure_at:
        trouble.cause, trouble.detail = cause, detail
    if is_hard:
        evidence.last_hard_failure_at = max(evidence.last_hard_failure_at, began)
    return trouble


def _weigh_failure(
    server: Server, trouble: Trouble, has_new_cause: bool, falls: bool, reason: str, now: float
) -> None:
    if isinstance(server.health, Failing) and (server.is_passive or trouble.cause is Outcome.DECLINED):
        _review_passivity(server, server.health, falls, reason, now)
    elif server.failing and has_new_cause:
        server.pool.record(Kind.CAUSE, server.address, now, reason, trouble.detail, cause=trouble.cause)
    if falls and not server.failing:
        _fall(server, trouble, reason, now)
    if server.is_passive and trouble.cause is Outcome.DECLINED:
        trouble.failed_checks = 0
    server.setbacks.restarted |= trouble.cause in _SIGNS_OF_RESTART
    if server.failing:
        server.stretch.last_failing = now
    if trouble.cause is Outcome.SHUTDOWN:
        trouble.announced_shutdown = True
        server.stretch.shutdown_announced_at = server.stretch.shutdown_announced_at or now


def _review_passivity(server: Server, health: Failing, falls: bool, reason: str, now: float) -> None:
    """It stays FAILED throughout. An outage begins after ``fall`` other failures, and ends with an answer."""
    trouble, was_passive = health.run, health.is_passive
    declines = trouble.cause is Outcome.DECLINED
    health.is_passive = declines or not falls
    if health.is_passive != was_passive:
        kind, began = (Kind.RETURN, None) if declines else (Kind.OUTAGE, trouble.since)
        server.pool.record(
            kind, server.address, now, reason, trouble.detail, cause=trouble.cause, began=began
        )


def _fall(server: Server, trouble: Trouble, reason: str, now: float) -> None:
    rules, setbacks, last_pass = server.pool.rules, server.setbacks, server.evidence.last_pass
    # A server that dies has reset its connections by now, but is still ACTIVE.
    had_clients = server.state is ACTIVE or server.connections > 0
    setbacks.falls = (*_recent_falls(server, now), now)
    setbacks.demotion = setbacks.suspicion = None
    # A server that stops ends its young connections too.
    server.drops_clients = False
    if now > server.stretch.last_failing + rules.stretch_gap:
        server.stretch = Stretch(began=now)
    is_slow = (
        last_pass is not None
        and last_pass.is_overdue
        and last_pass.began >= max(trouble.since, server.evidence.last_hard_failure_at)
    )
    _move(
        server,
        Failing(trouble, now if is_slow else None, is_passive=trouble.cause is Outcome.DECLINED),
        now,
        reason,
        trouble.detail,
        cause=trouble.cause,
        began=trouble.since,
    )
    if server.listed and not server.is_passive:
        _look_for_stampede(server, trouble, had_clients, now)


def _recent_falls(server: Server, now: float) -> tuple[float, ...]:
    rules = server.pool.rules
    return tuple(at for at in server.setbacks.falls[-rules.most_falls :] if at > now - rules.fall_memory)


def was_lost(server: Server, ended_at: float) -> bool | None:
    """It was if the server was failing when it ended the connection, or failed before its next pass."""
    falls, last_pass = server.setbacks.falls, server.evidence.last_pass
    has_passed = server.has_passed_since(ended_at)
    if falls and falls[-1] >= ended_at:
        return not (has_passed and last_pass and last_pass.ended < falls[-1])
    return True if server.failing else False if has_passed else None


# Blame. What a client meets only brings forward a check on a new connection, since the client may be at
# fault. A server becomes suspect when that check fails or is late, or when another server did better with the
# same bytes. Suspicion only orders the good servers, and closes nothing.


def request_recheck(server: Server, why: str, now: float, dial_failed: bool = False) -> bool:
    """Returns whether the request is news."""
    is_news = server.evidence.recheck is None or (dial_failed and not server.turns_clients_away)
    if is_news:
        server.evidence.recheck = Recheck(now, why, dial_failed)
    return is_news


def _blame_for_check(server: Server, how: str, now: float) -> None:
    if recheck := server.evidence.recheck:
        mark_suspect(server, f"{recheck.reason}, and then a check {how}", now)


def mark_suspect(server: Server, why: str, now: float) -> None:
    if not server.good or server.suspect:
        return
    rules, setbacks = server.pool.rules, server.setbacks
    setbacks.suspicion, server.evidence.recheck = why, Recheck(now, why)
    setbacks.repeats = setbacks.repeats + 1 if now < setbacks.cleared_at + rules.suspicion_memory else 0
    detail = "it goes behind the other good servers until it passes a check on a new connection"
    until = now + min(setbacks.repeats * rules.suspicion_step, rules.suspicion_memory)
    if until > (setbacks.demotion.until if setbacks.demotion else now):
        setbacks.demotion = Demotion(DemotionKind.SUSPICION, until, why)
        detail += f", and for {span(until - now)} at least, since it has been suspect repeatedly"
    server.pool.record(Kind.SUSPECT, server.address, now, why, detail)


def _count_pass_on_new_connection(server: Server, check: Check) -> None:
    evidence = server.evidence
    evidence.unproven_from = server.pool.next_serial
    if evidence.recheck is None or check.began >= evidence.recheck.requested_at:
        evidence.recheck = None
        clear(server, check.ended, "a check on a new connection passed", suspicion=True)


def clear(server: Server, now: float, why: str, *, suspicion: bool = False, demotion: bool = False) -> None:
    """End the server's suspicion, its demotion, or both."""
    pool, setbacks, was_suspect = server.pool, server.setbacks, server.suspect
    if demotion and setbacks.demotion:
        if not setbacks.is_repeatedly_suspect:
            pool.record(Kind.CLEARED, server.address, now, why, f"its {setbacks.demotion.kind} is over")
        setbacks.demotion = None
    if suspicion:
        setbacks.suspicion = None
    if was_suspect and not server.suspect:
        setbacks.cleared_at = now
        pool.record(Kind.CLEARED, server.address, now, why, "it is no longer suspect")


# The stampede guard. When a server fails soon after taking a failing server's clients, the clients may be the
# cause. While the guard is on, new connections are spread, and a failing server that still answers loses its
# connections a share at a time.


def _look_for_stampede(server: Server, trouble: Trouble, had_clients: bool, now: float) -> None:
    pool, exodus, guard_for = server.pool, server.pool.exodus, server.pool.rules.guard_for
    if not had_clients or server.drained:
        # It is idle, or an operator has taken it out of use. Either way clients are not the cause.
        return
    if exodus and _fell_under_its_clients(server, trouble, exodus):
        if not pool.guard:
            after = f"{span(trouble.since - exodus.began)} after {exodus.source.name} did"
            detail = f"new connections are spread until the pool has been steady for {span(guard_for)}"
            reason = f"it failed {after}, having taken that server's clients"
            pool.record(Kind.STAMPEDE, server.address, now, reason, detail)
        pool.guard = Guard(pool.guard.refuge if pool.guard else server.key, now + guard_for)
    has_stopped = trouble.cause in _SIGNS_OF_RESTART
    pool.exodus = Exodus(server.key, trouble.since, now, pool.next_serial, were_cut=has_stopped)


def _fell_under_its_clients(server: Server, trouble: Trouble, exodus: Exodus) -> bool:
    rules = server.pool.rules
    if (
        exodus.source == server.key
        or server.last_serial < exodus.first_serial
        or trouble.since >= exodus.fell_at + rules.stampede_window
        or trouble.cause is Outcome.SHUTDOWN
    ):
        return False
    if exodus.were_cut:
        # If it has not passed meanwhile, the two failed together, and have some other cause in common.
        return server.has_passed_since(exodus.began)
    # Only new clients came to it, as they do in a stall that the servers share. So it must have outlasted the
    # source by more than such a stall explains, and the source's clients must have had reason to leave.
    source = server.pool.servers.get(exodus.source.address)
    return (
        server.has_passed_since(exodus.began + rules.stall_spread)
        and server.stretch.last_failing < exodus.began
        and (source is None or source.failing or not source.connections)
    )


def note_clients_cut(server: Server) -> None:
    """A failing server's connections have been closed."""
    if (exodus := server.pool.exodus) and exodus.source == server.key:
        exodus.were_cut = True


def end_guard(pool: PoolState, now: float, why: str) -> None:
    if pool.guard:
        pool.record(Kind.STEADY, pool.guard.refuge.address, now, why, "the stampede guard is off")
        pool.guard = pool.exodus = None
