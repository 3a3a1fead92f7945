from dataclasses import replace

import pytest
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule, run_state_machine_as_test

from lbservice.proxy.handshake_race import HandshakeRace
from lbservice.registry import FAILED, Criterion, Registry, Rules, closing, observe, order, rehearsal
from lbservice.registry.pace import Pace
from lbservice.reporting import explain, previews
from tests.simulation.auditor import AuditedWorld
from tests.simulation.ledger import RecordedWorld
from tests.simulation.machine import Machine
from tests.simulation.outages import Audit
from tests.simulation.test_outages import Visitor
from tests.simulation.words import WordAuditedWorld
from tests.support.world import HELLO, NONSENSE, PLAINTEXT, A, B, D, FakeClient, Mode


class MachineWithOutages(Machine):
    """Keeping the history makes each step much slower."""

    make_world = RecordedWorld
    has_discovery = False

    @rule(then=st.sampled_from([0.1, 1.5]))
    def a_client_comes_that_may_give_up(self, then):
        self.odd_clients.append(Visitor(self.world))
        self.world.run(then)

    def stop(self):
        self.world.end_run()
        self.world.broken += Audit(self.world.ledger).complaints()


def simulate(examples, machine=Machine):
    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=examples, stateful_step_count=40, phases=[Phase.generate], report_multiple_bugs=False
        ),
    )


def test_the_promises_hold():
    simulate(80, MachineWithOutages)


def test_they_hold_with_names_and_missing_servers():
    simulate(40)


def events_with_a_handover_at_every_step(keeps_its_state):
    """Either way, the checks and the races that are under way begin again, as they do in a new process."""
    events = []

    class Restless(Machine):
        def every_closing_is_on_record(self):
            events.extend(self.world.events)
            super().every_closing_is_on_record()

        @invariant()
        def hands_over(self):
            if keeps_its_state:
                self.world.registry.__init__ = self.world.registry.take_over = lambda *_: None
            self.world.hand_over()

    simulate(20, seed(1)(lambda: Restless()))
    return events


def test_a_handover_at_any_step_changes_no_later_event(monkeypatch):
    def forgetful(registry, *arguments):
        take_over(registry, *arguments)
        for server in registry.servers.values():
            server.setbacks.falls = ()

    expected, take_over = events_with_a_handover_at_every_step(keeps_its_state=True), Registry.take_over
    assert len(expected) > 500
    assert events_with_a_handover_at_every_step(keeps_its_state=False) == expected
    monkeypatch.setattr(Registry, "take_over", forgetful)
    assert events_with_a_handover_at_every_step(keeps_its_state=False) != expected


def test_a_server_that_rejoins_while_it_is_failed_has_an_outage():
    world = RecordedWorld([A], None).run(3)
    world.add_clients()
    world.set_members([])
    world.set_mode(Mode.HUNG, A)
    world.run(5).set_members([A])
    world.run(30).end_run()
    audit = Audit(world.ledger)
    assert [outage.cause for outage in audit.outages] == ["timeout"] and not list(audit.complaints())


def test_it_catches_checks_that_cut_the_only_server(monkeypatch):
    monkeypatch.setattr(closing, "find_refuges", lambda failing: [failing])
    monkeypatch.setattr(closing, "_checks_against_a_stall", lambda *_: {})
    with pytest.raises(AssertionError, match=r"connections (were|are) (cut|closed)"):
        simulate(500)


def test_it_catches_checks_that_make_a_server_undialable(monkeypatch):
    dial_order = order.dial_order
    monkeypatch.setattr(
        order, "dial_order", lambda pool: [s for s in dial_order(pool) if s.state is not FAILED]
    )
    with pytest.raises(AssertionError, match="promise 1: a client was refused"):
        simulate(500)


def audit(listed, before, after, says=PLAINTEXT):
    """The auditor's complaints about one scripted run. Chance takes too long to find these."""
    world = AuditedWorld(listed, D, Rules(drain_timeout=4))
    before(world.run(3))
    world.add_clients(says=says)
    after(world.run(0.1))
    return " ".join(world.run(20).broken)


def nothing(world):
    pass


def test_it_catches_clients_stuck_on_the_default(monkeypatch):
    run = ([], nothing, lambda world: world.set_members([A], D))
    assert not audit(*run)
    monkeypatch.setattr(closing, "_for_automatic_failback", lambda server, now: ())
    assert "promise 2: a client is on the unlisted" in audit(*run)


@pytest.mark.parametrize(
    ("mode", "slower"), [(Mode.HUNG, {"recent_byte": 7}), (Mode.NOT_READY, {"stall_spread": 6})]
)
def test_it_catches_a_failover_of_seven_seconds(mode, slower):
    def complaints(rules):
        world = AuditedWorld([A, B], None, rules).run(10)
        world.set_mode(mode, world.add_clients()[0].server)
        return " ".join(world.run(20).broken)

    assert not complaints(Rules())
    assert "too slow" in complaints(Rules(**slower))


def test_it_catches_clients_that_leave_the_default_late(monkeypatch):
    def complaints():
        world = AuditedWorld([A], D, Rules(drain_timeout=4))
        world.set_mode(Mode.DEAD, A)
        world.run(5).add_clients()
        world.run(10).set_mode(Mode.UP, A)
        return " ".join(world.run(20).broken)

    assert not complaints()
    monkeypatch.setattr(Pace, "_intervals", lambda self, now: 3.0)
    assert "promise 2: a client is on the unlisted" in complaints()


