"""All that a registry knows, as a handover carries it to the next process.

The servers' records travel as they are, and releases read each other's. So a new field of any of them needs
a default, and none may be renamed. Times are monotonic, which is one clock for all processes.
"""

from dataclasses import replace
from typing import NamedTuple

import msgspec
from msgspec import Struct

from lbservice.base.address import Address, ResolvedAddress
from lbservice.registry.drains import Drains
from lbservice.registry.failback import Failback
from lbservice.registry.placement import Placement
from lbservice.registry.preference import Returns
from lbservice.registry.roster import Roster
from lbservice.registry.server import Drain, Row
from lbservice.registry.stampede import Flight, StampedeGuard
from lbservice.registry.states import Status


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


class ExportedRow(Struct):
    row: Row
    # Of the row's servers, in their order.
    addresses: list[ExportedAddress]

    @classmethod
    def of(cls, row: Row) -> "ExportedRow":
        # Dials end with the process that made them.
        servers = [replace(s, address=s.address.named, dials=0) for s in row.servers]
        return cls(replace(row, servers=servers), [ExportedAddress.of(s.address) for s in row.servers])

    def restored(self) -> Row:
        for server, exported in zip(self.row.servers, self.addresses, strict=True):
            server.address = exported.address
        return self.row


class ExportedGuard(Struct):
    refuge: ExportedAddress | None = None
    until: float = 0.0
    flight: tuple[ExportedAddress, Flight] | None = None


class ExportedReturns(Struct):
    best: list[ExportedAddress] = []
    since: float = 0.0
    levelled: bool = False


class ExportedRegistry(Struct):
    rows: list[ExportedRow]
    default: Address | None
    next_serial: int
    turn: int
    status: Status
    status_since: float
    local_drains: list[tuple[Address, Drain]] = []
    fleet_drains: list[tuple[Address, Drain]] = []
    fleet_set_aside: bool = False
    pinned: Address | None = None
    failback_target: ExportedAddress | None = None
    guard: ExportedGuard = msgspec.field(default_factory=ExportedGuard)
    returns: ExportedReturns = msgspec.field(default_factory=ExportedReturns)


class Parts(NamedTuple):
    """The parts of a registry that remember something. The others work everything out when it settles."""

    roster: Roster
    drains: Drains
    placement: Placement
    failback: Failback
    guard: StampedeGuard
    returns: Returns


def export_parts(parts: Parts, status: Status, status_since: float) -> ExportedRegistry:
    roster, drains, placement, failback, guard, returns = parts
    name, flight = ExportedAddress.of, guard.flight
    return ExportedRegistry(
        [ExportedRow.of(row) for row in roster.rows.values()],
        roster.default,
        roster.next_serial,
        roster.turn,
        status,
        status_since,
        list(drains.local.items()),
        list(drains.fleet.items()),
        drains.fleet_set_aside,
        placement.pinned,
        name(failback.target.address) if failback.target else None,
        ExportedGuard(
            name(guard.refuge) if guard.refuge else None,
            guard.until,
            (name(flight.source), replace(flight, source=flight.source.named)) if flight else None,
        ),
        ExportedReturns([name(server.address) for server in returns.best], returns.since, returns.levelled),
    )


def restore_parts(parts: Parts, exported: ExportedRegistry) -> None:
    roster, drains, placement, failback, guard, returns = parts
    for row in map(ExportedRow.restored, exported.rows):
        roster.rows[row.address] = row
        roster.servers.update((server.address, server) for server in row.servers)
    roster.default, roster.next_serial, roster.turn = exported.default, exported.next_serial, exported.turn
    # The servers' preferences were worked out from the old settings.
    roster.set_rules(roster.rules)
    drains.local, drains.fleet = dict(exported.local_drains), dict(exported.fleet_drains)
    drains.fleet_set_aside, placement.pinned = exported.fleet_set_aside, exported.pinned
    if exported.failback_target:
        failback.target = roster.servers.get(exported.failback_target.address)
    guard.until = exported.guard.until
    if exported.guard.refuge:
        guard.refuge = exported.guard.refuge.address
    if exported.guard.flight:
        source, flight = exported.guard.flight
        guard.flight = replace(flight, source=source.address)
    best = {name.address for name in exported.returns.best}
    returns.best = frozenset(server for server in roster.servers.values() if server.address in best)
    returns.since, returns.levelled = exported.returns.since, exported.returns.levelled
