"""The kernel pipes through which bulk streams are spliced."""

import fcntl
import os
from contextlib import suppress
from typing import NamedTuple

PIPE_SIZE = 1024 * 1024
MOST_PIPES = 16


class Pipe(NamedTuple):
    read: int
    write: int


class Pipes:
    """Lends empty pipes. A stream whose receiver stalls keeps its pipe, so no other can meet its bytes."""

    def __init__(self) -> None:
        self._idle: list[Pipe] = []
        self._count = 0

    def borrow(self) -> Pipe | None:
        if self._idle:
            return self._idle.pop()
        if self._count >= MOST_PIPES:
            return None
        try:
            pipe = Pipe(*os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC))
        except OSError:
            return None
        with suppress(OSError):
            fcntl.fcntl(pipe.write, fcntl.F_SETPIPE_SZ, PIPE_SIZE)
        self._count += 1
        return pipe

    def give_back_empty(self, pipe: Pipe) -> None:
        self._idle.append(pipe)

    def destroy(self, pipe: Pipe) -> None:
        self._count -= 1
        os.close(pipe.read)
        os.close(pipe.write)

    def close(self) -> None:
        while self._idle:
            self.destroy(self._idle.pop())
