"""Operators' changes: one at a time, validated, stored, and only then applied."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from msgspec.structs import replace
from twisted.internet.defer import DeferredLock

from lbservice.base.address import Address
from lbservice.base.clock import Clock, WallClock
from lbservice.base.errors import BadInput, Refused, Unavailable
from lbservice.base.text import exact_span
from lbservice.config.settings import PoolSettings
from lbservice.config.values import MAX_SERVERS
from lbservice.discovery.membership import Membership, Seed
from lbservice.registry import Drain, Event, Registry, Rules, Status
from lbservice.reporting.previews import Preview
from lbservice.service.rehearsing import Rehearser
from lbservice.store.records import dump_local_drains
from lbservice.store.store import MayStillBeStored, Store

ListEdit = Callable[[list[Address]], Sequence[Address]]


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
    events: Sequence[Event]


class DrainRequest(Protocol):
    timeout: float | None
    over: float
    reason: str
    force: bool


@dataclass(frozen=True, slots=True)
class Control:
    """Callers must not cancel these coroutines, or a change could be stored and not applied.

    Each returns whether it changed anything.
    A ``preview_`` method rehearses the change, and so raises what the change would raise.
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
    _rehearser: Rehearser

    def would_cut_off(self, address: Address, *, removing: bool) -> bool:
        """Whether taking the server out would leave none that works. A removed default stays in reach."""
        stays = address == self._membership.default if removing else address in self._registry.drains.local
        return not stays and not self._registry.can_spare(address)

    async def preview_drain(self, address: Address, request: DrainRequest) -> Preview:
        def drain(registry: Registry, now: float) -> None:
            registry.drain(
                address, registry.plan_drain(address, self._asked_drain(request, "", now), request.force), now
            )

        return await self._rehearser.preview(drain)

    async def preview_undrain(self, address: Address) -> Preview:
        self._check_undrain(address)
        return await self._rehearser.preview(
            lambda registry, now: registry.undrain(address, now, ""), [address]
        )

    async def preview_failback(self, address: Address | None, over: float) -> Preview:
        return await self._rehearser.preview(lambda registry, now: registry.failback(address, over, now, ""))

    async def preview_servers(self, edit: ListEdit) -> Preview:
        listed = self._membership.listed
        servers, known = edit(list(listed)), set(listed)
        self._check_list(servers)
        added = [address for address in servers if address not in known]
        return await self._preview_members(lambda members: members.replace_list(servers, ""), added)

    async def preview_default(self, address: Address | None) -> Preview:
        self._check_default(address)
        return await self._preview_members(lambda members: members.replace_default(address, ""))

    async def preview_settings(self, rules: Rules, seed: Seed) -> Preview:
        return await self._preview_members(lambda members: members.configure(seed), rules=rules)

    async def preview_forget(self, address: Address) -> Preview:
        self._check_forget(address)
        was_missing, after = self._membership.absences.awaited.get(address), list[Status]()

        def forget(registry: Registry, now: float) -> None:
            self._membership.rehearse(lambda members: members.forget(address, "")).apply_to(registry, now, "")
            after.append(registry.status)

        preview = await self._rehearser.preview(forget)
        change = f"{address} is {'no longer' if was_missing else 'not'} missing, and the pool is {after[0]}"
        return replace(preview, summary=f"{preview.summary} Then {change}.")

    async def _preview_members(
        self, edit: Callable[[Membership], None], added: Sequence[Address] = (), rules: Rules | None = None
    ) -> Preview:
        def change(registry: Registry, now: float) -> None:
            registry.set_rules(rules or registry.rules, now)
            self._membership.rehearse(edit).apply_to(registry, now, "")

        return await self._rehearser.preview(change, added)

    def _asked_drain(self, request: DrainRequest, actor: str, now: float) -> Drain:
        timeout = request.timeout
        if timeout is None:
            timeout = max(self._settings().drain_timeout, request.over)
        if request.over > timeout:
            raise OverTooLong(request.over, timeout)
        return Drain(now, now + timeout, request.over, request.reason, actor)

    async def drain(self, address: Address, request: DrainRequest, actor: str) -> bool:
        async with self._changing():
            asked = self._asked_drain(request, actor, self._clock.seconds())
            drain = self._registry.plan_drain(address, asked, request.force)
            before = self._registry.drains.local.get(address)
            marks = {**self._registry.drains.local, address: drain}
            await self._save(dump_local_drains(marks, self._wall))
            self._registry.drain(address, drain, self._clock.seconds(), asked)
        return drain != before

    async def undrain(self, address: Address, actor: str) -> bool:
        """Applies even if it cannot be stored: it may be what ends an outage."""
        drains = self._registry.drains
        async with self._changing():
            self._check_undrain(address)
            was_drained = address in drains.local
            self._registry.undrain(address, self._clock.seconds(), actor)
            for key, value in dump_local_drains(drains.local, self._wall).items():
                self._store.save_soon(self._pool, key, value)
            await self._flush("the drain is lifted")
        return was_drained

    async def forget(self, address: Address, actor: str) -> bool:
        """Like an undrain, it applies even if it cannot be stored."""
        async with self._changing():
            self._check_forget(address)
            changed = self._membership.forget(address, actor)
            await self._flush("the server is forgotten")
        return changed

    def _check_forget(self, address: Address) -> None:
        self._store.require_loaded()
        if self._membership.can_forget(address):
            return
        discovery, row = self._settings().discovery, self._registry.find(address)
        if row.listed and not discovery.is_on:
            raise Refused(f"{address} is in the list; take it off with: lbservice set-servers")
        if row.listed:
            raise Refused(f"{discovery.type} discovery still lists {address}; forget it once it is dropped")
        raise Refused(f"{address} cannot be missing, since discovery has not dropped it")

    async def _flush(self, done: str) -> None:
        try:
            await self._store.flush()
        except Unavailable as error:
            raise Unavailable(f"{done}, but may return after a restart, since {error}") from None

    def _check_undrain(self, address: Address) -> None:
        # Until then, the drain may be one that is saved and not yet known.
        self._store.require_loaded()
        if address not in self._registry.drains.local:
            if address in self._registry.drains.fleet:
                raise Refused(f"{address} is drained fleet-wide; lift that with: lbservice undrain --fleet")
            self._registry.find(address)

    def failback(self, address: Address | None, over: float, actor: str) -> FailbackDone:
        """Never waits for the disk: there is nothing to keep but its event."""
        registry = self._registry
        plan = registry.plan_failback(address)
        closes = plan.closes
        with registry.listening() as events:
            changed = registry.failback(address, over, self._clock.seconds(), actor)
        done = FailbackDone(changed, plan.target.address.named, closes, plan.levels, events)
        self._settle()
        return done

    def _check_list(self, servers: Sequence[Address]) -> None:
        discovery = self._settings().discovery
        if discovery.is_on:
            raise Refused(f"{discovery.type} discovery owns this pool's list; drain a server instead")
        if len(servers) > MAX_SERVERS:
            raise BadInput(f"more than the limit of {MAX_SERVERS} servers")
        if not servers and self._membership.default is None:
            raise Refused("an empty list with no default would cut this node off")

    async def set_servers(self, edit: ListEdit, actor: str) -> bool:
        """``edit`` makes the new list from the one that stands when its turn comes."""
        async with self._changing():
            servers = edit(list(self._membership.listed))
            self._check_list(servers)
            if self._store.is_loaded and list(servers) == self._membership.listed:
                return False
            await self._save({"list": self._membership.list_record(servers)})
            self._membership.replace_list(servers, actor)
        return True

    def _check_default(self, address: Address | None) -> None:
        if address is None and not self._membership.listed:
            raise Refused("the list is empty, so having no default would cut this node off")

    async def set_default(self, address: Address | None, actor: str) -> bool:
        async with self._changing():
            self._check_default(address)
            changed = address != self._membership.default
            # Saved even if it is the same, so that a default from a kubeconfig no longer follows that file.
            await self._save({"default": self._membership.default_record(address)})
            self._membership.replace_default(address, actor)
        return changed

    async def _save(self, values: Mapping[str, object]) -> None:
        try:
            await self._store.save(self._pool, values)
        except MayStillBeStored as error:
            raise Unavailable(
                f"nothing was changed for now, since {error}; the change may yet be stored, "
                "and would apply if lbservice restarted before the disk had caught up"
            ) from None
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
