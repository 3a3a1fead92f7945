"""The changes that the pages offer: what each would do, and doing it."""

from dataclasses import dataclass, replace

from lbservice.admin import explain
from lbservice.admin.requests import DRAIN_KEYS, read_drain
from lbservice.base.address import Address
from lbservice.base.errors import Refused
from lbservice.config import values
from lbservice.config.fields import Fields
from lbservice.service.control import Control
from lbservice.service.pool import Pool

FORM_KEYS = (*DRAIN_KEYS, "address")
DONE = {
    "drain": "Draining. The count below shows what remains.",
    "undrain": "The drain is lifted.",
    "failback": "Failed back.",
    "remove": "Removed from the list.",
    "add": "Added to the list.",
}


@dataclass(frozen=True, slots=True)
class Action:
    """``address`` is None for ``add``, and for a ``failback`` to the best server."""

    name: str
    pool: Pool
    address: Address | None
    fields: Fields

    def effect(self) -> str:
        """Raises what doing it would."""
        registry, control = self.pool.registry, Control(self.pool)
        if self.name == "failback":
            return explain.failback_effect(registry, registry.plan_failback(self.address), self._over())
        if self.address is None:
            control.check_list_is_ours()
            return "Closes nothing. The server is checked first, and becomes good once its checks pass."
        if self.name == "undrain":
            return explain.undrain_effect(registry.servers.get(self.address))
        server = registry.find(self.address)
        if self.name == "remove":
            if not server.listed:
                raise Refused(f"{self.address} is not in the list")
            control.check_list([address for address in registry.listed if address != self.address])
            return explain.removal_effect(registry, server)
        drain = control.plan_drain(self.address, replace(read_drain(self.fields), force=True), "")
        return explain.drain_effect(registry, server, drain, self.pool.shared.reactor.seconds())

    async def perform(self, actor: str) -> None:
        control, address = Control(self.pool), self.address
        if self.name == "failback":
            control.failback(address, self._over(), actor)
        elif address is None:
            added = self.fields.need("address", values.addresses)
            await control.set_servers(lambda listed: list(dict.fromkeys([*listed, *added])), actor)
        elif self.name == "undrain":
            await control.undrain(address, actor)
        elif self.name == "remove":
            await control.set_servers(lambda listed: [other for other in listed if other != address], actor)
        else:
            await control.drain(address, read_drain(self.fields), actor)

    def _over(self) -> float:
        return self.fields.get("over", values.duration, 0.0)
