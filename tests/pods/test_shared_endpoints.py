"""The setting `steer`, on a node that has no kube-proxy."""

import json
from contextlib import closing

import pytest

from lbservice.base.address import Address
from tests.support.pods import SERVICE, ask, is_reset

HOST = "10.99.0.100"


@pytest.fixture
def node(scene):
    """Its clients dial the endpoint. A server stands there for the central balancer."""
    servers = [scene.server(host, SERVICE.host, HOST) for host in ("10.99.0.2", "10.99.0.3")]
    node = scene.node(servers, pods=False)
    node.balancer = scene.server(HOST)
    node.api, node.settings["steer"] = node.balancer.address, [node.balancer]
    node.servers = [*servers, node.balancer]
    node.nft("delete table ip proxy")
    return node


def start(node):
    service = node.lbservice.start()
    service.wait(lambda: node.reaches() is node.servers[0])
    return service


def test_the_host_and_pods_are_steered_counted_and_freed(node, cleanup):
    service, (first, second, _) = start(node), node.servers
    connections = [cleanup.enter_context(closing(client.open())) for client in node.clients]
    assert {node.server_of(connection.sock) for connection in connections} == {first}
    service.wait(lambda: service.pool()["steer"][0]["connections"] == 3)
    assert service.pods() is None and f"{node.api}: steered, with 3" in service.command("status").stdout
    assert "steered, with 3" in service.request("GET", "/").text
    with node.lan.unplugged(first):
        assert all(is_reset(connection, 20) for connection in connections)
        assert node.reaches() is second


def test_connections_outlast_its_start_and_its_stop(node):
    with closing(node.open()) as earlier:
        service = start(node)
        with closing(node.open()) as steered:
            service.wait(lambda: service.pool()["steer"][0]["connections"] == 1)
            service.stop()
            service.wait(lambda: node.reaches() is node.balancer)
            # No other table may keep address translation going.
            node.nft("delete table inet witness")
            ask(steered)
        ask(earlier)


def test_with_no_good_server_the_endpoint_itself_is_reached(node):
    node.settings["default"] = node.balancer
    service = start(node)
    for server in node.servers[:2]:
        server.routes["/readyz"] = (500, "no etcd")
    service.wait(lambda: node.reaches() is node.balancer)
    assert service.pool()["steer"][0]["summary"] == "not steered, since no server is good"


def test_a_server_whose_certificate_lacks_the_name_is_passed_over(scene, node):
    stranger = scene.server("10.99.0.4")
    node.settings |= {"servers": [stranger, node.servers[0]], "prefer": [stranger]}
    service = start(node)
    service.set_servers(stranger)
    service.wait_warning(f"{node.api} is not steered, since no good server has a certificate for {HOST}")
    service.wait(lambda: node.reaches() is node.balancer)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"steer": ["localhost:6443"]}, "it is a loopback or link-local address"),
        ({"steer": ["[fd99::100]:6443"]}, "no good server has a certificate for fd99::100"),
        ({"check": {"type": "tcp"}}, "the checks do not speak TLS"),
        ({"check": {"type": "tcp"}, "proxy_protocol": "v2"}, "the servers expect a PROXY header"),
    ],
)
def test_what_cannot_be_steered_is_explained(node, settings, warning):
    node.settings |= settings
    node.lbservice.start().wait_warning(warning)
    assert node.reaches() is node.balancer and not node.lbservice.pool()["steer"][0]["is_steered"]


def test_each_endpoint_is_warned_of_once_though_another_needs_the_same_remedy(node):
    endpoints = node.settings["steer"] = ["127.0.0.1:6443"]
    service = node.lbservice.start()
    service.wait_log(f"{endpoints[0]} is not steered")
    endpoints.append("127.0.0.2:6443")
    assert service.reload().status == 200
    service.wait_log(f"{endpoints[1]} is not steered")
    assert [service.log.count(f"{endpoint} is not steered") for endpoint in endpoints] == [1, 1]


def test_doctor_checks_the_certificate(node):
    node.settings["steer"].append(Address("10.99.0.101", 6443))
    findings = json.loads(start(node).command("doctor", "--json").stdout)["reports"][0]["findings"]
    assert [finding["verdict"] for finding in findings if finding["step"] == "steer"] == ["ok", "problem"]
