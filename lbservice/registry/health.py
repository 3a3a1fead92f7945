"""What checks and dials have shown about one server.

A pass moves any phase to RISING, and ``rise`` passes in a row move it on to PASSING. A failure moves any
phase but FAILING to STUMBLING, and ``fall`` failed checks in a row, or one decisive failure, move it on to
FAILING. A check that is answered after its timeout has failed already, and changes no phase.
"""

import math
from dataclasses import dataclass
from enum import Enum

from lbservice.base.outcome import Outcome
from lbservice.registry.rules import Rules

NEVER = -math.inf


class Phase(Enum):
    UNKNOWN = "unknown"
    RISING = "rising"
    PASSING = "passing"
    STUMBLING = "stumbling"
    FAILING = "failing"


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
    announced_shutdown: bool = False
    # Whether ``cause`` comes from a late answer, which the next timeout tells less than.
    answers_late: bool = False
    # Set while the server is only slow.
    late_pass: Check | None = None
    # When the latest failure began that was more than a timeout. It outdates the passes that began earlier.
    refuted_at: float = NEVER
    # How many checks have failed since the latest late pass, and when the first of them began.
    misses: int = 0
    missing_since: float = NEVER
    # When the stampede guard last closed a share of its connections.
    share_closed_at: float = NEVER


@dataclass(slots=True)
class Health:
    phase: Phase = Phase.UNKNOWN
    since: float = NEVER
    passes: int = 0
    # Set while STUMBLING or FAILING.
    trouble: Trouble | None = None
    last_check: Check | None = None
    # Whether the latest check had a real pass, and not a 401 or 403 that was taken for one.
    is_proven: bool = False
    # Facts overtake each other. These two tell a stale pass, and a stale failed dial, from news.
    dial_failed_at: float = NEVER
    recovered_at: float = NEVER

    @property
    def late_pass(self) -> Check | None:
        return self.trouble.late_pass if self.trouble else None

    def has_passed_since(self, moment: float) -> bool:
        return self.phase is Phase.PASSING and self.last_check is not None and self.last_check.began > moment

    def note_pass(self, now: float, rules: Rules) -> None:
        self.passes += 1
        self.trouble = None
        self._enter(Phase.PASSING if self.passes >= rules.rise else Phase.RISING, now)

    def note_failure(self, began: float, cause: Outcome, detail: str) -> Trouble:
        self.passes, trouble = 0, self.trouble
        if trouble is None:
            trouble = self.trouble = Trouble(began, cause, detail)
            self._enter(Phase.STUMBLING, began)
        # A check that a failed dial has overtaken knows less than the dial about what is wrong now.
        elif began >= self.dial_failed_at and not (trouble.answers_late and cause is Outcome.TIMEOUT):
            trouble.cause, trouble.detail = cause, detail
        trouble.answers_late = False
        if cause is not Outcome.TIMEOUT:
            trouble.refuted_at = max(trouble.refuted_at, began)
        return trouble

    def note_failed_check(self, began: float, cause: Outcome, detail: str, rules: Rules) -> Trouble:
        trouble = self.note_failure(began, cause, detail)
        trouble.failed_checks += 1
        trouble.timeouts_in_a_row = trouble.timeouts_in_a_row + 1 if cause is Outcome.TIMEOUT else 0
        trouble.misses += 1
        if trouble.misses == 1:
            trouble.missing_since = began
        elif trouble.misses > rules.slow_for_checks:
            trouble.late_pass = None
        return trouble

    def note_late_answer(self, check: Check, cause: Outcome) -> None:
        trouble = self.note_failure(check.began, cause, check.detail)
        trouble.detail, trouble.answers_late, trouble.timeouts_in_a_row = check.detail, True, 0
        if check.ok:
            trouble.cause, trouble.late_pass, trouble.misses = cause, check, 0

    def fall(self, now: float) -> None:
        self._enter(Phase.FAILING, now)

    def _enter(self, phase: Phase, now: float) -> None:
        if phase is not self.phase:
            self.phase, self.since = phase, now
