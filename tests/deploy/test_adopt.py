"""``lbservice adopt``, on a stand-in node with the real service."""

import json
import os
import signal
import socket
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from lbservice.base.address import Address
from lbservice.cli.adopt.kubelet import Kubeconfig, Target
from lbservice.discovery.kubernetes import ENDPOINTS
from tests.support import needs
from tests.support.kubeconfigs import write_kubeconfig
from tests.support.namespace import private_network
from tests.support.programs import run
from tests.support.service import BIN, command, environment
from tests.support.stand_in_node import StandInNode
from tests.support.waiting import wait_for

API, VIRTUAL, BALANCER = Address("10.99.0.1", 6443), Address("10.99.0.9", 6443), Address("127.0.0.1", 6443)


@pytest.fixture
def node(tmp_path, network, make_server, pki, cleanup):
    """The API server and a virtual address are on another host. A balancer on this one stands before them."""
    node = StandInNode(tmp_path, needs.ROOT / "deploy", cleanup)
    serving = pki.serving(pki.issue("kubernetes", "localhost", API.host, VIRTUAL.host))
    endpoints = {"subsets": [{"addresses": [{"ip": API.host}], "ports": [{"port": API.port}]}]}
    node.servers = {BALANCER: make_server(tls=serving, address=BALANCER)}
    with Path("/proc/thread-self/ns/net").open() as home, private_network() as other:
        other.ip(
            "link",
            "add",
            "far",
            "type",
            "veth",
            "peer",
            "name",
            "near",
            "netns",
            f"/proc/{os.getpid()}/fd/{home.fileno()}",
        )
        other.ip("link", "set", "far", "up")
        for address in (API, VIRTUAL):
            other.ip("address", "add", f"{address.host}/24", "dev", "far")
            node.servers[address] = make_server(tls=serving, address=address)
    network.ip("address", "add", "10.99.0.100/24", "dev", "near")
    network.ip("link", "set", "near", "up")
    for server in node.servers.values():
        server.routes = {ENDPOINTS: (200, json.dumps(endpoints)), "/api": (200, "{}")}
        server.routes["/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"] = (403, "{}")
        server.routes["/api/v1/namespaces/kube-system/configmaps"] = (403, "{}")

    def point_at(server):
        write_kubeconfig(node.kubeconfig, server, pki.ca, pki.issue_raw("system:node:worker")).chmod(0o640)

    node.point_at = point_at
    node.command = lambda *words: command(tmp_path, *words, timeout=120, **node.env)
    node.adopt = lambda *words: node.command("adopt", "--kubeconfig", node.kubeconfig, *words)
    node.pool = lambda: json.loads(node.command("status", "--json").stdout)["pools"][0]
    node.cluster = lambda: yaml.safe_load(node.kubeconfig.read_text())["clusters"][0]["cluster"]
    point_at("localhost:6443")
    return node


