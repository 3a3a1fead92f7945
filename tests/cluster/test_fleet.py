"""Fleet-wide drains through a real API server, with the RBAC that is shipped."""

import json
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import needs
from tests.support.cluster import HOSTS
from tests.support.servers import Client, Repeating
from tests.support.service import BIN, command, environment

pytestmark = pytest.mark.cluster
DEPLOY = needs.ROOT / "deploy"


def runbook_steps():
    section = (needs.ROOT / "docs/runbooks.md").read_text().partition("## Upgrading a control plane")[2]
    return re.findall(r"```sh\n(.*?)```", section.partition("\n## ")[0], re.DOTALL)


def test_one_command_drains_five_instances_and_one_lifts_it(cluster, make_service, cleanup):
    first, second = cluster.api_servers(*HOSTS[:2])
    cluster.kubectl(first, "apply", "-f", DEPLOY / "fleet-rbac.yaml")
    kubelet, admin = (
        cluster.kubeconfig("kubelet.conf", first, cluster.kubelet),
        cluster.kubeconfig("a.conf", second, cluster.admin),
    )
    fleet = [make_service({"kubeconfig": kubelet, "fleet": True}).start() for _ in range(5)]
    held = []
    for service in fleet:
        service.wait_good(first, second, timeout=60).act(first, "failback")
        held.append(Client(service.listen, cluster.pki.trusting()))
        cleanup.callback(held[-1].close)
        held[-1].ask("/readyz")

    def everywhere(condition):
        for service in fleet:
            service.wait(lambda service=service: condition(service), timeout=60)

    def follow(step):
        variables = {
            "SERVER": str(first),
            "KUBECONFIG": str(admin),
            "PATH": f"{BIN}:{needs.ROOT}/.tools/bin:/usr/bin:/bin",
        }
        script = re.sub(r"^ *SERVER=.*", "", step, flags=re.MULTILINE).replace(
            "--timeout 60s", "--timeout 3s"
        )
        assert "192.0.2." not in script
        subprocess.run(
            ["bash", "-ec", script], env=environment(cluster.folder, **variables), check=True, timeout=120
        )

    # The upgrade runbook, under traffic.
    drain, undrain = runbook_steps()[:2]
    with Repeating(lambda: cluster.kubectl(fleet[0].listen, "get", "--raw", "/version"), pause=0.3) as calls:
        follow(drain)
        assert all(client.is_closed for client in held)
        everywhere(lambda service: service.server(first)["drain"]["fleet"])
        assert "fleet" in fleet[1].history(first, "drain")[0]["actor"]
        assert fleet[1].act(first, "undrain").status == 409
        first.stop(signal.SIGTERM)
        first.start()
        follow(undrain)
        everywhere(lambda service: service.server(first)["good"])
    assert len(calls.errors) <= 1 < len(calls.results)

    # Concurrent edits all arrive, and kubectl can edit too.
    others = [f"{HOSTS[4]}:{port}" for port in range(1, 5)]
    with ThreadPoolExecutor(4) as threads:
        runs = threads.map(
            lambda s: command(cluster.folder, "drain", "--fleet", s, "--kubeconfig", admin), others
        )
        assert [run.returncode for run in runs] == [0] * 4
    config_map = ["-n", "kube-system", "configmap", "lbservice-fleet"]
    cluster.kubectl(second, "patch", *config_map, "-p", json.dumps({"data": {"by-hand": str(first)}}))
    assert len(json.loads(cluster.kubectl(second, "get", *config_map, "-o", "json"))["data"]) == 5
    everywhere(lambda service: service.server(first)["drain"])
    refused = command(cluster.folder, "drain", "--fleet", second, "--kubeconfig", admin)
    assert refused.returncode == 1 and "every API server" in refused.stderr
    assert "HTTP 403" in command(cluster.folder, "undrain", "--fleet", first, "--kubeconfig", kubelet).stderr
    cluster.kubectl(second, "create", "serviceaccount", "default", "-n", "kube-system")
    assert "created" in cluster.kubectl(
        second, "create", "--dry-run=server", "-f", DEPLOY / "static-pod.yaml"
    )

    # It is set aside when it would leave nothing, and lasts through a restart while the API is down.
    second.stop()
    everywhere(lambda service: service.server(first)["drain"]["set_aside"])
    fleet[0].wait_warning("set aside")
    assert cluster.kubectl(fleet[0].listen, "get", "--raw", "/readyz") == "ok"
    first.stop()
    assert fleet[0].restart(signal.SIGKILL).server(first)["drain"]["fleet"]
