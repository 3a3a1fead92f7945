"""A registry that takes over from another's state. The simulator tries that at every step of its runs."""

import zlib

import msgspec
import pytest

from lbservice.registry import STATE_VERSION, Kind
from lbservice.registry.state import PoolState
from tests.support.world import A, B, C, Mode, busy


def test_connections_that_a_dying_server_ended_just_before_are_still_counted_as_lost():
    world, serving = busy()
    world.hold_clients()
    world.run(2).set_mode(Mode.DEAD, serving)
    world.hand_over()
    assert [event.count for event in world.run(3).said(Kind.LOST)] == [8]


def test_a_handover_between_two_failures_does_not_hide_the_stampede():
    world, serving = busy()
    world.set_mode(Mode.HUNG, serving)
    world.run(5).hand_over()
    world.run(1).set_mode(Mode.HUNG, world.clients[0].server)
    assert world.run(4).said(Kind.STAMPEDE)


def test_connections_that_were_not_handed_over_are_no_longer_counted():
    world, serving = busy()
    world.registry.connection_found(serving, world.clock.now)
    world.drain(serving, 5)
    world.hand_over()
    assert world.registry.rows[serving].connections == 8
    assert world.run(6).closings == [(serving, "drain", 8)]


def test_with_no_state_the_connections_are_kept_and_their_server_stays_in_use():
    world, serving = busy()
    world.hand_over(with_state=False)
    world.set_members([A, B, C])
    assert world.run(100).add_clients()[0].server == serving and not world.closings


def test_with_no_state_a_removed_server_keeps_its_connections_for_the_drain_timeout():
    world, serving = busy()
    world.hand_over(with_state=False)
    world.set_members({A, B, C} - {serving})
    assert not world.run(59).closings
    assert world.run(2).closings == [(serving, "removal", 8)]


def test_with_no_state_clients_still_leave_the_default():
    world, _ = busy(listed=[], default=A)
    world.hand_over(with_state=False)
    world.set_members([B], default=A)
    assert world.run(2).closings == [(A, "automatic failback", 8)]


def test_a_state_that_cannot_be_read_changes_nothing():
    world, _ = busy()
    before = world.registry.export()
    with pytest.raises(msgspec.DecodeError):
        world.registry.take_over(before[:-9], {}, world.clock.now)
    assert world.registry.export() == before


def field_names(kind):
    """Of every record that a value of this type can hold."""
    fields = getattr(kind, "fields", ())
    parts = [*(field.type for field in fields), *getattr(kind, "types", ())]
    parts += filter(None, (getattr(kind, name, None) for name in ("item_type", "value_type")))
    return {f"{kind.cls.__name__}.{field.name}" for field in fields}.union(*map(field_names, parts))


def test_the_states_version_changes_with_its_fields():
    names = sorted(field_names(msgspec.inspect.type_info(PoolState)))
    assert "Trouble.since" in names
    advice = "put the new checksum here; if the old fields were in a release, raise STATE_VERSION too"
    assert (STATE_VERSION, zlib.crc32(" ".join(names).encode())) == (1, 2209293210), advice
