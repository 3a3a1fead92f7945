"""Each type of check against a port of the wrong kind: the advice fits, and works when it is followed."""

import json

import pytest

from tests.support.service import QUICK, command


def greet_and_wait(sock):
    sock.sendall(b"SSH-2.0-OpenSSH\r\n\r\n")
    while sock.recv(4096):
        pass


@pytest.fixture
def cases(make_server, raw_server, pki):
    """By name: the server, its mistaken check, the advice for it, and the check that follows that advice."""
    plain, secure = make_server(tls=False), make_server()
    ssh, curt = raw_server(greet_and_wait), raw_server(lambda sock: sock.recv(65536))
    path, ca, health = {"path": "/readyz"}, {"ca": pki.ca}, {"port": plain.address.port}
    http, tcp, tls = ({"type": name} for name in ("http", "tcp", "tls"))
    return {
        "path": (plain, path, 'does not speak TLS; set {}type = "http"', path | http),
        "health-port": (curt, path | health, 'does not speak TLS; set {}type = "http"', path | health | http),
        "ca": (plain, ca, 'set {}type = "http", and remove {}ca', http),
        "tls": (ssh, tls | ca, 'set {}type = "tcp", and remove {}ca', tcp),
        "tls-closed": (curt, tls, 'set {}type = "tcp"', tcp),
        "traffic-port": (ssh, http | health | ca, "does not speak TLS; remove {}ca", http | health),
        "http": (secure, http, 'set {}type = "https" and {}ca', ca),
        "no-http": (ssh, http | path, 'set {}type = "tcp" with no {}path', tcp),
        "elsewhere": (curt, http, "set {}port", http | health),
    }


def test_the_first_check_and_the_doctor_name_the_setting(cases, make_service):
    pools = {
        name: {"listen": "127.0.0.1:0", "servers": [server], "check": check | QUICK}
        for name, (server, check, _, _) in cases.items()
    }
    service = make_service(pools=pools).start()
    reports = json.loads(command(service.folder, "doctor", "--json").stdout)["reports"]
    for name, (server, _, words, mended) in cases.items():
        advice = words.replace("{}", f"pools.{name}.check.")
        service.wait_log(advice)
        service.wait(lambda n=name, s=server, a=advice: a in " ".join(service.server(s, n)["warnings"]))
        fixes = [f["fix"] or "" for report in reports if report["pool"] == name for f in report["findings"]]
        assert any(advice in fix for fix in fixes), (name, fixes)
        pools[name]["check"] = mended | QUICK

    assert service.reload().status == 200
    for name, (server, *_) in cases.items():
        service.wait_good(server, pool=name)
        assert service.server(server, name)["warnings"] == []


def test_a_user_of_flags_is_told_the_flag(make_server, tmp_path):
    flags = ["--listen", "127.0.0.1:0", "--server", make_server(tls=False), "--check-path", "/readyz"]
    assert "set --check http\n" in command(tmp_path, "doctor", *flags).stdout
    assert command(tmp_path, "doctor", *flags, "--check", "http").returncode == 0


def test_a_server_that_hangs_up_is_not_blamed_on_a_type_that_has_worked(make_server, balance):
    server = make_server(tls=False)
    service = balance(server, check={"type": "http", **QUICK})
    server.routes["/readyz"] = lambda request: setattr(request, "close_connection", True)
    service.wait_state(server, "FAILED")
    assert service.server(server)["warnings"] == []
