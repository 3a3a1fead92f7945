"""The portable relay: both sockets become Twisted transports."""

import math
from typing import Any

from twisted.internet.interfaces import IHalfCloseableProtocol
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure
from zope.interface import implementer

from lbservice.base.clock import Reactor
from lbservice.net.sockets import Socket
from lbservice.net.transport import SocketTransport
from lbservice.proxy.relay import CATCHING_UP, Ending, Flow, StreamOwner


@implementer(IHalfCloseableProtocol)
class _Side(Protocol):
    """Also the producer for the other side's transport, which pauses it when its buffer is full."""

    transport: Any
    peer: "_Side"

    def __init__(self, stream: "_Stream", flow: Flow) -> None:
        self._stream = stream
        self._flow = flow
        self.received = 0
        self.at_eof = self.ended_first = False
        self.flushed = False
        self._caught_up_at = 0.0
        self.last_byte = -math.inf

    def dataReceived(self, data: bytes) -> None:
        self.received += len(data)
        self._flow.bytes += len(data)
        now = self.last_byte = self._stream.touch()
        if now >= self._caught_up_at:
            self._flow.last = now
        self.peer.transport.write(data)

    def readConnectionLost(self) -> None:
        self._stream.note_leaving(self)
        self.at_eof = True
        self.ended_first = not self.peer.at_eof
        self._stream.touch()
        # Twisted forgets a half-close that was asked for while a producer was paused.
        self.peer.transport.unregisterProducer()
        self.peer.transport.loseWriteConnection()

    def writeConnectionLost(self) -> None:
        self.flushed = True
        if self.peer.flushed:
            self._stream.finish()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._stream.lost(self)

    def pauseProducing(self) -> None:
        self.last_byte = math.inf
        self.transport.pauseProducing()

    def resumeProducing(self) -> None:
        self.last_byte = self._stream.touch()
        self._caught_up_at = self.last_byte + CATCHING_UP
        self.transport.resumeProducing()

    def stopProducing(self) -> None:
        """Left to ``lost``, which resets this side. A transport would close it cleanly."""


class _Stream:
    def __init__(self, reactor: Reactor, from_client: Flow, from_server: Flow, owner: StreamOwner) -> None:
        self._reactor = reactor
        self._owner: StreamOwner | None = owner
        self._open = True
        self.client, self.server = _Side(self, from_client), _Side(self, from_server)
        self.client.peer, self.server.peer = self.server, self.client
        self.touch()

    @property
    def bytes_from_client(self) -> int:
        return self.client.received

    @property
    def bytes_from_server(self) -> int:
        return self.server.received

    @property
    def last_from_client(self) -> float:
        return self.client.last_byte

    @property
    def last_from_server(self) -> float:
        return self.server.last_byte

    @property
    def half_closed(self) -> bool:
        return self.client.at_eof or self.server.at_eof

    @property
    def server_finished(self) -> bool:
        return self.server.at_eof

    def touch(self) -> float:
        now: float = self._reactor.seconds()
        self.last_active = now
        return now

    def disown(self) -> None:
        self._owner = None

    def note_leaving(self, side: _Side) -> None:
        is_waiting = side.received and not (side.at_eof or side.peer.at_eof or side.peer.received)
        if side is self.client and is_waiting and self._owner is not None:
            self._owner.left_unanswered(self.last_active)

    def _ended(self, ending: Ending) -> None:
        if self._owner is not None:
            self._owner.ended(ending)

    def reset(self) -> None:
        self._open = False
        self.client.transport.abortConnection()
        self.server.transport.abortConnection()

    def finish(self) -> None:
        self._open = False
        self.client.transport.loseConnection()
        self.server.transport.loseConnection()
        self._ended(Ending.SERVER_FINISHED if self.server.ended_first else Ending.FINISHED)

    def lost(self, side: _Side) -> None:
        if not self._open:
            return
        self.note_leaving(side)
        # Pass on what it said before its reset, as far as the other side takes it at once.
        side.peer.transport.unregisterProducer()
        if not side.at_eof:
            side.peer.transport.doWrite()
        self.reset()
        self._ended(Ending.of(side.transport.error, on_client=side is self.client))


class PlainRelay:
    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor

    def join(
        self,
        client: Socket,
        server: Socket,
        from_client: Flow,
        from_server: Flow,
        owner: StreamOwner,
        sent: int = 0,
    ) -> _Stream:
        stream = _Stream(self._reactor, from_client, from_server, owner)
        stream.client.received = sent
        SocketTransport(client, stream.client, self._reactor)
        try:
            SocketTransport(server, stream.server, self._reactor)
        except OSError:
            stream.client.transport.stopReading()
            raise
        for side in (stream.client, stream.server):
            side.peer.transport.registerProducer(side, True)
        return stream
