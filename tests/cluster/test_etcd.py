"""Real etcdctl, through the service, to real members that want a client certificate."""

import json
from contextlib import suppress

import pytest

from tests.support.cluster import HOSTS
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster


def retried(call):
    """etcd refuses some requests for a few seconds after its membership or its leader changes."""

    def attempt():
        with suppress(AssertionError):
            return call()

    return wait_for(attempt, timeout=60)


def test_etcdctl_works_through_a_learner_and_a_kill(cluster, make_service):
    members = [cluster.etcd(host, HOSTS[:3]) for host in HOSTS[:3]]
    cluster.wait_ready(*members, path="/health")
    check = {"ca": cluster.pki.ca, "cert": cluster.serving}
    pool = {
        "servers": members[:1],
        "policy": "spread",
        "check": check,
        "discovery": {"type": "etcd", "interval": 0.3},
    }
    service = make_service(pool).start().wait_good(*members)

    def etcdctl(*words):
        return cluster.etcdctl(service.listen, *words)

    peer = f"--peer-urls=http://{HOSTS[3]}:2380"
    added = json.loads(retried(lambda: etcdctl("member", "add", HOSTS[3], "--learner", peer, "-w", "json")))
    learner = cluster.etcd(HOSTS[3], HOSTS[:4], "existing")
    wait_for(lambda: f"https://{learner}" in etcdctl("member", "list"), timeout=60)
    asked = service.pool()["sources"][0]["last_success"]
    service.wait(lambda: service.pool()["sources"][0]["last_success"] > asked)
    assert [etcdctl("put", "key", f"value {n}") for n in range(8)] == ["OK\n"] * 8
    assert str(learner) not in service.servers()
    retried(lambda: etcdctl("member", "promote", f"{added['member']['ID']:x}"))
    service.wait_good(learner)

    statuses = {
        m: json.loads(cluster.etcdctl(m, "endpoint", "status", "-w", "json"))[0]["Status"] for m in members
    }
    follower = next(m for m, status in statuses.items() if status["leader"] != status["header"]["member_id"])
    follower.stop()
    for number in range(8):
        etcdctl("put", "key", f"after {number}")
        assert etcdctl("get", "key", "--print-value-only") == f"after {number}\n"
    service.wait_state(follower, "FAILED")


def test_a_nospace_alarm_alone_fails_no_member(cluster, make_service):
    member = cluster.etcd(HOSTS[0], HOSTS[:1], quota_backend_bytes=200_000)
    cluster.wait_ready(member, path="/health")
    check = {"ca": cluster.pki.ca, "cert": cluster.serving, "interval": 0.2}
    service = (
        make_service({"servers": [member], "check": check, "discovery": "etcd"}).start().wait_good(member)
    )
    with pytest.raises(AssertionError, match="space exceeded"):
        for number in range(20):
            cluster.etcdctl(service.listen, "put", f"key {number}", "x" * 100_000)
    service.wait_warning("NOSPACE")
    service.wait_checks(member, 4)
    assert service.server(member)["good"]
