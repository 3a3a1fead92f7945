"""Stand-ins for kubelets, which run the chart's pods with their real commands and probes.

A container is a process with its own mounts and pids. A node is a network namespace. No cgroup is touched.
"""

import ctypes
import http.client
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from tests.support import needs
from tests.support.namespace import private_network
from tests.support.service import BIN, environment

PODS = "/api/v1/namespaces/kube-system/pods"
# A real kubelet waits for 10 s, and twice as long each time.
_RESTART_DELAY = 2
_ENTER = """
mount -t tmpfs none /run
mkdir -p /run/pod /run/secrets/kubernetes.io/serviceaccount
mount --bind "$POD/account" /run/secrets/kubernetes.io/serviceaccount
mount --bind "$POD/run" /run/pod
exec setpriv --bounding-set="$CAPABILITIES" "$@"
"""


def token_of(fleet, pod=None):
    """Through the API, since kubectl has "create token" only from 1.24."""
    spec = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod}} if pod else {}
    path = "/api/v1/namespaces/kube-system/serviceaccounts/lbservice/token"
    code, answer = fleet.call("POST", path, {"spec": spec})
    assert code == 201, answer
    return answer["status"]["token"]


class Pod:
    """One pod on its node. ``image`` holds the environment variables that stand for its image."""

    def __init__(self, node, document, image):
        self.name, (self._spec,) = document["metadata"]["name"], document["spec"]["containers"]
        self._node, self._folder = node, node.folder / self.name
        self._grace = document["spec"]["terminationGracePeriodSeconds"]
        self.restarts, self.is_ready, self.reported = 0, False, None
        for part in ("account", "run"):
            (self._folder / part).mkdir(parents=True)
        (self._folder / "account/token").write_text(token_of(node.fleet, self.name))
        (self._folder / "account/ca.crt").write_bytes(node.fleet.cluster.pki.ca.read_bytes())
        added = self._spec["securityContext"]["capabilities"].get("add", ())
        self._variables = {
            **{each["name"]: each.get("value", node.address) for each in self._spec["env"]},
            "POD": str(self._folder),
            "CAPABILITIES": "-all" + "".join(f",+{name.lower()}" for name in added),
            "STATE_DIRECTORY": str(node.folder / "state"),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "KUBERNETES_SERVICE_HOST": node.fleet.entry.address.host,
            "KUBERNETES_SERVICE_PORT": "6443",
            **image,
        }
        # A probe that hangs must not hold up another pod's. The threads start inside the node's namespace.
        self._probers = ThreadPoolExecutor(2)
        self._start()

    def _start(self):
        words = self._spec["command"] + self._spec["args"]
        words = [word.replace("$(NODE_ADDRESS)", self._node.address) for word in words]
        apart = [needs.program("unshare"), "--mount", "--pid", "--mount-proc", "--kill-child"]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [*apart, "sh", "-ec", _ENTER, "sh", *words],
                cwd=self._folder,
                env=environment(self._folder, **self._variables),
                stdout=log,
                stderr=log,
            )
        self._has_started = False
        self._kill_at = self._restart_at = None
        self._failures, self._next_probe, self._probing = {}, {}, {}

    @property
    def log(self):
        return (self._folder / "log").read_text()

    @property
    def is_running(self):
        return self._process.poll() is None

    @property
    def service_pid(self):
        """Of the process that runs twistd, as this machine numbers it. None if there is none."""
        with suppress(OSError):
            for first in _children(self._process.pid):
                for child in _children(first):
                    if b"--nodaemon" in Path(f"/proc/{child}/cmdline").read_bytes().split(b"\0"):
                        return child
        return None

    def stop(self):
        """SIGTERM, and SIGKILL if it is called again after the grace period."""
        if self._kill_at is None:
            self._kill_at = time.monotonic() + self._grace
            with suppress(OSError):
                for first in _children(self._process.pid):
                    os.kill(first, signal.SIGTERM)
        elif time.monotonic() > self._kill_at:
            self.kill()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def tend(self):
        """Runs the probes that are due, and restarts a container that has ended."""
        if not self.is_running:
            self.is_ready = False
            self._restart_at = self._restart_at or time.monotonic() + _RESTART_DELAY
            if time.monotonic() > self._restart_at:
                self.restarts += 1
                self._start()
        elif self._kill_at is not None:
            self.stop()
        elif not self._has_started:
            verdict = self._verdict("startupProbe")
            if verdict is False:
                self.stop()
            self._has_started = verdict is True
        elif self._verdict("livenessProbe") is False:
            self.stop()
        elif "readinessProbe" not in self._spec:
            self.is_ready = True
        elif (verdict := self._verdict("readinessProbe")) is not None:
            self.is_ready = verdict

    def _verdict(self, kind):
        """True after a pass, False after enough failures in a row, and otherwise None."""
        probe = self._spec[kind]
        if kind not in self._probing and time.monotonic() >= self._next_probe.get(kind, 0):
            self._next_probe[kind] = time.monotonic() + probe["periodSeconds"]
            self._probing[kind] = self._probers.submit(self._passes, probe)
        if kind not in self._probing or not self._probing[kind].done():
            return None
        if self._probing.pop(kind).result():
            self._failures[kind] = 0
            return True
        self._failures[kind] = self._failures.get(kind, 0) + 1
        return False if self._failures[kind] >= probe["failureThreshold"] else None

    def _passes(self, probe):
        if "exec" in probe:
            words = [word.replace("/run/pod", f"{self._folder}/run") for word in probe["exec"]["command"]]
            return subprocess.run(words).returncode == 0
        target = probe["httpGet"]
        connection = http.client.HTTPConnection(target["host"], target["port"], probe["timeoutSeconds"])
        with suppress(OSError), closing(connection):
            connection.request("GET", target["path"])
            return connection.getresponse().status == 200
        return False


