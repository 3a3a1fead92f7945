"""Who may do what, and the bounds on admin clients."""

import re
import resource
import socket
from urllib.parse import urlencode, urlsplit

import pytest

from lbservice.admin.access import Tickets
from lbservice.admin.server import MAX_CONNECTIONS
from tests.support.servers import read_all
from tests.support.world import FakeClock


def log_in(service, token=None, path="/login", **form):
    answer = service.request("POST", path, urlencode({"token": token or service.token, **form}))
    assert answer.status == 303
    return {"Cookie": answer.headers["Set-Cookie"].partition(";")[0]}, answer


def csrf_in(page):
    return re.search(r'name="csrf" value="([^"]+)"', page.text)[1]


def test_changes_need_the_token_and_reading_on_loopback_does_not(service, pair):
    drain = f"/api/pools/api/servers/{pair[0]}/drain"
    for token in (None, "wrong", service.token[:-1], "é".encode().decode("latin-1")):
        answer = service.request("POST", drain, token=token)
        assert answer.status == 401 and "Bearer" in answer.headers["WWW-Authenticate"]
    assert (
        service.request("POST", drain, token=service.token, headers={"Origin": "http://evil.example"}).status
        == 403
    )
    assert service.server(pair[0])["drain"] is None
    hosts = {
        "localhost:1": 200,
        "[::1]": 200,
        "evil.example": 403,
        "127.0.0.1.evil.example": 403,
        "a b:": 403,
    }
    assert {host: service.request("GET", "/", headers={"Host": host}).status for host in hosts} == hosts


def test_a_session_is_not_the_token_and_its_forms_need_csrf_and_origin(service, pair, balance):
    cookie, answer = log_in(service, then="//evil.example")
    attributes = answer.headers["Set-Cookie"].lower()
    assert answer.headers["Location"] == "/" and service.token not in answer.headers["Set-Cookie"]
    assert all(word in attributes for word in ("httponly", "samesite=strict", "max-age"))
    assert log_in(balance(*pair))[0]["Cookie"].partition("=")[0] != cookie["Cookie"].partition("=")[0]

    path = f"/pools/api/servers/{pair[0]}/drain"
    assert service.request("GET", path).status == 401
    page = service.request("GET", path, headers=cookie)
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    form = urlencode({"csrf": csrf_in(page)})
    assert service.request("POST", path, "csrf=wrong", headers=cookie).status == 403
    assert service.request("POST", f"/api{path}", headers=cookie).status == 403
    for origin in ("null", "http://127.0.0.1:1"):
        assert service.request("POST", path, form, headers=cookie | {"Origin": origin}).status == 403
    assert service.server(pair[0])["drain"] is None
    assert (
        service.request("POST", path, form, headers=cookie | {"Origin": f"http://{service.admin}"}).status
        == 303
    )
    assert service.server(pair[0])["drain"]["actor"] == "browser from 127.0.0.1"
    assert service.request("POST", "/logout", "csrf=wrong", headers=cookie).status == 403
    service.request("POST", "/logout", form, headers=cookie)
    assert service.request("POST", path, form, headers=cookie).status == 401
    assert service.token not in service.log + page.text


def test_tickets_expire_and_are_bounded():
    clock = FakeClock()
    tickets = Tickets(clock, 60)
    secrets = [tickets.issue(number) for number in range(1, 1000)]
    assert (tickets.find(secrets[0]), tickets.find(secrets[-1])) == (None, 999)
    clock.advance(60)
    assert tickets.find(secrets[-1]) is None


def test_a_login_link_works_once(service):
    link = urlsplit(service.command("login").stdout.strip())
    assert [service.request("GET", f"{link.path}?{link.query}").status for _ in range(2)] == [303, 401]
    assert link.query.partition("=")[2] not in service.log


