"""Schedules the checks: one agent for each server.

A check that is unanswered for a while gets second opinions, on new connections. One that is overdue counts
as failed, and is left to finish, since a late answer tells a slow server from a hung one.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol

from twisted.internet.defer import CancelledError, Deferred
from twisted.logger import Logger

from lbservice.base.address import Address
from lbservice.base.clock import Alarm, Clock, StallDetector
from lbservice.base.outcome import Fault, Finding, Outcome
from lbservice.base.text import span
from lbservice.registry.pace import CheckNeed
from lbservice.registry.registry import Registry

# First checks are staggered, so that hundreds of handshakes do not start together and time out.
_STAGGER = 0.005
# A kept-alive connection passes on a server that no longer accepts, and hides a new certificate.
_CONNECTION_LIFE = 30.0
# As a share of the timeout or the interval. By default a hang is then certain 1.8 s after its first check.
_SECOND_OPINION_AFTER = 0.4
# A check is left alone for this many times as long as the last of its kind took.
_PATIENCE = 1.5
_LONGEST_CHECK = 10.0
_MOST_OVERDUE = 3
# Timers may ring this much early, by rounding.
_SLACK = 1e-6

_log = Logger()


class Probe(Protocol):
    @property
    def stage(self) -> str: ...

    async def check(self) -> Finding:
        """May raise Fault. If it raises or is cancelled, it leaves no connection open."""

    def disconnect(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Plan:
    make_probe: Callable[[Address], Probe]
    interval: float
    timeout: float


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
    overdue: bool = False
    running: Deferred[None] = field(init=False)

    @property
    def is_fresh(self) -> bool:
        return self.connected_at == self.began


class Agent:
    def __init__(self, context: AgentContext, address: Address, plan: Plan, delay: float) -> None:
        self._context = context
        self._address = address
        self._alarm = Alarm(context.clock, self._step)
        # Under way, oldest first.
        self._checks: list[_Check] = []
        # The latest check that was answered, while its connection is kept alive for the next.
        self._kept: _Check | None = None
        self._latest_began = -math.inf
        self._gap = 0.0
        self._jitter = 1.0
        # How long the latest pass took on a new connection (True) and on a kept one.
        self._took: dict[bool, float] = {}
        self._took_late = 0.0
        self.adopt(plan, delay)

    def adopt(self, plan: Plan, delay: float) -> None:
        """Checks under way go on, or reloads could keep a hung server from ever timing out."""
        self._plan, self._planned_at = plan, self._context.clock.seconds() + delay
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
        waits = [self._next_due(self._context.registry.check_need(self._address, now)) - now]
        self._alarm.set(min(waits + [self._time_left(check) for check in self._checks]))

    def _time_left(self, check: _Check) -> float:
        limit = max(_LONGEST_CHECK, self._plan.timeout) if check.overdue else self._plan.timeout
        return check.began_running + limit - self._context.stalls.running_time()

    def _next_due(self, need: CheckNeed) -> float:
        plan, latest = self._plan, self._latest_began
        if unanswered := [check for check in self._checks if not check.overdue]:
            if len(unanswered) >= need.at_once:
                return math.inf
            wait = _SECOND_OPINION_AFTER * max(plan.timeout, plan.interval)
            if len(self._checks) == 1:
                usual = self._took.get(unanswered[0].is_fresh, self._took.get(True, math.inf))
                wait = max(wait, _PATIENCE * usual)
            return latest + wait
        if latest < self._planned_at:
            return self._planned_at
        if latest < need.urgent_since:
            return need.urgent_since
        slow_answer_may_come = self._checks and self._checks[-1].began == latest
        return latest + max(
            plan.interval * need.pace * self._jitter, self._gap if slow_answer_may_come else 0
        )

    def _step(self) -> None:
        now = self._context.clock.seconds()
        for check in [check for check in self._checks if self._time_left(check) <= _SLACK]:
            self._time_out(check)
        need = self._context.registry.check_need(self._address, now)
        if self._next_due(need) <= now + _SLACK:
            self._begin(need, now)
        self.review()

    def _begin(self, need: CheckNeed, now: float) -> None:
        if self._kept and self._kept.connected_at <= max(need.fresh_since, now - _CONNECTION_LIFE):
            self._keep(None)
        kept, self._kept = self._kept, None
        probe, connected_at = (
            (kept.probe, kept.connected_at) if kept else (self._plan.make_probe(self._address), now)
        )
        check = _Check(probe, connected_at, now, self._context.stalls.running_time())
        self._checks.append(check)
        self._latest_began, self._jitter = max(now, self._latest_began), 0.9 + 0.2 * self._context.random()
        # A server that answers late is spared a new handshake in every interval.
        self._gap = self._took_late and _PATIENCE * self._took_late + self._plan.timeout
        self._took_late = 0.0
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
        worked = answered if check.overdue else self._report(check, finding, now)
        if worked and check.overdue:
            self._took_late = now - check.began
            self._context.registry.check_answered_late(self._address, finding, check.began, now)
        elif worked:
            self._took[check.is_fresh], self._took_late = now - check.began, 0.0
        for older in self._checks[: self._checks.index(check)] if worked else ():
            if older.overdue or not check.overdue:
                self._give_up(older)
        self._checks.remove(check)
        if worked and check.connected_at >= self._planned_at:
            self._keep(check)
        else:
            check.probe.disconnect()
        self.review()

    def _time_out(self, check: _Check) -> None:
        if not check.overdue:
            detail = f"timed out after {span(self._plan.timeout)}, {check.probe.stage}"
            self._report(check, Finding(Outcome.TIMEOUT, detail), self._context.clock.seconds())
        if check.overdue or sum(other.overdue for other in self._checks) >= _MOST_OVERDUE:
            self._give_up(check)
        check.overdue = True

    def _report(self, check: _Check, finding: Finding, now: float) -> bool:
        passed = self._context.registry.check_finished(self._address, finding, check.began, now)
        if passed is not None:
            self._context.observe(self._address, passed, now - check.began)
        if passed is False and not self._took_late:
            self._keep(None)
        return bool(passed)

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
        self._plan: Plan | None = None

    def follow(self, servers: Collection[Address]) -> None:
        for address in [address for address in self._agents if address not in servers]:
            self._agents.pop(address).stop()
        if self._plan is None:
            return
        delay = 0.0
        for address in servers:
            if agent := self._agents.get(address):
                agent.review()
            else:
                self._agents[address] = Agent(self._context, address, self._plan, delay)
                delay += _STAGGER

    def adopt(self, plan: Plan, servers: Collection[Address]) -> None:
        """Check in another way from now on. States are the registry's, and stay as they are."""
        self._plan = plan
        self.follow(servers)
        for place, agent in enumerate(self._agents.values()):
            agent.adopt(plan, place * _STAGGER)

    def stop(self) -> None:
        self._plan = None
        self.follow(())
