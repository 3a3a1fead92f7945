"""Works out a pool's incidents from its events. docs/history.md gives the rules in words."""

from collections import Counter, deque
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import replace

from lbservice.base.outcome import Outcome
from lbservice.registry.events import Kind, Reason
from lbservice.registry.states import GOOD_STATES, State
from lbservice.store.records import Record, RunKind

MOST_INCIDENTS = 2000
# A failure joins an open incident in which something happened this recently. So a server that stays dead
# for weeks does not turn all later trouble into one incident.
_JOIN_OPEN = 300.0
# Counts are recorded up to a second late, and clients can notice trouble before the checks do.
_JOIN_COUNTS = 10.0
_LATE_COUNTS = 2.0
# A process that dies resets a connection or two before it refuses them. That is one cause, the later.
_DYING = 1.5
_MOST_CAUSES = 4

_GOOD = {state.name for state in GOOD_STATES}
_NOT_BACK = (State.FAILED.name, State.RECOVERING.name)
_COUNTS = (Kind.LOST, Kind.RESCUED, Kind.REFUSED)


class Ending(Enum):
    BACK = auto()
    REMOVED = auto()
    # The pool stopped, or checked the server afresh.
    INTERRUPTED = auto()


@dataclass(slots=True)
class Failure:
    """One server's part in an incident. ``causes`` holds its fall, and each change of cause."""

    causes: list[Record]
    times: int = 1
    ending: Ending | None = None
    ended: float = 0.0


@dataclass(slots=True)
class Incident:
    id: int
    began: float
    # The time of its latest event, and of the latest that was not a late count.
    latest: float
    settled: float
    failures: dict[str, Failure] = field(default_factory=dict)
    open_failures: int = 0
    # Servers that lost connections or races, whether or not they failed.
    stumbled: dict[str, None] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    # Where the closed connections' clients went, and when the last was closed.
    targets: dict[str, None] = field(default_factory=dict)
    moved_at: float = 0.0
    refusal: str = ""
    stampede: bool = False

    @property
    def ended(self) -> float | None:
        return None if self.open_failures else max(self.settled, self.began)


class IncidentTracker:
    def __init__(self) -> None:
        self.incidents: deque[Incident] = deque(maxlen=MOST_INCIDENTS)
        self._failing: dict[str, Incident] = {}

    def add(self, record: Record) -> None:
        kind, server = record.kind, record.server
        moved_to = record.state if kind == Kind.TRANSITION else None
        if moved_to == State.FAILED.name or kind == Kind.OUTAGE:
            self._fail(record)
        elif kind in _COUNTS:
            self._count(record)
        elif kind == Kind.CLOSED:
            self._close(record)
        elif kind == Kind.STAMPEDE and self.incidents and self.incidents[-1].open_failures:
            self.incidents[-1].stampede = True
        elif kind in (RunKind.START, RunKind.STOP) and not server:
            for failing in list(self._failing):
                self._end(failing, Ending.INTERRUPTED, record.time)
        elif server not in self._failing:
            return
        elif kind == Kind.CAUSE:
            self._note_cause(self._failing[server], record)
        elif moved_to in _GOOD or (kind == Kind.RETURN and record.state not in _NOT_BACK):
            self._end(server, Ending.BACK, record.time)
        elif kind in (Kind.REMOVED, Kind.ADDED):
            self._end(server, Ending.REMOVED if kind == Kind.REMOVED else Ending.INTERRUPTED, record.time)

    def _fail(self, record: Record) -> None:
        incident = self._failing.get(record.server) or self._current(record, ended_within=0.0)
        incident.began = min(incident.began, record.began or record.time)
        if failure := incident.failures.get(record.server):
            failure.times += 1
            failure.ending = None
            self._note_cause(incident, record)
        else:
            incident.failures[record.server] = Failure([record])
        if record.server not in self._failing:
            self._failing[record.server] = incident
            incident.open_failures += 1
        incident.latest = record.time

    def _note_cause(self, incident: Incident, record: Record) -> None:
        causes = incident.failures[record.server].causes
        last = causes[-1]
        if last.cause == Outcome.ERROR and record.time - last.time < _DYING:
            causes[-1] = replace(last, cause=record.cause, detail=record.detail)
        elif last.cause != record.cause:
            causes[_MOST_CAUSES - 1 :] = []
            causes.append(record)

    def _end(self, server: str, ending: Ending, time: float) -> None:
        incident = self._failing.pop(server)
        failure = incident.failures[server]
        failure.ending, failure.ended = ending, time
        incident.open_failures -= 1
        incident.latest = incident.settled = time

    def _count(self, record: Record) -> None:
        incident = self._failing.get(record.server) or self._current(record, ended_within=_LATE_COUNTS)
        incident.counts[record.kind] += record.closed or 0
        incident.latest = record.time
        if not incident.failures:
            incident.settled = record.time
        if record.kind == Kind.REFUSED:
            incident.refusal = record.detail or record.reason
        else:
            incident.stumbled[record.server] = None

    def _close(self, record: Record) -> None:
        if record.reason == Reason.AUTOMATIC_FAILBACK:
            if incident := self._recent(record.time, _LATE_COUNTS):
                incident.counts[Reason.AUTOMATIC_FAILBACK] += record.closed or 0
            return
        incident = self._failing.get(record.server)
        if incident is None and record.reason == Reason.FAILURE:
            # It has left the pool meanwhile, with its connections still open.
            incident = next((i for i in reversed(self.incidents) if record.server in i.failures), None)
        if incident and record.reason != "stop":
            incident.counts[Kind.CLOSED] += record.closed or 0
            incident.latest = incident.moved_at = record.time
            if record.target:
                incident.targets[record.target] = None

    def _recent(self, time: float, ended_within: float) -> Incident | None:
        """The newest incident, if an event at that time belongs to it."""
        if not self.incidents:
            return None
        newest = self.incidents[-1]
        reach = _JOIN_OPEN if newest.open_failures else ended_within if newest.failures else _JOIN_COUNTS
        return newest if 0 <= time - newest.latest < reach else None

    def _current(self, record: Record, ended_within: float) -> Incident:
        incident = self._recent(record.time, ended_within)
        if incident is None:
            incident = Incident(record.id, record.time, record.time, record.time)
            self.incidents.append(incident)
        return incident
