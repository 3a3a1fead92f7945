"""Finding a server for one client: dials in the registry's order, each raced by the next when slow."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from lbservice.base.address import Address
from lbservice.base.clock import Alarm
from lbservice.base.outcome import Fault, Outcome
from lbservice.base.text import span
from lbservice.net.dial import RACE_DELAY, Pending
from lbservice.net.sockets import Socket, reset
from lbservice.proxy.bugs import aborts_on_error
from lbservice.proxy.context import ProxyContext
from lbservice.proxy.endings import Closing
from lbservice.proxy.gate import Gate
from lbservice.registry import Kind, Tally


class Waiter(Protocol):
    """The client's connection."""

    sock: Socket
    gate: Gate
    accepted: float

    def place(self, address: Address, sock: Socket, serial: int, now: float) -> None:
        """Be counted on this server, while the race goes on."""

    def unplace(self) -> None: ...

    def won(self, address: Address, sock: Socket, serial: int | None, now: float) -> None:
        """``serial`` is None if it is placed on that server already."""

    def lost(self, cause: str | None) -> None:
        """``cause`` is None if the client has left."""

    def left_unanswered(self, asked_at: float) -> None: ...

    def close_and_count(self, why: Closing) -> None: ...

    def abort(self) -> None: ...


@dataclass(slots=True)
class Attempt:
    """One server's part in a race. ``pending`` is what it waits for."""

    # None if the connection is placed on this server, so that the registry counts no dial.
    ticket: int | None
    began: float
    pending: Pending
    # By the clock that leaves out our own stalls.
    deadline: float


