"""Re-reads a pool's credential files when they change."""

from collections.abc import Callable
from pathlib import Path

from twisted.internet.defer import CancelledError, succeed

from lbservice.base.clock import Clock, sleep
from lbservice.base.errors import ReadFailed
from lbservice.base.log import Log
from lbservice.base.workers import Workers, spawn
from lbservice.config.credentials import Credentials, SecretReader, Stamp, load_credentials, stamp_of
from lbservice.config.settings import PoolSettings

_EVERY = 1.0


class CredentialWatch:
    """The last good set stays in use for as long as the new one does not load."""

    def __init__(
        self, clock: Clock, files: Workers, log: Log, on_change: Callable[[Credentials], None]
    ) -> None:
        self._clock = clock
        self._files = files
        self._log = log
        self._on_change = on_change
        self._running = succeed(None)
        self.problem: str | None = None

    def follow(self, pool: PoolSettings, credentials: Credentials) -> None:
        self.stop()
        self.problem = None
        if credentials.stamps:
            self._running = spawn(self._watch(pool, credentials))

    def stop(self) -> None:
        self._running.cancel()

    async def _watch(self, pool: PoolSettings, current: Credentials) -> None:
        # Of the files as they were last read, whether or not they loaded.
        stamps: dict[Path, Stamp] | None = current.stamps
        while True:
            await sleep(self._clock, _EVERY)
            if stamps is not None and await self._files.run(_unchanged, stamps):
                continue
            reader = SecretReader()
            stamps = reader.stamps
            try:
                loaded = await self._files.run(load_credentials, pool, current.waiting, reader)
            except CancelledError:
                raise
            except Exception as error:
                if isinstance(error, ReadFailed):
                    stamps = None
                problem = f"the changed credentials do not load, so the earlier ones stay in use: {error}"
                if problem != self.problem:
                    self._log.warning(problem)
                self.problem = problem
                continue
            changed, current, self.problem = loaded != current, loaded, None
            if changed:
                self._log.info("Loaded changed credentials")
                self._on_change(loaded)


def _unchanged(stamps: dict[Path, Stamp]) -> bool:
    return all(stamp_of(path) == stamp for path, stamp in stamps.items())
