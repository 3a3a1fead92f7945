"""States and dial order, with facts fed straight to the registry."""

from collections import Counter

import pytest

from lbservice.base.outcome import Fault, Finding, Outcome
from lbservice.registry import (
    ACTIVE,
    FAILED,
    HEALTHY,
    PREFERRED,
    RECOVERING,
    STANDBY,
    UNCHECKED,
    Policy,
    Registry,
    Rules,
    Status,
    order,
)
from tests.support.world import A, B, C, D

PASS, ERROR, SHUTDOWN, DENIED = Outcome.PASSED, Outcome.ERROR, Outcome.SHUTDOWN, Outcome.UNAUTHORIZED


class Pool:
    def __init__(self, listed=(A, B), default=None, node="node", **rules):
        self.now = 0.0
        self.registry = Registry(Rules(**rules), node, 0, lambda event: None, lambda: None)
        self.set(listed, default)

    def tick(self, seconds=0.1):
        self.now += seconds
        return self.now

    def set(self, listed, default=None, kept=()):
        self.registry.set_members(list(listed), default, kept, self.tick(), "test")

    def check(self, server, *outcomes):
        for outcome in outcomes:
            self.registry.check_finished(server, Finding(outcome, "test"), self.tick(), self.tick())
        return self

    def good(self, *servers):
        for server in servers:
            self.check(server, PASS, PASS)
        return self

    def connect(self, server=None):
        server = server or self.registry.first_choice()
        return server, self.registry.dial_won(server, self.registry.dial_started(server), self.tick())

    def fail_dial(self, server, outcome=Outcome.REFUSED, began=None):
        self.registry.dial_started(server)
        self.registry.dial_failed(server, Fault(outcome, "test"), began or self.tick(), self.tick())

    def advance(self, seconds):
        self.registry.advance(self.tick(seconds), lambda server: 0)

    @property
    def states(self):
        return {address: server.state for address, server in self.registry.servers.items()}


@pytest.mark.parametrize(
    ("outcomes", "state"),
    [
        ([], UNCHECKED),
        ([PASS], RECOVERING),
        ([PASS, PASS], PREFERRED),
        ([PASS, ERROR, PASS], RECOVERING),
        ([DENIED, DENIED], PREFERRED),
        ([PASS, PASS, ERROR, ERROR], PREFERRED),
        ([PASS, PASS, ERROR, ERROR, PASS, ERROR, ERROR], PREFERRED),
        ([PASS, PASS, ERROR, Outcome.TIMEOUT, Outcome.REFUSED], FAILED),
        ([PASS, PASS, SHUTDOWN], FAILED),
        ([ERROR, ERROR, ERROR, PASS], RECOVERING),
        ([PASS, PASS, Outcome.LOCAL, Outcome.LOCAL, Outcome.LOCAL], PREFERRED),
        ([PASS, Outcome.LOCAL, PASS], PREFERRED),
    ],
)
def test_checks_move_a_listed_server(outcomes, state):
    assert Pool([A]).check(A, *outcomes).states == {A: state}


def test_preferred_becomes_healthy_after_a_minute():
    pool = Pool([A]).good(A)
    pool.advance(59)
    assert (pool.states, pool.registry.next_deadline()) == ({A: PREFERRED}, pytest.approx(pool.now + 1))
    pool.advance(1.01)
    assert (pool.states, pool.registry.next_deadline()) == ({A: HEALTHY}, None)


@pytest.mark.parametrize(("policy", "second"), [(Policy.FAILOVER, PREFERRED), (Policy.SPREAD, ACTIVE)])
def test_carrying_a_connection_makes_a_server_active(policy, second):
    pool = Pool(policy=policy).good(A, B)
    pool.connect(A)
    pool.connect(B)
    assert pool.states == {A: ACTIVE, B: second}


def test_a_successful_dial_never_outweighs_failed_checks():
    pool = Pool([A]).check(A, ERROR, ERROR, ERROR)
    pool.connect()
    assert pool.states == {A: FAILED}


def test_a_failed_dial_voids_a_check_begun_before_it():
    pool = Pool([A]).good(A)
    began = pool.tick()
    pool.fail_dial(A)
    pool.registry.check_finished(A, Finding(PASS, ""), began, pool.tick())
    assert pool.states == {A: FAILED}
    assert pool.check(A, PASS).states == {A: RECOVERING}


def test_a_dial_from_before_the_recovery_does_not_undo_it():
    pool = Pool([A]).check(A, ERROR, ERROR, ERROR)
    began = pool.tick()
    pool.good(A).fail_dial(A, Outcome.TIMEOUT, began)
    assert pool.states == {A: HEALTHY}


def test_a_local_dial_error_is_not_the_servers_fault():
    pool = Pool([A]).good(A)
    pool.fail_dial(A, Outcome.LOCAL)
    assert pool.states == {A: PREFERRED}


def test_a_standby_keeps_its_state_until_it_joins_the_list():
    pool = Pool([], default=A).check(A, PASS, PASS, ERROR, ERROR, ERROR, PASS, PASS)
    assert pool.states == {A: STANDBY}
    pool.set([A], default=A)
    assert pool.states == {A: UNCHECKED}
    assert pool.check(A, PASS).states == {A: RECOVERING}
    pool.set([], default=A)
    assert pool.states == {A: STANDBY}


