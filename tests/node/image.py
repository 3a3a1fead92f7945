"""Builds the virtual machine's disk and a base for container images, from Debian's packages.

Both take minutes, so they are kept in .tools/node. Remove that folder to build them again.
"""

import shutil
import tempfile
from pathlib import Path

from tests.support import needs
from tests.support.programs import run

CACHE = needs.ROOT / ".tools/node"
SUITE = "bookworm"
NODE_ADDRESS = "10.97.0.2"
GATEWAY = "10.97.0.1"
PAUSE_IMAGE = "localhost/pause:latest"

# Python is for Ansible.
_PACKAGES = (
    "ca-certificates conntrack containerd curl dbus haproxy iproute2 iptables kmod linux-image-cloud-amd64 "
    "containernetworking-plugins nftables openssh-server procps python3 systemd-sysv udev"
)
_FILES = {
    "etc/hostname": "worker\n",
    "etc/hosts": f"127.0.0.1 localhost\n{NODE_ADDRESS} worker\n",
    "etc/resolv.conf": "",
    "etc/dpkg/dpkg.cfg.d/quick": "force-unsafe-io\n",
    "etc/kubernetes/manifests/.keep": "",
    "etc/fstab": "/dev/vda / ext4 defaults 0 0\n",
    "etc/sysctl.d/kubernetes.conf": "net.ipv4.ip_forward = 1\n",
    "etc/systemd/network/wired.network": (
        f"[Match]\nName=e*\n[Network]\nAddress={NODE_ADDRESS}/24\nGateway={GATEWAY}\n"
    ),
    # Emulation on a busy host is slow enough to run into the usual 90 s.
    "etc/systemd/system.conf.d/patient.conf": (
        "[Manager]\nDefaultTimeoutStartSec=15min\nDefaultDeviceTimeoutSec=15min\n"
    ),
    "etc/containerd/config.toml": f"""\
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
cni.bin_dir = "/usr/lib/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = true
""",
    # Runs the kubelet from the files that kubeadm writes.
    "etc/systemd/system/kubelet.service": """\
[Unit]
After=containerd.service
StartLimitIntervalSec=0
ConditionPathExists=/var/lib/kubelet/config.yaml
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/usr/bin/kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf \\
  --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS
Restart=always
RestartSec=5
[Install]
WantedBy=multi-user.target
""",
}
_IDLE_UNITS = ("apt-daily.timer", "apt-daily-upgrade.timer", "e2scrub_reap.service", "getty.target")


def _bootstrap(target, packages):
    run(needs.program("mmdebstrap"), "--variant=apt", f"--include={packages}", SUITE, target)


def machine_files():
    """A folder with ``disk``, ``vmlinuz``, ``initrd.img`` and root's ssh ``key``."""
    folder = CACHE / "machine"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            root, built = Path(scratch, "root"), Path(scratch, "built")
            built.mkdir()
            _bootstrap(root, _PACKAGES)
            run(needs.program("ssh-keygen"), "-t", "ed25519", "-N", "", "-C", "test", "-f", built / "key")
            files = _FILES | {"root/.ssh/authorized_keys": (built / "key.pub").read_text()}
            for name, text in files.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_text(text)
            for program in ("kubeadm", "kubectl", "kubelet"):
                shutil.copy(needs.program(program), root / "usr/bin")
            run("systemctl", f"--root={root}", "enable", "systemd-networkd", "kubelet")
            run("systemctl", f"--root={root}", "mask", *_IDLE_UNITS)
            run("systemctl", f"--root={root}", "disable", "haproxy")
            for name in ("vmlinuz", "initrd.img"):
                shutil.copy(root / name, built)
            run(needs.program("mke2fs"), "-q", "-t", "ext4", "-d", root, built / "disk", "6G")
            built.rename(folder)
    return folder


def container_base():
    """A root file system with no Python, as a tar file. It stands in for an image from a registry."""
    base = CACHE / "base.tar"
    if not base.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        _bootstrap(CACHE / "partial.tar", "ca-certificates curl")
        (CACHE / "partial.tar").rename(base)
    return base
