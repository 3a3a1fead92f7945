"""Hold-down, warm-up and the stampede guard, on a fake clock."""

import re

import pytest

from lbservice.registry import ACTIVE, FAILED, HEALTHY, PREFERRED, Kind, Policy, Rules
from tests.support.needs import ROOT
from tests.support.world import HELLO, A, B, C, D, Mode, World, busy, every_phase


def outage(world, server, mode=Mode.NOT_READY):
    world.set_mode(mode, server)
    world.run(5).set_mode(Mode.UP, server)
    world.time_until(lambda: world.registry.servers[server].good)


def held_for(world, server):
    return world.time_until(lambda: not world.registry.servers[server].setbacks.demotion, limit=400)


@pytest.mark.parametrize(
    ("mode", "state"),
    [
        (Mode.DEAD, PREFERRED),
        (Mode.SHUTTING_DOWN, PREFERRED),
        (Mode.NOT_READY, HEALTHY),
        (Mode.HUNG, HEALTHY),
    ],
)
def test_only_a_restart_earns_preferred(mode, state):
    world = World().run(5)
    outage(world, A, mode)
    assert world.state(A) is state


def test_hold_down_grows_with_each_repeat_and_is_forgotten():
    world, holds = World([A]).run(5), []
    for pause in (0, 0, 0, 0, 301):
        outage(world.run(pause), A)
        holds.append(held_for(world, A))
    assert holds == pytest.approx([0, 30, 60, 90, 0], abs=0.1)


def test_hold_down_lasts_five_minutes_at_most():
    world = World().run(5)
    for _ in range(15):
        outage(world, A)
    assert held_for(world, A) == pytest.approx(300, abs=0.1)


def test_a_held_server_is_behind_the_steady_ones_and_ahead_of_a_standby():
    world = World([A, B], default=D).run(70)
    outage(world, A, Mode.DEAD)
    outage(world, A, Mode.DEAD)
    assert (world.state(A), world.state(B), world.registry.dial_order()) == (PREFERRED, HEALTHY, [B, A, D])


@pytest.mark.parametrize("policy", Policy)
def test_warm_up_follows_every_recovery_until_an_operator_fails_back(policy):
    world = World([A, B], rules=Rules(policy, warm_up=20)).run(70)
    outage(world, A, Mode.DEAD)
    assert {client.server for client in world.add_clients(4)} == {B}
    assert world.said(Kind.HOLD_DOWN, A)[0].reason == "warm-up"
    world.failback(A)
    assert world.run(1).load(A) == (4 if policy is Policy.FAILOVER else 2)


@every_phase
@pytest.mark.parametrize(
    ("servers", "capacity"), [([A, B, C], 40), ([A, B], 40), ([A, B, C], 25), ([A, B, C, D], 20)]
)
def test_clients_that_overload_any_one_server_settle(seed, servers, capacity):
    world, _ = busy(60, seed=seed, listed=servers)
    world.capacity = capacity
    world.set_mode(Mode.CAPACITY, *servers)
    cuts = len(world.run(30).closings)
    assert max(client.cuts for client in world.clients) <= 3
    assert len(world.said(Kind.STAMPEDE)) == 1 and len(world.registry.good) == len(servers)
    assert len(world.run(400).closings) == cuts and len(world.said(Kind.STEADY)) == 1
    assert sum(world.state(server) is ACTIVE for server in servers) == 1


@every_phase
@pytest.mark.parametrize("turn", [2.5, 3.5, 6])
def test_two_servers_that_fail_in_turn_leave_the_clients_on_the_third(seed, turn):
    world, _ = busy(12, seed=seed)
    first, second, sound = world.registry.dial_order()
    for server in [first, second] * 6:
        world.set_mode(Mode.NOT_READY, server)
        world.run(turn).set_mode(Mode.UP, server)
    assert max(client.cuts for client in world.clients) <= 3 and world.run(1).load(sound) == 12


@every_phase
def test_under_the_guard_a_hung_server_still_loses_all_its_clients_at_once(seed):
    world, serving = busy(seed=seed)
    outage(world, serving)
    refuge = world.clients[0].server
    world.set_mode(Mode.HUNG, refuge)
    assert world.time_until(lambda: not world.load(refuge)) <= 3 and world.registry.guard


@every_phase
@pytest.mark.parametrize("fault", ["together", "shutdown", "much later"])
def test_other_runs_of_failures_are_no_stampede(seed, fault):
    world, serving = busy(seed=seed)
    if fault == "together":
        world.set_mode(Mode.NOT_READY, A, B, C)
        for _ in range(50):
            world.run(0.1).add_clients()
    else:
        outage(world, serving)
        world.run(40 if fault == "much later" else 0)
        world.set_mode(Mode.SHUTTING_DOWN if fault == "shutdown" else Mode.NOT_READY, world.clients[0].server)
    assert not world.run(10).said(Kind.STAMPEDE)


