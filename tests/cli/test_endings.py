"""Every command ends on every error with one line, and with an exit code that is true."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lbservice.cli import main, remote
from tests.support.service import BIN, command, environment


def start(service, *words, output):
    return subprocess.Popen(
        [BIN / "lbservice", *map(str, words), "--state-dir", service.state],
        env=environment(service.folder),
        stdout=output,
        stderr=output,
    )


def test_lost_output_does_not_change_what_the_exit_code_says(balance, make_server, hold, cleanup):
    a, b = make_server("a"), make_server("b")
    service = balance(a, b)
    service.act(a, "failback")
    (held,) = hold(service)
    reader, unread = os.pipe()
    os.close(reader)
    cleanup.callback(os.close, unread)
    assert start(service, "drain", a, "--wait", "--wait-timeout", "0.5", output=unread).wait(30) == 4
    assert start(service, "drain", a, "--wait", "--timeout", "1", output=unread).wait(30) == 0
    assert service.server(a)["connections"] == 0
    service.wait(lambda: held.is_closed)
    with Path("/dev/full").open("w") as full:
        assert start(service, "status", "--json", output=full).wait(30) == 1


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        ("drain", 2, "SERVER"),
        ("drain a:1 --timeout soon", 2, "soon"),
        ("drain a:1 --context other", 2, "--context needs --fleet"),
        ("status --admin 127.0.0.1:1", 3, "connection refused"),
        ("status --admin https://127.0.0.1:1 --ca missing", 1, "cannot load missing"),
        ("status --admin http://[", 1, "not a host name"),
        ("drain a:1 --fleet --kubeconfig missing", 1, "missing"),
        ("check-config missing.toml", 1, "does not exist"),
    ],
)
def test_an_error_is_one_line(words, code, cause, tmp_path):
    (tmp_path / "admin.json").write_text('{"url": 5}')
    done = command(tmp_path, *words.split(), "--state-dir", tmp_path)
    (line,) = done.stderr.splitlines()
    assert done.returncode == code and cause in line


def test_a_bug_is_one_line_too(monkeypatch, capsys):
    monkeypatch.setattr(remote, "status", lambda arguments: {}["two\nlines"])
    monkeypatch.setattr(sys, "argv", ["lbservice", "status"])
    with pytest.raises(SystemExit, match="1"):
        main.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert "unexpected KeyError" in line
