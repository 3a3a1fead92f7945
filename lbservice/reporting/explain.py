"""The registry's state, in sentences."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from lbservice.base.address import Address
from lbservice.base.outcome import Outcome
from lbservice.base.text import exact_span, plural, span
from lbservice.registry.closing import find_refuge, grace
from lbservice.registry.events import Reason
from lbservice.registry.registry import Registry
from lbservice.registry.rules import Policy
from lbservice.registry.server import Drain, Row, Server
from lbservice.registry.states import ACTIVE, FAILED, RECOVERING, STANDBY, Status

_EXPIRY_WARNING = 14 * 86400
# How to say it of one server, and of several.
_TROUBLES = {
    Outcome.REFUSED: ("refuses connections", "refuse connections"),
    Outcome.TIMEOUT: ("does not answer in time", "do not answer in time"),
    Outcome.NO_SOURCE: ("is out of this node's reach", "are out of this node's reach"),
    Outcome.SHUTDOWN: ("is shutting down", "are shutting down"),
    Outcome.OWN_ADDRESS: ("is this pool's own address", "are this pool's own address"),
}


def _trouble(server: Server) -> tuple[str, str]:
    if server.drain:
        return ("is drained", "are drained")
    if server.state is FAILED and server.slow:
        return ("passes its checks, but too late", "pass their checks, but too late")
    if server.failing and server.health.trouble:
        return _TROUBLES.get(server.health.trouble.cause, ("fails its checks", "fail their checks"))
    if server.state is RECOVERING:
        return ("is recovering", "are recovering")
    return ("has not passed a check yet", "have not passed a check yet")


def _troubles(listed: Sequence[Server]) -> str:
    groups: dict[tuple[str, str], list[Server]] = defaultdict(list)
    for server in listed:
        if not server.good:
            groups[_trouble(server)].append(server)
    clauses = []
    for (one, many), servers in groups.items():
        count = len(servers)
        if count == 1:
            clauses.append(f"{servers[0].address} {one}")
        elif count == len(listed):
            clauses.append(f"{'both' if count == 2 else f'all {count}'} servers {many}")
        else:
            clauses.append(f"{count} servers {many}")
    return "; ".join(clauses) or "no server is listed"


def condition(registry: Registry, now: float) -> str:
    sentences, guard = [_condition(registry, now)], registry.guard
    default = registry.rows.get(registry.default) if registry.default else None
    if default and not default.listed and default.best.failing:
        sentences.append(f"The default, {default.address}, {_trouble(default.best)[0]}.")
    if guard.is_on:
        sentences.append(
            f"The stampede guard spreads new connections for another {span(math.ceil(guard.until - now))}, "
            f"since {guard.refuge} failed soon after taking the clients."
        )
    return " ".join(sentences)


def _condition(registry: Registry, now: float) -> str:
    listed = [row.best for row in registry.rows.values() if row.listed]
    lasted = f"for {span(math.floor(now - registry.status_since))}"
    if registry.status is Status.OK:
        subjects = {
            0: "The default, which is the only server, has",
            1: "The only server has",
            2: "Both servers have",
        }
        return f"{subjects.get(len(listed), f'All {len(listed)} servers have')} been good {lasted}."
    if registry.status is Status.DEGRADED:
        share = f"{sum(server.good for server in listed)} of {len(listed)} servers good"
        return f"Degraded {lasted}, with {share}: {_troubles(listed)}."
    first = registry.first_choice()
    if first is None:
        drained = any(server.drain for server in registry.servers.values())
        cause = "everything is drained" if drained else _troubles(listed)
        strict = ", since the pool is strict" if registry.rules.strict else ""
        return f"Refusing every new connection {lasted}{strict}: {cause}."
    server = registry.servers[first]
    if server.state is STANDBY:
        return (
            f"On {'the default' if server.is_default else 'a standby'} server {lasted}: {_troubles(listed)}."
        )
    return f"No good server {lasted}, so each is tried in turn: {_troubles(listed)}."


def next_connection(registry: Registry, now: float) -> tuple[Address | None, str]:
    """Where it would go, and why."""
    address = registry.first_choice()
    if address is None:
        return None, "no server can be tried"
    server = registry.servers[address]
    others = [other for other in registry.good if other is not server]
    if server.good and registry.guard.is_on:
        why = "the stampede guard is on, and no steady server has fewer connections"
    elif server.good and registry.rules.policy is Policy.SPREAD:
        alike = all(other.is_next for other in others)
        why = f"no {'good' if alike else 'steady and preferred'} server has fewer connections"
    elif server.good and registry.pinned == address.named:
        why = "an operator failed back to it"
    elif others and all(other.preference > server.preference for other in others):
        why = "it is the best match for prefer"
    elif server.state is not ACTIVE and (passed_over := [o for o in others if o.suspect or o.setbacks.hold]):
        first = max(passed_over, key=lambda other: other.state)
        why = f"{first.address.label} is {'suspect' if first.suspect else 'held down'}, and goes behind it"
    elif server.state is ACTIVE:
        why = f"it has been the active server for {span(math.floor(now - server.since))}"
    elif server.good and sum(other.state is server.state for other in registry.good) > 1:
        why = f"no server is active, and this node ranks it first of the {server.state.name} ones"
    elif server.good:
        why = "no server is active, and it is in the best state"
    elif server.slow:
        why = "nothing better is left, and it is only slow"
    elif registry.is_last_resort(address):
        why = "nothing better is left, and failing servers take turns"
    elif server.state is STANDBY:
        why = (
            "no listed server works, and it is kept to fall back on"
            if registry.listed
            else "no server is listed"
        )
    else:
        why = "no server is good yet, and it is the closest to it"
    return address, why


def fate(registry: Registry, server: Server, last_byte: float, now: float) -> str | None:
    """What will happen to the server's connections, if anything."""
    if not server.connections:
        return None
    if server.failing and not registry.rules.strict:
        if find_refuge(server, registry.servers.values()) is None:
            return "kept, since no other server is known to work"
        until, why = grace(server, registry.rules, last_byte)
        if not server.drain or until < server.drain.deadline:
            closing = (
                "closed a share at a time, for the stampede guard" if registry.guard.is_on else "closing"
            )
            return f"kept for {span(math.ceil(until - now))} more: {why}" if until > now else closing
    if waiting := [(e.deadline, reason) for reason, e in server.evictions.items() if e.surplus]:
        deadline, reason = min(waiting)
        if reason is Reason.REMOVAL and not registry.good:
            return "kept until a listed server is good"
        return f"closed within {span(math.ceil(max(deadline - now, 0)))}, for {reason}"
    return "moved as soon as a listed server is good" if server.state is STANDBY and registry.listed else None


