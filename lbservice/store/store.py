"""The store as the reactor sees it: nothing here waits for the disk, and no failure of the disk escapes."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from lbservice.base.clock import Alarm, Clock, WallClock, within
from lbservice.base.errors import Unavailable
from lbservice.base.log import Log
from lbservice.base.workers import Workers
from lbservice.store.database import Database, Saved
from lbservice.store.records import Record
from lbservice.store.recovery import RecoveringDatabase

T = TypeVar("T")

_BATCH_DELAY = 0.2
_RETRY_DELAY = 2.0
# How often the run is marked as alive, and so how much of a timeline a crash can lose.
_HEARTBEAT = 30.0
_WRITE_TIMEOUT = 5.0
_READ_TIMEOUT = 1.0
_MOST_UNWRITTEN = 20_000
_MOST_READS = 8
_MOST_RUNS = 1000

_log = Log()


class Store:
    """``worker`` must have one thread. What cannot be written is kept, and tried again."""

    def __init__(self, clock: Clock, wall: WallClock, worker: Workers, path: Path) -> None:
        self._clock = clock
        self._wall = wall
        self._worker = worker
        self._database = RecoveringDatabase(path)
        self._saved: Saved = {}
        self._unwritten_keys: set[tuple[str, str]] = set()
        self._unwritten: deque[Record] = deque(maxlen=_MOST_UNWRITTEN)
        self._waiters: list[Deferred[None]] = []
        self._writing = self._closed = False
        self._reads = 0
        self._soon = Alarm(clock, self._write)
        self._heartbeat = Alarm(clock, self._write)
        self._problem: str | None = None
        self._replaced: str | None = None
        self._started = wall.now()
        self._earlier_runs: list[tuple[float, float]] = []
        self.last_id = 0

    def load(self) -> None:
        """Blocks. Call it before the reactor runs, so that drains are known before the first accept."""
        try:
            found = self._database.load(lambda db: (db.saved(), db.last_id(), db.runs(_MOST_RUNS)))
            self._saved, self.last_id, self._earlier_runs = found
        except Unavailable as error:
            self._note_problem(str(error))
        self._note_replacement()
        self._soon.set(0)

    async def close(self) -> None:
        with suppress(Unavailable):
            await self.flush()
        self._closed = True
        self._soon.clear()
        self._heartbeat.clear()
        self._worker.run(self._database.close)

    @property
    def is_working(self) -> bool:
        return self._problem is None

    @property
    def warnings(self) -> list[str]:
        problem = self._problem and f"{self._problem}. Traffic is not affected, but changes cannot be kept"
        return [warning for warning in (problem, self._replaced) if warning]

    @property
    def runs(self) -> list[tuple[float, float]]:
        """When the service was running, oldest first."""
        return [*self._earlier_runs, (self._started, self._wall.now())]

    def saved(self, pool: str, key: str) -> Any:
        return self._saved.get((pool, key))

    def save_soon(self, pool: str, key: str, value: Any) -> None:
        if self._saved.get((pool, key)) != value:
            self._saved[pool, key] = value
            self._unwritten_keys.add((pool, key))
            self._soon.set_once(0)

    async def save(self, pool: str, key: str, value: Any) -> None:
        """Returns once the value is on disk. Otherwise raises Unavailable, and the old value stands."""
        old = self.saved(pool, key)
        self.save_soon(pool, key, value)
        try:
            if self._writing or (pool, key) in self._unwritten_keys:
                await self.flush()
        except Unavailable:
            self.save_soon(pool, key, old)
            raise

    def append(self, record: Record) -> None:
        self._unwritten.append(record)
        self._soon.set_once(_BATCH_DELAY)

    async def flush(self) -> None:
        waiter: Deferred[None] = Deferred(
            lambda _: self._waiters.remove(waiter) if waiter in self._waiters else None
        )
        self._waiters.append(waiter)
        self._write()
        try:
            await within(self._clock, _WRITE_TIMEOUT, waiter)
        except TimeoutError:
            problem = "the store's disk does not answer"
            self._note_problem(problem)
            raise Unavailable(problem) from None

    async def read(self, query: Callable[[Database], list[T]]) -> list[T]:
        """Empty when the disk is failing or slow: the dashboard is needed most on a sick node."""
        if self._reads >= _MOST_READS:
            return []
        self._reads += 1
        answer: Deferred[list[T]] = Deferred()

        def done(result: list[T] | Failure) -> None:
            self._reads -= 1
            self._note_replacement()
            answer.callback([] if isinstance(result, Failure) else result)

        self._worker.run(self._database.use, query).addBoth(done)
        try:
            return await within(self._clock, _READ_TIMEOUT, answer)
        except TimeoutError:
            return []

    def _write(self) -> None:
        if self._writing or self._closed:
            return
        self._writing = True
        self._soon.clear()
        values = {key: self._saved[key] for key in self._unwritten_keys}
        events, waiters, run = list(self._unwritten), self._waiters, self.runs[-1]
        self._unwritten_keys, self._waiters = set(), []
        self._unwritten.clear()
        writing = self._worker.run(self._database.use, lambda db: db.write(values, events, run))
        writing.addBoth(self._written, values, events, waiters)

    def _written(
        self, result: Failure | None, values: Saved, events: list[Record], waiters: list[Deferred[None]]
    ) -> None:
        self._writing = False
        if result is not None:
            self._unwritten_keys.update(values)
            self._unwritten = deque([*events, *self._unwritten], maxlen=_MOST_UNWRITTEN)
        self._note_problem(None if result is None else str(result.value))
        if not self._closed:
            self._note_replacement()
            self._heartbeat.set(_HEARTBEAT)
            if self._waiters:
                self._soon.set(0)
            elif self._unwritten or self._unwritten_keys or result is not None:
                self._soon.set(_BATCH_DELAY if result is None else _RETRY_DELAY)
        for waiter in waiters:
            if waiter.called:
                continue
            if result is None:
                waiter.callback(None)
            else:
                waiter.errback(Unavailable(str(result.value)))

    def _note_problem(self, problem: str | None) -> None:
        was, self._problem = self._problem, problem
        if problem and not was:
            _log.warning(self.warnings[0])
        elif was and not problem:
            _log.info("The store works again")

    def _note_replacement(self) -> None:
        if self._database.set_aside and not self._replaced:
            self._replaced = (
                f"the store was corrupt; it is kept as {self._database.set_aside}, and a new one is in use"
            )
            _log.warning(self._replaced)
            self._unwritten_keys.update(self._saved)
            self._soon.set_once(0)
