"""The servers of a pool, their states, and what follows from those at once."""

from collections.abc import Callable, Collection, Sequence
from enum import StrEnum

from lbservice.base.address import Address
from lbservice.registry.drains import DrainMarks
from lbservice.registry.events import Event, Kind, Reason
from lbservice.registry.eviction import Eviction
from lbservice.registry.order import LeastLoaded, dial_order, rank, tiebreak
from lbservice.registry.server import Policy, Rules, Server
from lbservice.registry.states import ACTIVE, FAILED, STANDBY, UNCHECKED, State, Trigger, successor


class Status(StrEnum):
    OK = "ok"
    DEGRADED = "degraded"
    FALLBACK = "fallback"
    DOWN = "down"


class Roster:
    """The base of ``Registry``: membership, and the invariants that ``_settle`` restores after a change.

    ``emit`` receives each event as it happens. ``wake`` asks the driver to call ``advance`` soon. Neither
    may call back in.
    """

    def __init__(
        self, rules: Rules, node: str, now: float, emit: Callable[[Event], None], wake: Callable[[], None]
    ) -> None:
        self.rules = rules
        self.servers: dict[Address, Server] = {}
        self.drains = DrainMarks()
        self.default: Address | None = None
        self.good: list[Server] = []
        self.status = Status.DOWN
        self.status_since = now
        # Grows whenever the dial order or the set of servers may have changed.
        self.version = 0
        self._node = node
        self._emit = emit
        self._wake = wake
        self._next_serial = 0
        self._active: Server | None = None
        self._least_loaded: LeastLoaded | None = None
        self._failback_target: Server | None = None

    @property
    def listed(self) -> list[Address]:
        return [address for address, server in self.servers.items() if server.listed]

    def dial_order(self) -> list[Address]:
        return [server.address for server in dial_order(self.servers.values(), self.rules.policy)]

    def set_rules(self, rules: Rules, now: float) -> None:
        self.rules = rules
        if rules.policy is Policy.FAILOVER:
            for surplus in self._ranked([s for s in self.good if s.state is ACTIVE])[1:]:
                self._move(surplus, Trigger.RELIEVED, now, "policy change")
        for server in self.servers.values():
            self._review_failing(server, now)
        self._settle(now)

    def set_members(
        self,
        listed: Sequence[Address],
        default: Address | None,
        kept: Collection[Address],
        now: float,
        why: str,
        actor: str | None = None,
    ) -> None:
        """Replace the list, the default and the servers kept to fall back on."""
        self.default = default
        in_list = set(listed)
        wanted = [*listed, *([default] if default else []), *kept]
        known = self.servers
        self.servers = {}
        for address in dict.fromkeys([*wanted, *known]):
            is_listed = address in in_list
            server = known.get(address)
            is_new = server is None
            if server is None:
                state = UNCHECKED if is_listed else STANDBY
                server = Server(address, state, now, tiebreak(self._node, address))
            self.servers[address] = server
            was_listed, was_wanted = server.listed, server.wanted
            server.listed, server.is_default = is_listed, address == default
            server.kept = not is_listed and address in kept

            if is_listed and not was_listed:
                self._join(server, now, why, actor)
            elif was_listed and not is_listed:
                self._leave(server, now, why, actor)
            elif not is_listed and server.wanted != was_wanted:
                kind = Kind.ADDED if server.wanted else Kind.REMOVED
                self._record(kind, server.address, now, why, "as a standby", actor=actor)
            if not is_new and not is_listed and server.wanted:
                self._move(server, Trigger.KEPT, now, "leaving the list")
            self._review_failing(server, now)
        self._settle(now)

    def _join(self, server: Server, now: float, why: str, actor: str | None) -> None:
        server.evictions.pop(Reason.REMOVAL, None)
        self._record(Kind.ADDED, server.address, now, why, actor=actor)
        if self._move(server, Trigger.JOINED, now, "joining the list"):
            server.start_afresh()

    def _leave(self, server: Server, now: float, why: str, actor: str | None) -> None:
        server.tenure += 1
        server.evictions[Reason.REMOVAL] = Eviction(
            self._next_serial, server.connections, now + self.rules.drain_timeout, actor=actor
        )
        self._record(Kind.REMOVED, server.address, now, why, actor=actor)
        if not server.wanted:
            self._move(server, Trigger.RELIEVED, now, "removal")

    def _move(self, server: Server, trigger: Trigger, now: float, reason: str, detail: str = "") -> bool:
        previous, state = server.state, successor(server.state, trigger)
        if state is previous:
            return False
        server.state, server.since = state, now
        self._record(Kind.TRANSITION, server.address, now, reason, detail, previous=previous)
        return True

    def _record(
        self,
        kind: Kind,
        address: Address,
        now: float,
        reason: str,
        detail: str = "",
        *,
        previous: State | None = None,
        count: int | None = None,
        actor: str | None = None,
    ) -> None:
        server = self.servers.get(address)
        state = server.state if server else None
        is_default = address == self.default
        self._emit(Event(now, address, kind, reason, detail, state, is_default, previous, count, actor))

    def _review_failing(self, server: Server, now: float) -> None:
        if server.state is FAILED or (not server.listed and server.failures >= self.rules.fall):
            if server.failing_since is None:
                server.failing_since = now
        else:
            server.failing_since = None

    def _ranked(self, servers: list[Server]) -> list[Server]:
        return sorted(servers, key=lambda server: rank(server, self.rules.policy))

    def _settle(self, now: float) -> None:
        self._apply_drains(now)
        self.good = [server for server in self.servers.values() if server.good]
        self._choose_active(now)
        if self._failback_target and not self._failback_target.good:
            self._end_failback()
        status = self._find_status()
        if status is not self.status:
            self.status, self.status_since = status, now
        self.version += 1
        self._wake()

    def _apply_drains(self, now: float) -> None:
        drains = self.drains
        if drains.review_fleet(self.servers.values(), now):
            for address in drains.fleet:
                if address not in self.servers:
                    continue
                if drains.fleet_set_aside:
                    detail = "it would leave no good server on this node"
                    self._record(Kind.UNDRAIN, address, now, "fleet drain set aside", detail)
                else:
                    self._record(Kind.DRAIN, address, now, "fleet drain in force", "another server is good")
        for server in self.servers.values():
            if server.drain is None and not (drains.local or drains.fleet):
                server.drain_set_aside = False
                continue
            old, drain = server.drain, drains.in_force(server.address)
            server.drain = drain
            server.drain_set_aside = drain is None and server.address in drains.fleet
            if drain is None:
                server.evictions.pop(Reason.DRAIN, None)
            elif old is None or (old.deadline, old.over) != (drain.deadline, drain.over):
                # A window that has opened already, as for a server that returns, is spread from now on.
                over = min(drain.over, max(drain.deadline - now, 0))
                server.evictions[Reason.DRAIN] = Eviction(
                    self._next_serial, server.connections, drain.deadline, over, 0, drain.phase, drain.actor
                )
                self._move(server, Trigger.RELIEVED, now, "drain")

    def _choose_active(self, now: float) -> None:
        candidates = [s for s in self.good if s.connections and s.state is not ACTIVE]
        if self.rules.policy is Policy.SPREAD:
            self._active = None
            self._least_loaded = LeastLoaded(self._ranked(self.good)) if self.good else None
        else:
            self._least_loaded = None
            self._active = next((s for s in self.good if s.state is ACTIVE), None)
            candidates = [] if self._active else self._ranked(candidates)[:1]
            if candidates:
                self._active = candidates[0]
        for server in candidates:
            self._move(server, Trigger.CHOSEN, now, "successful dial", "it carries traffic")

    def _end_failback(self) -> None:
        self._failback_target = None
        for server in self.servers.values():
            server.evictions.pop(Reason.FORCED_FAILBACK, None)

    def _find_status(self) -> Status:
        if self.good:
            all_good = len(self.good) == sum(server.listed for server in self.servers.values())
            return Status.OK if all_good else Status.DEGRADED
        return Status.FALLBACK if any(s.dialable for s in self.servers.values()) else Status.DOWN
