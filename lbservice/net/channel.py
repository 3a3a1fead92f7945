"""A connection of our own to a server, plain or TLS, that a coroutine can read."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from OpenSSL import SSL
from twisted.internet.defer import Deferred
from twisted.internet.error import ConnectionDone
from twisted.internet.interfaces import IHandshakeListener
from twisted.internet.protocol import Factory, Protocol, connectionDone
from twisted.protocols.tls import TLSMemoryBIOFactory
from twisted.python.failure import Failure
from zope.interface import implementer

from lbservice.base.address import Address
from lbservice.base.clock import Alarm, Reactor
from lbservice.base.outcome import Cause, Fault, Outcome
from lbservice.net.dial import Dial, Options, connect
from lbservice.net.paths import Paths
from lbservice.net.tls import ClientTls, Handshake
from lbservice.net.transport import SocketTransport

_PAUSE_ABOVE = 64 * 1024
_GOODBYE_TIMEOUT = 1.0


@dataclass(frozen=True, slots=True)
class ServerAccess:
    """How to speak to a pool's servers."""

    tls: ClientTls | None = None
    token: str | None = field(default=None, repr=False)
    # Replaces the server's own host as the identity that it must prove.
    server_name: str | None = None
    # Accepted beside the server's own host: the name under which discovery found it.
    alias: str | None = None
    # Accepted too, from every server but ``front``, which must prove what kubectl would ask of it.
    cluster_names: tuple[str, ...] = ()
    front: Address | None = None
    # The path in a kubeconfig's server URL, which goes before that of every request.
    path_prefix: str = ""
    # As ``tls``, but with no client certificate. None if that has none either.
    anonymous_tls: ClientTls | None = None

    def names_for(self, address: Address) -> list[str]:
        return [self.server_name] if self.server_name else [address.host, *filter(None, [self.alias])]

    def other_names_for(self, address: Address) -> tuple[str, ...]:
        return () if address.named == self.front else self.cluster_names

    def without_credentials(self) -> "ServerAccess | None":
        """None if none are sent as it is."""
        if self.anonymous_tls is None and not (self.token and self.verifies):
            return None
        return replace(self, tls=self.anonymous_tls or self.tls, token=None, anonymous_tls=None)

    @property
    def verifies(self) -> bool:
        return self.tls is not None and self.tls.verify


@implementer(IHandshakeListener)
class Channel(Protocol):
    transport: Any

    def __init__(self, reactor: Reactor, handshake: Handshake | None) -> None:
        self._handshake = handshake
        self._secured = handshake is None
        self._received = b""
        self._ended: Failure | None = None
        self._waiter: Deferred[None] | None = None
        self._goodbye = Alarm(reactor, self.abort)
        self.socket_transport: Any = None

    @property
    def is_quiet(self) -> bool:
        """Open, with nothing unread."""
        return self._ended is None and not self._received and not self.socket_transport.disconnecting

    def send(self, data: bytes) -> None:
        self.transport.write(data)

    async def receive(self) -> bytes:
        """Some bytes, or none at a clean end."""
        await self._until(lambda: bool(self._received))
        data, self._received = self._received, b""
        if data:
            self.socket_transport.resumeProducing()
        elif self._ended and not self._ended.check(ConnectionDone):
            raise self._fault()
        return data

    async def secured(self) -> None:
        await self._until(lambda: self._secured)
        if not self._secured:
            raise self._fault()

    def close(self) -> None:
        """End it cleanly, so that the server logs no error."""
        if self._ended is None:
            self.transport.loseConnection()
            self._goodbye.set_once(_GOODBYE_TIMEOUT)

    def abort(self) -> None:
        self.socket_transport.abortConnection()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition() and self._ended is None:
            self._waiter = Deferred()
            await self._waiter

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.called:
            waiter.callback(None)

    def _fault(self) -> Fault:
        error = self._ended.value if self._ended else None
        if self._handshake and self._handshake.refusal:
            return self._handshake.refusal
        if self._handshake and isinstance(error, SSL.Error):
            return self._handshake.fault_of(error)
        how = "reset" if self.socket_transport.error else "closed"
        when = "" if self._secured else " in the TLS handshake"
        return Fault(Outcome.ERROR, f"connection {how}{when}", Cause.HUNG_UP)

    def handshakeCompleted(self) -> None:
        self._secured = True
        self._wake()

    def dataReceived(self, data: bytes) -> None:
        self._received += data
        if len(self._received) > _PAUSE_ABOVE:
            self.socket_transport.pauseProducing()
        self._wake()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._ended = reason
        self._goodbye.clear()
        self._wake()


class Connector:
    def __init__(self, reactor: Reactor, dial: Dial, warn: Callable[[str], None] = lambda _: None) -> None:
        self.reactor = reactor
        self.dial = dial
        self.paths = Paths(reactor, warn)

    async def open(
        self, address: Address, handshake: Handshake | None, preamble: bytes, options: Options = ()
    ) -> Channel:
        """Connect, and start any handshake; ``Channel.secured`` waits for its end."""
        sock = await connect(self.dial, address, options)
        try:
            if preamble:
                sock.sendall(preamble)
        except OSError:
            sock.close()
            raise Fault(Outcome.ERROR, "connection reset") from None
        channel = Channel(self.reactor, handshake)
        protocol: Any = channel
        if handshake:
            inner: Any = Factory.forProtocol(lambda: channel)
            factory: Any = TLSMemoryBIOFactory(handshake, True, inner, self.reactor)  # type: ignore[arg-type]
            protocol = factory.buildProtocol(None)
        channel.socket_transport = SocketTransport(sock, protocol, self.reactor)
        return channel
