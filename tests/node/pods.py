"""A real pod, behind a real network plugin and kube-proxy, first without ``pods`` and then with it."""

import json
import signal

from lbservice.cli.drill.plan import LISTENER, POD, SERVICE
from tests.node.artifacts import IMAGE
from tests.node.control_plane import AUDITED_PATH, SERVICE_ADDRESS
from tests.node.machine import documented
from tests.node.node import SETTINGS

_NAME = "caller"
# Any answer will do, since TLS is end to end. Go's clients also ask again after a reset.
_CALLS = f"""
while :; do
    curl -ks -o /dev/null -m 60 --retry 1 --retry-all-errors --retry-max-time 30 \\
        https://{SERVICE_ADDRESS}{AUDITED_PATH} && echo answered || echo failed
    sleep 1
done
"""


def _start_pod(node):
    container = {"name": _NAME, "image": IMAGE, "imagePullPolicy": "Never", "command": ["sh", "-c", _CALLS]}
    spec = {"nodeName": "worker", "automountServiceAccountToken": False, "containers": [container]}
    spec |= {"serviceAccountName": _NAME, "terminationGracePeriodSeconds": 1, "dnsPolicy": "Default"}
    objects = [{"kind": "ServiceAccount"}, {"kind": "Pod", "spec": spec}]
    items = [{"apiVersion": "v1", "metadata": {"name": _NAME}, **item} for item in objects]
    manifest = node.folder / "caller.json"
    manifest.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    node.plane.kubectl("apply", "-f", manifest)


def _calls(node):
    log = node.machine.attempt(f"cat /var/log/pods/default_{_NAME}_*/{_NAME}/*.log").stdout
    return [line.split()[-1] for line in log.splitlines()]


def _wait_calls(node, count):
    enough = len(_calls(node)) + count
    node.wait(lambda: len(_calls(node)) >= enough, "the pod's calls")


def check_a_pod(node):
    node.start_kube_proxy()
    _start_pod(node)
    _wait_calls(node, 3)
    address = node.plane.get(f"/api/v1/namespaces/default/pods/{_NAME}")["status"]["podIP"]
    under_kube_proxy = node.plane.audited_sources()
    assert set(under_kube_proxy) == {address}

    granting = documented("deploying.md", "Capabilities for steering")[0]
    node.run(f"echo 'pods = true' >>{SETTINGS}\n{granting}")
    node.wait(lambda: (node.pool().get("pods") or {}).get("state") == "diverting", "the pod to be steered")
    server = node.wait_served()
    server.process.send_signal(signal.SIGSTOP)
    try:
        _wait_calls(node, 10)
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert set(_calls(node)) == {"answered"}
    assert set(node.plane.audited_sources() - under_kube_proxy) == {address}
    assert node.pool()["pods"]["accepted"] >= 10


def drill(node, prefix=""):
    """The names of the routes that it tried. ``prefix`` is a command that runs it somewhere else."""
    # The last hang may have left a server that is not good yet.
    node.wait(lambda: node.pool()["status"] == "ok", "every server to be good")
    result = json.loads(node.run(f"{prefix} lbservice drill --for 40s --json"))
    print("", *(f"{route['name']}: {route['summary']}" for route in result["routes"]), sep="\n")
    assert result["passed"]
    return [route["name"] for route in result["routes"]]


def check_the_drill(node):
    """The pod of ``check_a_pod`` is still calling."""
    routes = []
    node.stays_ready("drill", lambda: routes.extend(drill(node)))
    assert routes == [LISTENER, SERVICE, POD]
    _wait_calls(node, 2)
    assert set(_calls(node)) == {"answered"}


def delete_the_pod(node):
    node.plane.kubectl("delete", "pod", _NAME, "--wait=false")
