"""Drains. A drain is a mark on an address, and so outlasts a server's time in the list.

A drain that was not forced is set aside while it would leave no good server. The fleet's drains give way
first, and this node's own only if that is not enough. A strict pool keeps all its drains.
"""

from collections.abc import Mapping
from dataclasses import replace

from lbservice.base.address import Address
from lbservice.base.errors import Refused
from lbservice.base.text import exact_span, plural
from lbservice.registry.events import Kind, Reason
from lbservice.registry.roster import Roster
from lbservice.registry.server import Drain, Server
from lbservice.registry.states import STANDBY, Trigger


def merge(old: Drain | None, new: Drain) -> Drain:
    """Repeating a drain may bring its deadline forward, never back."""
    if old is None:
        return new
    earlier = new if new.deadline < old.deadline else old
    # A reason stays with the person who gave it.
    speaker = new if new.reason or not old.reason else old
    forced = old.forced or new.forced
    return replace(earlier, since=old.since, reason=speaker.reason, actor=speaker.actor, forced=forced)


class Drains:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.local: dict[Address, Drain] = {}
        self.fleet: dict[Address, Drain] = {}
        self.fleet_set_aside = self.local_set_aside = False

    def __contains__(self, address: Address) -> bool:
        return address in self.local or address in self.fleet

    def in_force(self, address: Address) -> Drain | None:
        local = self.local.get(address)
        if local and self.local_set_aside and not local.forced:
            local = None
        fleet = None if self.fleet_set_aside else self.fleet.get(address)
        if local and fleet:
            # The local drain wants every connection closed.
            return replace(fleet, leave_busy=False) if fleet.deadline < local.deadline else local
        return local or fleet

    def is_set_aside(self, address: Address) -> bool:
        return address in self and self.in_force(address) is None

    def shown(self, address: Address) -> Drain | None:
        return self.in_force(address) or self.local.get(address) or self.fleet.get(address)

    def can_spare(self, address: Address) -> bool:
        return any(
            (s.good or s.passing_standby) and s.address.named != address
            for s in self._roster.servers.values()
        )

    def plan(self, address: Address, drain: Drain, force: bool) -> Drain:
        """Validates and changes nothing, so that a drain can be stored before it applies."""
        if address not in self.local:
            self._roster.find(address)
            if not force and not self.can_spare(address):
                raise Refused(
                    f"draining {address} would leave no working server, and cut this node off; "
                    "bring another one up first, or use force"
                )
            if len(self.local) >= self._roster.rules.most_drains:
                raise Refused(f"this pool has {len(self.local)} drains already; lift some first")
        return merge(self.local.get(address), replace(drain, forced=force))

    def add(self, address: Address, drain: Drain, now: float, asked: Drain) -> None:
        """``drain`` is from ``plan``. The event speaks for whoever ``asked`` for it this time."""
        if self.local.get(address) != drain:
            self.local[address] = drain
            self._record(address, replace(drain, reason=asked.reason, actor=asked.actor), now)

    def lift(self, address: Address, now: float, actor: str) -> None:
        if self.local.pop(address, None):
            self._roster.record(Kind.UNDRAIN, address, now, "drain lifted", actor=actor)

    def set_fleet(
        self, drains: Mapping[Address, Drain], lifted_by: Mapping[Address, str], now: float
    ) -> bool:
        """Whether that changed anything."""
        old = self.fleet
        self.fleet = {
            address: replace(
                merge(old.get(address), drain),
                reason=drain.reason,
                actor=drain.actor,
                leave_busy=drain.leave_busy,
            )
            for address, drain in drains.items()
        }
        for address in [address for address in old if address not in drains]:
            actor = lifted_by.get(address, "fleet")
            self._roster.record(Kind.UNDRAIN, address, now, "fleet drain lifted", actor=actor)
        for address, drain in self.fleet.items():
            if drain != old.get(address):
                self._record(address, drain, now)
        return self.fleet != old

    def _record(self, address: Address, drain: Drain, now: float) -> None:
        row, left = self._roster.rows.get(address), drain.deadline - now
        detail = f"{plural(row.connections if row else 0, 'connection')} open, with a deadline "
        detail += f"in {exact_span(round(left, 1))}" if left > 0 else "of now"
        if drain.over:
            detail += f", spread over the last {exact_span(drain.over)}"
        if drain.fleet or drain.forced:
            detail = f"{'forced' if drain.forced else 'fleet-wide'}; {detail}"
        reason = drain.reason or ("fleet drain" if drain.fleet else "drain")
        self._roster.record(Kind.DRAIN, address, now, reason, detail, actor=drain.actor)

    def review(self, now: float) -> None:
        """Give each server the drain that is in force for it."""
        fleet, local = self._must_set_fleet_aside(), self._must_set_local_aside()
        if fleet != self.fleet_set_aside:
            self.fleet_set_aside = fleet
            self._note_change(self.fleet, "fleet drain", fleet, now)
        if local != self.local_set_aside:
            self.local_set_aside = local
            self._note_change(self.local, "drain", local, now)
        for server in self._roster.servers.values():
            old, drain = server.drain, self.in_force(server.address.named)
            server.drain = drain
            if drain is None:
                server.evictions.pop(Reason.DRAIN, None)
            elif old is None or _terms(old) != _terms(drain):
                # A window that has opened already, as for a server that returns, is spread from now on.
                over = min(drain.over, max(drain.deadline - now, 0))
                self._roster.evict(
                    server,
                    Reason.DRAIN,
                    now,
                    drain.deadline,
                    over=over,
                    phase=drain.phase,
                    actor=drain.actor,
                    leave_busy=drain.leave_busy,
                )
                self._roster.move(server, Trigger.RELIEVED, now, "drain")

    def _must_set_fleet_aside(self) -> bool:
        """A STANDBY is not enough here: it may be a balancer that leads to the drained server."""
        if not self.fleet or self._roster.rules.strict:
            return False
        servers = self._roster.servers.values()
        return not any(s.good_unless_drained and s.address.named not in self for s in servers)

    def _must_set_local_aside(self) -> bool:
        """A passing STANDBY keeps these drains in force, since it is enough for ``plan`` to allow them."""
        if not self.local or self._roster.rules.strict:
            return False
        servers = [server for server in self._roster.servers.values() if server.wanted and not server.is_own]
        others = [server for server in servers if server.address.named not in self.local]
        marks = (self.local.get(server.address.named) for server in servers)
        if all(mark is None or mark.forced for mark in marks):
            return False
        if self.local_set_aside:
            return not any(map(_has_shown_that_it_works, others))
        # A server that has yet to be checked, as all have at a start, gets time to show that it works.
        return all(server.last_resort for server in others)

    def _note_change(self, marks: dict[Address, Drain], kind: str, set_aside: bool, now: float) -> None:
        """These drains have been set aside, or have come back into force."""
        roster = self._roster
        for address, drain in marks.items():
            if drain.forced:
                continue
            over = min(drain.over, roster.rules.resume_drain_over)
            if set_aside and not (address in roster.rows and roster.rows[address].connections):
                # This node had let go. Those that now come here for want of a better server get no long stay.
                marks[address] = replace(drain, deadline=min(drain.deadline, now))
            elif not set_aside and drain.deadline < now + over:
                marks[address] = replace(drain, deadline=now + over, over=over)
            if address not in roster.rows or not roster.rows[address].wanted:
                continue
            if not set_aside:
                why = "the pool is strict" if roster.rules.strict else "another server works"
                roster.record(Kind.DRAIN, address, now, f"{kind} in force", why)
            elif self.is_set_aside(address):
                detail = "it would leave no good server on this node"
                roster.record(Kind.UNDRAIN, address, now, f"{kind} set aside", detail)


def _terms(drain: Drain) -> object:
    """All that decides when its connections are closed."""
    return drain.deadline, drain.over, drain.leave_busy


def _has_shown_that_it_works(server: Server) -> bool:
    is_passing_standby = server.state is STANDBY and server.health.passes > 0 and not server.last_resort
    return server.good_unless_drained or is_passing_standby
