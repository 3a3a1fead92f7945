"""Nodes and pods as network namespaces, around a control plane in the caller's own private one.

    control plane -- lan -- node -- cni0 (a bridge) -- bridged pod
                              `---- a routed link with no address -- routed pod

Each of these is made here, and nothing runs in it without a check that it is not this machine's.
"""

import ctypes
import http.client
import json
import os
import re
import select
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import wraps
from ipaddress import ip_address
from pathlib import Path

from lbservice.base.address import Address
from tests.support import needs
from tests.support.cluster import Daemon
from tests.support.programs import run
from tests.support.service import Service, environment
from tests.support.waiting import wait_for

SERVICE, SERVICE_6 = Address("10.98.0.1", 443), Address("fd98::1", 443)
US, KUBE_PROXY = "lbservice", "kube-proxy"
_LEFT_ALONE = 77
_NEW_NETWORK = 0x40000000
_HERE = "/proc/thread-self/ns/net"
_LIBC = ctypes.CDLL(None, use_errno=True)
# Read at import, before any test has left it.
_MACHINE = Path(_HERE).stat().st_ino


def side_by_side(act, things):
    with ThreadPoolExecutor(len(things)) as threads:
        return list(threads.map(act, things))


def _move_to(fd):
    assert _LIBC.setns(fd, _NEW_NETWORK) == 0, os.strerror(ctypes.get_errno())


class Host:
    """A new namespace, or with ``is_new`` false, the private one that this thread is in."""

    def __init__(self, cleanup, is_new=True):
        with open(_HERE) as outer:  # noqa: PTH123
            assert not is_new or _LIBC.unshare(_NEW_NETWORK) == 0, os.strerror(ctypes.get_errno())
            self._fd = os.open(_HERE, os.O_RDONLY)
            _move_to(outer.fileno())
        cleanup.callback(os.close, self._fd)
        self.path = f"/proc/{os.getpid()}/fd/{self._fd}"
        self.set("ipv6/conf/default/accept_dad", 0)
        self.ip("link set lo up")

    @contextmanager
    def entered(self):
        """For this thread, and for the sockets, threads and processes that it makes meanwhile."""
        with open(_HERE) as outer:  # noqa: PTH123
            _move_to(self._fd)
            try:
                assert Path(_HERE).stat().st_ino != _MACHINE, "this is the machine's own network"
                yield
            finally:
                _move_to(outer.fileno())

    def run(self, program, *words, **options):
        with self.entered():
            return run(needs.program(program), *words, **options).stdout

    def ip(self, *lines):
        self.run("ip", "-batch", "-", input="\n".join(lines) + "\n")

    def nft(self, script):
        return self.run("nft", script)

    def set(self, name, value):
        with self.entered():
            Path("/proc/sys/net", name).write_text(str(value))

    @contextmanager
    def policy(self, rules, hook="forward"):
        """Stands for a network plugin. These all judge a packet after its destination is translated."""
        self.nft(f"table inet plugin {{ chain judge {{ type filter hook {hook} priority 95; {rules}; }}; }}")
        try:
            yield
        finally:
            self.nft("delete table inet plugin")

    def connect(self, address, timeout=5):
        with self.entered():
            return socket.create_connection(address, timeout)


