"""The real registry, driver, agents and proxy factory, on a fake clock and a fake network."""

import heapq
import itertools
import math
import random
from collections import Counter, defaultdict
from dataclasses import replace
from enum import Enum
from functools import partial

import pytest
from twisted.internet.defer import Deferred

from lbservice.base.address import Address
from lbservice.base.clock import StallDetector, sleep
from lbservice.base.outcome import Fault, Finding, Outcome
from lbservice.health.agent import AgentContext, Agents
from lbservice.net.dial import Pending, connect
from lbservice.net.sockets import Socket
from lbservice.proxy.capacity import Descriptors
from lbservice.proxy.connection import Connection
from lbservice.proxy.context import Limits, ProxyContext
from lbservice.proxy.factory import ProxyFactory
from lbservice.proxy.race import Race
from lbservice.proxy.relay import Ending
from lbservice.proxy.table import NEXT_PHASES
from lbservice.registry import Drain, Kind, Registry, Rules
from lbservice.service.driver import Driver
from tests.support.hellos import client_hello

A, B, C, D, E = ADDRESSES = [Address(f"{name}.invalid", 6443) for name in "abcde"]
LATENCY = 0.002
_MOST_CALLS_AT_ONE_MOMENT = 10_000


class Call:
    __slots__ = ("args", "function")

    def __init__(self, function, args):
        self.function, self.args = function, args

    def cancel(self):
        assert self.function is not None, "cancelled twice, or after it ran"
        self.function = None


class FakeClock:
    """Unlike Twisted's, it shows each call the time at which it was due, unless it stalls."""

    def __init__(self):
        self.now = 1000.0
        self._calls = []
        self._order = itertools.count()

    def seconds(self):
        return self.now

    def callLater(self, delay, function, *args):
        assert delay >= 0
        call = Call(function, args)
        heapq.heappush(self._calls, (self.now + delay, next(self._order), call))
        return call

    @property
    def pending(self):
        return [call.function for _, _, call in self._calls if call.function]

    def advance(self, seconds):
        end, burst = self.now + seconds, 0
        while self._calls and self._calls[0][0] <= end:
            due, _, call = heapq.heappop(self._calls)
            if function := call.function:
                burst = burst + 1 if due <= self.now else 0
                assert burst < _MOST_CALLS_AT_ONE_MOMENT, f"a busy loop in {function}"
                self.now, call.function = max(self.now, due), None
                function(*call.args)
        self.now = end

    def stall(self, seconds):
        self.now += seconds
        self.advance(0)


class Mode(Enum):
    UP = "up"
    SLOW_TO_ACCEPT = "accepts after 0.4 s"
    SLOW_HANDSHAKES = "answers a new connection after 0.6 s"
    SLOW_CHECKS = "passes its checks after 1.5 s"
    SLOW_ERRORS = "answers its checks with 500, as late"
    UNAUTHORIZED = "answers checks with 401"
    NOT_READY = "answers checks with 500"
    CAPACITY = "answers checks with 500 while it has over its capacity of clients"
    SHUTTING_DOWN = "announces its shutdown"
    OVERLOADED = "misses its checks, but serves"
    FLICKERS = "answers one check in six, and sends a byte now and then"
    HUNG = "accepts, and answers nothing"
    NEW_ONES_HANG = "serves its old connections, and answers no new one"
    ONLY_SHAKES_HANDS = "serves its old connections, and answers only the first bytes of a new one"
    NEW_ONES_CLOSE = "serves its old connections, and closes new ones at once"
    DROPS_CLIENTS = "passes its checks, and closes each new client at once"
    NOT_LISTENING = "refuses, but finishes its requests"
    DEAD = "refuses, and has reset its connections"
    VANISHED = "answers no packet"
    NO_SOURCE = "this node has lost the address that reached it"

    # Enum's own is written in Python, and the simulator looks modes up all the time.
    __hash__ = object.__hash__


