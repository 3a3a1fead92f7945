"""Probes against real sockets and real TLS."""

import ipaddress
import itertools
import os
import ssl
from datetime import UTC, datetime

import pytest
import pytest_twisted
from cryptography import x509
from twisted.internet import reactor

from lbservice.base.address import Address
from lbservice.base.clock import within
from lbservice.base.outcome import Fault, Finding, Outcome
from lbservice.cli.oneshot import Network
from lbservice.cli.toy_server import NOT_READY, SHUTTING_DOWN
from lbservice.config.credentials import load_credentials
from lbservice.config.settings import CheckSettings, PoolSettings
from lbservice.health.probes import NetworkProbe
from tests.support.pki import Pki
from tests.support.servers import free_address, read_all
from tests.support.service import QUICK

twisted_test = pytest_twisted.ensureDeferred


@pytest.fixture
def probe_for(pki, cleanup):
    def make(address, **check):
        check = {"type": "https", **check}
        if check["type"] in ("tls", "https"):
            check.setdefault("ca", pki.ca)
        pool = PoolSettings("api", check=CheckSettings(**check))
        network = Network(reactor, pool, load_credentials(pool))
        probe = NetworkProbe(network.connector, pool, network.credentials, address)
        cleanup.callback(probe.disconnect)
        return probe

    return make


async def result(probe, timeout=15):
    try:
        return await within(reactor, timeout, probe.check())
    except Fault as fault:
        return Finding(fault.outcome, fault.detail)
    except TimeoutError:
        return Finding(Outcome.TIMEOUT, probe.stage)


@pytest.mark.parametrize("kind", ["tcp", "tls", "http", "https"])
@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
@twisted_test
async def test_every_kind_passes_and_then_sees_a_refusal(kind, host, make_server, probe_for):
    server = make_server(tls=kind in ("tls", "https"), address=free_address(host))
    probe = probe_for(Address(host, server.address.port), type=kind)
    assert (await result(probe)).outcome is Outcome.PASSED
    server.stop()
    assert (await result(probe)).outcome is Outcome.REFUSED


@pytest.mark.parametrize(
    ("answer", "outcome", "words"),
    [
        ((204, ""), Outcome.PASSED, "HTTP 204"),
        ((302, ""), Outcome.ERROR, "HTTP 302"),
        ((401, ""), Outcome.UNAUTHORIZED, "lacks credentials"),
        ((403, ""), Outcome.UNAUTHORIZED, "lacks credentials"),
        (NOT_READY, Outcome.ERROR, "HTTP 500: [-]etcd failed: reason withheld"),
        (SHUTTING_DOWN, Outcome.SHUTDOWN, "announced"),
        ((500, "no [-]shutdown failed here"), Outcome.ERROR, "HTTP 500"),
        ((200, SHUTTING_DOWN[1]), Outcome.PASSED, "HTTP 200"),
        ((503, "red\x1b[31m\nline"), Outcome.ERROR, "red\\x1b[31m line"),
    ],
)
@twisted_test
async def test_answers_are_read(answer, outcome, words, make_server, probe_for):
    server = make_server()
    server.readiness = answer
    finding = await result(probe_for(server.address))
    assert finding.outcome is outcome and words in finding.detail
    assert finding.certificate.expiry > datetime.now(UTC).timestamp()


@twisted_test
async def test_the_connection_is_kept_alive_until_it_is_dropped(make_server, probe_for):
    server = make_server()
    probe = probe_for(server.address)
    for drop in (False, True, False):
        await result(probe)
        drop and probe.disconnect()
    first, second, third = (client for _, _, client in server.requests)
    assert first == second != third


@twisted_test
async def test_an_idle_connection_that_the_server_closes_fails_no_check(raw_server, probe_for):
    def answer_once(sock):
        sock.recv(4096)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        sock.recv(4096)

    probe = probe_for(raw_server(answer_once).address, type="http")
    assert [(await result(probe)).outcome for _ in range(3)] == [Outcome.PASSED] * 3


