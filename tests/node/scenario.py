"""``make test-node``: one node's life, by the docs' own commands. Each step builds on the one before."""

import json
import re
import signal
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from tests.node.artifacts import build_images, build_package
from tests.node.control_plane import ControlPlane, NodeRecord, haproxy_settings
from tests.node.image import machine_files
from tests.node.machine import PATIENCE, Machine, documented
from tests.support import needs
from tests.support.namespace import private_network
from tests.support.service import command
from tests.support.waiting import wait_for

SETTINGS = "/etc/lbservice/lbservice.toml"
RENEWAL_INTERVAL = 10
# The node controller gives up on a node after 50 s without a renewal.
LONGEST_GAP = 40


class Node:
    def __init__(self, folder, cleanup):
        # These need the outside world, so they come before the namespace.
        machine_files()
        self.package = build_package(folder / "package")
        self.upgrade = build_package(folder / "upgrade", ".post1")
        self.images = build_images(folder / "images")
        network = cleanup.enter_context(private_network())
        self.folder = folder
        self.machine = Machine(folder, network, cleanup)
        self.plane = ControlPlane(folder, network, cleanup)
        self.record = NodeRecord(self.plane, cleanup)
        self.machine.wait("systemctl is-active containerd")
        self.run = self.machine.run

    def wait(self, condition, what):
        def journal():
            return self.run("journalctl -n 60 -u lbservice -u kubelet --no-pager")

        return wait_for(condition, what, PATIENCE, journal)

    def pool(self):
        done = self.machine.attempt("curl -fsS http://127.0.0.1:9180/api/pools/api")
        return json.loads(done.stdout) if done.returncode == 0 else {"status": None, "servers": []}

    def wait_renewals(self, count=2):
        enough = len(self.record.renewals) + count
        self.wait(lambda: len(self.record.renewals) >= enough and self.record.is_ready, "Lease renewals")

    def wait_served(self):
        """Until the node is Ready through lbservice alone. Returns the API server that it uses."""

        def active():
            pool = self.pool()
            busy = {s["address"] for s in pool["servers"] if s["state"] == "ACTIVE" and s["connections"]}
            return pool["status"] == "ok" and next((s for s in self.plane.servers if str(s) in busy), None)

        self.wait(active, "the kubelet's connection on a good server")
        self.wait_renewals()
        assert {peer for _, peer in self.connections("kubelet")} == {"127.0.0.1:7445"}
        return self.wait(active, "the kubelet's connection on a good server")

    def connections(self, program):
        lines = self.run("ss -Htnp state established").splitlines()
        return {tuple(line.split()[2:4]) for line in lines if f'(("{program}"' in line}

    def stays_ready(self, name, act):
        self.wait_renewals(1)
        began = self.record.renewals[-1]
        # Just before the next renewal, which is the worst moment.
        time.sleep(max(began + RENEWAL_INTERVAL - 0.5 - time.monotonic(), 0))
        act()
        self.wait_renewals(3)
        gap = max(b - a for a, b in pairwise(t for t in self.record.renewals if t >= began))
        print(f"\n{name}: the longest gap between Lease renewals was {gap:.1f} s")
        assert gap < LONGEST_GAP and not [t for t in self.record.unready if t >= began]

    def client_expiry(self):
        metrics = self.run("curl -fsS http://127.0.0.1:9180/metrics")
        return float(re.search(r"(?m)^lbservice_client_certificate_expiry\S+ (\S+)", metrics)[1])


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    needs.root("to build and wire a virtual machine")
    with ExitStack() as cleanup:
        yield Node(tmp_path_factory.mktemp("node"), cleanup)


def test_the_package_installs_with_no_network_and_no_pip(node):
    install, start = documented("deploying.md", "The Debian package")
    node.machine.put(node.package, "")
    node.run(f"! python3 -m pip --version\nunshare --net bash -e <<'END'\n{install}END")
    node.run(f"sed -i 's/192.0.2.1/10.99.0./g' {SETTINGS}\n{start}")
    node.wait(lambda: node.pool()["status"] == "ok", "the pool to be ok before the join")


def test_the_node_joins_and_is_ready_through_lbservice(node):
    variables = node.plane.allow_joining(node.machine)
    node.run(variables + documented("runbooks.md", "Joining a kubeadm node")[0])
    print(node.run(documented("runbooks.md", "Pointing the kubelet at lbservice")[0]))
    node.wait_served()
    pool = node.pool()
    assert [s["address"] for s in pool["servers"] if s["default"]] == [str(node.plane.join_address)]
    assert pool["sources"] and all(source["ok"] for source in pool["sources"]) and not pool["warnings"]


def test_it_stays_ready_when_its_server_hangs(node):
    server = node.wait_served()
    node.stays_ready("hang", lambda: server.process.send_signal(signal.SIGSTOP))
    server.process.send_signal(signal.SIGCONT)


def test_it_stays_ready_when_its_server_is_killed(node):
    server = node.wait_served()
    node.stays_ready("kill", server.stop)
    server.start()


def test_it_stays_ready_through_a_fleet_wide_drain(node):
    server = node.wait_served()

    def operate(*words):
        flags = ["--fleet", server, "--wait", "--kubeconfig", node.plane.admin_config]
        done = command(node.folder, *words, *flags, timeout=PATIENCE)
        assert done.returncode == 0, done.stdout + done.stderr
        print(done.stdout)

    node.stays_ready("drain", lambda: operate("drain", "--timeout", "10s", "--reason", "upgrade"))
    (drained,) = (s for s in node.pool()["servers"] if s["address"] == str(server))
    assert drained["drain"]["fleet"] and drained["connections"] == 0
    operate("undrain")


