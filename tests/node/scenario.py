"""``make test-node``: one node's life, by the docs' own commands. Each step builds on the one before.

``make test-node ALL_STEPS=1`` adds the steps that are marked ``extra``, and takes about twice as long.
"""

import os
import signal
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

from lbservice.reporting.build import VERSION
from tests.node.adoption import check_a_failing_adopt, check_adopt_and_undo
from tests.node.artifacts import LAST_RELEASE
from tests.node.chart import check_the_chart
from tests.node.control_plane import haproxy_settings
from tests.node.machine import PATIENCE, documented
from tests.node.node import KUBECONFIG, SETTINGS, Node
from tests.node.playbook import check_the_playbook
from tests.node.pods import check_a_pod, check_the_drill, delete_the_pod
from tests.support import needs
from tests.support.service import command


def extra(step):
    """It must leave the node as the next step that is not extra expects it."""
    step.__test__ = bool(os.environ.get("ALL_STEPS"))
    return step


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    needs.root("to build and wire a virtual machine")
    with ExitStack() as cleanup:
        yield Node(tmp_path_factory.mktemp("node"), cleanup)


def test_the_package_of_the_last_release_serves(node):
    node.machine.put(node.released.result(), "released.deb")
    node.run(
        "dpkg --install released.deb\n"
        f"sed 's/192.0.2.1/10.99.0./g' /usr/share/lbservice/kubeadm-worker.toml >{SETTINGS}\n"
        "systemctl enable --now lbservice.socket lbservice.service"
    )
    node.wait(lambda: node.pool()["status"] == "ok", "the pool to be ok before the join")


def test_the_node_joins_and_is_ready_through_it(node):
    variables = node.plane.allow_joining(node.machine)
    node.run(variables + documented("join.md", "Joining a kubeadm node")[0])
    node.run("lbservice adopt --timeout 10m")
    node.wait_served()
    pool = node.pool()
    assert [s["address"] for s in pool["servers"] if s["default"]] == [str(node.plane.join_address)]
    assert pool["sources"] and all(source["ok"] for source in pool["sources"]) and not pool["warnings"]


def check_the_handover(node, name, script):
    process, before = node.process(), node.connections("kubelet")
    node.stays_ready(name, lambda: node.run(script))
    assert node.process() != process and before and node.connections("kubelet") == before
    assert node.pool()["version"] == VERSION
    print(node.run("journalctl -u lbservice -o cat | grep 'Took over' | tail -n 1"))


def test_the_kubelets_connection_outlives_the_upgrade(node):
    node.put_package()
    # Building the images would take the processor from the machine while the kubelet waits.
    node.images.result()
    check_the_handover(node, "upgrade", documented("deploying.md", "Installing")[0])
    assert f"from lbservice {LAST_RELEASE}" in node.run("journalctl -u lbservice -o cat")
    weights = node.run("cd /sys/fs/cgroup/system.slice\ncat {lbservice,kubelet}.service/cpu.weight").split()
    assert int(weights[0]) > int(weights[1])
    print(node.run(f"grep VmRSS /proc/{node.process()}/status"))


@extra
def test_the_kubelets_connection_outlives_a_restart(node):
    check_the_handover(node, "restart", "systemctl restart lbservice")
    assert "nothing changed" in node.run("lbservice adopt")


@extra
def test_the_unit_sees_no_secret_but_those_that_its_settings_name(node):
    def sees(path):
        return not node.machine.attempt(f"test -s /proc/{node.process()}/root{path}").returncode

    late = ["/etc/kubernetes/admin.conf", "/etc/kubernetes/pki/ca.key", "/etc/shadow"]
    node.run(f"cp {KUBECONFIG} {late[0]}\necho key >{late[1]}\nuseradd somebody")
    node.wait(lambda: not any(map(sees, late)), "secrets that came after the start to be hidden")
    node.run(f"test -s {late[0]}\ntest -s {late[1]}\ntest -s {late[2]}")
    assert sees(KUBECONFIG)
    families = node.run("systemctl show --value -p RestrictAddressFamilies lbservice")
    dial = "import socket; socket.socket(socket.AF_UNIX).connect('/run/containerd/containerd.sock')"
    python = f'/opt/lbservice/bin/python3 -c "{dial}"'
    node.run(python)
    confined = node.machine.attempt(f"systemd-run -qP -p RestrictAddressFamilies='{families}' {python}")
    assert "Address family not supported" in confined.stderr

    node.run(f"sed -i s/kubelet.conf/admin.conf/ {SETTINGS}\nsystemctl reload lbservice")
    assert sees(late[0]) and "Reloaded" in node.run("lbservice reload").capitalize()
    node.run(f"sed -i s/admin.conf/kubelet.conf/ {SETTINGS}\nsystemctl reload lbservice")
    assert not sees(late[0])
    node.run(f"rm {late[0]} {late[1]}")


