"""Where the commands send the admin token, and under whose name."""

import json
import socket

import pytest

from lbservice.base.address import Address
from lbservice.base.errors import Refused
from lbservice.cli.client import Client


@pytest.fixture
def far_site(network, raw_server):
    """Answers 401, and keeps what it was sent. Clients reach it from another address, as if from afar."""
    here, there = network.add_host("10.99.1.1"), network.add_host("10.99.1.2")
    network.ip("route", "replace", "local", there, "dev", "lo", "src", here, "table", "local")

    def serve(sock):
        requests.append(sock.recv(65536))
        sock.sendall(b"HTTP/1.0 401 No\r\n\r\n{}")

    requests = []
    return raw_server(serve, Address(there, 9180)), requests


def test_a_found_token_goes_in_clear_only_to_the_address_beside_it(far_site, tmp_path, monkeypatch):
    site, requests = far_site
    token = tmp_path / "admin-token"
    token.write_text("secret")

    def is_sent(recorded, admin=None, token_file=None):
        (tmp_path / "admin.json").write_text(json.dumps({"url": recorded, "token_file": str(token)}))
        with pytest.raises(Refused) as refusal:
            Client(admin, str(tmp_path), token_file, None).call("POST", "/api/reload")
        sent = b"secret" in requests.pop()
        assert ("is not sent unencrypted" in str(refusal.value)) != sent
        return sent

    assert not is_sent("http://127.0.0.1:9180", str(site))
    assert not is_sent("http://127.0.0.1:9180", f"http://{site}/")
    assert not is_sent("http://10.99.1.2:9181", str(site))
    assert is_sent(f"http://{site}")
    assert is_sent(f"http://{site}", str(site))
    assert is_sent("http://127.0.0.1:9180", str(site), token_file=str(token))

    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: look_up("10.99.1.2", *rest))
    assert not is_sent("http://127.0.0.1:9180", "far.localhost:9180")


def test_a_name_that_is_not_ascii_is_recorded_whole(balance, make_server):
    a, b = make_server(), make_server()
    service = balance(a, b)
    assert service.command("drain", a, SUDO_USER="José Müller 李").returncode == 0
    assert service.server(a)["drain"]["actor"].startswith("José Müller 李 (")
    assert service.command("history", a, PYTHONIOENCODING="ascii").returncode == 0
