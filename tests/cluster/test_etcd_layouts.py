"""etcd as kubeadm lays it out, with authentication on and a learner, in each release that is installed."""

import json
import re
import tomllib
from contextlib import suppress

import pytest

from lbservice.base.address import Address
from tests.support import needs
from tests.support.cluster import HOSTS, Daemon
from tests.support.programs import run
from tests.support.service import command
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.cluster, pytest.mark.long]

CURRENT_ETCD = str(needs.ROOT / ".tools/debian-13/bin/etcd")


def test_the_current_etcd_is_of_release_3_5_or_newer():
    told = run(needs.program(CURRENT_ETCD), "--version").stdout
    major, minor = re.match(r"etcd Version: (\d+)\.(\d+)", told).groups()
    assert (int(major), int(minor)) >= (3, 5)


@pytest.fixture(params=["etcd", CURRENT_ETCD], ids=["system", "current"])
def start_member(request, cluster, cleanup):
    def start(host, peers):
        flags = {
            "name": host,
            "data-dir": cluster.folder / host,
            "listen-client-urls": f"https://{host}:2379",
            "advertise-client-urls": f"https://{host}:2379",
            "listen-metrics-urls": f"http://{host}:2381",
            "listen-peer-urls": f"http://{host}:2380",
            "initial-advertise-peer-urls": f"http://{host}:2380",
            "initial-cluster": ",".join(f"{peer}=http://{peer}:2380" for peer in peers),
            "initial-cluster-state": "new" if peers == [host] else "existing",
            "cert-file": cluster.serving,
            "key-file": cluster.serving,
            "trusted-ca-file": cluster.pki.ca,
            "client-cert-auth": "true",
            "bcrypt-cost": 4,
        }
        words = [needs.program(request.param), *(f"--{key}={value}" for key, value in flags.items())]
        member = Daemon(words, cluster.folder / f"{host}.log", Address(host, 2379))
        cleanup.callback(member.stop)
        cluster.wait_ready(member.start(), path="/health")
        return member

    return start


def test_the_example_discovers_logs_no_rejection_and_fails_a_learner(cluster, start_member, make_service):
    voter = start_member(HOSTS[0], HOSTS[:1])
    peer = f"--peer-urls=http://{HOSTS[1]}:2380"
    added = json.loads(cluster.etcdctl(voter, "member", "add", HOSTS[1], "--learner", peer, "-w", "json"))
    learner = start_member(HOSTS[1], HOSTS[:2])
    for words in ("user add root:secret", "user grant-role root root", "auth enable"):
        cluster.etcdctl(voter, *words.split())
    root = cluster.pki.issue_raw("root")

    example = tomllib.loads((needs.ROOT / "deploy/examples/etcd.toml").read_text())["pools"]["etcd"]
    check = example["check"] | {
        "ca": cluster.pki.ca,
        "cert": root,
        "key": root,
        "interval": 0.2,
        "timeout": 5,
    }
    static = {"listen": "127.0.0.1:0", "servers": [voter, learner], "policy": "spread"}
    pools = {
        "etcd": example | {"servers": [voter], "check": check},
        "static": static | {"check": check | {"path": "/health"}},
        "one-port": static | {"check": check | {"type": "https", "port": None, "path": "/health"}},
    }
    logged = len(voter.log.read_text())
    service = make_service(pools=pools).start()
    service.wait(lambda: service.pool("etcd")["sources"][0]["last_success"])
    assert list(service.servers("etcd")) == [str(voter)]
    assert cluster.etcdctl(example["listen"], "--user=root:secret", "put", "key", "value") == "OK\n"

    def wait_for_the_learner_to_fail(pool):
        service.wait_good(voter, pool=pool)
        service.wait(lambda: service.server(learner, pool)["state"] == "FAILED")
        assert "learner" in service.server(learner, pool)["last_check"]["detail"]

    wait_for_the_learner_to_fail("static")
    wait_for_the_learner_to_fail("one-port")
    assert "rejected" not in voter.log.read_text()[logged:]
    assert "etcdctl member promote" in command(service.folder, "doctor").stdout

    pools["bare"] = static | {"check": {"type": "http", "port": 2381, "path": "/health", "timeout": 5}}
    service.reload()
    wait_for_the_learner_to_fail("bare")

    def promote():
        with suppress(AssertionError):
            return cluster.etcdctl(
                voter, "--user=root:secret", "member", "promote", f"{added['member']['ID']:x}"
            )

    wait_for(promote, timeout=60)
    for pool in pools:
        service.wait_good(learner, pool=pool)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_client_port_that_speaks_only_grpc_leads_to_check_port(scheme, cluster, cleanup, make_service):
    host, is_secure = HOSTS[0], scheme == "https"
    flags = {
        "data-dir": cluster.folder / host,
        "listen-client-urls": f"{scheme}://{host}:2379",
        "advertise-client-urls": f"{scheme}://{host}:2379",
        "listen-client-http-urls": f"{scheme}://{host}:2382",
    }
    if is_secure:
        flags |= {"cert-file": cluster.serving, "key-file": cluster.serving}
    words = [needs.program(CURRENT_ETCD), *(f"--{key}={value}" for key, value in flags.items())]
    member = Daemon(words, cluster.folder / "etcd.log", Address(host, 2379))
    cleanup.callback(member.start().stop)
    wait_for(lambda: member.log.read_text().count("serving client traffic") == 2, timeout=60)

    check = {"timeout": 5, "ca": cluster.pki.ca if is_secure else None}
    service = make_service({"servers": [member], "discovery": "etcd", "check": check})
    service.write_config()
    told = command(service.folder, "doctor").stdout
    assert "set pools.api.check.port" in told and f'"{scheme}"' not in told, told
    check["port"] = 2382
    service.write_config()
    done = command(service.folder, "doctor")
    assert done.returncode == 0, done.stdout
