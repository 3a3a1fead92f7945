"""The registry: takes the facts that checks and dials find, and says what must be closed."""

import math
from collections.abc import Callable, Iterable

from lbservice.base.address import Address
from lbservice.base.outcome import Fault, Finding, Outcome
from lbservice.registry.closing import Situation, judge
from lbservice.registry.events import CloseOrder, Kind
from lbservice.registry.operations import Operations
from lbservice.registry.order import may_join_race, rank
from lbservice.registry.server import Check, Server
from lbservice.registry.states import ACTIVE, PREFERRED, PREFERRED_FOR, STANDBY, Trigger

LACKS_CREDENTIALS = (
    "the check lacks credentials, so it cannot tell whether the server is ready; "
    "give it a client certificate or a token"
)


class Registry(Operations):
    """A connection to the ACTIVE server, or under ``spread`` to any good one, costs constant time."""

    _turn = 0
    _deadline = math.inf
    # Whether a failing server has connections: any check may then supply the refuge that frees them.
    _seeking_refuge = False

    # Checks

    def check_pace(self, address: Address) -> float:
        """The time between two checks of this server, in intervals."""
        server = self.servers[address]
        if server.kept and not server.is_default and self.good and not server.connections:
            return 10.0
        return 0.5 if server.failures and not server.failing else 1.0

    def dial_failed_since(self, address: Address, moment: float) -> bool:
        return self.servers[address].dial_failed_at >= moment

    def check_finished(self, address: Address, finding: Finding, began: float, now: float) -> bool | None:
        """Whether the check counted as a pass, as a failure, or (None) as nothing."""
        server, outcome = self.servers[address], finding.outcome
        if outcome is Outcome.LOCAL:
            server.check_warning = f"the last check did not count: {finding.detail}"
            return None
        ok = outcome is Outcome.PASSED or (outcome is Outcome.UNAUTHORIZED and server.state is not STANDBY)
        if ok and began <= server.dial_failed_at:
            return None

        before = (server.state, server.is_own, server.trouble_since is None)
        server.is_own = outcome is Outcome.OWN_ADDRESS
        server.last_check = Check(began, now, ok, finding.detail)
        server.check_warning = LACKS_CREDENTIALS if outcome is Outcome.UNAUTHORIZED else finding.warning
        server.certificate_expiry = finding.certificate_expiry or server.certificate_expiry
        if ok:
            self._count_pass(server, finding, began, now)
        else:
            self._count_failure(server, finding, began, now)
        self._review_failing(server, now)
        if before != (server.state, server.is_own, server.trouble_since is None):
            self._settle(now)
        elif self._seeking_refuge or (server.failing and server.connections):
            self._wake()
        return ok

    def _count_pass(self, server: Server, finding: Finding, began: float, now: float) -> None:
        server.note_pass(now, self.rules.rise)
        if self._move(server, Trigger.PASSED, now, "successful health check", finding.detail):
            server.recovered_at = began
        if server.passes >= self.rules.rise:
            self._move(server, Trigger.ROSE, now, "successful health check", finding.detail)

    def _count_failure(self, server: Server, finding: Finding, began: float, now: float) -> None:
        outcome = finding.outcome
        server.note_trouble(began, outcome, finding.detail)
        server.failures += 1
        server.timeouts = server.timeouts + 1 if outcome is Outcome.TIMEOUT else 0
        if outcome is Outcome.SHUTDOWN and server.announced_at is None:
            server.announced_at = now
        if server.failures >= self.rules.fall or outcome in (Outcome.SHUTDOWN, Outcome.OWN_ADDRESS):
            self._move(server, Trigger.FELL, now, "failed health check", finding.detail)

    # Dials and connections

    def first_choice(self) -> Address | None:
        if self._active is not None:
            return self._active.address
        if self._least_loaded is not None:
            return self._least_loaded.first().address
        dialable = (server for server in self.servers.values() if server.dialable)
        best = min(dialable, key=lambda server: rank(server, self.rules.policy), default=None)
        return best.address if best else None

    def may_join_race(self, candidate: Address, racing: Iterable[Address]) -> bool:
        return may_join_race(self.servers[candidate], (self.servers[address] for address in racing))

    def is_last_resort(self, address: Address) -> bool:
        server = self.servers[address]
        return server.failing or (server.state is STANDBY and server.trouble_since is not None)

    def dial_started(self, address: Address) -> int:
        """A ticket for ``dial_won``. Each dial ends in that, ``dial_failed`` or ``dial_abandoned``."""
        server = self.servers[address]
        server.dials += 1
        server.last_turn = self._turn = self._turn + 1
        if self._least_loaded is not None:
            self._least_loaded.update(server)
        return server.tenure

    def dial_abandoned(self, address: Address) -> None:
        server = self.servers[address]
        server.dials -= 1
        self._load_fell(server)

    def dial_failed(self, address: Address, fault: Fault, began: float, now: float) -> None:
        self.dial_abandoned(address)
        server = self.servers[address]
        # A dial left over from before the server recovered is old news.
        if fault.outcome is Outcome.LOCAL or began < server.recovered_at:
            return
        is_own = fault.outcome is Outcome.OWN_ADDRESS
        changed = server.trouble_since is None or is_own != server.is_own
        server.is_own, server.dial_failed_at = is_own, now
        server.note_trouble(now, fault.outcome, fault.detail)
        if self._move(server, Trigger.FELL, now, "failed dial", fault.detail) or changed:
            self._review_failing(server, now)
            self._settle(now)
        elif server.connections:
            self._wake()

    def dial_won(self, address: Address, ticket: int, now: float) -> int | None:
        """The new connection's serial number; None if the server was drained or removed meanwhile."""
        server = self.servers[address]
        if server.state is not ACTIVE and (ticket != server.tenure or not server.dialable):
            self.dial_abandoned(address)
            return None
        serial = self._next_serial
        self._next_serial = serial + 1
        server.dials -= 1
        server.connections += 1
        if server.state is not ACTIVE:
            if not server.good:
                self._wake()
            elif self._active is None:
                self._settle(now)
        return serial

    def connection_closed(self, address: Address, serial: int) -> None:
        server = self.servers[address]
        server.connections -= 1
        if server.evictions:
            for eviction in server.evictions.values():
                if serial < eviction.before:
                    eviction.remaining -= 1
        self._load_fell(server)

    def _load_fell(self, server: Server) -> None:
        if self._least_loaded is not None:
            self._least_loaded.update(server)
        if not server.listed and not server.connections:
            self._wake()

    def note_closing(
        self, address: Address, count: int, reason: str, detail: str, now: float, actor: str | None = None
    ) -> None:
        self._record(Kind.CLOSED, address, now, reason, detail, count=count, actor=actor)

    # Time

    def advance(self, now: float, last_byte: Callable[[Address], float]) -> list[CloseOrder]:
        """Apply what time has brought. The caller obeys the orders, and asks again until there are none."""
        self._deadline = math.inf
        changed = False
        for server in list(self.servers.values()):
            if not (server.wanted or server.connections or server.dials):
                del self.servers[server.address]
                changed = True
            elif server.state is PREFERRED:
                if now >= server.since + PREFERRED_FOR:
                    changed |= self._move(server, Trigger.AGED, now, "60 s without a failure")
                else:
                    self._deadline = min(self._deadline, server.since + PREFERRED_FOR)
        if changed:
            self._settle(now)

        carrying = [server for server in self.servers.values() if server.connections]
        self._seeking_refuge = any(server.failing for server in carrying)
        situation = Situation(now, self.rules, self.servers.values(), self.good, last_byte)
        orders = []
        for server in carrying:
            verdict = judge(server, situation)
            if isinstance(verdict, CloseOrder):
                self.note_closing(
                    server.address, verdict.count, verdict.reason, verdict.detail, now, verdict.actor
                )
                orders.append(verdict)
            else:
                self._deadline = min(self._deadline, verdict)
        return orders

    def next_deadline(self) -> float | None:
        return None if self._deadline == math.inf else self._deadline
