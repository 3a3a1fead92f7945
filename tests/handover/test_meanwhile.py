"""What operators do to the old process while its successor is starting."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.handover import works
from tests.support.handover_traps import RUNNER, set_trap
from tests.support.servers import free_address
from tests.support.service import BIN


def successor_held_at(service, step, runner=RUNNER):
    set_trap(service, "new", step, signal.SIGSTOP)
    new = service.launch_successor(runner=runner)
    service.wait(lambda: "T (stopped)" in Path(f"/proc/{new.pid}/status").read_text(), f"the step {step}")
    return new


def let_go(service, new):
    old, service.process = service.process, new
    new.send_signal(signal.SIGCONT)
    old.wait(30)
    service.wait_up()


def test_changes_hold_that_were_acknowledged_after_it_read_its_settings(make_service, make_backend):
    a, b, c = (make_backend() for _ in range(3))
    service = make_service({"servers": [a]}).start()
    new, added = successor_held_at(service, "call"), free_address()
    service.settings["pools"]["added"] = {"listen": added, "servers": [c]}
    service.settings["pools"]["api"]["servers"] = [b]
    assert service.reload().status == 200
    service.set_servers(b, c)
    assert service.act(b, "drain", force=True).status == 200
    pair = c.connect(added)
    let_go(service, new)
    assert works(*pair) and works(*c.connect(added))
    service.wait_listed(b, c)
    assert service.server(b)["drain"] and not service.server(a)
    assert service.log.count("Reloaded") == 1, "the successor never ran with the earlier settings"


def test_a_reload_that_comes_later_is_left_to_the_successor(make_service, make_backend):
    a, b = make_backend(), make_backend()
    service = make_service({"servers": [a]}).start()
    new = successor_held_at(service, "prepare")
    service.settings["pools"]["api"]["servers"] = [b]
    with ThreadPoolExecutor() as operator:
        service.write_config()
        answer = operator.submit(service.post, "/api/reload")
        let_go(service, new)
    assert answer.result().status == 200 and service.server(b)["listed"]


def test_a_signal_to_reload_is_not_lost_between_the_two(make_service, make_backend):
    a, b = make_backend(), make_backend()
    service = make_service({"servers": [a]}).start()
    new = successor_held_at(service, "pause")
    service.settings["pools"]["api"]["servers"] = [b]
    service.write_config()
    for process in (service.process, new):
        process.send_signal(signal.SIGHUP)
    let_go(service, new)
    assert service.server(b)["listed"]


def assert_started_as_usual(service, backend):
    assert works(*backend.connect(service.listen)) and (service.state / "handover.sock").exists()
    assert "cannot hand over" not in service.log and "handover failed" not in service.log
    history = service.get("/api/pools/api/history")["events"]
    runs = [e for e in reversed(history) if e["kind"] in ("start", "stop") and not e["server"]]
    assert [e["kind"] for e in runs] == ["start", "stop", "start"]
    assert runs[1]["reason"] == "the service stopped"


@pytest.mark.parametrize("step", ["call", "meet", "prepare", "pause"])
def test_the_old_process_is_stopped(step, make_service, backend):
    service = make_service({"servers": [backend]}, stop_grace=1.5).start()
    backend.connect(service.listen)
    new = successor_held_at(service, step)
    service.process.terminate()
    service.wait_log("Stopping")
    let_go(service, new)
    assert_started_as_usual(service, backend)


def test_the_pid_file_that_a_stopped_process_removes_is_written_again(make_service, backend):
    service = make_service({"servers": [backend]})
    service.start(runner=[BIN / "twistd", "-n", "--pidfile=pid", "lbservice"])
    new = successor_held_at(service, "pause", [*RUNNER, "twistd", "-n", "--pidfile=pid", "lbservice"])
    service.process.terminate()
    service.process.wait(30)
    let_go(service, new)
    assert_started_as_usual(service, backend)
    assert int((service.folder / "pid").read_text()) == new.pid


@pytest.mark.parametrize("step", ["meet", "prepare"])
def test_the_old_process_is_killed(step, make_service, backend):
    service = make_service({"servers": [backend]}).start()
    new = successor_held_at(service, step)
    service.process.kill()
    let_go(service, new)
    assert works(*backend.connect(service.listen)) and "cannot hand over" not in service.log