_SILENT = (Mode.HUNG, Mode.VANISHED, Mode.DEAD, Mode.NO_SOURCE)
_DEAF_TO_CHECKS = {Mode.HUNG, Mode.VANISHED, Mode.NO_SOURCE, Mode.OVERLOADED}
_DEAF_TO_NEW_CHECKS = _DEAF_TO_CHECKS | {Mode.NEW_ONES_HANG, Mode.ONLY_SHAKES_HANDS}
_CHECK_ANSWERS = {
    Mode.UNAUTHORIZED: Outcome.UNAUTHORIZED,
    Mode.NOT_READY: Outcome.ERROR,
    Mode.SLOW_ERRORS: Outcome.ERROR,
    Mode.SHUTTING_DOWN: Outcome.SHUTDOWN,
}
_DIAL_FAULTS = {
    Mode.DEAD: Outcome.REFUSED,
    Mode.NOT_LISTENING: Outcome.REFUSED,
    Mode.NO_SOURCE: Outcome.NO_SOURCE,
}
HELLO = client_hello()
PLAINTEXT = b"GET / HTTP/1.1\r\n\r\n"
# Every server closes on the first of these, and waits for more after the second.
NONSENSE, ONE_BYTE = bytes(5), HELLO[:1]


class FakeSocket(Socket):
    """Ours to a server, or a client's to us."""

    def __init__(self, world, server=None, client=None):
        self._world, self.server, self.client = world, server, client
        self.received, self.at_eof, self.on_ready = b"", False, None
        self.asked, self._answer = b"", None
        self._fd = next(world.numbers)
        world.sockets.add(self)
        world.by_number[self._fd] = self

    def fileno(self):
        return self._fd

    def setsockopt(self, *_):
        pass

    def getsockopt(self, *_):
        raise OSError("not a real socket")

    def recv(self, size, flags=0):
        data = self.received[:size]
        if not data and not self.at_eof:
            raise BlockingIOError
        if not flags:
            self.received = self.received[size:]
        return data

    def send(self, data):
        self._world.sent.append((self.server, bytes(data)))
        self.asked += data
        self.consider()
        return len(data)

    def consider(self):
        """The server answers a new connection's first bytes, if its mode lets it."""
        mode = self._world.mode(self.server)
        if (
            self.asked not in (b"", ONE_BYTE)
            and not self._answer
            and mode not in (*_SILENT, Mode.NEW_ONES_HANG)
        ):
            delay = 0.6 if mode is Mode.SLOW_HANDSHAKES else LATENCY
            closes = mode in (Mode.NEW_ONES_CLOSE, Mode.DROPS_CLIENTS) or self.asked == NONSENSE
            self._answer = self._world.clock.callLater(delay, self.arrive, b"" if closes else b"!")

    def arrive(self, data):
        self.received, self.at_eof = self.received + data, not data
        if self.server and self.at_eof:
            self._world.on_server_closed(self.server)
        if self.on_ready:
            self.on_ready()

    def close(self):
        if self not in self._world.sockets:
            return
        self._world.sockets.remove(self)
        del self._world.by_number[self._fd]
        if self._answer and self._answer.function:
            self._answer.cancel()
        if self.client:
            self._world.on_client_closed(self)
            self.client.closed()


class FakeProbe:
    stage = "simulated"

    def __init__(self, world, address):
        self._world, self._address, self._sock = world, address, None

    async def check(self):
        world, address = self._world, self._address
        world.checks[address].append(began := world.clock.now)
        try:
            if world.mode(address) in (Mode.DEAD, Mode.NOT_LISTENING):
                self.disconnect()
            is_new = self._sock is None
            if is_new:
                world.check_connections[address] += 1
                self._sock = await connect(world.dial, address)
            misses = world.mode(address) is Mode.FLICKERS and len(world.checks[address]) % 6
            return await self._ask(is_new, misses, began)
        except BaseException:
            self.disconnect()
            raise

    async def _ask(self, is_new, misses, began):
        """A server that changes in the middle of a check answers it as it then is, or not at all."""
        world, address, mode = self._world, self._address, None
        deaf = _DEAF_TO_NEW_CHECKS if is_new else _DEAF_TO_CHECKS
        delays = dict.fromkeys((Mode.SLOW_CHECKS, Mode.SLOW_ERRORS), world.slow_check)
        # Counted from the dial, or a change from a slow accept to a slow handshake would add up to a timeout.
        delays[Mode.SLOW_HANDSHAKES] = max(began + 0.6 - world.clock.now, LATENCY) if is_new else LATENCY
        while mode is not world.mode(address):
            while world.mode(address) in deaf or (misses and world.mode(address) is Mode.FLICKERS):
                await world.next_change()
            mode = world.mode(address)
            due = world.clock.now + delays.get(mode, LATENCY)
            while mode is world.mode(address) and (left := due - world.clock.now) > 1e-9:
                await sleep(world.clock, min(left, 1.0))
        if mode in (Mode.NOT_LISTENING, Mode.DEAD):
            raise Fault(Outcome.REFUSED, "it has stopped listening")
        if is_new and mode is Mode.NEW_ONES_CLOSE:
            raise Fault(Outcome.ERROR, "connection closed")
        overloaded = mode is Mode.CAPACITY and world.load(address) > world.capacity
        outcome = Outcome.ERROR if overloaded else _CHECK_ANSWERS.get(mode, Outcome.PASSED)
        return Finding(outcome, outcome.value)

    def disconnect(self):
        if self._sock:
            self._sock.close()
            self._sock = None


