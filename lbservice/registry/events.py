"""What comes out of the registry."""

from dataclasses import dataclass
from enum import StrEnum

from lbservice.base.address import Address
from lbservice.registry.states import State


class Kind(StrEnum):
    ADDED = "added"
    REMOVED = "removed"
    TRANSITION = "transition"
    CLOSED = "closed"
    DRAIN = "drain"
    UNDRAIN = "undrain"
    FAILBACK = "failback"


class Reason(StrEnum):
    """Why the registry orders connections closed."""

    FAILURE = "failure"
    AUTOMATIC_FAILBACK = "automatic failback"
    REMOVAL = "removal"
    DRAIN = "drain"
    FORCED_FAILBACK = "forced failback"


@dataclass(frozen=True, slots=True)
class Event:
    at: float
    server: Address
    kind: Kind
    reason: str
    detail: str
    # The server's state after the event; None once it has been forgotten.
    state: State | None
    is_default: bool
    previous: State | None = None
    count: int | None = None
    actor: str | None = None


@dataclass(frozen=True, slots=True)
class CloseOrder:
    """Close the ``count`` oldest of a server's connections whose serial number is in ``serials``.

    Serial numbers say "opened before when" exactly, which a clock cannot.
    """

    server: Address
    count: int
    serials: range
    reason: Reason
    detail: str
    actor: str | None = None
