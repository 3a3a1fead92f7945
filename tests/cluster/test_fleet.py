"""A fleet in a real cluster, with NodeRestriction on and only the shipped roles.

The tests share the cluster, and each leaves it as it found it, but for the last.
"""

import json
import re
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from lbservice.fleet.report import REPORTS
from tests.browser.screenshots import chromium
from tests.support import needs
from tests.support.cluster import HOSTS
from tests.support.fleet import ZONE, RealFleet, good, report, report_object
from tests.support.released import unpack_release
from tests.support.servers import Client, Repeating
from tests.support.service import BIN, environment
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster
DEPLOY = needs.ROOT / "deploy"
CONFIG_MAP = "/api/v1/namespaces/kube-system/configmaps/lbservice-fleet"
# Leaves out the node with the released version.
CURRENT = ("--selector", "!released")
QUICK = {"discovery": {"interval": 0.5}, "check": {"interval": 0.5, "timeout": 5}}


@pytest.fixture(scope="module")
def servers(shared_cluster):
    return shared_cluster.api_servers(*HOSTS[:2])


@pytest.fixture(scope="module")
def fleet(shared_cluster, servers, module_cleanup):
    """Four nodes that report, and one that is not Ready.

    One more runs 0.3.0. It obeys orders, but its credentials name no Node, so it does not report.
    """
    fleet = RealFleet(shared_cluster, servers[1], module_cleanup)
    shared_cluster.controller_manager(servers[1])
    # The hash gives the others the first server.
    preferences = [None, None, None, [HOSTS[1]]]
    fleet.members = [
        fleet.member(f"n{n}", {ZONE: "ab"[n % 2]}, prefer=prefer, **QUICK)
        for n, prefer in enumerate(preferences)
    ]
    fleet.release = unpack_release(shared_cluster.folder / "release", "0.3.0")
    follower_role = shared_cluster.folder / "follower.yaml"
    follower_role.write_text("---".join((DEPLOY / "fleet-rbac.yaml").read_text().split("---")[:2]))
    shared_cluster.kubectl(servers[1], "apply", "-f", follower_role)
    fleet.old = fleet.member("old", {"released": "yes"}, fleet.release, user="no-such-node", **QUICK)
    fleet.add_node("asleep", ready=False)
    fleet.everyone = [*fleet.members, fleet.old]
    for member in fleet.everyone:
        member.wait_up().wait(lambda m=member: all(s["ok"] for s in m.pool()["sources"]), timeout=60)

    # Nodes that may only read the orders neither report nor complain. The other roles need no restart.
    assert not any(fleet.report_of(m.name) or m.pool()["warnings"] for m in fleet.everyone)
    fleet.apply_roles()
    wait_for(lambda: fleet.write_report("asleep", report())[0] == 201)
    settle(fleet, servers)
    yield fleet
    for member in fleet.everyone:
        assert "Traceback" not in member.log, member.log[-6000:]


def settle(fleet, servers):
    def is_well(member):
        found = fleet.report_of(member.name)
        return found and [s.address for s in found.servers if s.good] == list(map(str, servers))

    for member in fleet.everyone:
        member.wait_good(*servers, timeout=60)
    for member in fleet.members:
        member.wait(lambda member=member: is_well(member), timeout=60)


@contextmanager
def lifted_afterwards(fleet, servers):
    try:
        yield
    finally:
        stamp = int(fleet.call("GET", CONFIG_MAP)[1]["metadata"]["annotations"].get("lbservice/stamp", 0))
        change = {"data": None, "metadata": {"annotations": {"lbservice/stamp": str(stamp + 1)}}}
        fleet.call("PATCH", CONFIG_MAP, change)
    settle(fleet, servers)


@pytest.fixture
def connect(fleet, cleanup):
    def connect(member, server=None):
        if server:
            assert member.act(server, "failback").status == 200
        client = Client(member.listen, fleet.cluster.pki.trusting())
        cleanup.callback(client.close)
        client.ask("/readyz")
        return client

    return connect


def test_status_counts_every_kind_of_node(fleet, servers):
    status = fleet.status()
    assert status["counts"] == {"done": 4, "working": 0, "silent": 0, "not_ready": 1, "not_reporting": 1}
    assert [(s["address"], s["nodes_failing"]) for s in status["servers"]] == [(str(s), 0) for s in servers]
    assert sum(server["nodes_using"] for server in status["servers"]) == 4
    nodes = {node["name"]: (node["reporting"], node["status"], node["zone"]) for node in status["nodes"]}
    assert nodes["n1"] == (True, "ok", "b") and nodes["old"] == (False, None, None)
    checked = fleet.run("status", "--check")
    text = checked.stdout
    assert checked.returncode == 1 and "No report from old." in text
    assert "No drain is in force" in text and "old: not reporting" in text and "asleep: not ready" in text


