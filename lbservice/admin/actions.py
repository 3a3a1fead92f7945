"""The changes that the pages offer: what each would do, and doing it."""

from dataclasses import dataclass

from lbservice.admin.bodies import DrainBody, read_fields
from lbservice.base.address import Address
from lbservice.config import values
from lbservice.config.fields import Fields
from lbservice.service.control import Control

FORM_KEYS = (*DrainBody.__struct_fields__, "address")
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
    control: Control
    address: Address | None
    fields: Fields

    def effect(self) -> str:
        """Raises what doing it would."""
        control, address = self.control, self.address
        if self.name == "failback":
            return control.preview_failback(address, self._over())
        if address is None:
            return control.preview_addition()
        if self.name == "undrain":
            return control.preview_undrain(address)
        if self.name == "remove":
            return control.preview_removal(address)
        return control.preview_drain(address, read_fields(DrainBody, self.fields))

    async def perform(self, actor: str) -> None:
        control, address = self.control, self.address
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
            await control.drain(address, read_fields(DrainBody, self.fields), actor)

    def _over(self) -> float:
        return self.fields.get("over", values.duration, 0.0)
