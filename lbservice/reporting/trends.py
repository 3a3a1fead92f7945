"""Per-server counts and recent samples, for the metrics and the plots. Kept in memory."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec

from lbservice.base.address import Address
from lbservice.base.clock import Alarm, Clock
from lbservice.registry import Event, Kind
from lbservice.reporting.series import Checks, Gauge

_COUNT_EVERY = 0.5
_RESCUES_SHOWN_FOR = 300.0
# Traffic waits while a handover's parcel is packed, and one server's plots take up to 17 KB.
_MOST_PLOTS_HANDED_OVER = 200


class Scale(NamedTuple):
    period: float
    periods: int


SCALES = (Scale(10, 361), Scale(1800, 7 * 48 + 1))


def scale_for(window: float) -> Scale:
    """The finest that covers so long a time."""
    return next((scale for scale in SCALES if scale.period * scale.periods >= window), SCALES[-1])


class _Exported(msgspec.Struct):
    """One server's part of a handover. Other releases read it, so only add to it."""

    host: str
    port: int
    counters: dict[str, dict[str, int]]
    passed_at: float | None
    failed_at: float | None
    was_used: bool
    # By the length of their period.
    loads: dict[float, tuple[float, bytes]]
    latencies: dict[float, tuple[int, bytes, bytes]]
    rescue_run: tuple[int, float] = (0, -math.inf)


class Trend:
    def __init__(self, now: float) -> None:
        self.checks: Counter[str] = Counter()
        self.transitions: Counter[str] = Counter()
        self.closings: Counter[str] = Counter()
        # Rescued connections by race, and how often it became suspect or was held down.
        self.rescues: Counter[str] = Counter()
        self.demotions: Counter[str] = Counter()
        self.rescue_run = (0, -math.inf)
        self.passed_at: float | None = None
        self.failed_at: float | None = None
        self.was_used = False
        self.loads = {scale.period: Gauge(*scale, now) for scale in SCALES}
        self.latencies = {scale.period: Checks(*scale, now) for scale in SCALES}

    @property
    def connections(self) -> int:
        return self.loads[SCALES[0].period].value

    def latest_rescues(self, now: float) -> int:
        """How many new clients races have saved from it, in a run that ended under five minutes ago."""
        count, last = self.rescue_run
        return count if now < last + _RESCUES_SHOWN_FOR else 0

    def _counters(self) -> list[tuple[str, Counter[str]]]:
        """Other releases know each by its attribute's name."""
        return [(name, value) for name, value in vars(self).items() if isinstance(value, Counter)]

    def export(self, address: Address, with_plots: bool) -> _Exported:
        return _Exported(
            *address,
            dict(self._counters()),
            self.passed_at,
            self.failed_at,
            self.was_used,
            {period: gauge.dump() for period, gauge in self.loads.items() if with_plots},
            {period: checks.dump() for period, checks in self.latencies.items() if with_plots},
            self.rescue_run,
        )

    def restore(self, exported: _Exported) -> None:
        for name, counter in self._counters():
            counter.update(exported.counters.get(name, {}))
        self.passed_at, self.failed_at = exported.passed_at, exported.failed_at
        self.was_used, self.rescue_run = exported.was_used, exported.rescue_run
        for period in self.loads.keys() & exported.loads.keys():
            self.loads[period].load(*exported.loads[period])
        for period in self.latencies.keys() & exported.latencies.keys():
            self.latencies[period].load(*exported.latencies[period])


class Trends:
    """``connections`` gives each server's count."""

    def __init__(self, clock: Clock, connections: Callable[[], Mapping[Address, int]]) -> None:
        self._clock = clock
        self._connections = connections
        self._count_alarm = Alarm(clock, self._count)
        self._trends: dict[Address, Trend] = {}
        self._count_alarm.set(_COUNT_EVERY)

    def of(self, address: Address) -> Trend:
        if address not in self._trends:
            self._trends[address] = Trend(self._clock.seconds())
        return self._trends[address]

    def ever_used(self) -> list[tuple[Address, int]]:
        return [(address, trend.connections) for address, trend in self._trends.items() if trend.was_used]

    def follow(self, servers: Collection[Address]) -> None:
        self._trends = {address: trend for address, trend in self._trends.items() if address in servers}

    def stop(self) -> None:
        self._count_alarm.clear()

    def export(self) -> bytes:
        """For the next process: every server's counters, and the plots of the busiest."""
        ranked = sorted(self._trends.items(), key=lambda pair: (-pair[1].connections, not pair[1].was_used))
        return msgspec.msgpack.encode(
            [trend.export(address, n < _MOST_PLOTS_HANDED_OVER) for n, (address, trend) in enumerate(ranked)]
        )

    def restore(self, data: bytes) -> None:
        """Takes an ``export``, before anything is counted. What cannot be read begins again from nothing."""
        with suppress(msgspec.DecodeError, ValueError):
            for exported in msgspec.msgpack.decode(data, type=list[_Exported]):
                self.of(Address(exported.host, exported.port)).restore(exported)

    def note_check(self, address: Address, passed: bool, latency: float) -> None:
        trend, now = self.of(address), self._clock.seconds()
        trend.checks["pass" if passed else "fail"] += 1
        for checks in trend.latencies.values():
            checks.observe(now, passed, latency)
        if passed:
            trend.passed_at = now
        else:
            trend.failed_at = now

    def note_event(self, event: Event) -> None:
        if event.server is None or event.state is None:
            return
        trend = self.of(event.server)
        if event.kind is Kind.TRANSITION:
            trend.transitions[event.state.name] += 1
        elif event.kind is Kind.CLOSED:
            trend.closings[str(event.reason)] += event.count or 0
            # Before the clients are back, which could hide the drop.
            self._count_alarm.set(0)
        elif event.kind is Kind.RESCUED:
            count = event.count or 0
            trend.rescues[event.reason] += count
            trend.rescue_run = (trend.latest_rescues(event.at) + count, event.at)
        elif event.kind in (Kind.SUSPECT, Kind.HOLD_DOWN):
            trend.demotions["suspicion" if event.kind is Kind.SUSPECT else event.reason] += 1

    def _count(self) -> None:
        now = self._clock.seconds()
        for address, count in self._connections().items():
            trend = self.of(address)
            if count != trend.connections:
                trend.was_used = True
                for gauge in trend.loads.values():
                    gauge.observe(now, count)
        self._count_alarm.set(_COUNT_EVERY)
