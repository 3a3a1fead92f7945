"""The real process and kernel, with fake API servers and one rule that stands for kube-proxy."""

import json
import multiprocessing
import os
import re
import socket
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest

from lbservice.base.address import Address
from lbservice.net.sockets import reset
from lbservice.pods.rules import PORT
from tests.support import needs
from tests.support.handover_systemd import Manager
from tests.support.pods import KUBE_PROXY, SERVICE, US, Lan, Node, NodeService, Pod, ask
from tests.support.service import QUICK, TWISTD
from tests.support.waiting import wait_for

SERVICE_PATH = "/api/v1/namespaces/default/services/kubernetes"


def described(ip=SERVICE.host):
    return 200, json.dumps({"spec": {"clusterIP": ip, "ports": [{"name": "https", "port": 443}]}})


@pytest.fixture
def make_api(network, make_server, pki):
    def make(host, *names):
        tls = pki.serving(pki.issue(host, *names))
        server = make_server(tls=tls, address=Address(network.add_host(host), 6443))
        server.routes |= {SERVICE_PATH: described(), "/readyz/ping": (200, "ok")}
        return server

    return make


@pytest.fixture
def node(make_api, tmp_path, cleanup, pki):
    api = make_api("10.99.0.2", SERVICE.host)
    node = Node(Lan(tmp_path, cleanup, pki.trusting()), "node")
    node.server, node.bridged, node.routed = api, Pod(node, bridged=True), Pod(node, bridged=False)
    for hook in ("prerouting", "output"):
        rule = f"ip daddr {SERVICE.host} tcp dport 443 dnat to {api}"
        node.nft(f"table ip proxy {{ chain {hook} {{ type nat hook {hook} priority -100; {rule}; }}; }}")
    service = node.service(servers=[api], check={"ca": pki.ca, **QUICK})
    node.settings = service.settings["pools"]["api"]
    yield node
    service.stop()
    assert "Traceback" not in service.log, service.log[-6000:]


def serves_as_before(node, warning):
    service = node.lbservice
    service.wait_warning(warning)
    assert service.pods()["state"] == "off" and service.pool()["status"] == "ok"
    assert not node.has_table() and node.bridged.way() == KUBE_PROXY
    assert str(PORT) not in node.run("ss", "-Htln")
    assert service.log.count("pods are left to kube-proxy") == 1


def test_without_the_privilege_it_says_what_to_do(node):
    node.lbservice.start(runner=[needs.program("setpriv"), "--bounding-set=-net_admin", *TWISTD])
    serves_as_before(node, "lacks CAP_NET_ADMIN; grant it")


def forget_who_reached_us(node):
    wait_for(lambda: "elements" not in node.nft("list set inet lbservice reached"))


def dial_at(moment, processor):
    os.sched_setaffinity(0, {processor})
    sock = socket.socket()
    while time.monotonic() < moment:
        pass
    sock.connect(SERVICE)
    return sock


def test_connections_that_two_processors_open_at_one_instant_are_both_diverted(node):
    node.lbservice.start().wait_live()
    processors = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    ways = []
    with node.bridged.entered(), ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as dialers:
        for microseconds in range(0, 60, 3):
            forget_who_reached_us(node)
            soon = time.monotonic() + 0.02
            for sock in dialers.map(dial_at, [soon, soon + microseconds / 1e6], processors):
                with sock:
                    ways.append(node.way_of(sock))
    assert ways == [US] * 40


@pytest.mark.parametrize("verdict", ["reject", "reject with tcp reset"])
def test_a_rejected_pod_that_tries_again_at_once_is_refused_once_at_most(node, verdict):
    node.lbservice.start().wait_live()
    rule = f"iifname != lo tcp dport {PORT} {verdict}"
    node.nft(f"table inet guard {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}")
    for pod in (node.bridged, node.routed):
        with pod.entered(), ExitStack() as stack:
            socks = [stack.enter_context(socket.socket()) for _ in range(5)]
            errors = [sock.connect_ex(SERVICE) for sock in socks]
        assert errors[1:] == [0] * 4


