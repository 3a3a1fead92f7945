"""The servers of a pool: who is in the list, each move between states, and the events that record both."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

from lbservice.base.address import Address
from lbservice.base.errors import NotFound
from lbservice.registry.events import Event, Kind, Reason
from lbservice.registry.eviction import Eviction
from lbservice.registry.health import Health
from lbservice.registry.rules import Rules
from lbservice.registry.server import Server
from lbservice.registry.states import STANDBY, UNCHECKED, Trigger, successor


class Roster:
    """What the registry's other parts share."""

    def __init__(self, rules: Rules, node: str, emit: Callable[[Event], None]) -> None:
        self.rules = rules
        self.servers: dict[Address, Server] = {}
        self.default: Address | None = None
        # The next connection's serial number.
        self.next_serial = 0
        self._node = node
        self._emit = emit

    def find(self, address: Address) -> Server:
        try:
            return self.servers[address]
        except KeyError:
            raise NotFound(f"{address} is not a server of this pool") from None

    def set_members(
        self,
        listed: Sequence[Address],
        default: Address | None,
        kept: Collection[Address],
        now: float,
        why: str,
        actor: str | None,
    ) -> None:
        self.default = default
        in_list, known = set(listed), dict(self.servers)
        self.servers.clear()
        for address in dict.fromkeys([*listed, *([default] if default else []), *kept, *known]):
            server = known.get(address) or self._new_server(address, address in in_list, now)
            self.servers[address] = server
            was_listed, was_wanted = server.listed, server.wanted
            server.listed, server.is_default = address in in_list, address == default
            server.kept = not server.listed and address in kept

            if server.listed and not was_listed:
                self._join(server, now, why, actor)
            elif was_listed and not server.listed:
                self._leave(server, now, why, actor)
            elif server.wanted != was_wanted:
                kind = Kind.ADDED if server.wanted else Kind.REMOVED
                self.record(kind, address, now, why, "as a standby", actor=actor)
            if server.wanted and not server.listed:
                self.move(server, Trigger.KEPT, now, "leaving the list")

    def _new_server(self, address: Address, listed: bool, now: float) -> Server:
        # Stable on one node, and different on the next, so that a fleet does not pile onto one server.
        tiebreak = int.from_bytes(hashlib.sha256(f"{self._node} {address}".encode()).digest()[:8])
        return Server(address, UNCHECKED if listed else STANDBY, now, tiebreak)

    def _join(self, server: Server, now: float, why: str, actor: str | None) -> None:
        server.evictions.pop(Reason.REMOVAL, None)
        self.record(Kind.ADDED, server.address, now, why, actor=actor)
        if self.move(server, Trigger.JOINED, now, "joining the list"):
            server.health = Health(last_check=server.health.last_check)

    def _leave(self, server: Server, now: float, why: str, actor: str | None) -> None:
        server.departures += 1
        self.evict(server, Reason.REMOVAL, now + self.rules.drain_timeout, actor=actor)
        self.record(Kind.REMOVED, server.address, now, why, actor=actor)
        if not server.wanted:
            self.move(server, Trigger.RELIEVED, now, "removal")

    def evict(self, server: Server, reason: Reason, deadline: float, **terms: Any) -> None:
        """Have the connections that are open now closed by the deadline. ``terms`` are ``Eviction``'s."""
        server.evictions[reason] = Eviction(self.next_serial, server.connections, deadline, **terms)

    def move(self, server: Server, trigger: Trigger, now: float, reason: str, detail: str = "") -> bool:
        """Whether the trigger changed the server's state."""
        previous, state = server.state, successor(server.state, trigger)
        if state is not previous:
            server.state, server.since = state, now
            self.record(Kind.TRANSITION, server.address, now, reason, detail, previous=previous)
        return state is not previous

    def record(
        self, kind: Kind, address: Address, now: float, reason: str, detail: str = "", **more: Any
    ) -> None:
        """``more`` holds ``Event``'s optional fields."""
        state = server.state if (server := self.servers.get(address)) else None
        self._emit(Event(now, address, kind, reason, detail, state, address == self.default, **more))
