"""The history: the store's events, joined with the newest ones from memory."""

import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable

from lbservice.base.clock import WallClock
from lbservice.registry.events import Event, Kind
from lbservice.store.records import Record
from lbservice.store.store import Store

_IN_MEMORY = 5000
_STATE_KINDS = (Kind.ADDED, Kind.REMOVED, Kind.TRANSITION)


class History:
    def __init__(self, store: Store, wall: WallClock) -> None:
        self._store = store
        self._wall = wall
        self._newest: deque[Record] = deque(maxlen=_IN_MEMORY)
        self.last_id = store.last_id
        self.last_closings: dict[str, Record] = {}
        self.listeners: set[Callable[[Record], None]] = set()

    @property
    def runs(self) -> list[tuple[float, float]]:
        """When the service was running, oldest first. The last one ends now."""
        return self._store.runs

    def add(self, pool: str, event: Event) -> None:
        when = self._wall.at(event.at)
        # Drawn from the time, so that an id is not used again after a crash or a lost store.
        self.last_id = max(self.last_id + 1, int(when * 1000))
        record = Record(
            self.last_id,
            when,
            pool,
            str(event.server or ""),
            str(event.kind),
            str(event.reason),
            event.detail,
            event.previous.name if event.previous else None,
            event.state.name if event.state else None,
            event.count,
            event.actor,
        )
        self._newest.append(record)
        if event.kind is Kind.CLOSED:
            self.last_closings[pool] = record
        self._store.append(record)
        for listener in list(self.listeners):
            listener(record)

    async def page(
        self, pool: str, server: str, limit: int, before: int | None = None, kind: str | None = None
    ) -> tuple[list[Record], int | None]:
        """Newest first, and the ``before`` of the next page."""
        below = sys.maxsize if before is None else before
        stored = await self._store.read(lambda db: db.history(pool, server, below, limit + 1, kind))
        fresh = (
            r
            for r in self._newest
            if r.server == server and r.pool == pool and r.id < below and kind in (None, r.kind)
        )
        records = _merged(stored, fresh)[::-1]
        return records[:limit], records[limit - 1].id if len(records) > limit else None

    async def after(self, last_seen: int, limit: int) -> list[Record]:
        """Oldest first."""
        stored = await self._store.read(lambda db: db.after(last_seen, limit))
        return _merged(stored, (r for r in self._newest if r.id > last_seen))[:limit]

    async def changes(
        self, pool: str, servers: Collection[str], since: float, limit: int
    ) -> dict[str, list[Record]]:
        """For each server, oldest first, the events that set its state from ``since`` on."""
        stored = await self._store.read(lambda db: db.recent(pool, servers, since, limit))
        found: dict[str, list[Record]] = {server: [] for server in servers}
        fresh = (r for r in self._newest if r.pool == pool and r.server in found and r.kind in _STATE_KINDS)
        for record in _merged(stored, fresh):
            found[record.server].append(record)
        return {server: records[-limit:] for server, records in found.items()}


def _merged(stored: Iterable[Record], fresh: Iterable[Record]) -> list[Record]:
    by_id = {record.id: record for source in (stored, fresh) for record in source}
    return [by_id[number] for number in sorted(by_id)]
