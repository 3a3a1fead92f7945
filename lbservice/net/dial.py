"""Dialling: the one way in which the proxy, the checks and discovery reach a server."""

import errno
import os
import socket
from collections.abc import Callable, Container, Coroutine, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Protocol, TypeAlias

from twisted.internet.defer import CancelledError, Deferred, DeferredQueue
from twisted.python.failure import Failure

from lbservice.base.address import Address, as_ip
from lbservice.base.clock import Clock, within
from lbservice.base.outcome import Fault, Outcome
from lbservice.net.local_ports import RemoteSocket, waiting_ports
from lbservice.net.poller import Poller
from lbservice.net.resolver import Resolver
from lbservice.net.sockets import NO_DELAY, Socket, fault_of, fault_of_connect, reaches, reset
from lbservice.net.tls_proxy import secure
from lbservice.net.tunnel import OutboundProxy

RACE_DELAY = 0.25
# The steering rules know our own packets by this socket priority. Packet marks belong to the network plugins.
OWN_PRIORITY = 0x6C627370

_NONBLOCKING: int = getattr(socket, "SOCK_NONBLOCK", 0)
_QUICK_ACK: int = getattr(socket, "TCP_QUICKACK", 0)
_STREAM = int(socket.SOCK_STREAM | _NONBLOCKING)
_IPV4, _IPV6 = int(socket.AF_INET), int(socket.AF_INET6)
_ON_THIS_NODE = (Outcome.LOCAL, Outcome.NO_SOURCE)
_CONNECTED = (0, errno.EISCONN)
_CONNECTING = (errno.EINPROGRESS, errno.EALREADY, errno.EINTR)

# Socket options, which are set before connecting.
Options: TypeAlias = tuple[tuple[int, int, int], ...]
# Linux keeps the handshake's last ACK for the first bytes to carry, or for 200 ms. Until it is sent, the
# server's program knows nothing of the connection.
HOLD_ACK: Options = ((socket.IPPROTO_TCP, _QUICK_ACK, 0),) if _QUICK_ACK else ()
# With their headers they fit in 1,280 bytes, the least that IPv6 allows a link. The server is told too.
SMALL_PACKETS: Options = ((socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1200),)


class Pending:
    """A dial under way. Once it is cancelled, its callback is never called."""

    __slots__ = ("cancel",)

    def __init__(self, cancel: Callable[[], object]) -> None:
        self.cancel = cancel


Done: TypeAlias = Callable[[Socket | Fault], None]


class Dial(Protocol):
    def __call__(self, address: Address, done: Done, options: Options = (), /) -> Socket | Fault | Pending:
        """Returns the result if it is known at once, and only otherwise calls back, later.

        The socket is connected, non-blocking and unread, and the caller closes it. The caller also owns the
        deadline.
        """


def connect(dial: Dial, address: Address, options: Options = ()) -> Deferred[Socket]:
    """A dial, for those who await it."""

    def done(result: Socket | Fault) -> None:
        if isinstance(result, Fault):
            connected.errback(result)
        else:
            connected.callback(result)

    def cancel(_: object) -> None:
        assert isinstance(first, Pending)
        first.cancel()

    connected: Deferred[Socket] = Deferred(cancel)
    first = dial(address, done, options)
    if not isinstance(first, Pending):
        done(first)
    return connected


async def knock(dial: Dial, address: Address) -> None:
    """Learn that the port is open, without the server's program ever accepting a connection.

    MariaDB blocks a host after 100 connections that end before a login, and other servers log each one.
    """
    reset(await connect(dial, address, HOLD_ACK))


@lru_cache(maxsize=4096)
def _is_remote(host: str) -> bool | None:
    """Whether it is an IP address off loopback. None for a name."""
    ip = as_ip(host)
    return None if ip is None else not ip.is_loopback