def test_it_replaces_a_local_balancer_warns_of_a_change_back_and_undoes(node):
    before = node.footprint
    rehearsal = node.adopt("--dry-run", "--json")
    assert node.footprint == before and not node.calls, rehearsal.stderr
    done = node.adopt("--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads(rehearsal.stdout) | {"changed": True}
    assert (node.cluster()["server"], node.cluster()["tls-server-name"]) == (
        "https://127.0.0.1:7445",
        "kubernetes",
    )
    assert node.kubeconfig.stat().st_mode & 0o777 == 0o640
    pool = node.pool()
    assert pool["default"] is None and not pool["warnings"]
    assert [(s["address"], s["connections"]) for s in pool["servers"]] == [(str(API), 1)]

    adopted, calls = node.footprint, node.calls
    assert "nothing changed" in node.adopt().stdout and (node.footprint, node.calls) == (adopted, calls)

    ours = node.kubeconfig.read_bytes()
    node.kubeconfig.write_bytes(before[0][node.kubeconfig][0])
    wait_for(lambda: "no longer points at lbservice but at localhost:6443" in node.command("status").stdout)
    assert "no longer points at lbservice" in node.command("doctor", node.settings).stdout
    node.kubeconfig.write_bytes(ours)
    wait_for(lambda: not node.pool()["warnings"])

    node.servers[BALANCER].routes["/api"] = (503, "")
    assert "would be cut off" in node.adopt("--undo").stderr and node.footprint == adopted
    node.servers[BALANCER].routes["/api"] = (200, "{}")
    assert node.adopt("--undo").returncode == 0 and node.footprint == before
    assert "nothing changed" in node.adopt("--undo").stdout


def test_a_real_default_stays_and_undo_keeps_new_credentials_and_other_clients(node, cleanup):
    node.point_at(VIRTUAL)
    assert node.adopt().returncode == 0 and node.pool()["default"] == str(VIRTUAL)
    assert tomllib.loads(node.settings.read_text())["pools"]["api"]["default"] == str(VIRTUAL)
    node.kubeconfig.write_text(node.kubeconfig.read_text().replace("default-auth", "renewed"))
    with socket.create_connection(("127.0.0.1", 7445)):
        assert "it still has 1 connection" in node.adopt("--undo").stderr
    assert node.cluster()["server"] == f"https://{VIRTUAL}" and "tls-server-name" not in node.cluster()
    assert "renewed" in node.kubeconfig.read_text() and node.settings.exists()
    assert node.adopt("--undo").returncode == 0 and not node.footprint[1] and not node.settings.exists()


@pytest.mark.parametrize("fault", ["start", "request", "restart", "connection", "signal"])
def test_a_failure_puts_everything_back(fault, node):
    if fault in ("start", "restart"):
        (node.run / ("fail-enable" if fault == "start" else "fail-restart")).touch()
    elif fault == "request":
        node.servers[API].routes["/api"] = (401, "")
    else:
        copy = node.run / "copy.conf"
        copy.write_bytes(node.kubeconfig.read_bytes())
        (node.run / "kubelet-reads").write_text(str(copy))
    before = node.footprint
    words = [
        BIN / "lbservice",
        "adopt",
        "--kubeconfig",
        node.kubeconfig,
        "--timeout",
        "60" if fault == "signal" else "8",
    ]
    with subprocess.Popen(
        words, env=environment(node.root, **node.env), stderr=subprocess.PIPE, text=True
    ) as adopt:
        if fault == "signal":
            wait_for((node.run / "kubelet.service.pid").exists, timeout=60)
            adopt.send_signal(signal.SIGHUP)
        said = adopt.communicate(timeout=120)[1]
    cause = {"request": "HTTP 401", "connection": "did not connect", "signal": "interrupted"}.get(
        fault, "Job failed"
    )
    assert adopt.returncode == 1 and cause in said and "Everything is as it was" in said, said
    assert node.footprint == before and not (node.root / "state").exists()
    assert node.calls.count("restart kubelet.service") == (0 if fault in ("start", "request") else 2)


def test_it_finishes_a_run_that_was_killed_and_keeps_an_operators_settings(node):
    node.settings.write_text(f'[pools.k8s]\nservers = ["{API}"]\nkubeconfig = "{node.kubeconfig}"\n')
    settings = node.settings.read_text()
    run(node.systemctl, "restart", "kubelet.service", env=environment(node.root, **node.env))
    ours = Kubeconfig(node.kubeconfig).pointed_at(Target("https://127.0.0.1:7445", "kubernetes"))
    node.kubeconfig.write_text(ours.text)
    done = node.adopt()
    assert done.returncode == 0 and "Restart the kubelet" in done.stderr, done.stderr
    assert node.settings.read_text() == settings and node.pool()["servers"][0]["connections"] == 1
    assert "nothing says where the kubelet pointed" in node.adopt("--undo").stderr


def test_what_it_refuses(node):
    manifest = node.root / "etc/kubernetes/manifests/kube-apiserver.yaml"
    manifest.touch()
    refused = node.adopt()
    assert refused.returncode == 1 and f"control-plane node (it has {manifest})" in refused.stderr
    assert "Restart the kubelet" in node.adopt("--force", "--dry-run").stdout
    node.servers[BALANCER].stop()
    assert "localhost:6443 does not answer" in node.adopt().stderr
    node.kubeconfig.unlink()
    assert "does not exist; join the node first" in node.adopt().stderr
    assert not node.calls


@pytest.mark.parametrize("dump", [yaml.safe_dump, json.dumps])
def test_only_the_current_clusters_address_is_edited(dump, tmp_path):
    document = {
        "current-context": "no",
        "contexts": [{"name": name, "context": {"cluster": name}} for name in ("first", "no")],
        "clusters": [
            {"name": name, "cluster": {"server": "https://old:1", "insecure-skip-tls-verify": True}}
            for name in ("first", "no")
        ],
    }
    edited = Kubeconfig(tmp_path / "file", dump(document)).pointed_at(
        Target("https://127.0.0.1:7445", "kubernetes")
    )
    document["clusters"][1]["cluster"] |= {
        "server": "https://127.0.0.1:7445",
        "tls-server-name": "kubernetes",
    }
    assert (json.loads if dump is json.dumps else yaml.safe_load)(edited.text) == document


@pytest.mark.parametrize("plugin", [{"exec": {"command": "aws"}}, {"auth-provider": {"name": "oidc"}}])
def test_a_kubelet_with_a_plugin_is_pointed_to_the_chart(plugin, pki, tmp_path):
    path = write_kubeconfig(tmp_path / "kubelet.conf", "127.0.0.1:1", pki.ca)
    document = yaml.safe_load(path.read_text())
    document["users"][0]["user"] = plugin
    path.write_text(yaml.safe_dump(document))
    done = command(tmp_path, "adopt", "--kubeconfig", path, "--dry-run")
    assert done.returncode == 1 and "Use the chart" in done.stderr and "token_file" not in done.stderr