def notes(server: Server, rescued: int, now: float) -> Iterator[str]:
    if server.suspect:
        again = "suspect again and again" if server.suspicion.keeps_losing else "suspect"
        yield f"{again}, so it goes behind the other good servers: {server.suspicion.reason}"
    if hold := server.setbacks.hold:
        left = span(math.ceil(hold.until - now))
        yield f"in {hold.reason}, behind the steady servers, for {left} more: {hold.detail}"
    if rescued:
        yield f"races have lately rescued {plural(rescued, 'new connection')} from it"


def _new_ones(registry: Registry, leaving: Address) -> str:
    rest = [address for address in registry.dial_order() if address.named != leaving]
    if not rest:
        return "new ones are refused, since no other server is left"
    others = len({server.address.named for server in registry.good} - {leaving})
    if registry.rules.policy is Policy.SPREAD and others > 1:
        return f"new ones go to the other {others} good servers"
    return f"new ones go to {rest[0]}" + ("" if registry.servers[rest[0]].good else ", which is not good")


def fallback_warning(registry: Registry, leaving: Address) -> str | None:
    if {server.address.named for server in registry.good} != {leaving}:
        return None
    rest = [address.named for address in registry.dial_order() if address.named != leaving]
    if not rest:
        return None
    which = "the default, " if rest[0] == registry.default else ""
    return f"This is the last good server, so the pool will fall back to {which}{rest[0]}."


def drain_effect(registry: Registry, address: Address, drain: Drain, now: float) -> str:
    row = registry.find(address)
    left = round(drain.deadline - now, 1)
    when = f"in {exact_span(left)}" if left > 0 else "now"
    if drain.over and left > 0:
        when += f", evenly over the last {exact_span(min(drain.over, left))}"
    return f"Closes {plural(row.connections, 'connection')} {when}; {_new_ones(registry, address)}."


def undrain_effect(registry: Registry, address: Address) -> str:
    row = registry.rows.get(address)
    if row is None:
        return "Lifts the mark, so that the server gets traffic if it joins the list again."
    if address not in registry.drains:
        return f"Changes nothing: {address} is not drained."
    later = (
        "can take new connections again"
        if row.best.good_unless_drained
        else "is tried again, but is not good yet"
    )
    return f"Closes nothing. {address} {later}; open connections stay where they are."


def removal_effect(registry: Registry, address: Address) -> str:
    count, wait = (
        plural(registry.find(address).connections, "connection"),
        exact_span(registry.rules.drain_timeout),
    )
    return f"Closes {count} in {wait}, once another server is good; {_new_ones(registry, address)}."


def failback_effect(registry: Registry, address: Address | None, over: float) -> str:
    plan = registry.plan_failback(address)
    closes = f"Closes {plural(plan.closes, 'connection')}"
    when = f"evenly over {exact_span(over)}" if over else "now"
    if registry.rules.policy is Policy.SPREAD:
        return f"{closes} {when}, which levels the good servers."
    return f"{closes} on other servers {when}; new ones go to {plan.target.address}."


def expiry_warning(what: str, expiry: float | None, wall_now: float) -> str | None:
    if expiry is None or expiry - wall_now > _EXPIRY_WARNING:
        return None
    return f"{what} expires in {span(expiry - wall_now)}" if expiry > wall_now else f"{what} has expired"


def server_warnings(row: Row, wall_now: float) -> tuple[str, ...]:
    server = row.best
    warnings = [server.check_warning, expiry_warning("its certificate", server.certificate_expiry, wall_now)]
    for other in row.servers:
        if other is not server and other.failing and other.health.trouble and not server.failing:
            warnings.append(f"its address {other.address.dialled.host} fails: {other.health.trouble.detail}")
    if any(other.is_own for other in row.servers):
        warnings.append("this is the pool's own listening address, so it is never dialled")
    if server.drain_set_aside:
        warnings.append("its fleet drain is set aside, since it would leave no good server")
    return tuple(filter(None, warnings))


def pool_warnings(registry: Registry, needs_no_server: bool) -> Iterator[str]:
    if not registry.servers and not needs_no_server:
        yield "there is no server: the kubeconfig names only this pool's listener; set servers"
    if any(server.drain_set_aside for server in registry.servers.values()):
        yield "fleet drains are set aside here, since they would leave no good server"
