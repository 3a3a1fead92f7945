"""The docs' Ansible command."""

import re
import subprocess

from tests.node.machine import documented
from tests.support import needs
from tests.support.service import environment


def check_the_playbook(node):
    folder = node.folder / "ansible"
    folder.mkdir()
    (folder / "lbservice.deb").symlink_to(node.packages.result()["deb"])
    (folder / "inventory").write_text("[lbservice]\nworker ansible_python_interpreter=/usr/bin/python3\n")
    (folder / "deploy").symlink_to(needs.ROOT / "deploy")
    ansible = {
        "ANSIBLE_SSH_ARGS": f"-F {node.machine.ssh_config}",
        "ANSIBLE_PIPELINING": "true",
        "ANSIBLE_TIMEOUT": "120",
        "ANSIBLE_HOME": str(folder),
        "LC_ALL": "C.UTF-8",
    }

    def play():
        """How many tasks changed something, and how many failed."""
        needs.program("ansible-playbook")
        script = documented("deploying.md", "Many nodes, with Ansible")[0].strip()
        # Under emulation, a start of the service can take longer than adopt waits by default.
        words = ["bash", "-c", f"{script} -e adopt_timeout=10m"]
        done = subprocess.run(
            words, cwd=folder, env=environment(folder, **ansible), input="", text=True, capture_output=True
        )
        counts = re.search(r"worker +: ok=\d+ +changed=(\d+).*failed=(\d+)", done.stdout)
        print(done.stdout, done.stderr)
        return int(counts[1]), int(counts[2])

    # The same version is installed, but not from this file as far as the playbook knows.
    node.run("rm /usr/share/lbservice/etcd.toml")
    changes, failures = play()
    assert changes and not failures
    node.run("test -e /usr/share/lbservice/etcd.toml")
    server = node.wait_served()

    node.run(f"lbservice drain {server}")
    assert play() == (0, 0)
    node.run(f"lbservice undrain {server}")

    # An upgrade that the settings have stopped is never taken for done.
    process = node.process()
    node.run("echo 'mistake = 1' >>/etc/lbservice/lbservice.toml\n! dpkg --install lbservice_*.deb")
    assert play()[1] == 1 and node.process() == process
    node.run("sed -i /^mistake/d /etc/lbservice/lbservice.toml")
    assert play()[1] == 0 and node.process() != process
