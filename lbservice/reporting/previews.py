"""Turns a rehearsal's result into the document that pages, the API and ``--dry-run`` show."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from lbservice.base.address import Address
from lbservice.base.text import countdown, exact_span, plural
from lbservice.registry import Batch, Condition, Destination, Event, Kind, Reason, Rehearsal
from lbservice.reporting.explain import LATE_IF_BUSY, WAITS

_MOST_NAMED = 3
# Whoever makes a change that closes connections for one of these knows why.
_ASKED_FOR = (Reason.DRAIN, Reason.FORCED_FAILBACK, Reason.REMOVAL)
_WILL_BE = {
    Condition.GOOD: "becomes good, if it passes its checks",
    Condition.DRAINED: "stays drained",
    Condition.SLOW: "is not good, since it is slow",
    Condition.FAILING: "is not good, since it fails its checks",
    Condition.UNLISTED: "gets no new connections, since it has left the list",
    Condition.RECOVERING: "is not good yet",
    Condition.UNCHECKED: "is not good yet",
    None: "is not in the pool",
}


class Preview(Struct, frozen=True):
    """What a change would do. It assumes that no check's result changes, and no client comes or goes."""

    closes: Annotated[int, Meta(description="How many connections the change would close, or close sooner.")]
    within: Annotated[
        float | None,
        Meta(
            description="Seconds until the last of those connections is due to be closed. A busy one may"
            " stay 5 s longer. Null if none would be closed."
        ),
    ]
    next: Annotated[tuple[str, ...], Meta(description="The servers that new clients would be offered to.")]
    summary: Annotated[str, Meta(description="What the change would do, in words.")]
    caution: Annotated[
        str | None, Meta(description="A warning about the change, in words. Null if there is none.")
    ] = None


class ReloadPreview(Struct, frozen=True):
    """What reading the settings file again would do."""

    changed: Annotated[bool, Meta(description="True if the file differs from the settings in force.")]
    summary: Annotated[str, Meta(description="What the reload would do, in words.")]
    pools: Annotated[
        dict[str, Preview],
        Meta(description="A preview for each running pool that would be changed or removed, by name."),
    ]


def tell(rehearsal: Rehearsal, subjects: Sequence[Address] = (), why_idle: str = "") -> Preview:
    """It says what becomes of the ``subjects``: those that are added or undrained.

    ``why_idle`` is given for an operation that would change nothing.
    """
    closes, later = _batches(rehearsal.closings, _ASKED_FOR) or "nothing", rehearsal.later
    # A server that only awaits its first checks is no reason to say that none is good.
    at_first = later if later.addresses == rehearsal.next.addresses else rehearsal.next
    if why_idle:
        sentences = [f"Changes nothing: {why_idle}", f"New connections {_where(at_first)}"]
    else:
        sentences = [f"Closes {closes}", f"New connections {_where(at_first)}"]
    if later != at_first:
        sentences.append(f"After the next checks they {_where(later)}")
    if detour := rehearsal.detour:
        unless = f", unless one has gone to {_names(later.addresses)} by then" if detour.only_if_idle else ""
        sentences.append(f"Once the first connection has been closed, new ones {_where(detour.to)}{unless}")
    if rehearsal.anyway:
        sentences.append(f"With or without this change, lbservice closes {_batches(rehearsal.anyway)}")
    if {*rehearsal.closings, *rehearsal.anyway} - {Reason.FAILURE}:
        sentences.append(f"A connection may be closed {LATE_IF_BUSY}")
    if rehearsal.spared:
        sentences.append(f"It spares {plural(rehearsal.spared, 'connection')} that would have been closed")
    for wait, count in rehearsal.waiting.items():
        sentences.append(f"{plural(count, 'connection')} will be {WAITS[wait]}")
    sentences += [f"Then {address} {_future_of(address, rehearsal)}" for address in subjects[:_MOST_NAMED]]
    sentences += side_effects(rehearsal.events)
    caution = None
    if rehearsal.before.is_good and not later.is_good and later.addresses:
        which = f"the default, {later.addresses[0]}" if later.is_default else _names(later.addresses)
        caution = f"This leaves no good server, so new connections will go to {which}."
    summary = " ".join(f"{sentence}." for sentence in sentences)
    return Preview(
        rehearsal.closes, rehearsal.within, tuple(map(str, rehearsal.next.addresses)), summary, caution
    )


def _future_of(address: Address, rehearsal: Rehearsal) -> str:
    condition = rehearsal.conditions.get(address)
    if condition is Condition.UNLISTED and address in rehearsal.standbys:
        if address in rehearsal.later.addresses:
            return "is in use, for as long as no listed server is good"
        return "is a standby, used only when no listed server is good"
    return _WILL_BE[condition]


def side_effects(events: Iterable[Event]) -> Iterator[str]:
    """Names the precautions, such as the stampede guard, that a change ends."""
    events = list(events)
    if any(event.kind is Kind.STEADY for event in events):
        yield "The stampede guard ends"
    if cleared := list(dict.fromkeys(e.server for e in events if e.kind is Kind.CLEARED and e.server)):
        yield f"{_names(cleared)} will no longer be suspect or demoted"


def _batches(batches: Mapping[Reason, Batch], untold: Collection[Reason] = ()) -> str:
    return ", and ".join(
        f"{plural(batch.connections, 'connection')} {_when(batch)}"
        + ("" if reason in untold else f", because of the {reason}")
        for reason, batch in batches.items()
    )


def _when(batch: Batch) -> str:
    if not batch.last:
        return "now"
    start = math.floor(batch.first)
    if start == batch.last:
        return f"in {exact_span(start)}"
    is_paced = start > 0 and batch.first < batch.last
    return f"within {countdown(batch.last)}" + (
        f", and none in the first {exact_span(start)}" if is_paced else ""
    )


def _where(destination: Destination) -> str:
    addresses = destination.addresses
    if not addresses:
        return "are refused, since no server is left to try"
    if destination.is_good:
        return f"go to {_names(addresses)}"
    return f"go to {_names(addresses)}, though no server is good"


def _names(addresses: Sequence[Address]) -> str:
    if len(addresses) > _MOST_NAMED:
        return plural(len(addresses), "server")
    *others, last = map(str, addresses)
    return f"{', '.join(others)} and {last}" if others else last
