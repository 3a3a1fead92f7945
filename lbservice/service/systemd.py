"""systemd's protocols: readiness, the watchdog and socket activation."""

import os
import socket
from contextlib import suppress
from pathlib import Path

from lbservice.base.clock import Alarm, Clock
from lbservice.base.errors import BadInput

_FIRST_PASSED_FD = 3


def _environment_at_start() -> dict[str, str]:
    """Importing Twisted's endpoints takes LISTEN_FDS out of ``os.environ``, and twistd may have done so."""
    with suppress(OSError):
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        return dict(entry.partition("=")[::2] for entry in entries)
    return {}


def inherited_sockets() -> list[socket.socket]:
    environment = _environment_at_start() | dict(os.environ)
    count = environment.get("LISTEN_FDS", "0")
    if environment.get("LISTEN_PID") != str(os.getpid()) or not count.isdigit():
        return []
    sockets = []
    for fd in range(_FIRST_PASSED_FD, _FIRST_PASSED_FD + int(count)):
        try:
            sock = socket.socket(fileno=fd)
            usable = sock.family in (socket.AF_INET, socket.AF_INET6) and sock.type == socket.SOCK_STREAM
        except OSError:
            usable = False
        if not usable:
            raise BadInput("socket activation: not a TCP socket; use ListenStream=IP:PORT")
        sockets.append(sock)
    return sockets


class Notifier:
    """Does nothing unless systemd listens. The reactor feeds the watchdog, so a stuck one shows."""

    def __init__(self, clock: Clock) -> None:
        self._alarm = Alarm(clock, self._feed_watchdog)
        name = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + name[1:] if name.startswith("@") else name
        # Made now, since there may be no descriptor to spare later.
        self._sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._sock.setblocking(False)
        microseconds = os.environ.get("WATCHDOG_USEC", "")
        is_ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._period = int(microseconds) / 3e6 if microseconds.isdigit() and is_ours else 0.0

    def ready(self) -> None:
        self._send("READY=1")
        if self._period:
            self._feed_watchdog()

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def stop(self) -> None:
        self._alarm.clear()

    def _feed_watchdog(self) -> None:
        self._send("WATCHDOG=1")
        self._alarm.set(self._period)

    def _send(self, message: str) -> None:
        if self._address:
            with suppress(OSError):
                self._sock.sendto(message.encode(), self._address)
