"""Signs that mislead, on a fake clock: the server that seems to be at fault is not, or the reverse."""

import pytest

from lbservice.base.outcome import Fault, Finding, Outcome
from lbservice.registry import ACTIVE, FAILED, Kind, Policy, Registry, Rules
from lbservice.registry.closing import find_refuges
from tests.support.world import HELLO, NONSENSE, ONE_BYTE, PLAINTEXT, A, B, C, Mode, busy, every_phase


@pytest.mark.parametrize("says", [NONSENSE, ONE_BYTE, HELLO[:-1]])
@pytest.mark.parametrize("gap", [0.01, 0.3, 2])
def test_odd_clients_move_nobody_and_cancel_no_failback(says, gap):
    world, serving = busy(10)
    target = min({A, B, C} - {serving})
    world.failback(target, over=40)
    for _ in range(15):
        world.add_clients(retry=None, says=says)
        assert world.run(gap).registry.first_choice() == target
    assert not world.run(45).said(Kind.SUSPECT) and not world.load(serving)


def test_a_flood_of_odd_clients_brings_about_one_check_a_second():
    world, serving = busy()
    world.checks.clear()
    for _ in range(1000):
        world.run(0.015).add_clients(retry=None, says=NONSENSE)
    assert len(world.checks[serving]) <= 22


def test_a_check_that_our_own_stall_made_late_blames_nobody():
    world, serving = busy()
    world.run(2).registry.request_recheck(serving, "test", world.clock.now)
    world.run(0.001).clock.stall(0.7)
    assert not world.run(2).said(Kind.SUSPECT)


@every_phase
@pytest.mark.parametrize("mode", [Mode.DEAD, Mode.NOT_LISTENING, Mode.HUNG, Mode.VANISHED])
@pytest.mark.parametrize("apart", [0, 0.25])
def test_servers_that_stop_together_are_no_stampede(seed, mode, apart):
    world, _ = busy(seed=seed)
    first, *others = world.registry.dial_order()
    world.set_mode(mode, first)
    world.run(apart / 25).add_clients()
    world.set_mode(mode, *others)
    for _ in range(50):
        world.run(0.1).add_clients(retry=None)
    assert not world.run(10).said(Kind.STAMPEDE)


@pytest.mark.parametrize("later", [1.5, 60])
@pytest.mark.parametrize("slow_ones", [1, 3])
def test_slow_handshakes_earlier_do_not_spend_the_budget_of_a_quiet_node(later, slow_ones):
    world, _ = busy(0)
    for _ in range(slow_ones):
        world.set_mode(Mode.SLOW_HANDSHAKES, A, B, C)
        world.add_clients(retry=None, says=HELLO)
    world.run(0.7).set_mode(Mode.UP, A, B, C)
    world.run(later).set_mode(Mode.NEW_ONES_HANG, world.registry.first_choice())
    (client,) = world.add_clients(says=HELLO)
    assert world.run(0.3) and client.answered_after < 0.3


def test_a_client_that_finds_the_budget_spent_earns_a_hello_by_waiting():
    world, _ = busy(0)
    registry, now = world.registry, world.clock.seconds()
    registry.hello_seen()
    while registry.may_repeat_hello(B, [A], now):
        pass
    asked = [registry.may_repeat_hello(B, [A], now + quarter / 4) for quarter in range(1, 9)]
    assert asked == [False, False, False, True] * 2


@every_phase
@pytest.mark.parametrize("says", [HELLO, PLAINTEXT])
def test_a_server_that_only_shakes_hands_holds_new_clients_briefly_and_keeps_its_old_ones(seed, says):
    world, serving = busy(seed=seed)
    old = list(world.clients)
    world.run(3).set_mode(Mode.ONLY_SHAKES_HANDS, serving)
    newcomers = [world.run(0.095).add_clients(says=says)[0] for _ in range(30)]
    assert not any(client.server == serving for client in newcomers[17:])
    world.run(3)
    assert not any(client.server == serving for client in newcomers)
    assert all(client.server == serving for client in old)


@every_phase
@pytest.mark.parametrize("slow", ["all", "only that one"])
@pytest.mark.parametrize("latency", [1.5, 6])
def test_a_slow_server_that_hangs_frees_its_clients_within_eight_seconds(seed, slow, latency):
    world, serving = busy(seed=seed)
    world.slow_check = latency
    world.set_mode(Mode.SLOW_CHECKS, *([A, B, C] if slow == "all" else [serving]))
    world.run(20 + seed * 0.75 if slow == "all" else 7.5)
    assert not world.closings
    world.set_mode(Mode.HUNG, serving)
    assert world.time_until(lambda: not world.load(serving)) <= 8


@every_phase
def test_a_check_that_a_stall_held_up_does_not_make_that_any_longer(seed):
    world, serving = busy(seed=seed)
    world.slow_check = 9
    world.set_mode(Mode.SLOW_CHECKS, A, B, C)
    world.run(12).slow_check = 1.5
    checks = len(world.run(12).checks[serving])
    world.time_until(lambda: len(world.checks[serving]) > checks)
    world.set_mode(Mode.UP, *{A, B, C} - {serving})
    world.set_mode(Mode.HUNG, serving)
    assert world.load(serving) == 8 and world.time_until(lambda: not world.load(serving)) <= 8


