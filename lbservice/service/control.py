"""Operators' changes: one at a time, validated, stored, and only then applied."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from lbservice.base.address import Address
from lbservice.base.errors import BadInput, Refused, Unavailable
from lbservice.base.text import span
from lbservice.config.values import MAX_SERVERS
from lbservice.registry.server import Drain
from lbservice.service.pool import Pool
from lbservice.store.records import dump_drains


@dataclass(frozen=True, slots=True)
class DrainRequest:
    timeout: float | None = None
    over: float = 0.0
    reason: str = ""
    force: bool = False


class Control:
    """Callers must not cancel these coroutines, or a change could be stored and not applied."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._registry = pool.registry
        self._store = pool.shared.store
        self._now: Callable[[], float] = pool.shared.reactor.seconds

    def plan_drain(self, address: Address, request: DrainRequest, actor: str) -> Drain:
        timeout = request.timeout
        if timeout is None:
            timeout = max(self._pool.settings.drain_timeout, request.over)
        if request.over > timeout:
            raise BadInput(f"over: {span(request.over)} does not fit in a timeout of {span(timeout)}")
        now = self._now()
        drain = Drain(now, now + timeout, request.over, request.reason, actor)
        return self._registry.plan_drain(address, drain, request.force)

    async def drain(self, address: Address, request: DrainRequest, actor: str) -> None:
        async with self._changing():
            drain = self.plan_drain(address, request, actor)
            marks = {**self._registry.drains.local, address: drain}
            await self._save("drains", dump_drains(marks, self._pool.shared.wall))
            self._registry.drain(address, drain, self._now())

    async def undrain(self, address: Address, actor: str) -> None:
        """Applies even if it cannot be stored: it may be what ends an outage."""
        drains = self._registry.drains
        async with self._changing():
            if address not in drains.local:
                if address in drains.fleet:
                    raise Refused(
                        f"{address} is drained fleet-wide; lift that with: lbservice undrain --fleet"
                    )
                self._registry.find(address)
            self._registry.undrain(address, self._now(), actor)
            self._store.save_soon(
                self._pool.name, "drains", dump_drains(drains.local, self._pool.shared.wall)
            )
            try:
                await self._store.flush()
            except Unavailable as error:
                raise Unavailable(
                    f"the drain is lifted, but may return after a restart, since {error}"
                ) from None

    def failback(self, address: Address | None, over: float, actor: str) -> None:
        """Never waits for the disk: there is nothing to keep but its event."""
        self._registry.failback(address, over, self._now(), actor)
        self._pool.driver.settle()

    def check_list_is_ours(self) -> None:
        discovery = self._pool.settings.discovery
        if discovery.is_on:
            raise Refused(f"{discovery.type} discovery owns this pool's list; drain a server instead")

    def check_list(self, servers: Sequence[Address]) -> None:
        self.check_list_is_ours()
        if len(servers) > MAX_SERVERS:
            raise BadInput(f"more than the limit of {MAX_SERVERS} servers")
        if not servers and self._registry.default is None:
            raise Refused("an empty list with no default would cut this node off")

    async def set_servers(self, edit: Callable[[list[Address]], Sequence[Address]], actor: str) -> None:
        """``edit`` makes the new list from the one that stands when its turn comes."""
        membership = self._pool.membership
        async with self._changing():
            servers = edit(list(membership.listed))
            self.check_list(servers)
            await self._save("list", membership.list_record(servers))
            membership.replace_list(servers, actor)

    async def set_default(self, address: Address | None, actor: str) -> None:
        membership = self._pool.membership
        async with self._changing():
            if address is None and not membership.listed:
                raise Refused("the list is empty, so having no default would cut this node off")
            await self._save("default", membership.default_record(address))
            membership.apply_stored_default(actor)

    async def _save(self, key: str, value: object) -> None:
        try:
            await self._store.save(self._pool.name, key, value)
        except Unavailable as error:
            raise Unavailable(f"nothing was changed, since {error}") from None

    @asynccontextmanager
    async def _changing(self) -> AsyncIterator[None]:
        async with self._pool.change_lock:
            try:
                yield
            finally:
                self._pool.driver.settle()
        # So that the history of an acknowledged change survives a crash too.
        with suppress(Unavailable):
            await self._store.flush()
