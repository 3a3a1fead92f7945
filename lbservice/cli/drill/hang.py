"""Makes a server look hung to this node, by a firewall table that cannot outlast the drill.

A hung process still accepts connections, since its kernel does that. So only packets that carry data are
dropped. A check that merely connects goes on passing, as it would in a real hang.
"""

import errno
import socket
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from lbservice.base.address import Address
from lbservice.base.errors import Refused
from lbservice.base.text import describe_os_error
from lbservice.net.dial import OWN_PRIORITY
from lbservice.net.sockets import family_of
from lbservice.pods.kernel.firewall import open_netlink
from lbservice.pods.kernel.netlink import Netlink
from lbservice.pods.kernel.nftables import (
    DROP,
    Chain,
    DataType,
    Hook,
    Table,
    TimedSet,
    tracked,
    transport_header,
)
from lbservice.pods.kernel.rules import DESTINATION_PORT, FAMILIES, HAS_DATA, PROTOCOL, TCP

TABLE = "lbservice_drill"
# Only one process can hold this netlink port, and so only one drill runs at a time.
_DRILL_PORT = OWN_PRIORITY + 1
_SOURCE_PORT = transport_header(0, 2)
_IS_TRANSLATED = tracked(2, 4).differs(0, mask=0x20)
# After connection tracking, and before the steering rules would note a byte from the server.
_EARLY = -150


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise Refused("a drill changes this node's firewall", "run it as root, with CAP_NET_ADMIN") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise Refused("another drill is running on this node", "wait until it has ended") from None
        problem = f"the kernel's firewall answered: {describe_os_error(error)}"
        raise Refused(problem, "a drill needs Linux 5.13, with nftables") from None


@contextmanager
def firewall() -> Iterator[Netlink]:
    """Raises Refused unless this process could run a drill now. Leaving the block ends any hang."""
    with _explained():
        netlink = open_netlink(_DRILL_PORT)
    with closing(netlink):
        with _explained():
            Table(netlink, TABLE).count_rules()
        yield netlink


def begin_hang(netlink: Netlink, addresses: Sequence[Address], seconds: float) -> None:
    """The kernel removes the table when this process ends. If it only freezes, the rules expire."""
    under_way = TimedSet(
        "under_way", [PROTOCOL], [DataType.PROTOCOL], seconds, 1, [bytes([socket.IPPROTO_TCP])]
    )
    towards, away = [], []
    for host, port in addresses:
        ip, packed = FAMILIES[family_of(host)], socket.inet_pton(family_of(host), host)
        data, drop = ip.matches + TCP + HAS_DATA, under_way.has() + DROP
        towards.append(
            data + ip.destination.equals(packed) + DESTINATION_PORT.equals(port.to_bytes(2)) + drop
        )
        away.append(data + ip.source.equals(packed) + _SOURCE_PORT.equals(port.to_bytes(2)) + drop)
    chains = [
        Chain("leaving", towards, ("filter", Hook.POSTROUTING, 0)),
        Chain("arriving", away, ("filter", Hook.PREROUTING, _EARLY)),
        # For a server on this very node: its pods' packets are dropped, and those of other nodes are not.
        Chain("from_pods", [_IS_TRANSLATED + rule for rule in towards], ("filter", Hook.INPUT, 0)),
        Chain("to_pods", [_IS_TRANSLATED + rule for rule in away], ("filter", Hook.OUTPUT, _EARLY)),
    ]
    with _explained():
        Table(netlink, TABLE).create([under_way], chains, ends_with_socket=True)
