"""Paths that drop large packets, or a large TLS hello."""

import json
import socket

import pytest
import pytest_twisted
from twisted.internet import reactor
from twisted.internet.defer import Deferred

from lbservice.base.address import Address
from lbservice.base.clock import sleep, within
from lbservice.base.outcome import Fault, Outcome
from lbservice.cli.oneshot import Network
from lbservice.cli.toy_server import NOT_READY
from lbservice.config.credentials import load_credentials
from lbservice.config.settings import CheckSettings, PoolSettings
from lbservice.health.probes import NetworkProbe
from lbservice.net.paths import Paths, Way
from lbservice.operator import client as operator
from lbservice.operator.kubeconfig import choose_context
from tests.support.kubeconfigs import write_kubeconfig
from tests.support.servers import free_address, read_all
from tests.support.service import command
from tests.support.world import FakeClock

SERVER = Address("192.0.2.1", 6443)


class Scene:
    """The server answers ways from ``best`` on, each after the next of ``delays``."""

    def __init__(self, best, *delays):
        self.clock, self.logged, self.best, self.delays = FakeClock(), [], best, list(delays)
        self.paths, self.surveyed = Paths(self.clock, self.logged.append), []

    async def shake(self, way):
        self.surveyed.append(way)
        await (
            sleep(self.clock, self.delays.pop(0) if self.delays else 0.01) if way >= self.best else Deferred()
        )
        return True

    def connect(self):
        way, began = self.paths.choose(SERVER), self.clock.seconds()
        self.paths.note_hello(SERVER)
        if way >= self.best:
            self.paths.note_answer(SERVER, way, began, self.shake)
        self.clock.advance(0.4)
        return way


@pytest.mark.parametrize(("best", "cause"), [(Way.SMALL_PACKETS, "packets"), (Way.SMALL_HELLO, "hello")])
def test_the_best_way_is_kept_and_warned_of_once_until_the_path_is_mended(best, cause):
    scene = Scene(best)
    assert [scene.connect() for _ in range(best + 1)] == list(Way)[: best + 1]
    assert {scene.connect() for _ in range(200)} == {best}
    assert scene.paths.warnings == scene.logged and len(scene.logged) == 1
    assert str(SERVER) in scene.logged[0] and cause in scene.logged[0]
    scene.best = Way.USUAL
    assert [scene.connect() for _ in range(70)][-1] is Way.USUAL and not scene.paths.warnings


@pytest.mark.parametrize("hung_for", [1, 2])
@pytest.mark.parametrize("delays", [(), (1.5, 1.5), (2.5, 0.1)])
def test_a_server_that_was_hung_or_is_slow_is_not_blamed_on_the_path(hung_for, delays):
    scene = Scene(len(Way), *delays)
    for _ in range(hung_for):
        scene.connect()
    scene.best = Way.USUAL
    assert [scene.connect() for _ in range(100)][-1] is Way.USUAL
    assert not scene.logged


def test_a_sound_path_costs_no_connection_and_a_removed_server_leaves_nothing():
    scene = Scene(Way.USUAL)
    assert {scene.connect() for _ in range(100)} == {Way.USUAL} and not scene.surveyed
    scene.best = Way.SMALL_PACKETS
    for _ in range(20):
        scene.connect()
    assert scene.paths.warnings
    scene.paths.keep_only([])
    assert not scene.paths.warnings


def test_checks_and_discovery_work_on_a_path_that_drops_large_packets(
    network, make_server, make_service, pki
):
    network.drop_large_packets(host := network.add_host("10.99.0.1"))
    tls = pki.serving(pki.issue(host))
    good, bad = (make_server(tls=tls, address=free_address(host)) for _ in range(2))
    bad.readiness = NOT_READY
    members = [{"name": "m" * 3000, "clientURLs": [f"https://{server}"]} for server in (good, bad)]
    good.routes["/v3/cluster/member/list"] = (200, json.dumps({"members": members}))
    check = {"ca": pki.ca, "path": "/readyz"}
    service = make_service({"servers": [good], "discovery": "etcd", "check": check}).start().wait_good(good)
    service.wait(lambda: "HTTP 500" in (service.server(bad).get("last_check") or {}).get("detail", ""))
    service.wait_warning("drops large packets")
    assert "drops large packets" in service.log
    told = command(service.folder, "doctor", "--server", good, "--ca", pki.ca, "--state-dir", "none").stdout
    assert f"the path to {good} drops large packets" in told and "HTTP 200" in told


@pytest.fixture
def behind_firewall(raw_server, pki):
    """Drops a hello of over 1,000 bytes, however it is cut. The server asks for a client certificate."""
    tls = pki.serving(wants_client=True)

    def serve(sock):
        if int.from_bytes(sock.recv(5, socket.MSG_PEEK | socket.MSG_WAITALL)[3:]) > 1000:
            read_all(sock)
            return
        with tls.wrap_socket(sock, server_side=True) as secured:
            secured.recv(4096)
            secured.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n7")
            read_all(secured)

    return raw_server(serve)


async def check_after_two_silences(address, **check):
    pool = PoolSettings("api", check=CheckSettings("https", **check))
    network = Network(reactor, pool, load_credentials(pool))
    paths = network.connector.paths
    for _ in range(2):
        paths.note_hello(address)
        await sleep(reactor, 0.26)
        way = paths.choose(address)
    assert way is Way.SMALL_HELLO
    probe = NetworkProbe(network.connector, pool, network.credentials, address)
    try:
        return await within(reactor, 15, probe.check())
    finally:
        probe.disconnect()
        paths.keep_only([])


@pytest_twisted.ensureDeferred
async def test_a_small_hello_gets_through_and_still_proves_both_sides(behind_firewall, pki):
    access = {"ca": pki.ca, "cert": pki.issue("client")}
    assert (await check_after_two_silences(behind_firewall.address, **access)).outcome is Outcome.PASSED
    with pytest.raises(Fault, match="its certificate is not for other"):
        await check_after_two_silences(behind_firewall.address, **access, server_name="other")


@pytest_twisted.ensureDeferred
async def test_a_server_that_requires_another_group_fails_no_check(make_server, pki):
    tls = pki.serving()
    tls.set_ecdh_curve("secp384r1")
    assert (await check_after_two_silences(make_server(tls=tls).address, ca=pki.ca)).outcome is Outcome.PASSED


def test_the_operators_commands_get_through_too(behind_firewall, pki, tmp_path, monkeypatch):
    monkeypatch.setattr(operator, "TIMEOUT", 0.5)
    pem = pki.issue("client")
    path = write_kubeconfig(tmp_path / "kubeconfig", behind_firewall, pki.ca, pem)
    told = []
    client = operator.ApiClient(choose_context(str(path), None, {}), told.append)
    assert client.get("/api", int) == 7
    assert "answered only a small TLS hello" in told[0]
