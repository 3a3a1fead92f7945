"""Holders, the budget and the history: what an order does to the ConfigMap."""

import json
from dataclasses import replace

import pytest

from lbservice.base.address import parse_address
from lbservice.base.errors import NotFound, Refused
from lbservice.fleet.orders import STAMP
from lbservice.fleet.report import ServerReport
from lbservice.operator.changes import DrainChange, FailbackChange, ForgetChange, UndrainChange
from lbservice.operator.giving import Objected, review
from lbservice.operator.guards import OverBudget
from lbservice.operator.nodes import Node, Tolerance
from lbservice.operator.progress import countdown
from lbservice.operator.records import HISTORY, Records, Roll, RollStep
from tests.support.fleet import A, B, C, failing, fleet_of, good, missing, node
from tests.support.fleet_desk import Desk

SERVER = parse_address(A)


def holders(desk):
    return sorted(order.holder for order in desk.fleet().orders.drains.values())


@pytest.fixture
def desk():
    desk = Desk()
    desk.give(DrainChange(SERVER, 10, reason="disk swap", holder="ana"), "ana")
    desk.give(DrainChange(SERVER, 600, holder="job"), "root")
    return desk


def test_the_first_holder_has_the_key_of_earlier_releases_and_no_holder_takes_anothers(desk):
    for holder in ("Ana", "a/b", "a_b", "é" * 64, "ana"):
        desk.give(DrainChange(SERVER, holder=holder))
    assert holders(desk) == ["Ana", "a/b", "a_b", "ana", "job", "é" * 64]
    assert json.loads(desk.document["data"]["10.0.0.1_6443"])["reason"] == "disk swap"


def test_an_undrain_lifts_its_own_drain_and_says_who_else_holds_one(desk):
    for _ in range(2):
        given = desk.give(UndrainChange(SERVER, "job"))
        assert given.order is None and given.review.effect == f"{A} stays drained, held by ana (disk swap)."
    assert holders(desk) == ["ana"] and desk.fleet().orders.undrain is None
    assert desk.give(UndrainChange(SERVER, "ana"), "ana").order == desk.fleet().orders.undrain
    assert desk.fleet().orders.undrain.by == "ana" and not holders(desk)


def test_an_undrain_by_one_who_holds_no_drain_lifts_nothing(desk):
    given = desk.give(UndrainChange(SERVER, "cy", by="cy"), "cy")
    assert given.order is None and given.review.cautions == [f"cy holds no drain of {A}"]
    assert holders(desk) == ["ana", "job"]


def test_lifting_a_drain_in_another_name_is_a_risk(desk):
    assert not review(UndrainChange(SERVER, "ana", by="ana"), desk.fleet()).risks
    risks = review(UndrainChange(SERVER, "ana", by="cy"), desk.fleet()).risks
    assert risks == ["this lifts the drain held by ana (disk swap)"]


def test_it_is_a_risk_to_lift_a_rolls_drain_or_to_fail_back_during_one(desk):
    roll = Roll(0, "root", "job", (A, B), step=RollStep.EXEC, runner="r", beat=round(desk.now * 1000))
    fleet = replace(desk.fleet(), records=Records(roll=roll))
    assert "may be restarting" in review(UndrainChange(SERVER, "job", by="job"), fleet).risks[0]
    assert not review(UndrainChange(SERVER, "ana", by="ana"), fleet).risks
    assert "a roll by root is running" in review(FailbackChange(), fleet).risks[0]


def test_lifting_all_drains_says_whose_they_were(desk):
    desk.document["data"] |= {"by-hand": A, "other": B}
    risks = desk.give(UndrainChange(SERVER)).review.risks
    assert risks == ["this lifts the drain held by ana (disk swap), job, by-hand"]
    assert holders(desk) == ["other"]


def test_a_spoilt_entry_may_be_anyones_and_is_lifted_by_its_key():
    desk = Desk({"10.0.0.1_6443": "{oops", "10.0.0.1_64430": "{oops"})
    with pytest.raises(Refused, match="use --all"):
        desk.give(UndrainChange(SERVER, "ben"))
    desk.give(UndrainChange(SERVER))
    assert list(desk.document["data"]) == ["10.0.0.1_64430"]


def test_the_deadline_shown_is_the_one_that_the_nodes_keep(desk):
    desk.now += 4
    desk.give(UndrainChange(SERVER, "ana"))
    assert "within 6 s" in desk.give(DrainChange(SERVER, 600, holder="job")).review.effect
    assert countdown(desk.fleet(), A) == "deadline in 6 s"
    desk.give(DrainChange(SERVER, 2, holder="job"))
    assert countdown(desk.fleet(), A) == "deadline in 2 s"


def test_an_undrain_of_what_is_not_drained_is_no_order_and_a_typo_is_refused():
    desk = Desk()
    desk.give(UndrainChange(SERVER))
    assert (desk.fleet().orders.undrain, desk.fleet().records.history) == (None, ())
    typo = parse_address("10.0.0.11:6443")
    with pytest.raises(NotFound, match="no node knows it"):
        desk.give(UndrainChange(typo))
    # As for a server that has been retired, when its script is run twice.
    for change in (DrainChange(typo), UndrainChange(typo), UndrainChange(typo)):
        desk.give(change, force=True)


