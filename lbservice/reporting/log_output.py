"""Where log lines go, as twistd's ``--logfile``, ``--syslog`` and ``--nodaemon`` say."""

import io
import os
import signal
import sys
import syslog
from collections.abc import Callable, Mapping
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import IO, Any

from lbservice.base.errors import BadInput
from lbservice.base.text import describe_os_error

_ROTATE_AT = 10_000_000
_ROTATED_FILES = 10


def write_to(stream: IO[str]) -> Callable[[str], object]:
    """Bypasses the stream's buffer, whose lock a stalled write would hold against the exit."""
    raw = io.FileIO(stream.fileno(), "w", closefd=False)

    def write(line: str) -> None:
        data = line.encode(errors="backslashreplace")
        while data and (written := raw.write(data)):
            data = data[written:]

    return write


def open_output(twistd: Mapping[str, Any]) -> Callable[[str], object]:
    name, in_foreground = twistd.get("logfile"), twistd.get("nodaemon", True) or twistd.get("debug")
    if twistd.get("syslog"):
        syslog.openlog(twistd["prefix"])
        return syslog.syslog
    if name == "-" and not in_foreground:
        raise BadInput("--logfile: a daemon cannot log to standard output; add -n")
    if name == "-" or (in_foreground and not name):
        return write_to(sys.stdout)
    path = Path(name or "twistd.log").absolute()
    try:
        return _rotating_file(path)
    except OSError as error:
        raise BadInput(f"--logfile: cannot write {path}: {describe_os_error(error)}") from None


def _rotating_file(path: Path) -> Callable[[str], object]:
    """Opened for appending, unlike Twisted's own, since two processes write to it during a handover."""
    file: Any = RotatingFileHandler(path, backupCount=_ROTATED_FILES, maxBytes=_ROTATE_AT)
    rotations: list[None] = []
    signal.signal(signal.SIGUSR1, lambda *_: rotations.append(None))

    def write(line: str) -> None:
        status = os.fstat(file.stream.fileno())
        # After --uid, the folder may be closed to us. The old file is then better than none.
        if (rotations or status.st_size >= _ROTATE_AT) and path.is_file() and os.access(path.parent, os.W_OK):
            rotations.clear()
            file.doRollover()
            path.chmod(status.st_mode)
        write_to(file.stream)(line)

    return write
