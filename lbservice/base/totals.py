"""What a period cost. One node's totals and a fleet's are added up here, so that they cannot disagree.

A node makes a ``Tally`` of a stretch of time from its history. ``add_up`` turns the tallies of one node, or
of many, into the ``Totals`` that the commands, the API, the pages and the metrics show.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import astuple, replace

from lbservice.base.text import exact_span, plural, rfc3339

DAY = 86400
USUAL_DAYS = 30

_Count = Annotated[int, Meta(ge=0, le=10**12)]
_Seconds = Annotated[float, Meta(ge=0, le=10**11)]


class ServerTally(Struct, frozen=True, array_like=True, gc=False):
    """It travels in fleet reports as an array. So add fields only at the end, and with a default."""

    # The empty name has the connections that belong to no one server.
    server: Annotated[str, Meta(max_length=500)]
    # The fields of Endings, in their order.
    endings: tuple[_Count, _Count, _Count, _Count, _Count, _Count]
    # The outages that began in the stretch: those that were not planned, and those while it was drained.
    outages: _Count = 0
    planned: _Count = 0
    # The seconds of the stretch that it spent in outages that were not planned.
    down: _Seconds = 0
    # The same two counts, of the outages that were under way when the stretch began.
    earlier_outages: _Count = 0
    earlier_planned: _Count = 0


class Tally(Struct, frozen=True, array_like=True, gc=False):
    """One node's stretch of time. It travels in fleet reports as an array, as ``ServerTally`` does."""

    since: _Seconds
    known: _Seconds
    cut_off: _Seconds = 0
    stalled: _Seconds = 0
    at_least: bool = False
    servers: tuple[ServerTally, ...] = ()


class Endings(Struct, frozen=True):
    """How many connections ended in each way. A connection ends in exactly one of them."""

    finished: Annotated[
        int, Meta(description="Connections that the client and the server were done with.")
    ] = 0
    moved: Annotated[
        int,
        Meta(
            description="Connections that lbservice closed while their clients had a working server to go to."
        ),
    ] = 0
    lost: Annotated[
        int,
        Meta(
            description="Connections that a failing server or a crash of lbservice ended, or that lbservice"
            " closed with no working server to go to."
        ),
    ] = 0
    gave_up: Annotated[
        int, Meta(description="Connections whose client waited, and left before any server had answered.")
    ] = 0
    refused: Annotated[
        int,
        Meta(
            description="Connections that were refused, because there was no server or a limit was reached."
        ),
    ] = 0
    stopped: Annotated[
        int, Meta(description="Connections that lbservice closed because it stopped running the pool.")
    ] = 0


ENDING_WORDS = tuple(name.replace("_", " ") for name in Endings.__struct_fields__)


class ServerTotals(Struct, frozen=True):
    """One server's totals. In a fleet, its outages and time down are those of the node that saw the most."""

    server: Annotated[
        str | None,
        Meta(
            description="The server, as host:port. Null in the row for the connections that had no server,"
            " such as refused ones."
        ),
    ]
    outages: Annotated[int, Meta(description="How many outages it had, not counting planned ones or drills.")]
    planned: Annotated[int, Meta(description="How many outages it had while it was drained.")]
    down: Annotated[
        float, Meta(description="Seconds that it was down, not counting planned outages or drills.")
    ]
    availability: Annotated[
        float | None,
        Meta(
            description="The share of the known time that it was not down, from 0 to 1. Null if no time is"
            " known, or if `server` is null."
        ),
    ]
    endings: Annotated[Endings, Meta(description="How the server's connections ended.")]


class Totals(Struct, frozen=True):
    """What a period cost. In a fleet, the seconds and the endings are added up over the nodes."""

    since: Annotated[
        str, Meta(description="When the period began.", extra_json_schema={"format": "date-time"})
    ]
    until: Annotated[
        str, Meta(description="When the period ended.", extra_json_schema={"format": "date-time"})
    ]
    known: Annotated[
        float, Meta(description="Seconds of the period for which lbservice ran and still has its history.")
    ]
    known_share: Annotated[float, Meta(description="The share of the period that is known, from 0 to 1.")]
    cut_off: Annotated[float, Meta(description="Seconds in which no server worked.")]
    stalled: Annotated[float, Meta(description="Seconds in which lbservice itself was stalled.")]
    availability: Annotated[
        float | None,
        Meta(
            description="The share of `known` that was neither `cut_off` nor `stalled`. Null if `known` is 0."
        ),
    ]
    at_least: Annotated[bool, Meta(description="True if more connections may have ended than were counted.")]
    outages: Annotated[
        int, Meta(description="The outages of all the servers, not counting planned ones or drills.")
    ]
    planned: Annotated[int, Meta(description="The outages of servers that were drained.")]
    endings: Annotated[Endings, Meta(description="How all the connections ended.")]
    servers: Annotated[
        tuple[ServerTotals, ...], Meta(description="The same period, with a row for each server.")
    ]
    summary: Annotated[str, Meta(description="The period and its availability, in words.")]


