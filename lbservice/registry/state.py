"""All that the registry knows of a pool, as one tree of structs.

A preview copies this tree, and a handover encodes it, so a new field is carried by both with no further code.
The fields are the facts. Whatever follows from them is a property, and is never stored. Times are monotonic,
which is one clock for all the processes of a host.

The two records that every connection changes, ``Server`` and ``PoolState``, are dataclasses with slots, since
Python sets their fields sooner than a struct's. msgspec encodes both kinds alike.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from lbservice.base.address import Address, ResolvedAddress, matches
from lbservice.base.errors import NotFound
from lbservice.base.outcome import Outcome
from lbservice.base.token_bucket import TokenBucket
from lbservice.base.validity import Validity
from lbservice.registry.events import Event, Kind, Reason
from lbservice.registry.rules import Rules
from lbservice.registry.states import FAILED, RECOVERING, STANDBY, UNCHECKED, State, Status

if TYPE_CHECKING:
    from lbservice.registry.order import Lineup

# Raise it with any change to the fields below. A process reads only an encoded state of its own version.
STATE_VERSION = 1

NEVER = -math.inf
# A check that is due at a certain time may begin this much earlier.
ROUNDING = 0.001
# The ``preference`` of a server that an operator has failed back to: a temporary first entry of ``prefer``.
PINNED = -1


class ServerKey(Struct, frozen=True):
    """An address that can be encoded. A ``ResolvedAddress`` is a tuple, and would lose its IP address."""

    name: Address
    ip: str | None = None

    @classmethod
    def of(cls, address: Address) -> "ServerKey":
        return cls(address.named, address.ip if isinstance(address, ResolvedAddress) else None)

    @property
    def address(self) -> Address:
        return self.name if self.ip is None else ResolvedAddress(self.name, self.ip)


# Health is a verdict, which changes slowly, with the run of passes or of failures that the server is in.


class Passes(Struct, tag=True):
    """Checks that passed with no failure between them."""

    # When the first of them began.
    since: float
    count: int = 0
    # When the count reached ``rise``.
    steady_since: float | None = None


class Trouble(Struct, tag=True):
    """Failures with no pass between them. ``cause`` and ``detail`` are those of the latest."""

    since: float
    cause: Outcome
    detail: str
    failed_checks: int = 0
    announced_shutdown: bool = False
    # The longest that an answer has taken, of those that came after the timeout.
    slowest: float = 0.0
    # When the server last answered a check with an error, and so showed that it is not hung.
    error_answered_at: float = NEVER
    # When connections were last closed because of this trouble.
    last_closing_at: float = NEVER


class Unchecked(Struct, tag=True):
    """It has not passed a check yet, and has not failed often enough to be failing."""

    run: Trouble | None = None


class Recovering(Struct, tag=True):
    """It has passed a check, but not yet ``rise`` of them in a row."""

    run: Passes | Trouble


class Good(Struct, tag=True):
    """It has passed ``rise`` checks in a row, and may have failed fewer than ``fall`` since."""

    run: Passes | Trouble
    # HEALTHY, PREFERRED or ACTIVE, and since when.
    rank: State
    since: float


class Failing(Struct, tag=True):
    """It has failed ``fall`` checks in a row, or once in a way that leaves no doubt."""

    run: Trouble
    # Set while its checks pass, but only after the timeout.
    slow_since: float | None = None
    # It answers that it is not the one to use, as a database's replica does. That is no outage.
    is_passive: bool = False


Health = Unchecked | Recovering | Good | Failing


class Check(Struct, frozen=True):
    began: float
    ended: float
    outcome: Outcome
    detail: str
    # Whether it opened a new connection, and whether its answer came after the timeout.
    is_fresh: bool = True
    is_overdue: bool = False
    # False if there was no answer: it timed out, or its connection failed.
    is_answered: bool = True
    # Whether it counted as a pass.
    ok: bool = False


class Recheck(Struct, frozen=True):
    """A request for a check on a new connection. It stands until one that began afterwards has passed."""

    requested_at: float
    reason: str
    # A client can provoke a close or a silence, but it cannot make a dial fail.
    follows_failed_dial: bool = False


class Evidence(Struct):
    """What checks and dials have shown, beyond the present run."""

    last_check: Check | None = None
    # It may have been overdue.
    last_pass: Check | None = None
    # The latest failure that was more than a check's timeout. Checks that began before it are out of date.
    last_hard_failure_at: float = NEVER
    # When a check was last late, even if a second opinion then passed.
    last_late_at: float = NEVER
    # When a check last passed that had nearly timed out.
    barely_passed_at: float = NEVER
    recheck: Recheck | None = None
    # Connections from this serial number on were opened after the last pass on a new connection.
    unproven_from: int = 0


class DemotionKind(StrEnum):
    SUSPICION = "suspicion"
    HOLD_DOWN = "hold-down"
    WARM_UP = "warm-up"


class Demotion(Struct, frozen=True):
    """A good server goes behind the other good ones for a time."""

    kind: DemotionKind
    until: float
    why: str


class Setbacks(Struct):
    """What counts against a server even while it is good."""

    demotion: Demotion | None = None
    # Why it is suspect, until a check on a new connection passes.
    suspicion: str | None = None
    # When it last ceased to be suspect, and how often in a row it was suspect again soon after that.
    cleared_at: float = NEVER
    repeats: int = 0
    # The times at which it has lately begun to fail.
    falls: tuple[float, ...] = ()
    # Whether it has refused a connection or announced its shutdown, since it was last good and passing.
    restarted: bool = False

    @property
    def is_repeatedly_suspect(self) -> bool:
        return self.demotion is not None and self.demotion.kind is DemotionKind.SUSPICION


class Stretch(Struct):
    """A stretch of trouble. It lasts through brief recoveries, so that those do not renew the grace."""

    began: float = NEVER
    last_failing: float = NEVER
    shutdown_announced_at: float | None = None
    # When its connections were last kept in case the other servers were in the same stall.
    spared_at: float = NEVER
    # How many connections the stampede guard closes at a time.
    share: int = 0


class Eviction(Struct):
    """A plan to close a server's connections by ``deadline``: at once, or evenly ``over`` the time before."""

    # It concerns the connections with a serial number below ``before``, of which ``remaining`` are open.
    before: int
    remaining: int
    began: float
    deadline: float
    over: float = 0.0
    # How many may stay, when the aim is only to level the load.
    keep: int = 0
    # Where in its slot each closing falls, from 0 to 1. A fleet varies it, or nodes with one connection each
    # would all close it at the deadline.
    phase: float = 1.0
    actor: str | None = None
    # How many were to go when the window opened. Others may have left by themselves before that.
    total: int | None = None
    # Connections that are never quiet stay open.
    leave_busy: bool = False

    @property
    def surplus(self) -> int:
        return max(self.remaining - self.keep, 0)

    @property
    def opens_at(self) -> float:
        return self.deadline - self.over