class Race:
    """Stands in for the connection's ``Stream``, until it is won, lost or cancelled."""

    __slots__ = (
        "_alarm",
        "_cause",
        "_context",
        "_queue",
        "_running",
        "_tried",
        "_version",
        "_waiter",
        "bytes_from_client",
        "last_active",
    )
    NAME = "dial race"
    bytes_from_server = 0
    # Nothing has been asked yet, beyond a handshake.
    last_from_client = last_from_server = -math.inf
    half_closed = server_finished = False

    def __init__(self, context: ProxyContext, waiter: Waiter) -> None:
        self.bytes_from_client = 0
        self.last_active = context.clock.seconds()
        self._context = context
        self._waiter = waiter
        # Oldest first.
        self._running: dict[Address, Attempt] = {}
        # When each last began or failed.
        self._tried: dict[Address, float] = {}
        self._queue: list[Address] = []
        self._version = -1
        self._cause = "no server can be tried: there is none, or all are drained"
        self._alarm: Alarm | None = None

    @property
    def only_server(self) -> Address | None:
        """The server that it has tried, if that is just one."""
        return next(iter(self._tried)) if len(self._tried) == 1 else None

    @property
    def latest_server(self) -> Address | None:
        return max(self._running or self._tried, key=self._tried.__getitem__, default=None)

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
            self._context.waiting_room.leave(self)
        for address in list(self._running):
            self._abandon(address)

    def disown(self) -> None:
        self.cancel()

    def reset(self) -> None:
        self.cancel()
        reset(self._waiter.sock)

    def abort(self) -> None:
        self._waiter.abort()

    def _launch(self, address: Address) -> None:
        context = self._context
        began = context.clock.seconds()
        if context.registry.is_last_resort(address):
            context.stats.last_resort += 1
        self.add_dial(address, began, context.dial(address, partial(self.dial_ended, address)))

    def add_dial(self, address: Address, began: float, result: Socket | Fault | Pending) -> None:
        """If it is pending, ``dial_ended`` must hear of its end."""
        context = self._context
        ticket = context.registry.dial_started(address)
        if isinstance(result, Pending):
            deadline = context.stalls.running_time() + context.limits.connect_timeout
            self._enter(address, Attempt(ticket, began, result, deadline))
            self._await_newest()
        else:
            self._judge(address, ticket, began, result)

    def _enter(self, address: Address, attempt: Attempt) -> None:
        # Each client comes with one descriptor to dial with.
        if self._running:
            self._waiter.gate.take_descriptors(1)
        self._tried[address] = attempt.began
        self._running[address] = attempt

    def _withdraw(self, address: Address) -> Attempt:
        attempt = self._running.pop(address)
        if self._running:
            self._waiter.gate.take_descriptors(-1)
        return attempt

    def _abandon(self, address: Address) -> None:
        attempt = self._withdraw(address)
        attempt.pending.cancel()
        if attempt.ticket is None:
            self._waiter.unplace()
        else:
            self._context.registry.dial_abandoned(address)

    @aborts_on_error
    def dial_ended(self, address: Address, result: Socket | Fault) -> None:
        self._end_dial(address, result)

    def _end_dial(self, address: Address, result: Socket | Fault) -> None:
        attempt = self._withdraw(address)
        assert attempt.ticket is not None
        self._judge(address, attempt.ticket, attempt.began, result)

    def _judge(self, address: Address, ticket: int, began: float, result: Socket | Fault) -> None:
        context = self._context
        now = context.clock.seconds()
        if isinstance(result, Fault):
            context.stats.failed.observe(now - began)
            context.registry.dial_failed(address, result, began, now)
            self._go_on_without(address, result.detail)
        else:
            context.stats.succeeded.observe(now - began)
            self._connected(address, ticket, began, result, now)

    def _go_on_without(self, address: Address, cause: str) -> None:
        self._tried[address] = self._context.clock.seconds()
        self._cause = f"every server was tried; the last, {address}: {cause}"
        # By way of the reactor, so that a long list of refusing servers does not hold it up.
        self._wake_in(0)

    def _win(self, address: Address, ticket: int | None, began: float, sock: Socket, now: float) -> None:
        serial = None
        if ticket is not None and (serial := self._context.registry.dial_won(address, ticket, now)) is None:
            # It was drained or removed meanwhile. If it is now a standby, it gets another turn at that rank.
            reset(sock)
            self._give_another_turn(address)
            self._wake_in(0)
            return
        if self._alarm is not None:
            self._report_losers(address, began, now)
            self.cancel()
        self._waiter.won(address, sock, serial, now)

    def _connected(self, address: Address, ticket: int, began: float, sock: Socket, now: float) -> None:
        """In a dial race, to connect is to win."""
        self._win(address, ticket, began, sock, now)

    def _give_another_turn(self, address: Address) -> None:
        self._tried.pop(address, None)
        self._version = -1

    def _report_losers(self, winner: Address, began: float, now: float) -> None:
        context = self._context
        overtaken = {address: a.began for address, a in self._running.items() if a.began < began}
        self._count_rescue(self._rescued_from(next(iter(overtaken), None), winner), winner)
        for address, since in overtaken.items():
            if now - began < RACE_DELAY <= now - since and not context.stalls.stalled_since(since):
                context.registry.race_lost(address, f"it lost a {self.NAME} to {winner.label}", now)

    def _rescued_from(self, overtaken: Address | None, winner: Address) -> Address | None:
        """A failing server that accepts a connection may be hung, so that is no rescue."""
        return None if self._context.registry.is_last_resort(winner) else overtaken

    def _count_rescue(self, loser: Address | None, winner: Address) -> None:
        if loser is not None:
            self._context.tallies.add(
                Tally(
                    Kind.RESCUED,
                    loser,
                    self.NAME,
                    f"{winner.label} answered",
                    winner,
                )
            )

    def _until_deadline(self) -> float:
        return min(a.deadline for a in self._running.values()) - self._context.stalls.running_time()

    def _await_newest(self) -> None:
        """The server that has just joined has this long before the next does."""
        self._wake_in(min(RACE_DELAY, self._until_deadline()))

    def _wake_in(self, delay: float) -> None:
        if self._alarm is None:
            self._alarm = Alarm(self._context.clock, self.step)
        else:
            self._context.waiting_room.leave(self)
        if delay == math.inf:
            self._alarm.clear()
        else:
            self._alarm.set(delay)

    @aborts_on_error
    def step(self) -> None:
        self._step()

    def _step(self) -> None:
        context = self._context
        for address, attempt in list(self._running.items()):
            if attempt.deadline - context.stalls.running_time() < 1e-6:
                attempt.pending.cancel()
                detail = f"no connection within {span(context.limits.connect_timeout)}"
                self._end_dial(address, Fault(Outcome.TIMEOUT, detail))
        candidate = self._next_in_order()
        if candidate is not None and self._may_join(candidate):
            self._launch(candidate)
        elif self._running:
            self._wake_in(self._until_deadline())
            is_hopeful = candidate is not None or len(self._tried) > len(self._running)
            context.waiting_room.enter(self, is_hopeful)
        elif not self._tried and context.clock.seconds() < context.patient_until:
            self._wake_in(0.05)
        else:
            self._give_up(candidate)

    def _give_up(self, candidate: Address | None) -> None:
        """No server is in the race, and the candidate, if there is one, may not be dialled."""
        self.cancel()
        self._waiter.lost(self._cause)

    def _may_join(self, candidate: Address) -> bool:
        return not self._running or (
            self._waiter.gate.has_spare_descriptor
            and self._context.registry.may_join_race(candidate, self._running)
        )

    def _next_in_order(self) -> Address | None:
        registry = self._context.registry
        if self._version != registry.version:
            self._version, self._queue = registry.version, registry.dial_order()[::-1]
        while self._queue and self._queue[-1] in self._tried:
            self._queue.pop()
        return self._queue[-1] if self._queue else None
