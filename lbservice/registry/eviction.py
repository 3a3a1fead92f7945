"""Closing a known set of connections by a deadline, at once or evenly."""

import math
from dataclasses import dataclass

# Bounds the history that one paced closing writes.
_MOST_STEPS = 60
_SHORTEST_STEP = 0.05


@dataclass(slots=True)
class Eviction:
    """Concerns the connections with a serial number below ``before``; ``remaining`` of them are open."""

    before: int
    remaining: int
    began: float
    deadline: float
    over: float = 0.0
    # How many may stay, when a failback only levels the load.
    keep: int = 0
    # Where in its slot each closing falls. A fleet varies it, or nodes with one connection each would
    # all close it at the deadline.
    phase: float = 1.0
    actor: str | None = None
    _total: int | None = None
    _rest_until: float = -math.inf

    @property
    def surplus(self) -> int:
        return max(self.remaining - self.keep, 0)

    def next_due(self) -> float:
        start = self.deadline - self.over
        if self._total is None:
            return start
        slot = self._total - self.surplus + self.phase
        return min(max(start + self.over * slot / self._total, self._rest_until), self.deadline)

    def take_due(self, now: float) -> int:
        """How many must be closed now."""
        if now >= self.deadline:
            return self.surplus
        if self._total is None and self.surplus and now >= self.next_due():
            # Counted as the window opens, since clients may have left by themselves before it.
            self._total = self.surplus
        if self._total is None or not self.surplus or now < self.next_due():
            return 0
        elapsed = 1 - (self.deadline - now) / self.over
        should_be_gone = math.floor(elapsed * self._total - self.phase) + 1
        self._rest_until = now + max(self.over / _MOST_STEPS, _SHORTEST_STEP)
        return min(max(should_be_gone - (self._total - self.surplus), 1), self.surplus)
