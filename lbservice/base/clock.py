"""Time. Durations are monotonic; wall time is only for showing and storing."""

import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeAlias, TypeVar

from twisted.internet.defer import Deferred

T = TypeVar("T")

# Twisted describes its reactor with zope interfaces, which type checkers cannot read.
Reactor: TypeAlias = Any


class Clock(Protocol):
    def seconds(self) -> float: ...
    def callLater(self, delay: float, function: Callable[..., object], /, *args: Any) -> Any: ...


def make_monotonic(reactor: Reactor) -> None:
    """Keep a step of the system clock from freezing every timer. Call it before any is set."""
    reactor.seconds = time.monotonic


class Alarm:
    """One timer that can be set again and cleared at any moment."""

    def __init__(self, clock: Clock, ring: Callable[[], object]) -> None:
        self._clock = clock
        self._ring = ring
        self._call: Any = None

    @property
    def is_set(self) -> bool:
        return self._call is not None

    def set(self, delay: float) -> None:
        self.clear()
        self._call = self._clock.callLater(max(delay, 0), self._fire)

    def set_once(self, delay: float) -> None:
        """Set it, unless it is set already."""
        if self._call is None:
            self.set(delay)

    def clear(self) -> None:
        if self._call is not None:
            self._call.cancel()
            self._call = None

    def _fire(self) -> None:
        self._call = None
        self._ring()


class StallDetector:
    """Notices when our own event loop runs late, so that no server is blamed for it."""

    TICK = 0.2
    TOLERANCE = 0.25
    # What a stalled tick counts for, so that timeouts still come to a process that is always starved.
    CREDIT = 0.02
    CATCHING_UP = 2.0

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._alarm = Alarm(clock, self._tick)
        self._due = float("inf")
        self._last_stall = float("-inf")
        self._lost = 0.0
        self.stalls = 0
        # Each is told the length of a stall that has just ended.
        self.listeners: list[Callable[[float], None]] = []

    def start(self) -> None:
        self._due = self._clock.seconds() + self.TICK
        self._alarm.set(self.TICK)

    def stop(self) -> None:
        self._alarm.clear()
        self._due = float("inf")

    def stalled_since(self, moment: float) -> bool:
        return self._last_stall > moment or self._clock.seconds() - self._due > self.TOLERANCE

    def has_just_stalled(self, now: float) -> bool:
        """Whether what queued up during a stall may still be waiting for us."""
        return now < self._last_stall + self.CATCHING_UP or now - self._due > self.TOLERANCE

    def running_time(self) -> float:
        """A clock that stands still during our stalls. Timeouts that blame a server go by it."""
        now = self._clock.seconds()
        return now - self._lost - self._stalled_for(now)

    def _stalled_for(self, now: float) -> float:
        late = now - self._due
        return late + self.TICK - self.CREDIT if late > self.TOLERANCE else 0.0

    def _tick(self) -> None:
        now = self._clock.seconds()
        lost = self._stalled_for(now)
        self.start()
        if lost:
            self._last_stall = now
            self._lost += lost
            self.stalls += 1
            for listener in self.listeners:
                listener(lost)


class WallClock:
    """Converts between monotonic and wall time, giving the same answer until the system clock steps."""

    def __init__(self, clock: Clock, wall: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self._wall = wall
        self._offset = wall() - clock.seconds()

    def now(self) -> float:
        return self.at(self._clock.seconds())

    def at(self, monotonic: float) -> float:
        offset = self._wall() - self._clock.seconds()
        if abs(offset - self._offset) > 0.5:
            self._offset = offset
        return monotonic + self._offset

    def monotonic(self, wall_time: float) -> float:
        return wall_time - self.at(0)


def sleep(clock: Clock, seconds: float) -> Deferred[None]:
    waiting: Deferred[None] = Deferred(lambda _: call.cancel())
    call = clock.callLater(seconds, waiting.callback, None)
    return waiting


async def within(clock: Clock, seconds: float, work: Coroutine[Any, Any, T] | Deferred[T]) -> T:
    """The work's result; or, after cancelling it, the built-in TimeoutError."""
    running = work if isinstance(work, Deferred) else Deferred.fromCoroutine(work)
    deadline = Alarm(clock, running.cancel)
    deadline.set(seconds)
    try:
        return await running
    except Exception:
        if deadline.is_set:
            raise
        raise TimeoutError from None
    finally:
        deadline.clear()
