"""Each change that an operator can ask of one pool, declared once.

An operation has its body, its check, its rehearsal, its effect and its sentence. The API's routes, their
description, the pages' forms and the commands are all made from these classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from lbservice.base.address import Address
from lbservice.base.errors import BadInput, Refused
from lbservice.base.text import exact_span, plural
from lbservice.config.values import MAX_SERVERS
from lbservice.registry import Drain as DrainMark
from lbservice.registry import Registry, Status
from lbservice.reporting.previews import Preview, side_effects
from lbservice.service import bodies

if TYPE_CHECKING:
    # The commands import this file, and should start without the rest of the service.
    from lbservice.service.control import Control

B = TypeVar("B", bound=bodies.Body)

POOL_PATH = "/api/pools/{pool}"
SERVER_PATH = POOL_PATH + "/servers/{address}"


class Result(NamedTuple):
    changed: bool
    # What a page says if it changed something, and if it did not.
    did: str
    idle: str

    @property
    def sentence(self) -> str:
        return f"{self.did}." if self.changed else f"Nothing changed: {self.idle}."


@dataclass(frozen=True)
class Operation(Generic[B]):
    """``address`` is None if the operation concerns the whole pool."""

    # The last part of its path, and the paths that the API offers it under, each with its description.
    name: ClassVar[str]
    offered: ClassVar[dict[str, str]] = {}
    method: ClassVar[str] = "POST"
    body_type: ClassVar[type[bodies.Body]] = bodies.Nothing

    pool: "Control"
    address: Address | None
    body: B

    @classmethod
    def preview_path(cls, parent: str) -> str:
        """A preview has a route of its own, so that an older service cannot take it for the change."""
        return f"{parent}/{cls.name}/preview"

    @staticmethod
    def needs_force(pool: "Control", address: Address) -> bool:
        """Whether it would leave no server that works."""
        return False

    @property
    def server(self) -> Address:
        assert self.address is not None
        return self.address

    async def preview(self) -> Preview:
        """Raises what the change would raise."""
        self._check()
        if self._would_change():
            return await self._rehearse()
        return await self.pool.preview(lambda twin, now: None, why_idle=self._why_idle())

    async def perform(self, actor: str) -> Result:
        """Callers must not cancel this, or a change could be stored and not applied."""
        async with self.pool.changing():
            self._check()
            return await self._apply(actor)

    def _check(self) -> None:
        """Raises if the pool, as it is now, forbids the change."""

    def _would_change(self) -> bool:
        raise NotImplementedError

    def _why_idle(self) -> str:
        """Why it changes nothing, if it does not. The preview and the result both say this."""
        raise NotImplementedError

    async def _rehearse(self) -> Preview:
        raise NotImplementedError

    async def _apply(self, actor: str) -> Result:
        raise NotImplementedError


class Drain(Operation[bodies.DrainBody]):
    name, body_type = "drain", bodies.DrainBody
    offered: ClassVar = {
        SERVER_PATH: "Drain the server. It gets no new connections, and its open ones are closed"
        " at a deadline. The drain lasts until it is lifted."
    }

    @staticmethod
    def needs_force(pool: "Control", address: Address) -> bool:
        earlier = pool.registry.drains.local.get(address)
        return not (earlier and earlier.forced) and not pool.registry.can_spare(address)

    def _asked(self, actor: str, now: float) -> DrainMark:
        body, usual = self.body, max(self.pool.settings().drain_timeout, self.body.over)
        timeout = usual if body.timeout is None else body.timeout
        return DrainMark(now, now + timeout, body.over, body.reason, actor)

    def _would_change(self) -> bool:
        registry = self.pool.registry
        earlier = registry.drains.local.get(self.server)
        # A preview does not know who will ask, and takes it to be the same person as before.
        asked = self._asked(earlier.actor if earlier else "", self.pool.clock.seconds())
        return registry.plan_drain(self.server, asked, self.body.force) != earlier

    @property
    def _set_aside(self) -> str:
        return f"drain of {self.server} is set aside until another server works"

    def _why_idle(self) -> str:
        if self.pool.registry.drains.is_set_aside(self.server):
            return f"the {self._set_aside}"
        return f"{self.server} is drained already"

    async def _rehearse(self) -> Preview:
        def drain(registry: Registry, now: float) -> None:
            planned = registry.plan_drain(self.server, self._asked("", now), self.body.force)
            registry.drain(self.server, planned, now)

        return await self.pool.preview(drain)

    async def _apply(self, actor: str) -> Result:
        pool, server, registry = self.pool, self.server, self.pool.registry
        asked = self._asked(actor, pool.clock.seconds())
        planned = registry.plan_drain(server, asked, self.body.force)
        changed = planned != registry.drains.local.get(server)
        await pool.save_first(pool.stored_form({**registry.drains.local, server: planned}))
        registry.drain(server, planned, pool.clock.seconds(), asked)
        did = f"The {self._set_aside}" if registry.drains.is_set_aside(server) else f"{server} is drained"
        return Result(changed, did, self._why_idle())


class Undrain(Operation[bodies.Nothing]):
    """It applies even if it cannot be stored, since it may be what ends an outage."""

    name = "undrain"
    offered: ClassVar = {
        SERVER_PATH: "Lift this node's drain of the server. No client is moved back."
        " A fleet drain cannot be lifted here."
    }

    def _check(self) -> None:
        # Until the store has been read, the drain may be one that is saved and not yet known.
        self.pool.store.require_loaded()
        server, registry = self.server, self.pool.registry
        if server not in registry.drains.local:
            if server in registry.drains.fleet:
                raise Refused(
                    f"{server} is drained fleet-wide; lift that with: lbservice undrain --fleet {server}, "
                    "adding --holder NAME if the drain is someone else's"
                )
            registry.find(server)

    def _would_change(self) -> bool:
        return self.server in self.pool.registry.drains.local

    def _why_idle(self) -> str:
        return f"{self.server} is not drained"

    async def _rehearse(self) -> Preview:
        server = self.server
        return await self.pool.preview(lambda twin, now: twin.undrain(server, now, ""), [server])

    async def _apply(self, actor: str) -> Result:
        pool, server, registry = self.pool, self.server, self.pool.registry
        changed = self._would_change()
        registry.undrain(server, pool.clock.seconds(), actor)
        await pool.save_afterwards("the drain is lifted", pool.stored_form(registry.drains.local))
        return Result(changed, f"The drain of {server} is lifted", self._why_idle())


class Forget(Operation[bodies.Nothing]):
    """Like an undrain, it applies even if it cannot be stored."""

    name = "forget"
    offered: ClassVar = {
        SERVER_PATH: "Forget a missing server that is gone for good. It then no longer keeps the pool"
        " degraded. This is refused if discovery has not dropped the server."
    }

    def _check(self) -> None:
        pool, server = self.pool, self.server
        pool.store.require_loaded()
        if pool.membership.can_forget(server):
            return
        discovery, row = pool.settings().discovery, pool.registry.find(server)
        if row.listed and not discovery.is_on:
            raise Refused(f"{server} is in the list; take it off with: lbservice set-servers")
        if row.listed:
            raise Refused(f"{discovery.type} discovery still lists {server}; forget it once it is dropped")
        raise Refused(f"{server} cannot be missing, since discovery has not dropped it")

    def _would_change(self) -> bool:
        changed: list[bool] = []
        self.pool.membership.rehearse(lambda members: changed.append(members.forget(self.server, "")))
        return changed[0]

    def _why_idle(self) -> str:
        return f"{self.server} is not missing"

    async def _rehearse(self) -> Preview:
        server, membership = self.server, self.pool.membership
        was_missing, after = membership.absences.awaited.get(server), list[Status]()

        def forget(registry: Registry, now: float) -> None:
            membership.rehearse(lambda members: members.forget(server, "")).apply_to(registry, now, "")
            after.append(registry.status)

        preview = await self.pool.preview(forget)
        change = f"{server} is {'no longer' if was_missing else 'not'} missing, and the pool is {after[0]}"
        return replace(preview, summary=f"{preview.summary} Then {change}.")

    async def _apply(self, actor: str) -> Result:
        changed = self.pool.membership.forget(self.server, actor)
        await self.pool.save_afterwards("the server is forgotten", {})
        return Result(changed, f"{self.server} is forgotten", self._why_idle())


class Failback(Operation[bodies.FailbackBody]):
    name, body_type = "failback", bodies.FailbackBody
    offered: ClassVar = {
        POOL_PATH: "Move every connection to the active server, or else to the best one."
        " Connections on the other servers are closed, so that their clients reconnect.",
        SERVER_PATH: "Move every connection to this server, which must be good."
        " Connections on the other servers are closed, so that their clients reconnect.",
    }

    def _would_change(self) -> bool:
        return self.pool.registry.copy().failback(self.address, self.body.over, self.pool.clock.seconds(), "")

    def _why_idle(self) -> str:
        plan = self.pool.registry.plan_failback(self.address)
        if plan.levels:
            return "the load is level already"
        return f"{plan.target.address.named} has all the traffic already"

    async def _rehearse(self) -> Preview:
        address, over = self.address, self.body.over
        return await self.pool.preview(lambda twin, now: twin.failback(address, over, now, ""))

    async def perform(self, actor: str) -> Result:
        """It waits neither for other changes nor for the disk: there is nothing to keep but its event."""
        registry, over = self.pool.registry, self.body.over
        plan = registry.plan_failback(self.address)
        target, count = plan.target.address.named, plural(plan.closes, "connection")
        with registry.listening() as events:
            changed = registry.failback(self.address, over, self.pool.clock.seconds(), actor)
        self.pool.settle()
        if registry.plan_failback(target).closes:
            doing = "Levelling the load" if plan.levels else f"Failing back to {target}"
            did = f"{doing}: {count} will be closed {f'over {exact_span(over)}' if over else 'once quiet'}"
        elif plan.levels:
            did = f"Levelled the load by closing {count}"
        else:
            did = f"Failed back to {target}, and closed {count}"
        return Result(changed, ". ".join([did, *side_effects(events)]), self._why_idle())


class _ListEdit(Operation[B]):
    """Makes a new list from the one that stands when its turn comes."""

    def _edit(self, listed: list[Address]) -> list[Address]:
        raise NotImplementedError

    def _did(self, added: list[Address]) -> str:
        return "Replaced the list"

    def _would_change(self) -> bool:
        listed = self.pool.membership.listed
        return self._edit(listed) != listed

    def _why_idle(self) -> str:
        return "the list is the same"

    def _new_list(self) -> tuple[list[Address], list[Address]]:
        """The whole list, and the servers that are new in it."""
        listed = self.pool.membership.listed
        servers, known = self._edit(listed), set(listed)
        return servers, [address for address in servers if address not in known]

    def _check(self) -> None:
        servers, discovery = self._edit(self.pool.membership.listed), self.pool.settings().discovery
        if discovery.is_on:
            raise Refused(f"{discovery.type} discovery owns this pool's list; drain a server instead")
        if len(servers) > MAX_SERVERS:
            raise BadInput(f"more than the limit of {MAX_SERVERS} servers")
        if not servers and self.pool.membership.default is None:
            raise Refused("an empty list with no default would cut this node off")

    async def _rehearse(self) -> Preview:
        servers, added = self._new_list()
        preview = await self.pool.preview_members(lambda members: members.replace_list(servers, ""), added)
        if servers:
            return preview
        emptied = f"The list is then empty, which leaves only the default, {self.pool.membership.default}."
        return replace(preview, summary=f"{preview.summary} {emptied}")

    async def _apply(self, actor: str) -> Result:
        membership, (servers, added) = self.pool.membership, self._new_list()
        changed = self._would_change()
        if changed or not self.pool.store.is_loaded:
            await self.pool.save_first({"list": membership.list_record(servers)})
            membership.replace_list(servers, actor)
        return Result(changed, self._did(added), self._why_idle())


class SetServers(_ListEdit[bodies.ServersBody]):
    name, method, body_type = "servers", "PUT", bodies.ServersBody
    offered: ClassVar = {
        POOL_PATH: "Replace the list of servers."
        " This is refused if discovery is on, or if no server would be left."
    }

    @classmethod
    def preview_path(cls, parent: str) -> str:
        """Under ``servers``, the word "preview" would be taken for a server's address."""
        return f"{parent}/list/preview"

    def _edit(self, listed: list[Address]) -> list[Address]:
        return list(self.body.servers)


