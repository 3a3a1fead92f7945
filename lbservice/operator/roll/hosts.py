"""What works on an API server's host, as far as the operator's machine can see.

The nodes check only the API server. It can be ready while its host's kubelet, scheduler or etcd member is
dead, so a roll looks for these signs of life itself. A sign is a word, which the roll's record can store.
"""

import socket
import ssl
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from lbservice.base.address import as_ip, parse_address
from lbservice.base.errors import Unavailable
from lbservice.operator.client import ApiClient, ApiRefused
from lbservice.operator.mirror import Mirror
from lbservice.operator.objects import NODES, SYSTEM_PODS, NodeObject, read_node, read_pod

READYZ, NODE, ETCD_PORT = "readyz", "node", "etcd port"
# The sign of a control-plane pod is this, followed by its component: "pod kube-scheduler".
_POD = "pod "
_ETCD_POD = f"{_POD}etcd"
_ETCD_CLIENT_PORT = 2379
_ETCD_TIMEOUT = 2.0


def lack_of(sign: str, server: str) -> str:
    """The sentence for a sign that is missing."""
    host = parse_address(server).host
    if sign.startswith(_POD):
        return f"the {sign.removeprefix(_POD)} pod on {host} is not Ready"
    sentences = {
        READYZ: f"{server} does not answer that it is ready",
        NODE: f"the Node of {host} is not Ready",
        ETCD_PORT: f"etcd does not answer on port {_ETCD_CLIENT_PORT} of {host}",
    }
    return sentences.get(sign, f"{sign} does not work on {host}")


def etcd_answers(host: str, port: int = _ETCD_CLIENT_PORT) -> bool:
    """Whether the port reacts to a TLS hello. Even a rejection shows life, so no credentials are needed.

    To connect is not enough: a member that is frozen, or cannot join its cluster, listens but never answers.
    """
    try:
        connection = socket.create_connection((host, port), _ETCD_TIMEOUT)
    except OSError:
        return False
    anyone = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anyone.check_hostname, anyone.verify_mode = False, ssl.CERT_NONE
    try:
        with connection, anyone.wrap_socket(connection):
            return True
    except OSError as error:
        return not isinstance(error, TimeoutError)


class Hosts:
    """It follows every Node, since ``--selector`` often leaves the control plane's out."""

    def __init__(self, client: ApiClient, warn: Callable[[str], None]) -> None:
        self._client = client
        self._warn = warn
        self._nodes = Mirror(client, NODES, {}, read_node)
        self._forbidden: set[str] = set()
        self._had_etcd: set[str] = set()
        if self._load(self._nodes, "Nodes"):
            self._nodes.follow()

    def node_of(self, server: str) -> NodeObject | None:
        names = {host := parse_address(server).host}
        if not as_ip(host):
            with suppress(OSError):
                names |= {str(found[4][0]) for found in socket.getaddrinfo(host, None)}
        nodes = (self._nodes.items or {}).values()
        matching = [node for node in nodes if not names.isdisjoint((node.name, *node.addresses))]
        # A Node that was replaced may linger, with the address that its successor has now.
        return max(matching, key=lambda node: node.ready, default=None)

    def signs(self, server: str, among: Collection[str] | None = None) -> set[str]:
        """The signs of life that the host shows. With ``among``, no time is spent on looking for others."""
        address, node = parse_address(server), self.node_of(server)
        tests: dict[str, Callable[[], bool]] = {
            READYZ: lambda: self._client.why_not_ready(address) is None,
            NODE: lambda: node is not None and node.ready,
            ETCD_PORT: lambda: etcd_answers(address.host),
        }
        found = {sign for sign, works in tests.items() if (among is None or sign in among) and works()}
        if among is None or any(sign.startswith(_POD) for sign in among):
            found |= {sign for sign, is_ready in self._pods(node).items() if is_ready}
        return found

    def without_etcd(self, server: str, servers: Collection[str]) -> list[str]:
        """Those of ``servers`` whose etcd member is down, if a restart of ``server`` would stop another.

        A port that does not answer may never have had a member. It is taken to have had one if it answered
        earlier in this run, or if an even number of hosts answer, since an etcd has an odd number of members.
        """
        hosts = {other: parse_address(other).host for other in {server, *servers}}
        answering = set(filter(etcd_answers, set(hosts.values())))
        pods = {other: self._pods(self.node_of(other)).get(_ETCD_POD) for other in hosts}
        self._had_etcd |= answering
        if hosts[server] not in answering and not pods[server]:
            return []
        lacks_a_member = bool(answering) and len(answering) % 2 == 0
        silent = (set(hosts.values()) if lacks_a_member else self._had_etcd) - answering
        return [other for other in servers if hosts[other] in silent or pods[other] is False]

    def _pods(self, node: NodeObject | None) -> dict[str, bool]:
        """The signs of the Node's control-plane pods, each with whether the pod is Ready."""
        if node is None:
            return {}
        pods = Mirror(self._client, SYSTEM_PODS, {"fieldSelector": f"spec.nodeName={node.name}"}, read_pod)
        self._load(pods, "pods")
        # Of two pods of one component, a Ready one comes last, and so counts.
        ordered = sorted((pods.items or {}).values(), key=lambda pod: pod.ready)
        return {f"{_POD}{pod.component}": pod.ready for pod in ordered if pod.is_control_plane}

    def _load(self, mirror: Mirror[Any], what: str) -> bool:
        """Whether these credentials may read it. If not, the roll warns once and goes on without it."""
        try:
            mirror.load()
        except ApiRefused as error:
            if error.status != 403:
                raise Unavailable(f"cannot read the {what}: {error}") from None
            if what not in self._forbidden:
                self._forbidden.add(what)
                self._warn(f"cannot wait for the hosts' {what}; apply deploy/fleet-rbac.yaml again. {error}")
            return False
        return True
