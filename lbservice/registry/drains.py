"""Operators' drains, of this node and of the fleet.

A drain that was not forced is set aside while it would leave no good server. The fleet's drains give way
first, and this node's own only if that is not enough. A strict pool keeps all its drains.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from lbservice.base.address import Address
from lbservice.base.errors import Refused
from lbservice.base.text import exact_span, plural
from lbservice.registry import observe
from lbservice.registry.closing import evict
from lbservice.registry.events import Kind, Reason
from lbservice.registry.state import Drain, Eviction, PoolState, Server


def _merge(old: Drain | None, new: Drain) -> Drain:
    """Repeating a drain may bring its deadline forward, never back."""
    if old is None:
        return new
    earlier = new if new.deadline < old.deadline else old
    # A reason stays with the person who gave it.
    speaker = new if new.reason or not old.reason else old
    forced = old.forced or new.forced
    return replace(earlier, since=old.since, reason=speaker.reason, actor=speaker.actor, forced=forced)


def can_spare(pool: PoolState, address: Address) -> bool:
    return any((s.good or s.passing_standby) and s.key.name != address for s in pool.servers.values())


def plan(pool: PoolState, address: Address, drain: Drain, force: bool) -> Drain:
    """Refuses a drain that cannot be made. It changes nothing, so that the drain can be stored first."""
    local = pool.drains.local
    if address not in local:
        pool.find(address)
        if not force and not can_spare(pool, address):
            raise Refused(
                f"draining {address} would leave no working server, and cut this node off; "
                "bring another one up first, or use force"
            )
        if len(local) >= pool.rules.most_drains:
            raise Refused(f"this pool has {len(local)} drains already; lift some first")
    return _merge(local.get(address), replace(drain, forced=force))


def add(pool: PoolState, address: Address, drain: Drain, now: float, asked: Drain) -> None:
    """``drain`` is from ``plan``. The event speaks for whoever ``asked`` for it this time."""
    if pool.drains.local.get(address) != drain:
        pool.drains.local[address] = drain
        _record(pool, address, replace(drain, reason=asked.reason, actor=asked.actor), now)


def lift(pool: PoolState, address: Address, now: float, actor: str) -> None:
    if pool.drains.local.pop(address, None):
        pool.record(Kind.UNDRAIN, address, now, "drain lifted", actor=actor)


def set_fleet(
    pool: PoolState, fleet: Mapping[Address, Drain], lifted_by: Mapping[Address, str], now: float
) -> bool:
    """Returns whether that changed anything."""
    old = pool.drains.fleet
    new = pool.drains.fleet = {
        address: replace(_merge(old.get(address), d), reason=d.reason, actor=d.actor, leave_busy=d.leave_busy)
        for address, d in fleet.items()
    }
    for address in old:
        if address not in new:
            pool.record(
                Kind.UNDRAIN, address, now, "fleet drain lifted", actor=lifted_by.get(address, "fleet")
            )
    for address, drain in new.items():
        if drain != old.get(address):
            _record(pool, address, drain, now)
    return new != old


def _record(pool: PoolState, address: Address, drain: Drain, now: float) -> None:
    row, left = pool.rows.get(address), drain.deadline - now
    detail = f"{plural(row.connections if row else 0, 'connection')} open, with a deadline "
    detail += f"in {exact_span(round(left, 1))}" if left > 0 else "of now"
    if drain.over:
        detail += f", spread over the last {exact_span(drain.over)}"
    if drain.fleet or drain.forced:
        detail = f"{'forced' if drain.forced else 'fleet-wide'}; {detail}"
    reason = drain.reason or ("fleet drain" if drain.fleet else "drain")
    pool.record(Kind.DRAIN, address, now, reason, detail, actor=drain.actor)


def review(pool: PoolState, now: float) -> None:
    """Decide which drains are in force, and give each server the eviction that its drain calls for."""
    drains, fleet_aside, local_aside = pool.drains, _must_set_fleet_aside(pool), _must_set_local_aside(pool)
    if fleet_aside != drains.fleet_set_aside:
        drains.fleet_set_aside = fleet_aside
        _note_change(pool, drains.fleet, "fleet drain", fleet_aside, now)
    if local_aside != drains.local_set_aside:
        drains.local_set_aside = local_aside
        _note_change(pool, drains.local, "drain", local_aside, now)
    for server in [s for s in pool.servers.values() if s.evictions or drains.local or drains.fleet]:
        drain, eviction = drains.in_force(server.key.name), server.evictions.get(Reason.DRAIN)
        if drain is None:
            server.evictions.pop(Reason.DRAIN, None)
        elif eviction is None or not _carries_out(eviction, drain):
            terms = {"phase": drain.phase, "actor": drain.actor, "leave_busy": drain.leave_busy}
            evict(server, Reason.DRAIN, now, drain.deadline, over=_window_left(drain, now), **terms)
            observe.relieve(server, now, "drain")


def _window_left(drain: Drain, now: float) -> float:
    """If the drain's window has opened already, as for a server that returns, it is spread from now on."""
    return min(drain.over, max(drain.deadline - now, 0))


def _carries_out(eviction: Eviction, drain: Drain) -> bool:
    terms = drain.deadline, _window_left(drain, eviction.began), drain.leave_busy
    return (eviction.deadline, eviction.over, eviction.leave_busy) == terms


def _must_set_fleet_aside(pool: PoolState) -> bool:
    """A STANDBY is not enough here: it may be a balancer that leads to the drained server."""
    if not pool.drains.fleet or pool.rules.strict:
        return False
    return not any(s.good_unless_drained and s.key.name not in pool.drains for s in pool.servers.values())


def _must_set_local_aside(pool: PoolState) -> bool:
    """A passing STANDBY keeps these drains in force, since it is enough for ``plan`` to allow them."""
    local = pool.drains.local
    if not local or pool.rules.strict:
        return False
    servers = [server for server in pool.servers.values() if server.wanted and not server.is_own]
    others = [server for server in servers if server.key.name not in local]
    marks = (local.get(server.key.name) for server in servers)
    if all(mark is None or mark.forced for mark in marks):
        return False
    if pool.drains.local_set_aside:
        return not any(map(_has_shown_that_it_works, others))
    # A server that has yet to be checked, as all have at a start, gets time to show that it works.
    return all(server.last_resort for server in others)


def _has_shown_that_it_works(server: Server) -> bool:
    return server.good_unless_drained or (server.row.is_standby and server.is_passing)


def _note_change(
    pool: PoolState, marks: dict[Address, Drain], kind: str, set_aside: bool, now: float
) -> None:
    """These drains have been set aside, or have come back into force."""
    for address, drain in marks.items():
        if drain.forced:
            continue
        row, over = pool.rows.get(address), min(drain.over, pool.rules.resume_drain_over)
        if set_aside and not (row and row.connections):
            # This node had let go. Clients that now come here for want of a better server get no long stay.
            marks[address] = replace(drain, deadline=min(drain.deadline, now))
        elif not set_aside and drain.deadline < now + over:
            marks[address] = replace(drain, deadline=now + over, over=over)
        if row is None or not row.wanted:
            continue
        if not set_aside:
            why = "the pool is strict" if pool.rules.strict else "another server works"
            pool.record(Kind.DRAIN, address, now, f"{kind} in force", why)
        elif pool.drains.is_set_aside(address):
            detail = "it would leave no good server on this node"
            pool.record(Kind.UNDRAIN, address, now, f"{kind} set aside", detail)
