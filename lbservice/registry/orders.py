"""What discovery and operators change: the list, failbacks and ``return_after``."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from lbservice.base.address import Address
from lbservice.base.errors import Refused
from lbservice.base.text import exact_span, plural
from lbservice.registry import observe, order
from lbservice.registry.closing import evict
from lbservice.registry.events import Kind, Reason
from lbservice.registry.rules import Policy
from lbservice.registry.state import Homecoming, PoolState, Row, Server, ServerKey
from lbservice.registry.states import ACTIVE, FAILED

_FAILBACK = Reason.FORCED_FAILBACK


# The list


def set_members(
    pool: PoolState,
    listed: Sequence[Address],
    default: Address | None,
    kept: Collection[Address],
    awaited: Mapping[Address, bool],
    now: float,
    why: str,
    actor: str | None,
) -> None:
    pool.default = default
    in_list, known = set(listed), dict(pool.rows)
    pool.rows.clear()
    for address in dict.fromkeys([*listed, *([default] if default else []), *kept, *awaited, *known]):
        row = pool.rows[address] = known.get(address) or Row(address, now, is_standby=address not in in_list)
        if not row.servers:
            pool.add_server(row, address)
        was_listed, was_wanted = row.listed, row.wanted
        row.listed = address in in_list
        row.wanted = row.listed or address == default or address in kept
        row.awaited, row.missing = address in awaited, awaited.get(address, False)

        if row.listed and not was_listed:
            _join(pool, row, now, why, actor)
        elif not row.listed and (was_listed or (row.is_inherited and not row.wanted)):
            _leave(pool, row, now, why, actor)
        elif row.wanted != was_wanted:
            kind = Kind.ADDED if row.wanted else Kind.REMOVED
            pool.record(kind, address, now, why, "as a standby", actor=actor)
        row.is_inherited = False
        if row.wanted:
            observe.set_standby(row, not row.listed, now)


def _join(pool: PoolState, row: Row, now: float, why: str, actor: str | None) -> None:
    # A server that was remembered for its connections may come back FAILED, with no fall left to record.
    trouble = row.best.trouble if row.state is FAILED else None
    detail, cause = (trouble.detail, trouble.cause) if trouble else ("", None)
    pool.record(Kind.ADDED, row.address, now, why, detail, actor=actor, cause=cause)
    for server in row.servers:
        server.evictions.pop(Reason.REMOVAL, None)


def _leave(pool: PoolState, row: Row, now: float, why: str, actor: str | None) -> None:
    pool.record(Kind.REMOVED, row.address, now, why, actor=actor)
    for server in row.servers:
        server.departures += 1
        if row.awaited:
            # Its checks may be resting, and most servers are dropped because they have stopped.
            observe.request_recheck(server, "discovery dropped it", now)
        evict(server, Reason.REMOVAL, now, now + pool.rules.drain_timeout, actor=actor)
        if not row.wanted:
            observe.relieve(server, now, "removal")


def set_records(pool: PoolState, name: Address, ips: Sequence[str], now: float) -> bool:
    """Returns whether these are other addresses than the name had. With none, it is dialled by name."""
    row, why = pool.rows.get(name), "its name's addresses changed"
    current = [ServerKey(name, ip).address for ip in ips] or [name]
    if row is None or {server.address for server in row.servers if not server.outdated} == set(current):
        return False
    previous = row.state
    for address in current:
        if address not in pool.servers:
            pool.add_server(row, address)
    for server in row.servers:
        server.outdated = server.address not in current
    observe.record_transition(row, previous, now, why, " ".join(ips))
    for server in row.servers:
        if server.outdated:
            observe.relieve(server, now, why)
    return True


def is_still_needed(server: Server) -> bool:
    """Whether a server that is no longer wanted must be remembered."""
    if server.outdated:
        return bool(server.connections or server.dials)
    # A name keeps its present addresses while an outdated one is in use, in case it joins the list again.
    return server.row.awaited or any(other.connections or other.dials for other in server.row.servers)


# Failbacks


@dataclass(frozen=True, slots=True)
class FailbackPlan:
    """An operator moves every connection to one server, or under ``spread`` levels the load."""

    target: Server
    levels: bool
    # The servers that lose connections, and how many each keeps.
    keeps: Mapping[Server, int]

    @property
    def closes(self) -> int:
        return sum(server.connections - keep for server, keep in self.keeps.items())


def _level_quotas(servers: Sequence[Server]) -> dict[Server, int]:
    """How many connections each server keeps, so that closing the fewest makes them level."""
    share, extra = divmod(sum(s.connections for s in servers), len(servers))
    fullest_first = sorted(servers, key=lambda s: -s.connections)
    return {server: share + (place < extra) for place, server in enumerate(fullest_first)}


def _preferred(pool: PoolState) -> list[Server]:
    """The good servers that ``prefer`` ranks best, whatever an earlier failback has pinned."""
    best = min((server.place_in_prefer for server in pool.lineup.good), default=0)
    return [server for server in pool.lineup.good if server.place_in_prefer == best]


def home(pool: PoolState) -> Server | None:
    """The good server that this node would choose if it had no past."""
    return min(_preferred(pool), key=lambda server: server.tiebreak, default=None)


def plan_failback(pool: PoolState, address: Address | None) -> FailbackPlan:
    """Refuses a failback that cannot be made, and changes nothing."""
    preferred = _preferred(pool)
    if address is not None:
        target = pool.find(address).best
        if not target.good:
            condition = "drained" if target.drained else target.state.name if target.listed else "not listed"
            raise Refused(f"{address} is {condition}; a failback needs a good server")
    elif preferred:
        choices = preferred if pool.pinned else pool.lineup.front
        target = min(choices, key=lambda s: (s.state is not ACTIVE, order.rank(s)))
    else:
        raise Refused("no server is good, so there is none to fail back to")
    levels = pool.rules.policy is Policy.SPREAD
    if levels:
        keeps = dict.fromkeys(pool.lineup.good, 0) | _level_quotas(preferred)
    else:
        keeps = {server: 0 for server in pool.servers.values() if server.row is not target.row}
    return FailbackPlan(target, levels, {s: keep for s, keep in keeps.items() if s.connections > keep})


def start_failback(
    pool: PoolState, plan: FailbackPlan, over: float, now: float, actor: str, phase: float, leave_busy: bool
) -> None:
    good, target = pool.lineup.good, plan.target
    when = f"over {exact_span(over)}" if over else "now"
    detail = f"closes {plural(plan.closes, 'connection')} {when}"
    pool.record(Kind.FAILBACK, target.key.name, now, _FAILBACK, detail, actor=actor)
    _call_off(pool, _FAILBACK)
    pool.failback_target = target.key if plan.keeps else None
    terms = {"over": over, "phase": phase, "actor": actor, "leave_busy": leave_busy}
    for server, keep in plan.keeps.items():
        evict(server, _FAILBACK, now, now + over, keep=keep, **terms)

    # The operator knows more than the balancer's own caution does.
    for server in good if plan.levels else [target]:
        observe.clear(server, now, _FAILBACK, suspicion=True, demotion=True)
    observe.end_guard(pool, now, _FAILBACK)
    pool.pinned = None if plan.levels or target in _preferred(pool) else target.key.name
    if not plan.levels:
        for other in good:
            if other is not target:
                observe.relieve(other, now, _FAILBACK, f"to {target.address}")
        observe.activate(target, now, _FAILBACK, "")


def is_failing_back(pool: PoolState) -> bool:
    evictions = (server.evictions.get(_FAILBACK) for server in pool.servers.values())
    return any(eviction and eviction.surplus for eviction in evictions)


def review_failback(pool: PoolState) -> None:
    """A failback's closings stop when its target is no longer good and steady."""
    if pool.failback_target:
        target = pool.servers.get(pool.failback_target.address)
        if target is None or not target.good or target.setbacks.demotion:
            pool.failback_target = None
            _call_off(pool, _FAILBACK)


