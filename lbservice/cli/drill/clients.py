"""The drill's own clients. They speak only the opening of TLS, so they need no credentials."""

import ctypes
import os
import select
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lbservice.base.address import Address
from lbservice.net.sockets import family_of

_ANSWER_WITHIN = 2.0
_NEW_ONE_EVERY = 0.5
_NETWORK_NAMESPACE = 0x40000000


class Route(NamedTuple):
    """One way by which clients reach the servers."""

    name: str
    address: Address
    # The network namespace of the pod to dial from. None is this host's.
    network: Path | None = None


class Attempt(NamedTuple):
    """One new connection. The time is the seconds since the hang began."""

    began: float
    worked: bool


def _context() -> ssl.SSLContext:
    """Whether the server answers is all that matters here, and nothing is sent to it but the handshake."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _socket_in(network: Path, family: socket.AddressFamily) -> socket.socket:
    """Moves the calling thread into that network for good."""
    with network.open() as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _NETWORK_NAMESPACE):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return socket.socket(family)


def _connect(route: Route) -> socket.socket:
    family = family_of(route.address.host)
    if route.network is None:
        sock = socket.socket(family)
    else:
        with ThreadPoolExecutor(1) as thread:
            sock = thread.submit(_socket_in, route.network, family).result()
    try:
        sock.settimeout(_ANSWER_WITHIN)
        sock.connect(route.address)
    except OSError:
        sock.close()
        raise
    return sock


def hold(route: Route) -> socket.socket:
    """A silent connection that a server has answered. Raises OSError, and SSLError if the answer is not TLS.

    The handshake is left unfinished, since a server that requires a client certificate would end it.
    """
    received, to_send, sock = ssl.MemoryBIO(), ssl.MemoryBIO(), _connect(route)
    handshake = _context().wrap_bio(received, to_send)
    try:
        with suppress(ssl.SSLWantReadError):
            handshake.do_handshake()
        sock.sendall(to_send.read())
        if not (answer := sock.recv(1 << 16)):
            raise ConnectionResetError("it was closed without an answer")
        received.write(answer)
        with suppress(ssl.SSLWantReadError):
            handshake.do_handshake()
    except OSError:
        sock.close()
        raise
    return sock


def wait_for_reset(sock: socket.socket, began: float, seconds: float) -> float | None:
    """The seconds after ``began`` at which it was reset, or None if that did not happen in time."""
    poller = select.poll()
    poller.register(sock, select.POLLERR)
    is_reset = poller.poll(1000 * max(began + seconds - time.monotonic(), 0))
    return time.monotonic() - began if is_reset else None


def try_new_connections(route: Route, began: float, seconds: float) -> list[Attempt]:
    """One that is answered only after the hang has ended proves nothing, so the last begins early enough."""
    attempts = []
    while (moment := time.monotonic() - began) < seconds - _ANSWER_WITHIN:
        attempts.append(Attempt(moment, _is_answered(route) and time.monotonic() - began < seconds))
        time.sleep(_NEW_ONE_EVERY)
    return attempts


def _is_answered(route: Route) -> bool:
    try:
        with _connect(route) as sock:
            _context().wrap_socket(sock).close()
    except ssl.SSLError as error:
        # An alert, such as for the missing client certificate, is an answer too.
        return error.errno == ssl.SSL_ERROR_SSL
    except OSError:
        return False
    return True
