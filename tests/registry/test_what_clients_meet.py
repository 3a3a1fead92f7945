"""Faults that checks alone do not see, as clients meet them: default timing, on a fake clock."""

from functools import partial

import pytest

from lbservice.base.outcome import Finding, Outcome
from lbservice.registry import ACTIVE, FAILED, HEALTHY, Kind, Policy, Registry, Rules
from lbservice.registry.closing import find_refuges
from tests.support.world import HELLO, PLAINTEXT, A, B, C, D, Mode, World, busy, every_phase


def newcomers(world, seconds, says=HELLO):
    """Ten a second."""
    clients = [world.run(0.095).add_clients(retry=None, says=says)[0] for _ in range(round(10 * seconds))]
    world.run(3)
    return clients


def slowest(clients):
    assert all(client.answered_after is not None for client in clients), "one was lost"
    return max(client.answered_after for client in clients)


@every_phase
@pytest.mark.parametrize("policy", Policy)
@pytest.mark.parametrize("age", [0, 100])
def test_a_hang_loses_no_new_client(seed, policy, age):
    world, serving = busy(seed=seed, rules=Rules(policy))
    world.run(age).set_mode(Mode.HUNG, serving)
    clients = newcomers(world, 5)
    assert slowest(clients) < 0.3 and not any(client.cuts for client in clients)
    assert sum(event.count for event in world.said(Kind.RESCUED, serving)) in (1, 2, 3)
    assert "lost a handshake race" in world.said(Kind.SUSPECT, serving)[0].reason


@every_phase
@pytest.mark.parametrize("age", [0, 100])
@pytest.mark.parametrize("mode", [Mode.HUNG, Mode.VANISHED, Mode.NO_SOURCE])
def test_a_hang_is_certain_within_three_seconds(seed, age, mode):
    world, serving = busy(seed=seed)
    world.run(age).set_mode(mode, serving)
    assert world.time_until(lambda: not world.load(serving)) <= 3


@every_phase
@pytest.mark.parametrize("chatty", [True, False])
def test_a_pause_cuts_nobody(seed, chatty):
    world, serving = busy(seed=seed)
    world.is_chatty = chatty
    world.run(5).set_mode(Mode.HUNG, serving)
    world.clock.callLater(1.5, world.set_mode, Mode.UP, serving)
    assert slowest(newcomers(world, 3)) < 0.3
    assert not world.run(30).closings and FAILED not in world.path_of(serving)


def test_a_thousand_clients_at_once_get_past_a_hung_server():
    world, serving = busy()
    world.set_mode(Mode.HUNG, serving)
    clients = world.add_clients(1000, retry=None, says=HELLO)
    world.run(1)
    assert slowest(clients) < 0.6 and len(world.sent) <= 8 + 2000


@every_phase
def test_clients_get_past_two_hung_servers(seed):
    world, _ = busy(seed=seed)
    world.set_mode(Mode.HUNG, *world.registry.dial_order()[:2])
    assert slowest(newcomers(world, 3)) < 1.1


@pytest.mark.parametrize("seconds", [2, 5, 30])
def test_slow_handshakes_everywhere_get_few_extra_hellos(seconds):
    world, _ = busy(0)
    world.set_mode(Mode.SLOW_HANDSHAKES, A, B, C)
    clients = newcomers(world, seconds)
    assert slowest(clients) < 0.7 and len(world.sent) <= 1.2 * len(clients)
    assert not world.said(Kind.SUSPECT) and sum(world.check_connections.values()) <= 3 + 3 + seconds / 10


@every_phase
@pytest.mark.parametrize("mode", [Mode.NEW_ONES_HANG, Mode.NEW_ONES_CLOSE])
def test_a_server_that_serves_only_old_connections_loses_no_tls_client(seed, mode):
    world, serving = busy(seed=seed)
    world.set_mode(mode, serving)
    assert slowest(newcomers(world, 5)) < 0.3 and world.state(serving) is FAILED


@every_phase
@pytest.mark.parametrize("mode", [Mode.NEW_ONES_HANG, Mode.NEW_ONES_CLOSE])
def test_plaintext_clients_avoid_it_within_two_seconds(seed, mode):
    world, serving = busy(seed=seed)
    world.run(2).set_mode(mode, serving)
    assert slowest(newcomers(world, 5, PLAINTEXT)[16:]) < 0.01