@every_phase
def test_slow_servers_whose_checks_vary_cut_no_client_that_they_serve(seed):
    world, _ = busy(seed=seed)
    world.set_mode(Mode.SLOW_CHECKS, A, B, C)
    for latency in [4, 8, 5, 7, 4, 9, 6] * 3:
        world.slow_check = latency
        world.run(5.3)
    assert not world.closings


@pytest.mark.parametrize("policy", Policy)
def test_trouble_on_this_node_blames_no_server(policy):
    world, serving = busy(rules=Rules(policy))
    registry, no_port = world.registry, (Outcome.LOCAL, "no local port")
    for _ in range(10):
        registry.dial_started(serving)
        registry.dial_failed(serving, Fault(*no_port), world.clock.now, world.clock.now)
        registry.check_finished(serving, Finding(*no_port), world.clock.now, world.clock.now)
    assert world.state(serving) is ACTIVE and not world.said(Kind.SUSPECT)
    assert FAILED not in world.run(5).path_of(serving)


def test_one_dial_with_no_route_fails_nobody():
    world, serving = busy()
    world.registry.dial_started(serving)
    world.registry.dial_failed(
        serving, Fault(Outcome.NO_SOURCE, "no route"), world.clock.now, world.clock.now
    )
    assert FAILED not in world.run(5).path_of(serving)


def test_a_check_that_takes_its_usual_time_is_not_late():
    world, serving = busy()
    world.set_mode(Mode.SLOW_HANDSHAKES, A, B, C)
    world.run(35).add_clients(retry=None, says=ONE_BYTE)
    assert not world.run(5).said(Kind.SUSPECT) and world.check_connections[serving] == 4


@pytest.mark.parametrize("first", ["an idle one", "the same one"])
def test_a_failure_after_one_that_sent_it_no_clients_is_no_stampede(first):
    world, serving = busy(listed=[A, B] if first == "an idle one" else [A])
    server = serving if first == "the same one" else min({A, B} - {serving})
    world.set_mode(Mode.NOT_READY, server)
    world.run(4).set_mode(Mode.UP, server)
    world.run(4).add_clients()
    world.set_mode(Mode.NOT_READY, serving)
    assert not world.run(4).said(Kind.STAMPEDE) and world.state(serving) is FAILED


def test_an_idle_watch_is_kept_through_the_grace_of_a_server_that_sends_to_others():
    world, serving = busy(2)
    world.run(31).is_chatty = False
    world.set_mode(Mode.OVERLOADED, serving)
    world.add_clients()
    for _ in range(16):
        world.factory.traffic[serving].from_server.last = world.clock.now
        world.run(0.5)
    assert [client.cuts for client in world.clients] == [0, 0, 1]


@every_phase
def test_a_spell_of_slow_checks_cuts_no_idle_client(seed):
    world, serving = busy(seed=seed)
    world.is_chatty = False
    world.run(5).set_mode(Mode.SLOW_CHECKS, serving)
    world.run(6).set_mode(Mode.UP, serving)
    assert FAILED in world.path_of(serving) and not world.run(20).closings


@every_phase
def test_slow_servers_that_get_slower_together_cut_no_client_that_they_serve(seed):
    world, _ = busy(seed=seed)
    world.slow_check = 4
    world.set_mode(Mode.SLOW_CHECKS, A, B, C)
    world.run(30).slow_check = 8
    assert not world.run(30).closings


@every_phase
def test_a_slow_server_that_hangs_is_left_for_one_that_recovers_meanwhile(seed):
    world, serving = busy(seed=seed, listed=[A, B])
    (other,) = {A, B} - {serving}
    world.slow_check = 6
    world.set_mode(Mode.NOT_READY, other)
    world.set_mode(Mode.SLOW_CHECKS, serving)
    world.run(20 + 0.75 * seed).set_mode(Mode.HUNG, serving)
    world.set_mode(Mode.UP, other)
    world.time_until(lambda: world.registry.servers[other].good)
    assert world.time_until(lambda: not world.load(serving)) <= 7.3


def test_a_server_that_answers_errors_late_does_not_flood_the_history():
    world, serving = busy(listed=[A])
    world.slow_check = 4
    world.set_mode(Mode.SLOW_ERRORS, serving)
    assert [event.cause for event in world.run(60).said(Kind.CAUSE)] == [Outcome.ERROR]


def test_a_late_error_from_before_all_recovered_makes_no_refuge():
    registry = Registry(Rules(fall=1, rise=1), "node", 0, lambda event: None, lambda: None)
    registry.set_members([A, B], None, (), 0, "test")
    for server in (A, B):
        registry.check_finished(server, Finding(Outcome.TIMEOUT, "no answer"), 1, 2)
    registry.check_finished(B, Finding(Outcome.PASSED, "200"), 3, 3)
    registry.check_finished(A, Finding(Outcome.ERROR, "500"), 2, 8, is_overdue=True)
    assert not find_refuges(registry.servers[A])
