"""Reloads, and credentials that change under a running process."""

import shutil
import signal
import socket
import time
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.pki import Pki
from tests.support.servers import free_address
from tests.support.service import QUICK, TWISTD


def test_a_reload_touches_only_what_it_concerns(balance, make_server, hold):
    a, b, c = (make_server(name) for name in "abc")
    service = balance(a, b)
    service.act(b, "drain")
    (client,) = hold(service)
    before = service.server(a)
    pools, moved, added = service.settings["pools"], free_address(), free_address()
    pools["api"] |= {"servers": [a, b, c], "listen": moved, "policy": "spread"}
    pools["api"]["check"]["path"] = "/livez"
    pools["etcd"] = {"listen": [added, service.listen], "servers": [c]}
    service.write_config()
    service.process.send_signal(signal.SIGHUP)
    service.wait_good(c).wait(lambda: a.seen("/livez"))
    assert client.ask() == "a" and service.server(b)["drain"]
    assert (service.server(a)["state"], service.server(a)["since"]) == (before["state"], before["since"])
    doomed = [hold(service, listen=listen)[0] for listen in (added, service.listen)]
    assert [other.server for other in (*doomed, *hold(service, listen=moved))] == ["c", "c", "c"]

    del pools["etcd"]
    assert [pool["name"] for pool in service.reload().json["pools"]] == ["api"]
    service.wait(lambda: all(other.is_closed for other in doomed))
    service.wait_log("for stop: a reload removed its pool")
    assert client.ask() == "a"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(added)


def test_a_reload_keeps_the_apis_list_and_the_checks_connection(balance, make_server):
    a, b = make_server("a"), make_server("b")
    service = balance(a)
    service.set_servers(a, b)
    service.settings["pools"]["api"]["drain_timeout"] = 5
    assert service.reload().status == 200
    service.wait_checks(a, 2)
    assert service.server(b)["listed"] and len({client for _, _, client in a.requests}) == 1


@pytest.mark.parametrize("mistake", ["syntax", "busy port", "missing file"])
def test_a_bad_file_changes_nothing_and_says_why(mistake, balance, make_server, hold):
    a, b = make_server("a"), make_server("b")
    service, spare = balance(a), free_address()
    pool = service.settings["pools"]["api"]
    good = dict(pool)
    change, cause = {
        "syntax": ({"not a key": 1}, "not valid TOML"),
        "busy port": ({"listen": [spare, b]}, "address already in use"),
        "missing file": ({"check": {"ca": "missing.crt"}}, "missing.crt does not exist"),
    }[mistake]
    pool |= {"servers": [b], **change}
    answer = service.reload()
    assert answer.status == 400 and cause in answer.json["error"]
    service.wait_log(cause)
    assert cause in service.request("GET", "/").text and hold(service)[0].server == "a"
    socket.create_server(spare).close()
    service.settings["pools"]["api"] = good
    assert service.reload().json["pools"][0]["warnings"] == []


def test_a_listener_can_widen_or_bind_an_absent_address(network, balance, make_server, hold):
    service = balance(make_server("a"))
    (client,), port = hold(service), service.listen.port
    pool = service.settings["pools"]["api"]
    pool["listen"] = [f"0.0.0.0:{port}", "10.99.0.100:6443"]
    assert "set freebind = true" in service.reload().json["error"] and hold(service)[0].server == "a"
    pool["freebind"] = True
    assert service.reload().status == 200
    network.add_host("10.99.0.100")
    assert client.ask() == hold(service, listen=("127.0.0.2", port))[0].server == "a"
    socket.create_connection(("10.99.0.100", 6443)).close()


def test_what_needs_a_restart_says_so(balance, make_server):
    service = balance(make_server())
    service.settings["admin"]["listen"] = free_address()
    assert (
        "admin.listen takes effect only after a restart" in service.reload().json["pools"][0]["warnings"][0]
    )


def test_rotated_credentials_are_used_and_broken_ones_are_not(balance, make_server, pki, tmp_path):
    server = make_server(tls=pki.serving(wants_client=True))
    current, token = tmp_path / "current.pem", tmp_path / "token"
    current.symlink_to(pki.issue("first"))
    token.write_text("one")
    service = balance(server, check={"ca": pki.ca, "cert": current, "token_file": token, **QUICK})
    token.write_text("two")
    service.wait(lambda: server.requests[-1][1]["Authorization"] == "Bearer two")

    current.unlink()
    current.write_bytes(pki.issue("half").read_bytes()[:300])
    service.wait_warning("the earlier ones stay in use")
    server.stop()
    service.wait_state(server, "FAILED")
    server.revive()
    service.wait_good(server)
    shutil.copy(Pki(tmp_path / "other").issue("stranger"), current)
    service.wait_state(server, "FAILED")
    assert service.pool()["warnings"] == []


def test_a_burst_of_signals_makes_few_reloads_and_the_last_file_wins(make_service, make_server):
    a, b = make_server("a"), make_server("b")
    service = make_service({"servers": [a]}).start()
    service.settings["pools"]["api"]["servers"] = [b]
    service.write_config()
    began = time.monotonic()
    for _ in range(200):
        service.process.send_signal(signal.SIGHUP)
        # Signals that are pending together count as one, which would hide a queue.
        time.sleep(0.002)
    service.wait_listed(b)
    assert service.reload().status == 200
    service.wait_log("by token")
    assert service.log.count("by SIGHUP") <= 2 + (time.monotonic() - began) / 0.1


def test_the_token_follows_the_settings_and_nobody_is_locked_out(make_service, make_server, tmp_path):
    (chosen := tmp_path / "chosen").write_text("a-token-of-the-operators-choice")
    service = make_service({"servers": [make_server()]}, admin={"token_file": chosen}).start()
    del service.settings["admin"]["token_file"]
    service.write_config()
    assert service.request("POST", "/api/reload", token=chosen.read_text()).status == 200
    assert service.request("POST", "/api/reload", token=chosen.read_text()).status == 401
    assert service.command("reload").returncode == 0
    service.settings["admin"]["token_file"] = chosen
    assert [service.reload().status for _ in range(2)] == [200, 401]
    assert service.command("reload").returncode == 0


@pytest.mark.parametrize("room", ["size=64k", "nr_inodes=8"])
def test_a_token_that_a_full_disk_kept_from_being_written_comes_with_a_signal(
    room, make_service, make_server
):
    """With no inode left, not even the folder can be made. Flags leave no file to read again."""
    needs.root("to mount a small disk")
    service = make_service()
    (disk := service.folder / "disk").mkdir()
    fill = f"cat /dev/zero > {disk}/filler; touch {disk}/filler{{1..8}}"
    script = f'mount -t tmpfs -o size=1m,{room} tmpfs {disk} && {{ {fill}; exec "$@"; }}'
    flags = ["--server", make_server(), "--listen", service.listen, "--admin", service.admin]
    runner = [needs.program("unshare"), "-m", "bash", "-c", script, "bash", *TWISTD]
    service.start([*flags, "--state-dir", disk / "state"], runner=runner).wait_warning("nobody can log in")
    seen_from_here = Path(f"/proc/{service.process.pid}/root{disk}")
    for filler in seen_from_here.glob("filler*"):
        filler.unlink()
    service.process.send_signal(signal.SIGHUP)
    service.wait(lambda: "log in" not in str(service.pool()["warnings"]))
    service.state = seen_from_here / "state"
    service.wait(lambda: service.post("/api/login-link").status == 200)
    assert (service.state / "admin.json").exists()
