"""The node's firewall, as the rest of ``pods`` uses it."""

import errno
import socket
import sys
from collections.abc import Collection, Iterable
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from lbservice.base.address import Address
from lbservice.base.errors import Unavailable
from lbservice.base.text import describe_os_error
from lbservice.net.dial import OWN_PRIORITY
from lbservice.net.sockets import family_of
from lbservice.pods.kernel import rules
from lbservice.pods.kernel.conntrack import Conntrack, Entry, FlowKey, Stage, unpack
from lbservice.pods.kernel.netlink import Netlink
from lbservice.pods.kernel.nftables import Table
from lbservice.pods.kernel.rules import FAMILIES, MOST_NOTES, TABLE, Layout
from lbservice.pods.kernel.signals import Signals

# Whoever holds this netlink port owns the table. The kernel frees it when that process ends, however it ends.
_OWNER_PORT = OWN_PRIORITY
_HOW_TO_GRANT = (
    "grant CAP_NET_ADMIN and CAP_NET_RAW: copy /usr/share/lbservice/pods.conf into "
    "/etc/systemd/system/lbservice.service.d/, run systemctl daemon-reload, and restart lbservice"
)


class NoPrivilege(Unavailable):
    """This process may not change the firewall, or may not send raw packets."""


class TableInUse(Unavailable):
    """Another pool or process steers on this node."""


class Sighting(NamedTuple):
    """What the kernel says of a flow that has begun or ended, or that was asked about."""

    key: FlowKey
    # None if its SYN was dropped on this node or refused, if the kernel has forgotten it, or if it is ours.
    entry: Entry | None
    # The seconds since it began or ended, or 0 if that was long ago.
    age: float = 0.0
    # These two are known only while the rules' notes last.
    was_steered: bool = False
    was_ended_by_server: bool = False
    # These two are known only while it is open.
    client_has_sent: bool = False
    server_has_sent: bool = False


class News(NamedTuple):
    sightings: list[Sighting]
    # The seconds since each server last sent any flow a byte.
    silences: dict[Address, float]
    # False if more flows changed than the rules could note.
    is_complete: bool


def explain(error: OSError) -> Unavailable:
    if error.errno == errno.EADDRINUSE:
        return TableInUse(
            "another pool or process steers on this node", "give only one of them pods or steer"
        )
    if isinstance(error, PermissionError):
        return NoPrivilege("this process lacks CAP_NET_ADMIN or CAP_NET_RAW", _HOW_TO_GRANT)
    problem = f"the kernel's firewall answered: {describe_os_error(error)}"
    if error.errno in (errno.ENOENT, errno.EOPNOTSUPP, errno.EPROTONOSUPPORT, errno.EINVAL):
        return Unavailable(problem, "steering needs Linux 5.10, with nftables, NAT and nf_conntrack_netlink")
    return Unavailable(problem)


def open_netlink(port: int = 0) -> Netlink:
    if sys.platform != "linux":
        raise Unavailable("steering needs Linux")
    return Netlink(port)


def is_of_this_node(ip: str) -> bool:
    """Only the routing table is asked, and nothing is sent."""
    with suppress(OSError), socket.socket(family_of(ip), socket.SOCK_DGRAM) as probe:
        probe.connect((ip, 1))
        return bool(probe.getsockname()[0] == ip)
    return False


class Firewall:
    """Every method may raise OSError.

    ``prod`` and ``silences_of`` never wait, and are for the reactor. The others may wait for a lock that
    kube-proxy holds, and are all for one other thread.
    """

    def __init__(self, families: Iterable[socket.AddressFamily]) -> None:
        self.families = frozenset(families)
        self._families = [FAMILIES[family] for family in sorted(self.families)]
        with ExitStack() as opened:
            netlink = opened.enter_context(closing(open_netlink(_OWNER_PORT)))
            self._table, self._conntrack = Table(netlink, TABLE), Conntrack(netlink)
            self._table_for_reactor = Table(opened.enter_context(closing(open_netlink())), TABLE)
            self._signals = {
                family: opened.enter_context(closing(Signals(family))) for family in self.families
            }
            self.close = opened.pop_all().close
        self._rules = 0

    def load(self, layout: Layout, afresh: bool) -> None:
        chains = rules.chains(layout, self._families)
        if afresh:
            self._table.create([each for ip in self._families for each in ip.sets], chains)
        else:
            self._table.replace_rules(chains)
        self._rules = sum(len(chain.rules) for chain in chains)

    def remove(self) -> None:
        self._table.remove()

    def has_all_rules(self) -> bool:
        return self._table.count_rules() == self._rules

    def renew(self, detoured: Iterable[str]) -> None:
        """Steer for a little longer, but for those clients."""
        for client in detoured:
            self._signals[family_of(client)].detour(client)
        for signals in self._signals.values():
            signals.renew()

    def news(self, seconds: float, watched: Collection[FlowKey]) -> News:
        """Of the flows that began or ended within those seconds, and of the watched ones.

        Raises FileNotFoundError if the table is gone.
        """
        sightings, silences, is_complete = [], dict[Address, float](), True
        for ip in self._families:
            silences |= {unpack(server): age for server, age in self._table.ages(ip.heard_from).items()}
            changed = self._table.ages(ip.changed)
            # Elements that have expired still take room for up to a second, so the set is full before it
            # looks so.
            is_complete &= len(changed) < MOST_NOTES // 2
            ages = {key: 0.0 for key in watched if key.family == ip.family}
            ages |= {FlowKey(key): age for key, age in changed.items() if age <= seconds}
            if ages:
                steered, ended = self._table.ages(ip.steered), self._table.ages(ip.ended_by_server)
                for key, age in ages.items():
                    entry = None if self._is_own(key) else self._conntrack.find(key)
                    sightings.append(
                        self._with_bytes(Sighting(key, entry, age, key in steered, key in ended))
                    )
        return News(sightings, silences, is_complete)

    def _is_own(self, key: FlowKey) -> bool:
        return self._table.age_of(FAMILIES[key.family].own, key) < float("inf")

    def _with_bytes(self, sighting: Sighting) -> Sighting:
        if sighting.entry is None or sighting.entry.stage is not Stage.OPEN:
            return sighting
        client, server = (silence < float("inf") for silence in _silences(self._table, sighting.key))
        return sighting._replace(client_has_sent=client, server_has_sent=server)

    def flows_to(self, destinations: Iterable[Address]) -> list[Entry]:
        """All that the kernel knows, but for this process's own."""
        entries = [entry for address in destinations for entry in self._conntrack.flows_to(address)]
        own = {key for ip in self._families for key in self._table.ages(ip.own)}
        return [entry for entry in entries if entry.key not in own]

    def forget(self, keys: Iterable[FlowKey]) -> None:
        """The next packet of each flow is then taken for a new flow."""
        for key in keys:
            self._conntrack.delete(key)

    def prod(self, flows: Iterable[Entry]) -> None:
        """Closes them."""
        for flow in flows:
            self._signals[flow.key.family].prod(flow)

    def silences_of(self, key: FlowKey) -> tuple[float, float]:
        """The seconds since the flow's client, and its server, last sent a byte. Infinity if long ago."""
        return _silences(self._table_for_reactor, key)


def _silences(table: Table, key: FlowKey) -> tuple[float, float]:
    ip = FAMILIES[key.family]
    return table.age_of(ip.client_sent, key), table.age_of(ip.server_sent, key)
