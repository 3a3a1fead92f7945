"""Finding a server for one client: dials in the registry's order, each raced by the next when slow."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from lbservice.base.address import Address
from lbservice.base.clock import Alarm, Clock, StallDetector
from lbservice.base.outcome import Fault, Outcome
from lbservice.base.text import span
from lbservice.net.dial import RACE_DELAY, Dial, Pending
from lbservice.net.sockets import Socket
from lbservice.proxy.capacity import Descriptors
from lbservice.proxy.stats import DialStats
from lbservice.registry.registry import Registry


class Waiter(Protocol):
    def won(self, address: Address, sock: Socket, serial: int, now: float) -> None: ...
    def lost(self, cause: str) -> None: ...


@dataclass(slots=True)
class RaceContext:
    """What the races of one pool share."""

    clock: Clock
    registry: Registry
    dial: Dial
    stalls: StallDetector
    descriptors: Descriptors
    stats: DialStats
    connect_timeout: float = 5.0
    # Until then a client waits for a pool that has no server yet, since discovery is about to answer.
    patient_until: float = float("-inf")


class _Attempt(NamedTuple):
    pending: Pending
    ticket: int
    began: float
    deadline: float
    extended: bool = False


class Race:
    """Ends in exactly one call to the waiter, unless it is cancelled."""

    __slots__ = ("_alarm", "_cause", "_context", "_queue", "_running", "_tried", "_version", "_waiter")

    def __init__(self, context: RaceContext, waiter: Waiter) -> None:
        self._context = context
        self._waiter = waiter
        self._running: dict[Address, _Attempt] = {}
        self._tried: set[Address] = set()
        self._queue: list[Address] = []
        self._version = -1
        self._cause = "no server can be tried: there is none, or all are drained"
        self._alarm: Alarm | None = None

    def start(self) -> None:
        first = self._context.registry.first_choice()
        if first is None:
            self._step()
        else:
            self._launch(first)

    def cancel(self) -> None:
        if self._alarm is not None:
            self._alarm.clear()
            self._alarm = None
        while self._running:
            address = next(iter(self._running))
            self._withdraw(address).pending.cancel()
            self._context.registry.dial_abandoned(address)

    def _launch(self, address: Address) -> None:
        context = self._context
        now = context.clock.seconds()
        if context.registry.is_last_resort(address):
            context.stats.last_resort += 1
        ticket = context.registry.dial_started(address)
        result = context.dial(address, partial(self._answered, address))
        if isinstance(result, Pending):
            # Each client comes with one descriptor to dial with.
            context.descriptors.free -= bool(self._running)
            self._tried.add(address)
            self._running[address] = _Attempt(result, ticket, now, now + context.connect_timeout)
            self._wait(now)
        else:
            self._judge(address, ticket, now, result)

    def _withdraw(self, address: Address) -> _Attempt:
        attempt = self._running.pop(address)
        self._context.descriptors.free += bool(self._running)
        return attempt

    def _answered(self, address: Address, result: Socket | Fault) -> None:
        attempt = self._withdraw(address)
        self._judge(address, attempt.ticket, attempt.began, result)

    def _judge(self, address: Address, ticket: int, began: float, result: Socket | Fault) -> None:
        context = self._context
        now = context.clock.seconds()
        if isinstance(result, Fault):
            context.stats.failed.observe(now - began)
            context.registry.dial_failed(address, result, began, now)
            self._tried.add(address)
            self._cause = f"every server was tried; the last, {address}: {result.detail}"
        else:
            context.stats.succeeded.observe(now - began)
            serial = context.registry.dial_won(address, ticket, now)
            if serial is not None:
                if self._alarm is not None:
                    self.cancel()
                self._waiter.won(address, result, serial, now)
                return
            # If it is now a standby, it gets another turn at that rank.
            result.close()
            self._tried.discard(address)
            self._version = -1
        # By way of the reactor, so that a long list of refusing servers does not hold it up.
        self._wake_in(0)

    def _wait(self, now: float) -> None:
        self._wake_in(min(RACE_DELAY, *(attempt.deadline - now for attempt in self._running.values())))

    def _wake_in(self, delay: float) -> None:
        if self._alarm is None:
            self._alarm = Alarm(self._context.clock, self._step)
        self._alarm.set(delay)

    def _step(self) -> None:
        context = self._context
        now = context.clock.seconds()
        for address, attempt in list(self._running.items()):
            if now >= attempt.deadline:
                self._time_out(address, attempt, now)
        candidate = self._next_in_order()
        if not self._running:
            self.cancel()
            if candidate is not None:
                self._launch(candidate)
            elif not self._tried and now < context.patient_until:
                self._wake_in(0.05)
            else:
                self._waiter.lost(self._cause)
        elif (
            candidate
            and context.descriptors.free > 0
            and context.registry.may_join_race(candidate, self._running)
        ):
            self._launch(candidate)
        else:
            self._wait(now)

    def _time_out(self, address: Address, attempt: _Attempt, now: float) -> None:
        timeout = self._context.connect_timeout
        stalled = self._context.stalls.stalled_since(attempt.began)
        if stalled and not attempt.extended:
            # The answer may have been waiting for us.
            self._running[address] = attempt._replace(deadline=now + timeout, extended=True)
            return
        attempt.pending.cancel()
        outcome = Outcome.LOCAL if stalled else Outcome.TIMEOUT
        self._answered(address, Fault(outcome, f"no connection within {span(timeout)}"))

    def _next_in_order(self) -> Address | None:
        registry = self._context.registry
        if self._version != registry.version:
            self._version, self._queue = registry.version, registry.dial_order()[::-1]
        while self._queue and self._queue[-1] in self._tried:
            self._queue.pop()
        return self._queue[-1] if self._queue else None
