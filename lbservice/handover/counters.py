"""The counters that go on through a handover. ``Trends`` carries those of each server, with its plots.

They are plain attributes, since most are touched for every connection. Each travels under its name below,
which other releases read. The successor adds it to its own count, and ignores a name that it does not know.
"""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from lbservice.service.pool import Pool
from lbservice.service.resources import ProcessResources

# A number, numbers by label, or a histogram's buckets.
_Count = int | float | dict[str, int] | list[int]
# By name: the object that has the counter, and its attribute.
Places = Mapping[str, tuple[object, str]]


def of_process(shared: ProcessResources) -> Places:
    return {"stalls": (shared.stalls, "stalls"), "cpu seconds": (shared.cpu, "seconds")}


def of_pool(pool: Pool) -> Places:
    context = pool.factory.context
    return {
        "refused": (context.endings, "refusals_by_reason"),
        "last resort": (context.stats, "last_resort"),
        "successful dials": (context.stats.succeeded, "counts"),
        "successful dials' seconds": (context.stats.succeeded, "total"),
        "failed dials": (context.stats.failed, "counts"),
        "failed dials' seconds": (context.stats.failed, "total"),
        "accepted from pods": (pool.steering.flows, "accepted"),
    }


def export_counters(places: Places) -> bytes:
    return msgspec.msgpack.encode({name: getattr(*place) for name, place in places.items()})


def add_counters(places: Places, exported: bytes) -> None:
    """One that cannot be read, or has another shape here, starts again from 0."""
    with suppress(msgspec.DecodeError):
        for name, encoded in msgspec.msgpack.decode(exported, type=dict[str, msgspec.Raw]).items():
            with suppress(msgspec.DecodeError):
                if name in places:
                    _add(*places[name], msgspec.msgpack.decode(encoded, type=_Count))


def _add(holder: object, attribute: str, earlier: _Count) -> None:
    match getattr(holder, attribute), earlier:
        case Counter() as ours, dict() as theirs:
            ours.update(theirs)
        case list() as ours, list() as theirs if len(ours) == len(theirs):
            ours[:] = map(sum, zip(ours, theirs, strict=True))
        case int() | float() as ours, int() | float() as theirs:
            setattr(holder, attribute, ours + theirs)
