"""The life of a connection, and the one table that holds it from its accept until its sockets are closed.

A connection is always in one phase, and its ``stream`` is the object that runs that phase. Every such object
can say how long it has been silent and can be reset. So the timeouts, the limits, the counts and the handover
walk this table, and miss nobody.

    Phase     Its stream      Its server
    DIALLING  Race            none yet; nothing has been read from the client
    OPENING   Opening         has had all that the client sent, which may be a ClientHello
    RACING    HandshakeRace   the one that has had the hello for longest, if any; others may have it too
    RELAYING  the relay's     has it for good
    CLOSING   the last one    none; it waits for its turn to be reset

A connection that has a server is *placed*: the registry counts it there, and may order it closed.
"""

from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from itertools import takewhile
from typing import Generic, TypeVar

from lbservice.base.address import Address
from lbservice.base.clock import Alarm
from lbservice.net.sockets import Socket, reset_on_close
from lbservice.proxy.context import ProxyContext
from lbservice.proxy.gate import Gate
from lbservice.proxy.relay import Flow, Stream, TransferableRelay

# Resetting thousands at once would stall the reactor, and their clients would overflow the backlog.
_RESETS_PER_TURN = 128
# Setting a socket to reset takes system calls, which a connection that is over by then is spared.
_GUARD_AFTER = 0.05
NOT_PLACED = -1


class ConnectionPhase(Enum):
    DIALLING = auto()
    OPENING = auto()
    RACING = auto()
    RELAYING = auto()
    CLOSING = auto()


# Looking up an enum's member costs as much as a call, and these are read for every connection.
DIALLING, OPENING, RACING, RELAYING, CLOSING = ConnectionPhase

# It may also end in any phase, which takes it out of the table.
NEXT_PHASES = {
    DIALLING: {OPENING, RELAYING, CLOSING},
    OPENING: {RELAYING, RACING, DIALLING, CLOSING},
    RACING: {RELAYING, CLOSING},
    RELAYING: {CLOSING},
    CLOSING: set(),
}


class Entry:
    """What the table knows of a connection."""

    __slots__ = (
        "client",
        "gate",
        "gave_up",
        "opened",
        "phase",
        "serial",
        "server",
        "server_sock",
        "sock",
        "stream",
    )
    client: tuple[str, int]
    gate: Gate
    sock: Socket
    phase: ConnectionPhase
    stream: Stream
    serial: int
    # Its client has left unanswered, and its ending has been counted.
    gave_up: bool
    # These hold while ``serial`` is not NOT_PLACED.
    server: Address
    server_sock: Socket
    opened: float

    @property
    def sockets(self) -> tuple[Socket, ...]:
        return (self.sock,) if self.serial == NOT_PLACED else (self.sock, self.server_sock)


E = TypeVar("E", bound=Entry)


class Traffic(Generic[E]):
    """One server's connections by serial number, oldest first, and their bytes."""

    __slots__ = ("connections", "from_clients", "from_server")

    def __init__(self) -> None:
        self.connections: dict[int, E] = {}
        self.from_clients = Flow()
        self.from_server = Flow()


class Table(Generic[E]):
    """``traffic``, ``young`` and ``departed`` are indexes of ``everyone``."""

    def __init__(self, context: ProxyContext) -> None:
        self.context = context
        self.everyone: dict[E, None] = {}
        self.traffic: dict[Address, Traffic[E]] = {}
        # Those that were placed within the last second or so, oldest first.
        self.young: dict[E, None] = {}
        # Those whose clients gave up, but whose servers have yet to close. They are no longer shown as open.
        # They are still relayed, since a client that has closed cannot be told from one that has half-closed.
        self.departed: set[E] = set()
        self.on_first_young: Callable[[], None] = lambda: None
        self.on_end: Callable[[E, str], None] | None = None
        self.transferable = context.relay if isinstance(context.relay, TransferableRelay) else None
        # How many are under way. Meanwhile every socket is set to reset from its start.
        self.handovers = 0
        self._closing: deque[E] = deque()
        self._reset_alarm = Alarm(context.clock, self._reset_some)
        self._guard_alarm = Alarm(context.clock, self._guard_newcomers)
        self._guarded_until = float("-inf")

    @property
    def open(self) -> int:
        """How many have not had their ending yet."""
        return len(self.everyone) - len(self._closing) - len(self.departed)

    def place(self, entry: E) -> Traffic[E]:
        """The registry counts it already."""
        traffic = self.traffic.get(entry.server)
        if traffic is None:
            traffic = self.traffic[entry.server] = Traffic()
        traffic.connections[entry.serial] = entry
        if not self.young:
            self.on_first_young()
            if self.transferable:
                self._guard_alarm.set_once(_GUARD_AFTER)
        self.young[entry] = None
        if self.handovers:
            self.reset_if_process_dies(entry.server_sock)
        return traffic

    def unplace(self, entry: E) -> None:
        serial, entry.serial = entry.serial, NOT_PLACED
        if serial != NOT_PLACED:
            del self.traffic[entry.server].connections[serial]
            self.young.pop(entry, None)
            self.context.registry.connection_closed(entry.server, serial)

    def remove(self, entry: E) -> None:
        """Its sockets are closed."""
        del self.everyone[entry]
        if entry.gave_up:
            self.departed.discard(entry)
        entry.gate.leave(entry.client[0])
        self.unplace(entry)

    def reset_soon(self, entry: E) -> None:
        entry.stream.disown()
        self.unplace(entry)
        self.departed.discard(entry)
        entry.phase = CLOSING
        self._closing.append(entry)
        self._reset_alarm.set_once(0)

    def finish_closings(self) -> None:
        while self._closing:
            self._reset_some()
        self._reset_alarm.clear()

    def stop(self) -> None:
        self.finish_closings()
        self._guard_alarm.clear()

    def reset_if_process_dies(self, *socks: Socket) -> None:
        """So that nobody takes a cut stream for a whole one."""
        if self.transferable is not None:
            for sock in socks:
                reset_on_close(sock)
                self.transferable.guarded.add(sock.fileno())

    def _guard_newcomers(self) -> None:
        since, self._guarded_until = self._guarded_until, self.context.clock.seconds() - _GUARD_AFTER
        for entry in takewhile(lambda entry: entry.opened > since, reversed(self.young)):
            if entry.opened <= self._guarded_until:
                self.reset_if_process_dies(entry.sock, entry.server_sock)
        if self.young:
            self._guard_alarm.set(_GUARD_AFTER)

    def _reset_some(self) -> None:
        if len(self._closing) > _RESETS_PER_TURN:
            self._reset_alarm.set(0)
        for _ in range(min(len(self._closing), _RESETS_PER_TURN)):
            entry = self._closing.popleft()
            entry.stream.reset()
            self.remove(entry)
            # It refers back to the connection, and only the collector would free the pair.
            del entry.stream
