"""Re-reads a pool's credential files when they change."""

from collections.abc import Callable

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from lbservice.base.clock import Alarm, Clock
from lbservice.base.log import Log
from lbservice.base.workers import Workers
from lbservice.config.credentials import Credentials, load_credentials, stamps_of
from lbservice.config.settings import PoolSettings

_EVERY = 1.0


class CredentialWatch:
    """The last good set stays in use for as long as the new one does not load."""

    def __init__(
        self, clock: Clock, files: Workers, log: Log, on_change: Callable[[Credentials], None]
    ) -> None:
        self._files = files
        self._log = log
        self._on_change = on_change
        self._alarm = Alarm(clock, self._look)
        self._watched: tuple[PoolSettings, Credentials] | None = None
        self._looking: Deferred[None] | None = None
        self.problem: str | None = None

    def follow(self, pool: PoolSettings, credentials: Credentials) -> None:
        self.stop()
        self._watched, self.problem = (pool, credentials), None
        if credentials.stamps:
            self._alarm.set(_EVERY)

    def stop(self) -> None:
        self._alarm.clear()
        self._watched = None
        if self._looking is not None:
            self._looking.cancel()

    def _look(self) -> None:
        assert self._watched is not None
        pool, current = self._watched
        retry = self.problem is not None

        def load_if_changed() -> Credentials:
            if not retry and stamps_of(current.stamps) == current.stamps:
                return current
            return load_credentials(pool, may_wait=current.waiting)

        self._looking = self._files.run(load_if_changed).addBoth(self._looked)

    def _looked(self, result: Credentials | Failure) -> None:
        self._looking = None
        if self._watched is None:
            return
        pool, current = self._watched
        self._alarm.set(_EVERY)
        if isinstance(result, Failure):
            problem = f"the changed credentials do not load, so the earlier ones stay in use: {result.value}"
            if problem != self.problem:
                self._log.warning(problem)
            self.problem = problem
            return
        self._watched, self.problem = (pool, result), None
        if result != current:
            self._log.info("Loaded changed credentials")
            self._on_change(result)
