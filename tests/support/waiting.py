"""Waiting on conditions."""

import time

PATIENCE = 20.0


def wait_for(condition, what=None, timeout=PATIENCE, explain=lambda: ""):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"timed out waiting for {what or condition.__qualname__}\n{explain()}")
        time.sleep(0.02)
    return value
