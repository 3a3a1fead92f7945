"""Closing a known set of connections by a deadline, at once or evenly."""

import math
from dataclasses import dataclass

from lbservice.registry.rules import Rules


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
    # How many were to go when the window opened. Others may have left by themselves before that.
    total: int | None = None
    # Those that are never quiet stay open.
    leave_busy: bool = False

    @property
    def surplus(self) -> int:
        return max(self.remaining - self.keep, 0)

    @property
    def opens_at(self) -> float:
        return self.deadline - self.over

    def next_step(self, now: float, rules: Rules) -> tuple[float, int]:
        """When connections are next to be closed, and how many if that time has come."""
        if now >= self.deadline or not self.total:
            return self.opens_at, self.surplus * (now >= self.deadline)
        steps = min(self.total, rules.most_closing_steps, math.ceil(self.over / rules.shortest_closing_step))
        gone = self.total - self.surplus
        # By the end of step n, counted from 0, total * (n + 1) // steps have gone.
        step = math.ceil((gone + 1) * steps / self.total) - 1
        due = min(self.opens_at + self.over * (step + self.phase) / steps, self.deadline)
        latest = max(step, math.floor((now - self.opens_at) / self.over * steps - self.phase))
        return due, (self.total * (latest + 1) // steps - gone) * (now >= due)
