"""A planned closing waits for a quiet moment."""

import math

import pytest

from lbservice.registry import Kind, Rules, Wait, is_quiet
from tests.support.world import A, B, C, D, Mode, busy, every_phase

NEVER = math.inf


@pytest.mark.parametrize(
    ("client_ago", "server_ago", "quiet"),
    [
        pytest.param(NEVER, NEVER, True, id="nothing was ever sent"),
        pytest.param(1.0, 0.9, True, id="answered, and silent since"),
        pytest.param(0.02, 0.01, False, id="answered this instant, and may write again"),
        pytest.param(0.01, 0.01, False, id="both at once"),
        pytest.param(3.0, 3.001, False, id="wrote as soon as it was answered, and the answer is slow"),
        pytest.param(20.0, 40.0, False, id="a very slow answer"),
        pytest.param(20.0, NEVER, False, id="a very slow first answer"),
        pytest.param(70.0, 90.0, True, id="bytes that needed no answer"),
        pytest.param(12.0, 12.001, True, id="acknowledged an answer or a ping"),
        pytest.param(2.0, 0.2, False, id="an answer that comes in parts"),
        pytest.param(60.0, 0.05, True, id="a watch, between its events"),
        pytest.param(60.0, 0.001, False, id="a long download"),
        pytest.param(60.0, -math.inf, False, id="an answer that its client has yet to take"),
    ],
)
def test_what_the_timing_shows(client_ago, server_ago, quiet):
    assert is_quiet(100 - client_ago, 100 - server_ago, 100, Rules().long_pause) is quiet


def drain():
    world, serving = busy()
    return world, serving, lambda: world.drain(serving)


def failback():
    world, serving = busy()
    return world, serving, lambda: world.failback(min({A, B, C} - {serving}))


def removal():
    world, serving = busy(rules=Rules(drain_timeout=0))
    return world, serving, lambda: world.set_members({A, B, C} - {serving})


def automatic_failback():
    world, _ = busy(listed=[], default=D)
    return world, D, lambda: world.set_members([A], default=D)


def return_after():
    world, _ = busy(listed=[B], rules=Rules(prefer=((A,),), return_after=0.1))
    return world, B, lambda: world.set_members([A, B])


@pytest.mark.parametrize("scene", [drain, failback, removal, automatic_failback, return_after])
def test_a_busy_connection_is_closed_when_it_falls_quiet_or_five_seconds_late(scene):
    world, serving, order = scene()
    pauses, never_pauses = world.clients[:2]
    pauses.is_busy = never_pauses.is_busy = True
    order()
    world.time_until(lambda: world.load(serving) == 2)
    assert world.run(2).load(serving) == 2
    pauses.is_busy = False
    assert world.run(0.11).load(serving) == 1 and never_pauses.server == serving
    assert world.time_until(lambda: not world.load(serving)) == pytest.approx(2.89, abs=0.05)
    assert world.said(Kind.CLOSED)[-1].detail.endswith("no quiet moment came")


def test_a_spread_drain_of_busy_connections_keeps_its_pace():
    world, serving = busy(10)
    world.is_busy, began = True, world.clock.now
    world.drain(serving, 10, over=10)
    times = [event.at - began for event in world.run(20).events if event.count]
    assert times == pytest.approx(range(6, 16), abs=0.06)


def ask_ten_times_a_second(world):
    for client in world.clients:
        client.pauses_for = 0.1


@pytest.mark.parametrize(("over", "first", "last"), [(0, 3, 3), (6, 3.6, 6.3), (20, 5, 20), (60, 9, 60)])
def test_a_spread_drain_makes_up_for_its_wait_if_the_clients_pause_briefly(over, first, last):
    world, serving = busy(10)
    ask_ten_times_a_second(world)
    began = world.clock.now
    world.drain(serving, over, over=over)
    closings = world.run(over + 10).said(Kind.CLOSED)
    assert [closings[0].at - began, closings[-1].at - began] == pytest.approx([first, last], abs=0.11)
    assert len(closings) == (10 if over else 1) and not world.load(serving)
    assert not any("no quiet moment" in event.detail for event in closings)


@every_phase
def test_clients_that_pause_briefly_leave_the_default_within_three_seconds(seed):
    world, _ = busy(0, seed, listed=[A], default=D)
    world.set_mode(Mode.DEAD, A)
    world.run(5).add_clients(8)
    ask_ten_times_a_second(world)
    assert world.run(5).load(D) == 8
    world.set_mode(Mode.UP, A)
    assert world.time_until(lambda: not world.load(D)) < 3
    assert "no quiet moment" not in world.said(Kind.CLOSED)[-1].detail


def test_a_removal_that_waited_for_a_good_server_still_waits_for_quiet():
    world, _ = busy(listed=[A])
    world.is_busy = True
    world.set_mode(Mode.DEAD, B)
    world.set_members([B])
    world.run(100).set_mode(Mode.UP, B)
    world.time_until(lambda: world.registry.good)
    assert world.time_until(lambda: not world.load(A)) == pytest.approx(5, abs=0.06)


def test_a_failure_waits_for_no_quiet_moment():
    world, serving = busy()
    world.is_busy = True
    world.drain(serving)
    world.set_mode(Mode.HUNG, serving)
    assert world.time_until(lambda: not world.load(serving)) < 3


def test_a_handover_does_not_begin_the_wait_again():
    world, serving = busy()
    world.is_busy = True
    world.drain(serving)
    world.run(3).hand_over()
    assert world.time_until(lambda: not world.load(serving)) == pytest.approx(2, abs=0.06)


@pytest.mark.parametrize("fleet_drains", [(True, False), (False, True)], ids=["lifted", "given"])
def test_nor_does_a_fleet_drain_that_comes_or_goes(fleet_drains):
    world, serving = busy()
    world.is_busy, overdue = True, world.new_drain(-1, fleet=True)
    world.drain(serving, 1)
    for is_drained in fleet_drains:
        world.registry.set_fleet_drains({serving: overdue} if is_drained else {}, world.clock.now)
        assert world.load(serving) == 8
        world.run(3.03)
    assert not world.load(serving)


def waits(world, address):
    fates = world.registry.fates(world.registry.servers[address], 0, world.clock.now)
    return [(fate.wait, fate.count) for fate in fates]


def test_a_drain_can_leave_a_connection_that_is_never_quiet():
    world, serving = busy()
    world.clients[0].is_busy = True
    drain = world.new_drain(2, 2, fleet=True, leave_busy=True)
    world.registry.set_fleet_drains({serving: drain}, world.clock.now)
    assert waits(world.run(6.9), serving) == [(Wait.QUIET_OR_LEFT, 1)]
    assert waits(world.run(0.2), serving) == [(Wait.LEFT, 1)]
    world.hand_over()
    assert waits(world.run(600), serving) == [(Wait.LEFT, 1)]

    world.drain(serving, 30)
    assert world.run(6).load(serving) == 0


def test_a_failback_can_leave_one_too():
    world, serving = busy()
    world.clients[0].is_busy = True
    world.registry.failback(min({A, B, C} - {serving}), 0, world.clock.now, "test", leave_busy=True)
    assert waits(world.run(600), serving) == [(Wait.LEFT, 1)]