class FakeStream:
    half_closed = server_finished = False

    def __init__(self, world, near, far, from_server, owner, sent):
        self.server, self.from_server, self.last_active = far.server, from_server, world.clock.now
        self._world, self._sockets, self._ended = world, (far, near), owner.ended
        self.bytes_from_client, self.bytes_from_server = sent + len(near.received), 0
        self.client, self.opened = near.client, world.clock.now
        self.is_ignored = world.mode(far.server) is Mode.ONLY_SHAKES_HANDS
        world.streams[self] = None
        far.on_ready = self._hear
        if near.received:
            far.send(near.recv(len(near.received)))
        if far.received:
            self._hear()
        elif far.at_eof:
            world.clock.callLater(0, self._hear)

    @property
    def last_from_client(self):
        if self.client.pauses_for:
            return self.last_from_server - LATENCY
        return self._world.clock.now if self.client.is_busy or self._world.is_busy else -math.inf

    @property
    def last_from_server(self):
        return self._world.clock.now - self.client.pauses_for if self.client.pauses_for else -math.inf

    def _hear(self):
        if self._sockets[0].at_eof:
            self.end(Ending.SERVER_FINISHED)
        else:
            self._sockets[0].received = b""
            self.bytes_from_server, self.from_server.last = 1, self._world.clock.now
            self.client.answered_after = self._world.clock.now - self.client.began

    def disown(self):
        self._ended = lambda ending: None

    def end(self, ending):
        if self in self._world.streams:
            if ending is Ending.SERVER_RESET:
                self._world.on_server_closed(self.server)
            self.reset()
            self._ended(ending)

    def reset(self):
        if self in self._world.streams:
            del self._world.streams[self]
            for sock in self._sockets:
                sock.close()


class FakeClient:
    """Holds one connection, and opens another a little after losing it. It begins by sending ``says``."""

    # It has a request in flight at every moment.
    is_busy = False
    # If set, it asks again and again, and its last answer always came this long ago.
    pauses_for = None

    def __init__(self, world, retry=0.2, says=PLAINTEXT):
        self._world, self._retry, self.says = world, retry, says
        self.stream = self._again = None
        self.cuts = 0
        self.connect()

    @property
    def server(self):
        return self.stream.server if self.stream else None

    def connect(self):
        self._again, self.began, self.waited, self.answered_after = None, self._world.clock.now, None, None
        self.sock = FakeSocket(self._world, client=self)
        self.sock.received = self.says
        self._world.on_connect(self)
        self._world.factory.buildProtocol(("client.invalid", 1)).makeConnection(self.sock)

    def closed(self):
        self.stream = self.sock = None
        self.cuts += 1
        if self._retry is not None:
            self._again = self._world.clock.callLater(self._retry, self.connect)

    def stop_retrying(self):
        self._retry = None
        if self._again:
            self._again.cancel()
            self._again = None

    def leave(self):
        self.stop_retrying()
        if self.stream:
            self.stream.end(Ending.FINISHED)


class CheckedConnection(Connection):
    def __setattr__(self, name, value):
        if name == "phase" and (before := getattr(self, name, value)) is not value:
            assert value in NEXT_PHASES[before], f"a connection went from {before} to {value}"
        super().__setattr__(name, value)


