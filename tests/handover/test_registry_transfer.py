"""A registry that is restored from another's export carries on where that one was."""

import random

import msgspec
import pytest

from lbservice.base.address import Address, ResolvedAddress
from lbservice.base.errors import UserError
from lbservice.registry.events import Kind
from lbservice.registry.registry import Registry
from lbservice.registry.rules import Policy, Rules
from lbservice.registry.transfer import ExportedPolicy, export_policy, restore_policy
from tests.support.world import A, B, C, D, Mode, World, busy

NAME = Address("api.test", 6443)


def todays_way(world):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(export_policy(world.registry)), type=ExportedPolicy)


def successor_of(world, policy, events):
    registry = Registry(Rules(), "node0", world.clock.now, events.append, lambda: None)
    restore_policy(registry, policy, world.serials(), world.clock.now)
    registry.set_rules(world.registry.rules, world.clock.now)
    return registry


def outlook(registry):
    """What operators and clients would notice if it were lost."""
    servers = {
        address.label: (
            (s.state, s.since, s.connections, s.drain, s.failing, s.slow, s.listed, s.dialable, s.preference),
            s.setbacks.demotion and s.setbacks.demotion.until,
            {reason: e for reason, e in s.evictions.items() if e.surplus},
        )
        for address, s in registry.servers.items()
    }
    rows = [(row.address, row.state, row.since, row.wanted) for row in registry.rows.values()]
    return servers, rows, registry.status, registry.status_since, registry.guard.refuge, registry.drains.fleet


def shake(world, chance):
    listed = [A, B, C, NAME]
    hosts = [A, B, C, D, ResolvedAddress(NAME, "192.0.2.1"), ResolvedAddress(NAME, "192.0.2.2")]
    registry, server, now = world.registry, chance.choice(listed), world.clock.now
    busiest = max(hosts, key=world.load)
    acts = [
        lambda: world.set_mode(chance.choice(list(Mode)), chance.choice(hosts)),
        lambda: world.set_mode(Mode.NOT_READY, busiest),
        lambda: world.set_mode(Mode.UP, *hosts),
        lambda: world.set_members(chance.sample(listed, 3), D),
        lambda: registry.set_records(NAME, ["192.0.2.1", "192.0.2.2"][: chance.randint(1, 2)], now),
        lambda: world.drain(server, 20, 20),
        lambda: registry.undrain(server, now, "test"),
        lambda: registry.set_fleet_drains(
            {a: world.new_drain(9, fleet=True) for a in listed[: chance.choice([0, 1, 4])]}, now
        ),
        lambda: world.failback(server, 20),
    ]
    try:
        chance.choice(acts)()
    except UserError:
        return
    world.run(chance.uniform(0.1, 6))


@pytest.mark.parametrize(
    "rules", [Rules(), Rules(policy=Policy.SPREAD, return_after=3), Rules(prefer=((B,),), return_after=3)]
)
def test_at_any_moment_the_successor_carries_on_and_has_nothing_to_say(rules):
    world, chance = World((A, B, C, NAME), D, rules).run(5), random.Random(1)
    world.add_clients(12)
    for _ in range(60):
        shake(world, chance)
        events = []
        successor = successor_of(world, todays_way(world), events)
        assert outlook(successor) == outlook(world.registry)
        assert not events
        assert export_policy(successor) == export_policy(world.registry)


def test_connections_that_a_dying_server_ended_just_before_are_still_counted_as_lost():
    world, serving = busy()
    world.hold_clients()
    world.run(2).set_mode(Mode.DEAD, serving)
    world.hand_over()
    assert [event.count for event in world.run(3).said(Kind.LOST)] == [8]


def test_with_no_policy_the_connections_are_still_counted_and_kept():
    world, serving = busy()
    registry = successor_of(world, None, [])
    registry.set_members([A, B, C], None, (), world.clock.now, "test")
    assert registry.servers[serving].connections == 8 and registry.first_choice() == serving
    assert not registry.advance(world.clock.now + 100, world.factory.last_byte)
