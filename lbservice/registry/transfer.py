"""What a handover carries of a registry: states, demotions, drains and closings in progress.

Checks learn the rest again, and the connections are counted from the sockets that came with it. Releases read
each other's, so a new field here needs a default, and none may be renamed. Times are monotonic, which is one
clock for all processes.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct, convert

from lbservice.base.address import Address, ResolvedAddress
from lbservice.base.outcome import Outcome
from lbservice.registry.events import Reason
from lbservice.registry.eviction import Eviction
from lbservice.registry.health import NEVER, Check, Health, Phase, Recheck, Trouble
from lbservice.registry.registry import Registry
from lbservice.registry.server import Drain, Row, Server
from lbservice.registry.setbacks import Demotion, DemotionKind, Setbacks
from lbservice.registry.states import GOOD_STATES, STANDBY, State, Status

# A process reads only a state of its own version.
STATE_VERSION = 1
# The serial numbers of each server's connections.
Serials = Mapping[Address, Sequence[int]]


class ExportedAddress(Struct):
    """A ``ResolvedAddress`` would lose its IP address if it were encoded as the tuple that it is."""

    name: Address
    ip: str | None = None

    @classmethod
    def of(cls, address: Address) -> "ExportedAddress":
        return cls(address.named, address.ip if isinstance(address, ResolvedAddress) else None)

    @property
    def address(self) -> Address:
        return self.name if self.ip is None else ResolvedAddress(self.name, self.ip)


class ExportedDrain(Struct):
    since: float
    deadline: float
    over: float = 0.0
    reason: str = ""
    actor: str = ""
    fleet: bool = False
    phase: float = 1.0
    forced: bool = False
    leave_busy: bool = False


class ExportedClosing(Struct):
    """Of the connections with a serial number below ``before``."""

    before: int
    began: float
    deadline: float
    over: float = 0.0
    keep: int = 0
    phase: float = 1.0
    actor: str | None = None
    total: int | None = None
    leave_busy: bool = False


class ExportedFailure(Struct):
    since: float
    cause: Outcome
    detail: str
    announced_shutdown: bool = False
    # How long its checks take, if it is only slow.
    passes_after: float | None = None


class ExportedServer(Struct):
    address: ExportedAddress
    state: State
    since: float
    outdated: bool = False
    # Whether a STANDBY has passed ``rise`` checks. The other states tell that themselves.
    passes: bool = False
    failure: ExportedFailure | None = None
    suspicion: str | None = None
    demotion: tuple[DemotionKind, float, str] | None = None
    falls: tuple[float, ...] = ()
    restarted: bool = False
    # What its grace is counted from.
    stretch_began: float = NEVER
    last_failing: float = NEVER
    shutdown_announced_at: float | None = None
    closings: dict[Reason, ExportedClosing] = {}
    # Those that will count as lost, if it fails before its next pass.
    ended_connections: int = 0
    due_since: dict[Reason, float] = {}


class ExportedRow(Struct):
    address: Address
    state: State
    since: float
    servers: list[ExportedServer]
    listed: bool = False
    kept: bool = False
    missing: bool = False


class ExportedPolicy(Struct):
    status: Status
    status_since: float
    next_serial: int
    rows: list[ExportedRow] = []
    default: Address | None = None
    local_drains: list[tuple[Address, ExportedDrain]] = []
    fleet_drains: list[tuple[Address, ExportedDrain]] = []
    fleet_set_aside: bool = False
    pinned: Address | None = None
    failback_target: ExportedAddress | None = None
    # While the stampede guard is on: the refuge whose fall started it, and when it ends.
    guard: tuple[ExportedAddress, float] | None = None
    # The servers that ``return_after`` moves connections to, since when, and whether it has levelled them.
    returns: tuple[list[ExportedAddress], float, bool] = ([], 0.0, False)
    local_set_aside: bool = False


def export_policy(registry: Registry) -> ExportedPolicy:
    name, roster, drains, guard = ExportedAddress.of, registry.roster, registry.drains, registry.guard
    target, returns = registry.failbacks.target, registry.returns
    rows = [
        ExportedRow(
            row.address,
            row.state,
            row.since,
            list(map(_export_server, row.servers)),
            row.listed,
            row.kept,
            row.missing,
        )
        for row in roster.rows.values()
    ]
    local, fleet = (
        [(address, convert(drain, ExportedDrain, from_attributes=True)) for address, drain in marks.items()]
        for marks in (drains.local, drains.fleet)
    )
    is_failing_back = any(Reason.FORCED_FAILBACK in server.closings for row in rows for server in row.servers)
    return ExportedPolicy(
        registry.status,
        registry.status_since,
        roster.next_serial,
        rows,
        roster.default,
        local,
        fleet,
        drains.fleet_set_aside,
        roster.pinned,
        name(target.address) if target and is_failing_back else None,
        (name(guard.refuge), guard.until) if guard.refuge else None,
        (
            [name(s.address) for row in roster.rows.values() for s in row.servers if s in returns.best],
            returns.since,
            returns.levelled,
        ),
        drains.local_set_aside,
    )


def _export_server(server: Server) -> ExportedServer:
    health, setbacks, failure = server.health, server.setbacks, None
    if server.failing and (trouble := health.trouble):
        slow = trouble.slowest if server.slow else None
        failure = ExportedFailure(
            trouble.since, trouble.cause, trouble.detail, trouble.announced_shutdown, slow
        )
    return ExportedServer(
        ExportedAddress.of(server.address),
        server.state,
        server.since,
        server.outdated,
        server.state is STANDBY and health.phase is Phase.PASSING,
        failure,
        setbacks.suspicion,
        setbacks.demotion and (*setbacks.demotion,),
        setbacks.falls,
        setbacks.restarted,
        setbacks.stretch_began,
        setbacks.last_failing,
        setbacks.shutdown_announced_at,
        {
            reason: convert(eviction, ExportedClosing, from_attributes=True)
            for reason, eviction in server.evictions.items()
            if eviction.surplus
        },
        server.ended_connections,
        dict(server.due_since),
    )


def restore_policy(registry: Registry, policy: ExportedPolicy | None, serials: Serials, now: float) -> None:
    """For a new registry, which decides nothing until it is given its rules and its members.

    With no policy, each server that has connections starts as a STANDBY, until it is found in the list.
    """
    roster = registry.roster
    if policy is not None:
        _restore(registry, policy, now)
    for address, numbers in serials.items():
        if address not in roster.servers:
            row = roster.rows.setdefault(address.named, Row(address.named, STANDBY, now))
            roster.add_server(row, address, now)
        server = roster.servers[address]
        server.connections, server.last_serial = len(numbers), max(numbers, default=-1)
        roster.next_serial = max(roster.next_serial, server.last_serial + 1)
        for eviction in server.evictions.values():
            eviction.remaining = sum(number < eviction.before for number in numbers)
    for server in roster.servers.values():
        server.health.unproven_from = roster.next_serial


def _restore(registry: Registry, policy: ExportedPolicy, now: float) -> None:
    roster, drains, guard, returns = registry.roster, registry.drains, registry.guard, registry.returns
    registry.status, registry.status_since = policy.status, policy.status_since
    roster.default, roster.next_serial, roster.pinned = policy.default, policy.next_serial, policy.pinned
    drains.local, drains.fleet = (
        {address: convert(drain, Drain, from_attributes=True) for address, drain in marks}
        for marks in (policy.local_drains, policy.fleet_drains)
    )
    drains.fleet_set_aside, drains.local_set_aside = policy.fleet_set_aside, policy.local_set_aside
    for exported in policy.rows:
        address, is_default = exported.address, exported.address == policy.default
        row = Row(address, exported.state, exported.since, [], exported.listed, is_default, exported.kept)
        roster.rows[address], row.missing = row, exported.missing
        for record in exported.servers:
            server = roster.add_server(row, record.address.address, now)
            _restore_server(server, record, now)
            server.drain = drains.in_force(address)
        row.cast_roles()
    if policy.failback_target:
        registry.failbacks.target = roster.servers.get(policy.failback_target.address)
    if policy.guard:
        guard.refuge, guard.until = policy.guard[0].address, policy.guard[1]
    best, returns.since, returns.levelled = policy.returns
    returns.best = frozenset(roster.servers[name.address] for name in best if name.address in roster.servers)


def _restore_server(server: Server, record: ExportedServer, now: float) -> None:
    server.state, server.since, server.outdated = record.state, record.since, record.outdated
    server.ended_connections, server.due_since = record.ended_connections, dict(record.due_since)
    server.setbacks = Setbacks(
        record.demotion and Demotion(*record.demotion),
        record.suspicion,
        falls=record.falls,
        restarted=record.restarted,
        stretch_began=record.stretch_began,
        last_failing=record.last_failing,
        shutdown_announced_at=record.shutdown_announced_at,
    )
    if failure := record.failure:
        trouble = Trouble(
            failure.since, failure.cause, failure.detail, announced_shutdown=failure.announced_shutdown
        )
        health = server.health = Health(Phase.FAILING, now, trouble=trouble)
        if took := failure.passes_after:
            trouble.slowest = took
            health.note_overdue_pass(Check(now - took, now, Outcome.PASSED, failure.detail, is_overdue=True))
    elif record.passes or record.state in GOOD_STATES:
        server.health = Health(Phase.PASSING, record.since, passes=1)
    server.health.recheck = Recheck(now, record.suspicion) if record.suspicion else None
    server.evictions = {
        reason: Eviction(
            c.before, 0, c.began, c.deadline, c.over, c.keep, c.phase, c.actor, c.total, c.leave_busy
        )
        for reason, c in record.closings.items()
    }
