"""Keeps the database open through trouble: retries a full disk, and replaces a corrupt file."""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from lbservice.base.errors import Unavailable
from lbservice.store.database import Database, TooNew, is_corruption

T = TypeVar("T")

_MOST_DAMAGE = 5


class RecoveringDatabase:
    """Every call blocks, and comes from one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database: Database | None = None
        # The first few values and events that could not be read.
        self.damage: tuple[str, ...] = ()
        self.set_aside: Path | None = None

    def use(self, work: Callable[[Database], T]) -> T:
        try:
            try:
                return work(self._open())
            except sqlite3.Error as error:
                # Only once, so that a failing disk does not fill up with copies.
                if not is_corruption(error) or self.set_aside:
                    raise
            self._move_aside()
            return work(self._open())
        except (sqlite3.Error, OSError) as error:
            # Reopened at the next use, which notices a disk that has become writable again.
            self.close()
            cause = error.strerror if isinstance(error, OSError) else str(error)
            verb = "is not used" if isinstance(error, TooNew) else "cannot be used"
            raise Unavailable(f"the store {self._path} {verb}: {cause}") from None

    def touch(self) -> None:
        """Leaves a sign of life in the file's modification time, which costs no write to its content."""
        if self._database is not None:
            with suppress(OSError):
                os.utime(self._path)

    def last_touched(self) -> float:
        try:
            return self._path.stat().st_mtime
        except OSError:
            return 0.0

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None

    def _open(self) -> Database:
        if self._database is None:
            self._database = Database(self._path, self._note_damage)
        return self._database

    def _note_damage(self, what: str) -> None:
        if what not in self.damage and len(self.damage) < _MOST_DAMAGE:
            self.damage += (what,)

    def _move_aside(self) -> None:
        self.close()
        aside = self._path.with_name(f"{self._path.name}.corrupt-{time.time_ns() // 1_000_000}")
        self._path.rename(aside)
        self.set_aside = aside
        journal = Path(f"{self._path}-journal")
        if journal.exists():
            journal.rename(f"{aside}-journal")
