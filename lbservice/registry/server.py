"""One server of a pool, and the row in which operators see it."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto

from lbservice.base.address import Address
from lbservice.base.outcome import Outcome
from lbservice.registry.events import Reason
from lbservice.registry.eviction import Eviction
from lbservice.registry.health import Health, Phase
from lbservice.registry.setbacks import Setbacks
from lbservice.registry.states import GOOD_STATES, RECOVERING, STANDBY, State


@dataclass(frozen=True, slots=True)
class Drain:
    since: float
    deadline: float
    over: float = 0.0
    reason: str = ""
    actor: str = ""
    fleet: bool = False
    phase: float = 1.0
    # It was ordered with force, and so is never set aside. A fleet drain never is forced.
    forced: bool = False
    # A connection that is never quiet is left to the server's own graceful shutdown.
    leave_busy: bool = False


class Condition(Enum):
    """That a server is good, or the first reason why it is not."""

    GOOD = auto()
    DRAINED = auto()
    SLOW = auto()
    FAILING = auto()
    UNLISTED = auto()
    RECOVERING = auto()
    UNCHECKED = auto()


@dataclass(slots=True, eq=False)
class Server:
    address: Address
    state: State
    since: float
    tiebreak: int
    # Its place in ``prefer``. Lower is better.
    preference: int = 0

    health: Health = field(default_factory=Health)
    setbacks: Setbacks = field(default_factory=Setbacks)
    # For operators only: no decision reads these three.
    check_warning: str | None = None
    certificate_expiry: float | None = None
    ended_connections: int = 0
    ended_of_pods: int = 0

    # Its row's role, unless it is an address that its name no longer has.
    outdated: bool = False
    listed: bool = False
    wanted: bool = False
    # How often it has left the list, so that a dial can tell that it left meanwhile.
    departures: int = 0

    # Set when the registry settles. Drain marks outlive this record, so ``Drains`` owns them.
    drain: Drain | None = None
    dialable: bool = False

    connections: int = 0
    dials: int = 0
    # The serial number of its latest connection, and its place in the queue of servers that take turns.
    last_serial: int = -1
    last_turn: int = 0
    evictions: dict[Reason, Eviction] = field(default_factory=dict)
    # Since when each kind of planned closing has been waiting for a quiet moment.
    due_since: dict[Reason, float] = field(default_factory=dict)

    def copy(self) -> "Server":
        health = replace(self.health, trouble=self.health.trouble and replace(self.health.trouble))
        evictions = {reason: replace(eviction) for reason, eviction in self.evictions.items()}
        setbacks, due_since = replace(self.setbacks), dict(self.due_since)
        return replace(self, health=health, setbacks=setbacks, evictions=evictions, due_since=due_since)

    @property
    def is_own(self) -> bool:
        """Whether its address has turned out to be the pool's own listener."""
        return self.health.trouble is not None and self.health.trouble.cause is Outcome.OWN_ADDRESS

    @property
    def good_unless_drained(self) -> bool:
        return self.listed and self.state in GOOD_STATES

    @property
    def good(self) -> bool:
        return self.drain is None and self.listed and self.state in GOOD_STATES

    @property
    def suspect(self) -> bool:
        return self.setbacks.suspicion is not None or self.setbacks.keeps_losing

    @property
    def failing(self) -> bool:
        return self.health.has_fallen

    @property
    def slow(self) -> bool:
        return self.health.phase is Phase.SLOW

    @property
    def passing_standby(self) -> bool:
        return self.state is STANDBY and self.dialable and self.health.passes > 0

    @property
    def last_resort(self) -> bool:
        return self.failing or (self.state is STANDBY and self.health.trouble is not None)

    @property
    def has_unproven_connections(self) -> bool:
        """Whether it has taken a client since it last passed a check on a new connection."""
        return self.last_serial >= self.health.unproven_from

    @property
    def condition(self) -> Condition:
        if self.drain:
            return Condition.DRAINED
        if self.failing:
            return Condition.SLOW if self.slow else Condition.FAILING
        if not self.listed:
            return Condition.UNLISTED
        if self.state is RECOVERING:
            return Condition.RECOVERING
        return Condition.GOOD if self.good else Condition.UNCHECKED


@dataclass(slots=True, eq=False)
class Row:
    """A server as it is listed. A name has a ``Server`` for each of its addresses, and shows the best."""

    address: Address
    state: State
    since: float
    servers: list[Server] = field(default_factory=list)
    listed: bool = False
    is_default: bool = False
    # Not listed, but held by discovery to fall back on.
    kept: bool = False
    # Dropped by discovery, which still wants it checked, and whether discovery takes it to be missing.
    awaited: bool = False
    missing: bool = False

    @property
    def wanted(self) -> bool:
        """False for a row that is remembered only for its connections, or to be checked."""
        return self.listed or self.is_default or self.kept

    @property
    def best(self) -> Server:
        return max(self.servers, key=lambda s: (not s.outdated, s.state, not s.health.trouble, not s.suspect))

    @property
    def connections(self) -> int:
        return sum(server.connections for server in self.servers)

    def cast_roles(self) -> None:
        for server in self.servers:
            server.listed = self.listed and not server.outdated
            server.wanted = self.wanted and not server.outdated