class Add(_ListEdit[bodies.AddBody]):
    name, body_type = "add", bodies.AddBody

    def _edit(self, listed: list[Address]) -> list[Address]:
        return list(dict.fromkeys([*listed, *self.body.address]))

    def _did(self, added: list[Address]) -> str:
        return f"Added {_named(added)} to the list"

    def _why_idle(self) -> str:
        return f"the list has {_named(self.body.address)} already"


class Remove(_ListEdit[bodies.RemoveBody]):
    name, body_type = "remove", bodies.RemoveBody

    @staticmethod
    def needs_force(pool: "Control", address: Address) -> bool:
        """A default stays in reach when it leaves the list."""
        return address != pool.membership.default and not pool.registry.can_spare(address)

    def _edit(self, listed: list[Address]) -> list[Address]:
        if self.server in listed and not self.body.force and self.needs_force(self.pool, self.server):
            raise Refused(f"removing {self.server} would leave no working server")
        return [other for other in listed if other != self.server]

    def _did(self, added: list[Address]) -> str:
        return f"Removed {self.server} from the list"

    def _why_idle(self) -> str:
        return f"{self.server} is not in the list"


class SetDefault(Operation[bodies.DefaultBody]):
    name, method, body_type = "default", "PUT", bodies.DefaultBody
    offered: ClassVar = {
        POOL_PATH: "Set or clear the default server. That is the server to use when no listed one works."
    }

    def _check(self) -> None:
        if self.body.address is None and not self.pool.membership.listed:
            raise Refused("the list is empty, so having no default would cut this node off")

    def _would_change(self) -> bool:
        return bool(self.body.address != self.pool.membership.default)

    def _why_idle(self) -> str:
        return f"{self.body.address} is the default already" if self.body.address else "there is no default"

    async def _rehearse(self) -> Preview:
        return await self.pool.preview_members(lambda members: members.replace_default(self.body.address, ""))

    async def _apply(self, actor: str) -> Result:
        membership, default = self.pool.membership, self.body.address
        changed = self._would_change()
        # Saved even if it is the same, so that a default from a kubeconfig no longer follows that file.
        await self.pool.save_first({"default": membership.default_record(default)})
        membership.replace_default(default, actor)
        return Result(changed, "Changed the default", self._why_idle())


def _named(addresses: Sequence[Address]) -> str:
    return ", ".join(map(str, addresses)) if len(addresses) <= 5 else plural(len(addresses), "server")


OPERATIONS: dict[str, type[Operation[Any]]] = {
    kind.name: kind for kind in (SetServers, SetDefault, Add, Remove, Drain, Undrain, Forget, Failback)
}
# Each operation of the API, with the path that it is under. Add and Remove are only on the pages.
ROUTES = [(kind, parent) for kind in OPERATIONS.values() for parent in kind.offered]
