"""A node with pods, before fake API servers. A few rules stand for kube-proxy, and pick the last server."""

import json

from lbservice.base.address import Address
from tests.support.pods import SERVICE, SERVICE_6, Lan, Node, Pod
from tests.support.service import QUICK

SERVICE_PATH = "/api/v1/namespaces/default/services/kubernetes"


def described(ip):
    return 200, json.dumps({"spec": {"clusterIP": ip, "ports": [{"name": "https", "port": 443}]}})


class Scene:
    def __init__(self, make_server, pki, folder, cleanup):
        self._make_server, self.pki, self._cleanup = make_server, pki, cleanup
        self.lan = Lan(folder, cleanup, pki.trusting())

    def server(self, host, *names):
        self.lan.ip(f"address add {host} dev lo" + (" nodad" if ":" in host else ""))
        return self.serve(host, *names)

    def serve(self, host, *names):
        """Its certificate covers the Service, unless other names are given."""
        service = SERVICE_6 if ":" in host else SERVICE
        tls = self.pki.serving(self.pki.issue(host, *names or [service.host]))
        server = self._make_server(tls=tls, address=Address(host, 6443))
        server.routes |= {SERVICE_PATH: described(service.host), "/readyz/ping": (200, "ok")}
        return server

    def node(self, servers=None, six=False, **pool):
        """lbservice prefers the first server. It is not yet started."""
        node = Node(self.lan, f"node{len(self.lan.nodes)}", six)
        hosts = ("fd99::2", "fd99::3") if six else ("10.99.0.2", "10.99.0.3")
        node.servers = servers or [self.server(host) for host in hosts]
        node.bridged, node.routed = Pod(node, bridged=True), Pod(node, bridged=False)
        stand_in_for_kube_proxy(node)
        usual = {"servers": node.servers, "prefer": node.servers[:1], "check": {"ca": self.pki.ca, **QUICK}}
        node.settings = node.service(**usual | pool).settings["pools"]["api"]
        self._cleanup.callback(_check_log, node.lbservice)
        return node


def _check_log(service):
    service.stop()
    assert "Traceback" not in service.log, service.log[-6000:]


def stand_in_for_kube_proxy(node, masquerades=False):
    """As the real one does, it masquerades only the connections that it has translated itself."""
    ip = node.ip_word
    mark = "meta mark set 0x4000" if masquerades else ""
    rule = f"{ip} daddr {node.api.host} tcp dport 443 {mark} dnat to {node.servers[-1]}"
    chains = [f"chain {h} {{ type nat hook {h} priority -100; {rule}; }};" for h in ("prerouting", "output")]
    chains.append("chain leaving { type nat hook postrouting priority 100; meta mark 0x4000 masquerade; };")
    node.nft(f"add table {ip} proxy; flush table {ip} proxy; table {ip} proxy {{ {' '.join(chains)} }}")


def start(node):
    node.lbservice.start().wait_good(*node.servers).wait_live()
    node.wait_steered()
    return node.lbservice