def test_the_kubelets_connection_outlives_an_upgrade_and_a_restart(node):
    node.wait_served()
    node.machine.put(node.upgrade, "upgrade.deb")
    before = node.connections("kubelet")
    for name, step in {
        "upgrade": "dpkg --install upgrade.deb",
        "restart": "systemctl restart lbservice",
    }.items():
        process = node.run("systemctl show --value -p MainPID lbservice")
        node.stays_ready(name, lambda step=step: node.run(step))
        assert node.run("systemctl show --value -p MainPID lbservice") != process
        assert node.connections("kubelet") == before
        assert node.run("lbservice status").endswith(".post1")


def test_an_upgrade_that_would_not_start_leaves_the_old_process_serving(node):
    process = node.run("systemctl show --value -p MainPID lbservice")
    node.run(f"echo 'mistake = 1' >>{SETTINGS}")
    refused = node.machine.attempt("dpkg --install upgrade.deb")
    assert refused.returncode and "mistake" in refused.stderr
    assert node.run("systemctl show --value -p MainPID lbservice") == process
    node.run(f"sed -i /^mistake/d {SETTINGS}\ndpkg --configure lbservice")


def test_it_follows_the_kubelets_own_rotation_of_its_certificate(node):
    # A certificate near its end makes the kubelet ask for a new one as soon as it starts.
    now = datetime.now(UTC)
    ending = node.plane.cluster.pki.issue(
        "worker",
        common_name="system:node:worker",
        organization_name="system:nodes",
        not_before=now - timedelta(days=9),
        not_after=now + timedelta(days=1),
    )
    node.machine.put(ending, "/var/lib/kubelet/pki/ending.pem")
    node.run(
        "cd /var/lib/kubelet/pki\nchmod 600 ending.pem\nln -sf $PWD/ending.pem kubelet-client-current.pem"
    )
    node.wait(lambda: node.client_expiry() < time.time() + 2 * 86400, "lbservice to take the ending one")
    node.run("systemctl restart kubelet")
    node.wait(lambda: node.client_expiry() > time.time() + 300 * 86400, "lbservice to take the new one")
    node.run("rm /var/lib/kubelet/pki/ending.pem")
    node.wait_served()


def test_it_reboots_with_the_join_address_dead(node):
    node.plane.join_address.stop()
    boot = node.run("cat /proc/sys/kernel/random/boot_id")
    node.machine.attempt("systemctl reboot")

    def reported_boot():
        return node.plane.get("/api/v1/nodes/worker")["status"]["nodeInfo"]["bootID"]

    node.wait(lambda: reported_boot() != boot, "the kubelet to report from its new boot")
    node.wait_served()
    assert "Traceback" not in node.run("journalctl -u lbservice --no-pager")


def test_it_replaces_haproxy_and_goes_back(node):
    (node.folder / "node.cfg").write_text(haproxy_settings("127.0.0.1:6443"))
    node.machine.put(node.folder / "node.cfg", "/etc/haproxy/haproxy.cfg")
    node.run(
        "systemctl enable --now haproxy\n"
        "sed -i s/127.0.0.1:7445/127.0.0.1:6443/ /etc/kubernetes/kubelet.conf\n"
        "systemctl restart kubelet"
    )
    node.run(documented("runbooks.md", "Pointing the kubelet at lbservice")[0])
    assert [s["address"] for s in node.pool()["servers"] if s["default"]] == ["127.0.0.1:6443"]
    node.run("".join(documented("runbooks.md", "Replacing a node's HAProxy or nginx")))
    node.run("systemctl restart lbservice\nlbservice doctor --state-dir /var/lib/lbservice")
    node.wait_served()
    assert not [s for s in node.pool()["servers"] if s["default"]]

    node.run(documented("runbooks.md", "Going back")[0])
    node.wait_renewals()
    assert {peer for _, peer in node.connections("kubelet")} == {"127.0.0.1:6443"}


def test_removal_keeps_the_state(node):
    node.run("systemctl enable --now lbservice\ndpkg --purge lbservice")
    node.run(f"test -s /var/lib/lbservice/lbservice.db\ntest -s {SETTINGS}\ntest ! -e /opt/lbservice")
    assert not node.run("ss -Htln src 127.0.0.1:7445\nfind /etc/systemd -name 'lbservice*'")


def test_the_static_pod_carries_the_kubelet_that_runs_it(node):
    for image in node.images:
        node.machine.put(image, "image.tar")
        node.run("ctr --namespace k8s.io images import image.tar")
    node.run(
        "sed -i s/127.0.0.1:6443/127.0.0.1:7445/ /etc/kubernetes/kubelet.conf\n"
        "systemctl disable --now haproxy\n"
        "systemctl restart kubelet"
    )
    node.machine.put(needs.ROOT / "deploy/static-pod.yaml", "/etc/kubernetes/manifests/lbservice.yaml")
    node.wait_served()

    def phase():
        pod = node.plane.get("/api/v1/namespaces/kube-system/pods/lbservice-worker")
        return pod and pod["status"]["phase"]

    node.wait(lambda: phase() == "Running", "the mirror pod")
    node.run("rm /etc/kubernetes/manifests/lbservice.yaml")
    node.machine.wait("! pgrep -f 'lbservice ru[n]'")
