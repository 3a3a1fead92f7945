"""The SQLite file: its schema and its queries. Every call blocks, and comes from one thread at a time."""

import json
import os
import sqlite3
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import astuple

from lbservice.base.errors import BadInput
from lbservice.store.records import Record, checked

MAX_EVENTS = 100_000
MAX_AGE = 30 * 86400.0

# Entry N takes the schema from version N to N + 1. Append to this list; never edit a released entry.
MIGRATIONS: list[str] = [
    """
    CREATE TABLE events (
        id INTEGER PRIMARY KEY, time REAL NOT NULL, pool TEXT NOT NULL, server TEXT NOT NULL,
        kind TEXT NOT NULL, reason TEXT NOT NULL, detail TEXT NOT NULL,
        previous TEXT, state TEXT, closed INTEGER, actor TEXT
    );
    CREATE INDEX events_by_server ON events (pool, server, id);
    CREATE INDEX events_by_time ON events (time);
    CREATE TABLE saved (pool TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (pool, key));
    CREATE TABLE runs (started REAL PRIMARY KEY, alive REAL NOT NULL);
    """,
]

Saved = dict[tuple[str, str], Any]


class Corrupt(sqlite3.DatabaseError):
    pass


class TooNew(sqlite3.DatabaseError):
    pass


def is_corruption(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, Corrupt) or code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _saved_in(db: sqlite3.Connection) -> Saved:
    rows = db.execute("SELECT pool, key, value FROM saved").fetchall()
    try:
        return {(pool, key): checked(key, json.loads(value)) for pool, key, value in rows}
    except (ValueError, TypeError, KeyError, AttributeError, BadInput) as error:
        raise Corrupt(f"a saved value is damaged: {error}") from None


def peek(path: Path) -> Saved:
    """What a service has saved, read without disturbing it. Empty if that cannot be had."""
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
            return _saved_in(db)
    except sqlite3.Error:
        return {}


class Database:
    """Keeps SQLite's default rollback journal. With WAL, even reading a newer version's file would write."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        self._db = sqlite3.connect(path, timeout=1.0, isolation_level=None, check_same_thread=False)
        try:
            self._migrate()
            self._events: int = self._db.execute("SELECT count(*) FROM events").fetchone()[0]
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        self._db.close()

    def _migrate(self) -> None:
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > len(MIGRATIONS):
            raise TooNew(f"it is from a newer lbservice (format {version}; this one reads {len(MIGRATIONS)})")
        self._db.execute("PRAGMA synchronous = EXTRA")
        for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
            self._db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT")

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        try:
            yield
            self._db.execute("COMMIT")
        finally:
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")

    def saved(self) -> Saved:
        return _saved_in(self._db)

    def last_id(self) -> int:
        return int(self._db.execute("SELECT max(id) FROM events").fetchone()[0] or 0)

    def runs(self, most: int) -> list[tuple[float, float]]:
        return self._db.execute("SELECT * FROM runs ORDER BY started DESC LIMIT ?", (most,)).fetchall()[::-1]

    def write(
        self, values: Mapping[tuple[str, str], Any], events: Sequence[Record], run: tuple[float, float]
    ) -> None:
        """Store all of it or none, and prune the history."""
        oldest = run[1] - MAX_AGE
        with self._transaction():
            rows = [(pool, key, json.dumps(value)) for (pool, key), value in values.items()]
            self._db.executemany("INSERT OR REPLACE INTO saved VALUES (?, ?, ?)", rows)
            self._db.execute("INSERT OR REPLACE INTO runs VALUES (?, ?)", run)
            self._db.execute("DELETE FROM runs WHERE alive < ?", (oldest,))
            insert = "INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
            count = self._events + max(self._db.executemany(insert, map(astuple, events)).rowcount, 0)
            count -= self._db.execute("DELETE FROM events WHERE time < ?", (oldest,)).rowcount
            if count > MAX_EVENTS:
                prune = "DELETE FROM events WHERE id IN (SELECT id FROM events ORDER BY id LIMIT ?)"
                count -= self._db.execute(prune, (count - MAX_EVENTS,)).rowcount
        self._events = count

    def history(self, pool: str, server: str, before: int, limit: int, kind: str | None) -> list[Record]:
        rows = self._db.execute(
            "SELECT * FROM events WHERE pool = ? AND server = ? AND id < ? AND kind = coalesce(?, kind) "
            "ORDER BY id DESC LIMIT ?",
            (pool, server, before, kind, limit),
        )
        return [Record(*row) for row in rows]

    def after(self, last_seen: int, limit: int) -> list[Record]:
        rows = self._db.execute("SELECT * FROM events WHERE id > ? ORDER BY id LIMIT ?", (last_seen, limit))
        return [Record(*row) for row in rows]

    def recent(self, pool: str, servers: Collection[str], since: float, limit: int) -> list[Record]:
        """Each server's newest events back to ``since``, and the one before them."""
        found = []
        for server in servers:
            rows = self._db.execute(
                "SELECT * FROM events WHERE pool = ? AND server = ? AND kind IN ('added', 'removed', "
                "'transition') ORDER BY id DESC LIMIT ?",
                (pool, server, limit),
            )
            for row in rows:
                found.append(Record(*row))
                if found[-1].time < since:
                    break
            rows.close()
        return found
