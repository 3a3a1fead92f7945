"""When the checks of a pool with no type make a handshake, and when they must not."""

import ssl
from contextlib import suppress

import pytest

from tests.support.servers import ask_once
from tests.support.service import QUICK


def last_check(service, server):
    return service.server(server)["last_check"]["detail"]


@pytest.mark.parametrize("reply", [lambda data: data, lambda data: b"-ERR\r\n"], ids=["echo", "error"])
def test_a_plaintext_server_is_sent_nothing_even_after_a_client_tried_tls(reply, raw_server, balance, pki):
    accepted = []

    def serve(sock):
        if data := sock.recv(65536):
            accepted.append(data)
            sock.sendall(reply(data))
            sock.recv(1)

    server = raw_server(serve)
    service = balance(server, check=QUICK)
    assert service.pool()["warnings"] == []
    with pytest.raises(ssl.SSLError):
        ask_once(service.listen, pki.trusting())
    service.wait_checks(server, 3)
    assert len(accepted) == 1
    service.wait_warning("cannot see a hung process")


def test_one_plaintext_server_among_tls_ones_gets_one_hello(raw_server, make_server, balance, hold):
    hellos = []

    def serve(sock):
        if data := sock.recv(65536):
            hellos.append(data)
            sock.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            with suppress(OSError):
                sock.recv(1)

    secure, plain = make_server(), raw_server(serve)
    service = balance(secure, plain, check=QUICK, prefer=[secure])
    hold(service)
    service.wait(lambda: hellos)
    hold(service)
    service.wait_checks(plain, 4)
    assert len(hellos) == 1 and service.server(plain)["good"]


def test_it_is_learnt_with_races_off_and_kept_through_a_handover(make_server, balance, hold):
    server, spare = make_server(), make_server()
    service = balance(server, spare, check={"interval": 0.1}, prefer=[server], race_handshakes=False)
    (client,) = hold(service)
    service.wait(lambda: "handshake" in last_check(service, spare))
    service.take_over()
    assert service.pool()["check"] == "tls" and not client.is_closed
    server.hang()
    service.wait(lambda: client.is_closed)


def test_it_is_forgotten_at_a_restart(make_server, balance, hold):
    server = make_server()
    service = balance(server, check=QUICK)
    hold(service)
    service.wait(lambda: "handshake" in last_check(service, server))
    service.restart().take_over()
    assert service.pool()["check"] == "tcp"


def test_a_tcp_check_that_was_asked_for_stays_one(make_server, balance, hold):
    server = make_server()
    service = balance(server, check={"type": "tcp", **QUICK})
    hold(service)
    service.wait_checks(server, 3)
    assert last_check(service, server) == "connected"
    service.wait_warning("cannot see a hung process")