def test_without_nft_it_says_what_to_do(node):
    hide = f'mount --bind /dev/null {needs.program("nft")} && exec "$@"'
    node.lbservice.start(runner=[needs.program("unshare"), "--mount", "sh", "-c", hide, "sh", *TWISTD])
    serves_as_before(node, "the nft program is not installed; install nftables")


def test_an_nft_that_refuses_the_rules_leaves_nothing_behind(node, tmp_path):
    (tmp_path / "nft").write_text("#!/bin/sh\necho 'Error: no such hook' >&2\nexit 1\n")
    (tmp_path / "nft").chmod(0o755)
    node.lbservice.start(env={"PATH": str(tmp_path)})
    serves_as_before(node, "nft refused the rules (Error: no such hook)")


@pytest.mark.parametrize(
    ("answer", "warning"),
    [
        ((403, "no"), "may get the Service default/kubernetes"),
        (described("10.98.0.1 } flush ruleset"), "is not an IP address"),
    ],
)
def test_nothing_is_diverted_until_the_api_gives_an_address(node, answer, warning):
    node.server.routes[SERVICE_PATH] = answer
    node.lbservice.start()
    serves_as_before(node, warning)
    assert warning in node.lbservice.command("doctor").stdout
    node.server.routes[SERVICE_PATH] = described()
    assert not node.lbservice.wait_live().pool()["warnings"] and node.bridged.way() == US


def test_a_front_door_whose_certificate_pods_would_refuse_gets_none(node, make_api):
    node.settings["servers"] = [make_api("10.99.0.3")]
    node.lbservice.start()
    serves_as_before(node, f"no certificate for {SERVICE.host}")


def test_servers_that_fail_their_checks_end_the_diversion(node):
    service = node.lbservice.start().wait_live()
    with closing(node.bridged.open()) as old:
        node.server.routes["/readyz"] = (500, "etcd failed")
        service.wait(lambda: service.pods()["state"] == "paused")
        assert node.bridged.way() == KUBE_PROXY
        # For longer than the table keeps a connection without a signal.
        service.wait_checks(node.server, 40)
        ask(old)
    del node.server.routes["/readyz"]
    service.wait_live()
    assert node.bridged.way() == US


def test_the_hosts_own_connections_are_not_taken_to_show_that_pods_are_covered(node):
    service = node.lbservice.start().wait_live()
    assert node.way() == US
    assert service.pods()["summary"].startswith("nothing is being diverted but from the host")
    assert "may not cover pods" in service.command("drain", node.server, "--dry-run", "--force").stderr
    assert node.routed.way() == US
    assert service.pool()["drain_coverage"].startswith("A drain covers this node's pods")


def test_a_reload_excepts_pods_and_turns_it_off_and_on(node):
    service = node.lbservice.start().wait_live()
    node.settings["pods_except"] = ["10.1.0.0/24", "10.1.0.2", "fd00::/8"]
    assert service.reload().status == 200
    service.wait(lambda: node.bridged.way() == KUBE_PROXY)
    assert node.routed.way() == US
    with closing(node.routed.open()) as old:
        node.settings["pods"] = False
        service.reload()
        assert node.routed.way() == KUBE_PROXY and service.pods() is None
        service.wait(lambda: not node.has_table())
        ask(old)
        node.settings["pods"] = True
        service.reload()
        assert service.wait_live().pods()["connections"] == 1 and node.routed.way() == US


def test_a_handover_needs_no_api_and_one_to_pods_off_removes_the_table(node):
    service = node.lbservice.start().wait_live()
    node.server.routes[SERVICE_PATH] = (401, "lapsed")
    with closing(node.bridged.open()) as old:
        service.take_over().wait_live()
        assert node.bridged.way() == US
        node.settings["pods"] = False
        service.take_over().wait(lambda: not node.has_table())
        assert node.bridged.way() == KUBE_PROXY
        ask(old)


def test_a_restart_by_systemd_keeps_a_connection_that_is_in_use(node, cleanup):
    with node.entered():
        manager = Manager(node.lbservice)
    cleanup.callback(manager.close)
    service = manager.start().wait_live()
    with closing(node.bridged.open(timeout=20)) as old:
        manager.end_for_restart()
        running = node.nft("list set inet lbservice running")
        assert re.search(r"expires [34]s", running), running
        manager.start()
        ask(old)
        assert service.wait_live().pods()["connections"] == 1 and node.routed.way() == US


