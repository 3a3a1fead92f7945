"""Real API servers that ``kubeadm join`` accepts, and a record of the node as they see it."""

import hashlib
import json
import threading
import time
from collections import Counter

import yaml
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from lbservice.base.address import Address
from tests.support import needs
from tests.support.cluster import HOSTS, Cluster, Daemon

TOKEN = "abcdef.0123456789abcdef"
SERVICE_ADDRESS = "10.98.0.1"
# Only the test's pod asks for this, and only this is audited.
AUDITED_PATH = "/livez"
_AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "nonResourceURLs": [AUDITED_PATH]}],
}
_LEASE = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/worker"


def haproxy_settings(listen):
    servers = "".join(f"  server {host} {host}:6443 check\n" for host in HOSTS[:3])
    timeouts = "  timeout connect 5s\n  timeout client 1h\n  timeout server 1h\n"
    return f"listen api\n  mode tcp\n  bind {listen}\n{timeouts}{servers}"


class ControlPlane:
    """Three servers for the node, and an HAProxy to join through.

    A fourth, which is not advertised and gets no faults, serves the controllers and the test.
    """

    def __init__(self, folder, network, cleanup):
        self.folder = folder
        self.cluster = cluster = Cluster(folder, network, cleanup)
        # As kubeadm's: it does not cover 127.0.0.1.
        cluster.serving = cluster.pki.issue("kubernetes", SERVICE_ADDRESS, *HOSTS)
        (folder / "audit.yaml").write_text(yaml.safe_dump(_AUDIT_POLICY))
        self.servers = cluster.api_servers(
            *HOSTS[:3],
            enable_bootstrap_token_auth="true",
            audit_policy_file=folder / "audit.yaml",
            audit_log_path="-",
        )
        (self.observer,) = cluster.api_servers(HOSTS[3], endpoint_reconciler_type="none")
        self.admin_config = cluster.kubeconfig("operator.conf", self.observer, cluster.admin)

        cluster.pki.authority.private_key_pem.write_to_path(folder / "ca.key")
        cluster.controller_manager(
            self.observer,
            "bootstrapsigner,csrapproving,csrsigning,nodelifecycle,"
            "daemonset,garbagecollector,root-ca-cert-publisher,serviceaccount",
            root_ca_file=cluster.pki.ca,
            cluster_signing_cert_file=cluster.pki.ca,
            cluster_signing_key_file=folder / "ca.key",
        )

        words = [needs.program("kube-scheduler"), f"--kubeconfig={self.admin_config}", "--secure-port=0"]
        cleanup.callback(
            Daemon([*words, "--leader-elect=false"], folder / "scheduler.log", None).start().stop
        )

        front = Address(HOSTS[4], 6443)
        (folder / "haproxy.cfg").write_text(haproxy_settings(front))
        words = [needs.program("haproxy"), "-db", "-f", folder / "haproxy.cfg"]
        self.join_address = Daemon(words, folder / "haproxy.log", front).start()
        cleanup.callback(self.join_address.stop)
        self.kubectl("apply", "-f", needs.ROOT / "deploy/fleet-rbac.yaml")

    def kubectl(self, *words):
        return self.cluster.kubectl(self.observer, *words)

    def audited_sources(self):
        """The addresses that the audit logs give for the callers of AUDITED_PATH."""
        lines = (line for server in self.servers for line in server.log.read_text().split("\n")[:-1])
        events = (json.loads(line) for line in lines if line.startswith('{"kind":"Event"'))
        return Counter(address for event in events for address in event["sourceIPs"])

    def allow_joining(self, machine):
        """Runs the phases of ``kubeadm init`` that a join depends on. Returns the join's variables.

        They run in the machine, since kubeadm looks for a container runtime wherever it runs.
        """
        admin = self.cluster.kubeconfig("join.conf", self.join_address, self.cluster.admin)
        flat = self.cluster.kubectl(self.observer, "config", "view", "--flatten", f"--kubeconfig={admin}")
        version = json.loads(self.kubectl("get", "--raw", "/version"))["gitVersion"]
        kubeadm = {"apiVersion": "kubeadm.k8s.io/v1beta4"}
        settings = [
            kubeadm | {"kind": "InitConfiguration", "bootstrapTokens": [{"token": TOKEN}]},
            kubeadm
            | {
                "kind": "ClusterConfiguration",
                "kubernetesVersion": version,
                "controlPlaneEndpoint": str(self.join_address),
            },
        ]
        (self.folder / "admin.conf").write_text(flat)
        (self.folder / "kubeadm.yaml").write_text(yaml.safe_dump_all(settings))
        machine.run("mkdir init")
        for name in ("admin.conf", "kubeadm.yaml"):
            machine.put(self.folder / name, "init/")
        for phase in ("upload-config all", "bootstrap-token"):
            machine.run(f"kubeadm init phase {phase} --config init/kubeadm.yaml --kubeconfig init/admin.conf")
        machine.run("rm -r init")
        key = x509.load_pem_x509_certificate(self.cluster.pki.ca.read_bytes()).public_key()
        digest = hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))
        return f"TOKEN={TOKEN} CA_HASH=sha256:{digest.hexdigest()}\n"

    def get(self, path):
        status, text = self.cluster.get(self.observer.address, path)
        return json.loads(text) if status == 200 else None


class NodeRecord:
    """Notes, twice a second, whether the node is Ready and whether its Lease was renewed."""

    def __init__(self, control_plane, cleanup):
        self.renewals, self.unready, self.is_ready = [], [], False
        self._control_plane, self._ended = control_plane, threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        cleanup.callback(self._thread.join)
        cleanup.callback(self._ended.set)

    def _watch(self):
        last = None
        while not self._ended.wait(0.5):
            lease, node = map(self._control_plane.get, (_LEASE, "/api/v1/nodes/worker"))
            if lease and lease["spec"]["renewTime"] != last:
                last = lease["spec"]["renewTime"]
                self.renewals.append(time.monotonic())
            conditions = node["status"].get("conditions", []) if node else []
            self.is_ready = any((c["type"], c["status"]) == ("Ready", "True") for c in conditions)
            if not self.is_ready:
                self.unready.append(time.monotonic())
