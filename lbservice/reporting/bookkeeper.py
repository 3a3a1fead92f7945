"""Keeps the endings that are not in the history: the finished ones, and those that a crash would lose."""

from collections.abc import Mapping

from msgspec.structs import asdict

from lbservice.base.clock import WallClock
from lbservice.proxy.context import ProxyContext
from lbservice.store.census import Count, Unrecorded
from lbservice.store.finished import FinishedCounts
from lbservice.store.history import History
from lbservice.store.store import Store


class Bookkeeper:
    def __init__(self, pool: str, store: Store, history: History, wall: WallClock, took_over: bool) -> None:
        """Make it before the pool's start is recorded, since it records what the run before could not."""
        self._pool, self._store = pool, store
        self._finished = FinishedCounts(pool, store, wall)
        left = store.last_unrecorded.pop(pool, None)
        if left and not took_over:
            self._finished.recover(left.finished)
            for _, ended in store.runs[-2:-1]:
                for count in left.counts:
                    history.note(ended, pool, **asdict(count))

    def follow(self, proxy: ProxyContext) -> None:
        self._endings, self._tallies = proxy.endings, proxy.tallies
        self._endings.on_finished = self._finished.add
        self._store.unrecorded[self._pool] = self._unrecorded

    def finished_between(self, since: float, until: float) -> Mapping[str, int]:
        self._endings.hand_on_finished()
        return self._finished.between(since, until)

    def save(self) -> None:
        self._endings.hand_on_finished()
        self._finished.save()

    def stop(self) -> None:
        self.save()
        del self._store.unrecorded[self._pool]

    def _unrecorded(self) -> Unrecorded:
        self._endings.hand_on_finished()
        counts = [
            Count(
                str(t.server or ""),
                t.kind,
                t.reason,
                t.detail,
                count,
                count if t.from_pod else None,
                t.ending,
            )
            for t, count in self._tallies.waiting.items()
        ]
        return Unrecorded(counts, self._finished.unsaved())
