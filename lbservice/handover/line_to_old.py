"""The new process's end of the line, on which it talks to the old one. Every call blocks."""

import fcntl
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

from lbservice.base.errors import Refused
from lbservice.base.text import describe_os_error, printable, span
from lbservice.handover.line import (
    SOCKET_FILE,
    Baton,
    HungUp,
    Line,
    LineBroken,
    Message,
    Offer,
    Pause,
    Paused,
    Prepare,
    Prepared,
    Refusal,
    Stop,
    socket_path,
)
from lbservice.handover.parcel import Parcel, unpack

# Long enough for a reload that is under way in the old process.
_PATIENCE = 20.0
_STARTED = time.monotonic()


class Stopping(Exception):
    """The old process is stopping, and promises to exit within so many seconds."""

    def __init__(self, exits_within: float) -> None:
        self.exits_within = exits_within


def call_old_process(folder_fd: int) -> "LineToOld | None":
    """None if nothing answers on the folder's socket. It may raise Stopping."""
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    sock.settimeout(_PATIENCE)
    try:
        sock.connect(socket_path(folder_fd))
        return LineToOld(Line(sock))
    except (FileNotFoundError, ConnectionRefusedError, HungUp):
        sock.close()
        return None
    except Stopping:
        sock.close()
        raise
    except OSError as error:
        raise Refused(f"the running process cannot be reached: {describe_os_error(error)}") from None


class LineToOld:
    """Until ``take_charge`` returns, this process must not read, write or shut down any socket it is given.

    If the old process stops or dies on the way, this one carries on with the listeners. Any other failure is
    Refused.
    """

    def __init__(self, line: Line) -> None:
        self._line = line
        self.has_exited = self.was_stopped = False
        offer, fds = self._expect(Offer, 4)
        assert isinstance(offer, Offer)
        if offer.in_charge_since > _STARTED:
            raise Refused(f"process {offer.pid} took charge while this one was starting")
        self.offer = offer
        self._baton, self.lock, self.socket = Baton(fds[0]), fds[1], socket.socket(fileno=fds[2])
        self.ports = unpack(socket.socket(fileno=fds[3]))

    @property
    def socket_is_gone(self) -> bool:
        try:
            os.stat(SOCKET_FILE, dir_fd=self.lock)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return False

    def prepare(self) -> None:
        """Afterwards, the store has all that operators have changed."""
        # Each doubling of a threaded process's descriptor table takes tens of milliseconds: not in the pause.
        with suppress(OSError):
            highest = min(self.offer.sockets + 1024, os.sysconf("SC_OPEN_MAX") - 1)
            os.close(fcntl.fcntl(self.lock, fcntl.F_DUPFD, highest))
        self._ask(Prepare(os.getpid()), Prepared, 0)

    def pause(self) -> Parcel | None:
        """None if the old process has exited."""
        fds = self._ask(Pause(), Paused, 1)
        return unpack(socket.socket(fileno=fds[0])) if fds else None

    def stop(self) -> None:
        """Have it stop as on SIGTERM, and wait until it has exited."""
        with suppress(HungUp):
            self._line.send(Stop())
        self._line.wait(None)
        self._hear(Refusal, 0)

    def take_charge(self) -> None:
        if not (self.was_stopped or self._baton.take()):
            raise Refused(f"process {self.offer.pid} has called the handover off; its log says why")

    def hang_up(self) -> None:
        # A daemon's parent has the socket too, so closing alone would not do.
        with self._line.sock as sock, suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)

    def _ask(self, question: Message, answer: type[Message], descriptors: int) -> Sequence[int]:
        if self.has_exited:
            return ()
        # If it has hung up, its reason may still be waiting to be read.
        with suppress(HungUp):
            self._line.send(question)
        return self._hear(answer, descriptors)

    def _hear(self, answer: type[Message], descriptors: int) -> Sequence[int]:
        try:
            return self._expect(answer, descriptors)[1]
        except Stopping as stopping:
            self._wait_for_exit(stopping.exits_within)
        except HungUp:
            pass
        self.has_exited = True
        self.take_charge()
        return ()

    def _wait_for_exit(self, seconds: float) -> None:
        """The old process keeps the line open until it exits."""
        if not self._line.wait(seconds):
            raise Refused(f"process {self.offer.pid} is stopping, but has not exited within {span(seconds)}")
        self.was_stopped = True

    def _expect(self, kind: type[Message], descriptors: int) -> tuple[Message, Sequence[int]]:
        if not self._line.wait(_PATIENCE):
            raise Refused(f"the running process did not answer within {span(_PATIENCE)}")
        try:
            message, fds = self._line.receive(kind, Refusal)
        except HungUp:
            raise
        except LineBroken:
            raise Refused("the running process's answer is not understood") from None
        if isinstance(message, Refusal):
            if message.exits_within is not None:
                raise Stopping(message.exits_within)
            raise Refused(f"the running process refuses: {printable(message.reason)}")
        if len(fds) < descriptors:
            raise Refused("the running process's sockets do not fit in the limit on open files")
        return message, fds
