"""Where new connections go. The process and the kernel are real."""

import signal
import socket
from contextlib import closing

import pytest

from lbservice.base.address import Address
from tests.support import needs
from tests.support.pod_scene import SERVICE_PATH, described, stand_in_for_kube_proxy, start
from tests.support.pods import KUBE_PROXY, SERVICE, US, NodeService, ask
from tests.support.servers import Repeating
from tests.support.service import TWISTD
from tests.support.waiting import wait_for


def seen_as(client, server):
    """The address that the server takes that client to have."""
    assert client.reaches() is server
    return server.seen("/readyz/ping")[-1][2][0]


@pytest.mark.parametrize("six", [False, True])
def test_pods_and_the_host_go_to_the_chosen_server_under_their_own_addresses(scene, six):
    node = scene.node(six=six)
    service, (first, second) = start(node), node.servers
    assert [seen_as(client, first) for client in node.clients] == [client.address for client in node.clients]
    assert service.pods()["state"] == "diverting" and not service.pool()["warnings"]
    service.act(first, "drain")
    service.wait(lambda: node.routed.reaches() is second)
    assert node.ways() == {US}


def test_under_spread_every_server_gets_some(scene):
    node = scene.node(policy="spread", prefer=None)
    start(node)
    reached = set()
    wait_for(lambda: reached.add(node.routed.reaches()) or len(reached) == 2)
    assert node.ways() == {US}


def test_a_source_is_masqueraded_only_if_kube_proxy_does_so(node):
    stand_in_for_kube_proxy(node, masquerades=True)
    # It leaves the bridge's pods as they are, as it does those in the cluster's own range.
    node.nft(f"insert rule ip proxy leaving ip saddr {node.bridged.address} accept")
    start(node)
    assert seen_as(node.routed, node.servers[0]) == node.address
    assert seen_as(node.bridged, node.servers[0]) == node.bridged.address


def test_masquerading_that_begins_later_costs_no_call(node):
    start(node)
    stand_in_for_kube_proxy(node, masquerades=True)
    node.lan.ip(f"route replace blackhole {node.pod_range}")
    assert node.routed.way(timeout=20) == KUBE_PROXY
    node.lbservice.wait(lambda: node.routed.way(timeout=20) == US)
    assert seen_as(node.routed, node.servers[0]) == node.address


def test_when_steering_does_not_work_it_stops_and_says_why(node):
    service = start(node)

    def has_stopped():
        assert node.routed.attempt(timeout=20) == KUBE_PROXY
        return service.pods()["state"] == "off"

    # Only the node's own checks get through to the chosen server.
    with node.lan.policy(f"ip saddr {node.pod_range} ip daddr {node.servers[0].address.host} drop", "input"):
        service.wait(has_stopped, timeout=60)
        service.wait_warning("steered connections got no answer from a good server")
        assert node.bridged.way(timeout=20) == KUBE_PROXY


@pytest.mark.parametrize("verdict", ["drop", "reject with tcp reset"])
def test_a_pod_that_may_reach_only_another_server_is_left_to_kube_proxy(node, verdict):
    service, forbidden = start(node), node.servers[0].address.host
    with node.policy(f"ip saddr {node.routed.address} ip daddr {forbidden} meta l4proto tcp {verdict}"):
        service.wait(lambda: node.routed.attempt(timeout=20) == KUBE_PROXY)
        assert node.bridged.way() == US
    node.wait_steered()


def test_a_syn_that_a_dead_server_leaves_unanswered_is_steered_afresh(node):
    node.settings["check"] = {"ca": node.settings["check"]["ca"]}
    start(node)
    with node.lan.unplugged(node.servers[0]), closing(node.routed.open(timeout=20)) as connection:
        assert (node.server_of(connection.sock), node.way_of(connection.sock)) == (node.servers[1], US)


def test_excepted_pods_are_neither_steered_nor_counted(node, cleanup):
    service = start(node)
    for client in (node.bridged, node.routed):
        cleanup.callback(client.open().close)
    service.wait(lambda: service.pods()["connections"] == 2)
    node.settings["pods_except"] = [f"{node.routed.address}/32", "fd00::/8"]
    assert service.reload().status == 200
    service.wait(lambda: service.pods()["busiest"] == [{"address": node.bridged.address, "connections": 1}])
    assert (node.routed.way(), node.bridged.way()) == (KUBE_PROXY, US)


def test_with_no_good_server_kube_proxy_chooses(node):
    service = start(node)
    for server in node.servers:
        server.routes["/readyz"] = (500, "no etcd")
    service.wait(lambda: service.pods()["state"] == "paused" and node.ways() == {KUBE_PROXY})
    assert "left to kube-proxy, since no server is good" in service.pods()["summary"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM])
