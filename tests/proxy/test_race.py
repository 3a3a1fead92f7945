"""The racing dialer and the factory's bookkeeping, on a fake clock."""

import sys

import pytest

from lbservice.base.address import Address
from lbservice.proxy.capacity import Descriptors
from lbservice.proxy.context import Limits
from lbservice.proxy.gate import Gate
from lbservice.proxy.race import Race
from lbservice.registry import FAILED, PREFERRED, Kind
from tests.support.world import HELLO, A, B, C, D, Mode, World


def test_a_slow_dial_is_raced_and_its_loser_is_not_blamed():
    world = World([A, B]).run(3)
    slow, other = world.registry.dial_order()
    world.set_mode(Mode.SLOW_TO_ACCEPT, slow)
    (client,) = world.add_clients()
    world.run(1)
    assert (client.server, client.waited) == (other, pytest.approx(0.25, abs=0.01))
    assert world.state(slow) is PREFERRED


def test_a_standby_stays_out_of_a_race_with_a_good_server():
    world = World([A], default=D).run(3)
    world.set_mode(Mode.SLOW_TO_ACCEPT, A)
    (client,) = world.add_clients()
    assert world.run(1) and client.server == A


def test_a_standby_joins_the_race_once_the_good_server_has_failed():
    world = World([A], default=D).run(3)
    world.set_mode(Mode.VANISHED, A)
    (client,) = world.add_clients()
    assert world.run(4.6) and client.server == D


def test_a_client_is_closed_only_when_every_server_was_tried():
    world = World(default=D).run(3)
    world.set_mode(Mode.DEAD, A, B, D)
    world.set_mode(Mode.VANISHED, C)
    world.add_clients(retry=None)
    assert not world.run(4.9).refusals
    assert "every server was tried" in world.run(0.5).refusals[0]
    assert [world.state(server) for server in (A, B, C)] == [FAILED] * 3


@pytest.mark.parametrize("change", ["drain", "remove"])
def test_a_winner_that_left_while_being_dialled_is_dropped(change):
    world = World([A, B]).run(3)
    first, second = world.registry.dial_order()
    world.set_mode(Mode.SLOW_TO_ACCEPT, A, B)
    (client,) = world.add_clients()
    world.drain(first, 60) if change == "drain" else world.set_members([second])
    assert world.run(2) and client.server == second
    assert not world.closings
    world.stop()
    assert not world.sockets


def test_a_winner_that_became_the_only_standby_is_dialled_again():
    world = World([A], default=A).run(3)
    world.set_mode(Mode.SLOW_TO_ACCEPT, A)
    (client,) = world.add_clients(retry=None)
    world.set_members([], default=A)
    assert world.run(2) and client.server == A


def test_our_own_stall_fails_no_dial_and_no_check():
    world = World([A]).run(3)
    world.set_mode(Mode.VANISHED, A)
    world.replan()
    world.add_clients(retry=None)
    for _ in range(10):
        world.clock.stall(2)
        world.run(0.01)
    assert world.state(A) is PREFERRED


def test_clients_beyond_a_limit_are_refused_and_room_comes_back():
    for world, cause in ((World(descriptors=12), "open files"), (World(), "max_connections (3)")):
        world.factory.configure(Limits(max_connections=3 if "max" in cause else None))
        clients = world.run(3).add_clients(4, retry=None)
        assert len(world.streams) == 3 and cause in world.refusals[0]
        clients[0].leave()
        assert world.add_clients()[0].server


def test_silence_closes_only_what_the_settings_say():
    world = World([A]).run(3)
    whole, half = world.add_clients(2, retry=None)
    half.stream.half_closed = True
    world.set_mode(Mode.HUNG, A)
    assert not world.run(299).closings
    assert world.run(10).closings == [(A, "silence", 1)] and whole.server == A
    world.factory.configure(Limits(idle_timeout=400))
    assert world.run(100).closings == [(A, "silence", 1)] * 2 and not world.streams


@pytest.mark.parametrize("mode", Mode)
def test_a_stop_leaves_no_timer_and_no_socket(mode):
    world = World().run(3)
    world.add_clients(3)
    world.set_mode(mode, A, B, C)
    world.run(1).add_clients(3)
    world.add_clients(3, says=HELLO)
    world.run(0.3).stop()
    assert (world.clock.pending, world.sockets) == ([], set())


