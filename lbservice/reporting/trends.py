"""Per-server counts and the last hour's samples, for the metrics and the plots. Kept in memory."""

import math
from array import array
from collections import Counter
from collections.abc import Mapping

from lbservice.base.address import Address
from lbservice.base.clock import Alarm, Clock
from lbservice.registry.events import Event, Kind
from lbservice.registry.server import Row

SAMPLE_EVERY = 10.0
SAMPLES = 360
_RESCUES_SHOWN_FOR = 300.0


class Trend:
    def __init__(self) -> None:
        self.checks: Counter[str] = Counter()
        self.transitions: Counter[str] = Counter()
        self.closings: Counter[str] = Counter()
        # Rescued connections by race, and how often it became suspect or was held down.
        self.rescues: Counter[str] = Counter()
        self.demotions: Counter[str] = Counter()
        self.rescue_run = (0, -math.inf)
        # Oldest first. A sample holds the slowest check of its period, or NaN if there was none.
        self.latency = array("f")
        self.failed = array("b")
        self.connections = array("I")
        self.slowest = math.nan
        self.any_failed = False

    def latest_rescues(self, now: float) -> int:
        """How many new clients races have saved from it, in a run that ended under five minutes ago."""
        count, last = self.rescue_run
        return count if now < last + _RESCUES_SHOWN_FOR else 0

    def sample(self, connections: int) -> None:
        self.latency.append(self.slowest)
        self.failed.append(self.any_failed)
        self.connections.append(connections)
        self.slowest, self.any_failed = math.nan, False
        del self.latency[:-SAMPLES], self.failed[:-SAMPLES], self.connections[:-SAMPLES]


class Trends:
    def __init__(self, clock: Clock) -> None:
        self._alarm = Alarm(clock, self._sample)
        self._servers: Mapping[Address, Row] = {}
        self._trends: dict[Address, Trend] = {}

    def of(self, address: Address) -> Trend:
        if address not in self._trends:
            self._trends[address] = Trend()
        return self._trends[address]

    def follow(self, servers: Mapping[Address, Row]) -> None:
        self._servers = servers
        self._trends = {address: trend for address, trend in self._trends.items() if address in servers}
        self._alarm.set_once(SAMPLE_EVERY)

    def stop(self) -> None:
        self._alarm.clear()

    def note_check(self, address: Address, passed: bool, latency: float) -> None:
        trend = self.of(address)
        trend.checks["pass" if passed else "fail"] += 1
        trend.slowest = trend.slowest if trend.slowest > latency else latency
        trend.any_failed |= not passed

    def note_event(self, event: Event) -> None:
        if event.server is None or event.state is None:
            return
        if event.kind is Kind.TRANSITION:
            self.of(event.server).transitions[event.state.name] += 1
        elif event.kind is Kind.CLOSED:
            self.of(event.server).closings[str(event.reason)] += event.count or 0
        elif event.kind is Kind.RESCUED:
            trend, count = self.of(event.server), event.count or 0
            trend.rescues[event.reason] += count
            trend.rescue_run = (trend.latest_rescues(event.at) + count, event.at)
        elif event.kind in (Kind.SUSPECT, Kind.HOLD_DOWN):
            self.of(event.server).demotions["suspicion" if event.kind is Kind.SUSPECT else event.reason] += 1

    def _sample(self) -> None:
        for address, server in self._servers.items():
            self.of(address).sample(server.connections)
        self._alarm.set(SAMPLE_EVERY)
