"""A registry that is restored from another's export is the same registry."""

import dataclasses
import random
from enum import Enum
from pathlib import Path

import msgspec
import pytest

from lbservice.base.address import Address, ResolvedAddress
from lbservice.base.errors import UserError
from lbservice.handover.manifest import Manifest
from lbservice.registry.events import Reason
from lbservice.registry.registry import Registry
from lbservice.registry.rules import Policy, Rules
from lbservice.registry.states import ACTIVE, FAILED
from lbservice.registry.transfer import ExportedRegistry
from tests.support.world import A, B, C, D, Mode, World

NAME = Address("api.test", 6443)
# What a new process starts afresh, or works out again at its first turn.
NOT_CARRIED = {"version", "dials", "least_loaded", "_hellos", "client_answered_at"}
NOT_CARRIED |= {"_news_at", "_deadline", "_seeking_refuge"}


def contents(registry):
    """All that can be reached from it, so that state which is added later cannot be forgotten."""
    found, parts = {"order": [address.label for address in registry.rows]}, [registry]

    def plain(value):
        if isinstance(value, Address):
            return value.label
        if isinstance(value, Enum | str | int | float | Rules | None):
            return value
        if isinstance(value, dict):
            return {plain(key): plain(item) for key, item in value.items()}
        if isinstance(value, list | frozenset):
            return sorted(map(plain, value), key=str)
        if dataclasses.is_dataclass(value):
            return attributes(value, [field.name for field in dataclasses.fields(value)])
        if value not in parts:
            parts.append(value)
        return type(value).__name__

    def attributes(value, names):
        items = {name: getattr(value, name) for name in names if name not in NOT_CARRIED}
        return {name: plain(item) for name, item in items.items() if not callable(item)}

    for part in parts:
        found[type(part).__name__] = attributes(part, vars(part))
    return found


def successor_of(world, events):
    data = msgspec.msgpack.encode(world.registry.export())
    registry = Registry(Rules(), "node0", world.clock.now, events.append, lambda: None)
    registry.restore(msgspec.msgpack.decode(data, type=ExportedRegistry))
    registry.set_rules(world.registry.rules, world.clock.now)
    return registry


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
def test_at_any_moment_the_successor_knows_all_and_has_nothing_to_say(rules):
    world, chance = World((A, B, C, NAME), D, rules).run(5), random.Random(1)
    world.add_clients(12)
    for _ in range(60):
        shake(world, chance)
        events = []
        world.registry.set_rules(rules, world.clock.now)
        assert contents(successor_of(world, events)) == contents(world.registry)
        assert not events


def test_a_manifest_of_format_1_stays_readable():
    """The file was packed by release 0.2.0. A field that is renamed, or added with no default, fails this."""
    data = (Path(__file__).parent / "format-1.msgpack").read_bytes()
    manifest = msgspec.msgpack.decode(data, type=Manifest)

    def is_within(old, new):
        if isinstance(old, dict):
            return all(key in new and is_within(item, new[key]) for key, item in old.items())
        return all(map(is_within, old, new)) if isinstance(old, list) else old == new

    assert is_within(msgspec.msgpack.decode(data), msgspec.msgpack.decode(msgspec.msgpack.encode(manifest)))
    registry = Registry(Rules(), "node0", 0, lambda event: None, lambda: None)
    registry.restore(manifest.pools["api"].registry)
    assert {ACTIVE, FAILED} <= {server.state for server in registry.servers.values()}
    assert any(Reason.DRAIN in server.evictions for server in registry.servers.values())
    assert ResolvedAddress(NAME, "192.0.2.1") in registry.servers
