"""Hands what the kernel says of flows to the parts that it concerns."""

from collections.abc import Iterable, Sequence
from ipaddress import ip_address

from lbservice.base.address import Address
from lbservice.base.bounded import put_newest
from lbservice.base.clock import Clock
from lbservice.config.values import IpNetwork
from lbservice.pods.detours import Detours
from lbservice.pods.flows import Flows
from lbservice.pods.kernel.conntrack import Entry, FlowKey, Stage
from lbservice.pods.kernel.firewall import Sighting, is_of_this_node
from lbservice.pods.masquerading import Masquerading
from lbservice.pods.newcomers import Newcomers
from lbservice.proxy.endings import Endings
from lbservice.registry import Registry

# The rules note each side's closing of a flow. This many ended flows are remembered, so that none seems new.
_MOST_REMEMBERED = 4096


class Observer:
    def __init__(self, clock: Clock, registry: Registry, endings: Endings) -> None:
        self._registry, self._endings = registry, endings
        self.flows = Flows(clock, registry, endings)
        self.detours = Detours()
        self.masquerading = Masquerading()
        self.newcomers = Newcomers(registry, self.detours, self._server_at)
        self._servers: dict[Address, Address] = {}
        self._ended_lately: dict[FlowKey, None] = {}
        self.service: Address | None = None
        self.excepted: Sequence[IpNetwork] = ()
        # A network plugin may translate the Service for pods itself, and leave us only the host's flows.
        self.has_met_a_pod = False
        # Where kube-proxy last sent a flow, if that is no server of this pool.
        self.foreign_server: Address | None = None

    def follow_servers(self) -> bool:
        """Returns whether the pool has a new server, whose flows may have gone uncounted so far."""
        earlier, self._servers = (
            self._servers,
            {address.dialled: address for address in self._registry.servers},
        )
        return not self._servers.keys() <= earlier.keys()

    def note_sighting(self, sighting: Sighting, now: float) -> None:
        key, entry = sighting.key, sighting.entry
        if self._is_excepted(key):
            return
        was_open, was_watched = key in self.flows, key in self.newcomers.watched
        is_uncounted = not (was_open or key in self._ended_lately)
        if was_open:
            self.flows.follow(key, entry, sighting.was_ended_by_server, self.newcomers.is_kept_waiting(key))
        if was_watched or not was_open:
            self.newcomers.note(sighting, now)
        if entry is None or key in self.flows:
            return
        self._note_stage(entry)
        if server := self._server_of(entry):
            if is_uncounted and not was_watched:
                self._note_new_flow(entry, sighting.was_steered, now)
            if entry.stage is Stage.OPEN:
                self.flows.found(entry, server, now - sighting.age)
            elif entry.stage is Stage.OVER and is_uncounted:
                # It came and went between two rounds.
                self._endings.finished[server] += 1

    def note_listed(self, entry: Entry, now: float) -> None:
        """For each entry in a list of all flows."""
        key = entry.key
        if self._is_excepted(key):
            self.flows.forget(key)
        elif key in self.flows:
            self.flows.follow(key, entry)
            self._note_stage(entry)
        elif server := self._server_of(entry):
            if key.destination == self.service:
                self.masquerading.learn_from_old_flow(entry, now)
            if entry.stage is Stage.OPEN:
                self.flows.found(entry, server)

    def note_list_ended(self, entries: Iterable[Entry]) -> None:
        for key in set(self.flows) - {entry.key for entry in entries}:
            self.flows.follow(key, None)

    def _note_new_flow(self, entry: Entry, was_steered: bool, now: float) -> None:
        self.flows.accepted += 1
        is_kube_proxys = entry.key.destination == self.service and not was_steered
        if is_kube_proxys and self.masquerading.learn_from_new_flow(entry, now):
            self.detours.end_all(now)

    def _note_stage(self, entry: Entry) -> None:
        if entry.stage is Stage.OVER:
            put_newest(self._ended_lately, entry.key, None, _MOST_REMEMBERED)
        else:
            self._ended_lately.pop(entry.key, None)

    def _server_at(self, dialled: Address) -> Address | None:
        server = self._servers.get(dialled)
        return server if server in self._registry.servers else None

    def _server_of(self, entry: Entry) -> Address | None:
        """The pool's server that has this flow, if one has."""
        server, destination = self._server_at(entry.server), entry.key.destination
        if entry.server == destination:
            # It went to a shared endpoint itself. If that is only our default, it may be a flow of our own.
            return server if server and self._registry.servers[server].listed else None
        if destination == self.service:
            self.has_met_a_pod = self.has_met_a_pod or not is_of_this_node(entry.key.client.host)
            self.foreign_server = None if server else entry.server
        return server

    def _is_excepted(self, key: FlowKey) -> bool:
        if not self.excepted:
            return False
        client = ip_address(key.client.host)
        return any(client in network for network in self.excepted)
