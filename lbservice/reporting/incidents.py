"""Works out a pool's outages and incidents from its events. docs/history.md gives the rules in words."""

import math
from collections import deque
from itertools import islice

from msgspec.structs import replace

from lbservice.base.bounded import put_newest
from lbservice.base.endings import WHILE_STALLED, ConnectionEnding
from lbservice.base.outcome import Outcome
from lbservice.base.whereabouts import Whereabouts
from lbservice.registry import GOOD_STATES, Kind, Reason, State
from lbservice.reporting.outages import OF_A_SERVER, Crash, Incident, Outage, is_first_sight
from lbservice.reporting.snapshot import OutageEnding
from lbservice.store.records import CRASHED, NoteKind, ReachKind, Record, RunKind, ending_of

MOST_INCIDENTS = 2000
_MOST_SERVERS = 10_000
# Beyond this many outages or crashes, a repeat begins another incident.
_CROWDED = 20
# A failure joins an open incident in which something happened this recently. So a server that stays dead
# for weeks does not turn all later trouble into one incident.
_JOIN_OPEN = 300.0
# Counts are recorded up to a second late, and clients can notice trouble before the checks do.
_JOIN_COUNTS = 10.0
_COUNTS_SLACK = 2.0
# In a flood that lasts, the proxy reports its counts only every half minute.
_JOIN_FLOOD = 40.0
# A shorter stall of lbservice itself is an incident only if clients gave up during it.
_LONG_STALL = 5.0

_GOOD = {state.name for state in GOOD_STATES}
_NOT_BACK = (State.FAILED.name, State.RECOVERING.name)
_ENDINGS: dict[str, OutageEnding] = {
    Whereabouts.FOUND: OutageEnding.BACK,
    Whereabouts.REPLACED: OutageEnding.REPLACED,
    Whereabouts.FORGOTTEN: OutageEnding.FORGOTTEN,
    NoteKind.LEFT_DNS: OutageEnding.REMOVED,
}


def _ending_in(record: Record) -> OutageEnding | None:
    """How this event ends its server's outage, if it does."""
    kind, state = record.kind, record.state
    # A name stays good while one of its addresses fails, so a move between good states says nothing of that.
    if kind == Kind.TRANSITION and state in _GOOD and record.previous not in _GOOD:
        return OutageEnding.BACK
    # A return has a cause if another of the name's addresses is still failing.
    if kind == Kind.RETURN and state not in _NOT_BACK and not record.cause:
        return OutageEnding.BACK
    if kind in (Kind.REMOVED, Kind.TRANSITION) and record.expected is False:
        return OutageEnding.REMOVED
    if kind in (Kind.REMOVED, Kind.ADDED) and not record.expected:
        # The first release marked a restart only by adding its servers again.
        return OutageEnding.REMOVED if kind == Kind.REMOVED else OutageEnding.INTERRUPTED
    return _ENDINGS.get(kind)


