"""Turns the registry's values into sentences. It decides nothing, and has no branch on the policy."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from lbservice.base.outcome import Outcome
from lbservice.base.text import countdown, plural, span
from lbservice.base.validity import Validity
from lbservice.registry import (
    STANDBY,
    Choice,
    Condition,
    Criterion,
    Fate,
    Registry,
    Row,
    Rules,
    Server,
    Status,
    Wait,
)

_EXPIRY_WARNING = 14 * 86400
# How to say it of one server, and of several. A failing server is told by its cause, if that is here.
_TROUBLES: dict[Condition | Outcome, tuple[str, str]] = {
    Condition.DRAINED: ("is drained", "are drained"),
    Condition.SLOW: ("passes its checks, but too late", "pass their checks, but too late"),
    Condition.FAILING: ("fails its checks", "fail their checks"),
    Condition.UNLISTED: ("is not listed", "are not listed"),
    Condition.RECOVERING: ("is recovering", "are recovering"),
    Condition.UNCHECKED: ("has not passed a check yet", "have not passed a check yet"),
    Outcome.REFUSED: ("refuses connections", "refuse connections"),
    Outcome.TIMEOUT: ("does not answer in time", "do not answer in time"),
    Outcome.NO_SOURCE: ("is out of this node's reach", "are out of this node's reach"),
    Outcome.SHUTDOWN: ("is shutting down", "are shutting down"),
    Outcome.DECLINED: ("answers that it is not to be used", "answer that they are not to be used"),
    Outcome.OWN_ADDRESS: ("is this pool's own address", "are this pool's own address"),
}
_MISSING = ("is missing", "are missing")
CHOSEN_SINCE = {
    Criterion.NOT_FAILING: "every other server is failing or drained",
    Criterion.GOOD: "it is the only good server",
    Criterion.SLOW: "no server is good, and this one is slow but still passes its checks",
    Criterion.LISTED: "nothing better is left, and it is listed",
    Criterion.STATE: "no server is good, and it is in the best state",
    Criterion.TRUSTED: "{others} suspect",
    Criterion.STEADY: "{others} demoted",
    Criterion.PINNED: "an operator failed back to it",
    Criterion.PREFER: "it is the best match for prefer",
    Criterion.ACTIVE: "it has been the active server for {age}",
    Criterion.RESTARTED: "it has just started, and so is unlikely to be restarted next",
    Criterion.IN_USE: "no server is good, and it has the most connections",
    Criterion.WAITED: "{others} waiting for a turn, after dropping a new client",
    Criterion.LOAD: "it has the fewest connections among its equals",
    Criterion.TURN: "it is its turn among the equals with the fewest connections",
    Criterion.RETRY: "nothing better is left, and failing servers take turns",
    Criterion.HASH: "this node ranks it first among its equals",
}
# These are told even when a later criterion made the choice, since they are why the usual server is not it.
_ALWAYS_TOLD = (Criterion.TRUSTED, Criterion.STEADY, Criterion.WAITED)
LATE_IF_BUSY = f"up to {span(Rules().quiet_wait)} later if busy"
WAITS = {
    Wait.DEADLINE: "closed {when}, because of the {reason}",
    Wait.PLANNED: f"closed {{when}}, because of the {{reason}}, or {LATE_IF_BUSY}",
    Wait.QUIET: "closed {when}, because of the {reason}, as soon as they are quiet",
    Wait.PLANNED_IF_QUIET: "closed {when}, because of the {reason}, unless they are busy",
    Wait.QUIET_OR_LEFT: "closed if they fall quiet {when}, because of the {reason}",
    Wait.LEFT: "left open, since they were never quiet",
    Wait.SHUTTING_DOWN: "closed {when}, since it announced its shutdown",
    Wait.FINISHING: "closed {when}, since it may be finishing its requests until then",
    Wait.SLOW: "closed {when}, since it is slow",
    Wait.SENDING: "closed {when}, or sooner if they fall silent",
    Wait.SHARES: "closed in batches while it fails, since the stampede guard is on",
    Wait.NO_REFUGE: "kept, since no other server is known to work",
    Wait.COMMON_STALL: "kept for a few seconds, since the other servers may be in the same trouble",
    Wait.NO_GOOD_SERVER: "kept at least until a listed server is good",
    Wait.NO_TRUSTED_SERVER: "moved as soon as a listed server is good and not suspect",
}


def _trouble(server: Server) -> tuple[str, str]:
    words, trouble = _TROUBLES[server.condition], server.trouble
    return _TROUBLES.get(trouble.cause, words) if trouble and server.condition is Condition.FAILING else words


def _troubles(rows: Sequence[Row]) -> str:
    servers = [row.best for row in rows]
    groups: dict[tuple[str, str], list[Server]] = defaultdict(list)
    for row, server in zip(rows, servers, strict=True):
        if not server.good:
            groups[_MISSING if row.missing else _trouble(server)].append(server)
    clauses = []
    for (one, many), alike in groups.items():
        count = len(alike)
        if count == 1:
            clauses.append(f"{alike[0].address} {one}")
        elif count == len(servers):
            clauses.append(f"{'both' if count == 2 else f'all {count}'} servers {many}")
        else:
            clauses.append(f"{count} servers {many}")
    return "; ".join(clauses) or "no server is listed"


def condition(registry: Registry, choice: Choice | None, now: float) -> str:
    sentences, guard = [_condition(registry, choice, now)], registry.guard
    default = registry.rows.get(registry.default) if registry.default else None
    if default and not default.listed and default.best.condition is not Condition.UNLISTED:
        sentences.append(f"The default, {default.address}, {_trouble(default.best)[0]}.")
    if guard:
        sentences.append(
            f"The stampede guard spreads new connections for another {countdown(guard.until - now)}, "
            f"since {guard.refuge.name} failed soon after it took another server's clients."
        )
    return " ".join(sentences)


def _condition(registry: Registry, choice: Choice | None, now: float) -> str:
    expected = [row for row in registry.rows.values() if row.listed or row.missing]
    lasted = f"for {span(math.floor(now - registry.status_since))}"
    if registry.status is Status.OK and (passive := sum(not row.best.good for row in expected)):
        return (
            f"Working normally {lasted}, "
            f"with {plural(len(expected) - passive, 'good server')} and {passive} passive."
        )
    if registry.status is Status.OK:
        subjects = {
            0: "The default, which is the only server, has",
            1: "The only server has",
            2: "Both servers have",
        }
        return f"{subjects.get(len(expected), f'All {len(expected)} servers have')} been good {lasted}."
    if registry.status is Status.DEGRADED:
        share = f"{sum(row.best.good for row in expected)} of {len(expected)} servers good"
        return f"Degraded {lasted}, with {share}: {_troubles(expected)}."
    if choice is None:
        conditions = {row.best.condition for row in registry.rows.values() if row.wanted}
        cause = "everything is drained" if conditions == {Condition.DRAINED} else _troubles(expected)
        strict = ", since the pool is strict" if registry.rules.strict else ""
        return f"Refusing every new connection {lasted}{strict}: {cause}."
    if choice.server.state is STANDBY:
        which = "the default" if choice.server.address.named == registry.default else "a standby"
        return f"On {which} server {lasted}: {_troubles(expected)}."
    return f"No good server {lasted}, so each is tried in turn: {_troubles(expected)}."


def why_chosen(choice: Choice | None, now: float) -> str:
    if choice is None:
        return "no server can be tried"
    *earlier, last = choice.passed_over or [None]
    if last is None:
        return "it is the only server that can be tried"
    clauses = []
    for criterion in [*(c for c in earlier if c in _ALWAYS_TOLD), last]:
        first, *rest = choice.passed_over[criterion]
        others = f"{first.address.label} and {len(rest)} more are" if rest else f"{first.address.label} is"
        clauses.append(
            CHOSEN_SINCE[criterion].format(others=others, age=span(math.floor(now - choice.server.row.since)))
        )
    return ", and ".join(clauses)


def fate(fates: Iterable[Fate], connections: int, now: float) -> str | None:
    """The earliest first, until one concerns all the connections."""
    clauses = []
    # One that only waits for a quiet moment may come at any time.
    for one in sorted(fates, key=lambda one: (one.wait is not Wait.QUIET, one.deadline, one.wait.value)):
        when = f"within {countdown(one.deadline - now)}" if now < one.deadline < math.inf else "now"
        clauses.append(WAITS[one.wait].format(when=when, reason=one.reason))
        if one.count >= connections:
            break
        clauses[-1] += f" ({one.count:,} of them)"
    return "; otherwise ".join(dict.fromkeys(clauses)) or None


def notes(row: Row, rescued: int, now: float) -> Iterator[str]:
    server = row.best
    if row.missing:
        yield (
            "missing: discovery has dropped it, it fails its checks, and no new server has taken its place; "
            f"if it is gone for good, run: lbservice forget {row.address}"
        )
    if server.is_passive:
        yield "passive: it answers that it is not to be used, as a replica does; this is not an outage"
    if server.setbacks.suspicion:
        yield f"suspect, so it goes behind the other good servers: {server.setbacks.suspicion}"
    if demotion := server.setbacks.demotion:
        left = countdown(demotion.until - now)
        yield (
            f"demoted ({demotion.kind}), so it goes behind the other good servers for another {left}: "
            f"{demotion.why}"
        )
    if rescued:
        yield f"races have lately rescued {plural(rescued, 'new connection')} from it"


def expiry_warning(what: str, validity: Validity | None, wall_now: float) -> str | None:
    if validity is None or not validity.is_ending(wall_now, _EXPIRY_WARNING):
        return None
    left = validity.expiry - wall_now
    return f"{what} expires in {span(left)}" if left > 0 else f"{what} has expired"


def server_warnings(row: Row, is_set_aside: bool, wall_now: float) -> tuple[str, ...]:
    server = row.best
    warnings = [server.check_warning, expiry_warning("its certificate", server.certificate, wall_now)]
    for other in row.servers:
        if other is not server and other.failing and other.trouble and not server.failing:
            warnings.append(f"its address {other.address.dialled.host} fails: {other.trouble.detail}")
    if any(other.is_own for other in row.servers):
        warnings.append("this is the pool's own listening address, so it is never dialled")
    if is_set_aside:
        warnings.append("its drain is set aside, since it would leave no good server")
    return tuple(filter(None, warnings))


def pool_warnings(registry: Registry, needs_no_server: bool) -> Iterator[str]:
    if not registry.servers and not needs_no_server:
        yield "there is no server: the kubeconfig names only this pool's listener; set servers"
    drains = registry.drains
    for kind, marks in (("fleet", drains.fleet), ("local", drains.local)):
        if any(drains.is_set_aside(address) for address in marks if address in registry.rows):
            yield f"{kind} drains are set aside here, since they would leave no good server"
