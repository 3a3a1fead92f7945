"""The SQLite file: its schema and its queries. Every call blocks, and comes from one thread at a time."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, astuple

from lbservice.store.pending import PRUNING_CLOCK, PendingFile
from lbservice.store.query import Query
from lbservice.store.records import Record, salvage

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

# Kept beside format 1 and not as a migration: a release does not see the tables that came after it, so it
# can still open the file after a rollback. 0.2.0 fills event_facts by position, so that can gain no column.
_FACTS = [
    "CREATE TABLE IF NOT EXISTS event_facts (id INTEGER PRIMARY KEY, cause TEXT, began REAL, "
    "target TEXT, drained INTEGER, total INTEGER, replaces INTEGER)",
    "CREATE INDEX IF NOT EXISTS facts_by_step ON event_facts (replaces) WHERE replaces IS NOT NULL",
    "CREATE TABLE IF NOT EXISTS event_context "
    "(id INTEGER PRIMARY KEY, watched INTEGER, expected INTEGER, other_result REAL, of_pods INTEGER)",
]
# The columns that event_context has gained since. Earlier releases write it by name, and ignore these.
_LATER_COLUMNS = {"ending": "TEXT", "seconds": "REAL"}
# Which of a record's fields each table holds, after the id.
_FIELDS = {"events": slice(1, 11), "event_facts": slice(11, 17), "event_context": slice(17, None)}

Saved = dict[tuple[str, str], Any]


class TooNew(sqlite3.DatabaseError):
    pass


def is_corruption(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _saved_in(db: sqlite3.Connection, on_damage: Callable[[str], None]) -> Saved:
    saved = {}
    for pool, key, text in db.execute("SELECT pool, key, CAST(value AS TEXT) FROM saved").fetchall():
        saved[pool, key], damaged = salvage(key, text)
        for part in damaged:
            on_damage(f'the saved "{key}" of pool {pool} ({part})')
    return saved


def peek(path: Path) -> Saved:
    """What a service has saved, read without disturbing it. Empty if that cannot be had."""
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
            saved = _saved_in(db, lambda _: None)
    except sqlite3.Error:
        return {}
    pending = PendingFile(path).read(saved.get(PRUNING_CLOCK))
    return saved | {(pool, key): value for pool, key, value in (pending.saved if pending else ())}


class Database:
    """Keeps SQLite's default rollback journal. With WAL, even reading a newer version's file would write."""

    def __init__(self, path: Path, on_damage: Callable[[str], None] = lambda _: None) -> None:
        """``on_damage`` is told of each value or event that is left out because it cannot be read."""
        if not path.exists():
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        self._db = sqlite3.connect(path, timeout=1.0, isolation_level=None, check_same_thread=False)
        self._db.text_factory = lambda data: data.decode(errors="replace")
        self._on_damage = on_damage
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
        return _saved_in(self._db, self._on_damage)

    def last_id(self) -> int:
        return int(self._db.execute("SELECT max(id) FROM events").fetchone()[0] or 0)

    def runs(self, most: int) -> list[tuple[float, float]]:
        sound = "SELECT * FROM runs WHERE started BETWEEN 0 AND alive AND alive < 1e11"
        return self._db.execute(f"{sound} ORDER BY started DESC LIMIT ?", (most,)).fetchall()[::-1]

    def write(
        self,
        values: Mapping[tuple[str, str], Any],
        events: Sequence[Record],
        run: tuple[float, float],
        pruning_time: float | None = None,
        run_before: tuple[float, float] | None = None,
    ) -> None:
        """Store all of it or none, and prune the history."""
        oldest = (run[1] if pruning_time is None else pruning_time) - MAX_AGE
        with self._transaction():
            self._add_fact_tables()
            rows = [(pool, key, json.dumps(value)) for (pool, key), value in values.items()]
            self._db.executemany("INSERT OR REPLACE INTO saved VALUES (?, ?, ?)", rows)
            self._db.executemany("INSERT OR REPLACE INTO runs VALUES (?, ?)", {run, run_before or run})
            self._db.execute("DELETE FROM runs WHERE alive < ?", (oldest,))
            added = {table: self._insert(table, events) for table in _FIELDS}
            count = self._events + added["events"]
            count -= self._db.execute("DELETE FROM events WHERE time < ?", (oldest,)).rowcount
            if count > MAX_EVENTS:
                prune = "DELETE FROM events WHERE id IN (SELECT id FROM events ORDER BY id LIMIT ?)"
                count -= self._db.execute(prune, (count - MAX_EVENTS,)).rowcount
            for table in self._fact_tables():
                self._db.execute(f"DELETE FROM {table} WHERE id < (SELECT min(id) FROM events)")
        self._events = count

    def _add_fact_tables(self) -> None:
        for statement in _FACTS:
            self._db.execute(statement)
        present = {name for _, name, *_ in self._db.execute("PRAGMA table_info(event_context)")}
        for name, kind in _LATER_COLUMNS.items():
            if name not in present:
                self._db.execute(f"ALTER TABLE event_context ADD COLUMN {name} {kind}")

    def _insert(self, table: str, events: Sequence[Record]) -> int:
        columns = ("id", *Record.__struct_fields__[_FIELDS[table]])
        rows = ((event.id, *astuple(event)[_FIELDS[table]]) for event in events)
        insert = (
            f"INSERT OR IGNORE INTO {table} ({', '.join(columns)}) VALUES (?{', ?' * (len(columns) - 1)})"
        )
        filled = [row for row in rows if any(value is not None for value in row[1:])]
        return max(self._db.executemany(insert, filled).rowcount, 0)

    def history(self, query: Query) -> list[Record]:
        """Of a paced closing, only the latest step."""
        where, order = query.sql(), "DESC" if query.after is None else "ASC"
        if self._fact_tables():
            where += " AND NOT EXISTS (SELECT 1 FROM event_facts later WHERE later.replaces = events.id)"
        return self._records(f"{where} ORDER BY id {order}", asdict(query), query.limit)

    def after(self, last_seen: int, limit: int) -> list[Record]:
        return self._records("id > :id ORDER BY id", {"id": last_seen}, limit)

    def _fact_tables(self) -> list[str]:
        """A file that only earlier releases have written lacks some, and may be on a read-only disk."""
        names = {name for (name,) in self._db.execute("SELECT name FROM sqlite_master")}
        return [table for table in _FIELDS if table != "events" and table in names]

    def _records(self, condition: str, parameters: Mapping[str, Any], limit: int) -> list[Record]:
        tables = "events" + "".join(f" LEFT JOIN {table} USING (id)" for table in self._fact_tables())
        found: list[Record] = []
        with closing(self._db.execute(f"SELECT * FROM {tables} WHERE {condition}", parameters)) as rows:
            while len(found) < limit and (batch := rows.fetchmany(limit - len(found))):
                for row in batch:
                    try:
                        found.append(msgspec.convert(row, Record, strict=False))
                    except msgspec.ValidationError:
                        self._on_damage(f"event {row[0]}")
        return found
