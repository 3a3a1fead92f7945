"""Work in the background: coroutines, and threads for the calls that can block."""

import threading
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, ParamSpec, TypeVar

from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.threads import deferToThreadPool
from twisted.python.threadpool import ThreadPool

from lbservice.base.clock import Reactor

P = ParamSpec("P")
T = TypeVar("T")


def spawn(work: Coroutine[Any, Any, Any]) -> Deferred[Any]:
    """Runs until it ends or is cancelled. Cancelling it logs no error."""
    return Deferred.fromCoroutine(work).addErrback(lambda failure: failure.trap(CancelledError))


class Workers:
    """Unlike the reactor's pool, this is never joined: a stuck lookup or disk cannot hold up the exit."""

    def __init__(self, reactor: Reactor, name: str, threads: int) -> None:
        self._reactor = reactor
        self._pool = ThreadPool(0, threads, name)
        self._pool.threadFactory = partial(threading.Thread, daemon=True)  # type: ignore[assignment]
        self._pool.start()

    def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Deferred[T]:
        return deferToThreadPool(self._reactor, self._pool, function, *args, **kwargs)