class Condition(Enum):
    """That a server is good, or the first reason why it is not."""

    GOOD = auto()
    DRAINED = auto()
    SLOW = auto()
    FAILING = auto()
    UNLISTED = auto()
    RECOVERING = auto()
    UNCHECKED = auto()


class _ServerLinks:
    """These are no fields, and so are not encoded. ``PoolState.link`` sets them."""

    address: Address
    row: "Row"
    pool: "PoolState"
    # Lower is better.
    place_in_prefer: int
    # Stable on one node, and different on the next, so that a fleet does not pile onto one server.
    tiebreak: int


@dataclass(slots=True, eq=False)
class Server(_ServerLinks):
    """What is checked and dialled: a listed address, or one of the IP addresses of a listed name."""

    key: ServerKey
    # Servers are gone through in the order of these numbers, which is the order in which they became known.
    number: int
    health: Health = field(default_factory=Unchecked)
    evidence: Evidence = field(default_factory=Evidence)
    setbacks: Setbacks = field(default_factory=Setbacks)
    stretch: Stretch = field(default_factory=Stretch)
    # Its name no longer has this address.
    outdated: bool = False
    # How often it has left the list, so that a dial can tell that it left meanwhile.
    departures: int = 0

    connections: int = 0
    dials: int = 0
    # The serial number of its latest connection, and its place in the queue of servers that take turns.
    last_serial: int = -1
    last_turn: int = 0
    # It ended a new connection within a second, and none has lasted longer since.
    drops_clients: bool = False
    evictions: dict[Reason, Eviction] = field(default_factory=dict)
    # Since when each kind of planned closing has been waiting for a quiet moment.
    due_since: dict[Reason, float] = field(default_factory=dict)

    # No decision reads the rest.
    check_warning: str | None = None
    certificate: Validity | None = None

    @property
    def state(self) -> State:
        health = self.health
        if self.row.is_standby:
            return STANDBY
        if type(health) is Good:
            return health.rank
        return FAILED if type(health) is Failing else RECOVERING if type(health) is Recovering else UNCHECKED

    @property
    def trouble(self) -> Trouble | None:
        run = self.health.run
        return run if type(run) is Trouble else None

    @property
    def is_passing(self) -> bool:
        """Whether the latest that is known of it is a pass."""
        return type(self.health.run) is Passes

    @property
    def steady_since(self) -> float | None:
        """Set from the last of ``rise`` passes in a row until the next failure."""
        run = self.health.run
        return run.steady_since if type(run) is Passes else None

    @property
    def failing(self) -> bool:
        return type(self.health) is Failing

    @property
    def slow(self) -> bool:
        return type(self.health) is Failing and self.health.slow_since is not None

    @property
    def is_passive(self) -> bool:
        return type(self.health) is Failing and self.health.is_passive

    @property
    def is_own(self) -> bool:
        """Whether its address has turned out to be the pool's own listener."""
        run = self.health.run
        return type(run) is Trouble and run.cause is Outcome.OWN_ADDRESS

    @property
    def suspect(self) -> bool:
        return self.setbacks.suspicion is not None or self.setbacks.is_repeatedly_suspect

    @property
    def turns_clients_away(self) -> bool:
        recheck = self.evidence.recheck
        return recheck is not None and recheck.follows_failed_dial

    def has_passed_since(self, moment: float) -> bool:
        last_pass = self.evidence.last_pass
        return last_pass is not None and last_pass.began > moment

    @property
    def listed(self) -> bool:
        return self.row.listed and not self.outdated

    @property
    def wanted(self) -> bool:
        return self.row.wanted and not self.outdated

    @property
    def drained(self) -> bool:
        """A server has this eviction for as long as a drain is in force for it, even when it is empty."""
        return Reason.DRAIN in self.evictions

    @property
    def good_unless_drained(self) -> bool:
        return type(self.health) is Good and self.row.listed and not self.outdated

    @property
    def good(self) -> bool:
        return self.good_unless_drained and not (self.evictions and self.drained)

    @property
    def dialable(self) -> bool:
        return self.good if self.pool.rules.strict else self.wanted and not (self.drained or self.is_own)

    @property
    def passing_standby(self) -> bool:
        return self.row.is_standby and self.is_passing and self.dialable

    @property
    def last_resort(self) -> bool:
        return type(self.health) is Failing or (self.row.is_standby and self.trouble is not None)

    @property
    def condition(self) -> Condition:
        if self.drained:
            return Condition.DRAINED
        if self.failing:
            return Condition.SLOW if self.slow else Condition.FAILING
        if not self.listed:
            return Condition.UNLISTED
        if self.state is RECOVERING:
            return Condition.RECOVERING
        return Condition.GOOD if self.good else Condition.UNCHECKED

    @property
    def preference(self) -> int:
        return PINNED if self.row.address == self.pool.pinned else self.place_in_prefer


