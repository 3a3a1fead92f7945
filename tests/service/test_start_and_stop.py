"""Starting, stopping and systemd, with the real process."""

import os
import pwd
import resource
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.servers import Client, Repeating, ask_once, free_address
from tests.support.service import BIN, TWISTD, Service

RUNNERS = {"twistd": TWISTD, "twist": [BIN / "twist", "lbservice"], "run": [BIN / "lbservice", "run"]}


@pytest.mark.parametrize("runner", RUNNERS)
def test_each_runner_serves_from_flags_and_refuses_a_busy_port(runner, make_service, make_server, pki, hold):
    a, default = make_server("a"), make_server("default")
    service = make_service()
    flags = [
        "--server",
        a,
        "--default",
        default,
        "--ca",
        pki.ca,
        "--listen",
        service.listen,
        "--admin",
        service.admin,
    ]
    service.start([*flags, "--state-dir", "state"], runner=RUNNERS[runner])
    assert hold(service)[0].server == "a"
    service.wait_log(f"Running load balancer api {service.listen} -> [{a}] [default: {default}]")
    service.wait_log(f"http://{service.admin}/ and its token is in {service.state}/admin-token")
    assert service.post("/api/reload").status == 409
    second = make_service().launch(flags, RUNNERS[runner])
    assert second.process.wait(30) == 1
    assert (
        second.log.count("\n") == 1
        and f"--listen: cannot listen on {service.listen}: address already" in second.log
    )


def test_with_no_flag_it_reads_the_file_or_prints_an_example(make_service, make_server):
    service = make_service({"servers": [make_server()], "policy": "sprad"}).launch([])
    assert (
        service.process.wait(30) == 1 and "pools.api.policy" in service.log and service.log.count("\n") == 1
    )
    if not Path("/etc/lbservice/lbservice.toml").exists():
        service.config = service.folder / "elsewhere.toml"
        (service.folder / "lbservice.toml").unlink()
        assert service.launch([]).process.wait(30) == 1 and "[pools.api]" in service.log


def test_several_pools_ipv6_and_our_own_address(make_service, make_server, hold):
    a, b, six = make_server("a", address=free_address("::1")), make_server("b"), free_address("::1")
    own = free_address()
    named = f"localhost:{own.port}"
    pools = {
        "api": {"listen": [own, six], "servers": [own, named, a]},
        "etcd": {"listen": "127.0.0.1:0", "servers": b},
    }
    service = make_service(pools=pools).start().wait_good(a)
    chosen = ("127.0.0.1", int(service.pool("etcd")["listen"][0].partition(":")[2]))
    assert [hold(service, listen=listen)[0].server for listen in (own, six, chosen)] == ["a", "a", "b"]
    for address in (own, named):
        assert "own listening address" in service.server(address)["warnings"][0]


def test_sigterm_stops_accepting_gives_a_grace_and_keeps_the_history(balance, make_server, hold):
    server = make_server("a")
    service = balance(server, top={"stop_grace": "3s"})
    (client,) = hold(service)
    service.process.send_signal(signal.SIGTERM)
    service.wait_log("Stopping")
    with pytest.raises(ConnectionRefusedError):
        service.connect()
    service.process.send_signal(signal.SIGTERM)
    assert client.ask() == "a"
    service.process.wait(20)
    assert client.is_closed and service.start().closings(server) == [("stop", 1)]


def test_the_grace_ends_with_the_last_connection(balance, make_server, hold):
    service = balance(make_server(), top={"stop_grace": "1h"})
    (client,) = hold(service)
    service.process.send_signal(signal.SIGTERM)
    service.wait_log("Stopping")
    client.close()
    assert service.process.wait(20) == -signal.SIGTERM


def test_a_log_that_nobody_reads_holds_up_neither_traffic_nor_the_exit(make_service, make_server):
    service = make_service({"servers": [make_server("a", tls=False)]}, log={"connections": True})
    service.start(stdout=subprocess.PIPE)
    with service.process.stdout:
        assert {ask_once(service.listen) for _ in range(1000)} == {"a"}
        service.process.terminate()
        assert service.process.wait(20) == -signal.SIGTERM


