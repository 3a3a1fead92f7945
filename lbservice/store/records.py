"""The forms in which things are stored. Times are seconds since the epoch.

The first release takes a saved drain with an unknown field for a corrupt store. So that a rollback is safe,
``SavedDrain`` never gains a field.
"""

import json
from collections.abc import Collection, Mapping
from enum import StrEnum
from ipaddress import ip_address
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from lbservice.base.address import Address, parse_address
from lbservice.base.clock import WallClock
from lbservice.base.endings import ConnectionEnding
from lbservice.base.errors import BadInput
from lbservice.base.text import printable
from lbservice.base.whereabouts import Whereabouts
from lbservice.registry import Drain, Kind, Reason

# Up to the year 5000, which rules out NaN and whatever cannot be shown as a date.
Seconds = Annotated[float, Meta(ge=0, le=1e11)]


class SavedAddress(str):
    """Text that ``salvage`` has found to be an address."""


class SavedIp(str):
    """The same, for an IP address with no port."""


class RunKind(StrEnum):
    """The kinds of event that are about the service itself. The registry's ``Kind`` has the others."""

    START = "start"
    STOP = "stop"
    HANDOVER = "handover"


class ReachKind(StrEnum):
    """No server works, and one does again."""

    CUT_OFF = "cut-off"
    RESTORED = "restored"


class NoteKind(StrEnum):
    """What explains other events, though the registry knows nothing of it."""

    # lbservice did not run for ``seconds``, though it was not stopped.
    STALL = "stall"
    # An operator is about to make the server look hung, for ``seconds``.
    DRILL = "drill"
    # The last of a name's failing addresses has left its DNS records.
    LEFT_DNS = "left-dns"


KINDS: tuple[str, ...] = (*Kind, *Whereabouts, *ReachKind, *RunKind, *NoteKind)
# The reason of a stop that the next start has noticed. It is stored, so it must not be reworded.
CRASHED = "the service was killed, or its machine went down"


class Record(Struct, frozen=True, array_like=True):
    """One event: its rows of ``events``, ``event_facts`` and ``event_context``.

    ``server`` is empty for the pool's own.
    """

    id: int
    time: Seconds
    pool: str
    server: str
    kind: str
    reason: str
    detail: str
    previous: str | None = None
    state: str | None = None
    # A number of connections. Only for the kind "closed" are they ones that we closed.
    closed: int | None = None
    actor: str | None = None

    cause: str | None = None
    # When the trouble, or the paced closing, began.
    began: Seconds | None = None
    # The server that won a race, or that was next in line at a closing.
    target: str | None = None
    drained: bool | None = None
    # For a later step of a paced closing: the count so far, and the id of the step before.
    total: int | None = None
    replaces: int | None = None

    # Whether its writer also recorded cut-offs, and clients that gave up. Releases up to 0.2.0 did not.
    watched: bool | None = None
    # Whether the pool counted on the server: it was listed, the default, or dropped and still awaited.
    expected: bool | None = None
    # For a failure, when the server last passed a check. For a return, when it last failed one.
    other_result: Seconds | None = None
    # How many of ``closed`` came from pods.
    of_pods: int | None = None
    # For the kind "closed", how those connections ended. ``ending_of`` answers that for every record.
    ending: str | None = None
    # The length of a stall or a drill.
    seconds: Seconds | None = None


_ENDINGS_BY_KIND: dict[str, ConnectionEnding] = {
    Kind.LOST: ConnectionEnding.LOST,
    Kind.GAVE_UP: ConnectionEnding.GAVE_UP,
    Kind.REFUSED: ConnectionEnding.REFUSED,
    # Only the stop that is recorded after a crash has a count.
    RunKind.STOP: ConnectionEnding.LOST,
}
# Releases up to 0.3.0 stored no ending with a closing. These are the words that they wrote.
_EARLIER_ENDINGS: dict[str, ConnectionEnding] = {
    **dict.fromkeys(Reason, ConnectionEnding.MOVED),
    "stop": ConnectionEnding.STOPPED,
    "error": ConnectionEnding.LOST,
    "the server stopped answering": ConnectionEnding.LOST,
}
_ENDINGS_BY_NAME = {ending.value: ending for ending in ConnectionEnding}


