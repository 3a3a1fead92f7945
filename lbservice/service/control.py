"""Operators' changes: one at a time, validated, stored, and only then applied."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from twisted.internet.defer import DeferredLock

from lbservice.base.address import Address
from lbservice.base.clock import Clock, WallClock
from lbservice.base.errors import BadInput, Refused, Unavailable
from lbservice.base.text import exact_span
from lbservice.config.settings import PoolSettings
from lbservice.config.values import MAX_SERVERS
from lbservice.discovery.membership import Membership
from lbservice.registry.registry import Registry
from lbservice.registry.rules import Policy
from lbservice.registry.server import Drain
from lbservice.registry.states import ACTIVE
from lbservice.reporting import explain
from lbservice.store.records import dump_drains, forced_among
from lbservice.store.store import Store


class OverTooLong(BadInput):
    def __init__(self, over: float, timeout: float) -> None:
        self.over, self.timeout = exact_span(over), exact_span(timeout)
        super().__init__(f"over: {self.over} does not fit in a timeout of {self.timeout}")


class FailbackDone(NamedTuple):
    changed: bool
    target: Address
    closes: int
    # Under the spread policy, a failback levels the load and favours no server.
    levels: bool


class DrainRequest(Protocol):
    timeout: float | None
    over: float
    reason: str
    force: bool


@dataclass(frozen=True, slots=True)
class Control:
    """Callers must not cancel these coroutines, or a change could be stored and not applied.

    Each returns whether it changed anything.
    A ``preview_`` method says what the change would do, or raises what it would raise.
    """

    _pool: str
    _clock: Clock
    _wall: WallClock
    _registry: Registry
    _membership: Membership
    _store: Store
    _lock: DeferredLock
    _settings: Callable[[], PoolSettings]
    # Carries out at once whatever closing a change has made due.
    _settle: Callable[[], None]

    def would_cut_off(self, address: Address, *, removing: bool) -> bool:
        """Whether taking the server out would leave none that works. A removed default stays in reach."""
        stays = address == self._membership.default if removing else address in self._registry.drains.local
        return not stays and not self._registry.can_spare(address)

    def preview_fallback(self, address: Address) -> str | None:
        return explain.fallback_warning(self._registry, address)

    def preview_drain(self, address: Address, request: DrainRequest) -> str:
        drain = self._registry.plan_drain(address, self._asked_drain(request, ""), True)
        return explain.drain_effect(self._registry, address, drain, self._clock.seconds())

    def preview_undrain(self, address: Address) -> str:
        return explain.undrain_effect(self._registry, address)

    def preview_failback(self, address: Address | None, over: float) -> str:
        return explain.failback_effect(self._registry, address, over)

    def preview_addition(self) -> str:
        self._check_list_is_ours()
        return "Closes nothing. The server is checked first, and becomes good once its checks pass."

    def preview_removal(self, address: Address) -> str:
        effect, listed = explain.removal_effect(self._registry, address), self._membership.listed
        if address not in listed:
            raise Refused(f"{address} is not in the list")
        self._check_list([other for other in listed if other != address])
        return effect

    def _asked_drain(self, request: DrainRequest, actor: str) -> Drain:
        timeout = request.timeout
        if timeout is None:
            timeout = max(self._settings().drain_timeout, request.over)
        if request.over > timeout:
            raise OverTooLong(request.over, timeout)
        now = self._clock.seconds()
        return Drain(now, now + timeout, request.over, request.reason, actor)

    async def drain(self, address: Address, request: DrainRequest, actor: str) -> bool:
        async with self._changing():
            asked = self._asked_drain(request, actor)
            drain = self._registry.plan_drain(address, asked, request.force)
            before = self._registry.drains.local.get(address)
            marks = {**self._registry.drains.local, address: drain}
            await self._save("drains", dump_drains(marks, self._wall))
            self._store.save_soon(self._pool, "forced drains", forced_among(marks) or None)
            self._registry.drain(address, drain, self._clock.seconds(), asked)
        return drain != before

    async def undrain(self, address: Address, actor: str) -> bool:
        """Applies even if it cannot be stored: it may be what ends an outage."""
        drains = self._registry.drains
        async with self._changing():
            # Until then, the drain may be one that is saved and not yet known.
            self._store.require_loaded()
            was_drained = address in drains.local
            if not was_drained:
                if address in drains.fleet:
                    raise Refused(
                        f"{address} is drained fleet-wide; lift that with: lbservice undrain --fleet"
                    )
                self._registry.find(address)
            self._registry.undrain(address, self._clock.seconds(), actor)
            self._store.save_soon(self._pool, "drains", dump_drains(drains.local, self._wall))
            try:
                await self._store.flush()
            except Unavailable as error:
                raise Unavailable(
                    f"the drain is lifted, but may return after a restart, since {error}"
                ) from None
        return was_drained

    def failback(self, address: Address | None, over: float, actor: str) -> FailbackDone:
        """Never waits for the disk: there is nothing to keep but its event."""
        plan, levels = self._registry.plan_failback(address), self._registry.rules.policy is Policy.SPREAD
        changed = bool(plan.closes) or not (levels or plan.target.state is ACTIVE)
        done = FailbackDone(changed, plan.target.address.named, plan.closes, levels)
        self._registry.failback(address, over, self._clock.seconds(), actor)
        self._settle()
        return done

    def _check_list_is_ours(self) -> None:
        discovery = self._settings().discovery
        if discovery.is_on:
            raise Refused(f"{discovery.type} discovery owns this pool's list; drain a server instead")

    def _check_list(self, servers: Sequence[Address]) -> None:
        self._check_list_is_ours()
        if len(servers) > MAX_SERVERS:
            raise BadInput(f"more than the limit of {MAX_SERVERS} servers")
        if not servers and self._membership.default is None:
            raise Refused("an empty list with no default would cut this node off")

    async def set_servers(self, edit: Callable[[list[Address]], Sequence[Address]], actor: str) -> bool:
        """``edit`` makes the new list from the one that stands when its turn comes."""
        async with self._changing():
            servers = edit(list(self._membership.listed))
            self._check_list(servers)
            if self._store.is_loaded and list(servers) == self._membership.listed:
                return False
            await self._save("list", self._membership.list_record(servers))
            self._membership.replace_list(servers, actor)
        return True

    async def set_default(self, address: Address | None, actor: str) -> bool:
        async with self._changing():
            if address is None and not self._membership.listed:
                raise Refused("the list is empty, so having no default would cut this node off")
            changed = address != self._membership.default
            # Saved even if it is the same, so that a default from a kubeconfig no longer follows that file.
            await self._save("default", self._membership.default_record(address))
            self._membership.apply_stored_default(actor)
        return changed

    async def _save(self, key: str, value: object) -> None:
        try:
            await self._store.save(self._pool, key, value)
        except Unavailable as error:
            raise Unavailable(f"nothing was changed, since {error}") from None

    @asynccontextmanager
    async def _changing(self) -> AsyncIterator[None]:
        async with self._lock:
            try:
                yield
            finally:
                self._settle()
        # So that the history of an acknowledged change survives a crash too.
        with suppress(Unavailable):
            await self._store.flush()
