"""``--take-over``, between real processes."""

import os
import pwd
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import pytest

from lbservice.reporting.build import VERSION
from tests.support import needs
from tests.support.handover import assert_reset, fill, read_exactly, works
from tests.support.handover_traps import RUNNER, set_trap
from tests.support.hellos import made_hello
from tests.support.servers import Repeating, echo, free_address, read_all
from tests.support.service import BIN, QUICK, Service


def knocking(service):
    return Repeating(lambda: service.connect().close())


def closed_but_polled(pid):
    polled, held = set(), set()
    for path in Path(f"/proc/{pid}/fdinfo").iterdir():
        with suppress(OSError):
            polled |= {int(inode, 16) for inode in re.findall(r"(?m)^tfd:.* ino:(\w+)", path.read_text())}
            held.add(Path(f"/proc/{pid}/fd/{path.name}").stat().st_ino)
    return polled - held


def test_every_kind_of_connection_carries_on(make_service, backend):
    service = make_service({"servers": [backend]}, log={"connections": True}).start().wait_good(backend)
    idle, upload, download, asked, answered = (backend.connect(service.listen) for _ in range(5))
    up, down = fill(upload[0], 1), fill(download[1], 2)
    assert works(*asked)
    asked[0].shutdown(socket.SHUT_WR)
    answered[1].shutdown(socket.SHUT_WR)
    assert asked[1].recv(1) == answered[0].recv(1) == b""
    old, before = service.process, service.server(backend)
    history = service.get("/api/pools/api/history")["events"]

    with Repeating(lambda: service.get("/api/pools")) as operator, knocking(service) as clients:
        service.take_over()
    assert old.returncode == 0 and not operator.errors and not clients.errors
    assert works(*idle)
    assert read_exactly(upload[1], len(up)) == up and read_exactly(download[0], len(down)) == down
    # More than a receiver's buffer takes, so that some is still in ours when we close.
    rest = bytes(300_000)
    for sender in (asked[1], answered[0]):
        sender.sendall(rest)
        sender.close()
    service.wait(lambda: service.server(backend)["connections"] == 3)
    assert read_all(asked[0]) == read_all(answered[1]) == rest
    for sock in upload:
        sock.close()
    service.wait_log(f"{len(up) + 1} bytes sent and 0 received: both sides finished")
    after = service.server(backend)
    assert after["state"] == before["state"] == "ACTIVE"
    assert abs(datetime.fromisoformat(after["since"]) - datetime.fromisoformat(before["since"])).seconds == 0
    newest, *earlier = service.get("/api/pools/api/history")["events"]
    assert earlier == history and (newest["kind"], newest["detail"]) == (
        "handover",
        f"from {VERSION} to {VERSION}",
    )
    assert newest["count"] >= 5


def test_clients_that_no_server_has_answered_yet_carry_on(network, make_service, make_backend, cleanup):
    backend, far, hello = make_backend(), make_backend(free_address("127.0.0.5")), made_hello()
    pools = {name: {"listen": free_address(), "servers": [b]} for name, b in (("api", backend), ("far", far))}
    pools["far"]["connect_timeout"] = 60
    service = make_service(pools=pools).start()
    service.listen = pools["api"]["listen"]
    silent, halfway, racing = (cleanup.enter_context(service.connect()) for _ in range(3))
    halfway.sendall(hello[:20])
    halfway_end = backend.accept()
    racing.sendall(hello)
    racing_end = backend.accept()
    service.wait_checks(backend, 2)
    assert service.server(backend)["connections"] == 3
    network.vanish(far.address.host)
    dialling = cleanup.enter_context(socket.create_connection(pools["far"]["listen"], 20))
    dialling.sendall(b"!")
    service.take_over().wait_log("Took over 4 connections")
    network.mend()

    halfway.sendall(hello[20:])
    assert read_exactly(halfway_end, len(hello) - 1) == hello[1:]
    halfway_end.sendall(b"answer")
    assert halfway.recv(100) == b"answer"
    assert read_exactly(racing_end, len(hello) - 1) == hello[1:]
    racing_end.sendall(b"answer")
    assert racing.recv(100) == b"answer"
    silent.sendall(b"!")
    assert works(silent, backend.accept()) and works(dialling, far.accept())


