"""Outbound proxies and the PROXY protocol, against real implementations."""

import json

import pytest

from benchmarks.common import nginx, running
from tests.support import needs
from tests.support.servers import Client, ask_once, free_address
from tests.support.service import QUICK


@pytest.fixture(params=["http", "socks5"])
def proxy(request, tmp_path, cleanup):
    """Its connections come from 127.0.0.9, so that servers can tell them."""
    address = free_address()
    if request.param == "http":
        config = tmp_path / "tinyproxy.conf"
        config.write_text(f"Port {address.port}\nListen 127.0.0.1\nBind 127.0.0.9\nBasicAuth me secret\n")
        words = [needs.program("tinyproxy"), "-d", "-c", config]
    else:
        words = [needs.program("microsocks"), "-i", "127.0.0.1", "-p", str(address.port), "-b", "127.0.0.9"]
        words += ["-u", "me", "-P", "secret"]
    return f"{request.param}://me:secret@{address}", cleanup.enter_context(running(words, address))


def test_dials_checks_and_discovery_go_through_the_proxy(proxy, make_server, make_service, pki, hold):
    (url, process), a, dead = proxy, make_server("a"), free_address()
    members = [{"name": "m", "clientURLs": [f"https://{server}"]} for server in (a, dead)]
    a.routes["/v3/cluster/member/list"] = (200, json.dumps({"members": members}))
    pool = {"servers": [a], "proxy": url, "discovery": "etcd", "check": {"ca": pki.ca, **QUICK}}
    service = make_service(pool).start().wait_good(a)
    service.wait_state(dead, "FAILED")
    assert "could not reach it" in service.server(dead)["last_check"]["detail"]
    assert hold(service)[0].server == "a"
    assert {client[0] for _, _, client in a.requests} == {"127.0.0.9"}

    service.settings["pools"]["api"]["proxy"] = url.replace("secret", "wrong")
    service.reload()
    service.wait(lambda: "failed, not the server" in service.server(a)["last_check"]["detail"])
    process.kill()
    service.wait(lambda: "not the server: connection refused" in service.server(a)["last_check"]["detail"])
    assert "secret" not in service.log + json.dumps(service.pool())


def test_the_environments_proxy_obeys_no_proxy_and_leaves_loopback(
    network, proxy, make_server, make_service, pki
):
    hosts = [network.add_host("10.99.0.1"), network.add_host("10.99.0.2"), "127.0.0.1"]
    servers = [make_server(tls=pki.serving(pki.issue(host)), address=free_address(host)) for host in hosts]
    service = make_service({"servers": servers, "proxy": "environment", "check": {"ca": pki.ca, **QUICK}})
    service.start(env={"HTTPS_PROXY": proxy[0], "NO_PROXY": "10.99.0.2/32"}).wait_good(*servers)
    assert [server.requests[0][2][0] == "127.0.0.9" for server in servers] == [True, False, False]


@pytest.mark.parametrize(
    ("version", "host"), [("v1", "127.0.0.1"), ("v1", "::1"), ("v2", "127.0.0.1"), (2, "::1")]
)
def test_nginx_learns_the_client_from_the_proxy_protocol(version, host, tmp_path, cleanup, make_service, pki):
    address, pem = free_address(), pki.issue("127.0.0.1")
    body = (
        f"stream {{ server {{ listen {address} ssl proxy_protocol; ssl_certificate {pem};"
        f" ssl_certificate_key {pem};"
        ' return "HTTP/1.0 200 OK\\r\\n\\r\\n$proxy_protocol_addr $proxy_protocol_port"; } }'
    )
    cleanup.enter_context(nginx(tmp_path, address, body))
    listen = free_address(host)
    pool = {
        "listen": listen,
        "servers": [address],
        "proxy_protocol": version,
        "check": {"type": "tls", "ca": pki.ca, **QUICK},
    }
    make_service(pool).start().wait_good(address)
    trust = pki.trusting()
    trust.check_hostname = False
    client = Client(listen, trust)
    cleanup.callback(client.close)
    assert client.sock.recv(1000).decode().endswith(f"\n{host} {client.sock.getsockname()[1]}")


def test_json_logs_levels_and_a_summary_of_refusals(make_service, make_server):
    server = make_server("a", tls=False)
    service = make_service({"servers": [server]}, log={"format": "json", "connections": True}).start()
    assert ask_once(service.listen) == "a"
    service.wait_log("both sides finished")
    server.stop()
    for _ in range(2000):
        with pytest.raises(ConnectionError):
            ask_once(service.listen)
    service.settings["log"]["level"] = "warning"
    service.reload()
    service.stop()
    lines = [json.loads(line) for line in service.log.splitlines()]
    refusals = [line for line in lines if line["message"].startswith("Refused")]
    assert len(lines) < 25 and sum(line["count"] for line in refusals) == 2000
    assert {(line["level"], line["pool"]) for line in refusals} == {("warning", "api")}
    assert next(line for line in lines if "client" in line)["server"] == str(server)
    assert "Stopping" not in service.log
