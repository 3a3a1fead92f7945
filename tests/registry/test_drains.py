"""A drain that was not forced is set aside while it would leave no good server."""

import pytest

from lbservice.registry import Kind, Rules
from tests.support.world import A, B, D, Mode, World, busy


def drained_of_two(timeout, **options):
    world, serving = busy(listed=[A, B], rules=options.pop("rules", None))
    (other,) = {A, B} - {serving}
    world.drain(serving, timeout, **options)
    return world, serving, other


def test_a_local_drain_under_way_keeps_its_clients_when_the_others_die():
    world, serving, other = drained_of_two(10)
    world.set_mode(Mode.DEAD, other)
    assert world.run(60).add_clients()[0].server == serving
    assert (world.load(serving), world.closings, world.refusals) == (9, [], [])
    assert [event.reason for event in world.said(Kind.UNDRAIN)] == ["drain set aside"]

    world.set_mode(Mode.UP, other)
    assert world.time_until(lambda: not world.load(serving)) < 3
    assert world.said(Kind.DRAIN)[-1].reason == "drain in force"


def test_the_client_that_finds_the_last_other_server_dead_is_not_refused():
    world, serving, other = drained_of_two(0)
    world.run(1).set_mode(Mode.DEAD, other)
    assert world.run(1).load(serving) == 8 and not world.refusals


@pytest.mark.parametrize("options", [{"force": True}, {"rules": Rules(strict=True)}])
def test_a_forced_drain_and_a_strict_pools_are_kept(options):
    world, serving, other = drained_of_two(10, **options)
    world.set_mode(Mode.DEAD, other)
    assert world.run(12).load(serving) == 0 and world.refusals


def test_a_strict_pool_keeps_a_fleet_drain_too():
    world, serving = busy(listed=[A, B], rules=Rules(strict=True))
    world.registry.set_fleet_drains({serving: world.new_drain(5, fleet=True)}, world.clock.now)
    world.set_mode(Mode.DEAD, *({A, B} - {serving}))
    assert world.run(6).load(serving) == 0


def test_a_drain_that_a_standby_allowed_holds_until_the_standby_fails():
    world, _ = busy(listed=[A], default=D)
    world.drain(A)
    assert world.run(30).load(D) == 8
    world.set_mode(Mode.DEAD, D)
    assert world.run(3).load(A) == 8
    world.set_mode(Mode.UP, D)
    assert world.run(5).load(D) == 8


def test_a_saved_drain_holds_while_the_first_checks_are_under_way():
    world = World(listed=[])
    world.registry.restore_drains({A: world.new_drain()}, {}, world.clock.now)
    world.set_members([A, B])
    assert world.registry.dial_order() == [B]
    assert not world.run(5).said(Kind.UNDRAIN)


def test_the_fleets_drain_gives_way_before_this_nodes_own():
    world, serving, other = drained_of_two(0)
    world.registry.set_fleet_drains({other: world.new_drain(fleet=True)}, world.clock.now)
    assert (world.run(5).load(other), world.load(serving)) == (8, 0)


def test_a_handover_keeps_a_drain_set_aside():
    world, serving, other = drained_of_two(5)
    world.set_mode(Mode.DEAD, other)
    world.run(10).hand_over()
    assert world.run(10).load(serving) == 8
    assert not world.closings and len(world.said(Kind.UNDRAIN)) == 1
