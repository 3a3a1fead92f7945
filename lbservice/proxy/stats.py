"""Counts that the proxy keeps. They are plain numbers, since they are touched for every connection."""

from bisect import bisect_left

DIAL_BUCKETS = tuple(0.001 * 2**power for power in range(15))


class Durations:
    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts = [0] * (len(DIAL_BUCKETS) + 1)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(DIAL_BUCKETS, seconds)] += 1
        self.total += seconds


class DialStats:
    __slots__ = ("failed", "last_resort", "succeeded")

    def __init__(self) -> None:
        self.succeeded = Durations()
        self.failed = Durations()
        self.last_resort = 0
