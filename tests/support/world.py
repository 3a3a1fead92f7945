"""The real registry, driver, agents and proxy factory, on a fake clock and a fake network."""

import heapq
import itertools
import random
from enum import Enum

from lbservice.base.address import Address
from lbservice.base.clock import StallDetector, sleep
from lbservice.base.outcome import Fault, Finding, Outcome
from lbservice.health.agent import AgentContext, Agents, Plan
from lbservice.net.dial import Pending, connect
from lbservice.proxy.capacity import Descriptors
from lbservice.proxy.factory import Limits, ProxyFactory
from lbservice.proxy.race import RaceContext
from lbservice.proxy.relay import Ending
from lbservice.proxy.stats import DialStats
from lbservice.registry.events import Kind
from lbservice.registry.registry import Registry
from lbservice.registry.rules import Rules
from lbservice.registry.server import Drain
from lbservice.service.driver import Driver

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
    UNAUTHORIZED = "answers checks with 401"
    NOT_READY = "answers checks with 500"
    SHUTTING_DOWN = "announces its shutdown"
    OVERLOADED = "misses its checks, but serves"
    HUNG = "accepts, and answers nothing"
    NOT_LISTENING = "refuses, but finishes its requests"
    DEAD = "refuses, and has reset its connections"
    VANISHED = "answers no packet"


_ANSWERS = {
    Mode.UP: Outcome.PASSED,
    Mode.SLOW_TO_ACCEPT: Outcome.PASSED,
    Mode.UNAUTHORIZED: Outcome.UNAUTHORIZED,
    Mode.NOT_READY: Outcome.ERROR,
    Mode.SHUTTING_DOWN: Outcome.SHUTDOWN,
}
_SILENT = (Mode.HUNG, Mode.VANISHED, Mode.DEAD)


class FakeSocket:
    def __init__(self, world, server=None, client=None):
        self._world, self.server, self.client = world, server, client
        world.sockets.add(self)

    def setsockopt(self, *_):
        pass

    def close(self):
        self._world.sockets.remove(self)
        if self.client:
            self.client.closed()


class FakeProbe:
    stage = "simulated"

    def __init__(self, world, address):
        self._world, self._address, self._sock = world, address, None

    async def check(self):
        world = self._world
        world.checks[self._address].append(world.clock.now)
        try:
            if world.modes[self._address] in (Mode.DEAD, Mode.NOT_LISTENING):
                self.disconnect()
            self._sock = self._sock or await connect(world.dial, self._address)
            outcome = _ANSWERS.get(world.modes[self._address])
            await sleep(world.clock, LATENCY if outcome else 1e6)
        except BaseException:
            self.disconnect()
            world.last_failed[self._address] = world.clock.now
            raise
        if outcome in (Outcome.PASSED, Outcome.UNAUTHORIZED):
            world.last_passed[self._address] = world.clock.now
        if outcome is not Outcome.PASSED:
            world.last_failed[self._address] = world.clock.now
        return Finding(outcome, outcome.value)

    def disconnect(self):
        if self._sock:
            self._sock.close()
            self._sock = None


class FakeStream:
    bytes_from_client = bytes_from_server = 0
    half_closed = False

    def __init__(self, world, near, far, from_server, ended):
        self.server, self.from_server, self.last_active = far.server, from_server, world.clock.now
        self._world, self._sockets, self._ended = world, (far, near), ended
        world.streams[self] = None

    def disown(self):
        self._ended = lambda ending: None

    def end(self, ending):
        self._close()
        self._ended(ending)

    def reset(self):
        self._close()

    def _close(self):
        if self in self._world.streams:
            del self._world.streams[self]
            for sock in self._sockets:
                sock.close()


class FakeClient:
    """Holds one connection, and opens another a little after losing it."""

    def __init__(self, world, retry=0.2):
        self._world, self._retry = world, retry
        self.stream = self._again = None
        self.connect()

    @property
    def server(self):
        return self.stream.server if self.stream else None

    def connect(self):
        self._again, self.began, self.waited = None, self._world.clock.now, None
        sock = FakeSocket(self._world, client=self)
        self._world.factory.buildProtocol(("client.invalid", 1)).makeConnection(sock)

    def closed(self):
        self.stream = None
        if self._retry is not None:
            self._again = self._world.clock.callLater(self._retry, self.connect)

    def leave(self):
        self._retry = None
        if self._again:
            self._again.cancel()
            self._again = None
        if self.stream:
            self.stream.end(Ending.FINISHED)


