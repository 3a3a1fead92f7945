"""Waiting on a raw socket, without making a transport of it."""

from collections.abc import Callable
from typing import Protocol

from twisted.python.failure import Failure

from lbservice.base.clock import Reactor


class Poller(Protocol):
    """A call to ``ready`` is only a hint: it may come early, and it repeats until ``unwatch``."""

    def watch(self, fd: int, ready: Callable[[], None], *, writable: bool) -> None: ...

    def unwatch(self, fd: int, for_relay: bool = False) -> None:
        """Call this before closing the descriptor.

        With ``for_relay`` it must be joined at once, and a relay that is also the poller goes on watching.
        """


class Watch:
    """A descriptor as the reactor wants it described."""

    def __init__(self, fd: int, ready: Callable[[], None]) -> None:
        self._fd = fd
        self.doRead = self.doWrite = ready

    def fileno(self) -> int:
        return self._fd

    def logPrefix(self) -> str:
        return "lbservice"

    def connectionLost(self, reason: Failure) -> None:
        # An error on the socket arrives this way. The owner learns which from its next call on the socket.
        self.doRead()


class ReactorPoller:
    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._watches: dict[int, Watch] = {}

    def watch(self, fd: int, ready: Callable[[], None], *, writable: bool) -> None:
        watch = self._watches[fd] = Watch(fd, ready)
        (self._reactor.addWriter if writable else self._reactor.addReader)(watch)

    def unwatch(self, fd: int, for_relay: bool = False) -> None:
        watch = self._watches.pop(fd)
        # The reactor may hold an event for it still, and the number may be reused by then.
        watch.doRead = watch.doWrite = lambda: None
        self._reactor.removeReader(watch)
        self._reactor.removeWriter(watch)
