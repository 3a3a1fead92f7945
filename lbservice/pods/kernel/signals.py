"""The packets by which the process speaks to its rules. Sending one never waits.

The rules know them by their socket's priority, which only a privileged process can set so high.
"""

import socket
import struct
from contextlib import ExitStack, suppress

from lbservice.net.dial import OWN_PRIORITY
from lbservice.pods.kernel.conntrack import Entry
from lbservice.pods.kernel.rules import Signal

_SYN_ACK = 0x12
_HOPS = 64


class Signals:
    """For one address family. It keeps its sockets, so that it works when descriptors have run out."""

    def __init__(self, family: socket.AddressFamily) -> None:
        self._family = family
        with ExitStack() as opened:
            self._datagrams = opened.enter_context(socket.socket(family, socket.SOCK_DGRAM))
            self._raw = opened.enter_context(socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW))
            for sock in (self._datagrams, self._raw):
                sock.setblocking(False)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, OWN_PRIORITY)
            self.close = opened.pop_all().close

    def renew(self) -> None:
        self._send(Signal.RENEW, "127.0.0.1" if self._family == socket.AF_INET else "::1")

    def detour(self, client: str) -> None:
        self._send(Signal.DETOUR, client)

    def _send(self, signal: Signal, host: str) -> None:
        # The rule drops the datagram, which the kernel reports as an error.
        with suppress(OSError):
            self._datagrams.sendto(b"", (host, signal))

    def prod(self, flow: Entry) -> None:
        """Have the flow closed, even if it is silent.

        A reset counts only if it has the right sequence number, which we do not know. So this sends a SYN-ACK
        in the server's name. A client must answer that with an ACK (RFC 5961), from which a rule makes the
        reset.
        """
        ends = b"".join(socket.inet_pton(self._family, end.host) for end in (flow.server, flow.source))
        segment = _syn_ack(ends, flow.server.port, flow.source.port)
        if self._family == socket.AF_INET:
            # The kernel fills in the length, the identification and the checksum.
            header = struct.pack("!B7xBB2x", 0x45, _HOPS, socket.IPPROTO_TCP)
        else:
            header = struct.pack("!B3xHBB", 0x60, len(segment), socket.IPPROTO_TCP, _HOPS)
        # The client may be gone, and its route with it.
        with suppress(OSError):
            self._raw.sendto(header + ends + segment, (flow.source.host, 0))


def _syn_ack(addresses: bytes, from_port: int, to_port: int) -> bytes:
    def segment(checksum: int) -> bytes:
        return struct.pack("!HH8xBB2xH2x", from_port, to_port, 0x50, _SYN_ACK, checksum)

    summed = addresses + struct.pack("!HH", socket.IPPROTO_TCP, len(segment(0))) + segment(0)
    # The ones' complement sum of 16-bit words is the whole number's remainder by 0xFFFF.
    return segment(-int.from_bytes(summed) % 0xFFFF)
