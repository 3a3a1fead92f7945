"""``make test-node``: the docs' Ansible command, against a machine that has never seen lbservice."""

import json
import re

from lbservice.base.address import Address
from tests.node.artifacts import build_package
from tests.node.image import GATEWAY, machine_files
from tests.node.machine import Machine, documented
from tests.support import needs
from tests.support.namespace import private_network
from tests.support.programs import run
from tests.support.service import environment, toml


def test_the_playbook_installs_and_its_second_run_changes_nothing(tmp_path, cleanup, make_server):
    needs.root("to build and wire a virtual machine")
    needs.program("ansible-playbook")
    # These need the outside world, so they come before the namespace.
    machine_files()
    (tmp_path / "lbservice.deb").symlink_to(build_package(tmp_path / "package"))
    machine = Machine(tmp_path, cleanup.enter_context(private_network()), cleanup)
    server, default = (make_server(tls=False, address=Address(GATEWAY, port)) for port in (6443, 6444))
    pool = {"listen": "127.0.0.1:7445", "servers": [server], "check": {"type": "http"}}
    (tmp_path / "lbservice.toml").write_text(toml({"pools": {"api": pool}}))
    (tmp_path / "inventory").write_text("[lbservice]\nworker ansible_python_interpreter=/usr/bin/python3\n")
    (tmp_path / "deploy").symlink_to(needs.ROOT / "deploy")
    ansible = {
        "ANSIBLE_SSH_ARGS": f"-F {machine.ssh_config}",
        "ANSIBLE_PIPELINING": "true",
        "ANSIBLE_TIMEOUT": "120",
        "ANSIBLE_HOME": str(tmp_path / "ansible"),
        "ANSIBLE_LOG_PATH": str(tmp_path / "ansible.log"),
        "LC_ALL": "C.UTF-8",
    }
    line = documented("deploying.md", "Many nodes, with Ansible")[0].strip() + f" -e default={default}"

    def changes():
        done = run("bash", "-c", line, cwd=tmp_path, env=environment(tmp_path, **ansible), input="")
        return int(re.search(r"worker +: ok=\d+ +changed=(\d+)", done.stdout)[1])

    machine.wait("systemctl is-active containerd")
    assert changes() > 0
    shown = json.loads(machine.run("curl -fsS http://127.0.0.1:9180/api/pools/api"))
    assert shown["status"] == "ok"
    assert [row["address"] for row in shown["servers"] if row["default"]] == [str(default)]
    assert changes() == 0
