"""Runs one source for ever: records how it is doing, and backs off when it fails."""

import random
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from twisted.internet.defer import CancelledError
from twisted.logger import Logger

from lbservice.base.clock import Clock, sleep
from lbservice.base.errors import BadInput
from lbservice.base.log import Log
from lbservice.base.outcome import Fault
from lbservice.base.text import printable
from lbservice.base.workers import spawn
from lbservice.net.json_api import HttpFault

_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 8.0

_logger = Logger()


@dataclass(slots=True)
class SourceHealth:
    """How one source is doing. Times are monotonic."""

    name: str
    clock: Clock
    log: Log
    detail: str = "starting"
    last_success: float | None = None
    last_error: tuple[float, str] | None = None
    failing: bool = False
    # What the last error was raised as, if it was a Fault.
    fault: Fault | None = None

    def succeeded(self, detail: str) -> None:
        if self.failing or self.last_success is None:
            self.log.info(f"Following {self.name}: {detail}")
        self.last_success, self.detail, self.failing = self.clock.seconds(), detail, False

    def failed(self, cause: str | Exception) -> None:
        self.fault = cause if isinstance(cause, Fault) else None
        if not self.failing:
            self.log.warning(f"Cannot follow {self.name}, so nothing changes: {cause}")
        self.last_error, self.failing = (self.clock.seconds(), printable(str(cause), 500)), True


def jittered(seconds: float) -> float:
    return seconds * random.uniform(0.9, 1.1)


class Follower:
    """``step`` asks the source and returns how long to wait before the next.

    Steps never overlap, so no answer can be overtaken by a later request's.
    """

    def __init__(self, health: SourceHealth, step: Callable[[], Coroutine[Any, Any, float]]) -> None:
        self._running = spawn(self._run(health, step))

    def stop(self) -> None:
        self._running.cancel()

    async def _run(self, health: SourceHealth, step: Callable[[], Coroutine[Any, Any, float]]) -> None:
        clock, backoff = health.clock, _FIRST_BACKOFF
        # Nothing is reported from inside the constructor.
        pause = 0.0
        while True:
            await sleep(clock, pause)
            began = clock.seconds()
            try:
                pause, backoff = await step(), _FIRST_BACKOFF
                continue
            except CancelledError:
                raise
            except (Fault, BadInput) as error:
                health.failed(error)
                least = error.retry_after if isinstance(error, HttpFault) else 0.0
            except Exception as error:
                _logger.failure("Unexpected error following {source}", source=health.name)
                health.failed(f"internal error: {type(error).__name__}")
                least = _LONGEST_BACKOFF
            if health.last_success is not None and clock.seconds() - began > 2 * _LONGEST_BACKOFF:
                backoff = _FIRST_BACKOFF
            pause = least + backoff * random.uniform(0.5, 1.0)
            backoff = min(2 * backoff, _LONGEST_BACKOFF)
