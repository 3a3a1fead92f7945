"""Our nftables table: what the kernel does with a packet. ``nft list table inet lbservice`` prints it.

The table has three jobs.

1. It *steers*: it sends a new connection to the chosen server, just before kube-proxy's rules would pick one.
   Network policy comes later, and sees what it would have seen if kube-proxy had picked that server.
2. It *takes notes* in sets, which the process reads: which flows began or ended, and when bytes last passed.
3. It *closes* a flow, by answering the client's next packet with a reset.

The process changes the rules only when its choice changes, since any change of any table makes a running
``iptables-restore`` start again. For all that is frequent, it sends a packet that a rule acts on: see
``signals``.
"""

import socket
from collections.abc import Iterator, Mapping
from enum import IntEnum
from ipaddress import IPv4Network
from typing import NamedTuple

from lbservice.base.address import Address
from lbservice.config.values import IpNetwork
from lbservice.net.dial import OWN_PRIORITY
from lbservice.net.sockets import family_of
from lbservice.pods.kernel.nftables import (
    ACCEPT,
    DROP,
    MASQUERADE,
    RESET,
    Chain,
    DataType,
    Hook,
    TimedSet,
    go_to,
    ip_header,
    meta,
    one_in,
    send_to,
    tracked,
    transport_header,
)

TABLE = "lbservice"
# Steering ends this long after the process last renewed it.
LAPSES_AFTER = 2.0
# The process must read the notes about new and ended flows within this time.
NOTES_LAST = 2.0
# Beyond this many new flows in that time, kube-proxy gets the rest. It bounds the work that a flood causes.
MOST_NOTES = 4096
_MOST_FLOWS = 65536
# Longer than any silence that the search for a quiet moment cares about.
_BYTES_REMEMBERED_FOR = 65.0

_FIN, _SYN, _RST, _PSH, _ACK = 0x01, 0x02, 0x04, 0x08, 0x10
_ORIGINAL, _REPLY = 0, 1
_STATE_NEW = 0x8
_PRIORITY, _INPUT_INTERFACE, _FAMILY, PROTOCOL = meta(2, 4), meta(4, 4), meta(15, 1), meta(16, 1)
_STATE, _DIRECTION = tracked(0, 4), tracked(1, 1)
_CLIENT_PORT, _DIALLED_PORT, _SERVER_PORT = (
    tracked(11, 2, _ORIGINAL),
    tracked(12, 2, _ORIGINAL),
    tracked(11, 2, _REPLY),
)
DESTINATION_PORT, _TCP_FLAGS = transport_header(2, 2), transport_header(13, 1)

TCP, _UDP = PROTOCOL.equals(socket.IPPROTO_TCP), PROTOCOL.equals(socket.IPPROTO_UDP)
_FROM_US = _PRIORITY.equals(OWN_PRIORITY)
_FROM_HOST, _FROM_POD = _INPUT_INTERFACE.equals(0), _INPUT_INTERFACE.differs(0)
_FROM_CLIENT, _FROM_SERVER = _DIRECTION.equals(_ORIGINAL), _DIRECTION.equals(_REPLY)
_OPENS = _TCP_FLAGS.equals(_SYN, mask=_SYN | _ACK)
_ENDS = _TCP_FLAGS.differs(0, mask=_FIN | _RST)
# The last packet of each write has this flag. Acknowledgements, which even a frozen server sends, do not.
HAS_DATA = _TCP_FLAGS.differs(0, mask=_PSH)


class Signal(IntEnum):
    """The port to which the process sends an empty datagram. A rule acts on it, and drops it."""

    RENEW = 1
    # The datagram is addressed to a client, which is then left to kube-proxy.
    DETOUR = 2


class Source(NamedTuple):
    """Clients that kube-proxy treats alike: a range of pods, or one address of the node itself."""

    network: IpNetwork
    is_host: bool


