"""What comes out of the registry."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from lbservice.base.address import Address
from lbservice.base.endings import ConnectionEnding
from lbservice.base.outcome import Outcome
from lbservice.registry.states import State

ENDED_BY_SERVER = "the server ended them"


class Kind(StrEnum):
    ADDED = "added"
    REMOVED = "removed"
    TRANSITION = "transition"
    CLOSED = "closed"
    DRAIN = "drain"
    UNDRAIN = "undrain"
    FAILBACK = "failback"
    # A failing server fails in another way.
    CAUSE = "cause"
    # A failure, and its end, that change no state: of a STANDBY, or of one of a name's addresses.
    OUTAGE = "outage"
    RETURN = "return"
    # These three count connections: ended by a failing server, saved from it by a race, or given no server.
    LOST = "lost"
    RESCUED = "rescued"
    REFUSED = "refused"
    # Counts clients that left before any server had answered them.
    GAVE_UP = "gave-up"
    SUSPECT = "suspect"
    HOLD_DOWN = "hold-down"
    # Suspicion, hold-down or warm-up is over.
    CLEARED = "cleared"
    # The stampede guard goes on, and off.
    STAMPEDE = "stampede"
    STEADY = "steady"


class Reason(StrEnum):
    """Why the registry orders connections closed."""

    FAILURE = "failure"
    AUTOMATIC_FAILBACK = "automatic failback"
    REMOVAL = "removal"
    DRAIN = "drain"
    FORCED_FAILBACK = "forced failback"
    PREFERENCE = "preference"


@dataclass(frozen=True, slots=True)
class Event:
    at: float
    # None for an event of the whole pool.
    server: Address | None
    kind: Kind
    reason: str
    detail: str
    # The server's state after the event; None once it has been forgotten.
    state: State | None
    is_default: bool
    previous: State | None = None
    count: int | None = None
    actor: str | None = None
    cause: Outcome | None = None
    # For a failure, when its first sign came. For a closing, a time that all its steps share.
    began: float | None = None
    # Where the clients went.
    to: Address | None = None
    # How many of ``count`` came from pods.
    of_pods: int = 0
    # For a closing, how those connections ended.
    ending: ConnectionEnding | None = None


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
    began: float | None = None
    # If set, it spares those that have carried a byte since then.
    silent_since: float | None = None
    # If set, it takes only those that ``is_quiet`` finds quiet with this pause, and so may be left unmet.
    pause: float | None = None

    def concerns(self, serial: int, last_active: float) -> bool:
        return serial in self.serials and (self.silent_since is None or last_active <= self.silent_since)


class Tally(NamedTuple):
    """What the proxy counts, to make one event of each second's."""

    kind: Kind
    server: Address | None
    reason: str = ""
    detail: str = ""
    to: Address | None = None
    from_pod: bool = False
    ending: ConnectionEnding | None = None