def test_a_removed_server_is_never_dialled_and_is_forgotten_once_empty():
    pool = Pool().good(A, B)
    _, serial = pool.connect(A)
    pool.set([B])
    pool.advance(1)
    assert (pool.states, pool.registry.dial_order()) == ({A: HEALTHY, B: PREFERRED}, [B])
    pool.registry.connection_closed(A, serial)
    pool.advance(0)
    assert pool.states == {B: PREFERRED}


@pytest.mark.parametrize(("outcome", "expected"), [(PASS, [D, A]), (ERROR, [A, D]), (DENIED, [A, D])])
def test_a_standby_whose_last_check_failed_comes_after_failed_servers(outcome, expected):
    pool = Pool([A], default=D).check(A, ERROR, ERROR, ERROR).check(D, outcome)
    assert pool.registry.dial_order() == expected


def test_servers_are_tried_in_the_order_of_their_states():
    pool = Pool([A, B, C, D]).check(A, SHUTDOWN).check(C, PASS).good(D)
    assert pool.registry.dial_order() == [D, C, B, A]


def test_failed_servers_take_turns():
    pool = Pool([A, B, C]).check(A, SHUTDOWN).check(B, SHUTDOWN).check(C, SHUTDOWN)
    assert Counter(pool.connect()[0] for _ in range(6)) == {A: 2, B: 2, C: 2}


def test_a_tie_goes_to_the_server_with_more_connections():
    for server in (A, B):
        pool = Pool()
        pool.connect(server)
        assert pool.registry.first_choice() == server


def test_a_fleet_does_not_pile_onto_one_server():
    choices = Counter(
        Pool([A, B, C], node=f"node{n}").good(A, B, C).registry.first_choice() for n in range(300)
    )
    assert min(choices[server] for server in (A, B, C)) > 70


def test_spread_counts_dials_in_flight_and_refills_after_closings():
    pool = Pool([A, B, C], policy=Policy.SPREAD).good(A, B, C)
    pool.registry.dial_started(A)
    opened = [pool.connect() for _ in range(5)]
    assert Counter(server for server, _ in opened) == {A: 1, B: 2, C: 2}
    for server, serial in opened:
        if server == C:
            pool.registry.connection_closed(server, serial)
    assert [pool.connect()[0] for _ in range(2)] == [C, C]


def test_under_spread_a_servers_first_connection_costs_no_review_of_the_others(monkeypatch):
    pool = Pool([A, B, C], policy=Policy.SPREAD).good(A, B, C)
    monkeypatch.setattr(order, "line_up", lambda *_: pytest.fail("every server was reviewed"))
    assert {pool.connect()[0] for _ in range(3)} == {A, B, C}
    assert {server.state for server in pool.registry.servers.values()} == {ACTIVE}


def test_our_own_address_is_never_dialled_or_good():
    pool = Pool([A]).check(A, Outcome.OWN_ADDRESS)
    assert (pool.registry.dial_order(), pool.registry.status) == ([], Status.DOWN)


def test_a_timeout_leaves_the_warning_of_the_last_answer():
    pool = Pool([A]).check(A, DENIED, Outcome.TIMEOUT)
    assert "lacks credentials" in pool.registry.servers[A].check_warning


def test_a_pool_with_only_a_default_is_ok_while_that_passes():
    pool = Pool([], default=D).good(D)
    assert (pool.registry.status, pool.check(D, ERROR).registry.status) == (Status.OK, Status.FALLBACK)


def test_status_follows_the_good_servers():
    pool = Pool(default=D)
    seen = [pool.registry.status, pool.good(A).registry.status, pool.good(B).registry.status]
    pool.set([])
    assert [*seen, pool.registry.status] == [Status.FALLBACK, Status.DEGRADED, Status.OK, Status.DOWN]


@pytest.mark.parametrize(("restarted", "steady"), [(A, B), (B, A)])
def test_a_server_that_has_just_started_goes_before_a_healthy_one(restarted, steady):
    pool = Pool().good(A, B)
    pool.advance(61)
    assert pool.check(restarted, SHUTDOWN).good(restarted).registry.dial_order() == [restarted, steady]


@pytest.mark.parametrize(("rival", "may_join"), [("a standby", False), ("slow", False), ("failing", True)])
def test_a_failing_server_joins_no_race_whose_win_would_be_closed_at_once(rival, may_join):
    pool = Pool([A] if rival == "a standby" else [A, B], default=B).check(A, SHUTDOWN)
    began = pool.tick()
    pool.check(B, *([PASS] if rival == "a standby" else [Outcome.TIMEOUT] * 3))
    if rival == "slow":
        pool.registry.check_finished(B, Finding(PASS, ""), began + 0.15, pool.tick(), is_overdue=True)
    assert pool.registry.may_join_race(A, [B]) is may_join


def test_a_dial_to_a_server_that_has_become_a_standby_meanwhile_is_not_used():
    pool = Pool(default=A).good(A, B)
    ticket = pool.registry.dial_started(A)
    pool.set([B], default=A)
    assert pool.registry.dial_won(A, ticket, pool.tick()) is None
