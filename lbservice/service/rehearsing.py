"""Runs a pool's rehearsals, one at a time and between turns of its traffic."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from twisted.internet.defer import DeferredLock

from lbservice.base.address import Address
from lbservice.base.clock import Clock, sleep
from lbservice.registry import Change, Registry, rehearse
from lbservice.reporting.previews import Preview, tell

_SLICE = 0.005


@dataclass(frozen=True, slots=True)
class Rehearser:
    _clock: Clock
    _registry: Registry
    _last_byte: Callable[[Address], float]
    _lock: DeferredLock = field(default_factory=DeferredLock)

    async def preview(self, change: Change, subjects: Sequence[Address] = ()) -> Preview:
        """Raises what the change would raise."""
        async with self._lock:
            steps = rehearse(self._registry, change, self._last_byte, self._clock.seconds())
            try:
                while True:
                    pause_at = time.monotonic() + _SLICE
                    while time.monotonic() < pause_at:
                        next(steps)
                    await sleep(self._clock, 0)
            except StopIteration as end:
                return tell(end.value, subjects)
