"""One client's connection, and its steps from each phase to the next. ``table`` describes the phases."""

from contextlib import suppress

from lbservice.base.address import Address
from lbservice.base.endings import WHILE_STALLED, ConnectionEnding
from lbservice.base.outcome import Fault
from lbservice.net.dial import HOLD_ACK
from lbservice.net.proxy_protocol import client_header
from lbservice.net.sockets import Socket, fault_of, has_left, peek, reset, was_reset
from lbservice.proxy.dead_peers import waited_before_leaving
from lbservice.proxy.endings import BUG, CLIENT_DEAD, SERVER_DEAD, Closing
from lbservice.proxy.gate import Gate
from lbservice.proxy.handshake_race import CLOSED_WITHOUT_A_BYTE, HandshakeRace
from lbservice.proxy.hello import HELLO_BEGINS
from lbservice.proxy.opening import Opening
from lbservice.proxy.race import Race
from lbservice.proxy.relay import Ending
from lbservice.proxy.table import CLOSING, DIALLING, NOT_PLACED, OPENING, RACING, RELAYING, Entry, Table

# A server that closes a connection younger than this has most likely finished with it.
_HELD_AFTER = 0.25
# A client that leaves sooner than this after its last byte was not waiting for an answer.
_GAVE_UP_AFTER = 0.2
# Looking up an enum's member costs as much as a call, and these are read for every connection.
_BY_SERVER = (Ending.SERVER_FINISHED, Ending.SERVER_RESET)
_BY_US = (Ending.CLIENT_DEAD, Ending.SERVER_DEAD, Ending.BUG)
_CLOSINGS = dict(zip(_BY_US, (CLIENT_DEAD, SERVER_DEAD, BUG), strict=True))
_SERVER_RESET = Ending.SERVER_RESET


