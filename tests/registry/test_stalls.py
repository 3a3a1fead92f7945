"""Stalls that all the servers share, on a fake clock. They move nobody, and are no stampede."""

import pytest

from lbservice.registry import Kind, Rules
from tests.support.world import A, B, C, D, Mode, busy, every_phase


def visit(world, seconds):
    """Short connections come all the while, as kubectl's do."""
    for _ in range(round(seconds / 0.1)):
        world.add_clients(retry=None)[0].leave()
        world.run(0.095)


def stall(world, mode, first, apart):
    """Some servers change first, and the others follow."""
    world.set_mode(mode, *first)
    visit(world, apart)
    world.set_mode(mode, A, B, C)


@every_phase
@pytest.mark.parametrize("mode", [Mode.HUNG, Mode.VANISHED])
@pytest.mark.parametrize("seconds", [4, 14])
@pytest.mark.parametrize("apart", [0.3, 2.6])
def test_the_server_that_resumes_last_keeps_its_clients(seed, mode, seconds, apart):
    world, serving = busy(seed=seed)
    world.run(2).set_mode(mode, A, B, C)
    stall(world.run(seconds), Mode.UP, {A, B, C} - {serving}, apart)
    visit(world, 10)
    assert not world.closings and not world.said(Kind.STAMPEDE)


@every_phase
@pytest.mark.parametrize("quiet_for", [2, 100])
@pytest.mark.parametrize("apart", [1, 2.6])
@pytest.mark.parametrize("again_after", [5, 20])
def test_the_server_that_notices_first_that_etcd_stalls_keeps_its_clients(
    seed, quiet_for, apart, again_after
):
    world, serving = busy(seed=seed)
    world.run(quiet_for).is_chatty = False
    for _ in range(2):
        stall(world, Mode.NOT_READY, [serving], apart)
        visit(world, 6)
        stall(world, Mode.UP, {A, B, C} - {serving}, apart)
        visit(world, again_after)
    assert not world.closings and not world.said(Kind.STAMPEDE)


@every_phase
def test_a_server_whose_own_checks_are_late_is_no_refuge_yet(seed):
    world, serving = busy(seed=seed)
    world.run(3).is_chatty = False
    world.slow_check = 0.7
    world.run(3).set_mode(Mode.SLOW_CHECKS, *{A, B, C} - {serving})
    world.set_mode(Mode.OVERLOADED, serving)
    world.run(3).set_mode(Mode.OVERLOADED, A, B, C)
    assert not world.run(10).closings


@every_phase
def test_new_clients_avoid_a_server_that_answers_errors_before_its_old_ones_are_moved(seed):
    world, serving = busy(seed=seed)
    world.set_mode(Mode.NOT_READY, serving)
    assert world.run(2.3).add_clients()[0].server != serving and world.load(serving) == 8
    assert not world.run(2.4).load(serving)


@every_phase
@pytest.mark.parametrize(("mode", "limit"), [(Mode.HUNG, 6), (Mode.NOT_READY, 5)])
def test_a_server_that_does_not_recover_with_the_others_loses_its_clients(seed, mode, limit):
    world, serving = busy(seed=seed)
    world.set_mode(mode, A, B, C)
    world.run(14).set_mode(Mode.UP, *{A, B, C} - {serving})
    assert world.time_until(lambda: not world.load(serving)) <= limit


@every_phase
def test_a_server_that_hangs_after_answering_errors_frees_its_clients_within_three_seconds(seed):
    world, serving = busy(seed=seed)
    world.set_mode(Mode.NOT_READY, serving)
    world.run(1.2).set_mode(Mode.HUNG, serving)
    assert world.time_until(lambda: not world.load(serving)) <= 3


@every_phase
@pytest.mark.parametrize("fall", [1, 3])
@pytest.mark.parametrize("seconds", [3, 3.5, 4])
def test_a_spare_server_does_not_sleep_through_the_stall(seed, fall, seconds):
    world, serving = busy(seed=seed, rules=Rules(fall=fall))
    world.set_members([A, B, C], kept=[D])
    world.run(26 + seed).set_mode(Mode.HUNG, A, B, C, D)
    world.run(seconds).set_mode(Mode.UP, *{A, B, C, D} - {serving})
    world.run(2.6).set_mode(Mode.UP, serving)
    assert not world.run(5).closings


@pytest.mark.parametrize("fall", [1, 2, 3])
def test_a_server_that_the_stall_only_made_late_may_be_the_first_to_recover(fall):
    for phase in range(22):
        world, _ = busy(listed=[A], rules=Rules(fall=fall))
        world.set_members([A], kept=[D])
        world.run(33 + phase * 0.05).set_mode(Mode.HUNG, A, D)
        world.run(3).set_mode(Mode.UP, D)
        world.run(2.6).set_mode(Mode.UP, A)
        assert not world.run(5).closings, phase


@every_phase
def test_a_refuge_that_is_late_again_and_again_does_not_keep_the_clients_on_a_hung_server(seed):
    world, serving = busy(seed=seed, listed=[A, B])
    (other,) = {A, B} - {serving}
    world.slow_check, began = 0.7, world.clock.now
    world.set_mode(Mode.HUNG, serving)
    while world.load(serving):
        world.set_mode(Mode.SLOW_CHECKS if len(world.checks[other]) % 2 else Mode.UP, other)
        assert world.run(0.1).clock.now < began + 9


@every_phase
@pytest.mark.parametrize("fall", [1, 2, 3])
def test_a_pass_just_before_the_stall_makes_no_refuge(seed, fall):
    """The stall begins while the server in use is being checked, and another has passed during that check."""
    world, _ = busy(seed=seed, listed=[A], rules=Rules(fall=fall))
    world.is_chatty, world.slow_check = False, 0.9
    world.set_members([A, B, C])
    world.set_mode(Mode.SLOW_CHECKS, A)
    checks = len(world.run(10).checks[A])
    world.time_until(lambda: len(world.checks[A]) > checks)
    world.run(0.85).set_mode(Mode.HUNG, A, B, C)
    assert not world.run(10).closings


def test_a_brief_hang_of_its_own_does_not_cost_a_server_the_wait_in_the_next_stall():
    for seed in range(24):
        world, serving = busy(seed=seed)
        world.run(2).set_mode(Mode.OVERLOADED, serving)
        world.run(4).set_mode(Mode.UP, serving)
        stall(world.run(10), Mode.NOT_READY, [serving], 2.6)
        assert not world.run(6).closings, seed
