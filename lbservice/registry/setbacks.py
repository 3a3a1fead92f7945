"""A server's recent failures, which outlast its recovery: they earn hold-down, and use up its grace."""

from dataclasses import dataclass, field

from lbservice.base.text import span
from lbservice.registry.health import NEVER
from lbservice.registry.rules import Rules

_MOST_FALLS = 1000


@dataclass(frozen=True, slots=True)
class Hold:
    """A good server waits behind the steady ones."""

    until: float
    reason: str
    detail: str


@dataclass(slots=True)
class Setbacks:
    falls: list[float] = field(default_factory=list)
    # A stretch of trouble lasts through brief recoveries.
    stretch_began: float = NEVER
    last_failing: float = NEVER
    shutdown_announced_at: float | None = None
    # How many connections the stampede guard closes at a time, in this stretch.
    share: int = 0
    # These three are about the latest failure, and are spent when the server is good again.
    is_recovering: bool = False
    restarted: bool = False
    failed_as_refuge: bool = False
    hold: Hold | None = None

    def note_fall(self, now: float, rules: Rules) -> None:
        self.falls = [*(fall for fall in self.falls[-_MOST_FALLS:] if fall > now - rules.fall_memory), now]
        if now > self.last_failing + rules.stretch_gap:
            self.stretch_began, self.shutdown_announced_at, self.share = now, None, 0
        self.is_recovering, self.hold = True, None

    def note_recovery(self, now: float, rules: Rules) -> None:
        repeats = len(self.falls) - 1
        why = f"it failed {len(self.falls)} times within {span(rules.fall_memory)}"
        if self.failed_as_refuge and not repeats:
            repeats, why = 1, "it failed soon after taking another server's clients"
        hold_down = min(rules.hold_down * repeats, max(rules.fall_memory, rules.hold_down))
        if hold_down > rules.warm_up:
            self.hold = Hold(now + hold_down, "hold-down", why)
        elif rules.warm_up:
            self.hold = Hold(now + rules.warm_up, "warm-up", "it has just recovered")
        self.is_recovering = self.restarted = self.failed_as_refuge = False
