"""TLS to an https:// proxy, behind a plain socket, since the relay moves bytes only between plain sockets."""

import socket
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from OpenSSL import SSL
from twisted.internet.defer import Deferred

from lbservice.base.clock import Alarm, Clock
from lbservice.base.outcome import Cause, Fault, Outcome
from lbservice.net.poller import Poller
from lbservice.net.sockets import CLIENT_OPTIONS, USUAL_DEAD_PEER_TIMEOUT, Socket, fault_of, keep_alive, reset
from lbservice.net.tls import ClientTls, Handshake, Pem
from lbservice.net.tunnel import OutboundProxy

# One TLS record, so that OpenSSL never holds bytes that the poller cannot see.
_CHUNK = 16 * 1024
_CHUNKS_PER_TURN = 8
_LOOK_EVERY = 10.0
_LINGER = (socket.SOL_SOCKET, socket.SO_LINGER)
_WOULD_BLOCK = (BlockingIOError, SSL.WantReadError, SSL.WantWriteError)


def proxy_tls(ca: Pem | None) -> ClientTls:
    """Blocks."""
    tls = ClientTls(ca, None, None, verify=True)
    # kubectl verifies a proxy against the cluster's CA, and other programs against the system's.
    tls.context.set_default_verify_paths()
    # Many proxies close without a close_notify.
    tls.context.set_options(SSL.OP_IGNORE_UNEXPECTED_EOF)
    return tls


async def secure(proxy: OutboundProxy, sock: Socket, poller: Poller, clock: Clock) -> Socket:
    """Takes over a socket to the proxy. Returns a plain one, whose bytes reach the proxy inside TLS."""
    assert proxy.tls is not None
    handshake = Handshake(proxy.tls, [proxy.address.host])
    connection = handshake.clientConnectionForTLS(None, sock)
    connection.set_connect_state()
    with ExitStack() as on_failure:
        on_failure.callback(sock.close)
        try:
            await _shake_hands(connection, poller)
            outer, inner = _loopback_pair()
            on_failure.callback(outer.close)
            on_failure.callback(inner.close)
            _Bridge(poller, clock, inner, sock, connection)
        except SSL.Error as error:
            fault = handshake.refusal or handshake.fault_of(error)
            raise proxy.failure(fault.detail, Cause.PROXY_TLS) from None
        except OSError as error:
            raise Fault(Outcome.LOCAL, fault_of(error).detail) from None
        on_failure.pop_all()
    return outer


async def _shake_hands(connection: SSL.Connection, poller: Poller) -> None:
    while True:
        try:
            return connection.do_handshake()
        except (SSL.WantReadError, SSL.WantWriteError) as want:
            writable = isinstance(want, SSL.WantWriteError)
        ready: Deferred[None] = Deferred()
        poller.watch(connection.fileno(), lambda ready=ready: ready.callback(None), writable=writable)  # type: ignore[misc]
        try:
            await ready
        finally:
            poller.unwatch(connection.fileno())


def _loopback_pair() -> tuple[Socket, Socket]:
    """TCP, since a Unix socketpair cannot tell a reset from a clean end."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as on_failure:
        # On loopback, both calls return at once.
        listener.settimeout(0.05)
        outer = on_failure.enter_context(socket.create_connection(listener.getsockname(), 0.05))
        inner, peer = listener.accept()
        on_failure.enter_context(inner)
        if peer != outer.getsockname():
            raise OSError("another program connected to the proxy's bridge")
        for end in (outer, inner):
            end.setblocking(False)
            for option in CLIENT_OPTIONS:
                end.setsockopt(*option)
        on_failure.pop_all()
    return outer, inner


class _Bridge:
    """Copies between the two sockets until both directions end, passing on half-closes and resets."""

    def __init__(
        self, poller: Poller, clock: Clock, plain: Socket, wire: Socket, tls: SSL.Connection
    ) -> None:
        self._poller = poller
        self._plain, self._wire = plain, wire
        # A poller watches a descriptor for one thing, so each socket's writing is watched on a copy.
        with ExitStack() as copies:
            plain_copy, wire_copy = (
                copies.enter_context(socket.fromfd(sock.fileno(), sock.family, sock.type))
                for sock in (plain, wire)
            )
            self._copies = copies.pop_all()
        self._up = _Direction(plain, tls, wire_copy.fileno(), tls.shutdown)
        self._down = _Direction(tls, plain, plain_copy.fileno(), lambda: plain.shutdown(socket.SHUT_WR))
        self._watched: dict[int, bool] = {}
        self._alarm = Alarm(clock, self._look_for_reset)
        self._alarm.set(_LOOK_EVERY)
        keep_alive(wire, USUAL_DEAD_PEER_TIMEOUT)
        # If this process exits, whoever holds the other end must not take that for the stream's end.
        plain.setsockopt(*_LINGER, struct.pack("ii", 1, 0))
        self._watch(dict(direction.waits_for for direction in (self._up, self._down)))

    def _turn(self) -> None:
        try:
            active = [direction for direction in (self._up, self._down) if direction.advance()]
        except (OSError, SSL.Error):
            self._close(reset)
            return
        if active:
            self._watch(dict(direction.waits_for for direction in active))
        else:
            self._plain.setsockopt(*_LINGER, struct.pack("ii", 0, 0))
            self._close(Socket.close)

    def _look_for_reset(self) -> None:
        """No poller reports one on a socket that we have stopped reading."""
        self._alarm.set(_LOOK_EVERY)
        try:
            # After a clean end, the last bytes may still be on their way to the proxy.
            if not self._down.has_ended:
                self._plain.getpeername()
        except OSError:
            self._close(reset)

    def _watch(self, wanted: dict[int, bool]) -> None:
        for fd in self._watched.keys() - wanted.keys():
            self._poller.unwatch(fd)
        for fd in wanted.keys() - self._watched.keys():
            self._poller.watch(fd, self._turn, writable=wanted[fd])
        self._watched = wanted

    def _close(self, close: Callable[[Socket], None]) -> None:
        self._alarm.clear()
        self._watch({})
        self._copies.close()
        close(self._plain)
        close(self._wire)


class _Direction:
    def __init__(self, source: Any, sink: Any, sink_fd: int, end: Callable[[], object]) -> None:
        self._source, self._sink, self._sink_fd, self._end = source, sink, sink_fd, end
        self._unsent = b""
        self._source_ended = self.has_ended = False

    @property
    def waits_for(self) -> tuple[int, bool]:
        """A descriptor, and whether to write to it."""
        writes = bool(self._unsent) or self._source_ended
        return (self._sink_fd if writes else self._source.fileno()), writes

    def advance(self) -> bool:
        """False once the end has been passed on."""
        with suppress(*_WOULD_BLOCK):
            for _ in range(_CHUNKS_PER_TURN):
                if self._unsent:
                    self._unsent = self._unsent[self._sink.send(self._unsent) :]
                elif not self._source_ended:
                    with suppress(SSL.ZeroReturnError):
                        self._unsent = self._source.recv(_CHUNK)
                    self._source_ended = not self._unsent
                elif not self.has_ended:
                    self._end()
                    self.has_ended = True
        return not self.has_ended
