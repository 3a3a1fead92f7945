"""Suspicion: what clients have met on a server that its checks still hold to be good.

It only orders the good servers, and asks for checks on new connections. It closes nothing.
"""

from dataclasses import dataclass

from lbservice.registry.health import NEVER
from lbservice.registry.rules import Rules


@dataclass(slots=True)
class Suspicion:
    # Why the server is suspect; None while it is not.
    reason: str | None = None
    # When it last became suspect, or ceased to be.
    since: float = NEVER
    # How often it has lost again soon after being cleared.
    repeats: int = 0
    # New clients in a row that it left unanswered, and when that last brought a check forward.
    unanswered: int = 0
    doubted_at: float = NEVER

    @property
    def keeps_losing(self) -> bool:
        return self.reason is not None and self.repeats > 0

    def lasts_at_least(self, rules: Rules) -> float:
        return min(self.repeats * rules.suspicion_step, rules.suspicion_memory)

    def arouse(self, reason: str, began: float, now: float, rules: Rules) -> bool:
        """Whether that made it suspect. A loss that ``began`` before it was cleared is old news."""
        if self.reason is not None or began < self.since:
            return False
        self.repeats = self.repeats + 1 if now < self.since + rules.suspicion_memory else 0
        self.reason, self.since, self.doubted_at = reason, now, now
        return True

    def is_answered_by(self, pass_began: float, rules: Rules) -> bool:
        """While a server is suspect, every check that begins uses a new connection."""
        return self.reason is not None and pass_began >= self.since + self.lasts_at_least(rules)

    def end(self, now: float) -> None:
        if self.reason is not None:
            self.reason, self.since, self.unanswered = None, now, 0
