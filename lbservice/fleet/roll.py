"""What a node knows of a roll: whether one is running, or has stopped and needs an operator.

The process that runs a roll cannot raise an alert once it has ended, so the nodes do that for it.
"""

from msgspec import Struct

from lbservice.fleet.report import Stamp
from lbservice.reporting.snapshot import RollState

ROLL = "lbservice/roll"
# A roll that runs writes a beat this often. One that has not for the longer time is taken to be dead.
ROLL_BEAT = 10.0
ROLL_LAPSE = 40.0


class RollPulse(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The part of a roll's record that nodes read. A roll that has stopped has neither field."""

    # The process that runs the roll, and when that process last wrote.
    runner: str = ""
    beat: Stamp = 0


class RollWatch:
    """Times each beat from when this node heard it, so that no clocks need to agree."""

    def __init__(self) -> None:
        self._pulse: RollPulse | None = None
        self._heard_at = 0.0

    def hear(self, pulse: RollPulse | None, now: float) -> None:
        if pulse != self._pulse:
            self._pulse, self._heard_at = pulse, now

    def state(self, now: float, can_hear: bool) -> RollState | None:
        """A node that cannot read the orders would miss the beats, so it concludes nothing from silence."""
        if self._pulse is None:
            return None
        is_dead = can_hear and now - self._heard_at >= ROLL_LAPSE
        return RollState.RUNNING if self._pulse.runner and not is_dead else RollState.STOPPED
