"""What the registry knows about one server."""

from dataclasses import dataclass, field
from enum import StrEnum

from lbservice.base.address import Address
from lbservice.base.outcome import Outcome
from lbservice.registry.events import Reason
from lbservice.registry.eviction import Eviction
from lbservice.registry.states import GOOD_STATES, STANDBY, State

NEVER = float("-inf")


class Policy(StrEnum):
    FAILOVER = "failover"
    SPREAD = "spread"


@dataclass(frozen=True, slots=True)
class Rules:
    policy: Policy = Policy.FAILOVER
    rise: int = 2
    fall: int = 3
    drain_timeout: float = 60.0


@dataclass(frozen=True, slots=True)
class Drain:
    since: float
    deadline: float
    over: float = 0.0
    reason: str = ""
    actor: str = ""
    fleet: bool = False
    phase: float = 1.0


@dataclass(frozen=True, slots=True)
class Check:
    began: float
    ended: float
    ok: bool
    detail: str


@dataclass(slots=True, eq=False)
class Server:
    address: Address
    state: State
    since: float
    tiebreak: int
    listed: bool = False
    is_default: bool = False
    # Not listed, but held by discovery to fall back on.
    kept: bool = False
    is_own: bool = False
    # The drain in force. Marks outlive this record, so the registry keeps them apart.
    drain: Drain | None = None
    drain_set_aside: bool = False
    # Counts its departures from the list, so that a dial can tell that it spanned one.
    tenure: int = 0

    connections: int = 0
    dials: int = 0
    last_turn: int = 0
    evictions: dict[Reason, Eviction] = field(default_factory=dict)

    last_check: Check | None = None
    passes: int = 0
    failures: int = 0
    timeouts: int = 0
    risen_at: float | None = None
    recovered_at: float = NEVER
    dial_failed_at: float = NEVER
    # Since when it has failed with no pass in between, and how it failed last.
    trouble_since: float | None = None
    cause: Outcome | None = None
    cause_detail: str = ""
    failing_since: float | None = None
    announced_at: float | None = None
    check_warning: str | None = None
    certificate_expiry: float | None = None

    @property
    def wanted(self) -> bool:
        """False for a server that is remembered only for its connections."""
        return self.listed or self.is_default or self.kept

    @property
    def dialable(self) -> bool:
        return self.drain is None and not self.is_own and self.wanted

    @property
    def sound(self) -> bool:
        """Good, if it were not drained."""
        return self.listed and not self.is_own and self.state in GOOD_STATES

    @property
    def good(self) -> bool:
        return self.drain is None and self.sound

    @property
    def failing(self) -> bool:
        return self.failing_since is not None

    @property
    def passing_standby(self) -> bool:
        return self.state is STANDBY and self.dialable and self.passes > 0

    def note_pass(self, now: float, rise: int) -> None:
        self.passes += 1
        self.failures = self.timeouts = 0
        self.trouble_since = self.announced_at = self.cause = None
        self.cause_detail = ""
        if self.passes >= rise and self.risen_at is None:
            self.risen_at = now

    def note_trouble(self, began: float, cause: Outcome, detail: str) -> None:
        self.passes = 0
        self.risen_at = None
        if self.trouble_since is None:
            self.trouble_since = began
        # A check that a failed dial has overtaken knows less than the dial about what is wrong now.
        if began >= self.dial_failed_at or self.cause is None:
            self.cause, self.cause_detail = cause, detail

    def start_afresh(self) -> None:
        self.passes = self.failures = self.timeouts = 0
        self.risen_at = None
