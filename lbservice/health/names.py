"""Tells the registry which addresses each of a pool's names has, so that each is checked on its own."""

from collections.abc import Callable
from contextlib import suppress

from twisted.internet.defer import Deferred

from lbservice.base.address import Address, as_ip
from lbservice.base.clock import Clock, sleep
from lbservice.base.outcome import Fault
from lbservice.base.workers import spawn
from lbservice.net.resolver import Resolver
from lbservice.registry import Registry

MOST_ADDRESSES = 16
# The resolver answers from memory between its lookups.
_ASK_EVERY = 1.0
# An address that has left the records stays this long, while its successor passes its first checks.
_OVERLAP = 3.0


class Names:
    """``is_direct`` is false for a name that an outbound proxy resolves."""

    def __init__(
        self, clock: Clock, registry: Registry, resolver: Resolver, is_direct: Callable[[Address], bool]
    ) -> None:
        self._clock = clock
        self._registry = registry
        self._resolver = resolver
        self._is_direct = is_direct
        self._following: dict[Address, Deferred[None]] = {}

    def follow(self) -> None:
        names = {name for name, row in self._registry.rows.items() if row.wanted and not as_ip(name.host)}
        for name in self._following.keys() - names:
            self._following.pop(name).cancel()
        for name in names - self._following.keys():
            self._following[name] = spawn(self._follow(name))

    @property
    def hosts(self) -> set[str]:
        return {name.host for name in self._following}

    def stop(self) -> None:
        while self._following:
            self._following.popitem()[1].cancel()

    async def _follow(self, name: Address) -> None:
        last_seen: dict[str, float] = {}
        while True:
            with suppress(Fault):
                ips = await self._resolver.resolve(name.host) if self._is_direct(name) else []
                now = self._clock.seconds()
                last_seen |= dict.fromkeys(ips, now)
                last_seen = {ip: seen for ip, seen in last_seen.items() if ips and seen > now - _OVERLAP}
                self._registry.set_records(name, list(last_seen)[:MOST_ADDRESSES], now)
            await sleep(self._clock, _ASK_EVERY)
