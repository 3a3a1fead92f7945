"""The guards on an operator's changes, and their previews."""

from dataclasses import replace

import pytest

from lbservice.base.address import parse_address
from lbservice.base.errors import BadInput, NotFound, Refused
from lbservice.fleet.orders import DrainOrder, Orders
from lbservice.operator.changes import DrainChange, FailbackChange, UndrainChange
from lbservice.operator.giving import review
from lbservice.operator.nodes import Node
from lbservice.operator.servers import find_server
from tests.support.fleet import A, B, C, failing, fleet_of, good, node

SERVER = parse_address(A)
LONELY = node("lonely", good(A, 1), failing(B), failing(C))


def objections(fleet, server=A):
    return "; ".join(review(DrainChange(parse_address(server)), fleet).objections)


def test_a_safe_drain_says_what_it_closes_and_nothing_more():
    found = review(
        DrainChange(SERVER, 30), fleet_of(node("a", good(A, 2), good(B)), node("b", good(A), good(B, 5)))
    )
    assert found.effect == "Closes about 2 connections on 1 node within 30 s."
    assert not found.objections and not found.cautions


def test_a_drain_that_would_strand_nodes_names_them():
    assert objections(fleet_of(node("fine"), LONELY)).endswith("leave lonely with no good server")
    assert "lonely" in objections(fleet_of(node("fine"), unselected=(LONELY,)))
    assert not objections(fleet_of(node("fine"), replace(LONELY, ready=False)))


def test_a_drain_that_the_nodes_have_not_reported_yet_counts_too():
    pair = node("pair", good(A), good(B))
    assert "leave pair with no" in objections(fleet_of(pair, drains=[DrainOrder(parse_address(B))]))


def test_a_drain_may_be_repeated_unless_the_budget_has_been_spent_since():
    assert not objections(fleet_of(LONELY, node("x"), node("y"), drains=[DrainOrder(SERVER)]))
    assert "the budget is 1" in objections(fleet_of(LONELY, drains=[DrainOrder(SERVER)]))


def test_a_server_that_no_node_knows_is_refused_with_those_that_they_do():
    assert objections(fleet_of(node("n")), "cp1:6443").startswith("no node knows cp1:6443")
    assert B in objections(fleet_of(node("n")), "cp1:6443")
    partly = review(DrainChange(SERVER), fleet_of(node("n"), node("by-name", good("cp1:6443"))))
    assert not partly.objections and "unknown to by-name" in partly.cautions[0]


def test_the_endpoints_guard_a_fleet_that_does_not_report():
    assert "every API server" in objections(fleet_of(Node("old"), api_servers=(A,)))


@pytest.mark.parametrize(
    ("fleet", "cause"),
    [
        (fleet_of(unreadable="HTTP 403: nodes"), "HTTP 403: nodes"),
        (fleet_of(Node("old")), "no node has a current report"),
        (fleet_of(node("n"), Node("old")), "old"),
        (fleet_of(node("n"), node("stale", age=9999)), "stale"),
        (fleet_of(node("n"), api_servers=(), api_servers_error="HTTP 403: endpoints"), "HTTP 403: endpoints"),
    ],
)
def test_a_guard_that_cannot_be_checked_says_so(fleet, cause):
    (caution,) = review(DrainChange(SERVER), fleet).cautions
    assert caution.startswith("cannot check") and caution.endswith(cause)


def test_a_config_map_that_nobody_follows_is_refused():
    missing = replace(fleet_of(Node("old"), orders=Orders()), config_map="kube-system/typo")
    for fleet in (missing, fleet_of(Node("n", follows_other="other/map"))):
        assert "ConfigMap" in objections(fleet)
        for change in (UndrainChange(SERVER), FailbackChange()):
            with pytest.raises(Refused, match="ConfigMap"):
                review(change, fleet)
    usual = review(DrainChange(SERVER), fleet_of(node("n"), orders=Orders()))
    assert not usual.objections and "is new" in usual.cautions[0]


def test_an_undrain_of_the_wrong_server_names_the_drains_that_stay():
    (caution,) = review(
        UndrainChange(parse_address(B)), fleet_of(node("n"), drains=[DrainOrder(SERVER)])
    ).cautions
    assert "was not drained" in caution and caution.endswith(A)


def test_a_failback_shows_the_spread_that_it_leads_to():
    fleet = fleet_of(node("a", home=A), node("b", home=B), node("c", home=B), node("lost", failing(A)))
    found = review(FailbackChange(over=120), fleet)
    assert found.effect == f"Moves 2 nodes over 2 min, which leaves 1 on {A}, 2 on {B}."
    assert found.cautions[0].endswith("lost")


@pytest.mark.parametrize("fleet", [fleet_of(node("n", failing(A))), fleet_of(drains=[DrainOrder(SERVER)])])
def test_a_failback_to_a_server_that_is_not_good_is_refused(fleet):
    with pytest.raises(Refused, match=A):
        review(FailbackChange(SERVER), fleet)


def test_a_host_that_is_unique_needs_no_port():
    fleet = fleet_of(node("n", good(A), good(B), good("10.0.0.2:443")))
    assert find_server(fleet, "10.0.0.1") == SERVER
    with pytest.raises(BadInput, match="give its port"):
        find_server(fleet, "10.0.0.2")
    with pytest.raises(NotFound):
        find_server(fleet, "cp1")
