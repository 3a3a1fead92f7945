"""Pairs of like nodes. One has kube-proxy alone, and the other has lbservice beside it."""

import json
import time
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from tests.support import needs
from tests.support.cluster import HOSTS
from tests.support.pods import Node, Plane, side_by_side
from tests.support.waiting import wait_for

AUDITED = "/version"
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "rules": [{"level": "Metadata", "nonResourceURLs": [AUDITED], "omitStages": ["ResponseComplete"]}],
}


class Pair(NamedTuple):
    alone: Node
    ours: Node


class Pairs:
    """Each pair has another kind of network. Every lbservice prefers the first of its two servers."""

    def __init__(self, cluster, cleanup):
        policy = cluster.folder / "audit-policy.json"
        policy.write_text(json.dumps(_AUDIT_POLICY))
        # With "-", the audit log goes to each server's own log.
        self.plane = Plane(
            cluster, cleanup, HOSTS[1:3], ["fd99::2", "fd99::3"], audit_policy_file=policy, audit_log_path="-"
        )
        cluster.kubectl(self.plane.servers[0], "apply", "-f", needs.ROOT / "deploy/fleet-rbac.yaml")
        self.first_servers = self.plane.servers[0], self.plane.servers_6[0]
        self.plain = self._pair("nft", "nftables")
        self.plugin_masquerades = self._pair("ipt", "iptables")
        self.masquerade_all = self._pair("masq", "nftables", proxy_flags={"masquerade_all": "true"})
        self.six = self._pair("six", "nftables", six=True)
        self.all = [self.plain, self.plugin_masquerades, self.masquerade_all, self.six]
        self.nodes = [node for pair in self.all for node in pair]
        self.ours = [pair.ours for pair in self.all]
        for node in (*self.plugin_masquerades, *self.masquerade_all):
            # A packet that is not masqueraded gets no answer.
            node.lan.ip(f"route replace blackhole {node.pod_range}")
        side_by_side(self._start, self.nodes)

    def _pair(self, name, mode, six=False, **options):
        preferred = self.first_servers[six].address
        return Pair(
            self.plane.node(f"{name}-alone", mode, six, **options),
            self.plane.node(f"{name}-ours", mode, six, prefer=[preferred], fleet=not six, **options),
        )

    def start_network(self, node):
        """All that a node has in its firewall, but for lbservice's rules."""
        node.watch_ways()
        if node in self.plugin_masquerades:
            rule = f"ip saddr {node.pod_range} ip daddr != {node.pod_range} masquerade"
            node.nft(f"table ip cni {{ chain out {{ type nat hook postrouting priority 100; {rule}; }}; }}")
        node.proxy.start()
        node.wait_kube_proxy(*node.servers)

    def _start(self, node):
        self.start_network(node)
        if node in self.ours:
            node.lbservice.start()

    def wait_until_sound(self):
        def wait(node):
            node.wait_kube_proxy(*node.servers)
            if node in self.ours:
                service = node.lbservice.wait_good(*node.servers, timeout=60)
                # It ends any hold-down and stampede guard that an earlier fault has left.
                assert service.act(node.servers[0], "failback").status == 200
                node.wait_steered(timeout=60)

        side_by_side(wait, self.nodes)

    def compare(self, act):
        """Runs it on every node at once. Returns the results without lbservice, and those with it."""
        results = side_by_side(act, self.nodes)
        return results[0::2], results[1::2]

    @contextmanager
    def policy(self, rules_for, hook="forward"):
        with ExitStack() as stack:
            for node in self.nodes:
                stack.enter_context(node.policy(rules_for(node), hook))
            yield


@contextmanager
def only_to_first_server(node):
    """kube-proxy picks a server for each repeat of a dropped SYN, so meanwhile it ends up with the first."""
    ip, other = node.ip_word, node.servers[1].address.host
    rule = f"ct original {ip} daddr {node.api.host} {ip} daddr {other} ct state new drop"
    node.nft(f"table inet pin {{ chain leaving {{ type filter hook postrouting priority 0; {rule}; }}; }}")
    try:
        yield
    finally:
        node.nft("delete table inet pin")


class Controller:
    """A real scheduler in the node's bridged pod. It exits if it loses its Lease."""

    def __init__(self, plane, node, cleanup):
        self._plane, self._node = plane, node
        self._daemon = plane.scheduler(node.bridged).start()
        cleanup.callback(plane.call, node.servers[1], "DELETE", plane.lease_of(node))
        cleanup.callback(self._daemon.stop)
        assert self.renews(1, timeout=120), self._daemon.log.read_text()[-2000:]

    def renews(self, count, timeout=60, witness=None):
        """Whether it renews its Lease that many more times, or else exits."""
        witness = witness or self._node.servers[1]
        seen = {self._plane.renewal(self._node, witness), None}
        enough = len(seen) + count

        def is_decided():
            # Each question costs the server a handshake.
            time.sleep(0.5)
            seen.add(self._plane.renewal(self._node, witness))
            return len(seen) >= enough or self._daemon.process.poll() is not None

        wait_for(is_decided, f"the Lease of {self._node.name} to be renewed or lost", timeout)
        return self._daemon.process.poll() is None
