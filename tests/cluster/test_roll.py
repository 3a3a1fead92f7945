"""Rolls that meet trouble, on real API servers over a real etcd of three members.

The tests share the cluster, and each leaves it as it found it, but for the last.
"""

import signal
import time
from datetime import datetime

import pytest

from tests.support.cluster import HOSTS
from tests.support.control_plane import QUICK, ControlPlane
from tests.support.released import unpack_release
from tests.support.servers import Client

pytestmark = pytest.mark.cluster
PODS = "/api/v1/namespaces/kube-system/pods"
AT_ONCE = "--timeout=0"
WELL = "is well, and must stay so"


def readiness(is_ready):
    return {"status": {"conditions": [{"type": "Ready", "status": str(is_ready)}]}}


@pytest.fixture(scope="module")
def plane(shared_cluster, module_cleanup):
    """One node runs today's code, and one 0.3.0. The control-plane nodes run no lbservice."""
    plane = ControlPlane(shared_cluster, module_cleanup)
    plane.release = unpack_release(shared_cluster.folder / "release", "0.3.0")
    plane.add_node("new", labels={"worker": "yes"}, **QUICK)
    plane.add_node("old", labels={"worker": "yes"}, env=plane.release, **QUICK)
    for number, host in enumerate(HOSTS[:3], 1):
        plane.fleet.add_node(f"cp{number}", addresses=[{"type": "InternalIP", "address": host}])
    # The other two are known by their addresses.
    role = {"metadata": {"labels": {"node-role.kubernetes.io/control-plane": ""}}}
    assert plane.fleet.call("PATCH", "/api/v1/nodes/cp1", role)[0] == 200
    plane.settle()
    yield plane
    for node in plane.nodes:
        assert "Traceback" not in node.log and "not understood" not in node.log, node.log[-6000:]


def drained(plane):
    return [drain["server"] for drain in plane.fleet.status("--via", plane.servers[2])["drains"]]


def outcomes(answer):
    return [result["outcome"] for result in answer["results"]]


def abort(plane):
    assert "Gave up the roll" in plane.fleet.run("roll", "--abort").stdout


def wait_for_alert(plane, is_raised):
    node, sample = plane.nodes[0], f'lbservice_roll_stopped{{name="api"}} {is_raised:d}'
    node.wait(lambda: sample in node.request("GET", "/metrics").text)


def test_control_plane_nodes_need_no_lbservice(plane):
    checked = plane.fleet.run("status", "--check")
    assert checked.returncode == 0 and "do not report: cp1, cp2, cp3" in checked.stdout


def test_a_server_that_goes_down_after_its_command_has_returned_holds_the_next_one_back(plane):
    first, second, _ = plane.servers
    roll = plane.roll(first, second, AT_ONCE, "--soak=4s", "--selector=worker")
    roll.reaches(first)
    roll.let_return()
    roll.says(WELL)
    first.stop(signal.SIGTERM)
    roll.says(f"{first} does not answer that it is ready")
    roll.says(" for new, old")
    assert drained(plane) == [str(first)] and len(roll.calls) == 1
    first.start()
    roll.says(WELL)
    assert len(roll.calls) == 1
    was_still_down = time.time()
    roll.reaches(second)
    roll.let_return()

    answer = roll.ends(0)
    assert outcomes(answer) == ["rolled", "rolled"] and drained(plane) == []
    assert roll.calls == [
        {"SERVER": str(first), "HOST": HOSTS[0], "NODE": "cp1", "INDEX": "1", "COUNT": "2"},
        {"SERVER": str(second), "HOST": HOSTS[1], "NODE": "cp2", "INDEX": "2", "COUNT": "2"},
    ]
    result = answer["results"][0]
    assert (result["node"], result["exit_code"], result["clients"]["refused"]) == ("cp1", 0, 0)
    assert result["began"] <= result["command_began"] <= result["command_ended"] < result["ended"]
    assert datetime.fromisoformat(answer["results"][1]["began"]).timestamp() > was_still_down + 2


def test_a_release_that_crashes_stops_the_roll_and_only_the_same_command_goes_on_by_itself(plane):
    (first, second, third), run = plane.servers, plane.fleet.run
    roll = plane.roll(second, third, AT_ONCE, "--soak=1m", "--wait-timeout=8s", "--selector=worker")
    roll.reaches(second)
    wait_for_alert(plane, False)
    roll.let_return()
    roll.says(WELL)
    second.stop()
    assert outcomes(roll.ends(4)) == ["stopped", "not reached"] and len(roll.calls) == 1
    assert f"{second} stays drained" in roll.notes and f"--via {third}" in roll.notes
    wait_for_alert(plane, True)
    assert "stopped while waiting for" in run("status", **plane.release).stdout

    refused = run("roll", "--exec=true")
    assert refused.returncode == 1 and "--resume" in refused.stderr and "--abort" in refused.stderr
    assert refused.stdout == ""

    # The dead server uses up the budget, whether or not it is drained.
    assert run("undrain", second, "--holder=roll").returncode == 0
    refused = run("drain", first, "--wait")
    assert refused.returncode == 1 and "the budget is 1" in refused.stderr and drained(plane) == []

    # The new command is run for the server that the old one left dead. The next server's hangs.
    roll = plane.roll(AT_ONCE, "--resume", "--soak=0", "--exec-timeout=3s", "--selector=worker")
    roll.reaches(second)
    second.start()
    roll.let_return()
    answer = roll.ends(1)
    assert outcomes(answer) == ["rolled", "stopped"] and "--exec-timeout" in answer["stopped"]
    assert drained(plane) == [str(third)]

    roll = plane.roll(AT_ONCE, "--soak=0", "--selector=worker", folder=roll.folder)
    roll.let_return()
    assert outcomes(roll.ends(0)) == ["done before", "rolled"] and roll.calls[0]["INDEX"] == "2"
    wait_for_alert(plane, False)