def test_a_drain_returns_as_soon_as_the_ready_nodes_have_let_go(fleet, servers, connect):
    first = servers[0]
    client = connect(fleet.members[0], first)
    with lifted_afterwards(fleet, servers):
        # Nothing is closed for an hour, so only the nodes' word can end this wait.
        drain = fleet.begin("drain", first.address.host, "--timeout=1h", "--over=0", "--wait", *CURRENT)
        progress = next(line for line in drain.stderr if "3 done, 1 working" in line)
        assert "n0" in progress and drain.poll() is None
        client.close()
        output, notes = drain.communicate(timeout=60)
        assert drain.returncode == 0 and "every ready node has let go" in output
        assert "context default-context, cluster default-cluster" in output
        assert "4 done, 0 working, 0 silent, 1 not ready, 0 not reporting" in notes and "asleep" in notes
        assert "but asleep (not Ready) may still be connected" in output


def test_a_drain_stays_until_each_holder_has_lifted_theirs(fleet, servers):
    first, member = servers[0], fleet.members[0]

    def run(user, *words, code=0):
        done = fleet.run(*words, first, SUDO_USER=user)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    with lifted_afterwards(fleet, servers):
        run("ana", "drain", "--timeout=10s", "--reason=disk swap, do not lift")
        assert "keeps its earlier deadline" in run("ben", "drain", "--timeout=10m", "--holder=job")
        one, other = fleet.status()["drains"]
        assert {one["holder"], other["holder"]} == {"ana", "job"} and one["deadline"] == other["deadline"]
        member.wait(lambda: (member.server(first)["drain"] or {}).get("reason") == "disk swap, do not lift")
        assert "held by ana (disk swap, do not lift)" in run(
            "ben", "undrain", "--holder=job", "--wait", code=1
        )
        assert fleet.old.server(first)["drain"] and fleet.old.pool()["warnings"] == []
        assert "stays drained fleet-wide, held by ana" in run("cy", "undrain")
        assert [drain["holder"] for drain in fleet.status()["drains"]] == ["ana"]
        assert "lifts the drain held by ana" in run("cy", "undrain", "--all")
        member.wait_good(first)
        assert member.history(first, "undrain")[0]["actor"] == "fleet (cy)"
        orders = json.loads(fleet.run("history", "--json", "--limit=4").stdout)["orders"]
        assert [f"{o['kind']} {o['by']}" for o in orders] == [
            "undrain cy",
            "undrain ben",
            "drain ben",
            "drain ana",
        ]


def test_a_dry_run_writes_nothing_and_is_refused_as_the_real_one_is(fleet, servers):
    before = fleet.call("GET", CONFIG_MAP)
    done = fleet.run("roll", "--exec=false", "--dry-run")
    assert done.returncode == 0 and f"{servers[0]}, {servers[1]}, and then spread the nodes" in done.stdout
    for words in (("drain", servers[0], "--wait"), ("undrain", servers[0]), ("failback",)):
        done = fleet.run(*words, "--dry-run")
        assert done.returncode == 0 and "Nothing was changed" in done.stdout, done.stderr
    denied = fleet.run(
        "roll", "--exec=false", "--dry-run", "--force", "--kubeconfig", fleet.cluster.folder / "n0.conf"
    )
    assert denied.returncode == 1 and "HTTP 403" in denied.stderr
    assert fleet.call("GET", CONFIG_MAP) == before


@pytest.fixture(scope="class")
def lonely(fleet, servers):
    """It lists only the first server. Another lists a dead one, and falls back on the second."""
    lonely = fleet.member("lonely", servers=[servers[0]], discovery="none")
    remote = fleet.member("remote", servers=[f"{HOSTS[3]}:6443"], discovery="none", default=servers[1])
    wait_for(lambda: (found := fleet.report_of("lonely")) and found.status == "ok", timeout=60)
    yield lonely
    for member in (lonely, remote):
        member.stop()
        fleet.remove_node(member.name)


