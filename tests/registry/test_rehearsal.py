"""What previews, reasons and countdowns say, beside what then happens, on a fake clock."""

import re

import pytest

from lbservice.base.address import Address
from lbservice.base.errors import Refused
from lbservice.registry import Criterion, Policy, Registry, Rules, Wait, rehearse
from lbservice.reporting import explain
from lbservice.reporting.previews import tell
from tests.simulation.words import finish, seconds_in
from tests.support.world import A, B, C, D, Mode, World, busy, every_phase


def preview(world, change, *subjects):
    """It then makes the change."""
    before = world.registry.export(), len(world.events)
    told = tell(finish(rehearse(world.registry, change, world.factory.last_byte, world.clock.now)), subjects)
    assert (world.registry.export(), len(world.events)) == before
    change(world.registry, world.clock.now)
    return told


def drain(world, server, seconds):
    return lambda registry, now: registry.drain(
        server, registry.plan_drain(server, world.new_drain(seconds), True), now
    )


def members(listed, default=None):
    return lambda registry, now: registry.set_members(listed, default, (), now, "test")


def fate(world, address):
    server, now = world.registry.servers[address], world.clock.now
    return explain.fate(
        world.registry.fates(server, world.factory.last_byte(address), now), server.connections, now
    )


def test_every_criterion_and_every_wait_has_its_words():
    assert set(explain.CHOSEN_SINCE) == set(Criterion) and set(explain.WAITS) == set(Wait)


@pytest.mark.parametrize("change", ["undrain", "add"])
def test_a_good_server_takes_the_clients_off_the_default(change):
    world = World([A], D).run(3)
    world.drain(A)
    world.add_clients(6)
    if change == "undrain":
        told = preview(world, lambda registry, now: registry.undrain(A, now, "test"), A)
    else:
        told = preview(world, members([A, B], D), B)
    assert (
        told.closes == 6
        and "because of the automatic failback" in told.summary
        and "becomes good" in told.summary
    )
    assert world.time_until(lambda: not world.load(D)) <= told.within + 0.011


def test_under_spread_it_names_only_the_preferred_servers():
    world, _ = busy(rules=Rules(Policy.SPREAD, prefer=((A, B),)))
    told = preview(world, drain(world, A, 3 * 3600))
    late = "A connection may be closed up to 5 s later if busy."
    assert (told.next, told.summary) == (
        (str(B),),
        f"Closes 4 connections in 3 h. New connections go to {B}. {late}",
    )
    assert {client.server for client in world.add_clients(5)} == {B}
    assert fate(world, A) == "closed within 3 h, because of the drain, or up to 5 s later if busy"


def test_a_forced_drain_closes_what_failure_would_keep():
    world, _ = busy(listed=[A])
    world.set_mode(Mode.OVERLOADED, A)
    assert fate(world.run(5), A) == "kept, since no other server is known to work"
    told = preview(world, drain(world, A, 20))
    assert (told.closes, told.within, told.next) == (8, 20, ())
    assert fate(world, A) == "closed within 20 s, because of the drain, or up to 5 s later if busy"


@pytest.mark.parametrize(("seconds", "closes", "within"), [(300, 0, None), (10, 6, 10)])
def test_draining_a_removed_server_counts_only_what_it_brings_forward(seconds, closes, within):
    world, serving = busy(6)
    world.set_members({A, B, C} - {serving})
    told = preview(world, drain(world, serving, seconds))
    assert (told.closes, told.within) == (closes, within)
    assert ("closes 6 connections in 60 s, because of the removal" in told.summary) == (not closes)
    assert world.time_until(lambda: not world.load(serving)) == pytest.approx(within or 60, abs=0.02)


def test_a_removed_server_that_is_the_default_goes_on_taking_clients():
    world, _ = busy(listed=[A], default=A)
    told = preview(world, members([], A))
    assert (told.closes, told.next) == (0, (str(A),)) and "8 connections will be kept" in told.summary
    assert world.run(100).add_clients()[0].server == A and not world.closings


def test_a_drained_server_that_is_added_back_stays_drained():
    world, _ = busy(listed=[A, B])
    world.drain(A)
    world.set_members([B])
    assert f"{A} stays drained" in preview(world.run(1), members([A, B]), A).summary


def test_a_closing_that_it_only_puts_off_is_not_its_own():
    world, serving = busy()
    world.drain(serving, 300)
    world.set_members({A, B, C} - {serving})
    told = preview(world, members([A, B, C]))
    assert (told.closes, told.within) == (0, None) and "closes 8 connections in 5 min" in told.summary