def ending_of(record: Record) -> ConnectionEnding | None:
    """How the connections that this event counts ended, or None if it is about something else."""
    if record.kind != Kind.CLOSED:
        return None if record.closed is None else _ENDINGS_BY_KIND.get(record.kind)
    if record.ending:
        return _ENDINGS_BY_NAME.get(record.ending)
    earlier = _EARLIER_ENDINGS.get(record.reason) or _EARLIER_ENDINGS.get(record.detail)
    return earlier or ConnectionEnding.FINISHED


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


class SavedAbsence(Struct):
    """Of a server that discovery lists, or has dropped."""

    worked: Seconds
    failing: bool = False
    joined: Seconds | None = None
    dropped: Seconds | None = None
    awaited: bool = False


class SavedDefault(Struct):
    settings: list[str]
    address: SavedAddress | None


class SavedRun(Struct):
    servers: list[str] = []
    # None after a clean stop.
    running_since: float | None = None


class SavedFinished(Struct):
    """Sums of the connections that finished: when each sum's time starts, and its count for each server."""

    # How often they have been saved, which tells whether a census is older than the last save.
    saves: int = 0
    sums: list[tuple[int, dict[str, int]]] = []


class Unsent(Struct):
    """What a store passes to its successor in a handover. Later releases read it, so only add to it."""

    saved: list[tuple[str, str, Any]]
    records: list[Record]
    last_id: int
    run: tuple[float, float]


def dump_drains(drains: Mapping[Address, Drain], wall: WallClock) -> dict[str, Any]:
    return {
        str(address): msgspec.to_builtins(
            SavedDrain(wall.at(d.since), wall.at(d.deadline), d.over, d.reason, d.actor, d.fleet, d.phase)
        )
        for address, d in drains.items()
    }


def dump_local_drains(drains: Mapping[Address, Drain], wall: WallClock) -> dict[str, Any]:
    """By their keys in the store. ``SavedDrain`` cannot say which were forced, so that has its own key."""
    forced = [str(address) for address, drain in drains.items() if drain.forced]
    return {"drains": dump_drains(drains, wall), "forced drains": forced or None}


def load_drains(
    stored: Mapping[str, Any], wall: WallClock, forced: Collection[str] = ()
) -> dict[Address, Drain]:
    return {
        parse_address(address): Drain(
            wall.monotonic(d.since),
            wall.monotonic(d.deadline),
            d.over,
            d.reason,
            d.actor,
            d.fleet,
            d.phase,
            forced=address in forced,
        )
        for address, d in msgspec.convert(stored, dict[str, SavedDrain]).items()
    }


_FORMS: dict[str, Any] = {
    "drains": dict[SavedAddress, SavedDrain],
    "fleet": dict[SavedAddress, SavedDrain],
    "forced drains": list[str],
    "list": SavedList,
    "absences": dict[SavedAddress, SavedAbsence],
    "default": SavedDefault,
    "kubeconfig default": SavedAddress,
    "file default": SavedAddress,
    "addresses": dict[str, list[SavedIp]],
    "tls servers": list[SavedAddress],
    "run": SavedRun,
    "finished": SavedFinished,
    "pruning clock": Seconds,
}


def _parsed(kind: type, text: Any) -> str:
    return SavedIp(ip_address(text.strip())) if kind is SavedIp else SavedAddress(parse_address(text))


def _fits(key: str, value: Any) -> bool:
    try:
        if key in _FORMS:
            msgspec.convert(value, _FORMS[key] | None, dec_hook=_parsed)
    except (msgspec.ValidationError, BadInput, AttributeError):
        return False
    return True


def salvage(key: str, text: object) -> tuple[Any, list[str]]:
    """What is sound in a saved value, and the damaged parts that were left out. Unknown fields are sound."""
    try:
        value = json.loads(str(text))
    except (ValueError, RecursionError):
        return None, [printable(str(text), 100)]
    if _fits(key, value):
        return value, []
    if key in ("drains", "fleet", "absences", "addresses") and isinstance(value, dict):
        sound = {address: drain for address, drain in value.items() if _fits(key, {address: drain})}
        return sound, [printable(address, 100) for address in value if address not in sound]
    return None, [printable(str(text), 100)]
