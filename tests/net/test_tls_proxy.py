"""An https:// proxy: tinyproxy behind nginx for the whole service, and a bare peer for the bridge."""

import hashlib
import os
import socket
import ssl
from pathlib import Path

import pytest
import pytest_twisted
from twisted.internet import reactor
from twisted.internet.threads import deferToThread

from benchmarks.common import nginx, running
from lbservice.base.outcome import Cause, Fault
from lbservice.net.poller import ReactorPoller
from lbservice.net.sockets import reset
from lbservice.net.tls import Pem
from lbservice.net.tls_proxy import proxy_tls, secure
from lbservice.net.tunnel import OutboundProxy
from tests.support import needs
from tests.support.kubeconfigs import write_kubeconfig
from tests.support.pki import Pki
from tests.support.servers import free_address, read_all
from tests.support.service import QUICK
from tests.support.waiting import wait_for


@pytest.mark.parametrize("relay", ["fast", "plain"])
def test_a_kubeconfigs_https_proxy_carries_checks_and_clients(
    relay, tmp_path, cleanup, make_server, make_service, pki, hold
):
    inner, outer, pem, server = free_address(), free_address(), pki.issue("127.0.0.1"), make_server("a")
    config = tmp_path / "tinyproxy.conf"
    config.write_text(f"Port {inner.port}\nListen 127.0.0.1\nBind 127.0.0.9\nBasicAuth me secret\n")
    cleanup.enter_context(running([needs.program("tinyproxy"), "-d", "-c", config], inner))
    tls = f"ssl_certificate {pem}; ssl_certificate_key {pem};"
    cleanup.enter_context(
        nginx(tmp_path, outer, f"stream {{ server {{ listen {outer} ssl; {tls} proxy_pass {inner}; }} }}")
    )
    kubeconfig = write_kubeconfig(tmp_path / "k", server, pki.ca, proxy_url=f"https://me:secret@{outer}")
    pool = {"servers": [server], "kubeconfig": kubeconfig, "proxy": "kubeconfig", "discovery": "none"}
    service = make_service({**pool, "check": QUICK}, relay=relay).start().wait_good(server)
    assert [client.server for client in hold(service, 3)] == ["a"] * 3
    assert {client[0] for _, _, client in server.requests} == {"127.0.0.9"}


@pytest.fixture
def bridge(raw_server, pki, cleanup):
    """Gives a blocking plain socket, whose peer is ``serve`` at the far end of TLS."""

    async def open_to(serve, issuer=pki):
        def serve_tls(sock):
            with issuer.serving().wrap_socket(sock, server_side=True) as secured:
                serve(secured)

        address = raw_server(serve_tls).address
        trust = proxy_tls(Pem(pki.ca.read_bytes(), "ca"))
        wire = socket.create_connection(address)
        wire.setblocking(False)
        plain = await secure(
            OutboundProxy("https", address, tls=trust), wire, ReactorPoller(reactor), reactor
        )
        plain.settimeout(30)
        return cleanup.enter_context(plain)

    return open_to


def open_sockets():
    return sum(path.is_socket() for path in Path("/dev/fd").iterdir())


@pytest_twisted.ensureDeferred
async def test_more_than_the_buffers_hold_passes_each_way_and_so_does_a_half_close(bridge):
    data = os.urandom(16 * 2**20)

    def serve(sock):
        sock.sendall(data)
        sock.sendall(hashlib.sha256(read_all(sock)).digest())

    def send(sock):
        sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)

    before = open_sockets()
    plain = await bridge(serve)
    sending = deferToThread(send, plain)
    assert await deferToThread(read_all, plain) == data + hashlib.sha256(data).digest()
    await sending
    # Only the test's own two may stay: the listener, and the plain socket.
    await deferToThread(wait_for, lambda: open_sockets() <= before + 2)


@pytest_twisted.ensureDeferred
async def test_a_reset_passes_each_way(bridge):
    cut_by_them = await bridge(lambda sock: sock.recv(1) and reset(sock))
    cut_by_them.send(b"x")
    with pytest.raises(ConnectionResetError):
        await deferToThread(read_all, cut_by_them)

    errors = []

    def note_error(sock):
        sock.suppress_ragged_eofs = False
        try:
            read_all(sock)
        except (ConnectionResetError, ssl.SSLEOFError) as error:
            errors.append(error)

    reset(await bridge(note_error))
    await deferToThread(wait_for, lambda: errors)


@pytest_twisted.ensureDeferred
async def test_an_untrusted_proxy_is_blamed_and_gets_no_byte(bridge, tmp_path):
    served = []
    with pytest.raises(Fault, match="not the server: its certificate is not signed") as caught:
        await bridge(served.append, Pki(tmp_path))
    assert caught.value.cause is Cause.PROXY_TLS and not served