@pytest.mark.parametrize("mode", [Mode.NEW_ONES_HANG, Mode.NEW_ONES_CLOSE])
def test_with_no_new_client_a_check_on_a_new_connection_finds_it(mode):
    world, serving = busy()
    world.set_mode(mode, serving)
    assert world.time_until(lambda: world.state(serving) is FAILED) < 33


def test_a_server_that_keeps_losing_stays_behind_and_keeps_its_clients():
    world, serving = busy()
    world.set_mode(Mode.SLOW_TO_ACCEPT, serving)
    clients = newcomers(world, 60)
    assert sum(client.answered_after > 0.1 for client in clients) < 10
    assert [event.kind for event in world.events if event.kind in (Kind.SUSPECT, Kind.CLEARED)] == [
        Kind.SUSPECT,
        Kind.CLEARED,
    ] * 2
    assert (world.state(serving), world.closings) == (HEALTHY, [])


def test_one_lost_race_is_cleared_by_a_check_and_moves_nothing():
    world, serving = busy()
    world.set_mode(Mode.HUNG, serving)
    (client,) = world.add_clients(says=HELLO)
    world.run(0.3).set_mode(Mode.UP, serving)
    assert world.registry.first_choice() != serving != client.server
    assert world.run(0.1).add_clients()[0].server == serving and world.state(serving) is ACTIVE
    assert world.check_connections[serving] == 2


@every_phase
def test_one_pass_in_six_does_not_renew_the_grace(seed):
    world, serving = busy(seed=seed)
    world.set_mode(Mode.FLICKERS, serving)
    assert world.time_until(lambda: not world.load(serving)) < 20


def test_a_later_stretch_of_trouble_has_a_grace_of_its_own():
    world, serving = busy()
    for _ in range(3):
        world.set_mode(Mode.OVERLOADED, serving)
        world.run(6).set_mode(Mode.UP, serving)
        world.run(40)
    assert not world.closings


@every_phase
@pytest.mark.parametrize("latency", [1.1, 1.5, 2.5, 6])
@pytest.mark.parametrize("chatty", [True, False])
def test_servers_that_are_all_slow_cut_nobody(seed, latency, chatty):
    world, _ = busy(seed=seed)
    world.slow_check, world.is_chatty = latency, chatty
    world.set_mode(Mode.SLOW_CHECKS, A, B, C)
    world.run(20).check_connections.clear()
    assert not world.run(60).closings and max(world.check_connections.values()) <= 3


@every_phase
@pytest.mark.parametrize("mode", [Mode.HUNG, Mode.OVERLOADED, Mode.NOT_READY])
def test_a_slow_server_is_a_refuge_from_one_that_is_worse(seed, mode):
    world, serving = busy(seed=seed)
    world.set_mode(Mode.SLOW_CHECKS, A, B, C)
    world.run(12).set_mode(mode, serving)
    assert world.time_until(lambda: not world.load(serving)) < 8
    assert world.run(30).closings == [(serving, "failure", 8)]


@pytest.mark.parametrize("worse", [Outcome.REFUSED, Outcome.NO_SOURCE, Outcome.ERROR])
@pytest.mark.parametrize("the_pass_arrives", ["before", "after", "alone"])
def test_a_late_pass_makes_no_refuge_of_a_server_that_has_failed_outright_since(worse, the_pass_arrives):
    registry = Registry(Rules(fall=1), "node", 0, lambda event: None, lambda: None)
    registry.set_members([A, B], None, (), 0, "test")
    timeout, passed = Finding(Outcome.TIMEOUT, "no answer"), Finding(Outcome.PASSED, "200")
    for address, began in ((B, 1), (A, 2), (B, 5)):
        registry.check_finished(address, timeout, began, began + 1)
    facts = [partial(registry.check_finished, A, passed, 2, 4, is_overdue=True)]
    if the_pass_arrives != "alone":
        facts.append(partial(registry.check_finished, A, Finding(worse, "worse"), 3, 4))
    for fact in facts[:: -1 if the_pass_arrives == "after" else 1]:
        fact()
    refuges = find_refuges(registry.servers[B])
    assert refuges == ([registry.servers[A]] if the_pass_arrives == "alone" else [])


def test_a_restarted_server_that_forbids_everyone_is_failing_while_others_pass():
    world, serving = busy(rules=Rules(Policy.SPREAD))
    world.set_mode(Mode.DEAD, serving)
    world.run(3).set_mode(Mode.UNAUTHORIZED, serving)
    world.run(30).add_clients(10)
    assert (world.state(serving), world.load(serving)) == (FAILED, 0)