def guarded():
    world, serving = busy()
    outage(world, serving)
    outage(world, world.clients[0].server)
    assert world.registry.guard
    return world, serving


@pytest.mark.parametrize("visited", [False, True])
def test_an_idle_server_that_blips_does_not_keep_the_guard_on(visited):
    world, idle = guarded()
    world.run(230)
    for _ in range(6 * visited):
        world.add_clients(retry=None)[0].leave()
    outage(world, idle)
    assert world.run(70).said(Kind.STEADY) and not world.registry.guard


def test_the_guard_goes_on_while_servers_fail_under_one_anothers_clients():
    world, _ = guarded()
    outage(world.run(200), world.clients[0].server, Mode.HUNG)
    outage(world, world.clients[0].server, Mode.HUNG)
    assert world.run(280).registry.guard and not world.run(20).registry.guard


@pytest.mark.parametrize("timeout", [0, 60])
def test_stopping_a_drained_server_after_another_died_is_no_stampede(timeout):
    world, serving = busy()
    world.set_mode(Mode.DEAD, serving)
    refuge = world.run(3).clients[0].server
    world.drain(refuge, timeout)
    world.run(2).set_mode(Mode.DEAD, refuge)
    assert world.run(5).state(refuge) is FAILED and not world.said(Kind.STAMPEDE)


def test_short_connections_that_overload_one_server_after_another_are_a_stampede():
    world, _ = busy(0)
    for _ in range(2):
        for _ in range(6):
            (client,) = world.run(1).add_clients(retry=None)
            serving = client.server
            client.leave()
        world.set_mode(Mode.NOT_READY, serving)
    assert world.run(3).said(Kind.STAMPEDE)


@pytest.mark.parametrize(("listed_after", "is_held_down"), [(15, True), (900, False)])
def test_a_standbys_failures_count_towards_hold_down_for_five_minutes(listed_after, is_held_down):
    world = World([A], default=D).run(5)
    for _ in range(2):
        world.set_mode(Mode.NOT_READY, D)
        world.run(5).set_mode(Mode.UP, D)
        world.run(5)
    world.run(listed_after).set_members([A, D])
    assert bool(world.run(5).said(Kind.HOLD_DOWN)) == is_held_down


def test_under_the_guard_slow_checks_do_not_hold_the_shares_up():
    world, _ = guarded()
    world.run(40).add_clients(16)
    world.slow_check = 6
    world.set_mode(Mode.SLOW_CHECKS, slow := world.clients[0].server)
    world.events.clear()
    assert world.time_until(lambda: not world.load(slow)) <= 22
    assert len(world.closings) == 4


def test_under_the_guard_the_clients_that_a_server_ignores_wait_for_no_share():
    world, _ = guarded()
    serving = world.run(40).clients[0].server
    # This uses up its grace.
    world.drain(min({A, B, C} - {serving}), force=True)
    world.drain(max({A, B, C} - {serving}), force=True)
    world.set_mode(Mode.OVERLOADED, serving)
    world.run(12).set_mode(Mode.UP, serving)
    world.run(5).set_mode(Mode.ONLY_SHAKES_HANDS, serving)
    ignored = world.add_clients(24)
    world.run(4).events.clear()
    world.registry.undrain(min({A, B, C} - {serving}), world.clock.now, "test")
    world.time_until(lambda: world.closings)
    assert not any(client.server == serving for client in ignored)
    assert world.registry.guard and world.load(serving) > 0


def test_a_failback_ends_the_guard():
    world, serving = guarded()
    world.failback(serving)
    assert world.run(1).load(serving) == 8 and not world.registry.guard


def test_the_example_in_the_docs_is_what_happens():
    world, _ = busy()
    a, b, c = world.run(100).registry.dial_order()
    began = world.clock.now
    world.set_mode(Mode.HUNG, a)
    world.run(0.5).add_clients(says=HELLO)
    world.run(began + 10 - world.clock.now).set_mode(Mode.NOT_READY, b)
    world.run(10).set_mode(Mode.UP, a, b)
    said = world.run(400).said
    fall = next(event for event in said(Kind.TRANSITION, a) if event.state is FAILED)
    moments = [
        *said(Kind.SUSPECT),
        fall,
        *said(Kind.CLOSED, a),
        *said(Kind.STAMPEDE),
        said(Kind.CLOSED, b)[-1],
    ]
    moments += said(Kind.HOLD_DOWN) + said(Kind.STEADY)
    documented = re.findall(r"(?m)^\| (\d+\.\d) \|", (ROOT / "docs/behaviour.md").read_text())
    assert documented == [f"{event.at - began:.1f}" for event in moments] and world.load(c) == 9