class Row(Struct, eq=False):
    """A server as it is listed. A name has a ``Server`` for each of its addresses, and shows the best."""

    address: Address
    # When the state that it shows last changed.
    since: float
    # From when the pool holds it without listing it, until it joins the list.
    is_standby: bool
    servers: list[Server] = []
    listed: bool = False
    # Whether new clients may be sent to it: it is listed, or the default, or kept by discovery to fall back
    # on. Other rows are remembered only for their connections, or because they are awaited.
    wanted: bool = False
    # Discovery has dropped it but still wants it checked, and may take it to be missing.
    awaited: bool = False
    missing: bool = False
    # Its connections came from a process whose state could not be read, and no list has been given since.
    is_inherited: bool = False

    @property
    def best(self) -> Server:
        if len(self.servers) == 1:
            return self.servers[0]
        return max(self.servers, key=lambda s: (not s.outdated, s.state, not s.trouble, not s.suspect))

    @property
    def state(self) -> State:
        return self.best.state

    @property
    def is_default(self) -> bool:
        return self.address == self.best.pool.default

    @property
    def connections(self) -> int:
        return sum(server.connections for server in self.servers)


class Drain(Struct, frozen=True):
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


class Drains(Struct):
    """A drain is a mark on an address, and so outlasts a server's time in the list."""

    local: dict[Address, Drain] = {}
    fleet: dict[Address, Drain] = {}
    local_set_aside: bool = False
    fleet_set_aside: bool = False

    def __contains__(self, address: Address) -> bool:
        return address in self.local or address in self.fleet

    def in_force(self, address: Address) -> Drain | None:
        local = self.local.get(address)
        if local and self.local_set_aside and not local.forced:
            local = None
        fleet = None if self.fleet_set_aside else self.fleet.get(address)
        if local and fleet:
            # The local drain wants every connection closed.
            return replace(fleet, leave_busy=False) if fleet.deadline < local.deadline else local
        return local or fleet

    def is_set_aside(self, address: Address) -> bool:
        return address in self and self.in_force(address) is None

    def shown(self, address: Address) -> Drain | None:
        return self.in_force(address) or self.local.get(address) or self.fleet.get(address)


