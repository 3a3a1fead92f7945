"""One server of a pool."""

from dataclasses import dataclass, field

from lbservice.base.address import Address
from lbservice.base.outcome import Outcome
from lbservice.registry.events import Reason
from lbservice.registry.eviction import Eviction
from lbservice.registry.health import Health, Phase
from lbservice.registry.states import GOOD_STATES, STANDBY, State


@dataclass(frozen=True, slots=True)
class Drain:
    since: float
    deadline: float
    over: float = 0.0
    reason: str = ""
    actor: str = ""
    fleet: bool = False
    phase: float = 1.0


@dataclass(slots=True, eq=False)
class Server:
    address: Address
    state: State
    since: float
    tiebreak: int
    health: Health = field(default_factory=Health)
    # For operators only: no decision reads these two.
    check_warning: str | None = None
    certificate_expiry: float | None = None

    listed: bool = False
    is_default: bool = False
    # Not listed, but held by discovery to fall back on.
    kept: bool = False
    # How often it has left the list, so that a dial can tell that it left meanwhile.
    departures: int = 0
    # The drain in force. Marks outlive this record, so ``Drains`` owns them.
    drain: Drain | None = None
    drain_set_aside: bool = False

    connections: int = 0
    dials: int = 0
    last_turn: int = 0
    evictions: dict[Reason, Eviction] = field(default_factory=dict)

    @property
    def wanted(self) -> bool:
        """False for a server that is remembered only for its connections."""
        return self.listed or self.is_default or self.kept

    @property
    def is_own(self) -> bool:
        """Whether its address has turned out to be the pool's own listener."""
        return self.health.trouble is not None and self.health.trouble.cause is Outcome.OWN_ADDRESS

    @property
    def dialable(self) -> bool:
        return self.drain is None and not self.is_own and self.wanted

    @property
    def good_unless_drained(self) -> bool:
        return self.listed and self.state in GOOD_STATES

    @property
    def good(self) -> bool:
        return self.drain is None and self.good_unless_drained

    @property
    def failing(self) -> bool:
        return self.health.phase is Phase.FAILING

    @property
    def passing_standby(self) -> bool:
        return self.state is STANDBY and self.dialable and self.health.passes > 0

    @property
    def last_resort(self) -> bool:
        return self.failing or (self.state is STANDBY and self.health.trouble is not None)