class IncidentTracker:
    def __init__(self) -> None:
        self.incidents: deque[Incident] = deque(maxlen=MOST_INCIDENTS)
        # Each server's latest outage, and those of them that the last stop interrupted.
        self._outages: dict[str, Outage] = {}
        self._interrupted: dict[str, Outage] = {}
        self._cut_off: Incident | None = None
        self._crashed: Incident | None = None
        self._started = 0.0
        # The latest counts of clients that gave up, which belong to no incident so far.
        self._quitters: deque[Record] = deque(maxlen=64)
        self._drill: Record | None = None
        # The latest stall, and its incident once it has one.
        self._stall: Record | None = None
        self._stalled: Incident | None = None

    def add(self, record: Record) -> None:
        kind = record.kind
        if record.server in self._interrupted:
            self._resume(record)
        has_fallen = kind == Kind.OUTAGE or (kind == Kind.TRANSITION and record.state == State.FAILED.name)
        joins_failed = kind == Kind.ADDED and record.cause and not self._is_out(record.server)
        if (has_fallen or joins_failed or kind == Kind.RETURN) and record.cause == Outcome.DECLINED:
            self._turn_passive(record)
        elif has_fallen or joins_failed:
            self._fail(record)
        elif kind in (*OF_A_SERVER, Kind.REFUSED):
            self._count(record)
        elif kind == Kind.GAVE_UP:
            self._note_quitters(record)
        elif kind == Kind.CLOSED:
            self._close(record)
        elif kind == NoteKind.DRILL:
            self._drill = record
        elif kind == Kind.STAMPEDE and self.incidents and self.incidents[-1].open_outages:
            self.incidents[-1].stampede = True
        elif not record.server:
            self._follow_pool(record)
        elif (outage := self._outages.get(record.server)) and not outage.ending:
            if kind == Kind.CAUSE:
                outage.note_cause(record)
            elif ending := _ending_in(record):
                self._end(outage, ending, record)

    # Outages

    def _is_out(self, server: str) -> bool:
        return server in self._outages and not self._outages[server].ending

    def _fail(self, record: Record) -> None:
        outage = earlier = self._outages.pop(record.server, None)
        if outage and not outage.ending:
            outage.falls += not is_first_sight(record)
            outage.note_cause(record)
            assert outage.incident
            outage.incident.latest = record.time
        elif record.expected is False:
            outage = Outage([record], ending=OutageEnding.REMOVED, ended=record.time)
        else:
            outage = Outage([record])
            outage.drill_until = self._end_of_drill(outage)
            incident = self._recent(record, outage.began, 0.0)
            if incident and earlier and earlier.incident is incident and len(incident.outages) >= _CROWDED:
                incident = None
            self._enter(outage, incident or self._begin(record), record)
        self._remember(outage)

    def _turn_passive(self, record: Record) -> None:
        """That is no outage. It joins an incident only if the server had clients, who must then move."""
        if self._is_out(record.server):
            self._end(self._outages[record.server], OutageEnding.BACK, record)
        else:
            self._remember(Outage([record], ending=OutageEnding.BACK, ended=record.time))

    def _remember(self, outage: Outage) -> None:
        put_newest(self._outages, outage.fall.server, outage, _MOST_SERVERS)

    def _end_of_drill(self, outage: Outage) -> float | None:
        if (drill := self._drill) and drill.server == outage.fall.server:
            end = drill.time + (drill.seconds or 0)
            # The check that first meets the drill may have begun just before it.
            if drill.time - _COUNTS_SLACK <= outage.began <= end:
                return end
        return None

    def _enter(self, outage: Outage, incident: Incident, record: Record) -> Incident:
        outage.incident = incident
        incident.outages.append(outage)
        incident.open_outages += not outage.ending
        incident.began, incident.latest = min(incident.began, outage.began), record.time
        for kind in OF_A_SERVER:
            if series := incident.series.get(key := (kind, record.server, "")):
                claimed = sum(r.closed or 0 for r in series.latest if r.time > outage.began - _COUNTS_SLACK)
                outage.counts[kind] += claimed
                series.count -= claimed
                series.latest.clear()
                if not series.count:
                    del incident.series[key]
        self._claim_quitters(incident, outage.last_worked or outage.began, record.server)
        return incident

    def _end(self, outage: Outage, ending: OutageEnding, record: Record) -> None:
        outage.ending, outage.ended = ending, record.time
        outage.has_left_dns = record.kind == NoteKind.LEFT_DNS
        outage.last_failed = record.other_result or outage.last_failed
        incident = outage.incident
        assert incident
        incident.open_outages -= 1
        incident.latest = incident.settled = record.time

    def _resume(self, record: Record) -> None:
        """After a start, an outage goes on if its server is yet to be checked, or fails at first sight."""
        falls = record.kind == Kind.OUTAGE
        if record.kind == Whereabouts.MISSING or record.state == State.UNCHECKED.name or falls:
            outage = self._interrupted.pop(record.server)
            assert outage.incident and outage.ended
            if not falls or is_first_sight(record):
                outage.unwatched += max(self._started - outage.ended, 0)
                outage.last_failed, outage.ending, outage.ended = outage.ended, None, None
                outage.incident.open_outages += 1
                outage.incident.latest = record.time

    # Connections

    def _count(self, record: Record) -> None:
        if record.kind in OF_A_SERVER and self._charge(record, record.kind == Kind.LOST):
            return
        incident = self._current(record)
        incident.count_apart(record)
        incident.latest = record.time
        if not (incident.outages or incident.cuts):
            incident.settled = record.time

    def _note_quitters(self, record: Record) -> None:
        """Any client may give up on a sound server, so that begins no incident, and prolongs none."""
        outage, stall = self._outages.get(record.server), self._stall
        if record.reason == WHILE_STALLED and stall and record.time < stall.time + _JOIN_FLOOD:
            incident: Incident | None = self._incident_of_stall(stall)
        elif outage and (outage.ended or math.inf) + _COUNTS_SLACK > record.time:
            incident = self._cut_off or outage.incident
        else:
            incident = self._cut_off or self._recent(record, record.time, _COUNTS_SLACK)
            if incident and not self._cut_off and record.server not in ("", *incident.servers):
                incident = None
        if incident:
            incident.count_apart(record)
        else:
            self._quitters.append(record)

    def _claim_quitters(self, incident: Incident, since: float, server: str) -> None:
        """Those that left before the checks had found the failure."""
        for record in [r for r in self._quitters if r.time > since and r.server in ("", server)]:
            self._quitters.remove(record)
            incident.count_apart(record)

    def _close(self, record: Record) -> None:
        ending, count = ending_of(record), record.closed or 0
        if ending is ConnectionEnding.LOST:
            self._count(replace(record, kind=Kind.LOST))
        elif ending is ConnectionEnding.MOVED and self._count_moved(record):
            return
        elif incident := self._newest_open():
            if ending is ConnectionEnding.STOPPED:
                incident.stopped += count
                incident.stopped_at = incident.stopped_at or record.time
            else:
                incident.had_other_closings = True

    def _count_moved(self, record: Record) -> bool:
        """Returns whether trouble moved them, and not only an operator's order."""
        outage, for_failure = self._outages.get(record.server), record.reason == Reason.FAILURE
        if outage and (for_failure or not outage.ending) and self._charge(record, for_failure):
            outage.freed_at = record.time
            return True
        incident = self._recent(record, record.time, _COUNTS_SLACK)
        if incident and record.reason == Reason.AUTOMATIC_FAILBACK:
            incident.moved_back += record.closed or 0
            incident.of_pods[record.kind] += record.of_pods or 0
            return True
        return False

    def _charge(self, record: Record, shows_failure: bool) -> bool:
        """Adds a count to its server's outage, if it has one. A server that was given up may still fail."""
        outage = self._outages.get(record.server)
        if outage is None:
            return False
        is_over = outage.ended is not None and record.time > outage.ended + _COUNTS_SLACK
        if is_over and not (shows_failure and outage.ending is not OutageEnding.BACK):
            return False
        incident = outage.incident or self._enter(outage, self._current(record), record)
        outage.counts[record.kind] += record.closed or 0
        incident.of_pods[record.kind] += record.of_pods or 0
        incident.latest = record.time
        if outage.ending and outage.ending is not OutageEnding.BACK:
            incident.settled = record.time
        return True

    # The whole pool

    def _follow_pool(self, record: Record) -> None:
        if record.kind == ReachKind.CUT_OFF:
            began = record.began or record.time
            incident = self._cut_off = self._recent(record, began, 0.0) or self._begin(record)
            incident.began, incident.latest = min(incident.began, began), record.time
            incident.first_cut = incident.first_cut or record
            if not incident.cut_since:
                incident.cuts.append((began, None))
        elif record.kind == NoteKind.STALL:
            self._stall, self._stalled = record, None
            if (record.seconds or 0) >= _LONG_STALL:
                self._incident_of_stall(record)
        elif record.kind in (ReachKind.RESTORED, RunKind.HANDOVER):
            # The new process records a cut-off afresh.
            self._end_cut_off(record)
        elif record.kind in (RunKind.START, RunKind.STOP):
            self._interrupt(record)

    def _end_cut_off(self, record: Record) -> None:
        if (incident := self._cut_off) and incident.cut_since:
            incident.cuts[-1] = (incident.cut_since, max(record.time, incident.cut_since))
            incident.was_cut_off_at_stop |= record.kind == RunKind.STOP
            incident.latest = incident.settled = record.time
            self._cut_off = None

    def _incident_of_stall(self, stall: Record) -> Incident:
        if self._stalled is None:
            began = stall.time - (stall.seconds or 0)
            incident = self._stalled = self._recent(stall, began, 0.0) or self._begin(stall)
            incident.first_stall = incident.first_stall or stall
            incident.stalled += stall.seconds or 0
            incident.began = min(incident.began, began)
            incident.latest, incident.settled = (
                max(incident.latest, stall.time),
                max(incident.settled, stall.time),
            )
        return self._stalled

    def _interrupt(self, record: Record) -> None:
        if record.kind == RunKind.STOP:
            self._interrupted = {}
        else:
            self._started = record.time
        if record.reason == CRASHED:
            incident = self._recent(record, record.time, 0.0)
            if incident is None or len(incident.crashes) >= _CROWDED:
                incident = self._begin(record)
            incident.crashes.append(Crash(record))
            incident.latest = incident.settled = record.time
            self._crashed = incident
        elif incident := self._crashed:
            incident.crashes[-1].restarted = incident.latest = incident.settled = record.time
            self._crashed = None
        self._end_cut_off(record)
        for server, outage in self._outages.items():
            if not outage.ending:
                self._end(outage, OutageEnding.INTERRUPTED, record)
                if outage.fall.watched:
                    self._interrupted[server] = outage

    def _recent(self, record: Record, began: float, slack: float) -> Incident | None:
        """The incident to which this event belongs, if any. What it tells of ``began`` then."""
        newest = self.incidents[-1] if self.incidents else None
        if newest is None:
            return None
        if newest.ended is None:
            reach = newest.latest + _JOIN_OPEN
        elif newest.cuts and record.kind in (Kind.REFUSED, Kind.GAVE_UP):
            # A dial that began in the cut-off may take its whole timeout to end.
            reach = newest.settled + _JOIN_COUNTS
        elif newest.outages:
            reach = newest.settled + slack
        else:
            is_flood = record.kind == Kind.REFUSED and newest.latest - newest.began > _JOIN_COUNTS
            reach = newest.latest + (_JOIN_FLOOD if is_flood else _JOIN_COUNTS)
        # Otherwise the clock has been set back.
        in_order = record.time >= newest.latest - _COUNTS_SLACK
        return newest if in_order and began < reach else self._cut_off

    def _newest_open(self) -> Incident | None:
        """Only the latest few are looked at, since every closing in a long history asks."""
        return next((i for i in islice(reversed(self.incidents), _CROWDED) if i.ended is None), None)

    def _current(self, record: Record) -> Incident:
        return self._recent(record, record.time, _COUNTS_SLACK) or self._begin(record)

    def _begin(self, record: Record) -> Incident:
        self.incidents.append(Incident(record, record.time, record.time, record.time))
        return self.incidents[-1]
