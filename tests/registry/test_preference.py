"""``prefer``, ``return_after`` and ``strict``, on a fake clock."""

from ipaddress import ip_network

import pytest

from lbservice.base.address import Address
from lbservice.registry import Policy, Rules, Status
from tests.support.world import HELLO, A, B, C, D, Mode, World, busy, every_phase

B_THEN_C = ((B,), (C.host,))


@every_phase
@pytest.mark.parametrize("policy", Policy)
def test_new_connections_go_to_the_best_match_that_is_good(seed, policy):
    world, serving = busy(seed=seed, rules=Rules(policy, prefer=B_THEN_C))
    assert world.load(B) == 8
    world.set_mode(Mode.NOT_READY, B)
    assert world.run(5).load(C) == 8
    world.set_mode(Mode.UP, B)
    assert world.run(3).add_clients()[0].server == serving == B
    assert world.run(600).load(C) == 8


def test_networks_match_and_equal_matches_share_under_spread():
    near, nearer, far = (Address(ip, 1) for ip in ("10.0.1.1", "10.0.1.2", "10.0.2.1"))
    world, _ = busy(
        listed=[far, near, nearer], rules=Rules(Policy.SPREAD, prefer=((ip_network("10.0.1.0/24"),),))
    )
    assert [world.load(server) for server in (near, nearer, far)] == [4, 4, 0]


def displaced(**rules):
    world, _ = busy(10, rules=Rules(**rules))
    world.set_mode(Mode.DEAD, B)
    world.run(5).set_mode(Mode.UP, B)
    world.time_until(lambda: world.registry.servers[B].good)
    return world


def test_connections_return_after_that_long_and_over_as_long_again():
    world = displaced(prefer=B_THEN_C, return_after=20)
    assert [world.run(seconds).load(B) for seconds in (19.9, 10.3, 10.3)] == [0, 5, 10]
    assert {(server, reason) for server, reason, _ in world.closings} == {(C, "preference")}


def test_a_return_stops_when_its_target_fails():
    world = displaced(prefer=B_THEN_C, return_after=20)
    world.run(25).set_mode(Mode.DEAD, B)
    assert sum(count for server, _, count in world.run(100).closings if server == C) <= 4


def test_under_spread_it_levels_the_load_once():
    world = displaced(policy=Policy.SPREAD, return_after=20)
    assert sorted(world.run(41).load(server) for server in (A, B, C)) == [3, 3, 4]
    assert sum(count for _, _, count in world.run(600).closings) == 3


def test_an_operators_failback_outranks_preference_until_the_next():
    world, _ = busy(rules=Rules(prefer=B_THEN_C, return_after=5))
    world.failback(A)
    assert world.run(60).load(A) == 8
    world.failback()
    assert world.run(1).load(B) == 8


def test_home_is_by_preference_and_then_by_hash_whatever_has_happened():
    world, serving = busy()
    world.failback(min({A, B, C} - {serving}))
    assert world.run(1).registry.home() == min(world.registry.good, key=lambda s: s.tiebreak).address
    assert busy(rules=Rules(prefer=B_THEN_C))[0].registry.home() == B


@pytest.mark.parametrize("mode", [Mode.NOT_READY, Mode.SHUTTING_DOWN, Mode.OVERLOADED, Mode.UNAUTHORIZED])
@pytest.mark.parametrize("says", [b"x", HELLO])
def test_a_strict_pool_refuses_rather_than_use_a_wrong_server(mode, says):
    world = World([A, B], default=D, rules=Rules(strict=True))
    world.set_mode(Mode.NOT_READY, B)
    world.run(5).add_clients(4, says=says)
    world.run(1).set_mode(mode, A)
    assert world.time_until(lambda: not world.streams) < 3 and world.closings == [(A, "failure", 4)]
    assert not world.run(30).streams and world.refusals and world.registry.status is Status.DOWN
    world.set_mode(Mode.UP, B)
    assert world.run(3).load(B) == 4