def test_it_catches_clients_moved_by_a_common_stall(monkeypatch):
    monkeypatch.setattr(closing, "_checks_against_a_stall", lambda *_: {})
    machine = Machine()
    machine.start([A, B], None, Rules(), 0, [PLAINTEXT], 1.5, False)
    serving = machine.world.run(3).clients[0].server
    with pytest.raises(AssertionError, match="a common stall moved clients"):
        machine.all_servers_stall(Mode.NOT_READY, 14, [serving], 2.6, after_a_calm=True)


def test_it_catches_a_local_error_that_never_counts(monkeypatch):
    def lose_the_address(world):
        lost.add(world.clients[0].server)
        world.set_mode(Mode.NO_SOURCE, *lost)

    def unless_lost(server, *facts):
        return None if server.address in lost else count(server, *facts)

    lost, count = set(), observe.count_check
    assert not audit([A, B], nothing, lose_the_address)
    lost.clear()
    monkeypatch.setattr(observe, "count_check", unless_lost)
    assert "promise 2: a client is on" in audit([A, B], nothing, lose_the_address)


def test_it_catches_a_hello_that_never_reaches_another_server(monkeypatch):
    run = ([A, B], lambda world: world.set_mode(Mode.HUNG, world.registry.first_choice()), nothing, HELLO)
    assert not audit(*run)
    monkeypatch.setattr(HandshakeRace, "_may_join", lambda self, candidate: False)
    monkeypatch.setattr(HandshakeRace, "move_off", lambda self, address: None)
    assert "promise 2: a TLS client is still unanswered" in audit(*run)


def test_of_a_client_that_is_handed_over_only_its_own_server_counts_as_tried(monkeypatch):
    def complaints():
        world = AuditedWorld([A, B], None).run(3)
        world.dials_at_once = True
        world.set_mode(Mode.NEW_ONES_CLOSE, A, B)
        FakeClient(world, None, HELLO)
        world.hand_over()
        assert world.run(1).refusals
        return " ".join(world.broken)

    assert not complaints()
    monkeypatch.setattr(HandshakeRace, "_next_in_order", lambda self: None)
    assert "promise 1: a client was refused" in complaints()


def words_of(script):
    """The complaints about what the balancer said in one scripted run."""
    world = WordAuditedWorld([A, B], D).run(5)
    world.add_clients(4)
    script(world.run(2), world.clients[0].server)
    return " ".join(world.run(15).broken)


def drain_after_a_preview(audit_name):
    def script(world, serving):
        def change(registry, now):
            registry.drain(serving, world.new_drain(3), now)

        def carry_out():
            world.drained[serving] = world.clock.now + 3
            change(world.registry, world.clock.now)

        world.hold_clients()
        getattr(world, audit_name)(change, carry_out)

    return script


def a_client_comes(world, serving):
    world.add_clients()


def it_misses_its_checks(world, serving):
    world.set_mode(Mode.OVERLOADED, serving)


def its_drain_is_forced_while_it_fails(world, serving):
    world.set_mode(Mode.OVERLOADED, A, B, D)
    world.run(5).drain(serving, 5, force=True)


def lie_with(monkeypatch, owner, name, twist):
    truth = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: twist(truth, *args))


def with_fates(twist):
    return explain, "fate", lambda truth, fates, *rest: truth(twist(list(fates)), *rest)


LIES = {
    "reason: the next client was to go to": (
        a_client_comes,
        (
            order,
            "choice",
            lambda truth, pool: (c := truth(pool)) and c._replace(server=order.dial_order(pool)[-1]),
        ),
    ),
    "it is untrue that an operator failed back": (
        a_client_comes,
        (explain, "why_chosen", lambda *_: explain.CHOSEN_SINCE[Criterion.PINNED]),
    ),
    "has connections that were to be closed": (
        it_misses_its_checks,
        with_fates(lambda fates: [replace(fate, deadline=fate.due) for fate in fates]),
    ),
    "drain closed connections that were 'kept": (
        its_drain_is_forced_while_it_fails,
        with_fates(lambda fates: fates[:1]),
    ),
    "before the time": (
        its_drain_is_forced_while_it_fails,
        with_fates(lambda fates: [replace(fate, deadline=fate.deadline + 60) for fate in fates]),
    ),
    "and they went to": (
        drain_after_a_preview("audit_where_clients_go"),
        (previews, "tell", lambda truth, rehearsal: truth(replace(rehearsal, next=rehearsal.before))),
    ),
    "and 4 were closed": (
        drain_after_a_preview("audit_what_is_closed"),
        (previews, "tell", lambda truth, rehearsal: truth(replace(rehearsal, closings={}))),
    ),
    "drain closed some after 3": (
        drain_after_a_preview("audit_what_is_closed"),
        (rehearsal, "Batch", lambda truth, count, first, last: truth(count, first / 2, last / 2)),
    ),
}


@pytest.mark.parametrize("complaint", LIES)
def test_it_catches_a_lie(monkeypatch, complaint):
    script, lie = LIES[complaint]
    assert not words_of(script)
    lie_with(monkeypatch, *lie)
    assert complaint in words_of(script)


def test_it_catches_blame_for_an_odd_client(monkeypatch):
    def script(world, serving):
        world.run(6).add_clients(retry=None, says=NONSENSE)

    def blame(registry, address, why, now):
        registry.race_lost(address, why, now)

    assert not words_of(script)
    monkeypatch.setattr(Registry, "request_recheck", blame)
    assert "a sound server became suspect" in words_of(script)