def _call_off(pool: PoolState, reason: Reason) -> None:
    for server in pool.servers.values():
        server.evictions.pop(reason, None)


# return_after


def return_to_preferred(pool: PoolState, now: float) -> float:
    """When it is time, start to move connections to the best matches for ``prefer``, or to level the load.

    Returns when to ask again.
    """
    lineup, after = pool.lineup, pool.rules.return_after
    best = [] if after is None or pool.guard else [server for server in lineup.front if not server.suspect]
    if (keys := frozenset(server.key for server in best)) != pool.homecoming.servers:
        pool.homecoming = Homecoming(keys, now)
        _call_off(pool, Reason.PREFERENCE)
    if after is None or not best:
        return math.inf
    if now < pool.homecoming.since + after:
        return pool.homecoming.since + after
    keeps = {server: 0 for server in lineup.good if server.preference > best[0].preference}
    if lineup.spreads and not pool.homecoming.has_levelled:
        pool.homecoming.has_levelled = True
        keeps |= _level_quotas(best)
    for server, keep in keeps.items():
        under_way = server.evictions.get(Reason.PREFERENCE)
        if server.connections > keep and not (under_way and under_way.surplus):
            # The hash differs from node to node, so a fleet does not return all at once.
            phase = (server.tiebreak % 1000 + 1) / 1000
            evict(server, Reason.PREFERENCE, now, now + after, over=after, keep=keep, phase=phase)
    return math.inf