def test_steering_ends_with_the_process_and_no_connection_does(node, how):
    service = start(node)
    with closing(node.bridged.open()) as old, Repeating(node.routed.way) as calls:
        service.process.send_signal(how)
        wait_for(lambda: node.ways() == {KUBE_PROXY})
        ask(old)
    assert not calls.errors
    if how == signal.SIGTERM:
        service.process.wait(20)
        assert not node.has_table()


def test_turning_it_off_removes_the_table_also_after_a_crash(node):
    service = start(node)
    node.settings["pods"] = False
    assert service.reload().status == 200
    wait_for(lambda: not node.has_table())
    assert service.pods() is None and not any(server["connections"] for server in service.pool()["servers"])

    node.settings["pods"] = True
    service.reload()
    node.wait_steered()
    # Once a change is acknowledged, all that came before it is stored.
    service.act(node.servers[1], "drain")
    node.settings["pods"] = False
    service.restart(signal.SIGKILL)
    wait_for(lambda: not node.has_table())


@pytest.mark.parametrize("damage", ["flush chain {} steer_pods", "flush table {}", "delete table {}"])
def test_rules_that_are_removed_are_put_back(node, damage):
    service = start(node)
    node.nft(damage.format("inet lbservice"))
    service.wait_log("being put back")
    node.wait_steered()


@pytest.mark.parametrize("nft", ["nft", str(needs.ROOT / ".tools/debian-13/bin/nft")], ids=["old", "new"])
def test_nft_can_save_the_ruleset_and_load_it_again(scene, nft):
    node = scene.node(steer=["10.99.0.100:6443", "[fd99::100]:6443"], policy="spread", prefer=None)
    stand_in_for_kube_proxy(node, masquerades=True)
    start(node)
    saved = node.run(nft, "list", "table", "inet", "lbservice")
    assert f"dnat ip to {node.servers[0]}" in saved
    node.run(nft, "--check", "--file", "-", input=f"flush ruleset\n{saved}")


def serves_as_before(node, warning):
    service = node.lbservice
    service.wait_good(*node.settings["servers"]).wait_warning(warning)
    assert service.pods()["state"] == "off" and service.pool()["status"] == "ok"
    assert node.ways() == node.ways() == {KUBE_PROXY}
    assert service.log.count("pods are left to kube-proxy") == 1


@pytest.mark.parametrize("capability", ["net_admin", "net_raw"])
def test_without_a_privilege_it_says_what_to_add(node, capability):
    # In a pod, the Service is the default server. Its checks must not need the privilege.
    node.settings["default"] = SERVICE
    node.lbservice.start(runner=[needs.program("setpriv"), f"--bounding-set=-{capability}", *TWISTD])
    serves_as_before(node, "grant CAP_NET_ADMIN and CAP_NET_RAW")
    node.lbservice.wait_checks(SERVICE, 1)
    assert not node.has_table() and not node.lbservice.server(SERVICE)["failing"]


def test_a_front_door_with_a_certificate_of_its_own_gets_no_pod(scene, node):
    node.settings |= {"servers": [scene.server("10.99.0.9", "door.example")], "prefer": None}
    node.lbservice.start()
    serves_as_before(node, f"no good server has a certificate for {SERVICE.host}")


def test_servers_that_kube_proxy_does_not_know_get_no_pod(node):
    node.settings["servers"] = node.servers[:1]
    node.lbservice.start().wait_live()
    node.routed.way()
    node.lbservice.wait_warning(f"kube-proxy sends them to {node.servers[1]}")
    assert node.ways() == {KUBE_PROXY}


@pytest.mark.parametrize(
    ("answer", "warning"),
    [
        ((403, "forbidden"), "credentials that may get the Service"),
        ((200, "<html>"), "its answer is not understood"),
        (described("10.98.0.1; flush ruleset"), "is not an IP address"),
    ],
)
def test_a_service_that_cannot_be_read_is_explained(node, answer, warning):
    for server in node.servers:
        server.routes[SERVICE_PATH] = answer
    node.lbservice.start()
    serves_as_before(node, warning)


def test_a_second_process_leaves_the_table_to_the_first(node, cleanup):
    start(node)
    second = NodeService(
        node, node.folder / "second", {**node.settings, "listen": Address("127.0.0.1", 1001)}
    )
    cleanup.callback(second.stop)
    second.start().wait_warning("another pool or process steers on this node")
    second.stop()
    assert node.ways() == {US} and "being put back" not in node.lbservice.log


def test_a_flood_from_one_pod_fails_no_call_of_another(node):
    service = start(node)
    with closing(node.routed.open()) as kept, Repeating(node.routed.way) as other:
        with node.policy(f"ip saddr {node.bridged.address} drop"), node.bridged.entered():
            for _ in range(20_000):
                with socket.socket() as sock:
                    sock.setblocking(False)
                    sock.connect_ex(node.api)
        ask(kept)
    assert not other.errors and all(server["good"] for server in service.pool()["servers"])
    node.wait_steered()
    service.wait(lambda: service.pods()["connections"] == 0)
