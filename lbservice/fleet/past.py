"""What a node's report says of the past: its outages, the times that this list covers, and daily totals.

A report has room for 20 outages. When there are more, those that cost clients least are left out, and the
report says for which times its list is still complete. So a reader never takes an outage that was left out
for one that did not happen.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import astuple, replace

from lbservice.base.clock import WallClock
from lbservice.base.totals import DAY, USUAL_DAYS, ServerTally, Tally, sum_of_endings
from lbservice.fleet.describe import bounded
from lbservice.fleet.report import (
    APART,
    MOST_OUTAGES,
    MOST_STRETCHES,
    MOST_WITHOUT_OUTAGE,
    OUTAGES_KEPT_FOR,
    IncidentFacts,
    IncidentWithoutOutage,
    OutageReport,
    Report,
    worst_moment,
)
from lbservice.reporting.digest import Digest
from lbservice.reporting.incidents import MOST_INCIDENTS
from lbservice.reporting.reader import PoolReader
from lbservice.reporting.snapshot import IncidentSnapshot, OutageSnapshot
from lbservice.reporting.totals import tally_of
from lbservice.store.history import History

Stretch = tuple[float, float]
Facts = IncidentFacts | IncidentWithoutOutage

# So many of the newest outages are listed whatever they cost, since someone may be watching for them.
_NEWEST_KEPT = 5
_MOST_SERVERS_A_DAY = 12
# After a start, the stored past is read in steps of this size, so that no step holds up the traffic.
_INCIDENTS_A_STEP = 100
_DAYS_A_STEP = 3
# Counts can reach an incident, or a day, this long after its end.
_LATE_COUNTS = 120.0
# Some figures change with no event, such as the count of finished connections.
_REFRESH_EVERY = 10.0
# A shorter break between two runs cannot hide an outage.
_SHORT_BREAK = 2.0


def facts_of(incident: IncidentSnapshot) -> Facts | None:
    """None if it is of no interest to the fleet: a drill, or races that rescued clients from good servers."""
    outages = incident.outages
    costs = {
        "gave_up": incident.gave_up or 0,
        "refused": incident.refused,
        "stopped": incident.stopped,
        "other_closed": max(incident.closed - sum(outage.closed for outage in outages), 0),
        "other_lost": max(incident.lost - sum(outage.lost for outage in outages), 0),
        "other_rescued": max(incident.rescued - sum(outage.rescued for outage in outages), 0),
    }
    cut_off = round(incident.cut_off or 0, 1)
    if real := tuple(_outage(outage) for outage in outages if not outage.drill):
        return IncidentFacts(real, cut_off=cut_off, at_least=incident.at_least, **costs)
    ended = incident.ended and round(incident.ended, 1)
    facts = IncidentWithoutOutage(
        round(incident.began, 1),
        ended,
        bounded(incident.summary),
        cut_off=cut_off,
        at_least=incident.at_least,
        **costs,
    )
    return facts if facts.harm and not outages else None


def _outage(outage: OutageSnapshot) -> OutageReport:
    return OutageReport(
        outage.server,
        round(outage.began, 1),
        outage.ended and round(outage.ended, 1),
        outage.cause or "",
        outage.ending or "",
        outage.planned,
        outage.closed,
        outage.freed_in and round(max(outage.freed_in, 0), 1),
        outage.rescued,
        outage.lost,
    )


class _Candidate(NamedTuple):
    """An outage that competes for a place in the report. The greater ``cost`` wins."""

    cost: tuple[float, ...]
    incident: int
    outage: OutageReport


def _candidates(incidents: Sequence[IncidentFacts]) -> Iterable[_Candidate]:
    for number, incident in enumerate(incidents):
        worst = worst_moment(incident.outages).began
        for outage in incident.outages:
            # What the incident cost beyond its outages is charged to those of its worst moment.
            is_of_the_worst = outage.began <= worst <= (outage.ended or math.inf)
            harm = outage.lost + (incident.harm if is_of_the_worst else 0)
            yield _Candidate((harm, outage.closed, outage.rescued, outage.began), number, outage)


class Listing(NamedTuple):
    """The fields of a report that list incidents."""

    past: tuple[IncidentFacts, ...]
    without_outage: tuple[IncidentWithoutOutage, ...]
    complete_since: float
    complete_earlier: tuple[Stretch, ...]


def listing(incidents: Sequence[Facts], watched: Sequence[Stretch]) -> Listing:
    """``incidents`` are newest first. They are all that happened in the ``watched`` stretches of time."""
    with_outages = [incident for incident in incidents if isinstance(incident, IncidentFacts)]
    by_age = sorted(_candidates(with_outages), key=lambda candidate: -candidate.outage.began)
    ranked = [*by_age[:_NEWEST_KEPT], *sorted(by_age[_NEWEST_KEPT:], key=lambda c: c.cost, reverse=True)]
    # Those that still last come before all others.
    ranked.sort(key=lambda candidate: candidate.outage.ended is not None)
    kept: dict[int, list[OutageReport]] = {}
    for candidate in sorted(ranked[:MOST_OUTAGES], key=lambda c: (c.incident, -c.outage.began)):
        kept.setdefault(candidate.incident, []).append(candidate.outage)

    others = [incident for incident in incidents if isinstance(incident, IncidentWithoutOutage)]
    others.sort(key=lambda incident: -incident.harm)

    left_out: list[OutageReport | IncidentWithoutOutage] = [c.outage for c in ranked[MOST_OUTAGES:]]
    left_out += others[MOST_WITHOUT_OUTAGE:]
    # Other nodes may date the same outage a little earlier or later.
    gaps = [(gone.began - APART, (gone.ended or gone.began) + APART) for gone in left_out]
    *earlier, (complete_since, _) = _without(watched, gaps)
    longest = sorted(earlier, key=lambda stretch: stretch[0] - stretch[1])[:MOST_STRETCHES]
    return Listing(
        past=tuple(replace(with_outages[number], outages=tuple(own)) for number, own in kept.items()),
        without_outage=tuple(others[:MOST_WITHOUT_OUTAGE]),
        complete_since=round(complete_since, 1),
        complete_earlier=tuple((round(since, 1), round(until, 1)) for since, until in sorted(longest)),
    )


def _without(stretches: Sequence[Stretch], gaps: Iterable[Stretch]) -> list[Stretch]:
    """The time that is in one of the ``stretches`` and in none of the ``gaps``. The last has no end."""
    ends = [-math.inf, *(until for _, until in stretches[:-1])]
    breaks = [(end, since) for end, (since, _) in zip(ends, stretches, strict=True)]
    left, reached = [], -math.inf
    for since, until in sorted([*gaps, *(gap for gap in breaks if gap[1] - gap[0] > _SHORT_BREAK)]):
        if since > reached:
            left.append((reached, since))
        reached = max(reached, until)
    return [*left, (reached, math.inf)]


def _shortened(day: Tally) -> Tally:
    """The servers that cost least lose their own rows, and their connections join those of no one server."""
    if len(day.servers) <= _MOST_SERVERS_A_DAY:
        return day
    ranked = sorted(day.servers, key=lambda s: (not s.server, -sum(s.endings[1:]), -s.down, -s.endings[0]))
    named, rest = ranked[: _MOST_SERVERS_A_DAY - 1], ranked[_MOST_SERVERS_A_DAY - 1 :]
    others = ServerTally("", astuple(sum_of_endings(server.endings for server in rest)))
    return replace(day, servers=(*named, others))


class NodePast:
    """Keeps the past ready, since a report is drawn up twice a second and a history may be long."""

    def __init__(
        self, reader: Callable[[], PoolReader], history: History, digest: Digest, wall: WallClock
    ) -> None:
        self._reader = reader
        self._history = history
        self._digest = digest
        self._wall = wall
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._has_stored_history = self._digest.problem is None
        # By id, each with its end.
        self._incidents: dict[int, tuple[float, Facts]] = {}
        # The oldest incident that has been fetched, while there may be older ones to fetch.
        self._fetched_back_to: IncidentSnapshot | None = None
        self._listing: Listing | None = None
        self._watched: list[Stretch] = []
        # By the midnight at which each begins.
        self._days: dict[int, Tally] = {}
        self._refreshed_at = self._wall.now()
        self._last_event: int | None = None

    def added_to(self, report: Report) -> Report:
        if self._has_stored_history != (self._digest.problem is None):
            self._start_afresh()
        now = self._wall.now()
        is_fresh = (
            self._history.last_id == self._last_event and 0 <= now - self._refreshed_at < _REFRESH_EVERY
        )
        changed_since = math.inf if is_fresh else min(self._refreshed_at, now) - _LATE_COUNTS
        if not is_fresh:
            self._refreshed_at, self._last_event = now, self._history.last_id
        if self._listing is None or self._fetched_back_to or not is_fresh:
            self._listing = self._list(now, changed_since)
        self._count_days(now, changed_since)
        days = tuple(day for _, day in sorted(self._days.items()) if day.known or day.servers)
        return replace(report, days=days, **self._listing._asdict())

    def _list(self, now: float, changed_since: float) -> Listing:
        # A whole day goes at once, since each move of this horizon is a change of the report.
        horizon = (now - OUTAGES_KEPT_FOR) // DAY * DAY
        reader, before = self._reader(), dict(self._incidents)
        fetched = reader.incidents(MOST_INCIDENTS, changed_since) if changed_since < math.inf else []
        if self._listing is None or self._fetched_back_to:
            below = self._fetched_back_to.id if self._fetched_back_to else None
            step = reader.incidents(_INCIDENTS_A_STEP, horizon, before=below)
            self._fetched_back_to = step[-1] if len(step) == _INCIDENTS_A_STEP else None
            fetched += step
        for incident in fetched:
            self._incidents.pop(incident.id, None)
            if facts := facts_of(incident):
                self._incidents[incident.id] = incident.ended or math.inf, facts
        held = [(key, entry) for key, entry in sorted(self._incidents.items()) if entry[0] >= horizon]
        self._incidents = dict(held[-MOST_INCIDENTS:])

        watched = self._stretches_watched(horizon)
        if self._listing and (self._incidents, watched) == (before, self._watched):
            return self._listing
        self._watched = watched
        return listing([facts for _, facts in reversed(self._incidents.values())], watched)

    def _stretches_watched(self, horizon: float) -> list[Stretch]:
        """When lbservice ran, as far back as all of its incidents are held here."""
        *earlier, (started, _) = self._history.runs
        since = max(horizon, self._digest.known_since if self._has_stored_history else started)
        if self._fetched_back_to:
            since = max(since, self._fetched_back_to.began)
        all_incidents = self._digest.of(self._reader().name).tracker.incidents
        if len(all_incidents) == MOST_INCIDENTS:
            since = max(since, all_incidents[0].began)
        runs = [*earlier, (round(started, 1), math.inf)]
        return [(max(began, since), ended) for began, ended in runs if ended > since]

    def _count_days(self, now: float, changed_since: float) -> None:
        today, first_run = int(now // DAY * DAY), self._history.runs[0][0]
        wanted = [day for day in range(today, today - (USUAL_DAYS + 1) * DAY, -DAY) if day + DAY > first_run]
        self._days = {day: self._days[day] for day in wanted if day in self._days}
        due = [day for day in wanted if day not in self._days or day + DAY > changed_since]
        for day in due[:_DAYS_A_STEP]:
            self._days[day] = _shortened(tally_of(self._reader().period(day, day + DAY), now))
