"""The forms in which things are stored. Times are seconds since the epoch."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from lbservice.base.address import Address, parse_address
from lbservice.base.clock import WallClock
from lbservice.registry.server import Drain


class Record(NamedTuple):
    """One event of the history, and one row of its table."""

    id: int
    time: float
    pool: str
    server: str
    kind: str
    reason: str
    detail: str
    previous: str | None = None
    state: str | None = None
    closed: int | None = None
    actor: str | None = None


def dump_drains(drains: Mapping[Address, Drain], wall: WallClock) -> dict[str, Any]:
    return {
        str(address): asdict(replace(drain, since=wall.at(drain.since), deadline=wall.at(drain.deadline)))
        for address, drain in drains.items()
    }


def load_drains(stored: Mapping[str, Any], wall: WallClock) -> dict[Address, Drain]:
    drains = {parse_address(address): Drain(**fields) for address, fields in stored.items()}
    return {
        address: replace(drain, since=wall.monotonic(drain.since), deadline=wall.monotonic(drain.deadline))
        for address, drain in drains.items()
    }


def checked(key: str, value: Any) -> Any:
    """Raises if a saved value is damaged in a way that SQLite cannot see, before that can stop a pool."""
    if value is None:
        return None
    addresses, numbers = [], []
    if key in ("drains", "fleet"):
        drains = [Drain(**fields) for fields in value.values()]
        addresses, numbers = list(value), [n for d in drains for n in (d.since, d.deadline, d.over, d.phase)]
    elif key == "list":
        addresses = [*value["servers"], *dict(value["dropped"])]
        numbers = [*dict(value["dropped"]).values(), len(value["settings"]), len(value["owner"])]
    elif key == "default":
        addresses, numbers = [value["address"]] if value["address"] else [], [len(value["settings"])]
    elif key.endswith(" default"):
        addresses = [value]
    for address in addresses:
        parse_address(address)
    if not all(map(math.isfinite, numbers)):
        raise ValueError("not a number")
    return value
