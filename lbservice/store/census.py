"""How many connections each pool has, left in a file so that the next run can say what a crash cost."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from lbservice.store.pending import write_in_place


class _Count(msgspec.Struct):
    # When the run that made the count began.
    run: float
    connections: Mapping[str, int]


class Census:
    """Every call blocks. The file is never synced, so a count that changes all day does not wear the disk."""

    def __init__(self, database: Path) -> None:
        self._path = database.with_suffix(".open")
        self._written = b""

    def write(self, run: float, connections: Mapping[str, int]) -> None:
        data = msgspec.json.encode(_Count(run, connections))
        if data == self._written:
            return
        with suppress(OSError):
            write_in_place(self._path, data)
            self._written = data

    def read(self, run: float) -> Mapping[str, int]:
        """Empty, unless that run left a count."""
        with suppress(OSError, msgspec.DecodeError):
            if (count := msgspec.json.decode(self._path.read_bytes(), type=_Count)).run == run:
                return count.connections
        return {}
