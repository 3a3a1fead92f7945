"""The list of open connections, from the real process."""

import json
import os
import socket
from pathlib import Path

import pytest
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock

from lbservice.base.address import Address
from lbservice.discovery.pod_names import PodNames
from lbservice.discovery.sources import SourceContext
from lbservice.net.http import Response
from lbservice.net.socket_owners import Ends, Owner, owners_of
from lbservice.reporting.client_names import name_of

PATH = "/api/pools/api/connections"
THIS_PROCESS = f"{Path('/proc/self/comm').read_text().strip()} (pid {os.getpid()})"
UID = "0b8c5d1e-1111-2222-3333-444455556666"


def address_of(client):
    return str(Address(*client.sock.getsockname()))


def test_the_api_the_command_and_the_page_list_the_clients_own_sockets(balance, make_server, hold):
    first, second = make_server("a"), make_server("b")
    service = balance(first, second, policy="spread")
    clients = hold(service, 5)
    expected = [(address_of(client), str(first if client.server == "a" else second)) for client in clients]

    found, after = [], ""
    while after is not None:
        page = service.get(f"{PATH}?limit=2&after={after}")
        assert page["total"] == 5 and len(page["connections"]) <= 2
        found, after = found + page["connections"], page["next"]
    assert [(row["client"], row["server"]) for row in found] == expected
    assert {row["who"] for row in found} == {THIS_PROCESS}
    assert all(row["sent"] and row["received"] and 0 <= row["idle"] <= row["age"] for row in found)

    on_first = [client for client, server in expected if server == str(first)]
    answer = json.loads(service.command("connections", first, "--json").stdout)
    assert [row["client"] for row in answer["connections"]] == on_first
    lines = service.command("connections", "--client", expected[3][0]).stdout.splitlines()
    assert lines[1].startswith(expected[3][0]) and lines[1].endswith(THIS_PROCESS)
    assert lines[2:] == ["1 open connection"]
    page = service.request("GET", f"/pools/api/servers/{first}").text
    assert [client for client, _ in expected if f"<code>{client}</code>" in page] == on_first
    assert THIS_PROCESS in page

    for query, status in [("server=127.0.0.1:1", 404), ("client=name:1", 400), ("after=x", 400)]:
        assert service.request("GET", f"{PATH}?{query}").status == status


def test_a_listener_on_a_remote_clients_port_is_not_taken_for_that_client():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert owners_of([Ends(Address(*listener.getsockname()), Address("127.0.0.1", 1))]) == {}


@pytest.mark.parametrize(
    ("owner", "pods", "name"),
    [
        (None, {}, None),
        (None, {"10.244.0.5": "ns/web"}, "pod ns/web"),
        (Owner(None, "system.slice/kubelet.service"), {}, "kubelet.service"),
        (Owner(None, f"kubepods/burstable/pod{UID}/abc"), {}, f"pod with uid {UID}"),
        (Owner("x (pid 1)", f"kubepods-pod{UID.replace('-', '_')}.slice/a"), {UID: "ns/web"}, "pod ns/web"),
    ],
)
def test_the_most_telling_name_is_given(owner, pods, name):
    assert name_of("10.244.0.5", owner, pods) == name


class OneApiServer:
    address = Address("192.0.2.1", 6443)

    def __init__(self, response):
        self.response, self.asked = response, []

    def best_first(self):
        return [self.address]

    def client_for(self, address):
        return self

    async def fetch(self, method, path, limit):
        self.asked.append(path)
        return self.response

    def close(self):
        pass


def ask_each_minute(api, times):
    clock = Clock()
    names = PodNames(SourceContext(clock, None, api, None, None), "n1")
    for _ in range(times):
        answer = Deferred.fromCoroutine(names.by_ip_and_uid()).result
        clock.advance(60)
    return answer


def test_an_address_names_only_a_running_pod_that_has_it_alone():
    def pod(name, ip, phase="Running", **spec):
        status = {"phase": phase, "podIPs": [{"ip": ip}]}
        return {"metadata": {"name": name, "namespace": "ns", "uid": name}, "spec": spec, "status": status}

    pods = [
        pod("web", "10.1.0.5"),
        pod("job", "10.1.0.5", "Succeeded"),
        pod("cni", "10.0.0.9", hostNetwork=True),
    ]
    api = OneApiServer(Response(200, {}, json.dumps({"items": pods}).encode()))
    assert ask_each_minute(api, 1) == {
        "10.1.0.5": "ns/web",
        "web": "ns/web",
        "job": "ns/job",
        "cni": "ns/cni",
    }
    assert "spec.nodeName%3Dn1" in api.asked[0]


def test_a_refusal_is_not_asked_for_again_and_again():
    api = OneApiServer(Response(403, {}))
    assert (ask_each_minute(api, 5), len(api.asked)) == ({}, 1)
