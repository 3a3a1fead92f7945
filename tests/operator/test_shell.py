"""The operator's commands are ended whole, and are never left behind by accident."""

import os
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from lbservice.operator.roll import shell
from lbservice.operator.roll.shell import TookTooLong, run_command, why_it_fails
from tests.support import needs
from tests.support.waiting import wait_for


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("at_a_terminal", [False, True])
def test_a_command_that_hangs_is_ended_with_all_that_it_started(monkeypatch, tmp_path, at_a_terminal):
    monkeypatch.setattr(shell, "_GRACE", 1)
    monkeypatch.setattr(os, "isatty", lambda descriptor: at_a_terminal)
    deaf = """sh -c 'trap "" TERM; echo $$ > "$PID_FILE"; exec sleep 60' & wait"""
    with pytest.raises(TookTooLong, match="after 1 s"):
        run_command(deaf, {"PID_FILE": str(tmp_path / "pid")}, 1, None)
    wait_for(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_it_finds_what_a_command_started_with_no_ps_or_with_no_proc(monkeypatch, cleanup):
    child = cleanup.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
    with monkeypatch.context() as small_system:
        small_system.setenv("PATH", "")
        assert child.pid in shell._family_of(os.getpid())
    needs.program("ps")
    monkeypatch.setattr(shell, "sys", SimpleNamespace(platform="darwin"))
    assert child.pid in shell._family_of(os.getpid())


def test_an_interrupt_that_comes_as_the_command_starts_still_ends_it(monkeypatch, cleanup):
    children, start = [], subprocess.Popen

    def start_and_interrupt(*words, **options):
        children.append(start(*words, **options))
        cleanup.callback(children[0].kill)
        signal.raise_signal(signal.SIGINT)
        return children[0]

    cleanup.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    monkeypatch.setattr(subprocess, "Popen", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_command("exec sleep 60", {}, 60, None)
    assert children[0].poll() is not None


def test_a_question_that_fails_says_how():
    assert why_it_fails("echo fine", {}, 30) == ""
    assert why_it_fails("seq 1000; echo no quorum >&2; exit 3", {}, 30) == "exited with 3 (no quorum)"
    assert why_it_fails("exec sleep 60", {}, 1) == "was ended after 1 s"
