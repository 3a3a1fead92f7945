"""One server's states over time, kept compactly enough to hold the whole history in memory."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from lbservice.base.whereabouts import Whereabouts
from lbservice.registry import Kind, State
from lbservice.store.records import NoteKind, Record, RunKind

NOT_RUNNING, ABSENT, UNKNOWN = "not running", "not in the pool", "no record"
DRAINED, FLAPPING, FAILED = "drained", "flapping", State.FAILED.name

_NAMES = [UNKNOWN, ABSENT, DRAINED, *(state.name for state in State)]
_CODES = {name: code for code, name in enumerate(_NAMES)}
_ARRIVALS = (Kind.ADDED, RunKind.START, RunKind.HANDOVER)

Mark = tuple[float, str]


class Segment(NamedTuple):
    state: str
    start: float
    end: float


def shown_state(state: str | None, *, in_pool: bool, failing: bool, drained: bool) -> str:
    if state is None or not in_pool:
        return ABSENT
    return FAILED if failing or state == FAILED else DRAINED if drained else state


class Timeline:
    __slots__ = ("_before", "_codes", "_drained", "_in_outage", "_in_pool", "_times")

    def __init__(self) -> None:
        self._times = array("d")
        self._codes = bytearray()
        self._before = ABSENT
        self._in_pool = True
        self._drained = self._in_outage = False

    def __len__(self) -> int:
        return len(self._times)

    def add(self, record: Record) -> bool:
        """Whether the event changed what is drawn."""
        kind = record.kind
        if kind in _ARRIVALS or (kind == Kind.TRANSITION and record.state == State.STANDBY.name):
            self._in_pool = True
        elif kind in (Kind.REMOVED, RunKind.STOP):
            self._in_pool = False
        if kind in (
            Kind.OUTAGE,
            Kind.RETURN,
            Kind.ADDED,
            RunKind.START,
            Whereabouts.MISSING,
            Whereabouts.FOUND,
            NoteKind.LEFT_DNS,
        ):
            # A listed name goes on working when one of its addresses has an outage.
            self._in_outage = (
                kind in (Kind.OUTAGE, Whereabouts.MISSING) and record.state == State.STANDBY.name
            )
        if record.drained is not None:
            self._drained = record.drained
        elif kind in (Kind.DRAIN, Kind.UNDRAIN):
            self._drained = kind == Kind.DRAIN
        state = shown_state(
            record.state, in_pool=self._in_pool, failing=self._in_outage, drained=self._drained
        )
        code = _CODES.get(state, _CODES[UNKNOWN])
        if not self._times:
            self._before = ABSENT if kind in _ARRIVALS else record.previous or UNKNOWN
        elif code == self._codes[-1] and kind not in _ARRIVALS:
            return False
        # Marks from a clock that was ahead are pulled back, so that the times stay in order.
        for index in range(bisect_right(self._times, record.time), len(self._times)):
            self._times[index] = record.time
        self._times.append(record.time)
        self._codes.append(code)
        return True

    def forget_oldest(self) -> float:
        self._before = _NAMES[self._codes.pop(0)]
        return self._times.pop(0)

    def segments(
        self,
        runs: Sequence[tuple[float, float]],
        present: tuple[str, float],
        start: float,
        end: float,
        known_since: float = 0.0,
        most: int = 600,
    ) -> list[Segment]:
        """About ``most`` of them at most. ``present`` is the state now, and since when it has held."""
        marks = self._marks(start, end, most)
        if not marks or marks[-1][1] != present[0]:
            marks.append((max(present[1], marks[-1][0] if marks else 0.0), present[0]))
        times = [time for time, _ in marks]
        runs = [run for run in runs if run[1] >= start]
        run_starts = [began for began, _ in runs]
        moments = (known_since, *times, *(time for run in runs for time in run))
        segments: list[Segment] = []
        for left, right in pairwise(sorted({start, end, *(t for t in moments if start < t < end)})):
            run, index = bisect_right(run_starts, left) - 1, bisect_right(times, left) - 1
            if run < 0 or left >= runs[run][1]:
                state = NOT_RUNNING
            elif index < 0:
                state = self._before if left >= known_since else UNKNOWN
            else:
                # Every run begins by naming its servers, so an earlier run's state does not carry over.
                state = marks[index][1] if times[index] >= run_starts[run] else ABSENT
            if state in (ABSENT, UNKNOWN) and right - left < 1 and segments:
                state = segments[-1].state
            if segments and segments[-1].state == state:
                left = segments.pop().start
            segments.append(Segment(state, left, right))
        return segments

    def _marks(self, start: float, end: float, most: int) -> list[Mark]:
        """When there are too many, each short period keeps its first, its last and its failure."""
        times, codes, failed = self._times, self._codes, _CODES[FAILED]
        first, stop = max(bisect_right(times, start) - 1, 0), bisect_right(times, end)
        if stop - first <= most:
            return [(times[index], _NAMES[codes[index]]) for index in range(first, stop)]
        period = 4 * (end - start) / most
        marks: list[Mark] = []
        while first < stop:
            last = bisect_left(times, times[first] + period, first, stop) - 1
            if codes.count(failed, first, last + 1) > 1:
                if len(marks) > 1 and marks[-2][1] == FLAPPING and times[first] - marks[-1][0] < period:
                    marks.pop()
                marks += [(times[first], FLAPPING), (times[last], _NAMES[codes[last]])]
            else:
                failure = max(codes.find(failed, first, last + 1), first)
                kept = sorted({first, failure, min(failure + 1, last), last})
                marks += [(times[index], _NAMES[codes[index]]) for index in kept]
            first = last + 1
        return marks
