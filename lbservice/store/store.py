"""The store as the reactor sees it: nothing here waits for the disk, and no failure of the disk escapes."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from twisted.internet.defer import Deferred, DeferredLock
from twisted.python.failure import Failure

from lbservice.base.clock import Alarm, Clock, WallClock, within
from lbservice.base.errors import Unavailable
from lbservice.base.log import Log
from lbservice.base.workers import Workers
from lbservice.store.census import Census, Counted, Unrecorded
from lbservice.store.database import Database, Saved
from lbservice.store.pending import PRUNING_CLOCK, Pending, PendingFile
from lbservice.store.records import Record, Unsent
from lbservice.store.recovery import RecoveringDatabase
from lbservice.store.retention import PruningClock
from lbservice.store.runs import Run, Runs

T = TypeVar("T")

_BATCH_DELAY = 0.2
_RETRY_DELAY = 2.0
# The run is marked as alive in the database at one pace, and in the file's modification time at a quicker
# one. The second says how long the service ran before a crash.
_HEARTBEAT = 30.0
_TOUCH = 0.5
_WRITE_TIMEOUT = 5.0
_PENDING_TIMEOUT = 1.0
_READ_TIMEOUT = 2.0
_MOST_UNWRITTEN = 20_000
_MOST_RUNS = 1000
_MOST_WRITES_IN_DOUBT = 100

_log = Log()


def _damage_warning(what: str) -> str:
    return f"{what} is damaged in the store, and is ignored"


class MayStillBeStored(Unavailable):
    """A write is still under way, and nothing could be left on the disk to overrule it."""


class _Contents(NamedTuple):
    saved: Saved
    last_id: int
    runs: list[Run]
    pending: Unsent | None = None


class Store:
    """What cannot be written is kept, and tried again.

    ``worker`` and ``spare_worker`` must have one thread each. The second is for when the first is stuck.

    Nothing is written until the file has been read, since that could overwrite what it holds. If the first
    read fails, it is tried again, and ``on_late_load`` is called when it works.
    """

    def __init__(
        self, clock: Clock, wall: WallClock, worker: Workers, spare_worker: Workers, path: Path
    ) -> None:
        self._clock = clock
        self._worker, self._spare_worker = worker, spare_worker
        self._database = RecoveringDatabase(path)
        self._census = Census(path)
        self._pending_file, self._has_pending_file = PendingFile(path), False
        # Of the last write that worked and of those begun since, the values of PRUNING_CLOCK.
        self._last_write: float | None = None
        self._writes_in_doubt: deque[float] = deque(maxlen=_MOST_WRITES_IN_DOUBT)
        self._pruning = PruningClock(clock, wall)
        self._saved: Saved = {}
        self._unwritten_keys: set[tuple[str, str]] = set()
        self._unwritten: deque[Record] = deque(maxlen=_MOST_UNWRITTEN)
        self._being_written: list[Record] = []
        self._waiters: list[Deferred[None]] = []
        self._writing = self._closed = False
        # Reads queue here and not in the worker, so that a write waits for one of them at most.
        self._read_lock = DeferredLock()
        self._soon = Alarm(clock, self._write)
        self._heartbeat = Alarm(clock, self._write)
        self._touch_alarm = Alarm(clock, self._touch)
        self._problem: str | None = None
        self._replaced: str | None = None
        self._damage_logged = self._dropped = 0
        self._runs = Runs(clock, wall)
        self.last_id = 0
        self.is_loaded = False
        # Each pool's count of connections: now, and when the run before was last alive.
        self.open_connections: dict[str, Callable[[], int]] = {}
        self.last_census: Mapping[str, int] = {}
        # The same for the endings that each pool has yet to record.
        self.unrecorded: dict[str, Callable[[], Unrecorded]] = {}
        self.last_unrecorded: dict[str, Unrecorded] = {}
        self.on_late_load: list[Callable[[], None]] = []

    def load(self) -> None:
        """Blocks. Call it before the reactor runs, so that drains are known before the first accept."""
        try:
            found, self._saved = self._read_contents(), {}
            self._take(found)
            if found.runs:
                counted = self._census.read(found.runs[-1][0], self.last_id)
                self.last_census, self.last_unrecorded = counted.connections, counted.unrecorded
        except Unavailable as error:
            self._note_problem(str(error))
        self._note_findings()
        self._soon.set(0)

    def export(self) -> bytes:
        """For a successor: all that may not be in the file yet."""
        return msgspec.json.encode(self._unsent())

    def _unsent(self) -> Unsent:
        saved = [(pool, key, value) for (pool, key), value in self._saved.items()]
        return Unsent(saved, self.unwritten, self.last_id, self.runs[-1])

    def restore(self, data: bytes) -> None:
        """Takes a predecessor's ``export``, after ``load``. Raises msgspec.DecodeError if it is damaged."""
        unsent = msgspec.json.decode(data, type=Unsent)
        self._saved |= {(pool, key): value for pool, key, value in unsent.saved}
        # Even those that the file had when it was read: the predecessor's last write may have landed since.
        self._unwritten_keys.update(self._saved)
        self._soon.set_once(0)
        self._add_unwritten(unsent.records)
        self.last_id = max(self.last_id, unsent.last_id)
        # The pools never stopped, so it is the same run.
        self._runs.start_at(unsent.run[0])

    def _add_unwritten(self, records: list[Record]) -> None:
        by_id = {record.id: record for record in (*records, *self._unwritten)}
        self._unwritten = deque(sorted(by_id.values(), key=lambda r: r.id), maxlen=_MOST_UNWRITTEN)

    async def close(self) -> None:
        with suppress(Unavailable):
            await self.flush()
        self._closed = True
        self._soon.clear()
        self._heartbeat.clear()
        self._touch_alarm.clear()
        self._worker.run(self._database.close)

    @property
    def is_working(self) -> bool:
        return self._problem is None

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self._problem:
            unread = "" if self.is_loaded else ". Saved drains and lists apply once it can be read"
            warnings.append(f"{self._problem}. Traffic is not affected, but changes cannot be saved{unread}")
        if self._replaced:
            warnings.append(self._replaced)
        if self._dropped:
            warnings.append(f"the history lacks {self._dropped:,} events, which could not be stored in time")
        return warnings + [_damage_warning(what) for what in self._database.damage]

    @property
    def runs(self) -> list[Run]:
        return self._runs.all()

    @property
    def unwritten(self) -> list[Record]:
        return [*self._being_written, *self._unwritten]

    def saved(self, pool: str, key: str) -> Any:
        return self._saved.get((pool, key))

    def require_loaded(self) -> None:
        if not self.is_loaded:
            raise Unavailable(self._problem or "the store has not been read yet")

    def save_soon(self, pool: str, key: str, value: Any) -> None:
        if self._saved.get((pool, key)) != value:
            self._saved[pool, key] = value
            self._unwritten_keys.add((pool, key))
            self._soon.set_once(0)

    async def save(self, pool: str, values: Mapping[str, Any]) -> None:
        """Returns once all the values are on disk. Otherwise raises Unavailable, and the old ones stand."""
        self.require_loaded()
        old = {key: self.saved(pool, key) for key in values}
        for key, value in values.items():
            self.save_soon(pool, key, value)
        try:
            if self._writing or any((pool, key) in self._unwritten_keys for key in values):
                await self._wait_for_write()
        except Unavailable as error:
            is_under_way = self._writing
            for key, value in old.items():
                self.save_soon(pool, key, value)
            if not await self._leave_pending() and is_under_way:
                raise MayStillBeStored(str(error)) from None
            raise

    def append(self, record: Record) -> None:
        self.last_id = record.id
        self._dropped += len(self._unwritten) == _MOST_UNWRITTEN
        self._unwritten.append(record)
        self._soon.set_once(_BATCH_DELAY)

    async def flush(self) -> None:
        """Returns once all is on disk. Otherwise raises Unavailable, and it is written when it can be."""
        try:
            await self._wait_for_write()
        except Unavailable:
            await self._leave_pending()
            raise

    async def _leave_pending(self) -> bool:
        """Whether the values that stand now are sure to be the ones that a restart finds."""
        if not self.is_loaded:
            return False
        data = msgspec.json.encode(Pending([self._last_write, *self._writes_in_doubt], self._unsent()))
        self._has_pending_file = True
        try:
            await within(
                self._clock, _PENDING_TIMEOUT, self._spare_worker.run(self._pending_file.write, data)
            )
        except OSError:
            return False
        return True

    async def _wait_for_write(self) -> None:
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

    async def read(self, query: Callable[[Database], T]) -> T:
        """Raises Unavailable when the disk is failing or slow."""
        try:
            return await within(self._clock, _READ_TIMEOUT, self._read_in_turn(query))
        except TimeoutError:
            raise Unavailable(
                "the history cannot be read just now: the store is busy, or its disk is slow"
            ) from None
        except Unavailable as error:
            raise Unavailable(f"the history cannot be read just now: {error}") from None

    async def _read_in_turn(self, query: Callable[[Database], T]) -> T:
        await self._read_lock.acquire()
        answer: Deferred[T] = Deferred()

        def done(result: Any) -> None:
            """Also when the reader has given up: only now is the worker free."""
            self._read_lock.release()
            self._note_findings()
            answer.callback(result)

        self._worker.run(self._database.use, query).addBoth(done)
        return await answer

    def _read_contents(self) -> _Contents:
        """Blocks."""
        touched = self._database.last_touched()
        found = self._database.use(lambda db: _Contents(db.saved(), db.last_id(), db.runs(_MOST_RUNS)))
        # A later time than the next heartbeat's is not ours: the file may have been copied.
        if found.runs and 0 < touched - found.runs[-1][1] < _HEARTBEAT + _WRITE_TIMEOUT:
            found.runs[-1] = (found.runs[-1][0], touched)
        return found._replace(pending=self._pending_file.read(found.saved.get(PRUNING_CLOCK)))

    def _take(self, found: _Contents) -> None:
        self._last_write = found.saved.get(PRUNING_CLOCK)
        if pending := found.pending:
            values = {
                (pool, key): value for pool, key, value in pending.saved if (pool, key) != PRUNING_CLOCK
            }
            self._saved = values | self._saved
            self._unwritten_keys.update(values)
            self._add_unwritten([record for record in pending.records if record.id > found.last_id])
            self.last_id = max(self.last_id, pending.last_id)
            self._has_pending_file = True
        self._saved = found.saved | self._saved
        self.last_id = max(self.last_id, found.last_id)
        self._runs.set_earlier(found.runs)
        if last_reading := self._saved.get(PRUNING_CLOCK) or (found.runs and found.runs[-1][1]):
            self._pruning.resume(last_reading)
        self.is_loaded = True

    def _touch(self) -> None:
        def again(_: object) -> None:
            if not self._closed:
                self._touch_alarm.set(_TOUCH)

        if self.is_loaded:
            counts = {pool: count() for pool, count in self.open_connections.items()}
            unrecorded = {pool: find() for pool, find in self.unrecorded.items()}
            self._worker.run(self._census.write, Counted(self.runs[-1][0], counts, unrecorded, self.last_id))
        self._worker.run(self._database.touch).addBoth(again)

    def _write(self) -> None:
        if self._writing or self._closed:
            return
        self._writing = True
        self._soon.clear()
        waiters, self._waiters = self._waiters, []
        if not self.is_loaded:
            self._worker.run(self._read_contents).addBoth(self._loaded_late, waiters)
            return
        pruning_time = self._pruning.now()
        values = {key: self._saved[key] for key in self._unwritten_keys} | {PRUNING_CLOCK: pruning_time}
        self._writes_in_doubt.append(pruning_time)
        events = self._being_written = list(self._unwritten)
        # The run before is written again, since its end may have been found in the modification time.
        runs = self.runs[-2:]
        self._unwritten_keys = set()
        self._unwritten.clear()
        writing = self._worker.run(
            self._database.use, lambda db: db.write(values, events, runs[-1], pruning_time, runs[0])
        )
        writing.addBoth(self._written, values, events, waiters)

    def _loaded_late(self, result: Failure | _Contents, waiters: list[Deferred[None]]) -> None:
        if isinstance(result, Failure):
            self._written(result, {}, [], waiters)
            return
        self._writing = False
        self._waiters += [waiter for waiter in waiters if not waiter.called]
        self._take(result)
        self._soon.set(0)
        for callback in list(self.on_late_load):
            callback()

    def _written(
        self, result: Failure | None, values: Saved, events: list[Record], waiters: list[Deferred[None]]
    ) -> None:
        self._writing, self._being_written = False, []
        if result is not None:
            self._unwritten_keys.update(values.keys() - {PRUNING_CLOCK})
            self._dropped += max(len(events) + len(self._unwritten) - _MOST_UNWRITTEN, 0)
            self._unwritten = deque([*events, *self._unwritten], maxlen=_MOST_UNWRITTEN)
        else:
            self._last_write = values[PRUNING_CLOCK]
            self._writes_in_doubt.clear()
            if self._has_pending_file and not (self._unwritten_keys or self._unwritten):
                self._has_pending_file = False
                self._spare_worker.run(self._pending_file.remove)
        self._note_problem(None if result is None else str(result.value))
        if not self._closed:
            self._note_findings()
            self._heartbeat.set(_HEARTBEAT)
            self._touch_alarm.set_once(_TOUCH)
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

    def _note_findings(self) -> None:
        for what in self._database.damage[self._damage_logged :]:
            self._damage_logged += 1
            _log.warning(_damage_warning(what))
        if self._database.set_aside and not self._replaced:
            self._replaced = (
                f"the store was corrupt; it is kept as {self._database.set_aside}, and a new one is in use"
            )
            _log.warning(self._replaced)
            self._unwritten_keys.update(self._saved)
            self._soon.set_once(0)