def percent(share: float | None) -> str:
    """Rounded down, so that only a whole reads as 100%."""
    return "-" if share is None else f"{math.floor(round(share * 10**6, 3)) / 10**4:g}%"


def sum_of_endings(counts: Iterable[Sequence[int]]) -> Endings:
    return Endings(*map(sum, zip(*counts, strict=True)))


def _availability(lost_seconds: float, known: float) -> float | None:
    return round(max(1 - lost_seconds / known, 0), 9) if known else None


def add_up(
    since: float, until: float, nodes: Sequence[Sequence[Tally]], servers: Iterable[str] = ()
) -> Totals:
    """Each node's tallies follow one another, oldest first. ``servers`` get a row even if all is zero."""
    tallies = [tally for own in nodes for tally in own]
    known, cut_off, stalled = (
        round(sum(getattr(tally, name) for tally in tallies), 3) for name in ("known", "cut_off", "stalled")
    )
    rows = _server_rows(nodes, servers, known)
    period = (until - since) * len(nodes)
    totals = Totals(
        since=rfc3339(since),
        until=rfc3339(until),
        known=known,
        known_share=round(min(known / period, 1), 6) if period > 0 else 0,
        cut_off=cut_off,
        stalled=stalled,
        availability=_availability(cut_off + stalled, known),
        at_least=any(tally.at_least for tally in tallies),
        outages=sum(row.outages for row in rows),
        planned=sum(row.planned for row in rows),
        endings=sum_of_endings(astuple(row.endings) for row in rows),
        servers=rows,
        summary="",
    )
    return replace(totals, summary=" ".join(_sentences(totals, len(nodes))))


def _server_rows(
    nodes: Sequence[Sequence[Tally]], servers: Iterable[str], known: float
) -> tuple[ServerTotals, ...]:
    endings: dict[str, list[Sequence[int]]] = defaultdict(list, {server: [] for server in servers})
    # For each server, what each node saw of it: outages, planned outages, and seconds down.
    seen: dict[str, list[tuple[int, int, float]]] = defaultdict(list)
    for tallies in nodes:
        own: dict[str, tuple[int, int, float]] = {}
        for tally in tallies:
            for part in tally.servers:
                endings[part.server].append(part.endings)
                # An outage that goes on into a later tally has been counted already.
                first = part.earlier_outages, part.earlier_planned, 0.0
                outages, planned, down = own.get(part.server, first)
                own[part.server] = outages + part.outages, planned + part.planned, down + part.down
        for server, figures in own.items():
            seen[server].append(figures)

    def row(server: str) -> ServerTotals:
        outages, planned, down = zip(*seen[server] or [(0, 0, 0.0)], strict=True)
        availability = _availability(sum(down), known) if server else None
        counts = sum_of_endings(endings[server])
        return ServerTotals(
            server or None, max(outages), max(planned), round(max(down), 3), availability, counts
        )

    return tuple(map(row, sorted(endings, key=lambda server: (not server, server))))


def _sentences(totals: Totals, nodes: int) -> list[str]:
    period = f"{totals.since[:19]} to {totals.until[:19]} UTC".replace("T", " ", 2)
    if not totals.known:
        return [f"Nothing is known of the period from {period}."]
    each = f" on average, over {plural(nodes, 'node')}" if nodes > 1 else ""
    known = f"{percent(totals.known_share)} is known ({exact_span(round(totals.known / nodes))}{each})"
    added = ", added up over the nodes" if nodes > 1 else ""
    losses = [f"no server worked for {exact_span(totals.cut_off)}"] if totals.cut_off else []
    losses += [f"lbservice was stalled for {exact_span(totals.stalled)}"] if totals.stalled else []
    why = " and ".join(losses) + added if losses else "some server always worked"
    told = [
        f"Of the period from {period}, {known}.",
        f"Availability in the known time was {percent(totals.availability)}: {why}.",
    ]
    if totals.at_least:
        told.append("The counts are lower bounds, since lbservice was killed or some of its history is gone.")
    return told
