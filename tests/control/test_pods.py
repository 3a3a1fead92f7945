"""What pods meet beside real kube-proxy and API servers, without lbservice and with it.

Every test runs on four pairs of nodes at once: kube-proxy's nftables mode, its iptables mode under a plugin
that masquerades, --masquerade-all, and IPv6. On each node, one pod is behind a bridge and one on a routed
link.
"""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.cluster import Cluster
from tests.support.namespace import private_network
from tests.support.pod_pairs import AUDITED, Controller, Pairs, only_to_first_server
from tests.support.pods import KUBE_PROXY, US, Pod, ask, is_reset, side_by_side
from tests.support.servers import Repeating
from tests.support.service import command
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster

NEW_NFT = str(needs.ROOT / ".tools/debian-13/bin/nft")
EVERY_PAIR = 4


@pytest.fixture(scope="module")
def all_pairs(tmp_path_factory):
    with private_network() as network, ExitStack() as cleanup:
        pairs = Pairs(Cluster(tmp_path_factory.mktemp("cluster"), network, cleanup), cleanup)
        yield pairs
        for node in pairs.ours:
            assert "Traceback" not in node.lbservice.log, node.lbservice.log[-6000:]


@pytest.fixture
def pairs(all_pairs):
    all_pairs.wait_until_sound()
    return all_pairs


def works(client, timeout=20):
    return client.attempt(timeout) in (US, KUBE_PROXY)


def servers_of(node):
    return f"{node.ip_word} daddr {{ {', '.join(server.address.host for server in node.servers)} }}"


def from_pods(node):
    return f"{node.ip_word} saddr {node.pod_range} meta l4proto tcp"


def test_the_audit_log_shows_the_same_source(pairs):
    def sources(node):
        names = {node.address: "node", node.bridged.address: "pod", node.routed.address: "pod"}
        for number, client in enumerate(node.clients):
            with closing(client.open(20)) as connection:
                assert node.way_of(connection.sock) == (US if node in pairs.ours else KUBE_PROXY)
                path, server = f"{AUDITED}?from={node.name}-{number}", node.server_of(connection.sock)
                connection.request("GET", path)
                connection.getresponse().read()
            line = wait_for(lambda s=server, p=path: [x for x in s.log.read_text().splitlines() if p in x])[0]
            yield names[json.loads(line)["sourceIPs"][0]]

    alone, ours = pairs.compare(lambda node: list(sources(node)))
    own, hidden = ["pod", "pod", "node"], ["node"] * 3
    assert ours == alone == [own, hidden, hidden, own]


def test_jobs_work_under_a_policy_that_allows_only_the_apis_ports(pairs):
    def jobs(node):
        with node.policy(f"{from_pods(node)} tcp dport != {{ 443, 6443 }} reject with tcp reset"):
            return [works(Pod(node, bridged=number % 2)) for number in range(6)]

    alone, ours = pairs.compare(jobs)
    assert ours == alone == [[True] * 6] * EVERY_PAIR


@pytest.mark.parametrize(
    ("hook", "denied"), [("forward", "all"), ("postrouting", "all"), ("forward", "servers")]
)
def test_a_pod_that_a_policy_denies_is_denied(pairs, hook, denied):
    def reaches(node):
        # Each test has new pods, so that none has been left to kube-proxy for an earlier refusal.
        pods = [Pod(node, bridged=True), Pod(node, bridged=False)]
        assert all(map(works, pods))
        with node.policy(f"{from_pods(node)} {servers_of(node) if denied == 'servers' else ''} drop", hook):
            return side_by_side(lambda pod: works(pod, timeout=1.5), pods)

    alone, ours = pairs.compare(reaches)
    assert ours == alone == [[False, False]] * EVERY_PAIR


def test_a_pod_whose_first_packets_were_dropped_is_protected(pairs):
    def connects(node):
        pod = Pod(node, bridged=False)
        with ThreadPoolExecutor(1) as thread:
            with node.policy(f"{node.ip_word} saddr {pod.address} meta l4proto tcp drop"):
                opening = thread.submit(pod.open, 20)
                # The plugin is this late.
                time.sleep(0.5)
            with closing(opening.result()) as connection:
                if node in pairs.ours:
                    service = node.lbservice
                    service.wait(lambda: pod.address in str(service.pods()["busiest"]), "it to be counted")
                    service.wait(lambda: pod.way(20) == US, "it to be steered")
                ask(connection)
        return True

    alone, ours = pairs.compare(connects)
    assert ours == alone == [True] * EVERY_PAIR


