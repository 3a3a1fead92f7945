"""One server of a pool, and the row in which operators see it."""

from dataclasses import dataclass, field

from lbservice.base.address import Address
from lbservice.base.outcome import Outcome
from lbservice.registry.events import Reason
from lbservice.registry.eviction import Eviction
from lbservice.registry.health import Health, Phase
from lbservice.registry.setbacks import Setbacks
from lbservice.registry.states import GOOD_STATES, STANDBY, State
from lbservice.registry.suspicion import Suspicion


@dataclass(frozen=True, slots=True)
class Drain:
    since: float
    deadline: float
    over: float = 0.0
    reason: str = ""
    actor: str = ""
    fleet: bool = False
    phase: float = 1.0
    # No other server worked when it was ordered.
    forced: bool = False


@dataclass(slots=True, eq=False)
class Server:
    address: Address
    state: State
    since: float
    tiebreak: int
    # Its place in ``prefer``. Lower is better.
    preference: int = 0

    health: Health = field(default_factory=Health)
    suspicion: Suspicion = field(default_factory=Suspicion)
    setbacks: Setbacks = field(default_factory=Setbacks)
    # For operators only: no decision reads these three.
    check_warning: str | None = None
    certificate_expiry: float | None = None
    ended_connections: int = 0

    # Its row's role, unless it is an address that its name no longer has.
    outdated: bool = False
    listed: bool = False
    is_default: bool = False
    wanted: bool = False
    # How often it has left the list, so that a dial can tell that it left meanwhile.
    departures: int = 0

    # Set when the registry settles. Drain marks outlive this record, so ``Drains`` owns them.
    drain: Drain | None = None
    drain_set_aside: bool = False
    is_next: bool = False
    barred: bool = False

    connections: int = 0
    dials: int = 0
    last_turn: int = 0
    evictions: dict[Reason, Eviction] = field(default_factory=dict)

    @property
    def is_own(self) -> bool:
        """Whether its address has turned out to be the pool's own listener."""
        return self.health.trouble is not None and self.health.trouble.cause is Outcome.OWN_ADDRESS

    @property
    def dialable(self) -> bool:
        """Only a strict pool bars a server."""
        return self.wanted and self.drain is None and not self.barred and not self.is_own

    @property
    def good_unless_drained(self) -> bool:
        return self.listed and self.state in GOOD_STATES

    @property
    def good(self) -> bool:
        return self.drain is None and self.good_unless_drained

    @property
    def suspect(self) -> bool:
        return self.suspicion.reason is not None

    @property
    def failing(self) -> bool:
        return self.health.phase is Phase.FAILING

    @property
    def slow(self) -> bool:
        """Its checks pass, but too late."""
        return self.health.late_pass is not None

    @property
    def passing_standby(self) -> bool:
        return self.state is STANDBY and self.dialable and self.health.passes > 0

    @property
    def last_resort(self) -> bool:
        return self.failing or (self.state is STANDBY and self.health.trouble is not None)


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

    @property
    def wanted(self) -> bool:
        """False for a row that is remembered only for its connections."""
        return self.listed or self.is_default or self.kept

    @property
    def best(self) -> Server:
        return max(self.servers, key=lambda s: (not s.outdated, s.state, not s.health.trouble, not s.suspect))

    @property
    def connections(self) -> int:
        return sum(server.connections for server in self.servers)

    def cast_roles(self) -> None:
        for server in self.servers:
            current = not server.outdated
            server.listed, server.is_default = current and self.listed, current and self.is_default
            server.wanted = current and self.wanted