class Connection(Entry):
    """The protocol for one client. Its transport is the raw socket, which is not read until a dial wins."""

    __slots__ = ("accepted", "table")
    accepted: float

    def __init__(self, table: "Table[Connection]", gate: Gate, client: tuple[str, int]) -> None:
        self.table = table
        self.gate = gate
        self.client = client
        self.serial = NOT_PLACED
        self.gave_up = False

    @property
    def client_address(self) -> Address:
        return Address(*self.client[:2])

    @property
    def unanswered_hello(self) -> bytes | None:
        return self.stream.hello if isinstance(self.stream, Opening | HandshakeRace) else None

    @property
    def is_untouched(self) -> bool:
        """Whether neither side has sent a byte yet."""
        return self.phase is OPENING and not self.stream.bytes_from_client

    @property
    def was_abandoned(self) -> bool:
        """Whether its client has closed, and not only half-closed as soon as it had asked."""
        return self.stream.half_closed and waited_before_leaving(self.sock) >= _GAVE_UP_AFTER

    # Coming in

    def makeConnection(self, sock: Socket) -> None:
        table = self.table
        if cause := self.gate.enter(self.client[0]):
            reset(sock)
            table.context.count_refusal("limit", cause, self.client[0])
            return
        self.sock, self.phase = sock, DIALLING
        table.everyone[self] = None
        try:
            if table.handovers:
                table.reset_if_process_dies(sock)
            self._dial()
        except Exception:
            self.abort()

    def adopt(self, sock: Socket, accepted: float, gave_up: bool = False) -> None:
        """For a client that an earlier process admitted. The caller starts its phase."""
        self.sock, self.accepted, self.gave_up = sock, accepted, gave_up
        if gave_up:
            self.table.departed.add(self)
        self.gate.enter(self.client[0], was_admitted=True)
        self.table.everyone[self] = None

    def _dial(self) -> None:
        """A server on this node answers at once, and that is common enough to be spared a race's cost."""
        context = self.table.context
        address = context.registry.good_choice()
        began = self.accepted = context.clock.seconds()
        if context.stalls.has_just_stalled(began) and waited_before_leaving(self.sock) >= _GAVE_UP_AFTER:
            self._give_up(None, WHILE_STALLED)
        if address is None:
            self.find_server(b"")
            return
        first = peek(self.sock)
        # A flood of hellos and resets would cost a dial each, and their servers a handshake.
        if isinstance(first, OSError) or (first == HELLO_BEGINS and (self.gave_up or was_reset(self.sock))):
            self._end_early(None)
            return
        self.server = address
        result = context.dial(address, self._first_dial_ended, HOLD_ACK if first else ())
        if isinstance(result, Socket):
            now = context.clock.seconds()
            context.stats.succeeded.observe(now - began)
            serial = context.registry.connected_at_once(address, now)
            self._open(address, result, serial, now, first or peek(self.sock))
        else:
            race = self.stream = Race(context, self)
            race.add_dial(address, began, result)

    def _first_dial_ended(self, result: Socket | Fault) -> None:
        assert isinstance(self.stream, Race)
        self.stream.dial_ended(self.server, result)

    # The four ways into a race

    def find_server(self, hello: bytes) -> None:
        """For a client that has no server, with what has been read from it."""
        context = self.table.context
        race = HandshakeRace(context, self, hello, self._header()) if hello else Race(context, self)
        self.phase, self.stream = RACING if hello else DIALLING, race
        race.start()

    def race_hello(self, hello: bytes, server_closed: bool) -> None:
        """Its server has not answered. That one stays in the race, unless it has closed."""
        race = self._begin_handshake_race(hello)
        if server_closed:
            self._drop_server()
            race.start_without(self.server, has_closed=True)
        else:
            race.start_beside(self.server, self.server_sock, self.opened)

    def resend_hello_elsewhere(self, hello: bytes) -> None:
        """Leave the server, which has not answered, for the next."""
        if isinstance(self.stream, HandshakeRace):
            self.stream.move_off(self.server)
            return
        self.stream.disown()
        race = self._begin_handshake_race(hello)
        self._drop_server()
        race.start_without(self.server, has_closed=False)

    def redial(self) -> None:
        """Leave the server, which has had nothing from this client, for the best one."""
        self.stream.disown()
        self._drop_server()
        self.find_server(b"")

    def _begin_handshake_race(self, hello: bytes) -> HandshakeRace:
        race = HandshakeRace(self.table.context, self, hello, self._header())
        self.phase, self.stream = RACING, race
        return race

    def _drop_server(self) -> None:
        reset(self.server_sock)
        self.table.unplace(self)

    def _header(self) -> bytes:
        version = self.table.context.limits.proxy_protocol
        return client_header(version, self.client, self.sock.getsockname()) if version else b""

    # For its race

    def place(self, address: Address, sock: Socket, serial: int, now: float) -> None:
        self.server, self.server_sock, self.serial, self.opened = address, sock, serial, now
        self.table.place(self)

    def unplace(self) -> None:
        self.table.unplace(self)

    def won(self, address: Address, sock: Socket, serial: int | None, now: float) -> None:
        race = self.stream
        if not isinstance(race, HandshakeRace):
            assert serial is not None
            # Nothing watches the client during a dial race.
            if now - self.accepted >= _GAVE_UP_AFTER and waited_before_leaving(self.sock) >= _GAVE_UP_AFTER:
                self.left_unanswered(self.accepted)
            self._open(address, sock, serial, now, peek(self.sock))
            return
        if serial is not None:
            self.place(address, sock, serial, now)
        self.table.traffic[address].from_clients.bytes += 0 if address == race.first else len(race.hello)
        self.relay(len(race.hello))

    def lost(self, cause: str | None) -> None:
        if cause is None or has_left(self.sock):
            self.left_unanswered(self.accepted)
        self._end_early(cause)

    # With a server

    def _open(
        self, address: Address, sock: Socket, serial: int, now: float, first: bytes | OSError | None
    ) -> None:
        self.server, self.server_sock, self.serial, self.opened = address, sock, serial, now
        context = self.table.context
        limits, traffic = context.limits, self.table.place(self)
        if limits.proxy_protocol:
            # A failure here is the peer's reset, which the next read will meet and pass on.
            with suppress(OSError):
                sock.sendall(self._header())
        if isinstance(first, OSError):
            self.left_unanswered(self.accepted)
            self._end_early(None)
            return
        reads_hello = limits.race_handshakes or context.watches_hello_from(address)
        if not reads_hello or (first is not None and not first.startswith(HELLO_BEGINS)):
            self.relay(0)
            return
        try:
            opening = self.stream = Opening(context, self, traffic.from_clients)
        except OSError as error:
            self._end_early(fault_of(error).detail)
            return
        self.phase = OPENING
        if first:
            opening.read_client()

    def relay(self, sent: int) -> None:
        table = self.table
        traffic = table.traffic[self.server]
        try:
            self.stream = table.context.relay.join(
                self.sock, self.server_sock, traffic.from_clients, traffic.from_server, self, sent
            )
        except OSError as error:
            self._end_early(fault_of(error).detail)
        else:
            self.phase = RELAYING

    # Ending. Each connection is reported to ``Endings`` once: when its client gives up, or else at its end.

    def left_unanswered(self, asked_at: float) -> None:
        if not self.gave_up and self.table.context.clock.seconds() - asked_at >= _GAVE_UP_AFTER:
            race = getattr(self, "stream", None)
            server = race.only_server if isinstance(race, Race) else self.server
            self._give_up(server)

    def _give_up(self, server: Address | None, reason: str = "") -> None:
        self.gave_up = True
        self.table.departed.add(self)
        self.table.context.endings.gave_up(server, reason)

    def ended(self, ending: Ending) -> None:
        table, server = self.table, self.server
        context = table.context
        try:
            now = context.clock.seconds()
            by_server = ending in _BY_SERVER
            if by_server and self in table.young and not self.gave_up:
                context.registry.note_first_second(server, was_dropped=True)
                if not self.stream.bytes_from_server:
                    context.registry.request_recheck(server, CLOSED_WITHOUT_A_BYTE, now)
            if self.gave_up:
                pass  # Its ending has been counted.
            elif by_server and (ending is _SERVER_RESET or now - self.opened > _HELD_AFTER):
                context.endings.ended_by_server(server)
            elif ending in _BY_US:
                context.endings.closed(server, _CLOSINGS[ending])
            else:
                context.endings.finished[server] += 1
            if table.on_end is not None:
                table.on_end(self, ending.value)
        finally:
            table.remove(self)
            # An opening refers back to its connection, and only the collector would free the pair.
            del self.stream

    def close(self, reason: str) -> None:
        """For a placed connection, whose closing the caller records."""
        if self.table.on_end is not None:
            self.table.on_end(self, "its client had given up" if self.gave_up else f"closed for {reason}")
        self.table.reset_soon(self)

    def close_and_count(self, why: Closing) -> None:
        race = self.stream if self.serial == NOT_PLACED else None
        server = race.latest_server if isinstance(race, Race) else self.server
        if race and why.ending is ConnectionEnding.STOPPED and has_left(self.sock):
            # Nothing watches the client during a dial race.
            self.left_unanswered(self.accepted)
        self._count_closing(server, why)
        if server is None:
            self.stream.disown()
            self._discard()
            return
        if self.serial == NOT_PLACED:
            self.server, self.opened = server, self.accepted
        self.close(why.reason)

    def _count_closing(self, server: Address | None, why: Closing) -> None:
        if not self.gave_up:
            self.table.context.endings.closed(server, why)

    def abort(self) -> None:
        """For an unexpected exception, which may have come in the middle of any step."""
        table = self.table
        table.context.on_bug()
        if self not in table.everyone or self.phase is CLOSING:
            return
        with suppress(Exception):
            self.stream.disown()
        with suppress(Exception):
            self.stream.reset()
        self._count_closing(getattr(self, "server", None), BUG)
        self._discard()

    def _end_early(self, refusal: str | None) -> None:
        """Before anything is relayed. With no cause for a refusal, it is the client that has left."""
        self._discard()
        if self.gave_up:
            return
        if refusal is None:
            self.table.context.endings.finished[None] += 1
        else:
            self.table.context.count_refusal("no server", refusal, self.client[0])

    def _discard(self) -> None:
        for sock in self.sockets:
            reset(sock)
        self.table.remove(self)
        with suppress(AttributeError):
            del self.stream
