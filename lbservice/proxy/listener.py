"""Listening sockets: binding them, and accepting from them."""

import errno
import os
import socket
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from time import monotonic
from typing import Any

from lbservice.base.address import Address
from lbservice.base.clock import Reactor
from lbservice.base.errors import BadInput, PortInUse
from lbservice.base.text import describe_os_error
from lbservice.net.poller import Poller, ReactorPoller
from lbservice.net.sockets import CLIENT_OPTIONS, Socket, family_of, reset
from lbservice.proxy.bugs import log_bug

# Under a flood of short connections, batches of 8 were served 6 to 9% faster than batches of 32.
_BATCH = 8
# Beside a thousand busy sockets its turn comes seldom, and the queue would take seconds. So after an unusual
# wait it goes on, batch by batch, for as long as it waited.
_USUAL_WAIT, _LONGEST_TURN = 0.002, 0.02
_BACKLOG = 65535
_IP_FREEBIND = 15
_SO_BINDTOIFINDEX, _NO_INTERFACE = 62, 2**31 - 1
_STREAM = int(socket.SOCK_STREAM)
_FIXES = {
    errno.EADDRINUSE: "stop what holds it, or choose another port",
    errno.EADDRNOTAVAIL: "use an address of this host, or set freebind = true for one that comes and goes",
    errno.EACCES: "a port below 1024 needs root, CAP_NET_BIND_SERVICE or socket activation",
}


def bind(
    address: Address, setting: str, freebind: bool = False, beside: Sequence[socket.socket] = ()
) -> socket.socket:
    """It may overlap those that it is ``beside``. It would draw their clients, so it waits for ``listen``."""
    sock = None
    try:
        sock = socket.socket(family_of(address.host))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        if freebind and sys.platform == "linux":
            sock.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
        prepare(sock)
        with _sharing(sock, beside):
            sock.bind(address)
        if not beside:
            listen(sock)
    except OSError as error:
        if sock is not None:
            sock.close()
        kind = PortInUse if error.errno == errno.EADDRINUSE else BadInput
        problem = f"{setting}: cannot listen on {address}: {describe_os_error(error)}"
        raise kind(problem, _FIXES.get(error.errno or 0, "")) from None
    return sock


def listen(sock: socket.socket, beside: Sequence[socket.socket] = ()) -> None:
    with _sharing(sock, beside):
        sock.listen(_BACKLOG)


@contextmanager
def _sharing(sock: socket.socket, others: Sequence[socket.socket]) -> Iterator[None]:
    """For one call only, so that no other program can share the port. Linux wants one owner for them all."""
    with ExitStack() as undo:
        for each in (sock, *others) if others else ():
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
            undo.callback(each.setsockopt, socket.SOL_SOCKET, socket.SO_REUSEPORT, False)
        if others:
            give_to(sock, os.fstat(others[0].fileno()).st_uid)
        yield


def give_to(sock: socket.socket, uid: int) -> None:
    with suppress(OSError):
        os.fchown(sock.fileno(), uid, -1)


def stop_new_handshakes(sock: socket.socket) -> bool:
    """For good, and in every process that holds it. False if it cannot be done, as before Linux 5.7.

    Tied to an interface that does not exist, it is passed over for new clients. Those whose handshake has
    begun can still be accepted, where closing it would reset them.
    """
    with suppress(OSError):
        if sys.platform == "linux":
            sock.setsockopt(socket.SOL_SOCKET, _SO_BINDTOIFINDEX, _NO_INTERFACE)
            return True
    return False


def prepare(sock: socket.socket) -> None:
    """Accepted sockets inherit these options."""
    sock.setblocking(False)
    for level, option, value in CLIENT_OPTIONS:
        sock.setsockopt(level, option, value)


def bound_address(sock: socket.socket) -> Address:
    return Address(*sock.getsockname()[:2])


class Listener:
    """Calls ``on_client`` with each client's socket and address. The caller keeps the listening socket.

    Twisted's own port accepts ever larger batches under a flood, which starves everything else.
    """

    def __init__(self, poller: Poller, sock: socket.socket, on_client: Callable[[Socket, Any], None]) -> None:
        self._on_client = on_client
        self._poller = poller
        self._sock: Any = sock
        self._family = int(sock.family)
        self._spare = ExitStack()
        self._reserve_spare()
        self._last_turn = monotonic()
        poller.watch(sock.fileno(), self._accept, writable=False)

    def stop(self) -> None:
        self._poller.unwatch(self._sock.fileno())
        self._spare.close()

    def _accept(self) -> None:
        now = monotonic()
        until = now + min(now - self._last_turn - _USUAL_WAIT, _LONGEST_TURN)
        while self._accept_batch() and monotonic() < until:
            pass
        self._last_turn = monotonic()

    def _accept_batch(self) -> bool:
        """Whether more may be queued."""
        for _ in range(_BATCH):
            try:
                # socket.accept adds only a Python wrapper to this, at several microseconds a client.
                fd, peer = self._sock._accept()
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    self._turn_one_away()
                return False
            sock = Socket(self._family, _STREAM, 0, fd)
            try:
                sock.setblocking(False)
                self._on_client(sock, peer)
            except Exception:
                reset(sock)
                log_bug()
        return True

    def _turn_one_away(self) -> None:
        """Spends the spare descriptor on it. Left in the backlog, the client would keep the loop spinning."""
        self._spare.close()
        with suppress(OSError):
            reset(self._sock.accept()[0])
        self._reserve_spare()

    def _reserve_spare(self) -> None:
        with suppress(OSError):
            self._spare.enter_context(socket.socket(self._family))


def listen_with_transports(reactor: Reactor, sock: socket.socket, factory: Any) -> Listener:
    """For a factory whose protocols want Twisted's transports, as a web site's do."""

    def adopt(client: Socket, _: object) -> None:
        # Twisted takes a copy of the socket, which fails if the client has gone or descriptors have run out.
        with closing(client), suppress(OSError):
            reactor.adoptStreamConnection(client.fileno(), sock.family, factory)

    return Listener(ReactorPoller(reactor), sock, adopt)
