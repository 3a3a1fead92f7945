"""Maintenance of three real API servers, with nodes in two zones and one node of 0.3.0.

The tests share the cluster, and each leaves it as it found it, but for the last.
"""

import http.client
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import datetime

import pytest

from lbservice.base.address import parse_address
from lbservice.config.settings import DEFAULT_FLEET
from lbservice.operator.changes import DrainChange
from lbservice.operator.client import ApiClient
from lbservice.operator.coverage import BLUR
from lbservice.operator.giving import edit, enter, unless_objected
from lbservice.operator.guards import OverBudget
from lbservice.operator.kubeconfig import choose_context
from lbservice.operator.reader import FleetReader
from tests.support.cluster import HOSTS
from tests.support.fleet import ZONE, Caller, RealFleet
from tests.support.released import unpack_release
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster
GROUPS = {"a": 4001, "b": 4002}
PODS = "/api/v1/namespaces/default/pods"
LEASE = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/kube-scheduler"
QUICK = {"discovery": {"interval": 0.5}, "check": {"interval": 0.5, "timeout": 2}}


@pytest.fixture(scope="module")
def servers(shared_cluster):
    return shared_cluster.api_servers(*HOSTS[:3], shutdown_delay_duration="0s")


@pytest.fixture(scope="module")
def fleet(shared_cluster, servers, module_cleanup):
    """The operator's kubeconfig names the first server."""
    fleet = RealFleet(shared_cluster, servers[0], module_cleanup)
    fleet.apply_roles()
    fleet.release = unpack_release(shared_cluster.folder / "release", "0.3.0")
    fleet.members = [
        fleet.member(f"{zone}{n}", {ZONE: zone}, group=group, **QUICK)
        for zone, group in GROUPS.items()
        for n in (1, 2)
    ]
    fleet.old = fleet.member("old", env=fleet.release, **QUICK)
    fleet.everyone = [*fleet.members, fleet.old]
    for member in fleet.everyone:
        member.wait_up()
    settle(fleet, servers)
    yield fleet
    for member in fleet.everyone:
        assert "Traceback" not in member.log and "not understood" not in member.log, member.log[-6000:]


def settle(fleet, servers):
    def is_well(member):
        found = fleet.report_of(member.name)
        return found and [s.address for s in found.servers if s.good] == list(map(str, servers))

    for member in fleet.everyone:
        member.wait_good(*servers, timeout=60)
        member.wait(lambda member=member: is_well(member), timeout=60)


@contextmanager
def watching_bindings(fleet, member):
    """Gives the names of the pods seen bound. Like a controller, it starts again when its watch is cut."""
    trust, bound, done = fleet.cluster.pki.trusting(), set(), threading.Event()
    trust.load_cert_chain(fleet.cluster.admin)

    def watch():
        while not done.wait(0.1):
            connection = http.client.HTTPSConnection(*member.listen, timeout=10, context=trust)
            with suppress(OSError, http.client.HTTPException, ValueError), closing(connection):
                # Without a version, a restarted server may wait in vain for its cache to catch up.
                connection.request("GET", f"{PODS}?watch=true&timeoutSeconds=3&resourceVersion=0")
                for line in connection.getresponse():
                    event = json.loads(line)
                    if event.get("type") in ("ADDED", "MODIFIED") and event["object"]["spec"].get("nodeName"):
                        bound.add(event["object"]["metadata"]["name"])

    with ThreadPoolExecutor(1) as thread:
        watcher = thread.submit(watch)
        try:
            yield bound
        finally:
            done.set()
        watcher.result()


