"""The handshake race: a ClientHello that one server has not answered goes to the next as well.

The first server to send a byte wins. Nothing more is read from the client meanwhile, so nothing but the
hello can reach two servers.
"""

import math
from functools import partial

from lbservice.base.address import Address
from lbservice.net.dial import Pending
from lbservice.net.sockets import (
    USUAL_DEAD_PEER_TIMEOUT,
    Socket,
    fault_of,
    keep_alive,
    means_dead_peer,
    peek,
    reset,
)
from lbservice.proxy.bugs import aborts_on_error
from lbservice.proxy.context import ProxyContext
from lbservice.proxy.endings import CLIENT_DEAD, SERVER_DEAD
from lbservice.proxy.race import Attempt, Race, Waiter

CLOSED_WITHOUT_A_BYTE = "it closed a new connection without a byte"
# After this many servers have closed on a hello, sending it to more comes out of the pool's budget.
_FREE_CLOSINGS = 3
_WAIT_FOR_BUDGET = 1.0


class HandshakeRace(Race):
    __slots__ = (
        "_closers",
        "_closings_left",
        "_dead",
        "_has_paid",
        "_header",
        "_listening",
        "_waits_until",
        "first",
        "greeted",
        "hello",
        "last_sent",
    )
    NAME = "handshake race"

    def __init__(self, context: ProxyContext, waiter: Waiter, hello: bytes, header: bytes) -> None:
        """``header`` is the PROXY header, if the pool sends one."""
        super().__init__(context, waiter)
        self.hello = hello
        self.bytes_from_client = len(hello)
        self._header = header
        # The servers that have the hello and may yet answer, and those that closed on it.
        self.greeted: dict[Address, Socket] = {}
        self._closers: set[Address] = set()
        self._closings_left = _FREE_CLOSINGS
        self._has_paid = False
        self._waits_until = math.inf
        # Whether the last server to drop out had stopped answering.
        self._dead = False
        self.first: Address | None = None
        self.last_sent = self.last_active
        if (timeout := context.limits.dead_peer_timeout) != USUAL_DEAD_PEER_TIMEOUT:
            keep_alive(waiter.sock, timeout)
        # False once the client has sent more, which ends the race for it.
        self._listening = True
        context.poller.watch(waiter.sock.fileno(), self._read_client, writable=False)

    def start_beside(self, address: Address, sock: Socket, since: float) -> None:
        """The client is placed on its first server, which has had the hello since then."""
        self.first = address
        self._await_answer(address, None, since, sock)
        self._wake_in(0)

    def start_without(self, address: Address, has_closed: bool) -> None:
        """The client's first server has closed on it, or else the client is being moved off it."""
        self.first = address
        if has_closed:
            self._note_closer(address)
        else:
            self._wake_in(0)

    def move_off(self, address: Address) -> None:
        """The registry knows of a better server, which may be one that has turned this client away."""
        self._abandon(address)
        for other in self._tried.keys() - self._running.keys():
            self._give_another_turn(other)
        self._wake_in(0)

    def drop_dead_server(self, address: Address) -> None:
        self._abandon(address)
        self._go_on_without(address, SERVER_DEAD.detail)
        self._dead = True

    def cancel(self) -> None:
        self._stop_listening()
        super().cancel()

    def _go_on_without(self, address: Address, cause: str) -> None:
        self._dead = False
        super()._go_on_without(address, cause)

    def _step(self) -> None:
        # A server may sit on the hello for ever, while one that turned the client away has recovered.
        for address, tried_at in list(self._tried.items()) if self.greeted else ():
            if address not in self._running and self._context.registry.has_passed_since(address, tried_at):
                self._give_another_turn(address)
        self._place_on_oldest()
        super()._step()

    def _place_on_oldest(self) -> None:
        """Not on a last resort, from which the registry would order it off before it could answer."""
        registry, address = self._context.registry, next(iter(self.greeted), None)
        if address is None or (ticket := self._running[address].ticket) is None:
            return
        if not registry.is_last_resort(address):
            now = self._context.clock.seconds()
            if (serial := registry.dial_won(address, ticket, now)) is None:
                self._withdraw(address).pending.cancel()
                self._give_another_turn(address)
            else:
                self._running[address].ticket = None
                self._waiter.place(address, self.greeted[address], serial, now)

    def _may_join(self, candidate: Address) -> bool:
        context = self._context
        if not super()._may_join(candidate):
            return False
        # A closer's next turn is paced by its checks, and must not use up the other clients' budget.
        is_free = not self.greeted or candidate in self._closers
        if self._closings_left <= 0:
            if not context.resends.spend(len(self._queue), context.clock.seconds()):
                return False
            self._closings_left, self._has_paid, self._waits_until = len(self._queue), True, math.inf
        return is_free or context.registry.may_repeat_hello(candidate, self._running, context.clock.seconds())

    def _give_up(self, candidate: Address | None) -> None:
        now = self._context.clock.seconds()
        if candidate is None and self._dead:
            self._waiter.close_and_count(SERVER_DEAD)
            return
        if candidate is not None:
            self._waits_until = min(self._waits_until, now + _WAIT_FOR_BUDGET)
            if now < self._waits_until:
                self._wake_in(self._waits_until - now)
                self._context.waiting_room.enter(self, is_hopeful=True)
                return
            self._cause = (
                f"{_FREE_CLOSINGS} or more servers closed the connection after its TLS hello, "
                "and too many such clients are being retried"
            )
        super()._give_up(candidate)

    def _connected(self, address: Address, ticket: int, began: float, sock: Socket, now: float) -> None:
        data = self._header + self.hello
        try:
            if sock.send(data) < len(data):
                raise OSError("the ClientHello does not fit in a new socket's buffer")
            if self._listening:
                self._await_answer(address, ticket, began, sock)
                self._await_newest()
                return
        except OSError as error:
            reset(sock)
            self._context.registry.dial_abandoned(address)
            self._go_on_without(address, fault_of(error).detail)
            return
        self._win(address, ticket, began, sock, now)

    def _await_answer(self, address: Address, ticket: int | None, began: float, sock: Socket) -> None:
        def cancel() -> None:
            context.poller.unwatch(sock.fileno())
            reset(self.greeted.pop(address))

        context = self._context
        context.poller.watch(sock.fileno(), partial(self._read_server, address), writable=False)
        keep_alive(sock, context.limits.dead_peer_timeout)
        self.greeted[address], self.last_sent = sock, context.clock.seconds()
        # No deadline: a slow server that is the only one keeps its client.
        self._enter(address, Attempt(ticket, began, Pending(cancel), math.inf))

    @aborts_on_error
    def _read_server(self, address: Address) -> None:
        answer = peek(self.greeted[address])
        if answer and isinstance(answer, bytes):
            self._context.note_answer_to_hello(address, self.greeted[address])
            self._choose(address)
        elif isinstance(answer, OSError) and means_dead_peer(answer):
            self.drop_dead_server(address)
        elif answer is not None:
            self._abandon(address)
            self._note_closer(address)

    def _note_closer(self, address: Address) -> None:
        self._closers.add(address)
        self._closings_left -= 1
        self._go_on_without(address, CLOSED_WITHOUT_A_BYTE)

    @aborts_on_error
    def _read_client(self) -> None:
        more = peek(self._waiter.sock)
        if isinstance(more, OSError) and means_dead_peer(more):
            self._waiter.close_and_count(CLIENT_DEAD)
        elif isinstance(more, OSError):
            self.cancel()
            self._waiter.lost(None)
        elif more is not None:
            if not more:
                self._waiter.left_unanswered(self._waiter.accepted)
            self._stop_listening()
            while self.greeted and self._alarm is not None:
                self._choose(next(iter(self.greeted)))

    def _stop_listening(self) -> None:
        if self._listening:
            self._listening = False
            self._context.poller.unwatch(self._waiter.sock.fileno())

    def _choose(self, address: Address) -> None:
        sock, attempt = self.greeted.pop(address), self._withdraw(address)
        self._context.poller.unwatch(sock.fileno())
        self._win(address, attempt.ticket, attempt.began, sock, self._context.clock.seconds())

    def _report_losers(self, winner: Address, began: float, now: float) -> None:
        if not self._listening:
            return
        if self._has_paid:
            self._context.resends.note_answer(now)
        super()._report_losers(winner, began, now)
        # Only now, since every server closes on a client whose hello is at fault.
        for address in sorted(self._closers - {winner}):
            self._context.registry.race_lost(address, CLOSED_WITHOUT_A_BYTE, now)

    def _rescued_from(self, overtaken: Address | None, winner: Address) -> Address | None:
        return None if self.first == winner else self.first
