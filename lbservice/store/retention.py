"""The time by which old events are pruned."""

from lbservice.base.clock import Clock, WallClock

_TRUST_AFTER = 86400.0
_STEP = 60.0


class PruningClock:
    """Follows the wall clock, but believes a jump ahead only after it has lasted a day.

    Time that passed while the service was not running looks like such a jump, and is treated as one.
    """

    def __init__(self, clock: Clock, wall: WallClock) -> None:
        self._clock = clock
        self._wall = wall
        # Both are wall time minus monotonic time.
        self._seen = self._trusted = wall.at(0)
        self._seen_since = clock.seconds()

    def resume(self, last_reading: float) -> None:
        self._trusted = last_reading - self._clock.seconds()

    def now(self) -> float:
        now, offset = self._clock.seconds(), self._wall.at(0)
        if abs(offset - self._seen) > _STEP:
            self._seen, self._seen_since = offset, now
        if now - self._seen_since >= _TRUST_AFTER:
            self._trusted = offset
        return now + min(offset, self._trusted)