class Layout(NamedTuple):
    """All that the rules are made from."""

    # Each address whose flows are watched, with the servers that share its new ones. There may be none.
    routes: Mapping[Address, tuple[Address, ...]]
    # Which of those is the `kubernetes` Service. The others are shared endpoints, unknown to kube-proxy.
    service: Address | None
    # Whether kube-proxy masquerades each source. A source that is missing here is left to kube-proxy.
    masquerades: Mapping[Source, bool]
    excepted: tuple[IpNetwork, ...]


class Family:
    """The fields and sets for IPv4, or those for IPv6."""

    def __init__(self, family: socket.AddressFamily) -> None:
        is_4 = family == socket.AF_INET
        size, ip_type, self.version = (4, DataType.IPV4, 4) if is_4 else (16, DataType.IPV6, 6)
        source_key, destination_key = (19, 20) if is_4 else (21, 22)
        self.family = family
        self.matches = _FAMILY.equals(family)
        self.source, self.destination = (
            ip_header(12 if is_4 else 8, size),
            ip_header(16 if is_4 else 24, size),
        )
        self.dialled = tracked(destination_key, size, _ORIGINAL)
        flow = (tracked(source_key, size, _ORIGINAL), _CLIENT_PORT, self.dialled, _DIALLED_PORT)
        server, address = (tracked(source_key, size, _REPLY), _SERVER_PORT), (ip_type, DataType.PORT)

        def flows(name: str, timeout: float, capacity: int) -> TimedSet:
            return TimedSet(f"{name}{self.version}", flow, address * 2, timeout, capacity)

        self.steering = TimedSet(f"steering{self.version}", [_FAMILY], [DataType.FAMILY], LAPSES_AFTER, 16)
        self.detoured = TimedSet(f"detoured{self.version}", [self.source], [ip_type], 1.0, MOST_NOTES)
        self.steered = flows("steered", NOTES_LAST, MOST_NOTES)
        self.to_masquerade = flows("to_masquerade", NOTES_LAST, MOST_NOTES)
        self.changed = flows("changed", NOTES_LAST, MOST_NOTES)
        self.ended_by_server = flows("ended_by_server", NOTES_LAST, MOST_NOTES)
        self.client_sent = flows("client_sent", _BYTES_REMEMBERED_FOR, _MOST_FLOWS)
        self.server_sent = flows("server_sent", _BYTES_REMEMBERED_FOR, _MOST_FLOWS)
        self.heard_from = TimedSet(f"heard_from{self.version}", server, address, 10.0, MOST_NOTES)
        # Keepalive probes renew an element, for as long as its connection lasts.
        self.own = flows("own", 600.0, _MOST_FLOWS)
        self.closed = flows("closed", 600.0, _MOST_FLOWS)

    @property
    def sets(self) -> list[TimedSet]:
        return [value for value in vars(self).values() if isinstance(value, TimedSet)]


FAMILIES = {family: Family(family) for family in (socket.AF_INET, socket.AF_INET6)}


def chains(layout: Layout, families: list[Family]) -> list[Chain]:
    watching = [_dialled(address) + go_to(f"watch{_family(address).version}") for address in layout.routes]
    steering = [
        TCP + _OPENS + _dialled(address) + go_to(f"choose{_family(address).version}")
        for address, servers in layout.routes.items()
        if servers
    ]
    # Every NAT chain that runs before this one has left the source as it is.
    masquerading = [ip.matches + TCP + ip.to_masquerade.has() + MASQUERADE for ip in families]
    return [
        Chain("signals", [rule for ip in families for rule in _signals(ip)], ("filter", Hook.OUTPUT, -450)),
        # These two come after connection tracking (-200), and before any address is translated.
        Chain("watch_arriving", watching, ("filter", Hook.PREROUTING, -140)),
        Chain("watch_leaving", watching, ("filter", Hook.OUTPUT, -140)),
        # kube-proxy's chains have priority -100.
        Chain("steer_pods", steering, ("nat", Hook.PREROUTING, -110)),
        Chain("steer_host", steering, ("nat", Hook.OUTPUT, -110)),
        Chain("hide_source", masquerading, ("nat", Hook.POSTROUTING, 200)),
        *(Chain(f"watch{ip.version}", _watch(ip)) for ip in families),
        *(Chain(f"choose{ip.version}", list(_choose(ip, layout))) for ip in families),
        *(Chain(f"translate{ip.version}", list(_translate(ip, layout))) for ip in families),
    ]


