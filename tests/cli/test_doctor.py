"""The doctor, check-config, and the reactor that runs them once."""

import subprocess
import sys


def test_work_that_fails_before_its_first_await_still_stops_the_reactor():
    program = "from lbservice.cli.oneshot import run_once; run_once(lambda reactor: 1 / 0)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith("ZeroDivisionError")
