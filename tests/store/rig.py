"""A real store and history on a fake clock, with a disk that can be stalled."""

import sqlite3
from contextlib import closing

from twisted.internet.defer import Deferred, maybeDeferred
from twisted.python.failure import Failure

from lbservice.base.clock import WallClock
from lbservice.store.database import Database
from lbservice.store.history import History
from lbservice.store.query import Query
from lbservice.store.records import Record
from lbservice.store.store import Store
from tests.support.world import FakeClock

NOON = 1_772_366_400.0  # 2026-03-01 12:00:00 UTC
DAY = 86400


class Disk:
    """Stands in for the store's thread: one job at a time, each after ``delay``."""

    def __init__(self, clock):
        self._clock, self._free_at, self.delay = clock, 0.0, 0.001

    def run(self, function, *args):
        done = Deferred()
        self._free_at = max(self._free_at, self._clock.seconds()) + self.delay
        wait = self._free_at - self._clock.seconds()
        self._clock.callLater(wait, lambda: maybeDeferred(function, *args).chainDeferred(done))
        return done


class Rig:
    def __init__(self, path, now=NOON):
        self.path, self.clock = path, FakeClock()
        self.offset = now - self.clock.seconds()
        self.wall = WallClock(self.clock, lambda: self.clock.seconds() + self.offset)
        self.disk, self.spare_disk = Disk(self.clock), Disk(self.clock)
        self.store = Store(self.clock, self.wall, self.disk, self.spare_disk, path)
        self.store.load()
        self.history = History(self.store, self.wall)

    def finish(self, coroutine):
        results = []
        Deferred.fromCoroutine(coroutine).addBoth(results.append)
        while not results:
            self.clock.advance(0.01)
        if isinstance(results[0], Failure):
            results[0].raiseException()
        return results[0]

    def note(self, count=1, server="a:1", kind="drain", **more):
        return [self.history.note(self.wall.now(), "api", server, kind, "", "", **more) for _ in range(count)]

    def read(self, **query):
        return self.finish(self.history.page(Query("api", **{"limit": 1000, **query}))).records

    def close(self):
        self.finish(self.store.close())
        self.clock.advance(1)


def execute(path, statement, *values):
    with closing(sqlite3.connect(path, timeout=20)) as db, db:
        return db.execute(statement, values).fetchall()


def flap(path, servers, count, end, length):
    """Fills a store with ``count`` events of servers that fail and recover, evenly over ``length``."""
    cycle = [
        ("ACTIVE", "FAILED"),
        ("FAILED", "RECOVERING"),
        ("RECOVERING", "PREFERRED"),
        ("PREFERRED", "ACTIVE"),
    ]
    records = []
    for number in range(count):
        time, server = end - length + length * number / count, str(servers[number // 4 % len(servers)])
        row = (int(time * 1000), time, "api", server, "transition", "health check", "no answer in 1 s")
        records.append(Record(*row, *cycle[number % 4], cause="timeout" if number % 4 == 0 else None))
    path.parent.mkdir(exist_ok=True)
    with closing(Database(path)) as db:
        db.write({}, records, (end - length, end))
