"""The pace of checks, on a fake clock."""

from itertools import pairwise

import pytest

from lbservice.registry import Kind
from tests.support.world import HELLO, A, B, D, Mode, World, busy


def gaps(world, server, seconds):
    world.checks[server].clear()
    return [later - earlier for earlier, later in pairwise(world.run(seconds).checks[server])]


def test_checks_come_an_interval_apart_with_jitter():
    found = gaps(World([A]), A, 200)
    assert 0.9 <= min(found) < 0.92 and 1.08 < max(found) <= 1.1


def test_checks_hurry_while_a_server_is_on_its_way_to_failed():
    world = World().run(5)
    world.set_mode(Mode.NOT_READY, A)
    assert gaps(world, A, 5)[:4] == pytest.approx([0.5, 0.5, 1, 1], rel=0.1)


def test_a_hung_server_gets_two_second_opinions_and_then_one_check_in_each_timeout():
    world = World().run(3)
    world.replan(interval=0.1, timeout=2)
    world.run(1).set_mode(Mode.HUNG, A)
    assert gaps(world, A, 9) == pytest.approx([0.8, 0.8, 2, 2, 2])


def test_kept_servers_rest_until_they_are_needed():
    world = World([A], default=D)
    world.set_members([A], default=D, kept=[B])
    assert max(gaps(world, D, 10)) <= 1.1
    assert min(gaps(world, B, 60)) >= 9
    world.set_mode(Mode.DEAD, A)
    assert max(gaps(world.run(2.3), B, 3)) <= 1.1


def test_a_removed_server_is_checked_only_while_it_has_connections():
    world = World([A]).run(3)
    (client,) = world.add_clients()
    world.set_members([B])
    assert gaps(world, A, 5)
    client.leave()
    assert not gaps(world, A, 5)


def rate(world, seconds):
    world.checks.clear()
    return sum(map(len, world.run(seconds).checks.values())) / seconds


@pytest.mark.parametrize("clients", [0, 8])
def test_a_steady_node_checks_only_the_next_server_at_full_pace(clients):
    world, _ = busy(clients)
    assert rate(world, 50) == pytest.approx(3, abs=0.1)
    assert rate(world.run(20), 300) == pytest.approx(1.2, abs=0.03)


@pytest.mark.parametrize("news", ["a failed check", "a lost race", "an order"])
def test_news_wakes_every_resting_check_at_once(news):
    world, serving = busy()
    world.run(100)
    if news == "an order":
        world.failback()
    else:
        world.set_mode(Mode.NOT_READY if news == "a failed check" else Mode.HUNG, serving)
        world.add_clients(says=HELLO)
        world.time_until(lambda: world.said(Kind.SUSPECT) or world.registry.servers[serving].trouble)
    assert all(world.clock.now - checks[-1] < 1.2 for checks in world.run(0.01).checks.values())


def test_a_check_uses_a_new_connection_every_half_minute():
    assert World([A]).run(301).check_connections[A] == 10


def test_a_hung_server_holds_few_connections_of_ours():
    world = World([A]).run(3)
    world.set_mode(Mode.HUNG, A)
    assert max(len(world.run(0.1).sockets) for _ in range(600)) == 4