class TestNodesInTrouble:
    def test_exit_4_names_a_frozen_node_and_one_that_set_the_drain_aside(
        self, fleet, servers, connect, lonely
    ):
        first, frozen = servers[0], fleet.members[1]
        client = connect(lonely)
        refused = fleet.run("drain", first)
        assert refused.returncode == 1 and "leave lonely with no good server;" in refused.stderr
        with lifted_afterwards(fleet, servers):
            frozen.process.send_signal(signal.SIGSTOP)
            try:
                done = fleet.run("drain", first, "--timeout=0", "--force", "--wait", "--wait-timeout=4s")
            finally:
                frozen.process.send_signal(signal.SIGCONT)
            assert done.returncode == 4 and not done.stdout and not client.is_closed
            ending = done.stderr.partition("gave up")[2]
            assert re.search(r"silent .*: .*n1", ending) and re.search(
                r"set the drain aside.*: lonely", ending
            )
            assert "asleep" not in ending and "The drain stays" in ending

    def test_nodes_can_be_left_out_and_are_named(self, fleet, servers, lonely):
        first, frozen = servers[0], fleet.members[1]
        with lifted_afterwards(fleet, servers):
            frozen.process.send_signal(signal.SIGSTOP)
            try:
                left_out = ("--ignore-node=lonely", "--ignore-node=remote", "--tolerate=1", *CURRENT)
                done = fleet.run("drain", first, "--timeout=0", "--wait", *left_out)
                waiting = fleet.begin("undrain", first, "--wait")
                assert any("Nodes:" in line for line in waiting.stderr)
                waiting.send_signal(signal.SIGINT)
                assert "The drain stays lifted" in waiting.communicate(timeout=30)[1]
            finally:
                frozen.process.send_signal(signal.SIGCONT)
            assert done.returncode == 0 and "every ready node" not in done.stdout, done.stderr
            assert "lonely (ignored); n1 (tolerated) may still be connected" in done.stdout

    def test_a_node_on_its_fallback_tells_kubectl_describe(self, fleet, lonely):
        def events():
            return fleet.call("GET", "/api/v1/events?fieldSelector=involvedObject.name%3Dremote")[1]["items"]

        assert len(wait_for(events, timeout=60)) == 1
        described = fleet.cluster.kubectl(fleet.entry, "describe", "node", "remote")
        assert re.search(r"Warning +LoadBalancerOnFallback .* on a standby server", described)


def test_mistakes_are_refused_and_change_nothing(fleet, servers):
    # The refusals name the nodes whose reports are current, and earlier tests have frozen n1.
    wait_for(
        lambda: any(node["name"] == "n1" and node["status"] for node in fleet.status()["nodes"]), timeout=90
    )
    before = fleet.call("GET", CONFIG_MAP)
    admin = fleet.cluster.kubeconfig("admin.conf", fleet.entry, fleet.cluster.admin)
    kubelet = fleet.cluster.folder / "n0.conf"
    typo = ("--configmap=lbservice-flet", "--kubeconfig", admin)
    mistakes = {
        "no node knows cp1:6443": ("drain", "cp1:6443"),
        "and not kube-system/lbservice-flet": ("drain", servers[0], *typo),
        "is not drained, and no node knows it": ("undrain", "10.99.0.11:6443"),
        "no node knows 10.99.0.11:6443": ("roll", "--exec=false", servers[0], "10.99.0.11:6443"),
        "no Node matches": ("drain", servers[0], "--selector=zone=z"),
        "HTTP 403": ("undrain", servers[0], "--kubeconfig", kubelet),
    }
    with ThreadPoolExecutor(2) as threads:
        for message, words in mistakes.items():
            real, dry = threads.map(lambda w: fleet.run(*w), (words, (*words, "--dry-run")))
            assert real.returncode == 1 and message in real.stderr
            assert (dry.returncode, dry.stderr) == (1, real.stderr)
    assert fleet.call("GET", CONFIG_MAP) == before
    assert fleet.call("GET", CONFIG_MAP.replace("fleet", "flet"))[0] == 404


def test_a_node_can_write_only_its_own_report(fleet):
    fleet.add_node("new")
    for victim in ("n1", "new"):
        status, answer = fleet.write_report(victim, report(), user="asleep")
        assert status == 403 and "only the report that has its own name" in answer["message"]
    fleet.remove_node("new")
    assert fleet.call("DELETE", f"{REPORTS}/n1", user="asleep")[0] == 403
    assert fleet.call("PATCH", CONFIG_MAP, {"data": {"x": "a:1"}}, user="asleep")[0] == 403
    assert fleet.write_report("asleep", "x" * 65537)[0] == 403
    adopted = report_object("n1", fleet.uids["n1"], report())
    adopted["metadata"]["name"] = "asleep"
    assert fleet.call("PUT", f"{REPORTS}/asleep", adopted, user="asleep")[0] == 403
    assert fleet.write_report("asleep", "é" * 40_000)[0] == 403
    entry = {"manager": "m", "operation": "Apply", "apiVersion": "v1", "fieldsType": "FieldsV1"}
    for padding in (
        {"annotations": {"a": "x" * 250_000}},
        {"labels": {"a": "x"}},
        {"managedFields": [entry | {"fieldsV1": {"f:data": {"f:" + "x" * 250_000: {}}}}]},
        {"ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": "asleep", "uid": "x" * 250_000}]},
    ):
        padded = report_object("asleep", fleet.uids["asleep"], report())
        padded["metadata"] |= padding
        assert fleet.call("PUT", f"{REPORTS}/asleep", padded, user="asleep")[0] == 403, list(padding)
    assert fleet.write_report("asleep", report())[0] == 200


