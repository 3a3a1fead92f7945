"""A Debian virtual machine under qemu, wired to the test's own network namespace."""

import os
import re
import shutil
import subprocess
import textwrap
import time
from contextlib import suppress
from pathlib import Path

from tests.node.image import GATEWAY, NODE_ADDRESS, machine_files
from tests.support import needs
from tests.support.waiting import wait_for

# Emulation is ten to fifty times slower than the host.
PATIENCE = 900
# Each question costs the machine time that it needs for the answer.
POLL = 4
# Fixed addresses let qemu reuse the code that it has translated, and other clocks are slow to emulate.
_QUICK_KERNEL = "mitigations=off norandmaps tsc=reliable init_on_alloc=0 audit=0 cryptomgr.notests"
_KVM, _EMULATION = ["-accel", "kvm", "-cpu", "host"], ["-accel", "tcg"]
_BOOT = "root=/dev/vda rw console=ttyS0 systemd.show_status=error"


def documented(page, heading):
    """The shell blocks under a heading of the docs, with the example addresses made the test's."""
    text = (needs.ROOT / "docs" / page).read_text()
    section = re.split(r"^#+ ", text.partition(f"# {heading}\n")[2], flags=re.MULTILINE)[0]
    blocks = re.findall(r"```sh\n(.*?) *```", section.replace("192.0.2.1", "10.99.0."), re.DOTALL)
    assert blocks, f"{page} has no commands under {heading}"
    return [textwrap.dedent(block) for block in blocks]


def accelerator(kernel):
    """KVM if this kernel boots under it, and otherwise qemu's emulation.

    That /dev/kvm opens proves little: inside some virtual machines, it runs an ordinary kernel at a crawl.
    """
    words = [
        needs.program("qemu-system-x86_64"),
        "-nodefaults",
        "-display",
        "none",
        "-serial",
        "stdio",
        *_KVM,
    ]
    # With no disk the kernel ends in a panic, and qemu then exits.
    words += ["-no-reboot", "-kernel", kernel, "-append", "console=ttyS0 panic=-1"]
    with suppress(subprocess.TimeoutExpired):
        if (
            b"Unable to mount root"
            in subprocess.run(words, input=b"", capture_output=True, timeout=10).stdout
        ):
            return _KVM
    return _EMULATION


class Machine:
    def __init__(self, folder, network, cleanup):
        files, self.console = machine_files(), folder / "console.log"
        network.ip("tuntap", "add", "tap0", "mode", "tap")
        network.ip("address", "add", f"{GATEWAY}/24", "dev", "tap0")
        network.ip("link", "set", "tap0", "up")
        network.ip("route", "add", "10.96.0.0/24", "via", NODE_ADDRESS)
        self.ssh_config = folder / "ssh_config"
        self.ssh_config.write_text(
            f"Host worker\nHostName {NODE_ADDRESS}\nUser root\nIdentityFile {files / 'key'}\n"
            "IdentitiesOnly yes\nBatchMode yes\nStrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n"
            "LogLevel ERROR\nConnectTimeout 60\nServerAliveInterval 30\nKexAlgorithms curve25519-sha256\n"
            # A login takes seconds under emulation, so commands share one.
            f"ControlMaster auto\nControlPath {folder}/ssh\nControlPersist 60\n"
        )
        self._inbox = folder / "inbox"
        self._inbox.touch()
        os.truncate(self._inbox, 2**30)
        options = {
            # A second processor would spin on locks whenever the host pauses the first.
            "-smp": "1",
            "-m": "3G",
            "-display": "none",
            "-serial": f"file:{self.console}",
            "-kernel": files / "vmlinuz",
            "-initrd": files / "initrd.img",
            "-append": f"{_BOOT} {_QUICK_KERNEL}",
            "-drive": f"file={files / 'disk'},format=raw,if=virtio,snapshot=on",
            "-nic": "tap,ifname=tap0,script=no,downscript=no,model=virtio-net-pci",
            "-device": "virtio-rng-pci",
        }
        acceleration = accelerator(files / "vmlinuz")
        print(f"\nqemu runs with {' '.join(acceleration)}")
        words = [*acceleration, *(str(word) for option in options.items() for word in option)]
        words += ["-drive", f"file={self._inbox},format=raw,if=virtio,readonly=on"]
        self._qemu = subprocess.Popen(
            [needs.program("qemu-system-x86_64"), "-nodefaults", *words], stdin=subprocess.DEVNULL
        )
        cleanup.enter_context(self._qemu)
        cleanup.callback(self._qemu.kill)

    def attempt(self, script):
        """Runs it as root, and stops at the first command that fails."""
        words = [needs.program("ssh"), "-F", self.ssh_config, "worker", 'bash -ec "$(cat)"']
        return subprocess.run(words, input=script, capture_output=True, text=True, timeout=PATIENCE)

    def run(self, script):
        done = self.attempt(script)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def feed(self, source, command):
        """Gives it a file as its input, through a second disk. Emulated, ssh carries only 2 MB a second."""
        with Path(source).open("rb") as file, self._inbox.open("r+b") as inbox:
            shutil.copyfileobj(file, inbox)
            size = file.tell()
        self.run(f"blockdev --flushbufs /dev/vdb\nhead -c {size} /dev/vdb | {command}")

    def put(self, source, target):
        """A target that is empty or ends in a slash is a folder."""
        target += "" if target.rpartition("/")[2] else Path(source).name
        self.feed(source, f"install -m {Path(source).stat().st_mode & 0o777:o} /dev/stdin {target}")

    def wait(self, script):
        def works():
            time.sleep(POLL)
            assert self._qemu.poll() is None, "qemu has exited"
            return self.attempt(script).returncode == 0

        wait_for(works, script, PATIENCE, lambda: self.console.read_text(errors="replace")[-3000:])
