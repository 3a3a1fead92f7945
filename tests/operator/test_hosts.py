"""The signs of life on a server's host."""

import json
import socket

import msgspec
import pytest

from lbservice.operator.client import ApiRefused
from lbservice.operator.roll import hosts
from lbservice.operator.roll.hosts import NODE, Hosts, etcd_answers
from tests.support.servers import free_address

SERVERS = [f"10.0.0.{n}:6443" for n in range(1, 6)]


def test_a_port_answers_if_it_reacts_to_a_hello_and_not_if_it_only_listens(make_server, monkeypatch):
    assert etcd_answers(*make_server().address) and etcd_answers(*make_server(tls=False).address)
    assert not etcd_answers(*free_address())
    monkeypatch.setattr(hosts, "_ETCD_TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        assert not etcd_answers(*frozen.getsockname())


def status(is_ready):
    return {"conditions": [{"type": "Ready", "status": str(is_ready)}]}


class Api:
    """Host n has the Node cpN. ``pods`` has each Node's, or is None if they may not be read."""

    def __init__(self, pods):
        self._pods = pods

    def get(self, path, kind, query):
        if "fieldSelector" not in query:
            items = [
                {
                    "metadata": {"name": f"cp{n}"},
                    "status": status(True) | {"addresses": [{"address": f"10.0.0.{n}"}]},
                }
                for n in range(1, 6)
            ]
        elif self._pods is None:
            raise ApiRefused(403, "forbidden")
        else:
            items = self._pods.get(query["fieldSelector"].partition("=")[2], [])
        return msgspec.json.decode(json.dumps({"metadata": {}, "items": items}), type=kind)

    def why_not_ready(self, server):
        return "out of reach"


def pod(name, is_ready=True, **labels):
    return {"metadata": {"name": name, "labels": labels}, "status": status(is_ready)}


@pytest.fixture
def answering(monkeypatch):
    """The numbers of the hosts whose etcd port answers. Nothing is dialled."""
    numbers = set()
    monkeypatch.setattr(hosts, "etcd_answers", lambda host: int(host.rpartition(".")[2]) in numbers)
    monkeypatch.setattr(hosts.Mirror, "follow", lambda self: None)
    return numbers


def test_only_control_plane_pods_that_are_ready_are_signs(answering):
    pods = [
        pod("coredns"),
        pod("a", tier="control-plane", component="etcd"),
        pod("b", False, tier="control-plane"),
    ]
    assert Hosts(Api({"cp1": pods}), pytest.fail).signs(SERVERS[0]) == {NODE, "pod etcd"}


def test_pods_that_may_not_be_read_are_warned_of_once(answering):
    found = Hosts(Api(None), (warnings := []).append)
    assert [found.signs(server) for server in SERVERS[:2]] == [{NODE}] * 2
    assert len(warnings) == 1 and "fleet-rbac.yaml" in warnings[0]


@pytest.mark.parametrize(
    ("count", "alive", "down"),
    [(3, {1, 2, 3}, []), (3, {1, 2}, [3]), (3, {2, 3}, []), (3, {1}, []), (3, set(), []), (5, {1, 2, 3}, [])],
    ids=["all", "another's is down", "its own is down", "a lone member", "external", "three on five"],
)
def test_a_host_lacks_its_member_if_an_even_number_answer(answering, count, alive, down):
    answering |= alive
    found = Hosts(Api({}), pytest.fail).without_etcd(SERVERS[0], SERVERS[:count])
    assert found == [SERVERS[n - 1] for n in down]


def test_or_if_it_answered_earlier_or_its_pod_is_not_ready(answering):
    answering |= {1, 2, 3, 4, 5}
    found = Hosts(Api({}), pytest.fail)
    assert found.without_etcd(SERVERS[0], SERVERS) == []
    answering -= {4, 5}
    assert found.without_etcd(SERVERS[0], SERVERS) == SERVERS[3:]

    answering.clear()
    pods = {f"cp{n}": [pod("etcd", n != 3, tier="control-plane")] for n in (1, 2, 3)}
    assert Hosts(Api(pods), pytest.fail).without_etcd(SERVERS[0], SERVERS[:3]) == [SERVERS[2]]
