"""The plots' numbers and the counters, on a fake clock."""

import msgspec
import pytest

from lbservice.registry import FAILED, Event, Kind
from lbservice.reporting.trends import Trends, scale_for
from tests.support.world import A, FakeClock

HOUR, DAY = 3600, 86400


def three_hours_after_a_failure():
    clock, load = FakeClock(), {A: 8}
    trends = Trends(clock, lambda: load)
    clock.advance(1)
    trends.note_check(A, False, 1.0)
    trends.note_event(Event(clock.now, A, Kind.CLOSED, "failure", "", FAILED, False, count=8))
    load[A] = 0
    for _ in range(3 * 60):
        clock.advance(60)
        trends.note_check(A, True, 0.01)
    return clock, trends


def plotted(trends, window):
    trend, period = trends.of(A), scale_for(window).period
    failures = [sample for sample in trend.latencies[period].samples(0) if sample.failed]
    return failures, list(trend.loads[period].swings(0))


def test_a_failure_of_three_hours_ago_is_on_a_days_plot_and_off_an_hours():
    _, trends = three_hours_after_a_failure()
    (failure,), swings = plotted(trends, DAY)
    assert failure.start <= 1001 < failure.end and failure.slowest == 1 and swings[-1].high == 8
    assert not plotted(trends, HOUR)[0]


def test_plots_and_counters_go_on_in_the_next_process():
    clock, old = three_hours_after_a_failure()
    new = Trends(clock, dict)
    new.restore(old.export())
    new.note_check(A, True, 0.01)
    assert [plotted(new, window) for window in (HOUR, DAY)] == [plotted(old, w) for w in (HOUR, DAY)]
    assert (new.of(A).checks, new.of(A).closings) == ({"pass": 181, "fail": 1}, {"failure": 8})
    assert new.of(A).failed_at == 1001 and new.ever_used() == [(A, 0)]


@pytest.mark.parametrize(
    "damage",
    [
        {"port": "x"},
        {"loads": {10: (0, b"odd")}},
        {"loads": {10: (0, b"")}},
        {"loads": {10: (float("nan"), bytes(20))}},
        {"latencies": {10: (0, bytes(8), b"1")}},
        {"latencies": {10: (10**9, bytes(4), b"1")}},
    ],
)
def test_a_damaged_export_leaves_trends_that_work(damage):
    clock = FakeClock()
    trends = Trends(clock, lambda: {A: 1})
    trends.of(A)
    (sound,) = msgspec.msgpack.decode(trends.export())
    for data in (b"", b"\xff junk", msgspec.msgpack.encode([sound | damage])):
        trends.restore(data)
    trends.note_check(A, False, 1.0)
    clock.advance(1)
    failures, swings = plotted(trends, HOUR)
    assert [failure.start for failure in failures] == [1000] and swings[-1].value == 1
