"""The kubeadm upgrade script, with a PATH that holds only stand-ins for the programs that it runs."""

import shutil
import subprocess

import pytest

from tests.support.needs import ROOT

SCRIPT = ROOT / "deploy/examples/kubeadm-upgrade.sh"
# Each notes its call, and reads its input as a package's scripts may. The call that FAIL begins fails once.
RECORDER = """
call="${0##*/} $*"
echo "$call" >> "$CALLS"
while read -r line; do :; done
case $call in "$FAIL"*) [ -e "$CALLS.failed" ] || { : > "$CALLS.failed"; exit 1; } ;; esac
"""
# Like the real one, it joins its arguments for a shell.
SSH = 'while [ "$1" != -- ]; do shift; done; echo "ssh $2" >> "$CALLS"; shift 2; exec sh -c "$*"'


@pytest.fixture
def upgrade(tmp_path):
    def upgrade(version="1.34.2", index=1, node="cp1", fail="nothing", manager="apt-get"):
        programs = dict.fromkeys((manager, "apt-mark", "kubeadm", "kubectl", "systemctl", "sleep"), RECORDER)
        for name, text in (programs | {"ssh": SSH, "sudo": 'shift; exec "$@"'}).items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
            (tmp_path / name).chmod(0o755)
        (tmp_path / "sh").symlink_to(shutil.which("sh"))
        (calls := tmp_path / "calls").touch()
        variables = {"PATH": str(tmp_path), "CALLS": str(calls), "FAIL": fail}
        variables |= {"LBSERVICE_HOST": "192.0.2.11", "LBSERVICE_NODE": node, "LBSERVICE_INDEX": str(index)}
        done = subprocess.run([SCRIPT, version], env=variables, capture_output=True, text=True, timeout=30)
        return done, calls.read_text().splitlines()

    return upgrade


@pytest.mark.parametrize(("index", "step"), [(1, "apply --yes v1.34.2"), (2, "node"), (11, "node")])
def test_the_first_host_applies_the_upgrade_and_the_others_follow(upgrade, index, step):
    done, calls = upgrade("v1.34.2", index)
    install = "apt-get install --yes --allow-change-held-packages {}=1.34.2-*".format
    assert done.returncode == 0, done.stderr
    assert [call for call in calls if not call.startswith(("apt-get update", "apt-mark"))] == [
        "ssh 192.0.2.11",
        install("kubeadm"),
        f"kubeadm upgrade {step}",
        "kubectl drain cp1 --ignore-daemonsets --delete-emptydir-data --timeout=10m",
        install("kubelet"),
        install("kubectl"),
        "systemctl daemon-reload",
        "systemctl restart kubelet",
        "kubectl uncordon cp1",
    ]


def test_a_host_with_no_apt_uses_dnf(upgrade):
    done, calls = upgrade(manager="dnf")
    installed = [call.split()[-1] for call in calls if call.startswith("dnf install")]
    assert done.returncode == 0 and installed == ["kubeadm-1.34.2", "kubelet-1.34.2", "kubectl-1.34.2"]


@pytest.mark.parametrize("fail", ["apt-get install", "kubeadm", "kubectl drain", "systemctl restart"])
def test_it_stops_at_the_first_step_that_fails(upgrade, fail):
    done, calls = upgrade(fail=fail)
    assert done.returncode == 1 and calls[-1].startswith(fail)


def test_it_waits_for_the_api_to_take_the_node_back(upgrade):
    done, calls = upgrade(fail="kubectl uncordon")
    assert done.returncode == 0 and calls[-3:] == ["kubectl uncordon cp1", "sleep 5", "kubectl uncordon cp1"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"version": ""}, "give the new version"),
        ({"version": "1.34"}, "give the new version"),
        ({"version": "1.34.2 now"}, "only digits and dots"),
        ({"node": ""}, "no Node has the address 192.0.2.11"),
        ({"node": "two words"}, "not a Node's name"),
    ],
)
def test_bad_input_is_refused_before_the_host_is_touched(upgrade, given, cause):
    done, calls = upgrade(**given)
    assert (done.returncode, calls) == (2, []) and cause in done.stderr
