"""What an operator's change needs of a running pool: its parts, its turn, the store, and previews.

``operations`` has the changes. They are made one at a time, and are checked, stored and only then applied.
"""

import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from twisted.internet.defer import DeferredLock

from lbservice.base.address import Address
from lbservice.base.clock import Clock, WallClock, sleep
from lbservice.base.errors import Unavailable
from lbservice.config.settings import PoolSettings
from lbservice.discovery.membership import Membership
from lbservice.registry import Change, Drain, Registry, Rules, rehearse
from lbservice.reporting.previews import Preview, tell
from lbservice.store.records import dump_local_drains
from lbservice.store.store import MayStillBeStored, Store

_REHEARSAL_SLICE = 0.005


@dataclass(frozen=True, slots=True)
class Control:
    _name: str
    clock: Clock
    _wall: WallClock
    registry: Registry
    membership: Membership
    store: Store
    _lock: DeferredLock
    settings: Callable[[], PoolSettings]
    # Carries out at once whatever closing a change has made due.
    settle: Callable[[], None]
    _last_byte: Callable[[Address], float]
    # Takes the server, the seconds and the actor. It changes nothing but the record.
    note_drill: Callable[[Address, float, str], None]
    _preview_lock: DeferredLock = field(default_factory=DeferredLock)

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        async with self._lock:
            try:
                yield
            finally:
                self.settle()
        # So that the history of an acknowledged change survives a crash too.
        with suppress(Unavailable):
            await self.store.flush()

    def stored_form(self, local_drains: Mapping[Address, Drain]) -> dict[str, object]:
        return dump_local_drains(local_drains, self._wall)

    async def save_first(self, values: Mapping[str, object]) -> None:
        """For a change that is applied only once it is on disk."""
        try:
            await self.store.save(self._name, values)
        except MayStillBeStored as error:
            raise Unavailable(
                f"nothing was changed for now, since {error}; the change may yet be stored, "
                "and would apply if lbservice restarted before the disk had caught up"
            ) from None
        except Unavailable as error:
            raise Unavailable(f"nothing was changed, since {error}") from None

    async def save_afterwards(self, done: str, values: Mapping[str, object]) -> None:
        """For a change that has been applied already, as ``done`` says."""
        for key, value in values.items():
            self.store.save_soon(self._name, key, value)
        try:
            await self.store.flush()
        except Unavailable as error:
            raise Unavailable(f"{done}, but may return after a restart, since {error}") from None

    async def preview(self, change: Change, subjects: Sequence[Address] = (), why_idle: str = "") -> Preview:
        """Rehearses one change at a time, between turns of the traffic. Raises what the change would."""
        async with self._preview_lock:
            steps = rehearse(self.registry, change, self._last_byte, self.clock.seconds())
            try:
                while True:
                    pause_at = time.monotonic() + _REHEARSAL_SLICE
                    while time.monotonic() < pause_at:
                        next(steps)
                    await sleep(self.clock, 0)
            except StopIteration as end:
                return tell(end.value, subjects, why_idle)

    async def preview_members(
        self, edit: Callable[[Membership], None], added: Sequence[Address] = (), rules: Rules | None = None
    ) -> Preview:
        """Rehearses a change of the list or the default, and with ``rules`` a change of the settings."""

        def change(registry: Registry, now: float) -> None:
            registry.set_rules(rules or registry.rules, now)
            self.membership.rehearse(edit).apply_to(registry, now, "")

        return await self.preview(change, added)