def test_a_bad_report_marks_its_own_node_and_goes_with_it(fleet):
    fleet.add_node("garbled")
    assert fleet.write_report("garbled", '{"version": 7')[0] == 201
    status = fleet.status()
    (silent,) = [node for node in status["nodes"] if node["standing"] == "silent"]
    assert silent["name"] == "garbled" and "not understood" in silent["detail"]
    assert status["counts"]["done"] == 4
    fleet.remove_node("garbled")
    wait_for(lambda: fleet.call("GET", f"{REPORTS}/garbled")[0] == 404, "the garbage collector", 60)


def test_an_operator_drains_from_the_fleet_page(fleet, servers, connect):
    first, second = servers
    client = connect(fleet.members[0], first)
    dashboard, url, link = fleet.dashboard(*CURRENT)

    def visit():
        with chromium() as browser:
            page, complaints = browser.new_page(), []
            page.set_default_timeout(30_000)
            expect.set_options(timeout=30_000)
            page.on("pageerror", lambda error: complaints.append(str(error)))
            page.on("console", lambda m: "Content Security Policy" in m.text and complaints.append(m.text))
            drain = f"{url}/servers/{first}/drain"
            assert page.request.post(drain).status == 401
            page.goto(link)
            assert page.request.post(drain, form={"csrf": "guessed"}).status == 403
            assert page.request.get(url, headers={"Host": "elsewhere.example"}).status == 403
            expect(page.locator(".picture")).to_contain_text("Zone b")
            page.get_by_label(f"Drain {first}", exact=True).click()
            page.get_by_label("Deadline").fill("2s")
            page.get_by_label("Reason").fill("<b>upgrade</b>")
            expect(page.locator("#effect")).to_contain_text(re.compile("within 2 s|No node reports a conn"))
            page.get_by_role("button", name="Drain", exact=True).click()
            order = page.locator(".order", has_text=f"Drain of {first}")
            expect(order).to_contain_text("reason: <b>upgrade</b>")
            expect(order.locator(".status")).to_have_text("▲ unconfirmed")
            expect(order).to_contain_text("May still be connected (not Ready): asleep")
            expect(page.locator(".tiles")).to_contain_text("4 done")
            assert client.is_closed

            page.get_by_label(f"Drain {second}", exact=True).click()
            expect(page.locator("#force")).to_contain_text("every API server")
            page.get_by_role("button", name="Drain", exact=True).click()
            expect(page.locator("main > .note.bad")).to_contain_text("would leave n0, n1, n2, n3")
            # A tick is dropped when its objections change, as they do when a node comes or goes.
            page.get_by_role("checkbox").check()
            fleet.add_node("late")
            heard = fleet.report_of("n0").heard
            fleet.write_report("late", report(good(str(second)), heard=heard))
            expect(page.locator("#force")).to_contain_text("late")
            expect(page.get_by_role("checkbox")).not_to_be_checked()
            fleet.remove_node("late")
            page.get_by_role("link", name="Cancel").click()

            page.get_by_label(f"Undrain {first}").click()
            page.get_by_role("button", name="Undrain").click()
            expect(page.locator("#past .logged").first).to_contain_text(f"Undrain {first} by")
            expect(page.locator(".order")).to_have_count(0)
            expect(page.locator(f"[id='server-{first}']")).to_contain_text("Good for 4 nodes")
            page.get_by_label(f"Fail back to {first}").click()
            expect(page.locator("#effect")).to_contain_text(f"leaves 4 on {first}")
            page.get_by_role("button", name="Fail back").click()
            expect(page.locator(f"[id='server-{first}']")).to_contain_text("4 nodes · 100%")
            page.goto(f"{url}/nodes?standing=not ready")
            page.get_by_role("link", name="asleep").click()
            expect(page.locator(".condition")).to_contain_text("It last said")
            assert not complaints

    # Playwright and pytest-twisted both want the main thread's greenlets.
    with lifted_afterwards(fleet, servers), ThreadPoolExecutor(1) as thread:
        thread.submit(visit).result()
    dashboard.send_signal(signal.SIGINT)
    assert dashboard.communicate(timeout=30)[1] == "" and dashboard.returncode == 0


