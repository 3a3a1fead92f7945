"""When connections are closed, as a client sees it: default timing, on a fake clock."""

from itertools import pairwise

import pytest

from lbservice.base.errors import NotFound, Refused
from lbservice.registry import ACTIVE, FAILED, HEALTHY, Policy, Rules
from tests.support.world import A, B, C, D, Mode, World, busy, every_phase


@every_phase
@pytest.mark.parametrize(("mode", "limit"), [(Mode.HUNG, 3), (Mode.VANISHED, 3), (Mode.NOT_READY, 5)])
def test_clients_are_freed_in_time(seed, mode, limit):
    world, serving = busy(seed=seed)
    world.set_mode(mode, serving)
    assert world.time_until(lambda: not world.load(serving)) <= limit
    assert world.run(30).closings == [(serving, "failure", 8)]


@every_phase
def test_new_connections_succeed_quickly_when_the_host_vanishes(seed):
    world, serving = busy(seed=seed)
    world.set_mode(Mode.VANISHED, serving)
    newcomers = [world.run(0.1).add_clients(retry=None)[0] for _ in range(60)]
    world.run(1)
    assert max(client.waited for client in newcomers) <= 0.5
    assert not world.refusals


@every_phase
def test_an_announced_shutdown_gets_no_new_connection_and_cuts_none(seed):
    world, serving = busy(seed=seed)
    world.set_mode(Mode.SHUTTING_DOWN, serving)
    assert world.run(1.5).add_clients()[0].server != serving
    world.run(10).set_mode(Mode.NOT_LISTENING, serving)
    assert not world.run(48).closings
    assert world.run(2).closings == [(serving, "failure", 8)]


def test_a_server_that_hangs_after_announcing_loses_its_grace():
    world, serving = busy()
    world.set_mode(Mode.SHUTTING_DOWN, serving)
    world.run(3).set_mode(Mode.HUNG, serving)
    assert world.time_until(lambda: not world.load(serving)) <= 4.5


@every_phase
def test_a_server_that_stops_listening_may_finish_its_requests(seed):
    world, serving = busy(seed=seed)
    world.set_mode(Mode.NOT_LISTENING, serving)
    assert world.add_clients() and world.run(0.1).clients[-1].server not in (None, serving)
    assert 9.8 <= world.time_until(lambda: not world.load(serving)) <= 10.1


@every_phase
def test_slow_checks_cut_nothing_while_the_server_answers(seed):
    world, serving = busy(seed=seed)
    world.set_mode(Mode.OVERLOADED, serving)
    world.run(6).set_mode(Mode.UP, serving)
    assert FAILED in world.path_of(serving)
    assert not world.run(60).closings


def test_a_slow_server_is_left_after_ten_seconds():
    world, serving = busy()
    world.set_mode(Mode.OVERLOADED, serving)
    world.time_until(lambda: world.state(serving) is FAILED)
    assert world.time_until(lambda: not world.load(serving)) == pytest.approx(10, abs=0.05)


def test_checks_without_credentials_still_see_a_hang():
    world = World()
    world.set_mode(Mode.UNAUTHORIZED, A, B, C)
    serving = world.run(3).add_clients()[0].server
    assert "lacks credentials" in world.registry.servers[serving].check_warning
    world.set_mode(Mode.HUNG, serving)
    assert world.time_until(lambda: not world.load(serving)) <= 4.5


@pytest.mark.parametrize("default_mode", [None, Mode.NOT_READY, Mode.UNAUTHORIZED, Mode.DEAD])
def test_the_only_server_keeps_its_clients_whatever_its_checks_say(default_mode):
    world, _ = busy(64, listed=[A], default=default_mode and D)
    world.set_mode(default_mode or Mode.DEAD, D)
    world.set_mode(Mode.OVERLOADED, A)
    world.run(300).add_clients(10)
    assert (world.state(A), world.load(A), world.closings, world.refusals) == (FAILED, 74, [], [])


