"""Stalls that all the servers share, with real API servers that each have an etcd member of their own.

Each server has watches that are made straight to it, and watches that come through an lbservice of their own.
The two kinds meet the same stall at the same moment, and must fare alike.
"""

import http.client
import signal
import socket
import threading
import time
from contextlib import ExitStack, suppress

import pytest

from tests.support.cluster import HOSTS, Cluster
from tests.support.namespace import private_network
from tests.support.service import Service
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster

WATCH = "/api/v1/namespaces/default/configmaps?watch=1"


class Watch:
    """It logs what broke its connection. If the server only ends the watch, it asks again on the same one."""

    def __init__(self, address, trust):
        self.broken_by = None
        self._connection = http.client.HTTPSConnection(*address, context=trust)
        self._connection.connect()
        self._connection.auto_open = 0
        self._sock = self._connection.sock
        self._thread = threading.Thread(target=self._follow, args=[self._ask()], daemon=True)
        self._thread.start()

    def _ask(self):
        self._connection.request("GET", WATCH)
        return self._connection.getresponse()

    def _follow(self, response):
        try:
            while True:
                response.read()
                time.sleep(0.5)
                response = self._ask()
        except (OSError, http.client.HTTPException) as error:
            self.broken_by = error

    def close(self):
        with suppress(OSError):
            socket.socket.shutdown(self._sock, socket.SHUT_RDWR)
        self._thread.join(10)
        self._connection.close()


class ControlPlane:
    def __init__(self, folder, network, cleanup):
        self.network, self.cluster = network, Cluster(folder, network, cleanup)
        self.members = [self.cluster.etcd(host, HOSTS[:3]) for host in HOSTS[:3]]
        self.cluster.wait_ready(*self.members, path="/health")
        self.servers = self.cluster.stacked_api_servers(*HOSTS[:3])
        self.trust = self.cluster.pki.trusting()
        self.trust.load_cert_chain(self.cluster.admin)
        self.nodes = []
        for server in self.servers:
            # With no hold-down, one test's failures do not move the next test's watches to another server.
            pool = {"servers": self.servers, "prefer": [server], "hold_down": 0}
            node = Service(
                folder / f"node-{server.address.host}", pool | {"check": {"ca": self.cluster.pki.ca}}
            )
            cleanup.callback(node.stop)
            self.nodes.append(node.start())

    def wait_until_steady(self):
        for node, server in zip(self.nodes, self.servers, strict=True):
            node.wait_good(*self.servers)
            node.wait(lambda node=node, server=server: node.server(server)["takes_new"], timeout=70)

    def events(self, kind):
        return [
            event for node in self.nodes for server in self.servers for event in node.history(server, kind)
        ]

    def freeze(self, daemons, seconds, apart=0.0):
        """They resume in their order, ``apart`` seconds after one another."""
        try:
            for daemon in daemons:
                daemon.process.send_signal(signal.SIGSTOP)
            time.sleep(seconds)
        finally:
            for daemon in daemons:
                daemon.process.send_signal(signal.SIGCONT)
                time.sleep(apart)

    def cut_the_nodes_off(self, seconds):
        rules = "tcp dport 6443 drop; tcp sport 6443 drop;"
        self.network.nft(f"table ip cut {{ chain in {{ type filter hook input priority 0; {rules} }}; }}")
        try:
            time.sleep(seconds)
        finally:
            self.network.nft("delete table ip cut")


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with private_network() as network, ExitStack() as cleanup:
        yield ControlPlane(tmp_path_factory.mktemp("stalls"), network, cleanup)


STALLS = {
    "the servers freeze": lambda plane: plane.freeze(plane.servers, 14, apart=0.3),
    "the nodes are cut off": lambda plane: plane.cut_the_nodes_off(15),
    "etcd freezes": lambda plane: plane.freeze(plane.members, 8),
    "etcd loses its quorum": lambda plane: plane.freeze(plane.members[:2], 10),
}


@pytest.mark.parametrize("stall", STALLS)
def test_a_common_stall_breaks_no_watch_that_would_have_lasted(stall, plane, cleanup):
    def watch(address):
        made = Watch(address, plane.trust)
        cleanup.callback(made.close)
        return made

    plane.wait_until_steady()
    direct = [watch(server.address) for server in plane.servers]
    balanced = [watch(node.listen) for node in plane.nodes]
    earlier = len(plane.events("transition"))
    STALLS[stall](plane)
    plane.cluster.wait_ready(*plane.servers)
    plane.wait_until_steady()
    assert len(plane.events("transition")) > earlier, "the checks did not notice the stall"
    assert [watch.broken_by for watch in balanced] == [watch.broken_by for watch in direct] == [None] * 3
    assert not plane.events("closed") and not plane.events("stampede")


def test_a_controller_keeps_its_lease_when_only_its_own_server_loses_etcd(plane):
    """Without lbservice, it loses the Lease and exits."""
    cluster, (own, other, _), node = plane.cluster, plane.servers, plane.nodes[0]
    plane.wait_until_steady()

    def renewed_at(lease):
        words = ("get", "lease", lease, "-n", "kube-system", "--ignore-not-found")
        return cluster.kubectl(other, *words, "-o", "jsonpath={.spec.renewTime}")

    direct = cluster.scheduler(own.address, lease="direct")
    balanced = cluster.scheduler(node.listen, lease="balanced")
    wait_for(lambda: renewed_at("direct") and renewed_at("balanced"), "both Leases", timeout=90)
    plane.members[0].process.send_signal(signal.SIGSTOP)
    try:
        wait_for(lambda: direct.process.poll() is not None, "the direct one to give up", timeout=60)
        so_far = renewed_at("balanced")
        wait_for(lambda: renewed_at("balanced") > so_far, "another renewal", explain=balanced.log.read_text)
    finally:
        plane.members[0].process.send_signal(signal.SIGCONT)
    assert balanced.process.poll() is None and node.closings(own)