@pytest.mark.parametrize(
    ("timeout", "over", "words"), [(1.5, 0, "within 2 s."), (9, 4, "within 9 s, and none in the first 5 s.")]
)
def test_no_time_is_rounded_the_wrong_way(timeout, over, words):
    world, serving = busy()
    assert (
        words in preview(world, lambda r, now: r.drain(serving, world.new_drain(timeout, over), now)).summary
    )


def test_it_foresees_that_a_401_is_a_failure_once_another_server_lets_the_check_in():
    world = World([A, B]).run(3)
    world.drain(B)
    world.set_mode(Mode.UNAUTHORIZED, A)
    world.run(3).add_clients(4)
    told = preview(world, lambda registry, now: registry.undrain(B, now, "test"))
    assert told.closes == 4 and world.time_until(lambda: not world.load(A)) <= told.within


@every_phase
def test_it_foresees_that_a_new_server_ends_the_refuge_of_one_that_answers_401(seed):
    world, _ = busy(seed=seed, listed=[A])
    world.set_mode(Mode.DEAD, C)
    world.set_members([A, C])
    world.is_chatty = False
    world.set_mode(Mode.HUNG, A)
    world.run(4).set_mode(Mode.UNAUTHORIZED, C)
    world.time_until(lambda: world.registry.good)
    told = preview(world.run(1), members([A, B, C]))
    promised = seconds_in(re.search(r"8 connections within ([^,]*)", told.summary)[1])
    assert world.time_until(lambda: not world.load(A)) <= promised


def test_it_names_no_exact_time_if_a_drain_may_come_back_into_force_before_it():
    world, _ = busy(1, listed=[A], rules=Rules(rise=3, drain_timeout=4))
    world.registry.set_fleet_drains({A: world.new_drain(4, 4, fleet=True, phase=0.3)}, world.clock.now)
    told = preview(world.run(10), members([B]))
    assert "Closes 1 connection within 4 s" in told.summary
    assert world.time_until(lambda: not world.load(A)) < 3.9


def test_an_undrain_tells_what_it_spares():
    world, serving = busy()
    world.drain(serving, 30)
    assert "spares 8 connections" in preview(world, lambda r, now: r.undrain(serving, now, "test")).summary
    assert not world.run(60).closings


def test_a_grace_counts_down_to_its_real_end():
    world, serving = busy()
    world.set_mode(Mode.OVERLOADED, serving)
    world.time_until(lambda: "closed" in (fate(world, serving) or ""))
    said = [fate(world.run(step), serving).split(",")[0] for step in (0, 4, 5)]
    assert said == [f"closed within {left} s" for left in (10, 6, 1)]
    assert world.time_until(lambda: not world.load(serving)) <= 1


def test_a_closing_that_only_waits_for_quiet_is_told_before_one_with_an_earlier_deadline():
    world, serving = busy(rules=Rules(drain_timeout=2))
    world.is_busy = True
    world.drain(serving)
    world.set_members({A, B, C} - {serving})
    assert fate(world.run(0), serving) == "closed within 5 s, because of the drain, as soon as they are quiet"


def test_a_strict_pool_tells_each_servers_own_trouble():
    world, _ = busy(listed=[A, B], rules=Rules(strict=True))
    world.drain(A)
    world.set_mode(Mode.DEAD, B)
    registry = world.run(3).registry
    told = explain.condition(registry, registry.choice(), world.clock.now)
    assert told.endswith(f"strict: {A} is drained; {B} refuses connections.")


def test_a_failback_tells_that_it_ends_the_guard():
    world, _ = busy()
    for _ in range(2):
        world.set_mode(Mode.NOT_READY, server := world.clients[0].server)
        world.run(5).set_mode(Mode.UP, server)
    told = preview(world.run(3), lambda registry, now: registry.failback(None, 0, now, "test"))
    assert "The stampede guard ends." in told.summary and not world.registry.guard


def test_it_raises_what_the_change_would():
    world, serving = busy()
    world.drain(serving)
    with pytest.raises(Refused, match="is drained"):
        preview(world, lambda registry, now: registry.failback(serving, 0, now, "test"))


def test_its_steps_are_bounded_and_it_still_finds_the_end(monkeypatch):
    """Each server's PREFERRED ends at a moment of its own, and each of those is a deadline."""
    servers = [Address(f"s{n}.invalid", 1) for n in range(100)]
    world, serving = busy(listed=servers, rules=Rules(rehearsal_work=2000))
    settles, settle = [], Registry.settle
    monkeypatch.setattr(Registry, "settle", lambda self, now: settles.append(now) or settle(self, now))
    told = preview(world, drain(world, serving, 7 * 86400))
    assert (told.closes, told.within) == (8, 7 * 86400) and len(settles) < 70
