"""What a fleet's reports add up to."""

import pytest

from lbservice.base.address import parse_address
from lbservice.fleet.orders import DrainOrder
from lbservice.operator import summary
from lbservice.operator.nodes import Node
from lbservice.operator.picture import columns_of, picture
from lbservice.operator.servers import summarize_servers
from tests.support.fleet import A, B, C, drained, failing, fleet_of, good, missing, node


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
    condition = summary.condition(fleet, summarize_servers(fleet))
    assert (condition.status, condition.sentences) == ("degraded", [f"{B} is failing for {who}."])


def test_old_reports_count_for_nothing_and_are_never_called_good():
    fleet = fleet_of(node("n"), node("stale", age=9999), node("asleep", ready=False))
    servers = summarize_servers(fleet)
    assert [(len(server.using), server.connections) for server in servers] == [(1, 1), (0, 0), (0, 0)]
    assert summary.condition(fleet, servers).sentences == ["Silent nodes: stale."]
    assert summary.condition(fleet_of(node("n"), Node("old")), []).status == "degraded"
    assert summary.condition(fleet_of(node("n"), Node("asleep", ready=False)), []).status == "ok"
    for blind in (fleet_of(Node("old")), fleet_of(unreadable="HTTP 403")):
        assert summary.condition(blind, []).status == "unknown"


def test_only_control_plane_nodes_may_lack_lbservice():
    found = condition_of(node("n"), Node("cp1", is_control_plane=True))
    assert (found.status, found.besides) == ("ok", ["These control-plane nodes do not report: cp1."])
    found = condition_of(node("n"), Node("cp1", is_control_plane=True), Node("worker"))
    assert (found.status, found.sentences) == ("degraded", ["No report from worker."])
    assert (
        condition_of(node("n"), Node("cp1", is_control_plane=True, follows_other="a/b")).status == "degraded"
    )


def test_nodes_that_differ_are_grouped_with_the_gravest_first():
    usual = [node(f"n{n}", warnings=("shared",)) for n in range(6)]
    newer = [node(name, version="9") for name in ("x", "y")]
    fleet = fleet_of(*usual, *newer, Node("old"), node("cut-off", failing(A), failing(B), failing(C)))
    found = summary.outliers(fleet, summarize_servers(fleet))
    assert [([n.name for n in odd.nodes], odd.ways[0]) for odd in found] == [
        (["cut-off"], "has no good server"),
        (["x", "y"], "runs 9"),
        (["old"], "not reporting: no lbservice, or fleet is off"),
    ]
    assert summary.common_warnings(fleet) == {"shared": 6}


def test_the_picture_of_a_thousand_nodes_has_a_few_rows_and_loses_no_node():
    wild = node("wild", *(good(f"wild-{n}:1") for n in range(50)), zone="a")
    fleet = fleet_of(*zoned(1000, lambda n: n % 3 == 1), Node("old"), wild)
    columns = columns_of(summarize_servers(fleet))
    assert len(columns) < 10 and [column.address for column in columns[:2]] == [A, B]
    zones = picture(fleet, columns)
    sizes = {zone.name: [len(row.nodes) for row in zone.rows] for zone in zones}
    assert sizes == {"a": [334, 1], "b": [333], "c": [333], "": [1]}
    assert zones[1].rows[0].cells[1].view == "failing"


def condition_of(*nodes, **fields):
    fleet = fleet_of(*nodes, **fields)
    return summary.condition(fleet, summarize_servers(fleet))


def test_servers_that_have_left_the_list_are_not_ok():
    found = condition_of(*(node(name, good(A, 1), missing(B), missing(C)) for name in "xy"), api_servers=(A,))
    assert (found.status, found.headline) == ("degraded", [f"{s} is missing for every node." for s in (B, C)])


def test_with_no_contact_nothing_is_ok():
    found = condition_of(node("n"), outdated="cannot reach", now=100, contact=70)
    assert found.status == "unknown" and "since 00:01:10 UTC, 30 s ago" in found.headline[0]


def test_a_node_that_has_not_answered_is_not_among_those_for_which_a_server_is_good():
    nodes = node("n", heard=1000), node("hung")
    for now, good_for in ((2, 2), (5, 1)):
        assert len(summarize_servers(fleet_of(*nodes, stamp=1000, now=now))[0].good) == good_for
    assert condition_of(*nodes, stamp=1000, now=5).sentences == ["Silent nodes: hung."]


@pytest.mark.parametrize(
    ("other", "sentence"),
    [
        (node("n", drained(A, "working", 3), good(B)), "is draining, with 1 node to go."),
        (node("n", drained(A, "done"), good(B)), "is drained, and safe to restart."),
        (node("n", ready=False), "is drained, but n (not Ready) may still be connected."),
        (node("n", drained(A, "done"), good(B), failing(C)), "a restart may cost etcd its quorum."),
    ],
)
def test_a_drain_is_safe_only_when_every_node_has_let_go_and_no_other_server_is_out(other, sentence):
    found = condition_of(
        node("done", drained(A, "done"), good(B)), other, drains=[DrainOrder(parse_address(A))]
    )
    assert found.sentences[-1].startswith(A) and found.sentences[-1].endswith(sentence)


def test_the_nodes_that_differ_are_the_unwell_ones_even_when_they_are_most():
    cut_off = [node(f"b{n}", failing(A), failing(B), failing(C), zone="b") for n in range(4)]
    fleet = fleet_of(*cut_off, *(node(f"a{n}", good(A), good(B), failing(C), zone="a") for n in range(2)))
    (odd,) = summary.outliers(fleet, summarize_servers(fleet))
    assert odd.nodes == cut_off
    assert f"{C} is failing for every node." in condition_of(*fleet.nodes).headline


def test_shares_add_up_to_the_whole_fleet():
    fleet = fleet_of(node("spread", good(A, 1), good(B, 1), good(C, 1)), node("n"))
    assert [round(server.share, 2) for server in summarize_servers(fleet)] == [0.67, 0.17, 0.17]


def test_what_one_node_claims_is_told_as_its_claim():
    nodes = node("wild", failing("made-up:1")), node("x"), node("y")
    found = condition_of(*nodes)
    assert (found.status, found.sentences) == ("degraded", ["wild says that it has no good server."])
    servers = summarize_servers(fleet_of(*nodes))
    assert [server.address for server in columns_of(servers)] == [A, B, C]
    assert (
        "is the only node that knows made-up:1 (failing)"
        in summary.outliers(fleet_of(*nodes), servers)[0].ways
    )


def test_pods_are_said_to_be_protected_only_where_a_node_steers_them():
    nodes = [node(f"n{n}", pods=state) for n, state in enumerate(("diverting", "idle", "paused", ""))]
    told = summary.pods_protection(fleet_of(*nodes, node("stale", pods="diverting", age=9999)))
    assert told.startswith("Pods are protected on 1 of 5 nodes") and "On 1 more, nothing" in told
    assert summary.pods_protection(fleet_of(*nodes[2:])).startswith("Pods are not protected")