class World:
    capacity = 40
    slow_check = 1.5
    # As they do to a server on the same node.
    dials_at_once = False

    def __init__(self, listed=(A, B, C), default=None, rules=None, seed=0, descriptors=100_000):
        self.clock = clock = FakeClock()
        self.modes = defaultdict(lambda: Mode.UP)
        self.checks, self.check_connections = defaultdict(list), Counter()
        self.sockets, self.streams, self.clients = set(), {}, []
        self.numbers, self.by_number, self._changes = itertools.count(), {}, {}
        self.events, self.refusals, self.ends, self.sent = [], [], [], []
        self.driver, self.stalls = Driver(clock), StallDetector(clock)
        self.registry = Registry(rules or Rules(), f"node{seed}", clock.now, self.on_event, self.driver.wake)
        self.descriptors = Descriptors(descriptors)
        self.factory = self._make_factory()
        self._random = random.Random(seed).random
        self._make_agents()
        self.driver.start(self.registry, self.factory, self.on_change)
        self.stalls.start()
        self.set_members(listed, default)
        self.replan()
        self._chatter()

    def _make_agents(self):
        self.agents = Agents(
            AgentContext(self.clock, self.registry, self.stalls, self._random, self.on_check)
        )

    def _make_factory(self):
        def refuse(cause, _client):
            self.on_refusal(cause)

        def place(connection):
            self.on_placed(connection)
            return real_place(connection)

        def let_bugs_out():
            raise

        parts = (self.dial_for_client, self, self, self.stalls, refuse, let_bugs_out)
        factory = ProxyFactory(ProxyContext(self.clock, self.registry, *parts), self.descriptors)
        factory.buildProtocol = lambda client: CheckedConnection(factory.table, factory.gate, client)
        factory.configure(Limits())
        factory.table.on_end = lambda connection, why: self.ends.append(why)
        real_place, factory.table.place = factory.table.place, place
        return factory

    # The network

    def mode(self, address):
        return self.modes[address]

    def next_change(self):
        change = Deferred(self._changes.pop)
        self._changes[change] = None
        return change

    def dial(self, address, done, options=()):
        def send_syn():
            mode = self.mode(address)
            fault = mode in _DIAL_FAULTS and Fault(_DIAL_FAULTS[mode], mode.value)
            if mode is Mode.VANISHED:
                calls.append(self.clock.callLater(1.0, send_syn))
            else:
                delay = 0.4 if mode is Mode.SLOW_TO_ACCEPT else LATENCY
                calls.append(self.clock.callLater(delay, lambda: done(fault or FakeSocket(self, address))))

        calls, mode = [], self.mode(address)
        if self.dials_at_once and mode not in (Mode.VANISHED, Mode.SLOW_TO_ACCEPT):
            return (
                Fault(_DIAL_FAULTS[mode], mode.value) if mode in _DIAL_FAULTS else FakeSocket(self, address)
            )
        send_syn()
        return Pending(lambda: calls[-1].cancel())

    def dial_for_client(self, address, done, options=()):
        self.on_client_dial(
            done.func.__self__._waiter if isinstance(done, partial) else done.__self__, address
        )
        return self.dial(address, done)

    def watch(self, fd, ready, writable):
        assert self.by_number[fd].on_ready is None, "watched twice"
        self.by_number[fd].on_ready = ready

    def unwatch(self, fd, for_relay=False):
        assert self.by_number[fd].on_ready is not None, "not watched"
        self.by_number[fd].on_ready = None

    def join(self, near, far, from_client, from_server, owner, sent):
        assert near.on_ready is far.on_ready is None, "relayed while it is still watched"
        client = near.client
        client.stream = FakeStream(self, near, far, from_server, owner, sent)
        client.waited = self.clock.now - client.began
        return client.stream

    def _chatter(self):
        for stream in list(self.streams):
            if self.mode(stream.server) is Mode.DEAD:
                stream.end(Ending.SERVER_RESET)
            elif stream.is_ignored and self.mode(stream.server) is Mode.ONLY_SHAKES_HANDS:
                continue
            elif self.mode(stream.server) not in _SILENT and stream.bytes_from_server and self.is_chatty:
                stream.is_ignored = False
                stream.from_server.last = stream.last_active = self.clock.now
        self._next_chatter = self.clock.callLater(0.5, self._chatter)

    is_chatty = True
    # Every client has a request in flight at every moment.
    is_busy = False

    def on_check(self, address, passed, latency):
        """A check has ended."""

    def on_change(self):
        self.agents.follow(self.registry.servers)

    def on_event(self, event):
        self.events.append(event)

    def on_connect(self, client):
        """That client is about to be accepted."""

    def on_client_closed(self, sock):
        """If the client was refused, ``on_refusal`` follows."""

    def on_server_closed(self, server):
        """It has ended a connection."""

    def on_client_dial(self, connection, server):
        """That server is being dialled for a client, whose socket is ``connection.sock``."""

    def on_placed(self, connection):
        """It has been given to ``connection.server``."""

    def on_refusal(self, cause):
        self.refusals.append(cause)

    # What tests do

    def set_mode(self, mode, *addresses):
        self._next_chatter.cancel()
        self._chatter()
        self.modes.update(dict.fromkeys(addresses, mode))
        for stream in [s for s in self.streams if self.mode(s.server) is Mode.DEAD]:
            stream.end(Ending.SERVER_RESET)
        for sock in [sock for sock in self.by_number.values() if sock.server in addresses]:
            if mode is Mode.DEAD and sock in self.sockets:
                sock.arrive(b"")
            elif sock in self.sockets:
                sock.consider()
        for change in list(self._changes):
            if change in self._changes:
                del self._changes[change]
                change.callback(None)

    def set_members(self, listed, default=None, kept=()):
        self.registry.set_members(list(listed), default, kept, self.clock.now, "test")

    def replan(self, interval=1.0, timeout=1.0):
        rules = replace(self.registry.rules, interval=interval, timeout=timeout)
        self.registry.set_rules(rules, self.clock.now)
        self.agents.adopt(lambda address: FakeProbe(self, address), self.registry.servers)

    def hand_over(self, with_state=True):
        """Only what a parcel holds is left. The new registry takes the old one's place in the same object."""
        registry, now = self.registry, self.clock.now
        self.factory.finish_closings()
        racers = [c for c in self.factory.table.everyone if isinstance(c.stream, Race)]
        hellos = [racer.unanswered_hello or b"" for racer in racers]
        for racer in racers:
            racer.stream.cancel()
        self.agents.stop()
        rules, state = registry.rules, registry.export() if with_state else None
        registry.__init__(Rules(), registry.state.node, now, self.on_event, self.driver.wake)
        registry.take_over(state, self.serials(), now)
        registry.set_rules(rules, now)
        # As a new process's driver, which has yet to hear of any change.
        self.driver._version = -1
        self._make_agents()
        self.replan(rules.interval, rules.timeout)
        for racer, hello in zip(racers, hellos, strict=True):
            racer.find_server(hello)

    def serials(self):
        return {
            a: list(traffic.connections) for a, traffic in self.factory.traffic.items() if traffic.connections
        }

    def new_drain(self, timeout=0.0, over=0.0, **fields):
        return Drain(self.clock.now, self.clock.now + timeout, over, **fields)

    def drain(self, address, timeout=0.0, over=0.0, force=False):
        drain = self.registry.plan_drain(address, self.new_drain(timeout, over), force)
        self.registry.drain(address, drain, self.clock.now)
        self.run(0)

    def failback(self, address=None, over=0.0):
        self.registry.failback(address, over, self.clock.now, "test")
        self.run(0)

    def add_clients(self, count=1, retry=0.2, says=PLAINTEXT):
        clients = [FakeClient(self, retry, says) for _ in range(count)]
        self.clients += clients
        self.run(2.5 * LATENCY)
        return clients

    def hold_clients(self):
        """None comes back after losing its connection, until ``wake_clients``."""
        for client in self.clients:
            client.stop_retrying()

    def wake_clients(self, retry):
        for client in self.clients:
            client._retry = retry
            if client.sock is None and client._again is None:
                client.connect()

    def run(self, seconds):
        self.clock.advance(seconds)
        return self

    def time_until(self, condition, limit=120.0):
        began = self.clock.now
        while not condition():
            assert self.clock.now - began < limit, "it never happened"
            self.run(0.01)
        return self.clock.now - began

    def stop(self):
        self.hold_clients()
        self.driver.stop()
        self.factory.stop("test")
        for part in (self.agents, self.stalls):
            part.stop()
        for client in self.clients:
            client.leave()
        self._next_chatter.cancel()

    # What tests see

    def state(self, address):
        return self.registry.rows[address].state

    def load(self, address):
        return sum(stream.server == address for stream in self.streams)

    @property
    def closings(self):
        return [
            (event.server, event.reason, event.count) for event in self.events if event.kind is Kind.CLOSED
        ]

    def path_of(self, address):
        moves = [event for event in self.events if event.kind is Kind.TRANSITION and event.server == address]
        return [event.state for event in moves]

    def said(self, kind, address=None):
        return [event for event in self.events if event.kind is kind and address in (None, event.server)]


def busy(clients=8, seed=0, **options):
    """A settled world, and the server that has its clients. The seed shifts the phases of the checks."""
    world = World(seed=seed, **options).run(5 + seed * 0.137)
    held = world.add_clients(clients)
    return world, held[0].server if held else None


every_phase = pytest.mark.parametrize("seed", range(8))