def test_the_history_keeps_the_last_hundred_orders_within_the_limit_of_annotations():
    desk = Desk()
    for number in range(60):
        desk.give(DrainChange(SERVER, reason="\U0001f527" * 500, holder="h"), f"user-{number}")
        desk.give(UndrainChange(SERVER))
    history = desk.fleet().records.history
    assert len({entry.stamp for entry in history}) == 100 and history[0].by == "user-10"
    assert len(desk.document["metadata"]["annotations"][HISTORY].encode()) < 100_000


def test_a_spoilt_history_is_a_warning_and_stops_no_order(desk):
    desk.document["metadata"]["annotations"][HISTORY] = "[{"
    assert "not understood" in desk.give(FailbackChange()).review.cautions[-1]
    assert [entry.kind for entry in desk.fleet().records.history] == ["drain", "drain", "failback"]


def test_after_a_restore_a_stamp_is_above_what_most_nodes_have_heard():
    desk = Desk(
        nodes=[
            node(name, home=A, newest_heard=n) for name, n in (("a", 10**13), ("b", 10**13), ("c", 10**14))
        ]
    )
    desk.give(FailbackChange())
    assert desk.document["metadata"]["annotations"][STAMP] == str(10**13 + 1)


def test_a_write_whose_answer_was_lost_is_not_made_twice(desk):
    desk.loses_an_answer = True
    desk.give(UndrainChange(SERVER, "job"))
    assert holders(desk) == ["ana"]


def three(*odd):
    return fleet_of(*odd, *(node(f"n{n}") for n in range(3 - len(odd))))


def seeing(count, server, **fields):
    return [node(f"x{n}", good(A), good(B), server, **fields) for n in range(count)]


DROPPED = ServerReport(C, "STANDBY", listed=False, failing=True)


@pytest.mark.parametrize(
    ("fleet", "why"),
    [
        (three(*seeing(2, failing(C))), "failing"),
        (three(*seeing(3, missing(C))), "missing"),
        (fleet_of(node("n"), unselected=seeing(2, failing(C))), "failing"),
    ],
)
def test_a_server_that_is_down_counts_against_the_budget(fleet, why):
    with pytest.raises(OverBudget, match=rf"{C} \({why}\)"):
        review(DrainChange(SERVER, max_unavailable=1), fleet)
    assert not review(DrainChange(SERVER, max_unavailable=2), fleet).warnings
    assert not review(DrainChange(parse_address(C), max_unavailable=1), fleet).objections
    (objection,) = review(DrainChange(SERVER), fleet).objections
    assert objection.startswith("the budget is 1") and f"{C} ({why})" in objection


@pytest.mark.parametrize(("servers", "spared"), [(2, 1), (3, 1), (4, 1), (5, 2), (6, 2), (7, 3)])
@pytest.mark.parametrize("down", [failing, missing])
def test_the_usual_budget_is_what_a_quorum_can_spare(servers, spared, down):
    addresses = [f"10.0.0.{n + 1}:6443" for n in range(servers)]

    def objections(count):
        seen = [*map(good, addresses[: servers - count]), *map(down, addresses[servers - count :])]
        return " ".join(review(DrainChange(SERVER), fleet_of(node("n", *seen))).objections)

    assert not objections(spared - 1) and f"the budget is {spared}" in objections(spared)


def test_force_overrides_only_the_usual_budget_and_marks_the_drain():
    desk = Desk(nodes=seeing(2, failing(C)))
    with pytest.raises(OverBudget):
        desk.give(DrainChange(SERVER, max_unavailable=1), force=True)
    with pytest.raises(Objected, match="the budget is 1"):
        desk.give(DrainChange(SERVER))
    desk.give(DrainChange(SERVER, holder="ana"), force=True)
    desk.give(DrainChange(SERVER, holder="ben", max_unavailable=2))
    assert {o.holder: o.forced for o in desk.fleet().orders.drains.values()} == {"ana": True, "ben": False}


@pytest.mark.parametrize(
    "fleet",
    [
        three(*seeing(1, failing(C))),
        three(*seeing(3, DROPPED, discovers=True)),
        three(node("wild", good(A), good(B), good(C), missing("made-up:1"))),
    ],
)
def test_what_one_node_claims_or_was_replaced_does_not(fleet):
    assert not review(DrainChange(SERVER, max_unavailable=1), fleet).consent


def test_a_budget_that_cannot_be_counted_is_not_taken_to_be_met():
    with pytest.raises(Objected, match="cannot count"):
        Desk(nodes=[Node("old")]).give(DrainChange(SERVER, max_unavailable=1))


def test_nodes_that_are_left_out_stop_no_drain_and_are_named():
    lonely = node("lonely", good(A))
    for fleet in (replace(three(lonely), tolerance=Tolerance(1)), replace(three(), ignored=(lonely,))):
        found = review(DrainChange(SERVER), fleet)
        assert not found.objections and "lonely" in " ".join(found.cautions)


def test_only_a_server_that_was_dropped_can_be_forgotten():
    desk = Desk(nodes=seeing(2, missing(C)))
    with pytest.raises(Refused, match="still listed"):
        desk.give(ForgetChange(SERVER))
    with pytest.raises(NotFound):
        desk.give(ForgetChange(parse_address("typo:1")))
    assert "for 2 nodes" in desk.give(ForgetChange(parse_address(C))).review.effect
    assert [order.server for order in desk.fleet().orders.forgets] == [C]