def test_each_extra_dial_of_a_race_takes_a_descriptor_and_gives_it_back():
    world = World().run(3)
    free = world.descriptors.free
    world.set_mode(Mode.VANISHED, A, B, C)
    world.add_clients(retry=None)
    assert [free - world.run(0.25).descriptors.free for _ in range(2)] == [3, 4]
    assert world.run(6).descriptors.free == free


@pytest.mark.parametrize("change", ["drain", "fail"])
def test_a_client_that_is_still_racing_moves_on_and_is_not_closed(change):
    world = World([A], default=D).run(3)
    world.set_mode(Mode.HUNG, A)
    (client,) = world.add_clients(retry=None, says=HELLO)
    if change == "drain":
        world.drain(A)
    assert world.run(3.5) and (client.server, client.cuts, world.closings) == (D, 0, [])


@pytest.mark.parametrize("fault", [Mode.DEAD, Mode.NEW_ONES_CLOSE])
def test_a_client_that_waits_on_the_last_server_goes_to_one_that_it_has_tried_once_that_recovers(fault):
    world = World([A], default=D).run(3)
    world.set_mode(fault, A)
    world.set_mode(Mode.NEW_ONES_HANG, D)
    (client,) = world.add_clients(retry=None, says=HELLO)
    world.run(5).set_mode(Mode.UP, A)
    assert world.run(5) and (client.server, client.cuts) == (A, 0)


def test_a_client_that_says_more_after_its_hello_stays_with_its_first_server():
    world = World([A], default=D).run(3)
    world.set_mode(Mode.HUNG, A)
    (client,) = world.add_clients(retry=None, says=HELLO)
    world.run(0.5) and client.sock.arrive(b"more")
    assert client.server == A and {server for server, _ in world.run(5).sent} == {A}


def test_a_hello_that_every_server_closes_on_makes_none_suspect():
    world = World().run(3)
    world.set_mode(Mode.NEW_ONES_CLOSE, A, B, C)
    world.add_clients(retry=None, says=HELLO)
    assert "without a byte" in world.run(0.1).refusals[0] and not world.said(Kind.SUSPECT)


def test_a_client_that_is_slow_to_send_its_hello_outlasts_its_server():
    world = World([A], default=D).run(3)
    world.set_mode(Mode.HUNG, A)
    (client,) = world.add_clients(retry=None, says=b"")
    world.run(5) and client.sock.arrive(HELLO)
    assert world.run(0.1) and (client.server, client.cuts, world.closings) == (D, 0, [])


def waiting_on_its_only_server(count=1, **limits):
    world = World([A]).run(3)
    world.factory.configure(Limits(**limits))
    world.set_mode(Mode.NEW_ONES_HANG, A)
    clients = world.add_clients(count, retry=None, says=HELLO)
    return world.run(1), clients[0]


def test_a_racing_client_counts_on_its_server_and_meets_the_idle_timeout():
    world, client = waiting_on_its_only_server(idle_timeout=10)
    assert world.registry.rows[A].connections == world.factory.clients == 1
    assert not world.run(8).closings
    assert world.run(4).closings == [(A, "silence", 1)] and client.cuts == 1
    assert world.registry.rows[A].connections == world.factory.clients == 0


def test_a_racing_client_meets_a_drains_deadline():
    world, client = waiting_on_its_only_server()
    world.drain(A, timeout=5, force=True)
    assert world.run(4.9) and not client.cuts
    assert world.run(0.2) and client.cuts == 1 and "drained" in world.refusals[0]


def test_a_racing_client_counts_on_the_next_server_once_its_first_has_closed():
    world = World([A, B]).run(3)
    first, second = world.registry.dial_order()
    world.set_mode(Mode.NEW_ONES_CLOSE, first)
    world.set_mode(Mode.SLOW_HANDSHAKES, second)
    (client,) = world.add_clients(retry=None, says=HELLO)
    assert world.run(0.4).registry.rows[first].connections == 0
    assert world.registry.rows[second].connections == 1 and client.server is None
    assert world.run(1).registry.rows[second].connections == 1 and client.server == second


