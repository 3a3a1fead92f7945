"""A node's part in a fleet failback, with the real registry on the fake clock."""

from types import SimpleNamespace

from lbservice.fleet.failback import FailbackRun
from lbservice.fleet.orders import FailbackOrder
from tests.support.world import A, B, Mode, World


def obey(world, **order):
    """Returns a list, which gets the outcome."""

    def snapshot():
        servers = [
            SimpleNamespace(
                address=str(s.address),
                state=s.state.name,
                good=s.good,
                connections=s.connections,
                left_busy=0,
            )
            for s in world.registry.servers.values()
        ]
        return SimpleNamespace(servers=servers, policy="failover")

    outcomes = []
    FailbackRun(world.clock, world.registry, snapshot, FailbackOrder(1, **order), outcomes.append)
    return outcomes


def away_from_home(seed=0):
    world = World((A, B), seed=seed).run(5)
    home = world.registry.home()
    away = B if home == A else A
    world.registry.failback(away, 0, world.clock.now, "test")
    world.add_clients()
    world.run(1)
    assert world.registry.servers[away].connections == 1
    return world, home, away


def test_each_node_returns_to_its_first_choice_at_a_moment_of_its_own():
    moments = []
    for seed in range(20):
        world, home, away = away_from_home(seed)
        outcomes = obey(world, over=60)
        moments.append(world.time_until(lambda outcomes=outcomes: outcomes))
        assert outcomes[0].step == "done" and not world.registry.servers[away].connections
        assert world.registry.first_choice() == home
    assert max(moments) <= 61 and max(moments) - min(moments) > 20


def test_it_waits_for_a_first_choice_that_is_about_to_be_good():
    world, home, away = away_from_home()
    world.set_members([away])
    world.set_members([away, home])
    outcomes = obey(world)
    world.run(5)
    assert outcomes[0].step == "done" and world.registry.first_choice() == home


def test_a_target_that_is_not_good_is_reported_and_nothing_is_closed():
    world, home, away = away_from_home()
    world.set_mode(Mode.DEAD, home)
    outcomes = obey(world.run(15), server=str(home))
    world.run(11)
    assert outcomes[0].step == "set aside" and "FAILED" in outcomes[0].detail
    assert world.registry.servers[away].connections == 1


def test_a_target_that_fails_on_the_way_is_not_reported_as_done():
    world, home, _ = away_from_home()
    outcomes = obey(world, over=10**9)
    world.run(1).set_mode(Mode.DEAD, home)
    world.run(15)
    assert outcomes[0].step == "set aside" and "is no longer good" in outcomes[0].detail
