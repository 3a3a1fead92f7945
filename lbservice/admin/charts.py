"""The geometry of timelines and plots. Positions are percentages of the chart's width and height."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from lbservice.registry.events import Kind
from lbservice.reporting.trends import SAMPLE_EVERY, SAMPLES
from lbservice.store.records import Record

NOT_RUNNING, ABSENT, UNKNOWN = "not running", "not in the pool", "no record"
# So that a failure of two seconds shows in a week.
_NARROWEST = 0.35


@dataclass(frozen=True, slots=True)
class Segment:
    state: str
    start: float
    end: float


def _state_after(record: Record) -> str:
    return ABSENT if record.kind == Kind.REMOVED else record.state or UNKNOWN


def timeline(
    records: Sequence[Record],
    runs: Sequence[tuple[float, float]],
    present: tuple[str, float],
    start: float,
    end: float,
    is_complete: bool = True,
) -> list[Segment]:
    """One server's states from ``start`` to ``end``. ``present`` is its state now, and since when."""
    marks = sorted([*((r.time, _state_after(r)) for r in records), present[::-1]], key=lambda mark: mark[0])
    times = [time for time, _ in marks]
    runs = [(began, ended) for began, ended in runs if ended >= start]
    before = (records[0].previous or ABSENT) if records else ABSENT
    edges = sorted({start, end, *(t for t in (*times, *(t for run in runs for t in run)) if start < t < end)})
    segments: list[Segment] = []
    for left, right in pairwise(edges):
        middle = (left + right) / 2
        began = next((began for began, ended in runs if began <= middle <= ended), None)
        index = bisect_right(times, middle)
        if began is None:
            state = NOT_RUNNING
        elif index == 0:
            state = before if is_complete else UNKNOWN
        else:
            # Every run begins by adding its servers, so an earlier run's state does not carry over.
            state = marks[index - 1][1] if times[index - 1] >= began else ABSENT
        if state == ABSENT and right - left < 1:
            state = segments[-1].state if segments else state
        if segments and segments[-1].state == state:
            left = segments.pop().start
        segments.append(Segment(state, left, right))
    return segments


def boxes(segments: Iterable[Segment], start: float, end: float) -> list[tuple[float, float, Segment]]:
    """Left edge and width, in drawing order: narrow ones over wide ones, and failures on top."""
    placed = []
    for segment in sorted(segments, key=lambda s: (s.state == "FAILED", s.start - s.end)):
        width = 100 * (segment.end - segment.start) / (end - start)
        if segment.state in ("FAILED", NOT_RUNNING):
            width = max(width, _NARROWEST)
        if width > 0.02:
            left = min(100 * (segment.start - start) / (end - start), 100 - width)
            placed.append((round(left, 3), round(width, 3), segment))
    return placed


@dataclass(frozen=True, slots=True)
class Plot:
    path: str
    top: float
    minutes: int
    # Where to mark the samples in which a check failed.
    marks: list[float]


def plot(samples: Sequence[float], least_top: float, flagged: Sequence[int] = ()) -> Plot:
    """The newest sample is at the right edge. NaN leaves a gap."""
    known = [value for value in samples if not math.isnan(value)]
    highest = max([least_top, *known])
    power = 10 ** math.floor(math.log10(highest))
    top = next(step * power for step in (1, 2, 4, 6, 8, 10) if step * power >= highest)
    # A young service gets a shorter axis, instead of a scribble in one corner.
    minutes = next(
        (m for m in (4, 20) if len(samples) <= 60 * m / SAMPLE_EVERY), round(SAMPLES * SAMPLE_EVERY / 60)
    )
    step = 100 / (60 * minutes / SAMPLE_EVERY + 1)
    edges = [100 - step * (len(samples) - index) for index in range(len(samples))]
    path, drawing = [], False
    for left, value in zip(edges, samples, strict=True):
        if not math.isnan(value):
            path.append(f"{'L' if drawing else 'M'}{left:.2f} {100 - 100 * value / top:.1f}h{step:.2f}")
        drawing = not math.isnan(value)
    marks = [round(left, 2) for left, flag in zip(edges, flagged, strict=False) if flag]
    return Plot("".join(path), top, minutes, marks)
