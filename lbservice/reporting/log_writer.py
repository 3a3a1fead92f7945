"""Writes the log as text or JSON, without ever holding up the reactor."""

import json
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from twisted.logger import ILogObserver, LogLevel, formatEvent
from zope.interface import implementer

from lbservice.base.log import LONGEST_LINE
from lbservice.base.text import printable, rfc3339
from lbservice.config.settings import LogSettings

_RANKS = {"debug": 0, "info": 1, "warn": 2, "warning": 2, "error": 3, "critical": 3}
_NAMES = ("debug", "info", "warning", "error")
_MOST_QUEUED = 10_000


@implementer(ILogObserver)
class LogWriter:
    """Hands lines to a thread. If their reader stalls they are dropped, and the log says how many."""

    def __init__(self, settings: LogSettings, write: Callable[[str], object]) -> None:
        self.settings = settings
        self.write = write
        self._lines: queue.Queue[str | threading.Event] = queue.Queue(_MOST_QUEUED)
        self._dropped = 0

    def start(self) -> None:
        """Call this after any fork. Earlier lines wait."""
        threading.Thread(target=self._drain, name="log", daemon=True).start()

    def flush(self, timeout: float) -> None:
        """Blocks, so it is only for the exit."""
        written = threading.Event()
        with suppress(queue.Full):
            self._lines.put(written, timeout=timeout)
            written.wait(timeout)

    def __call__(self, event: dict[str, Any]) -> None:
        rank = _RANKS[event.get("log_level", LogLevel.info).name]
        if rank == 1 and not str(event.get("log_namespace")).startswith("lbservice"):
            rank = 0
        if rank < _RANKS[self.settings.level]:
            return
        fields = {key: value for key, value in event.get("fields", {}).items() if value is not None}
        if failure := event.get("log_failure"):
            fields["traceback"] = failure.getTraceback()
        message = event.get("line") or printable(formatEvent(event), LONGEST_LINE)
        try:
            if self._dropped:
                notice = f"Dropped {self._dropped} log lines, because the log's reader was not keeping up"
                self._lines.put_nowait(self._format(time.time(), 2, notice, {}))
                self._dropped = 0
            self._lines.put_nowait(self._format(event.get("log_time", time.time()), rank, message, fields))
        except queue.Full:
            self._dropped += 1

    def _format(self, when: float, rank: int, message: str, fields: dict[str, Any]) -> str:
        if self.settings.format == "json":
            return (
                json.dumps({"time": rfc3339(when), "level": _NAMES[rank], "message": message, **fields})
                + "\n"
            )
        trace = "".join(f"\t{printable(line, 1000)}\n" for line in fields.get("traceback", "").splitlines())
        return f"{rfc3339(when)} {_NAMES[rank]:<7} {message}\n{trace}"

    def _drain(self) -> None:
        while True:
            item = self._lines.get()
            if isinstance(item, threading.Event):
                item.set()
            else:
                # A full disk or a closed pipe is no reason to stop trying.
                with suppress(OSError, ValueError):
                    self.write(item)
