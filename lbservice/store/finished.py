"""How many connections finished, by time and server. Every other ending is an event of the history.

These are too many and too dull to be events. So they are saved as sums, which grow coarser with age.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import msgspec

from lbservice.base.clock import WallClock
from lbservice.store.database import MAX_AGE
from lbservice.store.records import SavedFinished
from lbservice.store.store import Store

_KEY = "finished"
_HOUR, _DAY = 3600, 86400
_FINEST = 300
# Past this many sums, the oldest cease to name their servers.
_MOST_SUMS = 10_000


def _length_of_sum(age: float) -> int:
    return _FINEST if age < 2 * _HOUR else _HOUR if age < 2 * _DAY else _DAY


def _start_of(time: float, length: int) -> int:
    return int(time // length * length)


class FinishedCounts:
    def __init__(self, pool: str, store: Store, wall: WallClock) -> None:
        self._pool, self._store, self._wall = pool, store, wall
        self._unsaved: dict[int, Counter[str]] = {}
        self._saves: int | None = None

    def add(self, counts: Mapping[str, int]) -> None:
        """Call it often, even with nothing to add: it also saves the sums that are complete."""
        start = _start_of(self._wall.now(), _FINEST)
        if start not in self._unsaved:
            self.save()
        if counts:
            self._unsaved.setdefault(start, Counter()).update(counts)

    def between(self, since: float, until: float) -> Counter[str]:
        """By server. A sum counts whole if the period holds its start, or begins within it."""
        now, total = self._wall.now(), Counter[str]()
        for start, counts in self._sums():
            if _start_of(max(since, 0), _length_of_sum(now - start)) <= start < until:
                total.update(counts)
        return total

    def unsaved(self) -> SavedFinished:
        """For the census, from which the next run can ``recover`` them."""
        if self._saves is None and self._store.is_loaded:
            self._saves = self._saved().saves
        return SavedFinished(self._saves or 0, [(start, dict(c)) for start, c in self._unsaved.items()])

    def recover(self, unsaved: SavedFinished) -> None:
        # A later save has them already.
        if unsaved.saves == self._saved().saves:
            self._unsaved = {start: Counter(counts) for start, counts in unsaved.sums}
            self.save()

    def save(self) -> None:
        if not (self._unsaved and self._store.is_loaded):
            return
        now, merged = self._wall.now(), defaultdict[int, Counter[str]](Counter)
        for start, counts in self._sums():
            if now - start < MAX_AGE + _DAY:
                merged[_start_of(start, _length_of_sum(now - start))].update(counts)
        sums, room = [], _MOST_SUMS
        for start in sorted(merged, reverse=True):
            room -= len(merged[start])
            sums.append((start, dict(merged[start]) if room >= 0 else {"": merged[start].total()}))
        self._saves, self._unsaved = self._saved().saves + 1, {}
        self._store.save_soon(self._pool, _KEY, msgspec.to_builtins(SavedFinished(self._saves, sums)))

    def _saved(self) -> SavedFinished:
        return msgspec.convert(self._store.saved(self._pool, _KEY) or {}, SavedFinished)

    def _sums(self) -> Iterator[tuple[int, Mapping[str, int]]]:
        yield from self._saved().sums
        yield from self._unsaved.items()
