"""What each pool has counted but not yet stored, left in a file so that a crash loses little of it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from lbservice.store.pending import write_in_place
from lbservice.store.records import SavedFinished


class Count(msgspec.Struct):
    """Connections that are waiting to become an event. The fields are the event's."""

    server: str
    kind: str
    reason: str
    detail: str
    closed: int
    of_pods: int | None
    ending: str | None


class Unrecorded(msgspec.Struct):
    counts: list[Count]
    finished: SavedFinished


class Counted(msgspec.Struct):
    # When the run that made the count began.
    run: float
    # By pool. The first has the connections that have not ended yet.
    connections: Mapping[str, int] = {}
    unrecorded: dict[str, Unrecorded] = {}
    # The latest event at that moment. A later one may hold the same connections as ``unrecorded``.
    last_id: int = 0


class Census:
    """Every call blocks. The file is never synced, so a count that changes all day does not wear the disk."""

    def __init__(self, database: Path) -> None:
        self._path = database.with_suffix(".open")
        self._written = b""

    def write(self, counted: Counted) -> None:
        data = msgspec.json.encode(counted)
        if data == self._written:
            return
        with suppress(OSError):
            write_in_place(self._path, data)
            self._written = data

    def read(self, run: float, last_id: int) -> Counted:
        """Empty, unless that run left a count. ``last_id`` is the latest event that it stored."""
        with suppress(OSError, msgspec.DecodeError):
            if (counted := msgspec.json.decode(self._path.read_bytes(), type=Counted)).run == run:
                for unrecorded in counted.unrecorded.values() if last_id > counted.last_id else ():
                    unrecorded.counts = []
                return counted
        return Counted(run)
