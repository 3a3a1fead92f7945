"""The history: the store's events, joined with those that are not written yet."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from lbservice.base.bounded import put_newest
from lbservice.base.clock import WallClock
from lbservice.registry import Event, Kind
from lbservice.store.query import Query
from lbservice.store.records import Record
from lbservice.store.store import Store

_IN_MEMORY = 2000
_MOST_PACED = 10_000
_COMES_IN_STEPS = (Kind.CLOSED, Kind.GAVE_UP, Kind.REFUSED)
# In a flood that lasts, the proxy reports its counts only every half minute.
_LONGEST_GAP = 40.0

# The pool, the server, the kind of event and its reason.
_Series = tuple[str, str, Kind, str]


class _Step(NamedTuple):
    """Its times are monotonic."""

    began: float
    at: float
    record: Record


class Page(NamedTuple):
    """Newest first. ``more`` says whether events lie beyond it, in the direction of the query."""

    records: list[Record]
    more: bool


class History:
    """A read that cannot be done raises Unavailable. It never answers with a part."""

    def __init__(self, store: Store, wall: WallClock) -> None:
        self._store = store
        self._wall = wall
        # The latest step of each paced closing, and of each run of give-ups or refusals.
        self._steps: dict[_Series, _Step] = {}
        self._newest: deque[Record] = deque(maxlen=_IN_MEMORY)
        self.listeners: set[Callable[[Record], None]] = set()

    @property
    def last_id(self) -> int:
        return self._store.last_id

    @property
    def runs(self) -> list[tuple[float, float]]:
        """When the service was running, oldest first. The last one ends now."""
        return self._store.runs

    def add(self, pool: str, event: Event, drained: bool = False, **facts: Any) -> None:
        """``facts`` are further fields of the Record."""
        server, reason = str(event.server or ""), str(event.reason)
        series = pool, server, event.kind, reason
        began, step = self._place_in_series(series, event)
        record = self.note(
            self._wall.at(event.at),
            pool,
            server,
            event.kind.value,
            reason,
            event.detail,
            previous=event.previous.name if event.previous else None,
            state=event.state.name if event.state else None,
            closed=event.count,
            of_pods=event.of_pods or None,
            ending=event.ending and event.ending.value,
            actor=event.actor,
            cause=event.cause and event.cause.value,
            began=None if began is None else self._wall.at(began),
            target=event.to and str(event.to),
            drained=drained if drained or event.kind in (Kind.ADDED, Kind.DRAIN, Kind.UNDRAIN) else None,
            total=step and (step.total or step.closed or 0) + (event.count or 0),
            replaces=step and step.id,
            **facts,
        )
        if began is not None and event.kind in _COMES_IN_STEPS:
            put_newest(self._steps, series, _Step(began, event.at, record), _MOST_PACED)

    def _place_in_series(self, series: _Series, event: Event) -> tuple[float | None, Record | None]:
        """When the event began, and the step before it, if it continues a series that is shown as one row."""
        last, began = self._steps.get(series), event.began
        if event.kind is Kind.GAVE_UP or (event.kind is Kind.REFUSED and event.reason != "limit"):
            began = last.began if last and event.at - last.at < _LONGEST_GAP else event.at
        return began, last.record if last and last.began == began else None

    def note(self, time: float, *fields: Any, **more: Any) -> Record:
        """Takes the fields of a Record, after its id."""
        # Drawn from the time, so that an id is not used again after a crash or a lost store.
        record = Record(max(self.last_id + 1, int(time * 1000)), time, *fields, **{"watched": True, **more})
        self._newest.append(record)
        self._store.append(record)
        for listener in list(self.listeners):
            listener(record)
        return record

    async def page(self, query: Query) -> Page:
        unwritten = self._store.unwritten
        # Each unwritten step of a paced closing may hide one stored record.
        spare = 1 + sum(record.replaces is not None for record in unwritten)
        stored = await self._store.read(lambda db: db.history(replace(query, limit=query.limit + spare)))
        return _page(query, stored, unwritten)

    def page_from_memory(self, query: Query) -> Page:
        """The little that can be shown while the store cannot be read."""
        return _page(query, [], list(self._newest))

    async def after(self, last_seen: int, limit: int) -> list[Record]:
        """Oldest first, with every step of a paced closing."""
        if self._newest and self._newest[0].id <= last_seen:
            return [record for record in self._newest if record.id > last_seen][:limit]
        unwritten = self._store.unwritten
        stored = await self._store.read(lambda db: db.after(last_seen, limit))
        return _merged(stored, (record for record in unwritten if record.id > last_seen))[:limit]


def _page(query: Query, stored: list[Record], fresh: list[Record]) -> Page:
    """A paced closing is shown as its latest step, with the total as its count."""
    replaced = {record.replaces for record in fresh}
    found = [r for r in _merged(stored, filter(query.matches, fresh)) if r.id not in replaced]
    nearest = found[-query.limit :] if query.after is None else found[: query.limit]
    records = [replace(r, closed=r.total) if r.total else r for r in reversed(nearest)]
    return Page(records, len(found) > query.limit)


def _merged(stored: Iterable[Record], fresh: Iterable[Record]) -> list[Record]:
    by_id = {record.id: record for source in (stored, fresh) for record in source}
    return [by_id[number] for number in sorted(by_id)]
