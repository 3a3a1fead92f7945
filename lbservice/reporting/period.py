"""What a period cost: how its connections ended, by server, and its outages. It only adds records up."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct

from lbservice.base.endings import ConnectionEnding
from lbservice.reporting.incidents import MOST_INCIDENTS, IncidentTracker
from lbservice.reporting.outages import Incident
from lbservice.store.database import MAX_EVENTS
from lbservice.store.records import NoteKind, Record, ending_of

_FORGOTTEN_AT_ONCE = 1000
# A run begins a moment before its first event, and no connection can end in that moment.
_START_UP = 5.0


class OutageSpan(Struct, frozen=True):
    server: str
    began: float
    ended: float | None
    planned: bool
    drill: bool


class Period(Struct, frozen=True):
    """From ``since`` up to, but not including, ``until``. Times are wall times, and lengths are seconds."""

    since: float
    until: float
    # For how long lbservice ran, and its history is still held.
    known: float
    # For how long no server worked, and lbservice itself was stalled.
    cut_off: float
    stalled: float
    # Whether more connections may have ended than were counted.
    at_least: bool
    # By server. The empty name has those of no one server.
    endings: dict[str, dict[ConnectionEnding, int]]
    # All that overlap the period, with their whole length.
    outages: tuple[OutageSpan, ...]

    def total(self, ending: ConnectionEnding) -> int:
        return sum(counts.get(ending, 0) for counts in self.endings.values())


class EndingsLog:
    """The endings in a pool's events, kept compactly enough to hold the whole history in memory."""

    def __init__(self) -> None:
        self._times, self._counts = array("d"), array("q")
        self._whose: list[tuple[str, ConnectionEnding]] = []
        # Equal pairs share one tuple.
        self._pairs: dict[tuple[str, ConnectionEnding], tuple[str, ConnectionEnding]] = {}
        # The stalls' ends and lengths.
        self._stall_ends, self._stall_lengths = array("d"), array("d")
        self.forgotten_until = -math.inf

    def add(self, record: Record) -> None:
        if record.kind == NoteKind.STALL:
            self._stall_ends.append(record.time)
            self._stall_lengths.append(record.seconds or 0)
            del self._stall_ends[:-MAX_EVENTS], self._stall_lengths[:-MAX_EVENTS]
        elif record.closed and (ending := ending_of(record)):
            pair = record.server, ending
            # Times from a clock that was ahead are pulled back, so that they stay in order.
            for index in range(bisect_right(self._times, record.time), len(self._times)):
                self._times[index] = record.time
            self._times.append(record.time)
            self._counts.append(record.closed)
            self._whose.append(self._pairs.setdefault(pair, pair))
            if len(self._times) > MAX_EVENTS:
                self.forgotten_until = self._times[_FORGOTTEN_AT_ONCE - 1]
                for column in (self._times, self._counts, self._whose):
                    del column[:_FORGOTTEN_AT_ONCE]
                self._pairs.clear()

    def between(self, since: float, until: float) -> dict[str, Counter[ConnectionEnding]]:
        chosen = slice(bisect_left(self._times, since), bisect_left(self._times, until))
        found = defaultdict[str, Counter[ConnectionEnding]](Counter)
        for (server, ending), count in zip(self._whose[chosen], self._counts[chosen], strict=True):
            found[server][ending] += count
        return found

    def stalls(self) -> Iterable[tuple[float, float]]:
        return (
            (end - length, end) for end, length in zip(self._stall_ends, self._stall_lengths, strict=True)
        )


def add_up(
    since: float,
    until: float,
    now: float,
    log: EndingsLog,
    tracker: IncidentTracker,
    finished: Mapping[str, int],
    runs: Iterable[tuple[float, float]],
    known_since: float,
) -> Period:
    """``runs`` says when lbservice ran, and ``known_since`` where the history that has been read begins."""

    def overlap(spans: Iterable[tuple[float, float]], start: float = since) -> float:
        return round(sum(max(min(end, until) - max(began, start), 0) for began, end in spans), 3)

    known_since = max(known_since, log.forgotten_until)
    if len(tracker.incidents) == MOST_INCIDENTS:
        known_since = max(known_since, tracker.incidents[0].began)
    runs = list(runs)
    ran, known = overlap(runs), overlap(runs, max(since, known_since))
    incidents = [i for i in tracker.incidents if i.began < until and since <= (i.ended or math.inf)]
    endings = log.between(since, until)
    for server, count in finished.items():
        endings[server][ConnectionEnding.FINISHED] += count
    has_crash = any(since <= crash.stop.time < until for incident in incidents for crash in incident.crashes)
    return Period(
        since,
        until,
        known=known,
        cut_off=overlap((began, ended or now) for incident in incidents for began, ended in incident.cuts),
        stalled=overlap(log.stalls()),
        at_least=has_crash or ran - known > _START_UP,
        endings={server: dict(counts) for server, counts in endings.items()},
        outages=tuple(span for incident in incidents for span in _outages(incident, since, until, now)),
    )


def _outages(incident: Incident, since: float, until: float, now: float) -> Iterable[OutageSpan]:
    return (
        OutageSpan(
            outage.fall.server, outage.began, outage.ended, bool(outage.fall.drained), outage.is_drill(now)
        )
        for outage in incident.outages
        if outage.began < until and since <= (outage.ended or math.inf)
    )
