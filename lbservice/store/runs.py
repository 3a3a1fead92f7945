"""When the service was running."""

from collections.abc import Iterable

from lbservice.base.clock import Clock, WallClock

Run = tuple[float, float]


class Runs:
    def __init__(self, clock: Clock, wall: WallClock) -> None:
        self._wall = wall
        self._started, self._started_monotonic = wall.now(), clock.seconds()
        self._earlier: list[Run] = []

    def all(self) -> list[Run]:
        """Oldest first. The last is this run, and ends now."""
        now = self._wall.now()
        if now < self._started:
            # The clock was ahead at the start, and has been corrected.
            self.start_at(self._wall.at(self._started_monotonic))
        return [*self._earlier, (self._started, now)]

    def start_at(self, started: float) -> None:
        self._started = started
        self.set_earlier(self._earlier)

    def set_earlier(self, runs: Iterable[Run]) -> None:
        self._earlier = [(start, min(end, self._started)) for start, end in runs if start < self._started]
