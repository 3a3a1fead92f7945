"""Finds peers that are gone while bytes wait for them, which keepalive does not cover. Linux only.

A peer that is alive and reads nothing still acknowledges the kernel's probes, and so is never taken for gone.
"""

import socket
import struct
import sys
from contextlib import suppress
from enum import Enum, auto

from lbservice.net.sockets import Socket

# From struct tcp_info: probes, unacked, last_data_sent, last_data_recv, last_ack_recv and notsent_bytes.
_TCP_INFO = struct.Struct("=3xB20xI16xI4xII84xI")
_TCP_RTO_MAX_MS = 44
# From the same: state, last_data_recv, last_ack_recv and bytes_received.
_LAST_HEARD = struct.Struct("=B51xII68xQ")
_WAS_RESET, _HAS_CLOSED = 7, 8


class Backlog(Enum):
    """What has become of the bytes that were written to a socket."""

    DELIVERED = auto()
    WAITING = auto()
    # The kernel has sent something that the peer has not acknowledged.
    UNACKNOWLEDGED = auto()


def backlog_of(sock: Socket) -> tuple[Backlog, float]:
    """And for how long the peer has been silent."""
    try:
        info = (
            sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            if sys.platform == "linux"
            else b""
        )
        probes, unacked, since_sent, since_data, since_ack, unsent = _TCP_INFO.unpack(info)
    except (OSError, struct.error):
        return Backlog.DELIVERED, 0.0
    silence = min(since_data, since_ack) / 1000
    # One probe may be lost, or go unanswered by a kernel that limits its answers.
    if (unsent and probes > 1) or (unacked and since_sent < since_ack):
        return Backlog.UNACKNOWLEDGED, silence
    return Backlog.WAITING if unsent or unacked else Backlog.DELIVERED, silence


def waited_before_leaving(sock: Socket) -> float:
    """The seconds from a client's last bytes to its leaving, by the kernel's clock. 0 if it has not left.

    The kernel keeps no time for a reset, so that is taken to have come just now.
    """
    try:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_HEARD.size)
        state, since_data, since_ack, received = _LAST_HEARD.unpack(info)
    except (OSError, AttributeError, struct.error):
        return 0.0
    if state == _HAS_CLOSED:
        return float(since_data - since_ack) / 1000
    return float(since_data) / 1000 if state == _WAS_RESET and received else 0.0


def probe_often(sock: Socket, timeout: float) -> None:
    """Left alone, the kernel's probes slow down to one in two minutes. This needs Linux 6.15."""
    with suppress(OSError):
        sock.setsockopt(
            socket.IPPROTO_TCP, _TCP_RTO_MAX_MS, min(max(round(1000 * timeout / 6), 1000), 120_000)
        )
