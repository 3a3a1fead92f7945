"""Listening sockets: binding them, and accepting from them into a factory."""

import errno
import socket
import sys
from typing import Any

from twisted.internet.defer import Deferred

from lbservice.base.address import Address
from lbservice.base.clock import Reactor
from lbservice.base.errors import BadInput
from lbservice.base.text import describe_os_error
from lbservice.net.poller import Poller
from lbservice.net.sockets import CLIENT_OPTIONS, Socket, family_of

_ACCEPTS_PER_TURN = 32
_BACKLOG = 65535
_IP_FREEBIND = 15
_FIXES = {
    errno.EADDRINUSE: "stop what holds it, or choose another port",
    errno.EADDRNOTAVAIL: "use an address of this host, or set freebind = true for one that comes and goes",
    errno.EACCES: "a port below 1024 needs root, CAP_NET_BIND_SERVICE or socket activation",
}


def bind(address: Address, setting: str, freebind: bool = False) -> socket.socket:
    sock = None
    try:
        sock = socket.socket(family_of(address.host))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        if freebind and sys.platform == "linux":
            sock.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
        prepare(sock)
        sock.bind(address)
        sock.listen(_BACKLOG)
    except OSError as error:
        if sock is not None:
            sock.close()
        fix = f"; {_FIXES[error.errno]}" if error.errno in _FIXES else ""
        raise BadInput(f"{setting}: cannot listen on {address}: {describe_os_error(error)}{fix}") from None
    return sock


def prepare(sock: socket.socket) -> None:
    """Accepted sockets inherit these options."""
    sock.setblocking(False)
    for level, option, value in CLIENT_OPTIONS:
        sock.setsockopt(level, option, value)


def bound_address(sock: socket.socket) -> Address:
    return Address(*sock.getsockname()[:2])


def bound_accepts(port: Any) -> None:
    """A Twisted port's batch of accepts grows without limit under a flood, and starves everything else."""
    accept = port.doRead

    def accept_a_few() -> None:
        port.numberAccepts = _ACCEPTS_PER_TURN
        accept()

    port.doRead = accept_a_few


class Listener:
    """A port adopted with a proxy factory, whose protocols are handed the raw socket.

    With a ``poller``, accepting moves from the reactor into the relay's loop. The caller keeps the socket.
    """

    def __init__(self, reactor: Reactor, sock: socket.socket, factory: Any, poller: Poller | None) -> None:
        self._sock: Any = sock
        self._family = int(sock.family)
        self._poller = poller
        self._port = reactor.adoptStreamPort(sock.fileno(), sock.family, factory)
        self._port.transport = _raw_socket
        bound_accepts(self._port)
        if poller is not None:
            self._port.stopReading()
            poller.watch(sock.fileno(), self._accept, writable=False)

    def hand_to(self, factory: Any) -> None:
        self._port.factory = factory

    def stop(self) -> Deferred[Any]:
        if self._poller is not None:
            self._poller.unwatch(self._sock.fileno())
        stopped: Deferred[Any] = self._port.stopListening()
        return stopped

    def _accept(self) -> None:
        build = self._port.factory.buildProtocol
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                # socket.accept adds only a Python wrapper to this.
                fd, peer = self._sock._accept()
            except BlockingIOError:
                return
            except OSError:
                # Twisted holds a spare descriptor with which to shed clients when there is no other.
                self._port.doRead()
                return
            sock = Socket(self._family, socket.SOCK_STREAM, 0, fd)
            sock.setblocking(False)
            build(peer).makeConnection(sock)


def _raw_socket(sock: socket.socket, *_: object) -> socket.socket:
    sock.setblocking(False)
    return sock
