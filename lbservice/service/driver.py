"""Turns the registry's deadlines into a timer, and its orders into closings."""

from collections.abc import Callable
from typing import Protocol

from lbservice.base.address import Address
from lbservice.base.clock import Alarm, Clock
from lbservice.registry.registry import Registry


class Closer(Protocol):
    def last_byte(self, server: Address) -> float: ...
    def close(self, server: Address, count: int, serials: range, reason: str) -> None: ...


class Driver:
    """Owns a pool's only policy timer. ``on_change`` is called when its servers or their order changed."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._alarm = Alarm(clock, self.settle)
        self._parts: tuple[Registry, Closer, Callable[[], None]] | None = None
        self._awake = False
        self._version = -1

    def start(self, registry: Registry, closer: Closer, on_change: Callable[[], None]) -> None:
        self._parts = (registry, closer, on_change)

    def stop(self) -> None:
        self._parts = None
        self._alarm.clear()

    def wake(self) -> None:
        if self._parts is not None and not self._awake:
            self._awake = True
            self._alarm.set(0)

    def settle(self) -> None:
        if self._parts is None:
            return
        registry, closer, on_change = self._parts
        now = self._clock.seconds()
        self._awake = True
        try:
            while orders := registry.advance(now, closer.last_byte):
                for order in orders:
                    closer.close(order.server, order.count, order.serials, order.reason)
        finally:
            self._awake = False
        deadline = registry.next_deadline()
        if deadline is None:
            self._alarm.clear()
        else:
            self._alarm.set(deadline - now)
        if self._version != registry.version:
            self._version = registry.version
            on_change()
