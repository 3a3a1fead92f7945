"""Good and bad upgrades of the chart, with the real DaemonSet controller and three nodes.

The tests share one cluster, and run in this order. All but the last leave a ready pod on every node.
"""

import json
import os
import signal
import time
from contextlib import closing, suppress

import pytest

from lbservice.base.address import Address
from tests.support.cluster import HOSTS
from tests.support.fleet import RealFleet
from tests.support.helm import CHART, helm
from tests.support.pki import Pki
from tests.support.released import unpack_release
from tests.support.servers import Client
from tests.support.service import BIN
from tests.support.stand_in_kubelet import PODS, Kubelet
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster
ADMIN, LISTEN = Address("127.0.0.1", 9180), Address("127.0.0.1", 7446)


class Rollout:
    def __init__(self, cluster, network, cleanup):
        self._cluster, self._cleanup = cluster, cleanup
        (self.server,) = cluster.api_servers(HOSTS[0])
        cluster.controller_manager(self.server, "daemonset")
        self.fleet = RealFleet(cluster, self.server, cleanup)
        self._kubeconfig = cluster.kubeconfig("helm.conf", self.server, cluster.admin)
        self.released_chart = cluster.folder / "0.3.0/deploy/chart"
        # With this flag, no server's certificate is trusted.
        self.wrong_ca = f"--ca={Pki(cluster.folder / 'other-pki').ca}"
        images = {
            "0.3.0": unpack_release(cluster.folder / "0.3.0", "0.3.0"),
            # These pass the trial that comes before a take-over, and go wrong only afterwards.
            "fails-its-checks": self._image_with(self.wrong_ca),
            "cannot-steer": {"CAPABILITIES": "-all"},
        }
        self.nodes = [Kubelet(number, self.fleet, network, images, cleanup) for number in (1, 2, 3)]
        self.most_nodes_at_once = 0

    def _image_with(self, flag):
        """One whose service behaves as if it had been given this flag."""
        folder = self._cluster.folder / "image"
        folder.mkdir()
        (folder / "twistd").write_text(f'#!/bin/sh\nexec {BIN}/twistd "$@" {flag}\n')
        (folder / "twistd").chmod(0o755)
        return {"PATH": f"{folder}:{BIN}:{os.environ['PATH']}"}

    def helm(self, *words):
        helm(self._cluster.folder, *words, "-nkube-system", f"--kubeconfig={self._kubeconfig}")

    def upgrade(self, *values, chart=CHART, flag="--reset-values"):
        """Returns the pods that there were before."""
        before, self.most_nodes_at_once = self.pods, 0
        self.helm("upgrade", "--install", "lbservice", chart, flag, *(f"--set={value}" for value in values))
        return before

    @property
    def pods(self):
        return {pod for node in self.nodes for pod in node.pods.values()}

    def wait(self, condition, what):
        def sync_and_look():
            time.sleep(0.2)
            documents = self.fleet.call("GET", PODS)[1]["items"]
            for node in self.nodes:
                node.sync(documents)
            # A pod that is being deleted no longer counts against maxSurge.
            wanted = {d["metadata"]["name"] for d in documents if "deletionTimestamp" not in d["metadata"]}
            surging = sum(len(wanted & set(node.pods)) > 1 for node in self.nodes)
            self.most_nodes_at_once = max(self.most_nodes_at_once, surging)
            return condition()

        def logs():
            return "\n".join(f"{pod.name}:\n{pod.log[-2500:]}" for pod in self.pods)

        return wait_for(sync_and_look, what, 300, logs)

    def wait_replaced(self, before):
        def is_done():
            return len(self.pods) == len(self.nodes) and all(p.is_ready for p in self.pods - before)

        self.wait(lambda: not self.pods & before and is_done(), "one new, ready pod on each node")

    def wait_surge(self, before):
        """The node that the upgrade has reached, its old pod and its new one."""
        (new,) = self.wait(lambda: self.pods - before, "a new pod")
        (node,) = (node for node in self.nodes if new.name in node.pods)
        (old,) = set(node.pods.values()) - {new}
        return node, old, new

    def check_held_back_and_roll_back(self, before, new):
        assert self.pods == before | {new} and not new.is_ready
        assert all(pod.is_ready and not pod.restarts for pod in before)
        self.helm("rollback", "lbservice")
        self.wait(lambda: self.pods == before, "the new pod to go")
        self.wait(lambda: self.nodes_that_are_well() == self.nodes, "every node to be well")

    def connect(self):
        """A connection through each node's listener."""
        clients = []
        for node in self.nodes:
            with node.inside():
                clients.append(Client(LISTEN, self._cluster.pki.trusting()))
                self._cleanup.callback(clients[-1].close)
                assert clients[-1].ask("/readyz") == "ok"
        return clients

    def pool(self, node):
        """Empty while no process answers."""
        with suppress(OSError), node.inside(), closing(Client(ADMIN)) as client:
            return json.loads(client.ask("/api/pools/api"))
        return {}

    def nodes_that_are_well(self):
        return [node for node in self.nodes if self.pool(node).get("status") == "ok"]