class Exodus(Struct):
    """Clients are leaving a server that has begun to fail."""

    source: ServerKey
    # When the source's trouble began, and when it was found to be failing.
    began: float
    fell_at: float
    # Connections from this serial number on were opened after that.
    first_serial: int
    # Whether the source's clients have lost their connections, and so have had to move.
    were_cut: bool


class Guard(Struct):
    """The stampede guard is on, because ``refuge`` failed soon after taking another server's clients."""

    refuge: ServerKey
    until: float


class Homecoming(Struct):
    """The servers to which ``return_after`` moves connections, and since when they have been the same."""

    servers: frozenset[ServerKey] = frozenset()
    since: float = 0.0
    has_levelled: bool = False


class _PoolLinks:
    """These are no fields, and so are not encoded. Each process has its own, or works them out again."""

    rules: Rules
    node: str
    emit: Callable[[Event], None]
    # The servers of all the rows.
    servers: dict[Address, Server]
    # The servers whose next check decides a closing, and when that check should begin.
    checks_due: dict[Server, float]
    if TYPE_CHECKING:  # msgspec would try to resolve the name, which is in a file that imports this one.
        # The good servers in order, as of the last time that the registry settled.
        lineup: Lineup


@dataclass(slots=True, eq=False)
class PoolState(_PoolLinks):
    """Decisions are about ``servers``. Operators, discovery and events speak of ``rows``."""

    status: Status
    status_since: float
    # The latest sign of trouble or operator's order, which wakes the checks that rest.
    news_at: float
    # The budget for extra ClientHellos, and how many clients have sent one since it was last drawn on.
    spare_hellos: TokenBucket
    hellos_seen: int = 0

    rows: dict[Address, Row] = field(default_factory=dict)
    default: Address | None = None
    drains: Drains = field(default_factory=Drains)
    # An operator failed back to this server though ``prefer`` ranks another higher.
    pinned: Address | None = None
    # The target of the latest failback, whose closings stop if that server ceases to be good and steady.
    failback_target: ServerKey | None = None
    homecoming: Homecoming = field(default_factory=Homecoming)
    exodus: Exodus | None = None
    guard: Guard | None = None

    # The next connection's serial number, the next server's number, and the latest turn that was taken.
    next_serial: int = 0
    next_number: int = 0
    turn: int = 0

    def link(self, rules: Rules, node: str, emit: Callable[[Event], None]) -> None:
        """Make a state that is new, or has just been decoded, ready for use."""
        self.rules, self.node, self.emit = rules, node, emit
        self.servers, self.checks_due = {}, {}
        servers = [(row, server) for row in self.rows.values() for server in row.servers]
        for row, server in sorted(servers, key=lambda pair: pair[1].number):
            self._link_server(row, server)

    def _link_server(self, row: Row, server: Server) -> None:
        server.address, server.row, server.pool = server.key.address, row, self
        server.tiebreak = int.from_bytes(
            hashlib.sha256(f"{self.node} {server.address.label}".encode()).digest()[:8]
        )
        server.place_in_prefer = self._place_in_prefer(server.address)
        self.servers[server.address] = server

    def _place_in_prefer(self, address: Address) -> int:
        groups = enumerate(self.rules.prefer)
        found = (place for place, group in groups if any(matches(pattern, address) for pattern in group))
        return next(found, len(self.rules.prefer))

    def use_rules(self, rules: Rules) -> None:
        self.rules = rules
        for server in self.servers.values():
            server.place_in_prefer = self._place_in_prefer(server.address)

    def add_server(self, row: Row, address: Address) -> None:
        server = Server(ServerKey.of(address), self.next_number)
        self.next_number += 1
        row.servers.append(server)
        self._link_server(row, server)

    def forget(self, server: Server) -> None:
        del self.servers[server.address]
        server.row.servers.remove(server)
        if not server.row.servers:
            del self.rows[server.row.address]

    def find(self, address: Address) -> Row:
        try:
            return self.rows[address]
        except KeyError:
            raise NotFound(f"{address} is not a server of this pool") from None

    def record(
        self, kind: Kind, address: Address | None, now: float, reason: str, detail: str = "", **more: Any
    ) -> None:
        """Emit an event. With no address it is about the whole pool. ``more`` are ``Event``'s fields."""
        name = address and address.named
        row = self.rows.get(name) if name else None
        if row and isinstance(address, ResolvedAddress) and len(row.servers) > 1:
            detail = f"at {address.ip}: {detail}" if detail else f"at {address.ip}"
        is_default = name is not None and name == self.default
        self.emit(Event(now, name, kind, reason, detail, row.state if row else None, is_default, **more))
