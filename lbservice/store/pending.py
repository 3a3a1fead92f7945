"""What should stand in the store, left in a file beside it when a write to the store has not worked.

A write that is too slow cannot be called off. It lands after its change has been refused, and the write that
takes it back is as slow. If the service ended between the two, the refused change would come back at the next
start. So before any such answer is given, the values that it speaks of are left here. The file is never
synced, which makes it quick on a slow disk. It outlasts the process, but perhaps not a power cut.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from lbservice.store.records import Unsent

# Every write to the store sets this value anew, so it also tells which write was the last to land.
PRUNING_CLOCK = ("", "pruning clock")


class Pending(msgspec.Struct):
    # The value of PRUNING_CLOCK in each write that may be the last to have landed. Any other write is later
    # than this file, which is then out of date.
    after_writes: list[float | None]
    unsent: Unsent


def write_in_place(path: Path, data: bytes) -> None:
    """For JSON. It is padded, since ext4 flushes a file that is truncated or renamed."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with os.fdopen(fd, "wb") as file:
        file.write(data.ljust(os.fstat(fd).st_size))


class PendingFile:
    """Every call blocks."""

    def __init__(self, database: Path) -> None:
        self._path = database.with_suffix(".pending")

    def write(self, data: bytes) -> None:
        """Takes an encoded ``Pending``. Raises OSError."""
        write_in_place(self._path, data)

    def read(self, last_write: float | None) -> Unsent | None:
        """What it holds, unless the store has been written since."""
        with suppress(OSError, msgspec.DecodeError):
            pending = msgspec.json.decode(self._path.read_bytes(), type=Pending)
            if last_write in pending.after_writes:
                return pending.unsent
        return None

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()
