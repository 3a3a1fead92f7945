"""Socket options, and what socket errors say about a server."""

import errno
import socket
import struct
from contextlib import suppress

from lbservice.base.address import Address, as_ip, is_wildcard
from lbservice.base.outcome import Fault, Outcome
from lbservice.base.text import describe_os_error

# The C type under socket.socket. The subclass costs several microseconds for each connection.
Socket = socket.SocketType

_KEEPALIVE = [("TCP_KEEPIDLE", 15), ("TCP_KEEPALIVE", 15), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 3)]


def _tcp_options(wanted: list[tuple[str, int]]) -> list[tuple[int, int, int]]:
    return [(socket.IPPROTO_TCP, getattr(socket, n), value) for n, value in wanted if hasattr(socket, n)]


_KEEPALIVE_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), *_tcp_options(_KEEPALIVE)]
NO_DELAY = (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
CLIENT_OPTIONS = [NO_DELAY, *_KEEPALIVE_OPTIONS]
# TCP_USER_TIMEOUT also cuts a live peer that has stopped reading, such as a paused pager: never for clients.
_SERVER_OPTIONS = [*_KEEPALIVE_OPTIONS, *_tcp_options([("TCP_USER_TIMEOUT", 30_000)])]

_NO_LINGER = struct.pack("ii", 1, 0)
_OUR_FAULT = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.ENOSPC, errno.EADDRNOTAVAIL}
_DEAD_PEER = {errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN}


def reset(sock: Socket) -> None:
    """Close it so that the peer sees a reset, and cannot take a cut stream for a whole one."""
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
    with suppress(OSError):
        sock.close()


def watch_for_death(server: Socket) -> None:
    with suppress(OSError):
        for option in _SERVER_OPTIONS:
            server.setsockopt(*option)


def means_dead_peer(error: OSError) -> bool:
    return error.errno in _DEAD_PEER


def fault_of(error: OSError) -> Fault:
    if error.errno == errno.ECONNREFUSED:
        return Fault(Outcome.REFUSED, "connection refused")
    if error.errno in _OUR_FAULT:
        return Fault(Outcome.LOCAL, f"on this node: {describe_os_error(error)}")
    outcome = Outcome.TIMEOUT if error.errno == errno.ETIMEDOUT else Outcome.ERROR
    return Fault(outcome, describe_os_error(error))


def family_of(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def reaches(target: Address, listener: Address) -> bool:
    """Whether dialling the target, from this node, would arrive at the listener."""
    if target.port != listener.port:
        return False
    host = {"0.0.0.0": "127.0.0.1", "localhost": "127.0.0.1", "::": "::1"}.get(target.host, target.host)
    if not is_wildcard(listener.host):
        return host == listener.host
    ip = as_ip(host)
    if ip is None or family_of(host) != family_of(listener.host):
        return False
    if ip.is_loopback:
        return True
    # Connecting a datagram socket only asks the routing table; nothing is sent.
    with suppress(OSError), socket.socket(family_of(host), socket.SOCK_DGRAM) as probe:
        probe.connect((host, target.port))
        return bool(probe.getsockname()[0] == host)
    return False
