"""What checks and dials have shown about one server.

A pass moves any phase to RISING, and ``rise`` passes in a row move it on to PASSING. A failure moves any
phase but FAILING to STUMBLING, and ``fall`` failed checks in a row, or one decisive failure, move it on to
FAILING.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto

from lbservice.base.outcome import Outcome
from lbservice.registry.rules import Rules

NEVER = -math.inf


class Phase(Enum):
    UNKNOWN = auto()
    RISING = auto()
    PASSING = auto()
    STUMBLING = auto()
    FAILING = auto()


@dataclass(frozen=True, slots=True)
class Check:
    began: float
    ended: float
    ok: bool
    detail: str


@dataclass(slots=True)
class Trouble:
    """Failures with no pass between them. ``cause`` and ``detail`` are of the latest."""

    since: float
    cause: Outcome
    detail: str
    failed_checks: int = 0
    timeouts_in_a_row: int = 0
    shutdown_announced_at: float | None = None


@dataclass(slots=True)
class Health:
    phase: Phase = Phase.UNKNOWN
    since: float = NEVER
    passes: int = 0
    # Set while STUMBLING or FAILING.
    trouble: Trouble | None = None
    last_check: Check | None = None
    # Facts overtake each other. These two tell a stale pass, and a stale failed dial, from news.
    dial_failed_at: float = NEVER
    recovered_at: float = NEVER

    def note_pass(self, now: float, rules: Rules) -> None:
        self.passes += 1
        self.trouble = None
        self._enter(Phase.PASSING if self.passes >= rules.rise else Phase.RISING, now)

    def note_failure(self, began: float, cause: Outcome, detail: str) -> Trouble:
        self.passes = 0
        if self.trouble is None:
            self.trouble = Trouble(began, cause, detail)
            self._enter(Phase.STUMBLING, began)
        elif began >= self.dial_failed_at:
            # A check that a failed dial has overtaken knows less than the dial about what is wrong now.
            self.trouble.cause, self.trouble.detail = cause, detail
        return self.trouble

    def fall(self, now: float) -> None:
        self._enter(Phase.FAILING, now)

    def _enter(self, phase: Phase, now: float) -> None:
        if phase is not self.phase:
            self.phase, self.since = phase, now