@extra
def test_the_kubelets_pods_are_hidden_when_their_folder_is_made_anew(node):
    def last_hiding():
        return node.run("systemctl show --value -p ExecMainStartTimestampMonotonic lbservice-secrets.service")

    def is_hidden():
        return not node.run(f"ls -A /proc/{node.process()}/root/var/lib/kubelet/pods")

    node.run("systemctl stop kubelet\nrm -r /var/lib/kubelet/pods\nsystemctl start kubelet")
    node.machine.wait("touch /var/lib/kubelet/pods/secret")
    node.wait(is_hidden, "the new folder to be hidden")
    node.wait_served()
    before = last_hiding()
    # As a kubelet does whenever a pod comes or goes.
    node.run("cd /var/lib/kubelet\ntouch checkpoint pods/other\nrm -rf checkpoint pods/other pods/secret")
    node.wait_renewals(1)
    assert last_hiding() == before


@extra
def test_an_upgrade_that_would_not_start_leaves_the_old_process_serving(node):
    process = node.process()
    node.run(f"cp /etc/kubernetes/pki/ca.crt /root\necho 'check.ca = \"/root/ca.crt\"' >>{SETTINGS}")
    refused = node.machine.attempt("dpkg --install lbservice_*.deb")
    assert refused.returncode and "hides /root" in refused.stderr and node.process() == process
    node.run(f"sed -i /^check.ca/d {SETTINGS}\ndpkg --configure lbservice")
    assert node.process() != process


@extra
def test_the_socket_may_be_a_bare_port(node):
    node.run(documented("deploying.md", "The units")[0].replace("127.0.0.1:6443", "7445"))
    assert node.run("ss -Htln sport 7445").split()[3::5] == ["*:7445"]
    node.wait_served()
    assert not node.pool()["warnings"]
    node.run(
        "systemctl stop lbservice.socket lbservice\nsystemctl revert lbservice.socket\n"
        "systemctl start lbservice"
    )


@extra
def test_it_stays_ready_when_its_server_hangs(node):
    server = node.wait_served()
    node.stays_ready("hang", lambda: server.process.send_signal(signal.SIGSTOP))
    server.process.send_signal(signal.SIGCONT)


@extra
def test_it_stays_ready_when_its_server_is_killed(node):
    server = node.wait_served()
    node.stays_ready("kill", server.stop)
    server.start()


@extra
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


@extra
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


@extra
def test_it_reboots_with_the_join_address_dead(node):
    node.plane.join_address.stop()
    boot = node.run("cat /proc/sys/kernel/random/boot_id")
    node.machine.attempt("systemctl reboot")

    def reported_boot():
        return node.plane.get("/api/v1/nodes/worker")["status"]["nodeInfo"]["bootID"]

    node.wait(lambda: reported_boot() != boot, "the kubelet to report from its new boot")
    node.wait_served()
    assert "Traceback" not in node.run("journalctl -u lbservice --no-pager")


def test_a_pod_is_protected(node):
    node.import_images()
    check_a_pod(node)


def test_the_drill_passes_by_every_route(node):
    check_the_drill(node)


def test_removal_keeps_the_state(node):
    delete_the_pod(node)
    node.run("rm -r /etc/systemd/system/lbservice.service.d")
    (node.folder / "node.cfg").write_text(haproxy_settings("127.0.0.1:6443"))
    node.machine.put(node.folder / "node.cfg", "/etc/haproxy/haproxy.cfg")
    node.run(
        f"systemctl enable --now haproxy\nsed -i s/:7445/:6443/ {KUBECONFIG}\nsystemctl restart kubelet\n"
        "dpkg --purge lbservice"
    )
    node.run(f"test -s /var/lib/lbservice/lbservice.db\ntest -s {SETTINGS}\ntest ! -e /opt/lbservice")
    assert not node.run("ss -Htln sport 7445\nfind /etc/systemd -name 'lbservice*'")
    assert "lbservice" not in node.run("nft list tables")
    node.run(f"rm -r /var/lib/lbservice /etc/lbservice {KUBECONFIG}.before-lbservice")


def test_an_adopt_that_fails_puts_everything_back(node):
    check_a_failing_adopt(node)


def test_adopt_replaces_haproxy_and_undo_goes_back(node):
    check_adopt_and_undo(node)


def test_the_chart_is_upgraded_under_a_pods_watch(node):
    check_the_chart(node)


@extra
def test_the_playbook(node):
    check_the_playbook(node)


@extra
def test_the_static_pod_carries_the_kubelet_that_runs_it(node):
    node.import_images()
    node.run("dpkg --remove lbservice\nsystemctl disable --now haproxy\nsystemctl restart kubelet")
    node.machine.put(needs.ROOT / "deploy/static-pod.yaml", "/etc/kubernetes/manifests/lbservice.yaml")
    node.wait_served()

    def phase():
        pod = node.plane.get("/api/v1/namespaces/kube-system/pods/lbservice-worker")
        return pod and pod["status"]["phase"]

    node.wait(lambda: phase() == "Running", "the mirror pod")