def _family(address: Address) -> Family:
    return FAMILIES[family_of(address.host)]


def _dialled(address: Address) -> bytes:
    """Matches the packets, in both directions, of a flow whose client dialled that address."""
    ip = _family(address)
    host = ip.dialled.equals(socket.inet_pton(ip.family, address.host))
    return TCP + host + _DIALLED_PORT.equals(address.port.to_bytes(2))


def _signals(ip: Family) -> list[bytes]:
    def signal(port: Signal) -> bytes:
        return _FROM_US + ip.matches + _UDP + DESTINATION_PORT.equals(port.to_bytes(2))

    return [
        signal(Signal.RENEW) + ip.steering.update() + DROP,
        signal(Signal.DETOUR) + ip.detoured.update([ip.destination]) + DROP,
    ]


def _watch(ip: Family) -> list[bytes]:
    rules = [
        # A prod: a packet of ours in the server's name. The client will answer it, and so meet the reset.
        _FROM_US + _FROM_SERVER + ip.closed.update() + ACCEPT,
        # The process may dial the Service itself, as its default server. That is no client's flow.
        _FROM_US + ip.own.lacks() + ip.changed.update(),
        _FROM_US + ip.own.update() + ACCEPT,
        # A new flow may have the ports of an earlier one.
        _OPENS + ip.closed.delete() + ip.own.delete(),
        _FROM_CLIENT + _TCP_FLAGS.equals(0, mask=_RST) + ip.closed.has() + RESET,
        _STATE.differs(0, mask=_STATE_NEW) + ip.changed.update(),
        HAS_DATA + _FROM_CLIENT + ip.client_sent.update(),
        HAS_DATA + _FROM_SERVER + ip.heard_from.update() + ip.server_sent.update(),
        # If the client had closed first, the flow would be in `changed` already.
        _ENDS + _FROM_SERVER + ip.changed.lacks() + ip.ended_by_server.update(),
        _ENDS + ip.client_sent.delete() + ip.server_sent.delete() + ip.changed.update(),
    ]
    # Only TCP comes here. But `nft` needs each rule to say so, or it could not load a saved ruleset again.
    return [TCP + rule for rule in rules]


def _choose(ip: Family, layout: Layout) -> Iterator[bytes]:
    """A packet that is accepted here, or that reaches the end, is left to kube-proxy."""

    def is_of_family(network: IpNetwork) -> bool:
        return isinstance(network, IPv4Network) == (ip.version == 4)

    steer = go_to(f"translate{ip.version}")
    steer_masqueraded = TCP + ip.to_masquerade.update() + steer
    # This may be the repeat of a SYN that was steered, and that kube-proxy is to have now.
    yield TCP + ip.steered.delete() + ip.to_masquerade.delete()
    yield _FROM_US + ACCEPT
    yield ip.steering.lacks() + ACCEPT
    yield ip.matches + ip.detoured.has() + ACCEPT
    for network in filter(is_of_family, layout.excepted):
        yield ip.matches + ip.source.within(network) + ACCEPT
    shared = [address for address in layout.routes if address != layout.service and _family(address) is ip]
    for address in shared:
        # The kernel chose the source address for the route to the endpoint. The server's may need another.
        yield _FROM_HOST + _dialled(address) + steer_masqueraded
    for source, is_masqueraded in layout.masquerades.items():
        if is_of_family(source.network):
            clients = (
                (_FROM_HOST if source.is_host else _FROM_POD) + ip.matches + ip.source.within(source.network)
            )
            yield clients + (steer_masqueraded if is_masqueraded else steer)
    for address in shared:
        yield _dialled(address) + steer


def _translate(ip: Family, layout: Layout) -> Iterator[bytes]:
    for address, servers in layout.routes.items():
        for place, server in enumerate(servers if _family(address) is ip else ()):
            yield _dialled(address) + one_in(len(servers) - place) + ip.steered.update() + send_to(server)
