"""How open connections are counted and closed. The process and the kernel are real."""

import signal
import socket
import time
from contextlib import closing

import pytest

from lbservice.base.address import Address
from tests.support.pod_scene import stand_in_for_kube_proxy, start
from tests.support.pods import SERVICE, ask, is_reset
from tests.support.released import unpack_release
from tests.support.servers import Repeating


def hold(node, cleanup):
    return [cleanup.enter_context(closing(client.open())) for client in node.clients]


def wait_flows(service, server, count):
    service.wait(lambda: service.server(server)["pod_connections"] == count, f"{count} flows on {server}")


def test_every_view_counts_them_beside_the_relayed_connections(node, cleanup):
    service, first = start(node), node.servers[0]
    connections = [*hold(node, cleanup), cleanup.enter_context(closing(node.bridged.open()))]
    cleanup.enter_context(service.connect())
    service.wait(lambda: (service.server(first)["connections"], service.pods()["connections"]) == (5, 4))
    assert service.pods()["busiest"][0] == {"address": node.bridged.address, "connections": 2}
    metrics = service.request("GET", "/metrics").text
    assert f'lbservice_pod_connections{{name="api",server="{first}"}} 4.0' in metrics
    assert 'lbservice_pods_diverting{name="api"} 1.0' in metrics
    assert f"<code>{node.bridged.address}</code> (2)" in service.request("GET", "/").text
    assert f"pods: steering {SERVICE}: 4 connections from 3" in service.command("status").stdout
    listed = {row["client"]: row for row in service.get("/api/pools/api/connections")["connections"]}
    for client in (str(Address(*each.sock.getsockname())) for each in connections):
        (row,) = service.get(f"/api/pools/api/connections?client={client}")["connections"]
        assert (row["server"], row["relayed"], row["sent"]) == (str(first), False, None)
        assert len(listed) == 5 and 0 <= listed[client]["idle"] < 65
    assert "5 connections" in service.command("drain", first, "--dry-run").stdout
    for connection in connections:
        connection.close()
    wait_flows(service, first, 0)
    assert service.pods()["accepted"] == sum(len(server.seen("/readyz/ping")) for server in node.servers)


def test_our_own_checks_of_the_service_are_not_counted(node):
    node.settings["default"] = SERVICE
    service = start(node)
    service.wait_checks(SERVICE, 2)
    service.wait(lambda: not service.pods()["connections"])


@pytest.mark.parametrize(("six", "masquerades"), [(False, False), (False, True), (True, False), (True, True)])
def test_silent_connections_are_freed_from_a_server_that_lost_power(scene, cleanup, six, masquerades):
    node = scene.node(six=six)
    stand_in_for_kube_proxy(node, masquerades)
    service, (first, second) = start(node), node.servers
    connections = hold(node, cleanup)
    wait_flows(service, first, 3)
    with node.lan.unplugged(first):
        assert all(is_reset(connection, 20) for connection in connections)
        assert node.routed.reaches() is second
        service.wait(lambda: service.pool()["last_incident"]["of_pods"]["closed"] == 3)
    assert (service.pool()["last_incident"]["closed"], service.server(first)["connections"]) == (3, 0)


def test_a_server_on_the_node_itself_is_served_alike(scene, node, cleanup):
    with node.entered():
        local = scene.serve(node.address)
    node.servers.insert(0, local)
    node.settings |= {"servers": node.servers, "prefer": [local]}
    service, connections = start(node), hold(node, cleanup)
    wait_flows(service, local, 3)
    assert service.command("drain", local, "--timeout", "0", "--wait").returncode == 0
    assert all(is_reset(connection, 20) for connection in connections)


def test_a_failing_server_that_still_sends_keeps_its_flows_for_the_grace(node):
    service, first = start(node), node.servers[0]
    with closing(node.routed.open()) as busy:
        with Repeating(lambda: ask(busy), pause=0.2) as requests:
            first.check_gate.clear()
            service.wait_state(first, "FAILED", timeout=30)
            answered = len(requests.results)
            # Longer than a silent server would keep it.
            service.wait(lambda: len(requests.results) > answered + 16 or requests.errors)
        assert not requests.errors
        assert is_reset(busy, 20)


def test_connections_that_a_dying_server_ends_count_as_lost(node, cleanup):
    service, first = start(node), node.servers[0]
    hold(node, cleanup)
    wait_flows(service, first, 3)
    # A server that ends a brand-new connection has most likely finished with it.
    service.wait(lambda: "elements" not in node.nft("list set inet lbservice changed4"))
    first.stop()
    service.wait(lambda: (service.pool()["last_incident"] or {}).get("of_pods", {}).get("lost") == 3)


def test_a_confirmed_drain_leaves_none_even_of_those_from_before_the_start(node, cleanup):
    connections, last = hold(node, cleanup), node.servers[-1]
    service = start(node)
    wait_flows(service, last, 3)
    assert service.command("drain", last, "--timeout", "0", "--wait").returncode == 0
    served = len(last.seen("/readyz/ping"))
    for connection in connections:
        with pytest.raises(OSError):
            ask(connection)
    assert len(last.seen("/readyz/ping")) == served and service.closings(last)[0][0] == "drain"


def test_a_flow_that_reaches_a_drained_server_while_we_are_away_is_closed_afterwards(node):
    service, last = start(node), node.servers[-1]
    service.act(last, "drain", timeout=0)
    service.process.send_signal(signal.SIGSTOP)
    service.wait(lambda: node.routed.reaches() is last)
    with closing(node.routed.open()) as stray:
        service.process.send_signal(signal.SIGCONT)
        assert is_reset(stray, 20)


def test_a_drain_lets_a_request_in_flight_finish(node):
    service, first = start(node), node.servers[0]

    def answer_after_the_deadline(request):
        service.act(first, "drain", timeout=0)
        # The request must outlast the deadline.
        time.sleep(1.5)
        request.reply(200, "ok")

    with closing(node.routed.open()) as connection:
        wait_flows(service, first, 1)
        first.routes["/readyz/ping"] = answer_after_the_deadline
        ask(connection)
        assert is_reset(connection, 20)


def test_the_port_of_a_closed_flow_can_be_used_again(node):
    service, first = start(node), node.servers[0]
    with closing(node.routed.open()) as connection:
        port = connection.sock.getsockname()[1]
        wait_flows(service, first, 1)
        service.act(first, "drain", timeout=0)
        assert is_reset(connection, 20)
    with node.routed.entered(), socket.create_connection(SERVICE, 20, ("", port)) as again:
        secured = node.lan.trust.wrap_socket(again, server_hostname=SERVICE.host)
    with secured:
        assert node.server_of(secured) is node.servers[1]


def test_a_handover_keeps_them_and_counts_each_once(node, cleanup):
    service, first = start(node), node.servers[0]
    connections = hold(node, cleanup)
    with Repeating(node.routed.way) as calls:
        service.take_over().wait_live()
    assert not calls.errors
    service.wait(lambda: (service.server(first)["connections"], service.pods()["connections"]) == (3, 3))
    for connection in connections:
        ask(connection)
    node.wait_steered()
    assert not service.pool()["warnings"]


def test_an_upgrade_from_the_release_that_relayed_pods_keeps_their_connections(node, tmp_path):
    service = node.lbservice.start(env=unpack_release(tmp_path / "released", "0.3.0")).wait_live()
    with closing(node.routed.open()) as relayed:
        service.wait(lambda: service.pods()["connections"] == 1)
        service.take_over()
        node.wait_steered()
        ask(relayed)
    assert "redirect" not in node.nft("list ruleset") and "17445" not in node.run("ss", "-Htln")
