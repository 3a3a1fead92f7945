"""Tells an incident in a few sentences that can be pasted into a post-mortem. It says only what was seen."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from lbservice.base.outcome import Outcome
from lbservice.base.text import exact_span, plural, printable
from lbservice.registry import ENDED_BY_SERVER, Kind, State
from lbservice.reporting.outages import OF_A_SERVER, Crash, Incident, Outage, Series, is_first_sight
from lbservice.reporting.pods import PodCounts
from lbservice.reporting.snapshot import IncidentSnapshot, OutageEnding, OutageSnapshot, Time
from lbservice.store.records import Record

_VERBS: dict[str | None, str] = {
    Outcome.TIMEOUT: "did not answer",
    Outcome.REFUSED: "refused connections",
    Outcome.SHUTDOWN: "announced its shutdown",
    Outcome.DECLINED: "became passive",
    Outcome.NO_SOURCE: "went out of this node's reach",
    Outcome.OWN_ADDRESS: "turned out to be this pool's own address",
}
_ENDINGS = {
    OutageEnding.BACK: "was back",
    OutageEnding.REPLACED: "was replaced",
    OutageEnding.FORGOTTEN: "was forgotten",
    OutageEnding.REMOVED: "left the pool",
    OutageEnding.INTERRUPTED: "was still not back when lbservice stopped checking it",
}
# In the order of PodCounts.
_OF_PODS = {
    Kind.CLOSED: "moved",
    Kind.LOST: "lost",
    Kind.RESCUED: "rescued",
    Kind.REFUSED: "refused",
    Kind.GAVE_UP: "given up",
}
_MOST_TOLD = 10
# A drained server that is down for longer is overdue. The alert DrainedServerDown waits as long.
_LONGEST_RESTART = 15 * 60.0
# Two checks that are further apart than this give a window, and not a moment.
_SHARP = 3.0


def tell(incident: Incident, now: float) -> IncidentSnapshot:
    """``now`` is wall time."""
    story, ended = _Story(incident, now), incident.ended
    outages = tuple(map(story.outage, sorted(incident.outages, key=lambda outage: outage.began)))
    cut_off = sum(max((end or now) - began, 0) for began, end in incident.cuts)
    gave_up, watched = incident.total(Kind.GAVE_UP), incident.is_watched
    is_drill = incident.is_drill(now)
    sentences = ["Drill."] if is_drill else [_planned(outages, now)] if incident.planned else []
    sentences += story.in_order(outages) if len(outages) <= _MOST_TOLD else story.worst_first(outages)
    return IncidentSnapshot(
        id=incident.first.id,
        began=Time(incident.began),
        ended=_time(ended),
        servers=incident.servers,
        summary=" ".join(sentences),
        closed=incident.total(Kind.CLOSED) + incident.moved_back,
        lost=incident.total(Kind.LOST) + sum(crash.stop.closed or 0 for crash in incident.crashes),
        rescued=incident.total(Kind.RESCUED),
        refused=incident.total(Kind.REFUSED),
        outages=outages,
        cut_off=round(cut_off, 3) if watched or cut_off else None,
        gave_up=gave_up if watched or gave_up else None,
        planned=incident.planned,
        stopped=incident.stopped,
        stalled=round(incident.stalled, 3),
        at_least=bool(incident.crashes),
        drill=is_drill,
        of_pods=PodCounts(*(incident.of_pods[kind] for kind in _OF_PODS)),
    )


def _planned(outages: Iterable[OutageSnapshot], now: float) -> str:
    if any(outage.ended is None and now - outage.began > _LONGEST_RESTART for outage in outages):
        return f"A drained server has been down for more than {exact_span(_LONGEST_RESTART)}."
    return "Planned work."


def _cost(outage: OutageSnapshot) -> tuple[int, int, int]:
    """The connections that it touched, with the worst kind first."""
    return outage.lost, outage.closed, outage.rescued


def _full_stops(clauses: Iterable[str]) -> list[str]:
    return [f"{clause}." for clause in clauses]


def _time(moment: float | None) -> Time | None:
    return None if moment is None else Time(moment)


def _were(count: int, noun: str) -> str:
    return f"{plural(count, noun)} {'was' if count == 1 else 'were'}"


def _verb(record: Record) -> str:
    if record.kind == Kind.OUTAGE and record.state not in (State.STANDBY.name, State.FAILED.name):
        return f"failed on one of its addresses ({printable(record.detail, 120)})"
    if record.cause == Outcome.REFUSED and record.kind != Kind.CAUSE and is_first_sight(record):
        return "was already refusing connections"
    return _VERBS.get(record.cause) or f"failed ({printable(record.detail, 120)})"


class _Story:
    def __init__(self, incident: Incident, now: float) -> None:
        self._incident, self._now = incident, now
        self._day = datetime.fromtimestamp(incident.began, UTC).date()

    def _clock(self, time: float) -> str:
        moment = datetime.fromtimestamp(time, UTC)
        return f"{moment:%H:%M:%S}" + ("" if moment.date() == self._day else f" on {moment:%Y-%m-%d}")

    def _when(self, time: float, after: float | None = None) -> str:
        if after is None or time - after <= _SHARP:
            return f"at {self._clock(time)}"
        return f"between {self._clock(after)} and {self._clock(time)}"

    def outage(self, outage: Outage) -> OutageSnapshot:
        fall, counts = outage.fall, outage.counts
        freed_in = outage.freed_at and round(max(outage.freed_at - outage.began, 0), 3)
        clients = []
        if freed_in is not None:
            clients.append(
                f"{_were(counts[Kind.CLOSED], 'connection')} moved off it in {exact_span(freed_in)}"
            )
        if counts[Kind.RESCUED]:
            clients.append(f"{_were(counts[Kind.RESCUED], 'new connection')} rescued")
        if counts[Kind.LOST]:
            clients.append(f"{_were(counts[Kind.LOST], 'open connection')} lost")
        role = (
            ", which was drained,"
            if fall.drained
            else ", which was not listed,"
            if fall.expected is False
            else ""
        )
        course = f"{fall.server}{role} {self._failure(outage)}{self._ending(outage)}"
        return OutageSnapshot(
            server=fall.server,
            began=Time(outage.began),
            ended=_time(outage.ended),
            cause=fall.cause,
            planned=bool(fall.drained),
            closed=counts[Kind.CLOSED],
            freed_in=freed_in,
            rescued=counts[Kind.RESCUED],
            lost=counts[Kind.LOST],
            last_worked=_time(outage.last_worked),
            ending=outage.ending,
            drill=outage.is_drill(self._now),
            summary=f"{course}: {', '.join(clients)}." if clients else f"{course}.",
        )

    def _failure(self, outage: Outage) -> str:
        fall, *later = outage.causes
        began, worked = outage.began, outage.last_worked
        if fall.cause == Outcome.TIMEOUT and worked and began - worked > _SHARP:
            course = f"last worked {self._when(worked)}, {_verb(fall)} {self._when(began)}"
        else:
            course = f"{_verb(fall)} {self._when(began, worked)}"
        course += "".join(f", then {_verb(record)} {self._when(record.time)}" for record in later)
        return course + (f", failed {outage.falls} times in all" if outage.falls > 1 else "")

    def _ending(self, outage: Outage) -> str:
        if outage.fall.expected is False or outage.fall.cause == Outcome.DECLINED:
            return ""
        ending = ", and is not back yet"
        if outage.ending and outage.ended:
            after = outage.last_failed if outage.ending is OutageEnding.BACK else None
            how = "that address left DNS" if outage.has_left_dns else _ENDINGS[outage.ending]
            ending = f", and {how} {self._when(outage.ended, after)}"
        if outage.unwatched > _SHARP:
            ending += f" (lbservice did not run for {exact_span(outage.unwatched)} of that time)"
        return ending

    def in_order(self, outages: Sequence[OutageSnapshot]) -> list[str]:
        rest = [*self._stall(), *self._cut_off(), *self._other_costs()]
        return [outage.summary for outage in outages] + _full_stops(rest)

    def worst_first(self, outages: Sequence[OutageSnapshot]) -> list[str]:
        """For an incident with too many outages to tell them all."""
        ranked = sorted(outages, key=lambda outage: (_cost(outage), outage.ended is None), reverse=True)
        told, untold = ranked[:_MOST_TOLD], ranked[_MOST_TOLD:]
        touched = sum(sum(_cost(outage)) for outage in untold)
        cost = plural(touched, "connection") if touched else "no connection"
        return [
            *_full_stops(self._cut_off()),
            *(outage.summary for outage in told if any(_cost(outage))),
            *_full_stops([*self._stall(), *self._other_costs()]),
            *(outage.summary for outage in told if not any(_cost(outage))),
            f"{plural(len(untold), 'more outage')} affected {cost}.",
        ]

    def _stall(self) -> Iterator[str]:
        incident = self._incident
        if stall := incident.first_stall:
            began = self._clock(stall.time - (stall.seconds or 0))
            in_all = " in all" if incident.stalled != stall.seconds else ""
            yield f"lbservice itself was stalled for {exact_span(incident.stalled)}{in_all}, from {began}"

    def _other_costs(self) -> Iterator[str]:
        """What else belongs to no one outage."""
        incident = self._incident
        # A pool may have thousands of servers that lose races, and the pool's own counts must not give way.
        in_order = sorted(incident.series.values(), key=lambda series: series.first.kind in OF_A_SERVER)
        yield from map(self._series, in_order[:_MOST_TOLD])
        if others := in_order[_MOST_TOLD:]:
            count = sum(series.count for series in others)
            yield f"Trouble on other servers affected {plural(count, 'more connection')}"
        yield from map(self._crash, incident.crashes)
        if incident.stopped_at:
            closed = plural(incident.stopped, "connection")
            yield f"lbservice was stopped {self._when(incident.stopped_at)}, which closed {closed}"
        if incident.moved_back:
            yield f"{_were(incident.moved_back, 'connection')} moved back from a standby"
        if shares := [f"{n:,} {word}" for kind, word in _OF_PODS.items() if (n := incident.of_pods[kind])]:
            yield f"Pods' share of those connections: {', '.join(shares)}"
        if incident.stampede:
            yield "The pool spread new connections, to avoid a stampede"
        has_closings = incident.moved_back or incident.stopped or incident.had_other_closings
        touched = has_closings or incident.series or incident.crashes or incident.cuts or incident.stalled
        if incident.is_watched and not touched and not any(o.counts.total() for o in incident.outages):
            yield "No connection was closed, lost or refused" + (" so far" if incident.ended is None else "")

    def _cut_off(self) -> Iterator[str]:
        incident, first = self._incident, self._incident.first_cut
        if first is None:
            return
        none = "No undrained server" if first.drained else "No server"
        if lengths := [end - began for began, end in incident.cuts if end is not None]:
            length = exact_span(sum(lengths)) + (" in all" if len(lengths) > 1 else "")
            length = f"at least {length}" if incident.was_cut_off_at_stop else length
            yield f"{none} worked for {length}, from {self._clock(first.began or first.time)}"
        if incident.cut_since:
            yield f"{none} has worked since {self._clock(incident.cut_since)}"

    def _series(self, series: Series) -> str:
        first, count = series.first, series.count
        when = f"{'at' if count == first.closed else 'from'} {self._clock(first.time)}"
        # A crash may have taken the last counts with it.
        at_least = "At least " if self._incident.crashes else ""
        if first.kind == Kind.GAVE_UP:
            return f"{at_least}{plural(count, 'client')} gave up before any server had answered"
        if first.kind == Kind.REFUSED:
            why = printable(first.detail or first.reason, 120)
            return f"{at_least}{_were(count, 'client')} refused {when} ({why})"
        if first.kind == Kind.LOST and first.reason not in ("", ENDED_BY_SERVER):
            whose, why = f" on {first.server}" if first.server else "", f"{first.reason}: {first.detail}"
            return f"{_were(count, 'connection')} lost{whose} {when} ({printable(why, 120)})"
        if first.kind == Kind.LOST:
            return f"{first.server} dropped {plural(count, 'connection')} {when}"
        return (
            f"{_were(count, 'new connection')} rescued from {first.server} {when}, though it had not failed"
        )

    def _crash(self, crash: Crash) -> str:
        sentence = f"lbservice was killed, or its machine went down, {self._when(crash.stop.time)}"
        if crash.stop.closed:
            sentence += f", with {plural(crash.stop.closed, 'connection')} open at the last count"
        return sentence + (f", and ran again {self._when(crash.restarted)}" if crash.restarted else "")