def test_racers_with_nothing_to_try_do_no_work_until_a_server_joins(monkeypatch):
    world, _ = waiting_on_its_only_server(300)
    steps, step = [], Race._step
    monkeypatch.setattr(Race, "_step", lambda race: steps.append(race) or step(race))
    # Each change in the servers' standing wakes them once.
    changes = -world.registry.version + world.run(15).registry.version
    assert len(steps) <= 300 * changes < 300 * 15 and len(world.clock.pending) < 20
    world.set_members([A, B])
    assert world.run(4).load(B) == 300


def many_closers(working=0):
    servers = [Address(f"s{number}.invalid", 1) for number in range(20)]
    world = World(servers).run(3)
    world.set_mode(Mode.NEW_ONES_CLOSE, *world.registry.dial_order()[: 20 - working])
    return world


def test_hellos_that_every_server_closes_on_are_not_sent_to_them_all():
    world = many_closers()
    world.add_clients(100, retry=None, says=HELLO)
    assert len(world.run(1.5).refusals) == 100 and 300 <= len(world.sent) < 400


def test_sound_clients_get_past_any_number_of_servers_that_close():
    world = many_closers(working=1)
    clients = world.add_clients(100, retry=None, says=HELLO)
    assert not world.run(1.5).refusals and all(client.server for client in clients)


@pytest.mark.parametrize("gap", [0.1, 2.5])
def test_a_flood_that_lasts_makes_few_events_and_loses_no_count(gap):
    world = World([A]).run(3)
    world.factory.configure(Limits(max_connections=1))
    world.add_clients()
    for _ in range(count := int(600 / gap)):
        world.run(gap).add_clients(retry=None)
    events = world.run(2 if gap < 1 else 30).said(Kind.REFUSED)
    assert sum(event.count for event in events) == count and len(events) <= (45 if gap < 1 else 85)


def test_one_pool_cannot_take_the_reserve_of_another():
    descriptors = Descriptors(1024)
    flooded, quiet = Gate(descriptors), Gate(descriptors)
    admitted = [sum(gate.enter("192.0.2.1") is None for _ in range(1000)) for gate in (flooded, quiet)]
    assert admitted == [288, 96] and descriptors.free == 0
    quiet.leave("192.0.2.1")
    assert "open files" in flooded.enter("192.0.2.1") and not flooded.has_spare_descriptor
    assert quiet.enter("192.0.2.1") is None


def test_a_cap_for_each_client_counts_those_that_came_before_it_was_set():
    world = World([A]).run(3)
    first, *_ = world.add_clients(3, retry=None)
    world.factory.configure(Limits(max_connections_per_client=3))
    world.add_clients(retry=None)
    assert world.refusals == ["max_connections_per_client (3) is reached"] and len(world.streams) == 3
    assert world.factory.gate.enter("192.0.2.1") is None
    first.leave()
    assert world.add_clients()[0].server


@pytest.mark.parametrize("broken", ["good_choice", "dial_won", "hello_seen", "may_repeat_hello", "race_lost"])
def test_an_unexpected_error_costs_its_connection_and_leaves_nothing_behind(broken, monkeypatch):
    world, bugs = World([A, B]).run(3), []
    world.factory.context.on_bug = lambda: bugs.append(sys.exception())
    (old,), free = world.add_clients(), world.descriptors.free
    world.set_mode(Mode.NEW_ONES_HANG, old.server)
    with monkeypatch.context() as patch:
        patch.setattr(world.registry, broken, lambda *_: 1 / 0)
        (client,) = world.add_clients(retry=None, says=HELLO)
        world.run(2)
    assert [type(bug) for bug in bugs] == [ZeroDivisionError] and (client.cuts, old.cuts) == (1, 0)
    assert [reason for _, reason, _ in world.closings] == ["error"]
    assert (world.descriptors.free, world.factory.clients) == (free, 1)


def test_winning_a_dial_to_a_failing_server_is_no_rescue():
    world = World([A, B]).run(3)
    world.set_mode(Mode.VANISHED, A)
    world.set_mode(Mode.HUNG, B)
    clients = [world.run(2).add_clients(retry=None)[0] for _ in range(6)][3:]
    events = len(world.said(Kind.RESCUED))
    clients += [world.run(2).add_clients(retry=None)[0] for _ in range(6)]
    assert {client.server for client in clients[:-1]} == {B} and max(c.waited or 0 for c in clients) > 0.25
    assert len(world.run(2).said(Kind.RESCUED)) == events
