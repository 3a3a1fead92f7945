"""The monitoring port, on the real process."""

import http.client
import socket
from contextlib import closing, suppress

from tests.support.servers import free_address, read_all
from tests.support.service import QUICK


def ask(address, method, path, **options):
    with closing(http.client.HTTPConnection(*address, timeout=20)) as connection:
        connection.request(method, path, **options)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_it_serves_three_routes_with_no_token_and_nothing_else(make_service, make_server, cleanup):
    server, monitor = make_server(), free_address()
    # With a public URL, the admin site wants a token even for reading.
    top = {"monitor": {"listen": monitor}, "admin": {"public_url": "https://localhost"}}
    service = make_service({"servers": [server], "check": QUICK}, **top).start()
    service.wait(lambda: ask(monitor, "GET", "/readyz")[0] == 200)
    assert service.request("GET", "/metrics").status == 401
    status, metrics = ask(monitor, "GET", "/metrics", headers={"Host": "node-7.example.net:9181"})
    assert status == 200 and "lbservice_build_info{" in metrics
    assert ask(monitor, "GET", "/healthz") == ask(monitor, "GET", "/readyz") == (200, "ok\n")

    token = {"Authorization": f"Bearer {service.token}"}
    for path in ("/", "/login", "/api/pools", "/static/site.css", "/metrics/../api/pools"):
        assert ask(monitor, "GET", path, headers=token)[0] == 404
    assert ask(monitor, "POST", f"/api/pools/api/servers/{server}/drain", headers=token)[0] == 404
    assert ask(monitor, "POST", "/metrics", body=b"x" * 70_000)[0] == 413

    crowd = [cleanup.enter_context(socket.create_connection(monitor, 5)) for _ in range(110)]
    assert ask(monitor, "GET", "/healthz")[0] == 200
    with suppress(ConnectionResetError):
        assert read_all(crowd[0]) == b"", "the longest idle client makes room"

    server.stop()
    service.wait(lambda: ask(monitor, "GET", "/readyz")[0] == 503)
    assert ask(monitor, "GET", "/healthz")[0] == 200
