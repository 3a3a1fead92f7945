"""The first release, taken from this repository's history, to run beside today's code."""

import io
import subprocess
import tarfile

import pytest

from tests.support import needs

COMMIT = "d7500c2"


def unpack_release(folder):
    """Returns the environment in which ``twistd`` and ``lbservice`` run that release."""
    archive = subprocess.run([needs.program("git"), "archive", COMMIT], cwd=needs.ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the git history back to {COMMIT}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": str(folder)}
