"""The geometry of timelines and plots. Positions are percentages of the chart's width and height."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from lbservice.reporting.timeline import FAILED, FLAPPING, NOT_RUNNING, Segment
from lbservice.reporting.trends import SAMPLE_EVERY, SAMPLES, Swing

# So that a failure of two seconds shows in a week.
_NARROWEST = 0.35
# The present state always gets this much of the right edge, and nothing older is drawn over it.
_PRESENT = 0.8
_TICK_STEPS = (30, 60, 120, 300, 900, 3600, 6 * 3600, 2 * 86400)
_MOST_TICKS = 5


class Box(NamedTuple):
    """A ``brief`` one is drawn wider than it was, and so only as a tick on top."""

    left: float
    width: float
    segment: Segment
    brief: bool = False


@dataclass(frozen=True, slots=True)
class Axis:
    start: float
    end: float

    @property
    def length(self) -> float:
        return self.end - self.start

    def x(self, time: float) -> float:
        return round(100 * min(max((time - self.start) / self.length, 0), 1), 3)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """At round times, away from the edges."""
        step = next(step for step in _TICK_STEPS if self.length / step <= _MOST_TICKS)
        form = "%H:%M:%S" if step < 60 else "%H:%M" if step < 86400 else "%b %d"
        times = range(math.ceil(self.start / step) * step, int(self.end), step)
        return [
            (self.x(t), datetime.fromtimestamp(t, UTC).strftime(form)) for t in times if 5 < self.x(t) < 86
        ]

    def boxes(self, segments: Sequence[Segment]) -> list[Box]:
        """In drawing order."""
        bars, ticks = [], []
        present = min(self.x(segments[-1].start), 100 - _PRESENT)
        for segment in segments[:-1]:
            left = self.x(segment.start)
            width = min(self.x(segment.end), present) - left
            if width < _NARROWEST and segment.state in (FAILED, FLAPPING, NOT_RUNNING):
                ticks.append(Box(min(left, 100 - _PRESENT - _NARROWEST), _NARROWEST, segment, brief=True))
            elif width > 0.01:
                bars.append(Box(left, round(width, 3), segment))
        return [*bars, Box(present, round(100 - present, 3), segments[-1]), *ticks]


@dataclass(frozen=True, slots=True)
class Plot:
    path: str
    top: float
    axis: Axis
    # A path that fills the range of each period.
    band: str = ""
    # Where to mark the samples in which a check failed.
    marks: Sequence[float] = ()


def round_top(highest: float) -> float:
    power = 10 ** math.floor(math.log10(highest))
    return float(next(step * power for step in (1, 2, 4, 6, 8, 10) if step * power >= highest))


def plot(
    samples: Sequence[float], least_top: float, flagged: Sequence[int], began: float, now: float
) -> Plot:
    """The last sample is of the period that ``began`` and is under way. NaN leaves a gap."""
    top = round_top(max([least_top, *(value for value in samples if not math.isnan(value))]))
    # A young service gets a shorter axis, instead of a scribble in one corner.
    periods = next(count for count in (24, 120, SAMPLES) if count >= len(samples))
    axis = Axis(now - periods * SAMPLE_EVERY, now)
    starts = [began - SAMPLE_EVERY * age for age in reversed(range(len(samples)))]
    path, drawing = [], False
    for start, value in zip(starts, samples, strict=True):
        if not math.isnan(value):
            y = 100 - 100 * value / top
            path.append(f"{'L' if drawing else 'M'}{axis.x(start)} {y:.1f}H{axis.x(start + SAMPLE_EVERY)}")
        drawing = not math.isnan(value)
    marks = [axis.x(start) for start, flag in zip(starts, flagged, strict=True) if flag]
    return Plot("".join(path), top, axis, marks=marks)


def highest(swings: Sequence[Swing], axis: Axis) -> int:
    earlier = [swing.value for swing in swings if swing.last < axis.start]
    return max([*earlier[-1:], *(swing.high for swing in swings if swing.last >= axis.start)], default=0)


def plot_counts(swings: Sequence[Swing], axis: Axis, top: float) -> Plot:
    """A line for the count, over a band from each period's lowest to its highest."""
    path: list[str] = []
    band = []
    for swing in swings:
        left, right = axis.x(swing.first), axis.x(swing.last)
        low, high, value = (round(100 - 100 * n / top, 1) for n in (swing.low, swing.high, swing.value))
        if swing.last < axis.start:
            path = [f"M0 {value}"]
            continue
        path.append((f"H{left}" if path else "") + f"M{right} {low}V{high}V{value}")
        band.append(f"M{left} {high}H{right}V{low}H{left}Z")
    return Plot("".join(path) + "H100", top, axis, "".join(band))