@every_phase
@pytest.mark.parametrize("outage", [Mode.DEAD, Mode.VANISHED])
@pytest.mark.parametrize("default_mode", [Mode.UP, Mode.NOT_READY])
def test_clients_leave_the_default_within_three_seconds_of_a_return(seed, outage, default_mode):
    world = World(default=D, seed=seed)
    world.set_mode(outage, A, B, C)
    world.set_mode(default_mode, D)
    world.run(10).add_clients(8)
    assert world.run(10 + seed * 0.137).load(D) == 8
    world.set_mode(Mode.UP, B)
    assert world.time_until(lambda: not world.load(D)) <= 3
    assert world.run(1).load(B) == 8


@every_phase
@pytest.mark.parametrize("mode", [Mode.NOT_READY, Mode.HUNG])
@pytest.mark.parametrize("seconds", [1.7, 2.2, 3.6, 4.2, 20])
def test_servers_that_stumble_and_recover_together_move_nobody(seed, mode, seconds):
    world, _ = busy(seed=seed)
    world.set_mode(mode, A, B, C)
    world.run(seconds).set_mode(Mode.UP, A, B, C)
    assert not world.run(30).closings


def test_one_refused_dial_moves_nobody():
    world, serving = busy()
    world.set_mode(Mode.NOT_LISTENING, serving)
    world.add_clients()
    world.set_mode(Mode.UP, serving)
    assert world.state(serving) is FAILED
    assert not world.run(30).closings


def test_a_removed_server_keeps_its_clients_for_the_drain_timeout():
    world, serving = busy()
    world.set_members({A, B, C} - {serving})
    assert not world.run(59.9).closings
    assert world.run(0.2).closings == [(serving, "removal", 8)]
    assert serving not in world.registry.servers


def test_a_removed_server_keeps_its_clients_until_another_is_good():
    world, _ = busy(listed=[A])
    world.set_mode(Mode.DEAD, B)
    world.set_members([B])
    assert not world.run(200).closings
    world.set_mode(Mode.UP, B)
    assert world.run(3).closings == [(A, "removal", 8)]


def test_a_server_that_comes_back_to_the_list_keeps_its_clients():
    world, _ = busy(listed=[A])
    world.set_members([B])
    world.run(30).set_members([A, B])
    assert not world.run(100).closings


def test_a_new_standby_tells_its_old_connections_from_its_new_ones():
    world, _ = busy(listed=[A], default=A)
    world.set_members([], default=A)
    world.add_clients(3)
    world.set_members([B], default=A)
    assert world.run(3).closings == [(A, "automatic failback", 3)]
    assert all(client.server == A for client in world.clients[:8])
    assert world.run(60).closings[1:] == [(A, "removal", 8)]


def test_a_drain_closes_at_its_deadline_which_only_comes_forward():
    world, serving = busy()
    world.drain(serving, 30)
    assert world.state(serving) is HEALTHY
    assert world.add_clients()[0].server != serving
    world.drain(serving, 10)
    world.drain(serving, 100)
    assert world.time_until(lambda: not world.load(serving)) == pytest.approx(10, abs=0.05)


def test_a_drain_spreads_its_closings_evenly_up_to_the_deadline():
    world, serving = busy(10)
    began = world.clock.now
    world.drain(serving, 30, over=10)
    times = [event.at - began for event in world.run(40).events if event.count]
    assert times == pytest.approx(range(21, 31))


def test_a_long_spread_writes_a_bounded_history():
    world, serving = busy(1000)
    world.drain(serving, 60, over=60)
    counts = [count for _, _, count in world.run(61).closings]
    assert sum(counts) == 1000 and len(counts) <= 62 and max(counts) <= 18


def test_a_drain_outlasts_leaving_the_list():
    world, serving = busy(listed=[A, B])
    world.drain(serving, force=True)
    world.set_members({A, B} - {serving})
    world.run(5).set_members([serving])
    world.run(5).add_clients(retry=None)
    assert world.load(serving) == 0 and world.refusals


def test_draining_the_last_working_server_needs_force():
    world, _ = busy(listed=[A, B])
    world.set_mode(Mode.DEAD, B)
    with pytest.raises(Refused, match="no working server"):
        world.run(5).drain(A)
    with pytest.raises(NotFound):
        world.drain(C)
    world.set_members([A, B], default=D)
    world.run(2).drain(A)
    world.drain(D, force=True)
    assert world.registry.drains.is_set_aside(A)
    world.drain(A, force=True)
    assert world.registry.dial_order() == [B]


