"""Only a node's own answer makes it done, and only that ends a wait."""

from dataclasses import replace

import pytest

from lbservice.base.address import parse_address
from lbservice.base.errors import Refused
from lbservice.fleet.orders import DrainOrder, FailbackOrder, UndrainOrder
from lbservice.fleet.report import FailbackReport, ServerReport
from lbservice.operator.confirmation import Confirmation
from lbservice.operator.nodes import SILENT_AFTER, Node, Tolerance
from lbservice.operator.progress import current_orders, maybe_connected, named, progress_of
from tests.support.fleet import A, B, drained, failing, fleet_of, good, node

DRAIN = DrainOrder(parse_address(A), timeout=60, stamp=5)
UNDRAIN, FAILBACK = UndrainOrder(5, A), FailbackOrder(5)
LET_GO = node("let-go", drained(A, "done"), good(B, 1), heard=5)
BACK = node("back", good(A), good(B, 1), heard=5)
STANDBY = ServerReport(A, "STANDBY", listed=False)


@pytest.mark.parametrize(
    ("order", "subject", "standing", "set_aside"),
    [
        (DRAIN, LET_GO, "done", False),
        (DRAIN, node("n", good(B), heard=5), "done", False),
        (DRAIN, node("n", drained(A, "working", 2), heard=6), "working", False),
        (DRAIN, node("n", drained(A, "a word from a later release"), heard=5), "working", False),
        (DRAIN, node("n", drained(A, "set aside"), heard=5), "working", True),
        (DRAIN, node("n", drained(A, "done"), heard=4), "silent", False),
        (replace(DRAIN, stamp=0), node("n", good(A)), "silent", False),
        (DRAIN, replace(LET_GO, age=SILENT_AFTER), "silent", False),
        (DRAIN, Node("n", bad_report="garbled"), "silent", False),
        (DRAIN, node("n", ready=False), "not ready", False),
        (DRAIN, Node("n"), "not reporting", False),
        (DRAIN, Node("n", follows_other="a/b"), "not reporting", False),
        (UNDRAIN, BACK, "done", False),
        (UNDRAIN, node("frozen-before-the-drain", good(A), heard=3), "silent", False),
        (UNDRAIN, node("n", failing(A), heard=5), "working", False),
        (UNDRAIN, node("n", drained(A, "set aside"), heard=5), "working", False),
        (UNDRAIN, node("n", STANDBY, heard=5, discovers=True), "working", False),
        (UNDRAIN, node("n", good(B), heard=5, discovers=True), "working", False),
        (UNDRAIN, node("will-never-list-it", good(B), heard=5), "done", False),
        (UNDRAIN, node("n", good(A, good=False, drained_locally=True), heard=5), "working", True),
        (FAILBACK, node("n", heard=5, failback=FailbackReport(5, "done")), "done", False),
        (FAILBACK, node("n", heard=5, failback=FailbackReport(4, "done")), "silent", False),
        (FAILBACK, node("n", heard=5, failback=FailbackReport(5, "working")), "working", False),
        (FAILBACK, node("n", heard=5, failback=FailbackReport(5, "set aside")), "working", True),
    ],
)
def test_a_nodes_standing(order, subject, standing, set_aside):
    ((_, verdict),) = progress_of(fleet_of(subject, now=10), order, until_good=True).verdicts
    assert (verdict.standing, verdict.set_aside) == (standing, set_aside)


def never_asked(server):
    raise AssertionError("the nodes can say")


def obstacles(order, *nodes, waited=0, **fields):
    fleet = fleet_of(*nodes, drains=[order] * (order is DRAIN), stamp=5, **fields)
    return " ".join(Confirmation(order, never_asked).look(fleet, waited).obstacles)


def test_a_drain_is_confirmed_early_only_when_every_ready_node_reports():
    assert not obstacles(DRAIN, LET_GO, node("asleep", ready=False))
    for nodes in ([LET_GO, Node("old")], [], [node("asleep", ready=False)]):
        assert "waiting until the deadline" in obstacles(DRAIN, *nodes, waited=61)
        assert not obstacles(DRAIN, *nodes, waited=62)


def test_time_alone_confirms_nothing_about_nodes_that_report():
    assert "frozen" in obstacles(DRAIN, LET_GO, node("frozen"), waited=1e6)
    assert "out of date" in obstacles(DRAIN, LET_GO, waited=1e6, outdated="cannot reach")
    assert "cannot be read" in obstacles(DRAIN, waited=1e6, unreadable="HTTP 403")