def gather_on_first_server(pairs, cleanup, is_steered):
    """Gives each node a controller and three silent connections."""

    def gather(node):
        with ExitStack() as stack:
            if not (is_steered and node in pairs.ours):
                stack.enter_context(only_to_first_server(node))
            node.controller = Controller(pairs.plane, node, cleanup)
            node.silent = side_by_side(lambda client: client.open(timeout=100), node.clients)
        for connection in node.silent:
            cleanup.callback(connection.close)
            assert node.server_of(connection.sock) is node.servers[0]

    side_by_side(gather, pairs.nodes)


def outcome_of_fault(node):
    # Six renewals take longer than the ten seconds after which a controller gives its Lease up.
    return {"keeps its Lease": node.controller.renews(6), "freed": list(map(is_reset, node.silent))}


STUCK = {"keeps its Lease": False, "freed": [False] * 3}
SAVED = {"keeps its Lease": True, "freed": [True] * 3}


def test_a_controller_that_may_reach_only_the_servers_outlives_a_hang(pairs, cleanup):
    def only_the_servers(node):
        return f"{from_pods(node)} {servers_of(node)} tcp dport 6443 accept; {from_pods(node)} drop"

    with pairs.policy(only_the_servers):
        gather_on_first_server(pairs, cleanup, is_steered=True)
        with pairs.plane.frozen(*pairs.first_servers):
            alone, ours = pairs.compare(outcome_of_fault)
    assert (alone, ours) == ([STUCK] * EVERY_PAIR, [SAVED] * EVERY_PAIR)
    for node in pairs.ours:
        incident = node.lbservice.pool()["last_incident"]
        assert (
            incident["closed"] >= incident["of_pods"]["closed"] >= 4 and "Pods' share" in incident["summary"]
        )


def test_a_controller_from_before_lbservice_started_outlives_a_power_loss(pairs, cleanup):
    side_by_side(lambda node: node.lbservice.stop(), pairs.ours)
    gather_on_first_server(pairs, cleanup, is_steered=False)

    def start(node):
        service = node.lbservice.start().wait_good(*node.servers, timeout=60)
        service.wait(lambda: service.server(node.servers[0])["pod_connections"] >= 4)

    side_by_side(start, pairs.ours)
    with pairs.plane.frozen(*pairs.first_servers), pairs.plane.lan.unplugged(*pairs.first_servers):
        alone, ours = pairs.compare(outcome_of_fault)
    assert (alone, ours) == ([STUCK] * EVERY_PAIR, [SAVED] * EVERY_PAIR)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_pods_notice_nothing_of_what_becomes_of_lbservice(pairs, how):
    def failures(node):
        with ExitStack() as stack:
            kept = [stack.enter_context(closing(client.open(20))) for client in node.clients]
            fresh = stack.enter_context(Repeating(lambda: node.routed.way(20), pause=0.2))
            old = stack.enter_context(Repeating(lambda: list(map(ask, kept)), pause=0.2))
            if node in pairs.ours:
                node.lbservice.process.send_signal(how)
                stack.callback(node.lbservice.restart)
            wait_for(lambda: fresh.results[-5:] == [KUBE_PROXY] * 5 or fresh.errors)
        return fresh.errors + old.errors

    alone, ours = pairs.compare(failures)
    assert ours == alone == [[]] * EVERY_PAIR


def test_pods_are_protected_after_the_ruleset_is_flushed(pairs):
    def survives(node):
        node.proxy.stop()
        node.nft("flush ruleset")
        pairs.start_network(node)
        if node in pairs.ours:
            node.wait_steered()
            with closing(node.bridged.open(20)) as connection:
                service = node.lbservice
                service.wait(lambda: node.bridged.address in str(service.pods()["busiest"]))
                assert service.command("drain", node.servers[0], "--timeout", "0", "--wait").returncode == 0
                assert is_reset(connection, 20)
                service.act(node.servers[0], "undrain")
        return all(map(works, node.clients))

    alone, ours = pairs.compare(survives)
    assert ours == alone == [True] * EVERY_PAIR


