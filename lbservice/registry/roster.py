"""The servers of a pool: who is in the list, each move between states, and the events that record both."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from lbservice.base.address import Address, ResolvedAddress, matches
from lbservice.base.errors import NotFound
from lbservice.registry.criteria import PINNED
from lbservice.registry.events import Event, Kind, Reason
from lbservice.registry.eviction import Eviction
from lbservice.registry.health import Health, Recheck
from lbservice.registry.rules import Rules
from lbservice.registry.server import Row, Server
from lbservice.registry.states import FAILED, STANDBY, UNCHECKED, Trigger, successor


def tiebreak(node: str, address: Address) -> int:
    """Stable on one node, and different on the next, so that a fleet does not pile onto one server."""
    return int.from_bytes(hashlib.sha256(f"{node} {address.label}".encode()).digest()[:8])


class Roster:
    """What the registry's other parts share.

    Decisions are about ``servers``. Operators, discovery and events speak of ``rows``, which differ only
    where a name has been resolved.
    """

    def __init__(self, rules: Rules, node: str, emit: Callable[[Event], None]) -> None:
        self.rules = rules
        self.servers: dict[Address, Server] = {}
        self.rows: dict[Address, Row] = {}
        self.default: Address | None = None
        # An operator failed back to this server though ``prefer`` ranks another higher.
        self.pinned: Address | None = None
        # The next connection's serial number, and the latest dial's.
        self.next_serial = self.turn = 0
        self.node = node
        self.emit = emit

    @contextmanager
    def listening(self) -> Iterator[list[Event]]:
        """Also collects the events that are recorded meanwhile."""
        emit, events = self.emit, list[Event]()

        def collect(event: Event) -> None:
            events.append(event)
            emit(event)

        self.emit = collect
        try:
            yield events
        finally:
            self.emit = emit

    def find(self, address: Address) -> Row:
        try:
            return self.rows[address]
        except KeyError:
            raise NotFound(f"{address} is not a server of this pool") from None

    def set_rules(self, rules: Rules) -> None:
        self.rules = rules
        self.pin(self.pinned)

    def pin(self, address: Address | None) -> None:
        self.pinned = address
        for server in self.servers.values():
            server.preference = self._preference(server.address)

    def set_members(
        self,
        listed: Sequence[Address],
        default: Address | None,
        kept: Collection[Address],
        now: float,
        why: str,
        actor: str | None,
        awaited: Mapping[Address, bool],
    ) -> None:
        self.default = default
        in_list, known = set(listed), dict(self.rows)
        self.rows.clear()
        for address in dict.fromkeys([*listed, *([default] if default else []), *kept, *awaited, *known]):
            state = UNCHECKED if address in in_list else STANDBY
            row = self.rows[address] = known.get(address) or Row(address, state, now)
            if not row.servers:
                self.add_server(row, address, now)
            was_listed, was_wanted = row.listed, row.wanted
            row.listed, row.is_default = address in in_list, address == default
            row.kept = not row.listed and address in kept
            row.awaited, row.missing = address in awaited, awaited.get(address, False)
            row.cast_roles()

            if row.listed and not was_listed:
                self._join(row, now, why, actor)
            elif was_listed and not row.listed:
                self._leave(row, now, why, actor)
            elif row.wanted != was_wanted:
                self.record(
                    Kind.ADDED if row.wanted else Kind.REMOVED, address, now, why, "as a standby", actor=actor
                )
            for server in row.servers if row.wanted and not row.listed else ():
                self.move(server, Trigger.KEPT, now, "leaving the list")

    def _join(self, row: Row, now: float, why: str, actor: str | None) -> None:
        # One that was remembered for its connections may come back FAILED, and so with no fall to record.
        trouble = row.best.health.trouble if row.state is FAILED else None
        detail, cause = (trouble.detail, trouble.cause) if trouble else ("", None)
        self.record(Kind.ADDED, row.address, now, why, detail, actor=actor, cause=cause)
        for server in row.servers:
            server.evictions.pop(Reason.REMOVAL, None)
            if self.move(server, Trigger.JOINED, now, "joining the list"):
                server.health = Health(last_check=server.health.last_check)
                server.setbacks.restarted = True

    def _leave(self, row: Row, now: float, why: str, actor: str | None) -> None:
        self.record(Kind.REMOVED, row.address, now, why, actor=actor)
        for server in row.servers:
            server.departures += 1
            if row.awaited:
                # Its checks may rest, and servers are mostly dropped because they have stopped.
                server.health.recheck = server.health.recheck or Recheck(now, "discovery dropped it")
            self.evict(server, Reason.REMOVAL, now, now + self.rules.drain_timeout, actor=actor)
            if not row.wanted:
                self.move(server, Trigger.RELIEVED, now, "removal")

    def set_records(self, name: Address, ips: Sequence[str], now: float) -> bool:
        """Whether a name's addresses have changed to these. With none, it is dialled by name."""
        row, why = self.rows.get(name), "its name's addresses changed"
        current = [ResolvedAddress(name, ip) if ip else name for ip in ips or [""]]
        if row is None or {server.address for server in row.servers if not server.outdated} == set(current):
            return False
        for address in current:
            if address not in self.servers:
                self.add_server(row, address, now)
        for server in row.servers:
            server.outdated = server.address not in current
        row.cast_roles()
        for server in row.servers:
            if server.outdated:
                self.move(server, Trigger.RELIEVED, now, why)
        self._show_state(row, now, why, " ".join(ips))
        return True

    def add_server(self, row: Row, address: Address, now: float) -> Server:
        state = STANDBY if row.state is STANDBY else UNCHECKED
        server = Server(address, state, now, tiebreak(self.node, address), self._preference(address))
        row.servers.append(self.servers.setdefault(address, server))
        return server

    def _preference(self, address: Address) -> int:
        return PINNED if address.named == self.pinned else self.place_in_prefer(address)

    def place_in_prefer(self, address: Address) -> int:
        groups = enumerate(self.rules.prefer)
        found = (rank for rank, group in groups if any(matches(pattern, address) for pattern in group))
        return next(found, len(self.rules.prefer))

    def forget(self, server: Server) -> None:
        row = self.rows[server.address.named]
        del self.servers[server.address]
        row.servers.remove(server)
        if not row.servers:
            del self.rows[row.address]

    def evict(self, server: Server, reason: Reason, now: float, deadline: float, **terms: Any) -> None:
        """Have the connections that are open now closed by the deadline. ``terms`` are ``Eviction``'s."""
        server.evictions[reason] = Eviction(self.next_serial, server.connections, now, deadline, **terms)
        server.due_since.pop(reason, None)

    def move(
        self, server: Server, trigger: Trigger, now: float, reason: str, detail: str = "", **more: Any
    ) -> bool:
        """Whether the trigger changed the server's state."""
        previous, state = server.state, successor(server.state, trigger)
        if state is previous:
            return False
        server.state, server.since = state, now
        row = self.rows[server.address.named]
        shown = self._show_state(row, now, reason, self._with_ip(server.address, detail), **more)
        if not shown and FAILED in (previous, state) and state is not STANDBY:
            self.record(
                Kind.OUTAGE if state is FAILED else Kind.RETURN, server.address, now, reason, detail, **more
            )
        return True

    def _show_state(self, row: Row, now: float, reason: str, detail: str, **more: Any) -> bool:
        previous, state = row.state, row.best.state
        if state is not previous:
            row.state, row.since = state, now
            self.record(Kind.TRANSITION, row.address, now, reason, detail, previous=previous, **more)
        return state is not previous

    def _with_ip(self, address: Address, detail: str) -> str:
        row = self.rows.get(address.named)
        if isinstance(address, ResolvedAddress) and row and len(row.servers) > 1:
            return f"at {address.ip}: {detail}" if detail else f"at {address.ip}"
        return detail

    def record(
        self, kind: Kind, address: Address | None, now: float, reason: str, detail: str = "", **more: Any
    ) -> None:
        """``more`` holds ``Event``'s optional fields."""
        if address is None:
            self.emit(Event(now, None, kind, reason, detail, None, False, **more))
            return
        name, detail = address.named, self._with_ip(address, detail)
        state = row.state if (row := self.rows.get(name)) else None
        self.emit(Event(now, name, kind, reason, detail, state, name == self.default, **more))
