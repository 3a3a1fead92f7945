"""Keeps the database open through trouble: retries a full disk, and replaces a corrupt file."""

import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from lbservice.base.errors import Unavailable
from lbservice.store.database import Database, TooNew, is_corruption

T = TypeVar("T")


class RecoveringDatabase:
    """Every call blocks, and comes from one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database: Database | None = None
        self._sealed: str | None = None
        self.set_aside: Path | None = None

    def load(self, read: Callable[[Database], T]) -> T:
        """The first read. A file that holds something unreadable is never written, for that would lose it."""
        try:
            return self.use(read)
        except Unavailable as error:
            if self.set_aside is None and _holds_data(self._path):
                self._sealed = f"{error}; it is left untouched until lbservice restarts"
                raise Unavailable(self._sealed) from None
            raise

    def use(self, work: Callable[[Database], T]) -> T:
        if self._sealed:
            raise Unavailable(self._sealed)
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

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None

    def _open(self) -> Database:
        if self._database is None:
            self._database = Database(self._path)
        return self._database

    def _move_aside(self) -> None:
        self.close()
        aside = self._path.with_name(f"{self._path.name}.corrupt-{time.time_ns() // 1_000_000}")
        self._path.rename(aside)
        self.set_aside = aside
        journal = Path(f"{self._path}-journal")
        if journal.exists():
            journal.rename(f"{aside}-journal")


def _holds_data(path: Path) -> bool:
    try:
        return path.stat().st_size > 0
    except OSError:
        return False