def test_failback_moves_everyone_to_the_target():
    world, serving = busy()
    target = min({A, B, C} - {serving})
    world.failback(target)
    assert (world.run(1).load(target), world.state(target), world.state(serving)) == (8, ACTIVE, HEALTHY)
    world.failback()
    assert world.run(1).closings == [(serving, "forced failback", 8)]


def test_a_slow_failback_stops_when_its_target_goes_bad():
    world, serving = busy(10)
    target = min({A, B, C} - {serving})
    world.failback(target, over=100)
    world.run(25).set_mode(Mode.DEAD, target)
    assert sum(count for server, _, count in world.run(200).closings if server == serving) == 2
    with pytest.raises(Refused, match="is FAILED"):
        world.failback(target)


def test_failback_under_spread_closes_only_what_levels_the_load():
    world, _ = busy(10, listed=[A, B], rules=Rules(Policy.SPREAD))
    world.set_members([A, B, C])
    world.run(3).failback()
    assert sorted(world.run(1).load(server) for server in (A, B, C)) == [3, 3, 4]
    assert sum(count for _, _, count in world.closings) == 3


def fleet_drain(world, *servers, timeout=10.0, phase=1.0):
    drain = world.new_drain(timeout, timeout, fleet=True, phase=phase)
    world.registry.set_fleet_drains(dict.fromkeys(servers, drain), world.clock.now)


def test_nodes_with_one_connection_each_close_it_at_their_own_moment():
    times = []
    for phase in (0.1, 0.5, 0.9):
        world, serving = busy(1)
        fleet_drain(world, serving, phase=phase)
        times.append(world.time_until(lambda world=world: world.closings))
    assert [later - earlier for earlier, later in pairwise(times)] == pytest.approx([4, 4], abs=0.05)


def test_a_fleet_drain_is_set_aside_while_it_would_leave_no_good_server():
    world, serving = busy(listed=[A, B])
    (other,) = {A, B} - {serving}
    fleet_drain(world, serving)
    assert world.run(11).load(other) == 8
    world.set_mode(Mode.DEAD, other)
    assert world.run(3).load(serving) == 8
    assert world.registry.drains.is_set_aside(serving)
    world.run(60).set_mode(Mode.UP, other)
    assert 0 < world.run(8).load(serving) < 8
    assert world.run(6).load(other) == 8


def test_an_announced_shutdown_earns_no_grace_after_the_restart():
    world, serving = busy()
    world.set_mode(Mode.SHUTTING_DOWN, serving)
    world.run(3).set_mode(Mode.UP, serving)
    world.run(3).set_mode(Mode.NOT_READY, serving)
    assert world.time_until(lambda: not world.load(serving)) <= 5


@pytest.mark.parametrize("reason", ["drain", "removal"])
def test_a_connection_that_is_found_on_a_server_out_of_use_is_closed_with_the_others(reason):
    world, serving = busy(2, rules=Rules(drain_timeout=5))
    registry = world.registry
    world.drain(serving, 5) if reason == "drain" else world.set_members({A, B, C} - {serving})
    serial = registry.connection_found(serving, world.run(1).clock.now)
    (order,) = registry.advance(world.clock.now + 4.1, world.factory.last_byte)
    assert (order.reason, order.count, serial in order.serials) == (reason, 3, True)


@every_phase
def test_a_slow_server_that_once_refused_a_client_gets_the_default_s_clients_as_soon_as_it_is_good(seed):
    world, _ = busy(0, seed, listed=[A], default=D, rules=Rules(rise=1, fall=1))
    world.set_mode(Mode.DEAD, A)
    world.add_clients()
    world.run(2).set_mode(Mode.SLOW_CHECKS, A)
    assert world.run(8).load(D) == 1
    world.set_mode(Mode.UP, A)
    world.time_until(lambda: world.registry.good)
    assert not world.run(0.1).load(D)