def test_readiness_and_the_watchdog_do_not_wait_for_a_good_server(make_service, cleanup):
    name = f"lbservice-test-{os.getpid()}"
    manager = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.bind(f"\0{name}")
    manager.settimeout(30)
    service = make_service({"servers": [free_address()]})
    service.launch(env={"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "600000"})
    assert [manager.recv(100) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
    service.process.terminate()
    assert b"STOPPING=1" in (manager.recv(100) for _ in range(50))


@pytest.mark.parametrize("relay", ["auto", "plain"])
def test_with_socket_activation_a_restart_refuses_no_client(relay, make_service, make_server, cleanup):
    service = make_service({"servers": [make_server("a", tls=False)]}, stop_grace=5, relay=relay)
    held = cleanup.enter_context(socket.create_server(service.listen))
    script = f'exec 3<&{held.fileno()}; LISTEN_PID=$$ LISTEN_FDS=1 exec "$@"'
    options = {"runner": ["bash", "-c", script, "bash", *RUNNERS["run"]], "pass_fds": [held.fileno()]}
    with Repeating(lambda: ask_once(service.listen, timeout=40), pause=0.005) as clients:
        for _ in range(2):
            service.stop()
            served = len(clients.results)
            service.start(**options).wait(lambda served=served: len(clients.results) > served + 5)
    assert not clients.errors


def test_it_ignores_sockets_and_a_restart_signal_that_are_not_from_its_own_systemd(make_service, make_server):
    monitor = free_address()
    service = make_service({"servers": [make_server("a", tls=False)]})
    service.start(
        ["--config", service.config, "--monitor", monitor], env={"LISTEN_PID": "1", "LISTEN_FDS": "1"}
    )
    service.process.send_signal(signal.SIGUSR2)
    service.wait_log("SIGUSR2 is ignored")
    assert ask_once(service.listen) == "a" and Client(monitor).ask("/healthz")


@pytest.mark.parametrize("runner", RUNNERS)
def test_systemds_own_activator_starts_it_with_no_plugin_cache(runner, make_service, make_server, tmp_path):
    """As on a read-only install, where twistd imports every plugin, and with them Twisted's endpoints."""
    plugins = tmp_path / "twisted/plugins"
    plugins.mkdir(parents=True)
    (plugins / "uncached.py").write_text("import twisted.internet.endpoints")
    service = make_service({"servers": [make_server("a", tls=False)]})
    activator = [needs.program("systemd-socket-activate"), "-l", service.listen, f"-EPYTHONPATH={tmp_path}"]
    service.launch(runner=[*activator, *RUNNERS[runner]]).wait_log("Listening on")
    assert ask_once(service.listen, timeout=40) == "a"
    assert (plugins / "dropin.cache").exists(), "the plugin was never imported"


def test_a_daemon_drops_root_and_keeps_its_credentials_and_its_store(make_server, pki, cleanup, hold):
    needs.root("to change its user")
    folder = Path(tempfile.mkdtemp())
    cleanup.callback(shutil.rmtree, folder)
    folder.chmod(0o755)
    a, b = (make_server(name, pki.serving(wants_client=name == "b")) for name in "ab")
    service = Service(folder, {"servers": [a, b], "check": {"ca": pki.ca, "cert": pki.issue("client")}})
    service.launch(
        runner=[
            BIN / "twistd",
            "--uid",
            "nobody",
            "--rundir",
            "/",
            f"--pidfile={folder}/pid",
            f"--logfile={folder}/daemon.log",
            "lbservice",
        ]
    )
    assert service.process.wait(40) == 0, service.log
    service.log_file = folder / "daemon.log"
    pid, nobody = int((folder / "pid").read_text()), pwd.getpwnam("nobody").pw_uid

    def is_running():
        with suppress(FileNotFoundError, ProcessLookupError):
            return "zombie" not in Path(f"/proc/{pid}/status").read_text()

    cleanup.callback(lambda: is_running() and os.kill(pid, signal.SIGKILL))
    assert f"Uid:\t{nobody}" in Path(f"/proc/{pid}/status").read_text()
    assert service.wait_good(a, b).act(b, "drain").status == 200 and hold(service)[0].server == "a"
    assert service.reload().status == 200
    assert [service.request("GET", path).status for path in ("/", "/metrics", "/api/openapi.json")] == [
        200
    ] * 3
    assert {path.stat().st_uid for path in (service.state, *service.state.iterdir())} == {nobody}
    os.kill(pid, signal.SIGTERM)
    service.wait(lambda: not is_running())
    assert "Stopped" in service.log and "Traceback" not in service.log


def test_when_descriptors_run_out_only_new_clients_suffer(make_service, make_server, cleanup):
    server = make_server(tls=False)
    service = make_service({"servers": [server], "check": {"interval": 0.1}})
    service.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 200))).wait_good(server)
    assert resource.prlimit(service.process.pid, resource.RLIMIT_NOFILE) == (200, 200)
    for _ in range(200):
        with suppress(ConnectionResetError):
            cleanup.enter_context(service.connect())
    service.wait_log("the limit on open files is reached")
    service.wait_checks(server, 4)
    assert service.server(server)["good"] and service.server(server)["connections"] > 40


def test_a_step_of_the_system_clock_freezes_no_check(make_service, make_server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, time\nreal = time.time\ntime.time = lambda: real() - 3600 * os.path.exists('stepped')\n"
    )
    server = make_server()
    service = make_service({"servers": [server], "check": {"interval": 0.1}})
    service.start(env={"PYTHONPATH": str(tmp_path)}).wait_good(server)
    (service.folder / "stepped").touch()
    server.stop()
    service.wait_state(server, "FAILED")


def test_an_admin_site_that_fails_to_load_stops_no_traffic_and_is_tried_again(
    make_service, make_server, tmp_path
):
    (broken := tmp_path / "klein.py").write_text("raise OSError(24, 'Too many open files')")
    service = make_service({"servers": [make_server("a", tls=False)]}).launch(
        env={"PYTHONPATH": str(tmp_path)}
    )
    service.wait_log("The admin site does not load")
    assert ask_once(service.listen) == "a"
    broken.unlink()
    assert service.request("GET", "/healthz").status == 200
