"""The fleet's totals, from the days in the nodes' reports."""

import msgspec

from lbservice.base.endings import ConnectionEnding
from lbservice.base.totals import DAY, Endings, add_up, percent
from lbservice.fleet.report import LONGEST_REPORT, fitted, parse_report
from lbservice.operator.nodes import Node
from lbservice.operator.totals import fleet_totals, remarks
from lbservice.reporting.period import OutageSpan, Period
from lbservice.reporting.totals import tally_of
from tests.support.fleet import A, B, C, fleet_of, full_days, report

NOW = 100.5 * DAY
OUTAGES = (
    # Over two midnights.
    OutageSpan(A, 97.75 * DAY, 99.25 * DAY, planned=False, drill=False),
    OutageSpan(A, 100 * DAY + 60, 100 * DAY + 120, planned=True, drill=False),
    OutageSpan(B, 100 * DAY + 300, 100 * DAY + 315, planned=False, drill=True),
)


def tally(first_day, days):
    """Of a node that has run all the time. Each day has 10 s of cut-off, and the same endings."""
    since, until = first_day * DAY, min((first_day + days) * DAY, NOW)
    endings = {A: {ConnectionEnding.MOVED: 3 * days}, "": {ConnectionEnding.REFUSED: days}}
    outages = tuple(o for o in OUTAGES if o.began < until and since <= o.ended)
    return tally_of(Period(since, until, until - since, 10 * days, 0, False, endings, outages), NOW)


def member(name, clock_ahead=0):
    days = [tally(day, 1) for day in range(95, 101)]
    days = tuple(msgspec.structs.replace(day, since=day.since + clock_ahead) for day in days)
    sent = msgspec.json.encode(report(days=days, written=NOW + clock_ahead))
    return Node(name, report=parse_report(sent.decode()), written=NOW)


def test_a_fleet_of_one_has_the_nodes_own_totals():
    for first_day in (95, 98, 100):
        own = add_up(first_day * DAY, NOW, [[tally(first_day, 101 - first_day)]], (A, B, C))
        assert fleet_totals(fleet_of(member("n"), now=NOW), first_day * DAY + 999).totals == own


def test_an_outage_counts_once_however_many_days_and_nodes_it_spans():
    nodes = member("n1"), member("n2"), member("n3", clock_ahead=40 * DAY)
    totals = fleet_totals(fleet_of(*nodes, now=NOW), 98 * DAY).totals
    a = totals.servers[0]
    assert (a.server, a.outages, a.planned, a.down, a.availability) == (A, 1, 1, 1.25 * DAY, 0.5)
    assert totals.endings == Endings(moved=27, refused=9) and totals.servers[-1].server is None
    assert (totals.known_share, totals.cut_off) == (1, 90)
    assert "Availability in the known time was 99.9861%: no server worked for 90 s" in totals.summary


def test_a_drill_costs_its_server_no_availability():
    b = add_up(100 * DAY, NOW, [[tally(100, 1)]], [B]).servers[1]
    assert (b.server, b.outages, b.down, b.availability) == (B, 0, 0, 1)


def test_nodes_that_give_no_totals_make_the_period_less_known():
    nodes = member("n"), Node("of-0.3.0", report=report()), Node("cp", is_control_plane=True)
    found = fleet_totals(fleet_of(*nodes, now=NOW), 95 * DAY)
    assert found.totals.known_share == 0.5 and [node.name for node in found.unheard] == ["of-0.3.0"]
    assert "of-0.3.0" in " ".join(remarks(found))


def test_what_is_not_known_is_not_called_available():
    totals = add_up(0, NOW, [[]], [A])
    assert totals.availability is totals.servers[0].availability is None
    assert totals.summary.startswith("Nothing is known")
    assert [percent(share) for share in (1, 0.99999999, 0.29)] == ["100%", "99.9999%", "29%"]


def test_a_report_that_would_be_too_long_loses_its_oldest_days():
    usual = report(days=full_days(NOW, (A, B, C)))
    assert fitted(usual) == usual and len(msgspec.json.encode(usual)) < LONGEST_REPORT / 8
    days = full_days(NOW, [f"{'x' * 240}{n}:6443" for n in range(12)])
    kept = parse_report(msgspec.json.encode(fitted(report(days=days))).decode()).days
    assert 10 < len(kept) < len(days) and kept == days[-len(kept) :]


def test_the_totals_have_a_field_for_each_ending():
    assert Endings.__struct_fields__ == tuple(ConnectionEnding)