def test_the_successor_finishes_a_drain_removes_and_fails_over_what_it_inherited(make_service, make_backend):
    a, b, c, d = servers = [make_backend() for _ in range(4)]
    service = (
        make_service({"servers": servers, "policy": "spread", "check": QUICK}).start().wait_good(*servers)
    )
    clients = [service.connect() for _ in servers]
    for client in clients:
        client.sendall(b"!")
    ends = [server.accept() for server in servers]
    assert service.act(a, "drain", timeout=600).status == 200
    service.settings["pools"]["api"] |= {"servers": [a, c, d], "drain_timeout": 0.1}
    c.server.stop()
    service.wait_state(c, "FAILED")
    service.take_over()
    assert service.server(a)["drain"] and service.server(a)["connections"] == 1
    assert service.act(a, "drain", timeout=0).status == 200
    assert_reset(*ends[:3])
    assert [service.closings(server) for server in (a, b, c)] == [
        [(why, 1)] for why in ("drain", "removal", "failure")
    ]
    assert service.server(d)["connections"] == 1
    for client in clients:
        client.close()


def test_the_new_settings_may_differ(network, make_service, backend):
    pools = {name: {"listen": free_address(), "servers": [backend]} for name in ("api", "etcd")}
    pools["any"] = {"listen": "127.0.0.1:0", "servers": [backend]}
    service = make_service(pools=pools).start()
    kept, removed = (backend.connect(pools[name]["listen"]) for name in ("api", "etcd"))
    port, chosen, old_admin = pools["api"]["listen"].port, service.pool("any")["listen"], service.admin
    gone = pools.pop("etcd")["listen"]
    pools["api"]["listen"] = f"0.0.0.0:{port}"
    service.admin = service.settings["admin"]["listen"] = free_address()
    service.take_over()
    assert works(*kept) and all(works(*backend.connect((host, port))) for host in ("127.0.0.1", "127.0.0.2"))
    assert service.pool("any")["listen"] == chosen and service.command("status").returncode == 0
    assert_reset(*removed)
    service.wait_log("for stop: the new settings removed its pool")
    for address in (gone, old_admin):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)


def test_a_successor_that_fails_leaves_the_old_process_unharmed(make_service, backend):
    service = make_service({"servers": [backend]}).start().wait_good(backend)
    pair, download = backend.connect(service.listen), backend.connect(service.listen)
    down, pool, descriptors = fill(download[1], 1), service.settings["pools"]["api"], service.descriptors()

    pool["listen"] = [service.listen, backend]
    assert service.launch_successor().wait(30) == 1 and "address already in use" in service.log
    pool["listen"] = service.listen
    for step in ("pause", "take charge"):
        set_trap(service, "new", step, signal.SIGKILL)
        assert service.launch_successor(runner=RUNNER).wait(30) == -signal.SIGKILL
        assert works(*pair)
    service.wait(lambda: service.log.count("this one carries on: it went away") == 3)
    assert read_exactly(download[0], len(down)) == down and works(*backend.connect(service.listen))
    assert service.act(backend, "drain", force=True).status == 200
    service.wait(lambda: service.descriptors() <= descriptors + 2)


def test_a_successor_that_hangs_with_our_sockets_in_its_hands_never_takes_charge(make_service, backend):
    service = make_service({"servers": [backend]}).start().wait_good(backend)
    pair, finished = backend.connect(service.listen), backend.connect(service.listen)
    set_trap(service, "new", "take charge", signal.SIGSTOP)
    hung = service.launch_successor(runner=RUNNER)
    service.wait_log("this one carries on: it was not ready within")
    assert works(*pair)
    for sender, receiver in (finished, finished[::-1]):
        sender.shutdown(socket.SHUT_WR)
        assert receiver.recv(1) == b""
    assert service.act(backend, "drain", force=True, timeout=0).status == 200
    assert_reset(*pair)
    service.wait(lambda: not closed_but_polled(service.process.pid), "no ended socket to keep it spinning")
    hung.send_signal(signal.SIGCONT)
    assert hung.wait(30) == 1 and "has called the handover off" in service.log
    assert service.process.poll() is None


def test_when_the_old_process_is_killed_its_connections_survive_or_are_reset(make_service, backend):
    service = make_service({"servers": [backend], "check": QUICK}).start(runner=RUNNER)
    pair = backend.connect(service.listen)
    set_trap(service, "old", "wait", signal.SIGKILL)
    service.take_over(runner=RUNNER)
    assert works(*pair) and not (service.folder / "trap").exists()
    set_trap(service, "old", "export", signal.SIGKILL)
    service.take_over()
    assert_reset(*pair)
    assert "were reset: it died" in service.get("/api/pools/api/history?kind=start")["events"][0]["detail"]

    # A crash with no handover under way.
    pair = backend.connect(service.listen)
    service.wait_checks(backend, 3)
    service.stop(signal.SIGKILL)
    assert_reset(*pair)


