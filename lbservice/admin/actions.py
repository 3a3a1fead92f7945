"""Makes an operation from a page's form, and words its refusals as that form would."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lbservice.base.address import Address
from lbservice.base.errors import Refused
from lbservice.config.fields import Fields
from lbservice.reporting.previews import Preview
from lbservice.service.bodies import AddBody, read_fields
from lbservice.service.control import Control
from lbservice.service.operations import OPERATIONS, Add, Operation, Result

# The forms' fields, and the labels by which errors name them.
LABELS = {
    "timeout": "Deadline",
    "over": "Spread the closings over",
    "reason": "Reason",
    "force": "The tick box",
    "address": "Address",
}


class _NotYetTyped(Address):
    """Stands in for the address while the form is empty."""

    def __str__(self) -> str:
        return "the new server"


@dataclass(frozen=True, slots=True)
class Action:
    """``address`` is None for ``add``, and for a ``failback`` to the best server."""

    name: str
    control: Control
    address: Address | None
    form: Mapping[str, str]

    @property
    def needs_force(self) -> bool:
        return self.address is not None and OPERATIONS[self.name].needs_force(self.control, self.address)

    def _operation(self, force: str) -> Operation[Any]:
        kind, fields = OPERATIONS[self.name], Fields({**self.form, "force": force}, LABELS, labels=LABELS)
        return kind(self.control, self.address, read_fields(kind.body_type, fields))

    async def preview(self) -> Preview:
        """Raises what doing it would, except that it takes the box to be ticked if there is one."""
        if OPERATIONS[self.name] is Add and not self.form["address"].strip():
            return await Add(self.control, None, AddBody([_NotYetTyped("new", 0)])).preview()
        return await self._operation(str(self.needs_force)).preview()

    async def perform(self, actor: str) -> Result:
        operation = self._operation(self.form["force"])
        try:
            return await operation.perform(actor)
        except Refused:
            if not self.needs_force or operation.body.force:
                raise
        raise Refused(
            f"nothing was changed, since no other server works; to {self.name} it anyway, tick the box"
        )
