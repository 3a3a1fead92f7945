"""The working records of outages and incidents. ``incidents`` fills them in, and ``story`` tells them."""

from collections import Counter, deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from lbservice.base.outcome import Outcome
from lbservice.registry import Kind, State
from lbservice.reporting.snapshot import OutageEnding
from lbservice.store.records import Record

# A process that dies resets a connection or two before it refuses them. That is one cause, the later.
_DYING = 1.5
_MOST_CAUSES = 4
# The checks may take this long to find a server good again after a drill.
_BACK_FROM_DRILL = 30.0
# The counts that one server is answerable for.
OF_A_SERVER = (Kind.LOST, Kind.RESCUED)


def is_first_sight(fall: Record) -> bool:
    """Whether the server had not been seen working since lbservice started, or since it joined."""
    return fall.other_result is None if fall.watched else fall.previous == State.UNCHECKED.name


@dataclass(slots=True, eq=False)
class Outage:
    """``causes`` holds the server's fall, and each change of cause."""

    causes: list[Record]
    # None for a server that the pool does not count on, until a client has met its failure.
    incident: "Incident | None" = None
    falls: int = 1
    # Connections, by the kind of their event, and when the last of them was closed.
    counts: Counter[str] = field(default_factory=Counter)
    freed_at: float | None = None
    ending: OutageEnding | None = None
    ended: float | None = None
    # When it was last known to fail, and for how long lbservice did not run meanwhile.
    last_failed: float | None = None
    unwatched: float = 0.0
    # It was the outage of one of a name's addresses, which then left DNS.
    has_left_dns: bool = False
    # The end of the drill during which it began.
    drill_until: float | None = None

    def is_drill(self, now: float) -> bool:
        """One that outlasts its drill is real, whatever began it."""
        return self.drill_until is not None and (self.ended or now) <= self.drill_until + _BACK_FROM_DRILL

    @property
    def fall(self) -> Record:
        return self.causes[0]

    @property
    def began(self) -> float:
        return self.fall.began or self.fall.time

    @property
    def last_worked(self) -> float | None:
        """A name's other addresses go on passing while one fails, which says nothing of that one."""
        passed = self.fall.other_result
        return passed if passed is not None and passed <= self.began else None

    def note_cause(self, record: Record) -> None:
        last = self.causes[-1]
        if last.cause == Outcome.ERROR and record.time - last.time < _DYING:
            self.causes[-1] = replace(last, cause=record.cause, detail=record.detail)
        elif last.cause != record.cause:
            self.causes[_MOST_CAUSES - 1 :] = [record]


@dataclass(slots=True)
class Series:
    """Counts of one sort that belong to no outage, such as the races that a good server lost."""

    first: Record
    count: int = 0
    # An outage may yet claim these, since clients can notice a failure before the checks do.
    latest: deque[Record] = field(default_factory=lambda: deque(maxlen=8))


@dataclass(slots=True)
class Crash:
    stop: Record
    restarted: float | None = None


@dataclass(slots=True, eq=False)
class Incident:
    first: Record
    began: float
    # The time of its latest event, and of the latest that was not a late count.
    latest: float
    settled: float
    outages: list[Outage] = field(default_factory=list)
    open_outages: int = 0
    # By kind, server, and for refusals their reason.
    series: dict[tuple[str, str, str], Series] = field(default_factory=dict)
    crashes: list[Crash] = field(default_factory=list)
    # When each cut-off began and ended, the first one's event, and whether a stop hid the end of any.
    cuts: list[tuple[float, float | None]] = field(default_factory=list)
    first_cut: Record | None = None
    was_cut_off_at_stop: bool = False
    # The first stall of lbservice itself, and the seconds of them all.
    first_stall: Record | None = None
    stalled: float = 0.0
    moved_back: int = 0
    # Whether a drain or the like closed connections meanwhile, which are no cost of the incident.
    had_other_closings: bool = False
    # The pods' share of each count, by the kind of its event.
    of_pods: Counter[str] = field(default_factory=Counter)
    stampede: bool = False
    # The connections that a stop of lbservice closed meanwhile, and the time of the first such stop.
    stopped: int = 0
    stopped_at: float | None = None

    @property
    def cut_since(self) -> float | None:
        return self.cuts[-1][0] if self.cuts and self.cuts[-1][1] is None else None

    @property
    def ended(self) -> float | None:
        return None if self.open_outages or self.cut_since else max(self.settled, self.began)

    @property
    def is_watched(self) -> bool:
        """Whether all of it was recorded by a release that counts cut-offs, and clients that give up."""
        return bool(self.first.watched) and all(outage.fall.watched for outage in self.outages)

    @property
    def planned(self) -> bool:
        others = self.series or self.crashes or self.cuts or self.stalled
        return not others and all(outage.fall.drained for outage in self.outages)

    def is_drill(self, now: float) -> bool:
        """Clients may give up on a server that is being drilled, and that is part of the drill."""
        others = self.crashes or self.cuts or self.stalled or self.total(Kind.REFUSED)
        return bool(self.outages) and not others and all(outage.is_drill(now) for outage in self.outages)

    @property
    def servers(self) -> tuple[str, ...]:
        named = [*(outage.fall.server for outage in self.outages), *(server for _, server, _ in self.series)]
        return tuple(dict.fromkeys(filter(None, named)))

    def count_apart(self, record: Record) -> None:
        server = record.server if record.kind in OF_A_SERVER else ""
        key = (record.kind, server, record.reason if record.kind == Kind.REFUSED else "")
        series = self.series.setdefault(key, Series(record))
        series.count += record.closed or 0
        series.latest.append(record)
        self.of_pods[record.kind] += record.of_pods or 0

    def total(self, kind: str) -> int:
        apart = sum(series.count for series in self.series.values() if series.first.kind == kind)
        return apart + sum(outage.counts[kind] for outage in self.outages)
