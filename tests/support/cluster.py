"""Real etcd members and kube-apiservers, for use inside a private network namespace."""

import http.client
import signal
import subprocess
from contextlib import closing, suppress

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from lbservice.base.address import Address
from tests.support import needs
from tests.support.kubeconfigs import write_kubeconfig
from tests.support.pki import Pki
from tests.support.programs import run
from tests.support.service import environment
from tests.support.waiting import wait_for

# Kubernetes accepts no loopback address as an endpoint. These exist only in the namespace.
HOSTS = [f"10.99.0.{n}" for n in range(1, 6)]
STARTUP = 120


class Daemon:
    def __init__(self, words, log, address):
        self.words, self.log, self.address, self.process = words, log, address, None

    def __str__(self):
        return str(self.address)

    def start(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self.words, stdout=log, stderr=log, env=environment(self.log.parent)
            )
        return self

    def stop(self, how=signal.SIGKILL):
        if self.process:
            self.process.send_signal(how)
            self.process.wait(STARTUP)


class Cluster:
    def __init__(self, folder, network, cleanup):
        self.folder, self._cleanup = folder, cleanup
        for host in HOSTS:
            network.add_host(host)
        self.pki = Pki(folder / "pki")
        self.serving = self.pki.issue("127.0.0.1", "kubernetes", *HOSTS)
        self.admin = self.pki.issue_raw("admin", "system:masters")
        self.kubelet = self.pki.issue_raw("system:node:worker", "system:nodes")
        self._trust = self.pki.trusting()
        self._trust.load_cert_chain(self.admin)
        self._signing_key, self._storage = folder / "sa.key", None
        key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
        self._signing_key.write_bytes(
            key.private_bytes(
                pem, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
            )
        )

    def _daemon(self, program, address, **flags):
        words = [
            needs.program(program),
            *(f"--{key.replace('_', '-')}={value}" for key, value in flags.items()),
        ]
        daemon = Daemon(words, self.folder / f"{program}-{address.host}.log", address)
        self._cleanup.callback(daemon.stop)
        return daemon.start()

    def etcd(self, host, peers, state="new", **flags):
        return self._daemon(
            "etcd",
            Address(host, 2379),
            name=host,
            data_dir=self.folder / f"etcd-{host}",
            listen_client_urls=f"https://{host}:2379",
            advertise_client_urls=f"https://{host}:2379",
            listen_peer_urls=f"http://{host}:2380",
            initial_advertise_peer_urls=f"http://{host}:2380",
            initial_cluster=",".join(f"{peer}=http://{peer}:2380" for peer in peers),
            initial_cluster_state=state,
            cert_file=self.serving,
            key_file=self.serving,
            trusted_ca_file=self.pki.ca,
            client_cert_auth="true",
            **flags,
        )

    def api_servers(self, *hosts, **flags):
        if self._storage is None and "etcd_servers" not in flags:
            self._storage = self.etcd(HOSTS[0], HOSTS[:1])
            self.wait_ready(self._storage, path="/health")
        servers = [self._api_server(host, flags) for host in hosts]
        self.wait_ready(*servers)
        return servers

    def stacked_api_servers(self, *hosts):
        """Each uses only the etcd member on its own host, as kubeadm's do. The caller starts those."""
        servers = [self._api_server(host, {"etcd_servers": f"https://{host}:2379"}) for host in hosts]
        self.wait_ready(*servers)
        return servers

    def _api_server(self, host, flags):
        usual = {
            "etcd_servers": f"https://{self._storage}",
            "etcd_cafile": self.pki.ca,
            "etcd_certfile": self.serving,
            "etcd_keyfile": self.serving,
            "bind_address": host,
            "advertise_address": host,
            "secure_port": 6443,
            "tls_cert_file": self.serving,
            "tls_private_key_file": self.serving,
            "client_ca_file": self.pki.ca,
            "service_account_key_file": self._signing_key,
            "service_account_signing_key_file": self._signing_key,
            "service_account_issuer": "https://kubernetes.default.svc",
            "service_cluster_ip_range": "10.98.0.0/24",
            "authorization_mode": "Node,RBAC",
            "enable_admission_plugins": "NodeRestriction",
            "shutdown_delay_duration": "3s",
            "shutdown_watch_termination_grace_period": "1s",
        }
        return self._daemon("kube-apiserver", Address(host, 6443), **usual | flags)

    def controller_manager(self, server, controllers="garbage-collector-controller", **flags):
        usual = {
            "kubeconfig": self.kubeconfig(f"controllers-{server}.conf", server, self.admin),
            "controllers": controllers,
            "leader_elect": "false",
            "secure_port": 0,
        }
        return self._daemon("kube-controller-manager", Address("localhost", 0), **usual | flags)

    def scheduler(self, server, lease="kube-scheduler"):
        """It exits if it loses its Lease."""
        flags = {"kubeconfig": self.kubeconfig(f"{lease}.conf", server, self.admin), "secure_port": 0}
        return self._daemon("kube-scheduler", Address(lease, 0), leader_elect_resource_name=lease, **flags)

    def get(self, address, path):
        with closing(http.client.HTTPSConnection(*address, timeout=10, context=self._trust)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def wait_ready(self, *daemons, path="/readyz"):
        for daemon in daemons:

            def ready(daemon=daemon):
                with suppress(OSError):
                    return self.get(daemon.address, path)[0] == 200

            wait_for(
                ready, f"{daemon} to be ready", STARTUP, lambda daemon=daemon: daemon.log.read_text()[-3000:]
            )

    def kubeconfig(self, name, server, pem):
        return write_kubeconfig(self.folder / name, server, self.pki.ca, pem)

    def kubectl(self, server, *words):
        config = self.kubeconfig(f"admin-{server}.conf", server, self.admin)
        flags = [f"--kubeconfig={config}", f"--cache-dir={self.folder}/cache", "--request-timeout=20s"]
        return self._run("kubectl", *flags, *words)

    def etcdctl(self, server, *words):
        flags = [f"--cacert={self.pki.ca}", f"--cert={self.serving}", f"--key={self.serving}"]
        return self._run("etcdctl", f"--endpoints=https://{server}", *flags, "--command-timeout=20s", *words)

    def _run(self, program, *words):
        return run(needs.program(program), *words, timeout=60, env=environment(self.folder)).stdout