def test_a_roll_is_interrupted_and_resumed_and_no_lease_is_lost(fleet, servers, cleanup, tmp_path):
    cluster, (first, second, _) = fleet.cluster, servers
    calls, go = tmp_path / "calls", tmp_path / "go"
    calls.touch()
    command = (
        f'echo "$LBSERVICE_SERVER $LBSERVICE_HOST" >> {calls}; until rm {go} 2>/dev/null; do sleep 0.1; done'
    )
    words = ("roll", "--exec", command, "--timeout=1s", "--soak=0", "--reason=upgrade")
    expected = []

    def call(method, path, body=None):
        with closing(Caller(cluster, fleet.members[1].listen, cluster.admin)) as caller:
            return caller(method, path, body)

    def reaches(roll, server):
        expected.append(f"{server} {server.address.host}")
        wait_for(lambda: calls.read_text().splitlines() == expected or roll.poll() is not None, timeout=120)
        assert roll.poll() is None, roll.stderr.read()
        for member in fleet.everyone:
            seen = member.servers()
            assert {address for address, s in seen.items() if s["drain"]} <= {str(server)}
            assert not seen.get(str(server), {}).get("connections")

    def schedules(name):
        spec = {"containers": [{"name": "c", "image": "c"}], "tolerations": [{"operator": "Exists"}]}
        assert call("POST", PODS, {"metadata": {"name": name}, "spec": spec})[0] == 201
        wait_for(lambda: name in bound, f"the scheduler to place {name}", 60)

    call("POST", "/api/v1/namespaces/default/serviceaccounts", {"metadata": {"name": "default"}})
    call("PATCH", "/api/v1/nodes/a1/status", {"status": {"allocatable": {"pods": "99"}}})
    assert fleet.members[0].act(first, "failback").status == 200
    scheduler = cluster.scheduler(fleet.members[0].listen)
    cleanup.callback(scheduler.stop)
    bound = cleanup.enter_context(watching_bindings(fleet, fleet.members[2]))
    schedules("before")
    lease = call("GET", LEASE)[1]["spec"]

    roll = fleet.begin(*words)
    reaches(roll, first)
    beside = fleet.run(*words)
    assert beside.returncode == 1 and f"is running (process {roll.pid} on" in beside.stderr
    first.stop(signal.SIGTERM)
    roll.send_signal(signal.SIGINT)
    notes = roll.communicate(timeout=60)[1]
    assert roll.returncode == 130 and f"{first} stays drained" in notes and "--abort" in notes, notes
    status = fleet.status("--via", second)
    assert [drain["server"] for drain in status["drains"]] == [str(first)] and not status["roll"]["running"]

    # The kubeconfig's own server is still down.
    roll = fleet.begin(*words)
    for server in servers:
        reaches(roll, server)
        server.stop(signal.SIGTERM)
        schedules(f"without-{server.address.host}")
        server.start()
        go.touch()
    output, notes = roll.communicate(timeout=180)
    assert roll.returncode == 0 and "Rolled 3 servers" in output, notes

    schedules("after")
    now = call("GET", LEASE)[1]["spec"]
    assert scheduler.process.poll() is None and now["renewTime"] > lease["renewTime"]
    assert (now["holderIdentity"], now["acquireTime"]) == (lease["holderIdentity"], lease["acquireTime"])
    status = fleet.status()
    assert (status["status"], status["drains"], status["roll"]) == ("ok", [], None)
    for node in status["nodes"]:
        assert [server["address"] for server in node["servers"] if server["used"]] == [node["home"]]
    orders = json.loads(fleet.run("history", "--json", "--kind=roll").stdout)["orders"]
    assert [order["detail"].partition(":")[0] for order in orders] == [
        "finished",
        "resumed",
        "stopped",
        "began",
    ]


def test_of_two_budgeted_drains_at_the_same_instant_exactly_one_wins(fleet, servers):
    context = choose_context(str(fleet.kubeconfig), None, {})

    readers, together = (
        [FleetReader(ApiClient(context), DEFAULT_FLEET, None) for _ in "ab"],
        threading.Barrier(2),
    )

    def attempt(server, reader):
        reader.load()
        change, tries = DrainChange(parse_address(str(server)), 0, holder=str(server), max_unavailable=1), []

        def entered(draft):
            tries.append(enter(draft, change, "test", unless_objected(False)))
            # Both have now counted, and neither has written.
            if len(tries) == 1:
                together.wait(30)

        with suppress(OverBudget):
            edit(reader, entered)
            return str(server)

    with ThreadPoolExecutor(2) as threads:
        (winner,) = filter(None, threads.map(attempt, servers[1:], readers))
    assert [drain["server"] for drain in fleet.status()["drains"]] == [winner]
    refused = fleet.run("drain", servers[0], "--max-unavailable=1", "--force")
    assert refused.returncode == 1 and f"{winner} (drained by {winner})" in refused.stderr
    # The commands of 0.3.0 read what this release wrote, and the reverse.
    assert f"Drain of {winner}" in fleet.run("status", **fleet.release).stdout
    assert fleet.run("undrain", winner, "--wait", **fleet.release).returncode == 0
    latest = json.loads(fleet.run("history", "--json", "--limit=2").stdout)["orders"]
    assert [(order["kind"], order["server"]) for order in latest] == [("undrain", winner), ("drain", winner)]


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def report_delay(fleet):
    """The longest that a node's report took to be stored. The fleet dates its outages that much later."""
    reader = FleetReader(ApiClient(choose_context(str(fleet.kubeconfig), None, {})), DEFAULT_FLEET, None)
    reader.load()
    return max(0, *(node.written - report.written for node, report in reader.fleet().reporting))


