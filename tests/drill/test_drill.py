"""The drill, on a node in a network namespace. It must pass only when failover works."""

import json
import signal
import subprocess
from contextlib import closing

import pytest

from tests.support import needs
from tests.support.pod_scene import Scene, start
from tests.support.pods import SERVICE
from tests.support.service import BIN, environment
from tests.support.waiting import wait_for

# Long enough for a busy machine to find the hang.
FOR = ["--for", "10s"]


@pytest.fixture
def node(network, make_server, pki, tmp_path, cleanup):
    return Scene(make_server, pki, tmp_path, cleanup).node(check={"ca": pki.ca})


def heed_ctrl_c():
    """A shell's background jobs ignore it, and so would all that they start."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def has_rule(node):
    return "lbservice_drill" in node.nft("list tables")


def test_it_passes_by_the_listener_and_the_service_and_is_told_as_a_drill(node):
    service, first = start(node), node.servers[0]
    done = service.command("drill", *FOR, "--pod-network", node.routed.path, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["passed"], result["server"]) == (0, True, str(first)), done.stdout
    assert [route["address"] for route in result["routes"]] == [str(service.listen), *[str(SERVICE)] * 2]
    assert all(route["freed_after"] and route["new_worked"] for route in result["routes"])
    assert not has_rule(node)
    service.wait_good(first)
    incident = service.pool()["last_incident"]
    assert incident["closed"] >= 3 and "drill" in incident["summary"].lower()


def test_it_fails_with_a_check_that_cannot_see_a_hang(node):
    node.settings |= {"pods": False, "check": {"type": "tcp"}}
    done = node.lbservice.start().wait_good(*node.servers).command("drill", *FOR)
    assert done.returncode == 1 and "never freed" in done.stdout and "cannot see a hang" in done.stdout


def test_it_fails_if_new_connections_of_pods_go_on_reaching_the_hung_server(node):
    service = start(node)
    rule = f"ip daddr {SERVICE.host} tcp dport 443 dnat to {node.servers[0]}"
    node.nft(f"table ip plugin {{ chain first {{ type nat hook prerouting priority -120; {rule}; }}; }}")
    done = service.command("drill", *FOR, "--pod-network", node.routed.path)
    assert done.returncode == 1, done.stdout
    assert [line.split()[0] for line in done.stdout.splitlines()[:3]] == ["ok", "ok", "FAILED"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pods_except": ["10.0.0.0/8"]}, "is not seen by lbservice"),
        ({"check": {"type": "tcp"}}, "new connections are left to kube-proxy"),
    ],
)
def test_it_fails_without_harm_if_pods_are_not_steered(node, settings, cause):
    node.settings |= settings
    service = node.lbservice.start().wait_good(*node.servers)
    service.wait(lambda: service.pods()["state"] != "paused")
    done = service.command("drill")
    assert done.returncode == 1 and "nothing was dropped" in done.stderr and cause in done.stderr
    assert not service.pool()["last_incident"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT, signal.SIGSTOP])
def test_whatever_becomes_of_the_command_the_hang_ends(node, cleanup, how):
    node.settings["pods"] = False
    service = node.lbservice.start().wait_good(*node.servers)
    seconds = "5s" if how == signal.SIGSTOP else "60s"
    words = [BIN / "lbservice", "drill", "--for", seconds, "--state-dir", service.state]
    with node.entered():
        command = subprocess.Popen(words, env=environment(node.folder), preexec_fn=heed_ctrl_c)
    cleanup.enter_context(command)
    cleanup.callback(command.kill)
    wait_for(lambda: has_rule(node))
    command.send_signal(how)
    if how == signal.SIGSTOP:
        assert "another drill is running" in service.command("drill", "--dry-run").stderr
    else:
        command.wait(20)
        wait_for(lambda: not has_rule(node))
    with closing(
        node.lan.trust.wrap_socket(node.connect(node.servers[0].address, 20), server_hostname=SERVICE.host)
    ):
        service.wait_good(*node.servers)


def test_a_dry_run_and_every_refusal_drop_nothing(node):
    service, (first, second) = start(node), node.servers

    def refusal(*words):
        done = service.command("drill", *words)
        assert done.returncode == 1
        return done.stderr

    done = service.command("drill", "--dry-run")
    assert done.returncode == 0 and f"{first} will look hung to this node for 15 s" in done.stdout
    assert f"first run: lbservice failback {second}" in refusal(second.address.host)
    assert "--for must be from 5 s" in refusal("--for", "1h")
    assert "--pod-network: there is no file" in refusal("--pod-network", "/nowhere")
    unprivileged = [needs.program("setpriv"), "--bounding-set=-net_admin", BIN / "lbservice"]
    with pytest.raises(AssertionError, match="run it as root"):
        node.run(*map(str, unprivileged), "drill", "--state-dir", service.state)
    service.act(second, "drain")
    assert "would cut this node off" in refusal()
    assert not service.pool()["last_incident"]


def test_it_is_refused_if_the_service_has_a_proxy_from_its_own_environment(node):
    node.settings |= {"proxy": "environment", "pods": False}
    # The servers are exempt, so that they are good although no proxy runs.
    exempt = ",".join(server.address.host for server in node.servers)
    service = node.lbservice.start(env={"HTTPS_PROXY": "http://127.0.0.1:1", "NO_PROXY": exempt})
    done = service.wait_good(*node.servers).command("drill", "--dry-run")
    assert done.returncode == 1 and "this pool has a proxy" in done.stderr


def test_under_spread_it_finds_the_named_server(node):
    node.settings |= {"pods": False, "policy": "spread", "prefer": None}
    service = node.lbservice.start().wait_good(*node.servers)
    done = service.command("drill", node.servers[1], *FOR)
    assert done.returncode == 0, done.stdout + done.stderr
    assert service.pool()["last_incident"]["servers"] == [str(node.servers[1])]