def test_kube_proxy_with_an_old_nft_goes_on_syncing_though_ours_is_new(pairs):
    service = pairs.plain.ours.lbservice
    assert "v1.0." in pairs.plain.ours.nft("--version")
    service.stop()
    service.start(env={"PATH": f"{Path(needs.program(NEW_NFT)).parent}:{os.environ['PATH']}"})
    pairs.plain.ours.wait_steered()

    server, address = pairs.plane.servers[0], ("10.98.0.77", 443)
    port = {"name": "https", "port": 443}
    new_service = {"metadata": {"name": "new"}, "spec": {"clusterIP": address[0], "ports": [port]}}
    endpoints = {
        "metadata": {"name": "new", "labels": {"kubernetes.io/service-name": "new"}},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [server.address.host]}],
        "ports": [port | {"port": 6443}],
    }
    slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
    assert pairs.plane.call(server, "POST", "/api/v1/namespaces/default/services", new_service)[0] == 201
    assert pairs.plane.call(server, "POST", slices, endpoints)[0] == 201

    def is_reachable(node):
        with suppress(OSError), node.routed.connect(address, timeout=1):
            return True

    wait_for(lambda: all(map(is_reachable, pairs.plain)), "both kube-proxies to sync")


def test_pods_are_protected_though_another_program_has_written_newer_sets(pairs):
    # This kube-proxy does not run nft, so it is not harmed itself.
    node = pairs.plugin_masquerades.ours
    node.run(
        NEW_NFT, "table inet newer { set hosts { type ipv4_addr; }; set flows { type ipv4_addr . mark; }; }"
    )
    try:
        with pytest.raises(AssertionError):
            node.nft("list ruleset")
        node.lbservice.restart()
        node.wait_steered()
        assert not node.lbservice.pool()["warnings"]
    finally:
        node.run(NEW_NFT, "delete table inet newer")


def test_no_call_fails_and_no_lease_is_lost_through_a_roll(pairs, cleanup, tmp_path):
    """The nodes without lbservice meet the same restarts, with no drain."""
    plane, (alone, ours) = pairs.plane, pairs.plain
    controller, restarted = Controller(plane, ours, cleanup), []

    def restart_when_asked():
        for server in plane.servers:
            if (asked := tmp_path / server.address.host).exists():
                server.stop(signal.SIGTERM)
                restarted.append(server.start())
                asked.unlink()

    step = "touch $LBSERVICE_HOST; while [ -e $LBSERVICE_HOST ]; do sleep 0.1; done"
    config = plane.cluster.kubeconfig("operator.conf", plane.servers[0], plane.cluster.admin)
    flags = ["--fleet", "--kubeconfig", config, "--timeout=1s", "--soak=3s", "--exec", step]
    # The nodes' reports may still tell of the earlier tests' faults.
    wait_for(lambda: command(tmp_path, "roll", *flags, "--dry-run").returncode == 0, "the reports", 120)
    with ExitStack() as stack:
        stack.enter_context(Repeating(restart_when_asked))
        calls = [stack.enter_context(Repeating(partial(node.routed.way, 20), 0.2)) for node in (alone, ours)]
        done = command(tmp_path, "roll", *flags, timeout=280)
    assert (done.returncode, restarted) == (0, plane.servers), done.stdout + done.stderr
    assert calls[1].results and calls[1].errors == [], f"without lbservice, {len(calls[0].errors)} failed"
    assert controller.renews(2)


def test_doctor_follows_the_whole_path(pairs):
    def verdicts(node):
        findings = json.loads(node.lbservice.command("doctor", "--json").stdout)["reports"][0]["findings"]
        found = {finding["step"]: finding["verdict"] for finding in findings}
        return [found[step] for step in ("service", "kernel", "kube-proxy", "rules", "diversion")]

    assert side_by_side(verdicts, pairs.ours) == [["ok"] * 5] * EVERY_PAIR
