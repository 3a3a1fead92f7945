"""Schedules the checks: one agent for each server, one check in flight for each agent."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from twisted.internet.defer import CancelledError, Deferred
from twisted.logger import Logger

from lbservice.base.address import Address
from lbservice.base.clock import Alarm, Clock, StallDetector, within
from lbservice.base.outcome import Fault, Finding, Outcome
from lbservice.base.text import span
from lbservice.registry.registry import Registry

# First checks are staggered, so that hundreds of handshakes do not start together and time out.
_STAGGER = 0.005
# A connection that lived for ever would hide a new certificate, or a name that has moved.
_CONNECTION_LIFE = 300.0

_log = Logger()


class Probe(Protocol):
    @property
    def stage(self) -> str: ...

    async def check(self) -> Finding:
        """May raise Fault. It is cancelled at the deadline, and then leaves no connection open."""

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


class Agent:
    def __init__(self, context: AgentContext, address: Address, plan: Plan, delay: float) -> None:
        self._context = context
        self._address = address
        self._plan = plan
        self._probe = plan.make_probe(address)
        self._began: float | None = None
        self._connected_at = context.clock.seconds()
        self._jitter = 1.0
        self._pace = 1.0
        self._running: Deferred[None] | None = None
        self._alarm = Alarm(context.clock, self._begin)
        self._alarm.set(delay)

    def stop(self) -> None:
        self._alarm.clear()
        if self._running is not None:
            self._running.cancel()
        self._probe.disconnect()

    def review_pace(self) -> None:
        """Check sooner if the registry has come to need it."""
        if self._alarm.is_set and self._context.registry.check_pace(self._address) < self._pace:
            self._schedule()

    def _schedule(self) -> None:
        if self._began is not None:
            self._pace = self._context.registry.check_pace(self._address)
            due = self._began + self._plan.interval * self._pace * self._jitter
            self._alarm.set(due - self._context.clock.seconds())

    def _begin(self) -> None:
        now = self._context.clock.seconds()
        dial_failed = self._began is not None and self._context.registry.dial_failed_since(
            self._address, self._began
        )
        if dial_failed or now - self._connected_at > _CONNECTION_LIFE:
            self._probe.disconnect()
            self._connected_at = now
        self._began = now
        self._running = Deferred.fromCoroutine(self._check(now))

    async def _check(self, began: float) -> None:
        context, timeout = self._context, self._plan.timeout
        try:
            finding = await within(context.clock, timeout, self._probe.check())
        except CancelledError:
            return
        except Fault as fault:
            finding = Finding(fault.outcome, fault.detail)
        except TimeoutError:
            if context.stalls.stalled_since(began):
                finding = Finding(Outcome.LOCAL, "it timed out while this process was running late")
            else:
                finding = Finding(Outcome.TIMEOUT, f"timed out after {span(timeout)}, {self._probe.stage}")
        except Exception as error:
            _log.failure("Unexpected error checking {server}", server=str(self._address))
            finding = Finding(Outcome.LOCAL, f"internal error: {type(error).__name__}")
        now = context.clock.seconds()
        passed = context.registry.check_finished(self._address, finding, began, now)
        if passed is not None:
            context.observe(self._address, passed, now - began)
        if not passed:
            self._probe.disconnect()
        self._jitter = 0.9 + 0.2 * context.random()
        self._schedule()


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
                agent.review_pace()
            else:
                self._agents[address] = Agent(self._context, address, self._plan, delay)
                delay += _STAGGER

    def adopt(self, plan: Plan, servers: Collection[Address]) -> None:
        """Check in another way from now on. States are the registry's, and stay as they are."""
        self.stop()
        self._plan = plan
        self.follow(servers)

    def stop(self) -> None:
        self._plan = None
        self.follow(())
