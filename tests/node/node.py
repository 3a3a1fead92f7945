"""The machine, its control plane and the packages, and the questions that the steps ask of them."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from tests.node.artifacts import build_images, build_packages, build_released_package
from tests.node.control_plane import SERVICE_ADDRESS, ControlPlane, NodeRecord
from tests.node.image import machine_files
from tests.node.machine import PATIENCE, POLL, Machine
from tests.support import needs
from tests.support.namespace import private_network
from tests.support.waiting import wait_for

SETTINGS = "/etc/lbservice/lbservice.toml"
KUBECONFIG = "/etc/kubernetes/kubelet.conf"
RENEWAL_INTERVAL = 10
# The node controller gives up on a node after 50 s without a renewal.
LONGEST_GAP = 40
# A node is Ready only once it has a network plugin.
_ADDRESSES = {"type": "host-local", "subnet": "10.96.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
_NETWORK = {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": _ADDRESSES}]}


class Node:
    def __init__(self, folder, cleanup):
        self.folder = folder
        machine_files()
        # Builds need the outside world, so their thread starts before the namespace.
        self.builder = cleanup.enter_context(ThreadPoolExecutor(1))
        self.released = self.builder.submit(build_released_package, folder / "released")
        self.build(folder / "today")
        network = cleanup.enter_context(private_network())
        self.machine = Machine(folder, network, cleanup)
        self.plane = ControlPlane(folder, network, cleanup)
        self.record = NodeRecord(self.plane, cleanup)
        self.machine.wait("systemctl is-active containerd")
        self.run = self.machine.run
        self.run(f"mkdir -p /etc/cni/net.d\necho '{json.dumps(_NETWORK)}' >/etc/cni/net.d/10-pods.conflist")

    def build(self, folder):
        self.packages = self.builder.submit(build_packages, folder, "deb", "tar")
        self.images = self.builder.submit(
            lambda: build_images(folder / "images", self.packages.result()["tar"])
        )
        self._has_images = False

    def put_package(self):
        self.run("rm -f lbservice_*.deb")
        self.machine.put(self.packages.result()["deb"], "")

    def import_images(self):
        if not self._has_images:
            for image in self.images.result():
                self.machine.feed(image, "ctr --namespace k8s.io images import -")
        self._has_images = True

    def start_kube_proxy(self):
        if self.machine.attempt("test -e proxy.conf").returncode:
            self.machine.put(needs.program("kube-proxy"), "/usr/bin/")
            (self.folder / "proxy.conf").write_text(self.plane.kubectl("config", "view", "--flatten"))
            self.machine.put(self.folder / "proxy.conf", "")
        command = "kube-proxy --kubeconfig /root/proxy.conf --proxy-mode nftables"
        self.run(f"systemctl is-active kube-proxy || systemd-run --collect --unit kube-proxy {command}")
        self.machine.wait(f"curl -ks --max-time 5 https://{SERVICE_ADDRESS}/readyz")

    def wait(self, condition, what):
        def journal():
            return self.run("journalctl -n 60 -u lbservice -u kubelet --no-pager")

        return wait_for(lambda: condition() or time.sleep(POLL), what, PATIENCE, journal)

    def process(self, unit="lbservice"):
        return self.run(f"systemctl show --value -p MainPID {unit}")

    def pool(self):
        done = self.machine.attempt("curl -fsS http://127.0.0.1:9180/api/pools/api")
        return json.loads(done.stdout) if done.returncode == 0 else {"status": None, "servers": []}

    def wait_renewals(self, count=2):
        enough = len(self.record.renewals) + count
        self.wait(lambda: len(self.record.renewals) >= enough and self.record.is_ready, "Lease renewals")

    def wait_served(self):
        """Until the node is Ready through lbservice alone. Returns the API server that it uses."""

        def in_use():
            pool = self.pool()
            # At a cold start the kubelet may reach one server, and another become ACTIVE.
            busy = {s["address"] for s in pool["servers"] if s["good"] and s["connections"]}
            return pool["status"] == "ok" and next((s for s in self.plane.servers if str(s) in busy), None)

        self.wait(in_use, "the kubelet's connection on a good server")
        self.wait_renewals()
        assert self.kubelet_peers() == {"127.0.0.1:7445"}
        return self.wait(in_use, "the kubelet's connection on a good server")

    def connections(self, program):
        lines = self.run("ss -Htnp state established").splitlines()
        return {tuple(line.split()[2:4]) for line in lines if f'(("{program}"' in line}

    def kubelet_peers(self):
        return {peer for _, peer in self.connections("kubelet")}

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
