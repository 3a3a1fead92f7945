"""A name with several addresses, on a fake clock."""

import pytest

from lbservice.base.address import ResolvedAddress
from lbservice.registry import ACTIVE, FAILED, Kind, Policy, Rules, Status
from tests.support.world import A, B, Mode, World

ONE, TWO, THREE = (ResolvedAddress(A, f"192.0.2.{n}") for n in (1, 2, 3))


def named(*addresses, listed=(A,), **options):
    world = World(listed, **options)
    set_records(world, *addresses)
    world.run(5).add_clients(4)
    return world


def set_records(world, *addresses):
    world.registry.set_records(A, [address.ip for address in addresses], world.clock.now)


@pytest.mark.parametrize("mode", [Mode.NOT_READY, Mode.HUNG, Mode.DEAD])
def test_clients_leave_a_bad_address_and_the_name_stays_good(mode):
    world = named(ONE, TWO)
    bad = world.clients[0].server
    world.set_mode(mode, bad)
    world.run(4).add_clients(20)
    assert (len(world.streams), world.load(bad)) == (24, 0)
    assert (list(world.registry.rows), world.state(A), world.registry.status) == ([A], ACTIVE, Status.OK)
    assert FAILED not in world.path_of(A)
    assert any(bad.ip in event.detail and event.cause for event in world.events)


def test_the_name_fails_when_its_last_address_does():
    world = named(ONE, TWO)
    world.set_mode(Mode.NOT_READY, ONE, TWO)
    assert world.run(4).state(A) is FAILED and not world.closings


def test_an_address_that_leaves_the_records_keeps_its_clients_while_it_works():
    world = named(ONE)
    set_records(world, TWO, THREE)
    assert world.run(600).add_clients()[0].server in (TWO, THREE) and world.load(ONE) == 4
    world.set_mode(Mode.NOT_READY, ONE)
    assert world.run(4).closings == [(A, "failure", 4)] and set(world.registry.servers) == {TWO, THREE}


@pytest.mark.parametrize("change", ["drain", "remove"])
def test_an_order_for_the_name_holds_for_all_its_addresses(change):
    world = named(ONE, TWO, rules=Rules(Policy.SPREAD, drain_timeout=1))
    set_records(world, TWO, THREE)
    world.set_members([A, B])
    world.run(3).drain(A) if change == "drain" else world.set_members([B])
    assert world.run(2).load(B) == 4
    assert len(world.said(Kind.DRAIN) + world.said(Kind.REMOVED)) == 1


def test_a_name_that_is_removed_and_listed_again_keeps_its_present_address():
    world = named(ONE)
    set_records(world, TWO)
    world.run(3).set_members([B])
    world.run(3).set_members([A])
    assert world.run(3).add_clients()[0].server == TWO
