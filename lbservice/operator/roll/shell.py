"""Runs the operator's shell commands, and ends them, with all that they started, when it must."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from lbservice.base.errors import Refused
from lbservice.base.text import exact_span
from lbservice.terminal.output import note

# Between asking a command to end and killing it.
_GRACE = 10.0
_OUTPUT_SHOWN = 200


class TookTooLong(Refused):
    """A command ran out of time, and has been ended."""


def how_it_ended(code: int) -> str:
    return f"exited with {code}" if code >= 0 else f"was ended by signal {-code}"


def run_command(
    command: str, variables: Mapping[str, str], timeout: float, output: IO[Any] | None, quietly: bool = False
) -> int:
    """Returns its exit code. ``quietly`` gives it no input, and sends its errors to ``output`` too."""
    # At a terminal it may ask for a password. Elsewhere it gets a session, so that all of it can be ended.
    has_session = quietly or not os.isatty(0)
    child = None
    try:
        with _interrupts_put_off():
            child = subprocess.Popen(
                command,
                shell=True,
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL if quietly else None,
                stdout=output,
                stderr=output if quietly else None,
                start_new_session=has_session,
            )
        return child.wait(timeout)
    except subprocess.TimeoutExpired:
        assert child is not None
        _end(child, has_session)
        raise TookTooLong(f"was ended after {exact_span(timeout)}") from None
    except KeyboardInterrupt:
        if child is not None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGTERM) if has_session else child.send_signal(signal.SIGINT)
            note("Waiting for the command to end. Interrupt again to leave it running.")
            child.wait()
        raise


def why_it_fails(command: str, variables: Mapping[str, str], timeout: float) -> str:
    """Runs a command that asks a question. The answer is empty if it exits with 0."""
    # Not a pipe, which a process that it leaves behind would hold open.
    with tempfile.TemporaryFile() as output:
        try:
            code = run_command(command, variables, timeout, output, quietly=True)
        except TookTooLong as error:
            return str(error)
        output.seek(max(output.seek(0, os.SEEK_END) - _OUTPUT_SHOWN, 0))
        last_line = output.read(_OUTPUT_SHOWN).decode(errors="replace").strip().rpartition("\n")[2]
    return how_it_ended(code) + (f" ({last_line})" if last_line else "") if code else ""


def _end(child: subprocess.Popen[bytes], has_session: bool) -> None:
    # A negative number stands for a whole process group.
    targets = [-child.pid] if has_session else _family_of(child.pid)
    deadline = time.monotonic() + _GRACE
    targets = _send(signal.SIGTERM, targets)
    while targets and time.monotonic() < deadline:
        time.sleep(0.05)
        child.poll()
        targets = _send(0, targets)
    _send(signal.SIGKILL, targets)


def _send(number: int, targets: list[int]) -> list[int]:
    """Returns the targets that took the signal. Signal 0 only asks which are still there."""
    reached = []
    for target in targets:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(target, number)
            reached.append(target)
    return reached


def _family_of(pid: int) -> list[int]:
    """A command at a terminal shares our own process group, so its processes are found by their parents."""
    family, pairs = [pid], list(_processes_and_parents())
    for member in family:
        family += [child for child, parent in pairs if parent == member]
    return family


def _processes_and_parents() -> Iterator[tuple[int, int]]:
    """A small Linux system may have no ``ps``, and the others have no ``/proc``."""
    if sys.platform != "linux":
        listing = subprocess.check_output(["ps", "-A", "-o", "pid=", "-o", "ppid="], timeout=_GRACE)
        yield from ((int(pid), int(parent)) for pid, parent in map(bytes.split, listing.splitlines()))
        return
    for folder in Path("/proc").glob("[0-9]*"):
        # The process may have ended. Its name, in brackets, is followed by its state and then its parent.
        with suppress(OSError):
            yield int(folder.name), int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])


@contextmanager
def _interrupts_put_off() -> Iterator[None]:
    """So that no interrupt comes between a child's start and our knowing of it.

    A signal mask would do that too, but the child would inherit it.
    """
    came: list[int] = []
    names = [name for name in signal.valid_signals() if signal.getsignal(name) is signal.default_int_handler]
    for name in names:
        signal.signal(name, lambda number, frame: came.append(number))
    try:
        yield
    finally:
        for name in names:
            signal.signal(name, signal.default_int_handler)
    if came:
        raise KeyboardInterrupt