def test_a_late_packet_of_a_forgotten_connection_blocks_nobody(node):
    node.lbservice.start().wait_live()
    node.set("netfilter/nf_conntrack_tcp_timeout_established", 0)
    with suppress(OSError), closing(node.bridged.connect(SERVICE, timeout=1)) as sock:
        wait_for(lambda: "elements" not in node.nft("list set inet lbservice reached"))
        sock.sendall(b"late")
        sock.recv(1)
    node.set("netfilter/nf_conntrack_tcp_timeout_established", 1000)
    assert "elements" not in node.nft("list set inet lbservice blocked")


def test_our_own_dials_to_the_service_are_not_diverted(node):
    """In a pod, the kubeconfig's server is the Service's own address."""
    node.settings["servers"] = [SERVICE]
    service = node.lbservice.start().wait_live()
    assert node.bridged.way() == US
    service.wait_checks(SERVICE, 3)
    assert service.pods()["accepted"] == 1


def test_a_second_process_leaves_the_table_to_the_first(node, cleanup):
    node.lbservice.start().wait_live()
    second = NodeService(node, node.folder / "second", {**node.settings, "listen": "127.0.0.1:0"})
    cleanup.callback(second.stop)
    second.start().wait_warning(f"port {PORT} is taken")
    second.stop()
    assert node.bridged.way() == US and node.lbservice.log.count("Diverting") == 1


def test_with_its_rules_gone_the_listener_still_serves_no_stranger(node):
    service = node.lbservice.start().wait_live()
    node.nft("flush chain inet lbservice arrivals")
    with pytest.raises(ConnectionResetError), node.lan.connect((node.address, PORT)) as sock:
        sock.recv(1)
    assert service.pods()["accepted"] == 0
    service.wait_log("again, since the rules were removed or changed")


def test_a_pod_that_never_gets_our_answer_pays_once_and_is_remembered_through_a_flush(node):
    service = node.lbservice.start().wait_live()
    rule = f"ip daddr {node.routed.address} drop"
    node.nft(f"table ip guard {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}")
    assert [node.routed.attempt(1.5), node.routed.attempt(1.5)] == ["TimeoutError", KUBE_PROXY]
    service.wait(lambda: service.pods()["blocked"] == [node.routed.address])
    node.nft("delete table inet lbservice")
    service.wait(node.has_table)
    assert (node.routed.way(0.9), node.bridged.way()) == (KUBE_PROXY, US)
    # The table has been read meanwhile, and a whole one is left alone.
    service.wait(lambda: service.log.count("Diverting") == 2)


def test_an_answer_that_was_only_late_blocks_nobody(node):
    node.lbservice.start().wait_live()
    rule = f"ip daddr {node.routed.address} drop"
    node.nft(f"table ip guard {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}")
    with ThreadPoolExecutor(1) as thread:
        late = thread.submit(node.routed.way, 20)
        wait_for(lambda: node.routed.address in node.nft("list set inet lbservice blocked"))
        node.nft("delete table ip guard")
        assert late.result() == US
    assert "elements" not in node.nft("list set inet lbservice blocked")


def test_a_burst_is_diverted_up_to_the_cap_and_the_rest_is_not_refused(node):
    node.settings["pods_max_connections"] = 200
    service = node.lbservice.start().wait_live()
    with ExitStack() as stack:
        for _ in range(200):
            stack.callback(reset, node.bridged.connect(SERVICE))
        service.wait(lambda: service.pods()["connections"] == 200)
        # For longer than the table remembers one signal.
        service.wait_checks(node.server, 15)
        assert (node.bridged.way(), node.routed.way()) == (KUBE_PROXY, US)
    service.wait(lambda: node.bridged.attempt() == US)
    assert not service.pods()["blocked"]


def test_a_signal_without_the_secret_does_nothing(node):
    node.lbservice.start().wait_live()
    with node.entered(), socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.sendto(bytes(8) + b"\2", ("127.0.0.1", PORT))
    assert node.bridged.way() == US
