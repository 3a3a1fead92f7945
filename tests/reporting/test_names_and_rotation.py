"""Addresses that leave DNS, and what the history says of them."""

import pytest

from tests.discovery.test_absences import Cluster
from tests.registry.test_names import ONE, THREE, TWO, set_records
from tests.simulation.ledger import RecordedWorld
from tests.support.world import A, B, C, D, E, Mode


@pytest.fixture
def world():
    world = RecordedWorld([A, B])
    # The auditor knows nothing of names.
    world._read_countdowns = world.on_client_dial = lambda *_: None
    set_records(world, ONE, TWO, THREE)
    return world.run(5)


def outages(world):
    return [
        outage for incident in world.ledger.digest.incidents(world.wall, 9) for outage in incident.outages
    ]


def test_the_outage_of_an_address_ends_when_it_leaves_dns_and_not_at_a_drain(world):
    world.set_mode(Mode.DEAD, ONE)
    world.run(100).drain(A)
    assert [outage.ending for outage in outages(world.run(5))] == [None]
    set_records(world, TWO, THREE)
    (outage,) = outages(world.run(1))
    assert outage.ending == "removed" and "and that address left DNS at" in outage.summary


def test_it_goes_on_while_another_address_fails(world):
    world.set_mode(Mode.DEAD, ONE, TWO)
    world.run(5).set_mode(Mode.UP, ONE)
    assert [outage.ending for outage in outages(world.run(5))] == [None]
    world.set_mode(Mode.UP, TWO)
    assert [outage.ending for outage in outages(world.run(5))] == ["back"]


def test_an_address_that_dies_after_it_has_left_dns_is_no_outage(world):
    # A dial that is under way keeps it in the registry.
    world.registry.dial_started(ONE)
    set_records(world, TWO, THREE)
    world.set_mode(Mode.DEAD, ONE)
    assert world.run(15).registry.servers[ONE].failing and not outages(world)


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_dns_address_that_was_rotated_out_is_not_missing_when_it_dies(overlaps):
    cluster = Cluster(discovery="dns")
    if overlaps:
        cluster.discover(A, B, C, D)
        cluster.passes(A, B, C, D)
    cluster.members.discovered([A, B, D])
    assert cluster.members.is_retired(C) and not cluster.members.is_retired(B)
    cluster.clock.advance(5)
    cluster.passes(C)
    cluster.fails(C)
    assert not cluster.missing and not cluster.told
    # One that leaves with no successor is missed as before.
    cluster.discover(A, D)
    cluster.fails(B)
    assert cluster.missing == [B]
    cluster.discover(A, D, E)
    assert not cluster.missing
