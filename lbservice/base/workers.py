"""Threads for the calls that can block: name lookups, files and the database."""

import threading
from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar

from twisted.internet.defer import Deferred
from twisted.internet.threads import deferToThreadPool
from twisted.python.threadpool import ThreadPool

from lbservice.base.clock import Reactor

P = ParamSpec("P")
T = TypeVar("T")


class Workers:
    """Unlike the reactor's pool, this is never joined: a stuck lookup or disk cannot hold up the exit."""

    def __init__(self, reactor: Reactor, name: str, threads: int) -> None:
        self._reactor = reactor
        self._pool = ThreadPool(0, threads, name)
        self._pool.threadFactory = partial(threading.Thread, daemon=True)  # type: ignore[assignment]
        self._pool.start()

    def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Deferred[T]:
        return deferToThreadPool(self._reactor, self._pool, function, *args, **kwargs)