@pytest.mark.parametrize(
    "alt_names",
    [
        [],
        [x509.RFC822Name("someone@example.net")],
        [x509.DNSName("127.0.0.1")],
        [x509.DNSName("other.example.net")],
        [x509.IPAddress(ipaddress.ip_address("127.0.0.2"))],
    ],
)
@twisted_test
async def test_a_trusted_certificate_for_someone_else_is_refused(
    alt_names, pki, make_server, probe_for, tmp_path
):
    server = make_server(tls=pki.serving(pki.issue_raw("127.0.0.1", alt_names=alt_names)))
    (tmp_path / "token").write_text("secret")
    finding = await result(probe_for(server.address, token_file=tmp_path / "token"))
    assert finding.outcome is Outcome.ERROR and "is not for 127.0.0.1" in finding.detail
    assert not server.requests


@twisted_test
async def test_untrusted_and_expired_certificates_are_named(pki, make_server, probe_for, tmp_path):
    stranger = make_server(tls=Pki(tmp_path).serving())
    expired = make_server(tls=pki.serving(pki.issue("127.0.0.1", not_after=datetime(2020, 1, 1, tzinfo=UTC))))
    assert "not signed by the configured CA" in (await result(probe_for(stranger.address))).detail
    assert "has expired" in (await result(probe_for(expired.address))).detail
    assert (await result(probe_for(stranger.address, insecure=True))).outcome is Outcome.PASSED


@twisted_test
async def test_server_name_and_a_later_ca_of_a_bundle(pki, make_server, probe_for, tmp_path):
    server = make_server(tls=pki.serving(pki.issue("kubernetes")))
    (tmp_path / "bundle").write_bytes(Pki(tmp_path).ca.read_bytes() + pki.ca.read_bytes())
    probe = probe_for(server.address, server_name="kubernetes", ca=tmp_path / "bundle")
    assert (await result(probe)).outcome is Outcome.PASSED


@twisted_test
async def test_a_client_certificate_is_sent_with_its_chain(pki, make_server, probe_for):
    server = make_server(tls=pki.serving(wants_client=True))
    chained = pki.issue("client", issuer=pki.authority.create_child_ca())
    assert (await result(probe_for(server.address, cert=chained))).outcome is Outcome.PASSED
    assert (await result(probe_for(server.address))).outcome is Outcome.ERROR


@twisted_test
async def test_a_token_goes_only_to_a_verified_server(make_server, probe_for, tmp_path):
    (token := tmp_path / "token").write_text("secret\n")
    secure, plain = make_server(), make_server(tls=False)
    await result(probe_for(secure.address, token_file=token))
    await result(probe_for(secure.address, token_file=token, insecure=True))
    await result(probe_for(plain.address, token_file=token, type="http"))
    sent = [headers.get("Authorization") for _, headers, _ in (*secure.requests, *plain.requests)]
    assert sent == ["Bearer secret", None, None]


@pytest.mark.parametrize(
    ("status", "outcome"), [(200, Outcome.PASSED), (500, Outcome.ERROR), (401, Outcome.UNAUTHORIZED)]
)
@twisted_test
async def test_a_refused_token_is_left_out_to_learn_the_truth(
    status, outcome, make_server, probe_for, tmp_path
):
    (token := tmp_path / "token").write_text("lapsed")
    server = make_server()
    server.routes["/readyz"] = lambda request: request.reply(
        401 if request.headers["Authorization"] else status, ""
    )
    probe = probe_for(server.address, token_file=token)
    for _ in range(2):
        finding = await result(probe)
        assert finding.outcome is outcome and "refuses the checks' token" in finding.warning
    assert len({client for _, _, client in server.requests}) == 2
    server.routes.clear()
    finding = await result(probe)
    assert (finding.outcome, finding.warning) == (Outcome.PASSED, None)


@twisted_test
async def test_a_check_on_another_port_needs_the_traffic_port_too(make_server, probe_for):
    traffic, health = make_server(tls=False), make_server()
    probe = probe_for(traffic.address, port=health.address.port)
    assert (await result(probe)).outcome is Outcome.PASSED
    traffic.stop()
    assert (await result(probe)).outcome is Outcome.REFUSED