# An upgrade by hand, as docs/fleet.md gives it.
RUNBOOK = (
    'lbservice drain --fleet "$SERVER" --timeout 1s --reason upgrade --wait',
    'lbservice undrain --fleet "$SERVER" --wait',
    "lbservice failback --fleet --over 1s --wait",
)


@pytest.mark.long
def test_an_upgrade_by_hand_leaves_the_nodes_spread_as_they_began(fleet, servers, connect):
    def follow(step, server=None):
        variables = {
            "SERVER": str(server),
            "KUBECONFIG": str(fleet.kubeconfig),
            "PATH": f"{BIN}:/usr/bin:/bin",
        }
        # Time for the node that does not report is allowed once, and saved the second time.
        script = step.replace("--wait", "--wait" if server is servers[0] else f"--wait -l '{CURRENT[1]}'")
        subprocess.run(
            ["bash", "-ec", script],
            env=environment(fleet.cluster.folder, **variables),
            check=True,
            timeout=180,
        )

    def spread():
        for member in fleet.members:
            if held[member.name].is_closed:
                held[member.name] = connect(member)
        return {
            m.name: address for m in fleet.members for address, s in m.servers().items() if s["connections"]
        }

    drain, undrain, failback = RUNBOOK
    first, second = servers
    held = {}
    for member in fleet.members:
        held[member.name] = connect(member, fleet.report_of(member.name).home)
    began = spread()
    assert len(Counter(began.values())) == 2
    old_client = connect(fleet.old, first)

    def version():
        return fleet.cluster.kubectl(fleet.old.listen, "get", "--raw", "/version")

    with Repeating(version, pause=0.5) as calls:
        follow(drain, first)
        assert old_client.is_closed and fleet.old.server(first)["drain"]["fleet"]
        assert set(spread().values()) == {str(second)}
        assert "fleet" in fleet.members[1].history(first, "drain")[0]["actor"]
        assert fleet.members[1].act(first, "undrain").status == 409
        first.stop(signal.SIGTERM)
        first.start()
        follow(undrain, first)
        assert all(member.server(first)["good"] for member in fleet.everyone)
    assert len(calls.errors) <= 1 < len(calls.results)
    follow(drain, second)
    assert set(spread().values()) == {str(first)}
    follow(undrain, second)
    follow(failback)
    assert spread() == began
    assert fleet.old.pool()["warnings"] == [] and "not understood" not in fleet.old.log


def test_edits_from_everywhere_arrive_and_drains_outlast_the_api(fleet, servers):
    first, second = servers
    cluster = fleet.cluster

    def everywhere(condition):
        for member in fleet.everyone:
            member.wait(lambda member=member: condition(member), timeout=60)

    # Three at once from this version's command, one from the released one, and one from kubectl.
    others = [f"{HOSTS[4]}:{port}" for port in range(1, 5)]
    with ThreadPoolExecutor(4) as threads:
        runs = [threads.submit(fleet.run, "drain", other, "--force") for other in others[:3]]
        runs.append(threads.submit(fleet.run, "drain", others[3], "--force", **fleet.release))
        assert [run.result().returncode for run in runs] == [0] * 4
    config_map = ["-n", "kube-system", "configmap", "lbservice-fleet"]
    cluster.kubectl(second, "patch", *config_map, "-p", json.dumps({"data": {"by-hand": str(first)}}))
    fleet.apply_roles()
    assert len(fleet.call("GET", CONFIG_MAP)[1]["data"]) == 5
    everywhere(lambda member: member.server(first)["drain"])
    refused = fleet.run("drain", second)
    assert refused.returncode == 1 and "every API server" in refused.stderr
    cluster.kubectl(second, "create", "serviceaccount", "default", "-n", "kube-system")
    assert "created" in cluster.kubectl(
        second, "create", "--dry-run=server", "-f", DEPLOY / "static-pod.yaml"
    )

    # It is set aside when it would leave nothing, and lasts through a restart while the API is down.
    second.stop()
    everywhere(lambda member: member.server(first)["drain"]["set_aside"])
    member = fleet.members[0]
    member.wait_warning("set aside")
    assert cluster.kubectl(member.listen, "get", "--raw", "/readyz") == "ok"
    assert fleet.run("status").returncode == 3
    first.stop()
    assert member.restart(signal.SIGKILL).server(first)["drain"]["fleet"]
