"""Counts what happens to connections without an order, so that each second's make one event."""

from collections import Counter

from lbservice.base.clock import Alarm, Clock
from lbservice.registry.events import Tally
from lbservice.registry.registry import Registry


class Tallies:
    def __init__(self, clock: Clock, registry: Registry) -> None:
        self._clock = clock
        self._registry = registry
        self._counts: Counter[Tally] = Counter()
        self._alarm = Alarm(clock, self.report)

    def add(self, tally: Tally) -> None:
        self._counts[tally] += 1
        self._alarm.set_once(1.0)

    def report(self) -> None:
        self._alarm.clear()
        counts, self._counts = self._counts, Counter()
        for tally, count in counts.items():
            self._registry.note_count(tally, count, self._clock.seconds())
