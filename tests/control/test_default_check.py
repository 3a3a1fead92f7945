"""A TLS server hangs, behind a pool that was given only its servers: no CA, and no type of check."""

import ssl
import time

import pytest

from tests.support.servers import Client, ask_once
from tests.support.waiting import wait_for


# TLS 1.2 refuses a client that has no certificate during the handshake, and TLS 1.3 only after it.
@pytest.mark.parametrize(
    ("wants_certificate", "version"), [(False, "TLSv1_3"), (True, "TLSv1_3"), (True, "TLSv1_2")]
)
def test_clients_of_a_hung_server_are_freed_and_no_other_is_disturbed(
    wants_certificate, version, make_server, make_service, pki, cleanup
):
    serving = pki.serving(wants_client=wants_certificate)
    serving.maximum_version = ssl.TLSVersion[version]
    servers = {name: make_server(name, tls=serving) for name in "ab"}
    trust = pki.trusting()
    trust.load_cert_chain(pki.issue("client"))
    service = make_service()
    flags = ["--listen", service.listen, "--admin", service.admin, "--state-dir", service.state]
    service.start([*flags, *(word for server in servers.values() for word in ("--server", server))])
    service.wait_good(*servers.values())

    def connect(address):
        client = Client(address, trust)
        cleanup.callback(client.close)
        return client

    through = connect(service.listen)
    in_use = servers.pop(through.ask())
    (other,) = servers.values()
    direct = connect(in_use.address)
    assert direct.ask() == in_use.name

    # While the servers work, the handshakes fail none of them, and both clients keep their connections.
    service.wait_checks(in_use, 4)
    assert [through.ask(), direct.ask()] == [in_use.name] * 2
    assert "FAILED" not in service.log and service.pool()["warnings"] == []

    in_use.hang()
    hung_at = time.monotonic()
    wait_for(lambda: through.is_closed, "the client to be freed")
    assert time.monotonic() - hung_at < 5
    assert ask_once(service.listen, trust) == other.name
    assert not direct.is_closed
