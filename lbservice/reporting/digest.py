"""Timelines and incidents, worked out from the whole history once and then kept up to date in memory.

So a page costs the same with 100,000 events as with ten, and works while the store's disk does not.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from itertools import islice

from twisted.internet.defer import Deferred

from lbservice.base.clock import Clock, sleep
from lbservice.base.errors import Unavailable
from lbservice.registry import Kind
from lbservice.reporting.incidents import IncidentTracker
from lbservice.reporting.period import EndingsLog, Period, add_up
from lbservice.reporting.snapshot import IncidentSnapshot
from lbservice.reporting.story import tell
from lbservice.reporting.timeline import Timeline
from lbservice.store.database import MAX_EVENTS
from lbservice.store.history import History
from lbservice.store.records import NoteKind, Record

# A batch takes a few milliseconds, and traffic runs between two of them.
_BATCH = 500
_RETRY = 1.0
_POLL = 0.05
_RETELL_EVERY = 0.5
_READING = "the earlier history is still being read"


class PoolDigest:
    def __init__(self) -> None:
        self.timelines: dict[str, Timeline] = {}
        self.tracker = IncidentTracker()
        self.endings = EndingsLog()
        # When each server was last drilled.
        self.drills: dict[str, float] = {}
        self.kinds: set[str] = set()
        self.last_closing: Record | None = None
        self._news: IncidentSnapshot | None = None
        self._news_is_fresh_until = -math.inf

    def add(self, record: Record) -> None:
        self.tracker.add(record)
        self.endings.add(record)
        self.kinds.add(record.kind)
        if record.kind == NoteKind.DRILL:
            self.drills[record.server] = record.time
        if record.kind == Kind.CLOSED:
            self.last_closing = record
        self._news_is_fresh_until = -math.inf

    def incidents(
        self,
        now: float,
        limit: int,
        before: int | None = None,
        since: float = -math.inf,
        until: float = math.inf,
        server: str | None = None,
    ) -> list[IncidentSnapshot]:
        """Newest first: those that were under way at some time from ``since`` to ``until``."""
        chosen = (
            incident
            for incident in reversed(self.tracker.incidents)
            if (before is None or incident.first.id < before)
            and incident.began < until
            and since <= (incident.ended or math.inf)
            and (server is None or server in incident.servers)
        )
        return [tell(incident, now) for incident in islice(chosen, limit)]

    def news(self, now: float) -> IncidentSnapshot | None:
        """The latest incident that was not planned. Every snapshot asks, and it may have 2,000 outages."""
        if now >= self._news_is_fresh_until:
            incident = next((i for i in reversed(self.tracker.incidents) if not i.planned), None)
            self._news = tell(incident, now) if incident else None
            # A cut-off grows longer, and an outage ceases to be a drill, with no event.
            is_changing = incident and incident.ended is None and (incident.cut_since or self._news_has_drill)
            self._news_is_fresh_until = now + _RETELL_EVERY if is_changing else math.inf
        return self._news

    @property
    def _news_has_drill(self) -> bool:
        return self._news is not None and any(outage.drill for outage in self._news.outages)


class _Totals:
    """What follows from a run of events, oldest first."""

    def __init__(self) -> None:
        self.pools: dict[str, PoolDigest] = defaultdict(PoolDigest)
        self.known_since = 0.0
        # Whose each mark is, oldest first, so that no more are kept than the store keeps events.
        self._marks: deque[Timeline] = deque()

    def add(self, record: Record) -> None:
        self.known_since = self.known_since or record.time
        pool = self.pools[record.pool]
        pool.add(record)
        if not record.server:
            return
        timeline = pool.timelines.get(record.server)
        if timeline is None:
            timeline = pool.timelines[record.server] = Timeline()
        if timeline.add(record):
            self._marks.append(timeline)
        if len(self._marks) > MAX_EVENTS + _BATCH:
            self._forget_some()

    def _forget_some(self) -> None:
        for _ in range(_BATCH):
            self.known_since = self._marks.popleft().forget_oldest()
        for pool in self.pools.values():
            pool.timelines = {server: timeline for server, timeline in pool.timelines.items() if timeline}


class Digest:
    """Until the stored events have been read, it knows only those of this run, and ``problem`` says why."""

    def __init__(self, clock: Clock, history: History) -> None:
        self._clock = clock
        self._history = history
        self._totals = _Totals()
        self.problem: str | None = _READING
        history.listeners.add(lambda record: self._totals.add(record))
        clock.callLater(_POLL, lambda: Deferred.fromCoroutine(self._read_stored()))

    @property
    def known_since(self) -> float:
        return self._totals.known_since

    def of(self, pool: str) -> PoolDigest:
        return self._totals.pools[pool]

    def period(self, pool: str, since: float, until: float, finished: Mapping[str, int]) -> Period:
        runs, digest = self._history.runs, self.of(pool)
        now = runs[-1][1]
        return add_up(since, until, now, digest.endings, digest.tracker, finished, runs, self.known_since)

    async def wait(self, patience: float) -> str | None:
        """Gives the first reading that long to finish. Returns ``problem``."""
        deadline = self._clock.seconds() + patience
        while self.problem is _READING and self._clock.seconds() < deadline:
            await sleep(self._clock, _POLL)
        return self.problem

    async def _read_stored(self) -> None:
        totals, last_seen = _Totals(), -1
        while True:
            newest = self._history.last_id
            try:
                records = await self._history.after(last_seen, _BATCH)
            except Unavailable as error:
                self.problem = str(error)
                await sleep(self._clock, _RETRY)
                continue
            for record in records:
                totals.add(record)
                last_seen = record.id
            if len(records) < _BATCH and newest == self._history.last_id:
                self._totals, self.problem = totals, None
                return