def test_a_server_stays_drained_until_its_node_its_pods_and_its_etcd_member_are_back(plane):
    fleet, (first, second, _), member = plane.fleet, plane.servers, plane.members[0]
    metadata = {"name": "kube-scheduler-cp1", "annotations": {"kubernetes.io/config.mirror": "1"}}
    spec = {"nodeName": "cp1", "containers": [{"name": "c", "image": "c"}]}
    assert fleet.call("POST", PODS, {"metadata": metadata, "spec": spec})[0] == 201

    def set_host(is_ready):
        for path in (f"{PODS}/kube-scheduler-cp1", "/api/v1/nodes/cp1"):
            assert fleet.call("PATCH", f"{path}/status", readiness(is_ready))[0] == 200

    set_host(True)
    roll = plane.roll(AT_ONCE, "--soak=0", "--selector=worker")
    roll.reaches(first)
    set_host(False)
    member.stop(signal.SIGTERM)
    roll.let_return()
    roll.says(f"the Node of {HOSTS[0]} is not Ready; the kube-scheduler pod on {HOSTS[0]} is not Ready")
    set_host(True)
    roll.says(f"] etcd does not answer on port 2379 of {HOSTS[0]}.")
    roll.process.terminate()
    roll.ends(130)

    # The next run still knows that the member worked before.
    again = plane.roll(AT_ONCE, "--soak=0", "--wait-timeout=2s", "--selector=worker", folder=roll.folder)
    assert "etcd does not answer" in again.ends(4)["stopped"] and again.calls == []
    assert drained(plane) == [str(first)]

    # Nor does a new roll take a second member.
    abort(plane)
    refused = fleet.run("roll", second, "--exec=false")
    assert refused.returncode == 1 and f"{first} (its etcd member is down)" in refused.stderr
    plane.cluster.wait_ready(member.start(), path="/health")
    plane.settle()


def test_a_roll_that_the_budget_stops_before_its_command_leaves_the_server_in_use(plane, cleanup):
    (first, second, third), node = plane.servers, plane.nodes[0]
    assert node.act(first, "failback").status == 200
    client = Client(node.listen, plane.cluster.pki.trusting())
    cleanup.callback(client.close)
    client.ask("/readyz")
    roll = plane.roll(first, "--timeout=1h", "--over=0", "--selector=worker")
    roll.says("Draining")
    script = plane.fleet.begin(
        "drain", first, "--timeout=1h", "--over=0", "--wait", "--holder=job", "--selector=worker"
    )
    assert any("Ordered in" in line for line in script.stderr)
    second.process.send_signal(signal.SIGSTOP)
    try:
        for each in plane.nodes:
            each.wait(lambda n=each: plane.fleet.report_of(n.name).server(str(second)).failing, timeout=60)
        client.close()
        assert f"{second} (failing)" in roll.ends(1)["stopped"] and roll.calls == []
        # A script that was waiting for its own drain must not go on to stop the server either.
        assert f"do not stop {first} now" in script.communicate(timeout=60)[1] and script.returncode == 1
        assert plane.fleet.run("undrain", first, "--holder=job").returncode == 0
        status = plane.fleet.status()
    finally:
        second.process.send_signal(signal.SIGCONT)
    assert status["drains"] == [] and f"stopped before it had touched {first}" in status["roll"]["summary"]
    assert f"{first} stays drained, held by job, and the command has not run" in roll.notes
    assert f"--via {third}" in roll.notes
    abort(plane)
    plane.settle()


def test_a_silent_node_stops_a_roll_which_names_the_way_round_it(plane):
    silent = plane.nodes[1]
    silent.process.send_signal(signal.SIGSTOP)
    try:
        roll = plane.roll(AT_ONCE, "--wait-timeout=4s", "--selector=worker")
        roll.ends(4)
    finally:
        silent.process.send_signal(signal.SIGCONT)
    assert "To go on without old, add --tolerate 1" in roll.notes
    assert f"{plane.servers[0]} is not drained" in roll.notes and drained(plane) == []
    abort(plane)
    plane.settle()


def test_a_server_that_is_replaced_is_done_once_its_successor_has_soaked(plane):
    """It is also the nodes' default. Its successor starts first, so the nodes alone would call it missing."""
    (first, second, _), node = plane.servers, plane.nodes[0]
    roll = plane.roll(first, second, AT_ONCE, "--soak=1s", "--selector=worker")
    roll.reaches(first)
    (successor,) = plane.add_servers(HOSTS[3])
    node.wait_good(successor)
    first.stop(signal.SIGTERM)
    roll.let_return()
    roll.says(f"{successor} {WELL}")
    roll.reaches(second)
    roll.let_return()
    answer = roll.ends(0)
    assert outcomes(answer) == ["replaced", "rolled"] and answer["results"][0]["replaced_by"] == str(
        successor
    )
    checked = plane.fleet.run("status", "--check", "--via", second)
    assert checked.returncode == 0, checked.stdout
    assert f'server="{first}"' not in node.request("GET", "/metrics").text
