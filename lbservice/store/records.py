"""The forms in which things are stored. Times are seconds since the epoch.

The first release takes a saved drain with an unknown field for a corrupt store. So that a rollback is safe,
``SavedDrain`` never gains a field.
"""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from lbservice.base.address import Address, parse_address
from lbservice.base.clock import WallClock
from lbservice.registry.server import Drain

# Up to the year 5000, which rules out NaN and whatever cannot be shown as a date.
Seconds = Annotated[float, Meta(ge=0, le=1e11)]


class SavedAddress(str):
    """Text that ``checked`` has found to be an address."""


class Record(Struct, frozen=True, array_like=True):
    """One event of the history, and one row of its table."""

    id: int
    time: Seconds
    pool: str
    server: str
    kind: str
    reason: str
    detail: str
    previous: str | None = None
    state: str | None = None
    closed: int | None = None
    actor: str | None = None


class SavedDrain(Struct):
    since: Seconds
    deadline: Seconds
    over: Seconds = 0.0
    reason: str = ""
    actor: str = ""
    fleet: bool = False
    phase: Annotated[float, Meta(ge=0, le=1)] = 1.0


class SavedList(Struct):
    settings: list[str]
    owner: str
    servers: list[SavedAddress]
    dropped: list[tuple[SavedAddress, Seconds]]


class SavedDefault(Struct):
    settings: list[str]
    address: SavedAddress | None


def dump_drains(drains: Mapping[Address, Drain], wall: WallClock) -> dict[str, Any]:
    return {
        str(address): msgspec.to_builtins(
            SavedDrain(wall.at(d.since), wall.at(d.deadline), d.over, d.reason, d.actor, d.fleet, d.phase)
        )
        for address, d in drains.items()
    }


def load_drains(stored: Mapping[str, Any], wall: WallClock) -> dict[Address, Drain]:
    return {
        parse_address(address): Drain(
            wall.monotonic(d.since), wall.monotonic(d.deadline), d.over, d.reason, d.actor, d.fleet, d.phase
        )
        for address, d in msgspec.convert(stored, dict[str, SavedDrain]).items()
    }


def checked(key: str, value: Any) -> Any:
    """Raises if a saved value is damaged in a way that SQLite cannot see, before that can stop a pool."""
    if form := _FORMS.get("found default" if key.endswith(" default") else key):
        msgspec.convert(value, form | None, dec_hook=lambda _, text: SavedAddress(parse_address(text)))
    return value


_FORMS: dict[str, Any] = {
    "drains": dict[SavedAddress, SavedDrain],
    "fleet": dict[SavedAddress, SavedDrain],
    "list": SavedList,
    "default": SavedDefault,
    "found default": SavedAddress,
}