class HostDaemon(Daemon):
    def __init__(self, host, cleanup, log, program, **flags):
        words = [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
        super().__init__([needs.program(program), *words], log, None)
        self._host = host
        cleanup.callback(self.stop)

    def start(self):
        with self._host.entered():
            return super().start()


def _on_its_node(method):
    @wraps(method)
    def inside(self, *arguments, **options):
        with self.host.entered():
            return method(self, *arguments, **options)

    return inside


class NodeService(Service):
    def __init__(self, host, folder, pool):
        self.host = host
        super().__init__(folder, pool)

    launch, request = _on_its_node(Service.launch), _on_its_node(Service.request)
    command, connect = _on_its_node(Service.command), _on_its_node(Service.connect)

    def pods(self):
        return self.pool()["pods"]

    def wait_live(self):
        self.wait(lambda: self.pods()["state"] in ("idle", "diverting"), "the rules to be in force")
        return self


class Lan(Host):
    """The control plane's side. ``trust`` is what a pod verifies servers with."""

    def __init__(self, folder, cleanup, trust):
        super().__init__(cleanup, is_new=False)
        self.folder, self.cleanup, self.trust, self.nodes = folder, cleanup, trust, []
        self.ip(
            "link add lan type bridge",
            "address add 10.97.0.1/24 dev lan",
            "address add fd97::1/64 dev lan",
            "link set lan up",
        )

    @contextmanager
    def unplugged(self, *servers):
        """No packet reaches them, or leaves them."""
        hosts = [("ip6" if ":" in server.address.host else "ip", server.address.host) for server in servers]
        arriving = "".join(f"{ip} daddr {host} drop;" for ip, host in hosts)
        leaving = "".join(f"{ip} saddr {host} drop;" for ip, host in hosts)
        self.nft(
            f"table inet power {{ chain in {{ type filter hook prerouting priority 0; {arriving} }};"
            f" chain out {{ type filter hook output priority 0; {leaving} }}; }}"
        )
        try:
            yield
        finally:
            self.nft("delete table inet power")


class Client(Host):
    """A host that dials the Service."""

    def open(self, timeout=5):
        """A connection that is never opened again. It has been answered once."""
        connection = http.client.HTTPSConnection(*self.node.api, timeout=timeout, context=self.node.lan.trust)
        with self.entered():
            connection.connect()
        connection.auto_open = 0
        ask(connection)
        return connection

    def way(self, timeout=5):
        """Makes one call, and says who chose its server."""
        with closing(self.open(timeout)) as connection:
            return self.node.way_of(connection.sock)

    def reaches(self, timeout=5):
        """Makes one call, and says which server it reached."""
        with closing(self.open(timeout)) as connection:
            return self.node.server_of(connection.sock)

    def attempt(self, timeout=5):
        try:
            return self.way(timeout)
        except OSError as error:
            return type(error).__name__


def ask(connection):
    connection.request("GET", "/readyz/ping")
    response = connection.getresponse()
    assert (response.status, response.read())[0] == 200


def is_reset(connection, timeout=0):
    """Whether a reset reaches it, though it sends nothing."""
    poller = select.poll()
    poller.register(connection.sock, select.POLLERR)
    return bool(poller.poll(1000 * timeout))


class Node(Client):
    def __init__(self, lan, name, six=False):
        super().__init__(lan.cleanup)
        lan.nodes.append(self)
        self.lan, self.name, self.six, self.node, self.pods = lan, name, six, self, []
        self.number, self.api = len(lan.nodes), SERVICE_6 if six else SERVICE
        self.address, self.gateway = self.on_lan(10 + self.number), self.on_lan(1)
        self.pod_range = f"fd10:{self.number}::/32" if six else f"10.{self.number}.0.0/16"
        self.folder = lan.folder / name
        self.folder.mkdir()
        lan.ip(
            f"link add {name} type veth peer name eth0 netns {self.path}",
            f"link set {name} master lan up",
            f"route add {self.pod_range} via {self.address}",
        )
        self.set("ipv6/conf/all/forwarding" if six else "ipv4/ip_forward", 1)
        self.ip(
            f"address add {self.address}/{self.link_length} dev eth0",
            "link set eth0 up",
            f"route add default via {self.gateway}",
            "link add cni0 type bridge",
            f"address add {self.pod_address(0, 1)}/{self.link_length} dev cni0",
            "link set cni0 up",
        )
        self.ip_word = "ip6" if six else "ip"
        self.watch_ways()

    @property
    def clients(self):
        return self.bridged, self.routed, self

    @property
    def link_length(self):
        return 64 if self.six else 24

    def on_lan(self, host):
        return f"fd97::{host}" if self.six else f"10.97.0.{host}"

    def pod_address(self, link, host):
        return f"fd10:{self.number}:1:{link + 1}::{host}" if self.six else f"10.{self.number}.{link}.{host}"

    def watch_ways(self):
        """A NAT chain between ours and kube-proxy's marks the connections that we have left to it."""
        for hook in ("prerouting", "output"):
            chain = f"chain {hook} {{ type nat hook {hook} priority -105; ct mark set {_LEFT_ALONE}; }}"
            self.nft(f"table inet witness {{ {chain}; }}")

    def tracked(self, sock):
        """The kernel's own line about that connection."""
        with self.entered():
            lines = Path("/proc/thread-self/net/nf_conntrack").read_text().splitlines()
        ports = f"sport={sock.getsockname()[1]} dport={sock.getpeername()[1]} "
        return next(line for line in lines if ports in line and "ESTABLISHED" in line)

    def way_of(self, sock):
        """Who chose its server: by the kernel's word, and not by anything that lbservice says."""
        return KUBE_PROXY if f"mark={_LEFT_ALONE} " in self.tracked(sock) else US

    def server_of(self, sock):
        reached = ip_address(re.findall(r"src=(\S+)", self.tracked(sock))[1])
        return next(server for server in self.servers if ip_address(server.address.host) == reached)

    def ways(self):
        return {client.attempt() for client in self.clients}

    def wait_steered(self, timeout=30):
        """kube-proxy gets the first connection from each range of addresses."""
        self.lbservice.wait(lambda: self.ways() == {US}, f"{self.name} to steer", timeout=timeout)

    def has_table(self):
        return "lbservice" in self.nft("list tables")

    def service(self, **pool):
        self.lbservice = NodeService(self, self.folder / "service", {"pods": True, **pool})
        self.lan.cleanup.callback(self.lbservice.stop)
        return self.lbservice

    def kube_proxy(self, mode, kubeconfig, **flags):
        """Not yet started. The zeros keep it from changing settings that the whole machine shares."""
        self.proxy = HostDaemon(
            self,
            self.lan.cleanup,
            self.folder / "kube-proxy.log",
            "kube-proxy",
            kubeconfig=kubeconfig,
            proxy_mode=mode,
            hostname_override=self.name,
            cluster_cidr=self.pod_range,
            conntrack_max_per_core=0,
            conntrack_tcp_timeout_established=0,
            conntrack_tcp_timeout_close_wait=0,
            oom_score_adj=0,
            **flags,
        )
        needs.program("nft" if mode == "nftables" else "iptables")
        return self.proxy

    def wait_kube_proxy(self, *servers):
        def has_rules():
            if "--proxy-mode=iptables" in self.proxy.words:
                rules = self.run("iptables-save")
            else:
                tables = self.nft("list tables")
                family = self.ip_word
                rules = (
                    self.nft(f"list table {family} kube-proxy") if f"{family} kube-proxy" in tables else ""
                )
            return all(server.address.host in rules for server in servers)

        wait_for(has_rules, "kube-proxy's rules", 60, self.proxy.log.read_text)


class Pod(Client):
    def __init__(self, node, bridged):
        super().__init__(node.lan.cleanup)
        node.pods.append(self)
        self.node, link = node, f"pod{len(node.pods)}"
        self.address = node.pod_address(0 if bridged else 1, 1 + len(node.pods))
        node.ip(f"link add {link} type veth peer name eth0 netns {self.path}", f"link set {link} up")
        self.ip("link set eth0 up")
        if bridged:
            node.ip(f"link set {link} master cni0")
            self.ip(
                f"address add {self.address}/{node.link_length} dev eth0",
                f"route add default via {node.pod_address(0, 1)}",
            )
            return
        # As Calico's: the node's end has no address, and the gateway is one that nobody has.
        mac, gateway = "ee:ee:ee:ee:ee:ee", "fe80::1" if node.six else "169.254.1.1"
        node.ip(f"link set {link} address {mac}", f"route add {self.address} dev {link}")
        self.ip(
            f"address add {self.address} dev eth0",
            f"neighbour add {gateway} lladdr {mac} dev eth0",
            f"route add default via {gateway} dev eth0 onlink",
        )


class Plane:
    """Real API servers that nodes can reach. Their etcd has an address of its own, which gets no faults."""

    def __init__(self, cluster, cleanup, hosts, hosts_6=(), names=(), **flags):
        self.cluster, self._cleanup = cluster, cleanup
        names = ("kubernetes", "10.99.0.1", SERVICE.host, SERVICE_6.host, *hosts, *hosts_6, *names)
        cluster.serving = cluster.pki.issue(*names)
        self.lan = Lan(cluster.folder, cleanup, cluster.pki.trusting())
        self.lan.trust.load_cert_chain(cluster.admin)
        self.lan.ip(*(f"address add {host} dev lo" for host in hosts_6))
        cluster.api_servers()
        six = {"service_cluster_ip_range": "fd98::/112", "etcd_prefix": "/six"}
        self.servers, self.servers_6 = side_by_side(
            lambda start: cluster.api_servers(*start[0], **start[1], **flags), [(hosts, {}), (hosts_6, six)]
        )

    def call(self, server, method, path, body=None):
        connection = http.client.HTTPSConnection(*server.address, timeout=20, context=self.lan.trust)
        with closing(connection):
            connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    @contextmanager
    def frozen(self, *servers):
        for server in servers:
            server.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for server in servers:
                server.process.send_signal(signal.SIGCONT)

    def node(self, name, mode, six=False, proxy_flags=None, **pool):
        """With a pod on each kind of link. Neither kube-proxy nor lbservice is started."""
        node, servers = Node(self.lan, name, six), self.servers_6 if six else self.servers
        status = {
            "addresses": [{"type": "InternalIP", "address": node.address}],
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        made = self.call(servers[0], "POST", "/api/v1/nodes", {"metadata": {"name": name}, "status": status})
        assert made[0] == 201, made
        node.servers, node.bridged, node.routed = servers, Pod(node, bridged=True), Pod(node, bridged=False)
        proxy_config = self.cluster.kubeconfig(f"{name}-proxy.conf", servers[-1], self.cluster.admin)
        node.kube_proxy(mode, proxy_config, **proxy_flags or {})
        kubelet = self.cluster.pki.issue_raw(f"system:node:{name}", "system:nodes")
        node.service(kubeconfig=self.cluster.kubeconfig(f"{name}.conf", servers[0], kubelet), **pool)
        node.pod_config = self.cluster.kubeconfig(f"{name}-pod.conf", node.api, self.cluster.admin)
        return node

    def scheduler(self, pod):
        """A real controller in that pod. It exits if it loses its Lease."""
        node = pod.node
        return HostDaemon(
            pod,
            self._cleanup,
            node.folder / "scheduler.log",
            "kube-scheduler",
            kubeconfig=node.pod_config,
            leader_elect_resource_name=node.name,
            secure_port=0,
        )

    def lease_of(self, node):
        return f"/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/{node.name}"

    def renewal(self, node, server):
        """When the Lease of that node's scheduler was last renewed."""
        return self.call(server, "GET", self.lease_of(node))[1].get("spec", {}).get("renewTime")


def kubectl_in(pod, timeout=5):
    """One real call, which must succeed."""
    node = pod.node
    flags = [f"--kubeconfig={node.pod_config}", f"--request-timeout={timeout}s"]
    try:
        pod.run(
            "kubectl", *flags, "get", "--raw", "/version", env=environment(node.folder), timeout=timeout + 5
        )
    except subprocess.TimeoutExpired:
        raise AssertionError("kubectl did not return") from None