class World:
    def __init__(self, listed=(A, B, C), default=None, rules=None, seed=0, descriptors=100_000):
        self.clock = clock = FakeClock()
        self.modes = dict.fromkeys(ADDRESSES, Mode.UP)
        self.checks = {address: [] for address in ADDRESSES}
        self.last_passed, self.last_failed = {}, {}
        self.sockets, self.streams, self.clients = set(), {}, []
        self.events, self.refusals, self.ends = [], [], []
        self.driver, self.stalls = Driver(clock), StallDetector(clock)
        self.registry = Registry(rules or Rules(), f"node{seed}", clock.now, self.on_event, self.driver.wake)
        self.descriptors = Descriptors(descriptors)
        context = RaceContext(
            clock, self.registry, self.dial_for_client, self.stalls, self.descriptors, DialStats()
        )
        self.factory = ProxyFactory(context, self, self.on_refusal)
        self.factory.configure(Limits())
        self.factory.on_end = lambda connection, why: self.ends.append(why)
        checks = AgentContext(clock, self.registry, self.stalls, random.Random(seed).random, lambda *_: None)
        self.agents = Agents(checks)
        self.driver.start(self.registry, self.factory, lambda: self.agents.follow(self.registry.servers))
        self.stalls.start()
        self.set_members(listed, default)
        self.replan()
        self._chatter()

    # The network

    def dial(self, address, done):
        mode = self.modes[address]
        refuses = mode in (Mode.DEAD, Mode.NOT_LISTENING)
        delay = {Mode.VANISHED: 1e6, Mode.SLOW_TO_ACCEPT: 0.4}.get(mode, LATENCY)
        answer = self.clock.callLater(
            delay, lambda: done(Fault(Outcome.REFUSED, "refused") if refuses else FakeSocket(self, address))
        )
        return Pending(answer.cancel)

    dial_for_client = dial

    def join(self, near, far, from_client, from_server, ended):
        client = near.client
        client.stream = FakeStream(self, near, far, from_server, ended)
        client.waited = self.clock.now - client.began
        return client.stream

    def _chatter(self):
        for stream in list(self.streams):
            if self.modes[stream.server] is Mode.DEAD:
                stream.end(Ending.SERVER_RESET)
            elif self.modes[stream.server] not in _SILENT:
                stream.from_server.last = stream.last_active = self.clock.now
        self._next_chatter = self.clock.callLater(0.5, self._chatter)

    def on_event(self, event):
        self.events.append(event)

    def on_refusal(self, cause):
        self.refusals.append(cause)

    # What tests do

    def set_mode(self, mode, *addresses):
        self._next_chatter.cancel()
        self._chatter()
        self.modes.update(dict.fromkeys(addresses, mode))
        for stream in [s for s in self.streams if self.modes[s.server] is Mode.DEAD]:
            stream.end(Ending.SERVER_RESET)

    def set_members(self, listed, default=None, kept=()):
        self.registry.set_members(list(listed), default, kept, self.clock.now, "test")

    def replan(self, interval=1.0, timeout=1.0):
        self.agents.adopt(
            Plan(lambda address: FakeProbe(self, address), interval, timeout), self.registry.servers
        )

    def new_drain(self, timeout=0.0, over=0.0, **fields):
        return Drain(self.clock.now, self.clock.now + timeout, over, **fields)

    def drain(self, address, timeout=0.0, over=0.0, force=False):
        drain = self.registry.plan_drain(address, self.new_drain(timeout, over), force)
        self.registry.drain(address, drain, self.clock.now)
        self.run(0)

    def failback(self, address=None, over=0.0):
        self.registry.failback(address, over, self.clock.now, "test")
        self.run(0)

    def add_clients(self, count=1, retry=0.2):
        clients = [FakeClient(self, retry) for _ in range(count)]
        self.clients += clients
        self.run(2 * LATENCY)
        return clients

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
        for client in self.clients:
            client._retry = None
        self.driver.stop()
        self.factory.stop("test")
        for part in (self.agents, self.stalls):
            part.stop()
        for client in self.clients:
            client.leave()
        self._next_chatter.cancel()

    # What tests see

    def state(self, address):
        return self.registry.servers[address].state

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