@every_phase
def test_credentials_that_lapse_for_every_server_cut_nobody(seed):
    world, _ = busy(seed=seed)
    world.run(100).set_mode(Mode.UNAUTHORIZED, A, B, C)
    assert not world.run(30).closings and len(world.registry.good) == 3


def test_a_client_that_could_not_dial_the_listed_server_stays_on_the_default_until_that_is_checked():
    world, _ = busy(0, listed=[A], default=D)
    # So that the check which the first client brings forward is a second away.
    world.registry.request_recheck(A, "an earlier client", world.clock.now)
    world.run(0.05).set_mode(Mode.NO_SOURCE, A)
    world.add_clients(says=HELLO)
    assert world.run(0.2).load(D) == 1 and not world.closings
    world.set_mode(Mode.UP, A)
    assert world.time_until(lambda: not world.load(D)) < 2


@every_phase
def test_a_local_error_that_lasts_loses_no_client_and_fails_the_server(seed):
    world, _ = busy(0, seed=seed, listed=[A], default=D)
    world.set_mode(Mode.NO_SOURCE, A)
    clients = newcomers(world, 3)
    assert slowest(clients) < 0.1 and not world.closings and world.state(A) is FAILED
    world.set_mode(Mode.UP, A)
    assert world.time_until(lambda: not world.load(D)) < 3


@every_phase
@pytest.mark.parametrize(("stalled", "running", "limit"), [(0.5, 0.8, 10), (2, 0.1, 300)])
def test_a_starved_balancer_frees_clients_and_blames_no_sound_server(seed, stalled, running, limit):
    world, serving = busy(seed=seed)
    began = world.clock.now
    world.set_mode(Mode.HUNG, serving)
    while world.load(serving):
        world.clock.stall(stalled)
        assert world.run(running).clock.now - began < limit
    assert {event.server for event in world.events if event.state is FAILED} == {serving}


@every_phase
def test_reloads_do_not_keep_a_hung_server_from_failing(seed):
    world, serving = busy(seed=seed)
    world.set_mode(Mode.HUNG, serving)
    for _ in range(6):
        world.replan()
        world.run(0.5)
    assert not world.load(serving)


def test_a_change_of_cause_and_the_connections_that_a_server_ends_are_recorded():
    world, _ = busy(listed=[A])
    world.run(2).set_mode(Mode.HUNG, A)
    world.run(5).set_mode(Mode.DEAD, A)
    world.run(5)
    assert [event.cause for event in world.said(Kind.CAUSE)] == ["refused"]
    assert [event.count for event in world.said(Kind.LOST)] == [8]
    assert sum(event.count for event in world.said(Kind.REFUSED)) >= 8


def test_an_outage_of_the_default_is_recorded():
    world = World(default=D).run(3)
    world.set_mode(Mode.NOT_READY, D)
    world.run(10).set_mode(Mode.UP, D)
    assert [e.kind for e in world.run(3).events if e.server == D] == [Kind.ADDED, Kind.OUTAGE, Kind.RETURN]


def spread_with_a_server_that_drops_clients():
    world, _ = busy(30, rules=Rules(Policy.SPREAD))
    world.run(2).set_mode(Mode.DEAD, A)
    world.run(5).set_mode(Mode.DROPS_CLIENTS, A)
    return world.run(5)


@pytest.mark.parametrize("dials_at_once", [False, True])
@pytest.mark.parametrize(("gap", "at_once"), [(0.01, 1), (3, 1), (0.5, 9)])
def test_under_spread_a_server_that_drops_its_clients_gets_no_more_than_its_turn(gap, at_once, dials_at_once):
    world = spread_with_a_server_that_drops_clients()
    world.dials_at_once = dials_at_once
    world.add_clients(retry=None)
    clients = [c for _ in range(36 // at_once) for c in world.run(gap).add_clients(at_once, retry=None)]
    assert 0 < sum(client.cuts for client in clients) <= 12


def test_under_spread_it_catches_up_once_it_keeps_its_clients():
    world = spread_with_a_server_that_drops_clients()
    world.add_clients(retry=None)
    world.set_mode(Mode.UP, A)
    for _ in range(3):
        world.add_clients()
    assert {client.server for client in world.run(2).add_clients(10)} == {A}
