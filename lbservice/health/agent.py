"""Runs the checks: one agent for each server. ``registry.pace`` says when."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol

from twisted.internet.defer import CancelledError, Deferred
from twisted.logger import Logger

from lbservice.base.address import Address
from lbservice.base.clock import Alarm, Clock, StallDetector
from lbservice.base.outcome import Fault, Finding, Outcome
from lbservice.base.text import span
from lbservice.registry import Registry

# Timers may ring this much early, by rounding.
_SLACK = 1e-6

_log = Logger()


class Probe(Protocol):
    @property
    def stage(self) -> str: ...

    async def check(self) -> Finding:
        """May raise Fault. If it raises or is cancelled, it leaves no connection open."""

    def disconnect(self) -> None: ...


MakeProbe = Callable[[Address], Probe]


@dataclass(frozen=True, slots=True)
class AgentContext:
    clock: Clock
    registry: Registry
    stalls: StallDetector
    # A number from 0 to 1.
    random: Callable[[], float]
    # Told of each check that counted: the server, whether it passed, and how long it took.
    observe: Callable[[Address, bool, float], None]


@dataclass(slots=True, eq=False)
class _Check:
    probe: Probe
    connected_at: float
    began: float
    # The same moment by the clock that leaves out our own stalls.
    began_running: float
    has_timed_out: bool = False
    running: Deferred[None] = field(init=False)

    @property
    def is_fresh(self) -> bool:
        return self.connected_at == self.began


class Agent:
    def __init__(self, context: AgentContext, address: Address, make_probe: MakeProbe, place: int) -> None:
        self._context = context
        self._address = address
        self._pace = context.registry.pace(address, context.random)
        self._alarm = Alarm(context.clock, self._step)
        # Under way, oldest first.
        self._checks: list[_Check] = []
        # The latest check that was answered, while its connection is kept alive for the next.
        self._kept: _Check | None = None
        self.adopt(make_probe, place)

    def adopt(self, make_probe: MakeProbe, place: int) -> None:
        """Checks under way go on, or reloads could keep a hung server from ever timing out."""
        self._make_probe = make_probe
        self._pace.restart(place, self._context.clock.seconds())
        self._keep(None)
        self.review()

    def stop(self) -> None:
        self._alarm.clear()
        for check in list(self._checks):
            self._give_up(check)
        self._keep(None)

    def review(self) -> None:
        """Set the alarm for whatever comes next."""
        now = self._context.clock.seconds()
        wait = self._pace.next_begin(self._checks, now) - now
        self._alarm.set(min([wait, *map(self._time_left, self._checks)]))

    def _age(self, check: _Check) -> float:
        return self._context.stalls.running_time() - check.began_running

    def _time_left(self, check: _Check) -> float:
        return self._pace.time_limit(check.has_timed_out) - self._age(check)

    def _step(self) -> None:
        now = self._context.clock.seconds()
        for check in [check for check in self._checks if self._time_left(check) <= _SLACK]:
            self._time_out(check, now)
        if self._pace.next_begin(self._checks, now) <= now + _SLACK:
            we_stalled_since = self._context.stalls.stalled_since
            if any(not check.has_timed_out and not we_stalled_since(check.began) for check in self._checks):
                self._context.registry.check_is_late(self._address, now)
            self._begin(now)
        self.review()

    def _begin(self, now: float) -> None:
        if self._kept and not self._pace.may_reuse(self._kept.connected_at, now):
            self._keep(None)
        kept, self._kept = self._kept, None
        probe, connected_at = (
            (kept.probe, kept.connected_at) if kept else (self._make_probe(self._address), now)
        )
        check = _Check(probe, connected_at, now, self._context.stalls.running_time())
        self._checks.append(check)
        self._pace.note_begin(check.is_fresh, now)
        check.running = Deferred.fromCoroutine(self._run(check))

    async def _run(self, check: _Check) -> None:
        try:
            finding, answered = await check.probe.check(), True
        except CancelledError:
            return
        except Fault as fault:
            finding, answered = Finding(fault.outcome, fault.detail), False
        except Exception as error:
            _log.failure("Unexpected error checking {server}", server=str(self._address))
            finding, answered = Finding(Outcome.LOCAL, f"internal error: {type(error).__name__}"), False
        if check not in self._checks:
            return
        now = self._context.clock.seconds()
        is_overdue = check.has_timed_out or self._pace.is_overdue(self._age(check))
        passed = (
            None
            if check.has_timed_out and not answered
            else self._report(check, finding, now, is_overdue, answered)
        )
        if passed:
            self._pace.note_pass(check.is_fresh, now - check.began)
        # A server that answers late is spared a new handshake for each check.
        is_reusable = passed or (answered and is_overdue)
        for older in self._checks[: self._checks.index(check)] if is_reusable else ():
            self._give_up(older)
        self._checks.remove(check)
        if is_reusable:
            self._keep(check)
        else:
            check.probe.disconnect()
        self.review()

    def _time_out(self, check: _Check, now: float) -> None:
        if not check.has_timed_out:
            detail = f"timed out after {span(self._pace.time_limit(False))}, {check.probe.stage}"
            self._report(check, Finding(Outcome.TIMEOUT, detail), now, is_overdue=False, answered=False)
        waiting = sum(other.has_timed_out for other in self._checks)
        if check.has_timed_out or waiting >= self._context.registry.rules.most_overdue_checks:
            self._give_up(check)
        check.has_timed_out = True

    def _report(
        self, check: _Check, finding: Finding, now: float, is_overdue: bool, answered: bool
    ) -> bool | None:
        context = self._context
        passed = context.registry.check_finished(
            self._address, finding, check.began, now, check.is_fresh, is_overdue, answered
        )
        if passed is not None and not check.has_timed_out:
            context.observe(self._address, passed, now - check.began)
        if passed is False:
            self._keep(None)
        return passed

    def _give_up(self, check: _Check) -> None:
        self._checks.remove(check)
        check.running.cancel()

    def _keep(self, check: _Check | None) -> None:
        if self._kept is not None:
            self._kept.probe.disconnect()
        self._kept = check


class Agents:
    """The agents of one pool."""

    def __init__(self, context: AgentContext) -> None:
        self._context = context
        self._agents: dict[Address, Agent] = {}
        self._make_probe: MakeProbe | None = None

    def follow(self, servers: Collection[Address]) -> None:
        for address in [address for address in self._agents if address not in servers]:
            self._agents.pop(address).stop()
        if self._make_probe is None:
            return
        for agent in self._agents.values():
            agent.review()
        for place, address in enumerate([address for address in servers if address not in self._agents]):
            self._agents[address] = Agent(self._context, address, self._make_probe, place)

    def adopt(self, make_probe: MakeProbe, servers: Collection[Address]) -> None:
        """Check in another way from now on. States are the registry's, and stay as they are."""
        self._make_probe = make_probe
        self.follow(servers)
        for place, agent in enumerate(self._agents.values()):
            agent.adopt(make_probe, place)

    def stop(self) -> None:
        self._make_probe = None
        self.follow(())
