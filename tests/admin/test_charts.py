import math

from lbservice.admin.charts import ABSENT, NOT_RUNNING, boxes, plot, timeline
from lbservice.store.records import Record


def event(time, kind, state, previous=None):
    return Record(time, time, "api", "a:1", kind, "", "", previous, state)


def test_a_timeline_shows_when_the_service_was_not_running():
    records = [
        event(10, "added", "UNCHECKED"),
        event(20, "transition", "ACTIVE"),
        event(70, "added", "UNCHECKED"),
        event(80, "transition", "FAILED"),
    ]
    segments = timeline(records, [(10, 50), (60, 100)], ("FAILED", 80), 30, 100)
    assert [(s.state, s.start, s.end) for s in segments] == [
        ("ACTIVE", 30, 50),
        (NOT_RUNNING, 50, 60),
        (ABSENT, 60, 70),
        ("UNCHECKED", 70, 80),
        ("FAILED", 80, 100),
    ]


def test_a_state_older_than_the_history_still_shows():
    assert [s.state for s in timeline([], [(0, 100)], ("HEALTHY", 5), 50, 100)] == ["HEALTHY"]


def test_a_short_failure_is_visible_in_a_week():
    records = [
        event(0, "added", "ACTIVE"),
        event(1000, "transition", "FAILED"),
        event(1002, "transition", "ACTIVE"),
    ]
    _, width, on_top = boxes(timeline(records, [(0, 604_800)], ("ACTIVE", 1002), 0, 604_800), 0, 604_800)[-1]
    assert on_top.state == "FAILED" and width >= 0.3


def test_a_plot_has_a_round_top_and_leaves_gaps():
    chart = plot([1, math.nan, 37], 2, [0, 0, 1])
    assert (chart.top, chart.path.count("M"), len(chart.marks)) == (40, 2, 1)
