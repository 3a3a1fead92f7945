"""Real clients, through the handshake race, past real servers that are frozen."""

import signal

import pytest

from lbservice.base.address import Address
from tests.support.cluster import HOSTS
from tests.support.servers import read_all

pytestmark = pytest.mark.cluster


def calls_past_a_frozen_server(service, frozen, call):
    """The answers from just before the freeze until the checks, too, have seen it."""
    answers = [call()]
    frozen.process.send_signal(signal.SIGSTOP)
    try:
        service.wait(lambda: answers.append(call()) or service.server(frozen)["state"] == "FAILED")
        service.wait(lambda: service.history(frozen, "rescued"))
    finally:
        frozen.process.send_signal(signal.SIGCONT)
    return set(answers)


def test_no_call_fails_when_its_server_is_frozen(cluster, make_service, raw_server):
    servers = cluster.api_servers(*HOSTS[:2])
    pool = {"servers": servers, "prefer": servers[:1], "check": {"ca": cluster.pki.ca}}
    service = make_service(pool).start().wait_good(*servers)
    answers = calls_past_a_frozen_server(
        service, servers[0], lambda: cluster.kubectl(service.listen, "get", "--raw", "/livez/ping")
    )
    assert answers == {"ok"}

    silent, etcd = raw_server(read_all), Address(HOSTS[0], 2379)
    service = make_service({"servers": [silent, etcd], "prefer": [silent]}).start().wait_good(silent, etcd)
    assert cluster.etcdctl(service.listen, "put", "key", "value") == "OK\n"
    service.wait(lambda: service.history(silent, "rescued"))