def last_pass(member, server):
    """When a check began that has just been seen to pass. No later outage can be dated before it."""
    check = member.wait(lambda: (last := member.server(server)["last_check"])["ok"] and last)
    return seconds(check["time"]) - check["latency"]


def test_the_incidents_agree_with_what_was_staged(fleet, servers, shared_network):
    log = []

    def stage(members, begin, end):
        worked = {str(server): min(last_pass(member, server) for member in members) for server in servers}
        begin()
        for member in members:
            member.wait(lambda m=member: all(m.server(s)["state"] == "FAILED" for s in servers), timeout=60)
        mended = time.time()
        end()
        for member in members:
            member.wait_good(*servers, timeout=60)
        well, met = time.time(), []
        for member in members:
            met += member.wait(lambda member=member: all_outages(member, mended), timeout=60)
        # An outage begins with the first check to fail, which may have been under way before the fault was.
        began = {
            server: max(passed, min(outage.began for outage in met if outage.server == server))
            for server, passed in worked.items()
        }
        log.append((sorted(member.name for member in members), began, mended, well))

    def all_outages(member, mended):
        """Those that the mending ended, once the node has reported one for each server."""
        ended = [o for o in fleet.report_of(member.name).outages if (o.ended or 0) >= mended - BLUR]
        return len({outage.server for outage in ended}) == len(servers) and ended

    def tell_servers(how):
        for server in servers:
            server.process.send_signal(how)

    rule = f"meta skgid {GROUPS['b']} tcp dport 6443 drop"
    stage(
        fleet.members[2:],
        lambda: shared_network.nft(
            f"table ip zone {{ chain out {{ type filter hook output priority 0; {rule}; }}; }}"
        ),
        lambda: shared_network.nft("delete table ip zone"),
    )
    apart_at = log[0][-1] + report_delay(fleet) + 3 * BLUR
    wait_for(lambda: time.time() > apart_at, "the first outage to be over by the fleet's clock", timeout=60)
    stage(fleet.everyone, lambda: tell_servers(signal.SIGSTOP), lambda: tell_servers(signal.SIGCONT))

    # A node may write again while the command runs.
    delay = report_delay(fleet)
    done = fleet.run("incidents", "--json")
    delay = max(delay, report_delay(fleet))
    since = min(log[0][1].values()) - BLUR
    found = [i for i in json.loads(done.stdout)["incidents"] if seconds(i["began"]) >= since][::-1]
    assert len(found) == 2, done.stdout
    for incident, (names, began, mended, well), zones in zip(found, log, (["b"], ["a", "b"]), strict=True):
        assert sorted(outage["server"] for outage in incident["outages"]) == list(map(str, servers))
        assert incident["cut_off_nodes"] == names
        assert 0 < incident["cut_off"] <= well - min(began.values()) + BLUR
        for outage in incident["outages"]:
            assert (outage["nodes"], outage["zones"], outage["planned"]) == (names, zones, False)
            # The API server dates a report only to the second, and only when it stores it.
            assert began[outage["server"]] - BLUR <= seconds(outage["began"]) <= mended + delay + BLUR
            assert mended - BLUR <= seconds(outage["ended"]) <= well + delay + BLUR
    assert "for only zone b (all 2 nodes)" in found[0]["summary"] and "for every node" in found[1]["summary"]
    settle(fleet, servers)


def test_a_server_that_has_left_the_endpoints_counts_until_it_is_forgotten(fleet, servers):
    first, second, third = servers
    third.stop(signal.SIGTERM)
    for member in fleet.members:
        member.wait(lambda m=member: fleet.report_of(m.name).server(str(third)).missing, timeout=90)
    checked = fleet.run("status", "--check")
    assert checked.returncode == 1 and f"{third} is missing for" in checked.stdout
    for words in (("drain", second, "--max-unavailable=1"), ("roll", "--exec=true")):
        refused = fleet.run(*words)
        assert refused.returncode == 1 and f"{third} (missing)" in refused.stderr
    assert "may lose its quorum" in fleet.run("drain", second, "--dry-run", "--force").stderr
    assert "still listed" in fleet.run("forget", first).stderr
    assert fleet.run("forget", third.address.host, "--wait", SUDO_USER="ana").returncode == 0
    assert not any(member.server(third).get("missing") for member in fleet.members)
    assert fleet.run("status", "--check").returncode == 0