@pytest.fixture(scope="module")
def rollout(shared_cluster, shared_network, module_cleanup):
    rollout = Rollout(shared_cluster, shared_network, module_cleanup)
    rollout.wait_replaced(rollout.upgrade(chart=rollout.released_chart))
    return rollout


def test_a_pod_whose_flags_find_no_good_server_leaves_the_last_releases_process_alone(rollout):
    clients, processes = rollout.connect(), {pod.service_pid for pod in rollout.pods}
    before = rollout.upgrade("extraArgs={--check-path=/mistyped}", flag="--reuse-values")
    _, _, new = rollout.wait_surge(before)
    rollout.wait(lambda: new.restarts >= 2, "the new pod to give up twice")
    assert f"no server passes its check: {rollout.server}: HTTP 403" in new.log
    rollout.check_held_back_and_roll_back(before, new)
    assert {pod.service_pid for pod in rollout.pods} == processes
    assert [client.ask("/readyz") for client in clients] == ["ok"] * 3


def test_a_good_upgrade_takes_one_node_at_a_time_and_keeps_its_connections(rollout):
    clients = rollout.connect()
    rollout.wait_replaced(rollout.upgrade("soakSeconds=1", "monitor.enabled=true"))
    assert rollout.most_nodes_at_once == 1
    assert [client.ask("/readyz") for client in clients] == ["ok"] * 3
    for pod in rollout.pods:
        assert "Traceback" not in pod.log and not pod.restarts


def test_each_pod_discovers_reports_and_serves_its_metrics(rollout):
    for node in rollout.nodes:
        assert rollout.wait(lambda node=node: rollout.fleet.report_of(node.name), "its report").in_cluster
        pool = rollout.pool(node)
        assert [s["source"] for s in pool["servers"] if s["listed"]] == ["kubernetes discovery"]
        assert all(source["ok"] for source in pool["sources"]) and not pool["warnings"]
        with closing(Client(Address(node.address, 9181))) as client:
            assert "lbservice_pool_status" in client.ask("/metrics")
    assert "the kubelet is not protected" in rollout.fleet.run("status").stdout


def test_when_the_new_process_crashes_the_old_pod_serves_again(rollout):
    before = rollout.upgrade("soakSeconds=600")
    _, old, new = rollout.wait_surge(before)
    rollout.wait(lambda: "Took over" in new.log and not old.service_pid, "the handover")
    os.kill(new.service_pid, signal.SIGKILL)
    rollout.wait(lambda: new.restarts and old.service_pid, "the old pod to start its service again")
    rollout.check_held_back_and_roll_back(before, new)


@pytest.mark.parametrize(
    ("image", "reason"),
    [("fails-its-checks", "no server is good"), ("cannot-steer", "it cannot steer pods")],
)
def test_a_pod_that_goes_wrong_after_it_has_taken_over_is_stopped(rollout, image, reason):
    before = rollout.upgrade(f"image.tag={image}", "soakSeconds=8", "startSeconds=10")
    _, old, new = rollout.wait_surge(before)
    rollout.wait(lambda: f"This pod is not ready: {reason}" in new.log, "the new pod to say what is wrong")
    restarts = new.restarts
    rollout.wait(lambda: new.restarts > restarts and old.service_pid, "the old pod to serve again")
    rollout.check_held_back_and_roll_back(before, new)


@pytest.mark.long
def test_the_old_pod_outwaits_a_new_process_that_hangs(rollout):
    rollout.wait_replaced(rollout.upgrade("soakSeconds=10", "startSeconds=30"))
    before = rollout.upgrade("soakSeconds=10", "startSeconds=30", "extraArgs={--log-connections}")
    _, old, new = rollout.wait_surge(before)
    rollout.wait(lambda: "Took over" in new.log and not old.service_pid, "the handover")
    os.kill(new.service_pid, signal.SIGSTOP)
    rollout.wait(lambda: new.restarts and old.service_pid, "the old pod to serve again")
    rollout.check_held_back_and_roll_back(before, new)


@pytest.mark.long
def test_under_the_last_releases_chart_the_same_bad_upgrade_spreads(rollout):
    """The control: these stand-ins and this controller do let an upgrade through, if the chart allows it."""
    rollout.wait_replaced(rollout.upgrade("extraArgs={--log-connections}", chart=rollout.released_chart))
    before = rollout.upgrade(f"extraArgs={{{rollout.wrong_ca}}}", chart=rollout.released_chart)
    rollout.wait(lambda: not rollout.pods & before, "every old pod to be deleted")
    rollout.wait(lambda: not rollout.nodes_that_are_well(), "every node to have no good server")
