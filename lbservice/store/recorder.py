"""Records a pool's events. A start or a stop is recorded for the pool, and for each of its servers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from lbservice.base.clock import WallClock
from lbservice.registry import Event, Kind
from lbservice.store.history import History
from lbservice.store.records import CRASHED, RunKind, SavedRun
from lbservice.store.store import Store


@dataclass(frozen=True, slots=True)
class Handover:
    """How a pool came from the process before, and how many connections it kept."""

    detail: str
    connections: int


class Recorder:
    """Saves who is in the pool, so that the next run can tell a restart from a change of the list."""

    def __init__(self, pool: str, history: History, store: Store, wall: WallClock) -> None:
        self._pool = pool
        self._history = history
        self._store = store
        self._wall = wall
        self._last_run = msgspec.convert(store.saved(pool, "run") or {}, SavedRun)
        self._members = self._last_run.servers
        # The last run's servers, until this run's are known.
        self._awaited = set(self._members)
        self._start = (RunKind.START, "", "")

    def start(self, detail: str, handover: Handover | None, connections: Callable[[], int]) -> None:
        self._store.open_connections[self._pool] = connections
        if handover:
            self._start = (RunKind.HANDOVER, "the service was handed over", handover.detail)
        else:
            self._start = (RunKind.START, "lbservice began to run the pool", detail)
            for began, ended in self._store.runs[-2:-1]:
                if began == self._last_run.running_since:
                    self._note_stop(ended, CRASHED, self._store.last_census.get(self._pool))
        kept = handover.connections if handover else None
        self._history.note(self._wall.now(), self._pool, "", *self._start, closed=kept)

    def note_event(self, event: Event, other_result: float | None = None, **facts: Any) -> None:
        if not (event.kind is Kind.ADDED and str(event.server) in self._awaited):
            self._history.add(self._pool, event, other_result=self._at(other_result), **facts)

    def note(
        self,
        server: str,
        kind: str,
        reason: str,
        began: float | None = None,
        other_result: float | None = None,
        **facts: Any,
    ) -> None:
        """For what is no event of the registry's. The times are monotonic."""
        facts |= {"began": self._at(began), "other_result": self._at(other_result)}
        self._history.note(self._wall.now(), self._pool, server, kind, reason, "", **facts)

    def _at(self, moment: float | None) -> float | None:
        return None if moment is None else self._wall.at(moment)

    def note_members(self, members: Mapping[str, tuple[str, bool]]) -> None:
        """Each server's state, and whether it is drained."""
        now, note = self._wall.now(), self._history.note
        for server in self._members if self._awaited else ():
            if server in members:
                note(
                    now,
                    self._pool,
                    server,
                    *self._start,
                    state=members[server][0],
                    drained=members[server][1],
                )
            else:
                note(now, self._pool, server, Kind.REMOVED, "settings", "while the pool was not running")
        self._members, self._awaited = list(members), set()
        self._save(self._store.runs[-1][0])

    def stop(self, why: str) -> None:
        self._note_stop(self._wall.now(), why)
        self._save(None)
        del self._store.open_connections[self._pool]

    def _note_stop(self, time: float, why: str, connections: int | None = None) -> None:
        for server in self._members:
            self._history.note(time, self._pool, server, RunKind.STOP, why, "")
        self._history.note(time, self._pool, "", RunKind.STOP, why, "", closed=connections)

    def _save(self, running_since: float | None) -> None:
        self._store.save_soon(self._pool, "run", msgspec.to_builtins(SavedRun(self._members, running_since)))
