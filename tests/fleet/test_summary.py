"""What a fleet's reports add up to."""

import pytest

from lbservice.fleet.operator import summary
from lbservice.fleet.operator.nodes import Node
from lbservice.fleet.operator.picture import columns_of, picture
from tests.support.fleet import A, B, C, failing, fleet_of, good, node


def zoned(count, sees_b_failing=lambda number: False):
    return [
        node(f"n{n}", good(A, 2), failing(B) if sees_b_failing(n) else good(B), zone="abc"[n % 3])
        for n in range(count)
    ]


@pytest.mark.parametrize(
    ("sees", "who"),
    [
        (lambda n: True, "every node"),
        (lambda n: n % 3 == 1, "only zone b (all 10 nodes)"),
        (lambda n: n % 3 == 1 or n == 0, "zone b (all 10 nodes) and 1 other node"),
        (lambda n: n % 6 == 1, "5 of 30 nodes, all in zone b"),
        (lambda n: n < 5, "5 of 30 nodes"),
        (lambda n: n == 4, "only n4"),
    ],
)
def test_a_server_that_is_down_is_told_from_one_that_some_cannot_reach(sees, who):
    fleet = fleet_of(*zoned(30, sees))
    condition = summary.condition(fleet, summary.summarize_servers(fleet))
    assert (condition.status, condition.sentences) == ("degraded", [f"{B} is failing for {who}."])


def test_old_reports_count_for_nothing_and_are_never_called_good():
    fleet = fleet_of(node("n"), node("stale", age=9999), node("asleep", ready=False))
    servers = summary.summarize_servers(fleet)
    assert [(len(server.using), server.connections) for server in servers] == [(1, 1), (0, 0), (0, 0)]
    assert summary.condition(fleet, servers).sentences == ["No word from stale."]
    assert summary.condition(fleet_of(node("n"), Node("old")), []).status == "degraded"
    assert summary.condition(fleet_of(node("n"), Node("asleep", ready=False)), []).status == "ok"
    for blind in (fleet_of(Node("old")), fleet_of(unreadable="HTTP 403")):
        assert summary.condition(blind, []).status == "unknown"


def test_nodes_that_differ_are_grouped_with_the_gravest_first():
    usual = [node(f"n{n}", warnings=("shared",)) for n in range(6)]
    newer = [node(name, version="9") for name in ("x", "y")]
    fleet = fleet_of(*usual, *newer, Node("old"), node("cut-off", failing(A), failing(B), failing(C)))
    found = summary.oddities(fleet, summary.summarize_servers(fleet))
    assert [([n.name for n in odd.nodes], odd.ways[0]) for odd in found] == [
        (["cut-off"], "has no good server"),
        (["x", "y"], "runs 9"),
        (["old"], "not reporting: no lbservice, or an older one"),
    ]
    assert summary.common_warnings(fleet) == {"shared": 6}


def test_the_picture_of_a_thousand_nodes_has_a_few_rows_and_loses_no_node():
    wild = node("wild", *(good(f"wild-{n}:1") for n in range(50)), zone="a")
    fleet = fleet_of(*zoned(1000, lambda n: n % 3 == 1), Node("old"), wild)
    columns = columns_of(summary.summarize_servers(fleet))
    assert len(columns) < 10 and [column.address for column in columns[:2]] == [A, B]
    zones = picture(fleet, columns)
    sizes = {zone.name: [len(row.nodes) for row in zone.rows] for zone in zones}
    assert sizes == {"a": [334, 1], "b": [333], "c": [333], "": [1]}
    assert zones[1].rows[0].cells[1].sight == "failing"
