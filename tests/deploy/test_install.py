"""Installed as a user would, away from the checkout."""

import shutil
import sys

import pytest

from tests.support import needs
from tests.support.programs import run


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_runs_when_installed(source, tmp_path, make_service, make_server, hold):
    copy, venv = tmp_path / "copy", tmp_path / "venv"
    shutil.copytree(
        needs.ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "dropin.cache", "state", "venv")
    )
    pip = [sys.executable, "-m", "pip", "-q"]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "-w", tmp_path, copy)
        (target,) = tmp_path.glob("*.whl")
    else:
        git = [needs.program("git"), "-c", "user.name=test", "-c", "user.email=test@example.net"]
        for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            run(*git, *words, cwd=copy)
        target = f"git+file://{copy}"
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", "-q", "--no-compile", target)
    shutil.rmtree(copy)

    service = make_service({"servers": [make_server("a")]}).start(
        runner=[venv / "bin/twistd", "-n", "lbservice"]
    )
    assert hold(service)[0].server == "a"
    assert [service.request("GET", path).status for path in ("/", "/static/site.css")] == [200, 200]
    run(venv / "bin/lbservice", "status", "--state-dir", service.state, cwd=tmp_path)