@pytest.mark.parametrize("path", ["/health", "/health?serializable=true", "/etcd/health"])
@pytest.mark.parametrize("only_nospace", [True, False])
@twisted_test
async def test_a_nospace_alarm_alone_does_not_fail_etcd(only_nospace, path, make_server, probe_for):
    def health(request):
        well = only_nospace and "exclude=NOSPACE" in request.path.partition("?")[2].split("&")
        request.reply(*((200, '{"health":"true"}') if well else (503, '{"health":"false"}')))

    server = make_server()
    server.routes[path.partition("?")[0]] = health
    finding = await result(probe_for(server.address, path=path))
    assert (finding.outcome is Outcome.PASSED, "NOSPACE" in (finding.warning or "")) == (
        only_nospace,
        only_nospace,
    )


def sending(head, chunk=b""):
    def serve(sock):
        sock.recv(4096)
        sock.sendall(head)
        for _ in itertools.repeat(None, 100_000 if chunk else 0):
            sock.sendall(chunk)

    return serve


BAD_PEERS = {
    "endless body": (sending(b"HTTP/1.1 500 No\r\n\r\n", b"x" * 4096), "HTTP 500"),
    "endless chunks": (
        sending(b"HTTP/1.1 500 No\r\nTransfer-Encoding: chunked\r\n\r\n", b"1\r\nx\r\n" * 500),
        "HTTP 500",
    ),
    "endless headers": (sending(b"HTTP/1.1 200 OK\r\n", b"X: y\r\n" * 500), "headers never end|not HTTP"),
    "endless 100s": (sending(b"", b"HTTP/1.1 100 Continue\r\n\r\n" * 100), "headers never end"),
    "cut short": (sending(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nok"), "before a whole answer"),
    "ssh": (sending(b"SSH-2.0-OpenSSH\r\n\r\n"), "not HTTP"),
    "noise": (sending(b"\0" + os.urandom(2000)), "not HTTP"),
    "upgrade": (sending(b"HTTP/1.1 101 Switching\r\nUpgrade: x\r\n\r\n"), "not HTTP"),
    "nothing": (sending(b""), "closed|reset"),
}


@pytest.mark.parametrize("name", BAD_PEERS)
@twisted_test
async def test_a_bad_peer_fails_its_check_with_a_cause(name, raw_server, probe_for):
    serve, causes = BAD_PEERS[name]
    address = raw_server(serve).address
    finding = await result(probe_for(address, type="http"))
    assert finding.outcome is Outcome.ERROR and any(cause in finding.detail for cause in causes.split("|"))
    assert (await result(probe_for(address))).outcome is Outcome.ERROR


@pytest.mark.parametrize("kind", ["http", "https"])
@twisted_test
async def test_a_dripping_answer_meets_the_deadline(kind, raw_server, probe_for):
    def drip(sock):
        sock.sendall(
            b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\no" if kind == "http" else b"\x16\x03\x03\x10"
        )
        read_all(sock)

    assert (
        await result(probe_for(raw_server(drip).address, type=kind), timeout=0.5)
    ).outcome is Outcome.TIMEOUT


def test_a_lapsed_certificate_does_not_hide_a_server_that_is_not_ready(make_server, make_service, pki):
    # An API server takes any client certificate in the handshake, and judges it afterwards.
    tls, no_check_time = pki.serving(wants_client=True), 0x200000
    tls.verify_mode, tls.verify_flags = ssl.CERT_OPTIONAL, tls.verify_flags | no_check_time
    server = make_server(tls=tls)
    server.routes["/readyz"] = lambda request: request.reply(
        *((401, "") if request.connection.getpeercert() else server.readiness)
    )
    check = {"ca": pki.ca, "cert": pki.issue("me", not_after=datetime(2020, 1, 1, tzinfo=UTC)), **QUICK}
    service = make_service({"servers": [server], "check": check}).start().wait_good(server)
    server.readiness = NOT_READY
    service.wait_state(server, "FAILED")
    assert "client certificate expired on 2020-01-01" in " ".join(service.server(server)["warnings"])