class Dialer:
    """One pool's dialer. Its attributes may be replaced at any time."""

    def __init__(self, clock: Clock, poller: Poller, resolver: Resolver) -> None:
        self._clock = clock
        self._poller = poller
        self._resolver = resolver
        self.proxy: OutboundProxy | None = None
        self.own_listeners: Sequence[Address] = ()
        # The addresses that the kernel steers. A dial of ours to one of them must reach that very address.
        self.steered: Container[Address] = ()

    def dial(self, address: Address, done: Done, options: Options = ()) -> Socket | Fault | Pending:
        if self.proxy is None and _is_remote(address.host) is not None:
            return self._dial_ip(address, done, options)
        if self.proxy is not None and self.proxy.applies_to(address):
            return self._own_address(address) or _run(self._through(self.proxy, address, options), done)
        return self._dial_directly(address.dialled, done, options)

    def is_direct(self, address: Address) -> bool:
        return self.proxy is None or not self.proxy.applies_to(address)

    async def is_own(self, address: Address) -> bool:
        """Raises Fault if that depends on a name that does not resolve."""
        if self._own_address(address):
            return True
        if as_ip(address.host) or all(listener.port != address.port for listener in self.own_listeners):
            return False
        ips = await self._resolver.resolve(address.host)
        return any(self._own_address(Address(ip, address.port)) for ip in ips)

    def _dial_directly(self, address: Address, done: Done, options: Options = ()) -> Socket | Fault | Pending:
        if as_ip(address.host) is None:
            return _run(self._by_name(address, options), done)
        return self._dial_ip(address, done, options)

    def _own_address(self, address: Address) -> Fault | None:
        for listener in self.own_listeners:
            if listener.port == address.port and reaches(address, listener):
                return Fault(Outcome.OWN_ADDRESS, f"it is this pool's own listening address, {listener}")
        return None

    def _dial_ip(self, address: Address, done: Done, options: Options = ()) -> Socket | Fault | Pending:
        for listener in self.own_listeners:
            if listener.port == address.port and (own := self._own_address(address)):
                return own
        if not _is_remote(address.host):
            return self._connect(address, done, options)
        reused = self._from_waiting_port(address, done, options) if waiting_ports.are_many else None
        result = reused or self._connect(address, done, options, RemoteSocket)
        if isinstance(result, Fault) and result.outcome is Outcome.LOCAL:
            return self._from_waiting_port(address, done, options) or result
        return result

    def _from_waiting_port(self, address: Address, done: Done, options: Options) -> Socket | Pending | None:
        """None if there is no such port, or it cannot be used. An ordinary dial then tells what is wrong."""
        if (our_end := waiting_ports.take(address)) is None:
            return None
        result = self._connect(address, done, options, RemoteSocket, our_end)
        return None if isinstance(result, Fault) else result

    def _connect(
        self,
        address: Address,
        done: Done,
        options: Options,
        kind: type[Socket] = Socket,
        our_end: Any = None,
    ) -> Socket | Fault | Pending:
        try:
            sock = kind(_IPV6 if ":" in address.host else _IPV4, _STREAM)
        except OSError as error:
            return fault_of(error)
        try:
            if isinstance(sock, RemoteSocket):
                sock.prepare(address, our_end)
            if not _NONBLOCKING:
                sock.setblocking(False)
            sock.setsockopt(*NO_DELAY)
            if address in self.steered:
                # Without the privilege for this, the process steers nothing either.
                with suppress(PermissionError):
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, OWN_PRIORITY)
            for option in options:
                sock.setsockopt(*option)
            code = sock.connect_ex(address)
            if code in _CONNECTING:
                # A server on this node has answered by now, and asking is cheaper than waiting.
                code = sock.connect_ex(address)
            if code in _CONNECTING:
                return self._await_answer(sock, address, done, options)
        except OSError as error:
            sock.close()
            return fault_of(error)
        return _conclude(sock, address, code)

    def _await_answer(self, sock: Socket, address: Address, done: Done, options: Options) -> Pending:
        """The last ACK is held meanwhile, so that a server never meets a dial that has lost its race."""
        holds_ack = options != HOLD_ACK and bool(HOLD_ACK)
        if holds_ack:
            sock.setsockopt(*HOLD_ACK[0])

        def ready() -> None:
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) or sock.connect_ex(address)
            if code not in _CONNECTING:
                self._poller.unwatch(sock.fileno())
                if holds_ack:
                    sock.setsockopt(socket.IPPROTO_TCP, _QUICK_ACK, True)
                done(_conclude(sock, address, code))

        def cancel() -> None:
            self._poller.unwatch(sock.fileno())
            reset(sock)

        self._poller.watch(sock.fileno(), ready, writable=True)
        return Pending(cancel)

    async def _by_name(self, address: Address, options: Options) -> Socket:
        """Race the name's addresses, since the first may be a dead host or an unrouted family."""
        untried = await self._resolver.resolve(address.host)
        if len(untried) == 1:
            return await connect(self._dial_ip, Address(untried[0], address.port), options)
        results: DeferredQueue[tuple[str, Socket | Failure]] = DeferredQueue()
        attempts: list[Deferred[Any]] = []
        faults: list[Fault] = []
        try:
            while untried or len(faults) < len(attempts):
                if untried:
                    ip = untried.pop(0)
                    attempt = connect(self._dial_ip, Address(ip, address.port), options)
                    attempts.append(attempt.addBoth(lambda result, ip: results.put((ip, result)), ip))
                with suppress(TimeoutError):
                    ip, result = await within(self._clock, RACE_DELAY, results.get())
                    if not isinstance(result, Failure):
                        self._resolver.prefer(address.host, ip)
                        return result
                    assert isinstance(result.value, Fault)
                    faults.append(result.value)
        finally:
            for attempt in attempts:
                attempt.cancel()
            for _, late in results.pending:
                if not isinstance(late, Failure):
                    reset(late)
        raise min(faults, key=lambda f: (f.outcome is not Outcome.OWN_ADDRESS, f.outcome in _ON_THIS_NODE))

    async def _through(self, proxy: OutboundProxy, target: Address, options: Options) -> Socket:
        try:
            sock = await connect(self._dial_directly, proxy.address, options)
        except Fault as fault:
            if fault.outcome is Outcome.LOCAL:
                raise
            raise proxy.failure(fault.detail) from None
        if proxy.scheme == "https":
            sock = await secure(proxy, sock, self._poller, self._clock)
        try:
            await proxy.open_tunnel(_RawWire(sock, self._poller), target)
        except BaseException as error:
            sock.close()
            if isinstance(error, OSError):
                raise proxy.failure(fault_of(error).detail) from None
            raise
        return sock