def test_of_two_successors_one_wins_and_the_other_says_why(make_service, backend):
    service = make_service({"servers": [backend]})
    service.start(["--config", service.config, "--take-over"])
    pair, old = backend.connect(service.listen), service.process

    def is_asking(rival):
        with suppress(OSError):
            return service.state in [fd.readlink() for fd in Path(f"/proc/{rival.pid}/fd").iterdir()]

    # Or on a busy machine the first might finish before the second has begun.
    old.send_signal(signal.SIGSTOP)
    rivals = [service.launch_successor() for _ in range(2)]
    service.wait(lambda: all(map(is_asking, rivals)))
    old.send_signal(signal.SIGCONT)
    service.wait(lambda: old.poll() is not None and any(rival.poll() for rival in rivals), timeout=60)
    (winner,) = (rival for rival in rivals if rival.poll() is None)
    assert "--take-over changed nothing" in service.log and works(*pair)
    assert "is taking over already" in service.log or "while this one was starting" in service.log
    assert service.launch().process.wait(30) == 1 and "another lbservice is using" in service.log
    service.process = winner


def test_a_process_whose_handover_socket_was_deleted_is_left_alone(make_service, backend):
    service = make_service({"servers": [backend]}).start()
    (service.state / "handover.sock").unlink()
    pair = backend.connect(service.listen)
    assert service.launch_successor().wait(30) == 1 and "cannot hand over" in service.log
    assert works(*pair) and service.process.poll() is None


def test_with_the_plain_relay_it_says_so_and_restarts(make_service, backend):
    service = make_service({"servers": [backend]}, relay="plain").start()
    pair = backend.connect(service.listen)
    service.settings["relay"] = "auto"
    with knocking(service) as clients:
        service.take_over()
    assert_reset(*pair)
    assert "Connections will be closed" in service.log and not clients.errors
    assert works(*backend.connect(service.listen)) and (service.state / "handover.sock").exists()


def test_a_daemon_keeps_its_pid_file_and_its_user_and_admits_no_other(backend, cleanup):
    needs.root("to change its user")
    # Longer than the path of a Unix socket may be.
    folder = Path(tempfile.mkdtemp(prefix="long" * 30))
    cleanup.callback(shutil.rmtree, folder)
    folder.chmod(0o755)
    service, pid_file, pids = Service(folder, {"servers": [backend]}), folder / "pid", []
    daemon = [BIN / "twistd", "--uid", "nobody", f"--pidfile={pid_file}", "--logfile=log", "lbservice"]

    def is_running(pid):
        with suppress(FileNotFoundError, ProcessLookupError):
            return "zombie" not in Path(f"/proc/{pid}/status").read_text()

    def run():
        code = service.launch_successor(runner=daemon).wait(60)
        pids.append(pid := int(pid_file.read_text()))
        cleanup.callback(lambda: is_running(pid) and os.kill(pid, signal.SIGKILL))
        return code

    assert run() == 0
    pair = backend.connect(service.listen)
    assert run() == 0 and pids[0] != pids[1] and works(*pair), service.log
    service.wait(lambda: not is_running(pids[0]))
    assert f"Uid:\t{pwd.getpwnam('nobody').pw_uid}" in Path(f"/proc/{pids[1]}/status").read_text()
    assert int(pid_file.read_text()) == pids[1] and service.act(backend, "drain", force=True).status == 200

    assert (service.state / "handover.sock").stat().st_mode & 0o777 == 0o600
    # Another user is refused even where the files' modes let it in.
    service.state.chmod(0o755)
    (service.state / "handover.sock").chmod(0o666)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as other:
        subprocess.run(
            "true", user=12345, cwd=service.state, preexec_fn=lambda: other.connect("handover.sock")
        )
        answer, descriptors, *_ = socket.recv_fds(other, 1000, 10)
    assert b"only root and user" in answer and not descriptors
    assert works(*pair) and "Traceback" not in service.log


def test_connections_through_an_https_proxy_are_reset_with_a_reason(make_service, raw_server, pki):
    def tunnel_to_an_echo(sock):
        with pki.serving().wrap_socket(sock, server_side=True) as secured:
            secured.recv(4096)
            secured.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            echo(secured)

    server, trust = free_address(), {"SSL_CERT_FILE": str(pki.ca)}
    service = make_service({"servers": [server], "proxy": f"https://{raw_server(tunnel_to_an_echo)}"})
    with service.start(env=trust).wait_good(server).connect() as client:
        client.sendall(b"x")
        assert client.recv(1) == b"x"
        service.take_over(env=trust)
        assert_reset(client)
    service.wait(lambda: service.closings(server) == [("stop", 1)])
    assert "Took over 0 connections" in service.log
