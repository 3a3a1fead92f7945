"""Programs that dial the cluster's central HAProxy, on a node without lbservice and on one that steers it."""

import pytest

from lbservice.base.address import Address
from tests.support import needs
from tests.support.cluster import HOSTS, Cluster, Daemon
from tests.support.pods import Plane, side_by_side
from tests.support.service import environment
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster

ENDPOINT = Address(HOSTS[4], 6443)
SERVICES = "/api/v1/namespaces/default/services"


def start_haproxy(plane, cleanup):
    config = plane.cluster.folder / "haproxy.cfg"
    servers = "".join(f" server {server.address.host} {server}\n" for server in plane.servers)
    timeouts = " timeout connect 5s\n timeout client 1h\n timeout server 1h\n"
    config.write_text(f"global\n maxconn 100\nlisten api\n mode tcp\n bind {ENDPOINT}\n{timeouts}{servers}")
    words = [needs.program("haproxy"), "-db", "-f", config]
    haproxy = Daemon(words, plane.cluster.folder / "haproxy.log", ENDPOINT).start()
    cleanup.callback(haproxy.stop)
    plane.cluster.wait_ready(haproxy)
    return haproxy


def make_node(plane, name):
    """kube-proxy, and the kubelet's kubeconfig, know only the central HAProxy."""
    cluster, node = plane.cluster, plane.node(name, "nftables", pods=False, steer=[ENDPOINT])
    node.kube_proxy("nftables", cluster.kubeconfig(f"{name}-proxy.conf", ENDPOINT, cluster.admin))
    node.kubelet_config = cluster.kubeconfig(
        f"{name}.conf", ENDPOINT, cluster.pki.issue_raw(f"system:node:{name}", "system:nodes")
    )
    node.proxy.start()
    node.wait_kube_proxy(*plane.servers)
    return node


def kubelet_is_heard(node):
    words = [
        f"--kubeconfig={node.kubelet_config}",
        "--request-timeout=20s",
        "get",
        "--raw",
        f"/api/v1/nodes/{node.name}",
    ]
    try:
        return node.name in node.run("kubectl", *words, env=environment(node.folder))
    except AssertionError:
        return False


def test_kube_proxy_and_an_unadopted_kubelet_outlive_the_central_haproxy(tmp_path, network, cleanup):
    plane = Plane(Cluster(tmp_path, network, cleanup), cleanup, HOSTS[1:3], names=[ENDPOINT.host])
    haproxy = start_haproxy(plane, cleanup)
    nodes = alone, ours = [make_node(plane, name) for name in ("alone", "ours")]
    service = ours.lbservice.start().wait_good(*plane.servers, timeout=60)
    service.wait_log(f"Steering {ENDPOINT} to")
    assert side_by_side(kubelet_is_heard, nodes) == [True, True]

    haproxy.stop()
    assert side_by_side(kubelet_is_heard, nodes) == [False, True]
    late = {"metadata": {"name": "late"}, "spec": {"clusterIP": "10.98.0.77", "ports": [{"port": 80}]}}
    assert plane.call(plane.servers[0], "POST", SERVICES, late)[0] == 201
    wait_for(lambda: "10.98.0.77" in ours.nft("list table ip kube-proxy"), "kube-proxy to sync", 90)
    assert "10.98.0.77" not in alone.nft("list table ip kube-proxy")

    # lbservice's own checks still reach the HAProxy, which is its default server.
    service.wait(lambda: service.server(ENDPOINT)["last_check"]["detail"] == "connection refused")
    service.wait(lambda: service.pool()["steer"][0]["connections"] >= 1)
