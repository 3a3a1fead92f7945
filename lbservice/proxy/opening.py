"""The start of a connection, for as long as all that the client has sent may be a ClientHello.

Its bytes go to the server at once, and a copy is kept. Whatever comes next is only peeked at, and is left
in the socket for the relay. With races off, a connection starts this way only so that the server's answer is
seen, and ``hello`` stays None.
"""

import math
from typing import Protocol

from lbservice.base.address import Address
from lbservice.base.clock import Alarm
from lbservice.net.dial import RACE_DELAY
from lbservice.net.sockets import Socket, peek, reset
from lbservice.proxy.bugs import aborts_on_error
from lbservice.proxy.context import ProxyContext
from lbservice.proxy.hello import HELLO_BEGINS, LONGEST_HELLO, HelloReader, Reading
from lbservice.proxy.relay import Ending, Flow, StreamOwner

# A server may close before the client's hello has arrived. The client is given this long to send it.
_WAIT_FOR_HELLO = 1.0


class Owner(StreamOwner, Protocol):
    """An opening ends in exactly one call to ``relay``, ``race_hello`` or ``ended``, unless it is reset."""

    sock: Socket
    server: Address
    server_sock: Socket
    accepted: float
    opened: float

    def relay(self, sent: int) -> None:
        """Give both sockets to the relay. The server has had ``sent`` bytes."""

    def race_hello(self, hello: bytes, server_closed: bool) -> None:
        """The server has not answered this whole ClientHello."""

    def abort(self) -> None: ...


class Opening:
    """Stands in for the connection's ``Stream`` meanwhile."""

    __slots__ = (
        "_alarm",
        "_context",
        "_flow",
        "_open",
        "_owner",
        "_reader",
        "_server_end",
        "hello",
        "last_active",
    )
    bytes_from_server = 0
    # Nothing has been asked yet, beyond a handshake.
    last_from_client = last_from_server = -math.inf
    half_closed = server_finished = False

    def __init__(self, context: ProxyContext, owner: Owner, from_client: Flow) -> None:
        self._context = context
        self._owner = owner
        self._flow = from_client
        self._reader: HelloReader | None = None
        self._alarm: Alarm | None = None
        # How the server's side has ended, while the client's hello is still awaited.
        self._server_end: Ending | None = None
        self._open = True
        self.hello: bytes | None = None
        self.last_active = owner.opened
        context.poller.watch(owner.sock.fileno(), self.read_client, writable=False)
        try:
            context.poller.watch(owner.server_sock.fileno(), self._read_server, writable=False)
        except OSError:
            context.poller.unwatch(owner.sock.fileno())
            raise

    @property
    def bytes_from_client(self) -> int:
        return len(self._reader.data) if self._reader else 0

    def disown(self, for_relay: bool = False) -> None:
        """Stop watching. Both sockets stay open."""
        if self._open:
            self._open = False
            self._context.poller.unwatch(self._owner.sock.fileno(), for_relay)
            if self._server_end is None:
                self._context.poller.unwatch(self._owner.server_sock.fileno(), for_relay)
            if self._alarm is not None:
                self._alarm.clear()
                self._alarm = None

    def reset(self) -> None:
        self.disown()
        reset(self._owner.server_sock)
        reset(self._owner.sock)

    def abort(self) -> None:
        self._owner.abort()

    def export(self) -> tuple[bytes, bool]:
        """The arguments for ``resume``."""
        data = bytes(self._reader.data) if self._reader else b""
        return data, self._server_end not in (None, Ending.SERVER_FINISHED)

    def resume(self, data: bytes, server_failed: bool) -> None:
        self._reader = HelloReader()
        if self._reader.feed(data) is Reading.HELLO and self._context.limits.race_handshakes:
            self.hello = data
            self._wait(RACE_DELAY)
        if server_failed:
            self._note_server_end(Ending.SERVER_RESET)

    @aborts_on_error
    def read_client(self) -> None:
        data = peek(self._owner.sock, LONGEST_HELLO)
        if self._reader and (isinstance(data, OSError) or data == b""):
            self._owner.left_unanswered(self._owner.accepted if self.hello else self.last_active)
        if isinstance(data, OSError):
            self._end(Ending.of(data, on_client=True))
        elif data is not None and (self._reader or data.startswith(HELLO_BEGINS)):
            self._read_hello(data)
        elif data is not None:
            self._hand_to_relay(0)

    def _read_hello(self, data: bytes) -> None:
        sent = self.bytes_from_client
        self._reader = self._reader or HelloReader()
        reading = self._reader.feed(data) if data else Reading.OTHER
        taken = 0 if reading is Reading.OTHER else self._forward(data)
        if taken < len(data) or not data:
            self._hand_to_relay(sent + taken)
        elif reading is Reading.HELLO and self._context.limits.race_handshakes:
            self.hello = bytes(self._reader.data)
            self._context.registry.hello_seen()
            self._wait(0 if self._server_end else RACE_DELAY)

    def _forward(self, data: bytes) -> int:
        """Returns how much of it has been taken from the client."""
        try:
            count = self._owner.server_sock.send(data)
        except BlockingIOError:
            count = 0
        except OSError as error:
            count = len(data)
            self._note_server_end(Ending.of(error, on_client=False))
        if count:
            self._owner.sock.recv(count)
        self._flow.bytes += count
        self._flow.last = self.last_active = self._context.clock.seconds()
        return count

    @aborts_on_error
    def _read_server(self) -> None:
        answer = peek(self._owner.server_sock)
        if isinstance(answer, OSError):
            self._note_server_end(Ending.of(answer, on_client=False))
        elif answer:
            if self._reader:
                self._context.note_answer_to_hello(self._owner.server, self._owner.server_sock)
            self._hand_to_relay(self.bytes_from_client)
        elif answer is not None:
            self._note_server_end(Ending.SERVER_FINISHED)

    def _note_server_end(self, ending: Ending) -> None:
        if self._server_end is None:
            self._context.poller.unwatch(self._owner.server_sock.fileno())
        self._server_end = ending
        self._wait(0 if self.hello else self._owner.opened + _WAIT_FOR_HELLO - self._context.clock.seconds())

    def _wait(self, seconds: float) -> None:
        self._alarm = self._alarm or Alarm(self._context.clock, self._stop_waiting)
        self._alarm.set(seconds)

    @aborts_on_error
    def _stop_waiting(self) -> None:
        if self.hello is None:
            self._hand_to_relay(self.bytes_from_client)
        else:
            self.disown()
            self._owner.race_hello(self.hello, self._server_end is not None)

    def _hand_to_relay(self, sent: int) -> None:
        if self._server_end in (None, Ending.SERVER_FINISHED):
            self.disown(for_relay=True)
            self._owner.relay(sent)
        elif self._server_end is not None:
            # The socket has reported its error, and would tell the relay only of a clean end.
            self._end(self._server_end)

    def _end(self, ending: Ending) -> None:
        self.reset()
        self._owner.ended(ending)