def test_off_loopback_reading_needs_a_token_over_tls(network, make_service, pair, pki, tmp_path):
    (tmp_path / "admin").write_text("\ufeffadmin-secret\r\n")
    (tmp_path / "reader").write_text("reader-secret")
    files = {
        "token_file": tmp_path / "admin",
        "read_token_file": tmp_path / "reader",
        "cert": pki.issue("127.0.0.1"),
    }
    service = make_service({"servers": list(pair)}, admin=files)
    service.settings["admin"]["listen"] = f"0.0.0.0:{service.admin.port}"
    service.trust = pki.trusting()
    service.start()
    for path in ("/", "/api/pools", "/metrics", "/api/openapi.json", f"/pools/api/servers/{pair[0]}"):
        statuses = [
            service.request("GET", path, token=token).status
            for token in (None, "reader-secret", "admin-secret")
        ]
        assert statuses == [401, 200, 200]
    assert service.request("GET", "/api/events").status == 401
    assert service.request("POST", "/api/reload", token="reader-secret").status == 403
    assert service.command("status").returncode == 0

    cookie, answer = log_in(service, "admin-secret")
    assert "secure" in answer.headers["Set-Cookie"].lower()
    (tmp_path / "admin").write_text("rotated")
    assert service.request("POST", "/api/reload", token="admin-secret").status == 200
    assert service.request("GET", "/", headers=cookie).status == 401
    assert service.request("GET", "/", token="rotated").status == 200


def test_behind_a_reverse_proxy(make_service, pair):
    service = make_service(
        {"servers": list(pair)}, admin={"public_url": "HTTPS://Ops.Example.net:443/lb/"}
    ).start()
    assert service.request("GET", "/api/pools").status == 401
    cookie, answer = log_in(service, path="/lb/login")
    assert answer.headers["Location"] == "/lb/" and "Path=/lb" in answer.headers["Set-Cookie"]
    headers = cookie | {"Host": "ops.example.net", "Origin": "https://ops.example.net"}
    for path in ("/", "/lb/", "/lb"):
        page = service.request("GET", path, headers=headers)
        assert {link[:4] for link in re.findall(r'(?:href|src|action)="(/[^"]*)', page.text)} == {"/lb/"}
    assert service.request("POST", "/lb/logout", f"csrf={csrf_in(page)}", headers=headers).status == 303


@pytest.mark.parametrize(
    "framing",
    [
        b"Content-Length: 65537\r\n\r\n",
        b"Content-Length: " + b"9" * 5000 + b"\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n" + (b"4000\r\n" + bytes(0x4000) + b"\r\n") * 5,
    ],
    ids=["declared", "absurd", "chunked"],
)
def test_a_large_body_is_refused_before_it_has_arrived(framing, service):
    with socket.create_connection(service.admin, 20) as sock:
        sock.sendall(b"POST /api/reload HTTP/1.1\r\nHost: localhost\r\n" + framing)
        assert read_all(sock).startswith(b"HTTP/1.1 413")
    assert service.request("POST", "/api/reload", bytes(2_000_000)).status == 413


def test_stalled_clients_are_bounded_and_lock_nobody_out(service, cleanup):
    before = service.descriptors()
    for _ in range(3 * MAX_CONNECTIONS):
        stalled = cleanup.enter_context(socket.create_connection(service.admin, 30))
        stalled.sendall(b"GET / HTTP/1.1\r\nX: ")
    assert service.pool()["status"] == "ok"
    service.wait(lambda: service.descriptors() <= before + MAX_CONNECTIONS + 2)
    with pytest.raises(ConnectionResetError):
        stalled.recv(1)


def test_idle_clients_leave_descriptors_for_the_answers(make_service, pair, cleanup):
    service = make_service({"servers": list(pair)})
    service.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100)))
    for _ in range(99):
        cleanup.enter_context(socket.create_connection(service.admin, 30))
    paths = ("/metrics", "/", "/pools/api", "/api/pools/api/history", "/api/openapi.json")
    assert [service.request("GET", path).status for path in paths] == [200] * 5
    assert service.act(pair[0], "drain", force=True).status == 200


def test_pipelined_requests_are_all_answered(service):
    with socket.create_connection(service.admin, 20) as sock:
        sock.sendall(
            b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n" * 1500 + b"GET /healthz HTTP/1.0\r\n\r\n"
        )
        assert read_all(sock).count(b" 200 OK") == 1501
