"""An incident with more outages than its summary can tell."""

from tests.reporting.test_incidents import back, event, fell, incidents


def many_outages(moved):
    """Overlapping outages of cp0:1 to cp13:1. ``moved`` gives the connections that some of them cost."""
    records = [fell(10 + n, f"cp{n}:1") for n in range(14)]
    records += [event(30 + n, f"cp{n}:1", "closed", "failure", closed=count) for n, count in moved.items()]
    return records + [back(60 + n, f"cp{n}:1") for n in range(14)]


def test_the_costliest_outages_come_first():
    (incident,) = incidents(*many_outages({11: 2, 13: 9}))
    first, second, *_, last = incident.summary.split(". ")
    assert first.startswith("cp13:1 ") and "9 connections" in first and second.startswith("cp11:1 ")
    assert last == "4 more outages affected no connection."
    assert [outage.server for outage in incident.outages] == [f"cp{n}:1" for n in range(14)]


def test_what_the_untold_outages_cost_is_added_up():
    (incident,) = incidents(*many_outages({n: n + 1 for n in range(14)}))
    assert incident.summary.endswith("4 more outages affected 10 connections.")


def test_costs_that_belong_to_no_outage_come_before_harmless_outages():
    more = [event(40, "", "cut-off"), event(41, "", "refused", "no server", closed=3)]
    (incident,) = incidents(*sorted(many_outages({}) + more, key=lambda record: record.time))
    first, second, *_ = incident.summary.split(". ")
    assert first.startswith("No server") and second.startswith("3 clients were refused")