def _children(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


class Kubelet:
    """A Node, wired to the caller's network namespace. It acts only when ``sync`` is called.

    ``images`` gives the environment variables for each image tag that is not today's code.
    """

    def __init__(self, number, fleet, network, images, cleanup):
        self.name, self.address = f"node{number}", f"10.97.{number}.2"
        self.fleet, self.folder, self._images = fleet, fleet.cluster.folder / self.name, images
        self.pods = {}
        gateway, home = f"10.97.{number}.1", f"/proc/{threading.get_native_id()}/ns/net"
        with Path(home).open() as outside, private_network() as own:
            self._namespace = cleanup.enter_context(Path(home).open())  # noqa: SIM115
            there = f"/proc/{os.getpid()}/fd/{outside.fileno()}"
            own.ip("link", "add", "eth0", "type", "veth", "peer", "name", self.name, "netns", there)
            own.ip("address", "add", f"{self.address}/24", "dev", "eth0")
            own.ip("link", "set", "eth0", "up")
            own.ip("route", "add", "default", "via", gateway)
        network.ip("address", "add", f"{gateway}/24", "dev", self.name)
        network.ip("link", "set", self.name, "up")
        fleet.add_node(self.name, labels={"kubernetes.io/os": "linux"})
        cleanup.callback(lambda: [pod.kill() for pod in self.pods.values()])

    @contextmanager
    def inside(self):
        """The sockets and processes that are made meanwhile belong to this node."""
        enter = ctypes.CDLL(None).setns
        with Path("/proc/thread-self/ns/net").open() as home:
            assert enter(self._namespace.fileno(), 0) == 0
            try:
                yield
            finally:
                enter(home.fileno(), 0)

    def sync(self, documents):
        """Takes all the DaemonSet's pods, and tends those that are meant for this node."""
        with self.inside():
            for document in documents:
                affinity = document["spec"]["affinity"]["nodeAffinity"]
                (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
                if term["matchFields"][0]["values"] == [self.name]:
                    self._sync_pod(document)

    def _sync_pod(self, document):
        name = document["metadata"]["name"]
        pod = self.pods.get(name)
        if "deletionTimestamp" in document["metadata"]:
            if pod and pod.is_running:
                pod.stop()
            else:
                self.fleet.call("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0")
                self.pods.pop(name, None)
        elif "nodeName" not in document["spec"]:
            binding = {"metadata": {"name": name}, "target": {"name": self.name}}
            self.fleet.call("POST", f"{PODS}/{name}/binding", binding)
        elif pod is None:
            tag = document["spec"]["containers"][0]["image"].rpartition(":")[2]
            self.pods[name] = Pod(self, document, self._images.get(tag, {}))
        else:
            pod.tend()
            if pod.is_ready != pod.reported:
                since = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
                ready = {"type": "Ready", "status": str(pod.is_ready), "lastTransitionTime": since}
                status = {"status": {"phase": "Running", "conditions": [ready]}}
                self.fleet.call("PATCH", f"{PODS}/{name}/status", status)
                pod.reported = pod.is_ready
