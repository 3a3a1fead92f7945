"""The command line, against the real process."""

import json
import os
import re
import signal
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from tests.support.demo import start_demo
from tests.support.pki import Pki
from tests.support.programs import run
from tests.support.servers import free_address
from tests.support.service import command, toml
from tests.support.waiting import wait_for


def test_an_upgrade_script(balance, make_server, hold):
    a, b = make_server("a", address=free_address("127.0.0.2")), make_server("b")
    service = balance(a, b)
    assert service.command("failback", "127.0.0.2").stdout == f"Failed back to {a}\n"
    assert service.command("failback", a, "--over", "5s").stdout.startswith(f"Failing back to {a} over 5 s")
    held = hold(service, 2)
    status = service.command("status").stdout
    assert "Both servers have been good" in status and f"Next connection: {a}" in status
    assert service.command("drain", a, "--wait", "--wait-timeout", "300ms").returncode == 4
    drained = service.command("drain", f"https://{a}/", "--timeout", "1 s", "--reason", "kernel", "--wait")
    assert (
        drained.returncode == 0 and "still has 2 connections" in drained.stderr and "empty" in drained.stdout
    )
    service.wait(lambda: all(client.is_closed for client in held))
    refused = service.command("drain", b)
    assert refused.returncode == 1 and "no working server" in refused.stderr

    a.stop()
    service.wait_state(a, "FAILED")
    waited = service.command("undrain", a, "--wait", "--wait-timeout", "0.3")
    assert waited.returncode == 4 and "connection refused" in waited.stderr
    a.revive()
    assert json.loads(service.command("undrain", a, "--wait", "--json").stdout)["good"]
    history = service.command("history", a).stdout
    assert all(words in history for words in ("closed 2", "kernel", "(token from 127.0.0.1)", "->FAILED"))
    assert service.command("drain", a, "--timeout", "soon").returncode == 2
    service.stop()
    assert service.command("status").returncode == 3


def test_it_finds_the_service_and_its_token_unaided_and_asks_which_pool(make_service, make_server):
    a, b = make_server(), make_server()
    pools = {name: {"listen": free_address(), "servers": [a, b]} for name in ("api", "etcd")}
    service = make_service(pools=pools, state_dir=None).start().wait_good(a, b, pool="etcd")
    assert "--pool" in command(service.folder, "drain", a).stderr
    assert command(service.folder, "--pool", "etcd", "drain", a).returncode == 0
    assert service.server(a, "etcd")["drain"] and not service.server(a)["drain"]
    lost = command(service.folder, "reload", "--admin", service.admin, "--state-dir", "nowhere")
    assert lost.returncode == 1 and "needs the admin token" in lost.stderr


def test_the_daemon_imports_nothing_that_only_the_command_line_needs():
    script = "import sys, lbservice.plugin, lbservice.admin.site; print(*sys.modules)"
    modules = run(sys.executable, "-c", script).stdout.split()
    assert "klein" in modules and not [
        name for name in modules if name.startswith(("lbservice.cli", "trustme"))
    ]


def test_the_doctor_gives_each_problem_its_fix(make_server, pki, tmp_path):
    servers = {
        "start the server": free_address(),
        "set check.ca": make_server(tls=Pki(tmp_path / "other").serving()),
        "set check.server_name": make_server(tls=pki.serving(pki.issue("elsewhere"))),
        "does not speak TLS": make_server(tls=False),
        "set check.cert": make_server(tls=pki.serving(wants_client=True)),
        "tls-server-name: kubernetes": make_server(
            tls=pki.serving(pki.issue("127.0.0.2", "kubernetes")), address=free_address("127.0.0.2")
        ),
        "see its own log": (unready := make_server()),
        "not hung": (hung := make_server()),
    }
    unready.readiness = (500, "")
    hung.hang()
    pool = {
        "listen": free_address(),
        "servers": list(servers.values()),
        "check": {"ca": pki.ca},
        "connect_timeout": 3,
    }
    (tmp_path / "lbservice.toml").write_text(toml({"pools": {"api": pool}}))
    done = command(tmp_path, "doctor")
    reports = {block.split()[0]: block for block in done.stdout.split("\n\n")}
    assert done.returncode == 1 and not done.stderr
    for fix, server in servers.items():
        assert "PROBLEM" in reports[str(server)] and fix in reports[str(server)], reports[str(server)]

    (tmp_path / "list").write_text(f"{make_server()}\n")
    pool |= {"servers": None, "discovery": {"path": "list"}}
    (tmp_path / "lbservice.toml").write_text(toml({"pools": {"api": pool}}))
    well = command(tmp_path, "doctor", "--config", "lbservice.toml")
    assert well.returncode == 0 and "0 problems, 0 warnings" in well.stdout
    assert all(
        step in well.stdout
        for step in ("discovery", "name", "handshake", "HTTP 200", "expiry", "valid for 127.0.0.1")
    )


def test_the_demo_fails_over_and_cleans_up(tmp_path, cleanup):
    # One after the other, since two demos that start together would both choose the usual ports.
    for ending in ("quit", "signal", "signal that interrupts no read"):
        play_the_demo(ending, tmp_path, cleanup)


def play_the_demo(ending, tmp_path, cleanup):
    demo, output = start_demo(tmp_path, cleanup)

    def after(line, expected):
        with suppress(BrokenPipeError):
            demo.stdin.write(f"{line}\n")
        wait_for(lambda: expected in output.read_text(), expected, 60, output.read_text)

    after("", "/login?code=")
    if ending == "quit":
        after("", "->ACTIVE")
        after("restart", "has replaced process")
        after("hang all", "@FAILED for failure")
        wait_for(lambda: output.read_text().count("->FAILED") == 3)
        after("status", "On the default server")
        wait_for(lambda: after("status", "") or re.search(r"STANDBY +\d+ s +[89] ", output.read_text()))
        after("revive 2", "automatic failback")
        after("quit", "Stopped")
    elif ending == "signal":
        demo.terminate()
    else:
        after("", "Clients so far")
        # Linux gives the signal to the thread that is named, so the main one stays in its read.
        threads = {int(task.name) for task in Path(f"/proc/{demo.pid}/task").iterdir()}
        os.kill(min(threads - {demo.pid}), signal.SIGTERM)
    assert demo.wait(30) == 0 and "Traceback" not in output.read_text()
    assert not list(tmp_path.glob("lbservice-demo-*"))


def test_a_playbooks_commands_say_what_changed_and_whether_all_is_well(balance, make_server):
    a, b, dead = make_server(), make_server(), free_address()
    service = balance(a)

    def changes(*words):
        return [json.loads(service.command(*words, "--json").stdout)["changed"] for _ in range(2)]

    well = service.command("status", "--check")
    assert well.returncode == 0 and well.stdout.endswith(f"lbservice {version('lbservice')}\n")
    assert changes("set-default", b) == [True, False] and service.server(b)["default"]
    assert changes("set-default", "--none") == [True, False] and not service.server(b).get("default")
    assert service.command("set-default").returncode == 2
    assert service.command("set-servers", f"{a},{b}", dead).returncode == 0
    service.wait_listed(a, b, dead)
    assert "nothing changed" in service.command("set-servers", a, b, dead).stdout
    unwell = service.command("status", "--check", "--json")
    assert (unwell.returncode, unwell.stderr) == (1, "lbservice: api is degraded\n")
    assert json.loads(unwell.stdout)["pools"] and service.command("status").returncode == 0
    assert changes("drain", dead, "--wait") == [True, False]
