"""The releases, taken from this repository's history, to run beside today's code."""

import io
import subprocess
import sys
import tarfile

import pytest

from tests.support import needs

COMMITS = {"0.1.0": "d7500c2", "0.2.0": "f8716e6", "0.3.0": "b748a95"}


def unpack_release(folder, release):
    """Returns the environment in which ``twistd`` and ``lbservice`` run that release."""
    commit = COMMITS[release]
    archive = subprocess.run([needs.program("git"), "archive", commit], cwd=needs.ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the git history back to {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": str(folder)}


def install_release(folder, release):
    """The same, but built and installed into ``folder / "installed"``. It shares today's dependencies."""
    unpack_release(folder / "source", release)
    install = ["pip", "install", "--quiet", "--no-deps", "--target", folder / "installed", folder / "source"]
    subprocess.run([sys.executable, "-m", *install, "--disable-pip-version-check"], check=True)
    return {"PYTHONPATH": str(folder / "installed")}