def test_a_cluster_with_no_reports_set_up_waits_out_the_deadline_as_it_always_did():
    fleet = fleet_of(drains=[DRAIN], stamp=5, unreadable="HTTP 403")
    fleet = replace(fleet, orders=replace(fleet.orders, expects_reports=False))
    confirmation = Confirmation(DRAIN, never_asked)
    assert confirmation.look(fleet, 61).obstacles and not confirmation.look(fleet, 62).obstacles


def test_an_undrain_needs_some_node_to_hold_the_server_good():
    assert not obstacles(UNDRAIN, BACK)
    assert "no node finds" in obstacles(UNDRAIN, node("n", good(B), heard=5))


def test_with_no_reports_an_undrain_asks_the_server_and_then_allows_time():
    answers = iter(["not ready", None, None, None])
    confirmation, fleet = Confirmation(UNDRAIN, lambda server: next(answers)), fleet_of(Node("old"), stamp=5)
    assert [bool(confirmation.look(fleet, waited).obstacles) for waited in (0, 100, 106, 107)] == [1, 1, 1, 0]


@pytest.mark.parametrize(("order", "drains"), [(DRAIN, []), (UNDRAIN, [DRAIN]), (FAILBACK, [])])
def test_a_wait_ends_when_someone_undoes_its_order(order, drains):
    with pytest.raises(Refused, match="while waiting"):
        Confirmation(order, never_asked).look(fleet_of(LET_GO, drains=drains, stamp=6), 0)


def after_undrain_and_failback(*nodes, now=0):
    fleet = fleet_of(*nodes, stamp=5, now=now)
    return current_orders(replace(fleet, orders=replace(fleet.orders, undrain=UNDRAIN, failback=FAILBACK)))


def test_an_undrain_and_a_failback_are_shown_until_carried_out_and_only_for_a_while():
    assert after_undrain_and_failback(node("frozen")) == [UNDRAIN, FAILBACK]
    assert after_undrain_and_failback(node("frozen"), now=601) == []


def test_a_later_failure_does_not_bring_a_finished_order_back():
    answers = {"heard": 5, "failback": FailbackReport(5, "done")}
    later = node("n", failing(A), **answers), node("stale", age=9999, **answers), Node("new")
    assert after_undrain_and_failback(*later) == []


def test_with_no_order_no_node_is_called_done():
    assert progress_of(fleet_of(BACK)).tally == "1 reporting, 0 silent, 0 not ready, 0 not reporting"


def tolerated_at(times, order, *nodes, tolerance):
    fleet = fleet_of(*nodes, drains=[order] * (order is DRAIN), stamp=5, tolerance=tolerance)
    confirmation = Confirmation(order, never_asked)
    outlooks = [confirmation.look(replace(fleet, now=0.01 + waited), waited) for waited in times]
    return [None if outlook.obstacles else [node.name for node in outlook.tolerated] for outlook in outlooks]


def test_a_few_hung_nodes_are_tolerated_once_they_have_had_time_to_answer():
    nodes = LET_GO, node("hung"), node("hung-too"), node("asleep", ready=False)
    for enough in (Tolerance(2), Tolerance(50, True)):
        assert tolerated_at((0, 3), DRAIN, *nodes, tolerance=enough) == [None, ["hung", "hung-too"]]
    for too_few in (Tolerance(1), Tolerance(49, True)):
        assert tolerated_at((0, 1e6), DRAIN, *nodes, tolerance=too_few) == [None, None]
    assert tolerated_at((0, 3), UNDRAIN, BACK, node("hung"), tolerance=Tolerance(1)) == [None, ["hung"]]


def test_tolerance_cuts_no_node_short_that_is_closing_its_connections_on_time():
    busy = node("busy", drained(A, "working", 2), good(B), heard=5)
    assert tolerated_at((0, 60, 63), DRAIN, LET_GO, busy, tolerance=Tolerance(1)) == [None, None, ["busy"]]


def test_nodes_that_no_wait_is_for_are_doubted_unless_they_said_that_they_let_go():
    asleep, answered = node("asleep", ready=False), replace(LET_GO, ready=False)
    fleet = fleet_of(asleep, answered, Node("old"), ignored=(node("hung"), LET_GO), unselected=(node("far"),))
    assert named(maybe_connected(fleet, DRAIN)) == (
        "asleep (not Ready); hung (ignored); far (not selected); old (no report)"
    )


def test_a_node_is_not_silent_until_it_has_had_time_to_answer():
    order = DrainOrder(parse_address(A), stamp=100_000)
    fleets = [fleet_of(node("n"), drains=[order], stamp=order.stamp, now=now) for now in (101, 104)]
    assert [progress_of(fleet, order).verdicts[0][1].standing for fleet in fleets] == ["working", "silent"]