class _RawWire:
    def __init__(self, sock: Socket, poller: Poller) -> None:
        self._sock = sock
        self._poller = poller

    def send(self, data: bytes) -> None:
        # A handshake's few bytes always fit in a new socket's buffer.
        self._sock.sendall(data)

    async def receive(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            try:
                chunk = self._sock.recv(count - len(data))
            except BlockingIOError:
                await self._readable()
                continue
            if not chunk:
                raise ConnectionError("it closed the connection")
            data += chunk
        return data

    async def _readable(self) -> None:
        ready: Deferred[None] = Deferred()
        self._poller.watch(self._sock.fileno(), lambda: ready.callback(None), writable=False)
        try:
            await ready
        finally:
            self._poller.unwatch(self._sock.fileno())


def _conclude(sock: Socket, address: Address, code: int) -> Socket | Fault:
    if code in _CONNECTED:
        # Dialling a closed local port in the ephemeral range can connect a socket to itself.
        if address.port < 32768 or sock.getsockname()[:2] != address:
            return sock
        code = errno.ECONNREFUSED
    sock.close()
    return fault_of_connect(OSError(code, os.strerror(code)), address)


def _run(steps: Coroutine[Any, Any, Socket], done: Done) -> Socket | Fault | Pending:
    early: list[Socket | Fault] = []
    deliver: Done = early.append

    def failed(failure: Failure) -> None:
        if isinstance(failure.value, Fault):
            deliver(failure.value)
        else:
            failure.trap(CancelledError)

    running = Deferred.fromCoroutine(steps).addCallbacks(lambda sock: deliver(sock), failed)
    if early:
        return early[0]
    deliver = done
    return Pending(running.cancel)
