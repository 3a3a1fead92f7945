"""Nights of overlapping faults, total outages, drains and restarts, whose truth is sharp."""

import random
from itertools import pairwise

import pytest

from lbservice.proxy.endings import Endings
from lbservice.registry import RECOVERING, Policy, Rules
from lbservice.reporting import incidents, outages, witness
from tests.simulation.ledger import CAUSES, Ledger, RecordedWorld
from tests.simulation.outages import Audit, times_of
from tests.support.world import HELLO, PLAINTEXT, A, B, C, FakeClient, Mode

SERVERS = [A, B, C]
PATIENCE = 1.0
TCP_CLOSE = b"\x07"


class Visitor(FakeClient):
    """Comes once, and resets its connection if it has no answer in time."""

    def __init__(self, world):
        super().__init__(world, None, HELLO)
        world.clock.callLater(PATIENCE, self._leave_or_give_up)

    def _leave_or_give_up(self):
        if self.sock and not self.stream:
            self._world.ledger.quits.append(self._world.wall)
            self.has_quit = True
            self.sock.recv, self.sock.getsockopt = self._was_reset, lambda *_: TCP_CLOSE
            self.sock.arrive(b"")
        self.leave()

    def _was_reset(self, *_):
        raise ConnectionResetError


class Night:
    def __init__(self, seed):
        self.random, self.ledger, self.world = random.Random(seed), Ledger(), None
        self._rules = Rules(self.random.choice(list(Policy)))
        self.miscounts = []
        self._start({})
        for _ in range(10):
            self.random.choice(
                [*[self.fault] * 3, self.total_outage, self.blip, self.upgrade, self.restart]
            )()
        self.world.set_mode(Mode.UP, *SERVERS)
        self.wait(20, visitors=False)
        self._end_run()

    def _end_run(self, crashes=False):
        self.world.end_run(crashes)
        self.miscounts += [complaint for complaint in self.world.broken if complaint.startswith("endings")]

    def _start(self, modes):
        world = self.world = RecordedWorld(SERVERS, rules=self._rules, ledger=self.ledger)
        for server, mode in modes.items():
            world.set_mode(mode, server)
        world.run(6)
        for says in (PLAINTEXT, HELLO):
            world.add_clients(4, retry=0.7, says=says)
        self.wait(6)

    def wait(self, seconds, visitors=True):
        for _ in range(seconds):
            if visitors:
                Visitor(self.world)
            self.world.run(1 + self.random.random() / 5)

    def fault(self):
        server = self.random.choice(SERVERS)
        is_up = self.world.mode(server) is Mode.UP
        self.world.set_mode(self.random.choice(list(CAUSES)) if is_up else Mode.UP, server)
        self.wait(self.random.choice([17, 40]))

    def total_outage(self):
        self.world.set_mode(self.random.choice([Mode.HUNG, Mode.DEAD]), *SERVERS)
        self.wait(23)
        self.world.set_mode(Mode.UP, *SERVERS)
        self.wait(self.random.choice([12, 70]))

    def blip(self):
        """A server that has clients dies, refuses one, and is back before the second's counts are in."""
        world = self.world
        if all(world.mode(server) is Mode.UP for server in SERVERS):
            world.set_mode(Mode.DEAD, server := world.registry.first_choice())
            world.add_clients(1, retry=None)[0].leave()
            world.run(0.1).set_mode(Mode.UP, server)
            self.wait(15)

    def upgrade(self):
        world, server = self.world, self.random.choice(SERVERS)
        world.drained[server] = world.clock.now
        world.drain(server, force=True)
        self.wait(3)
        for mode in (Mode.DEAD, Mode.UP):
            world.set_mode(mode, server)
            self.wait(8)
        del world.drained[server]
        world.changed(server)
        world.registry.undrain(server, world.clock.now, "test")
        self.wait(3)

    def restart(self):
        self.wait(8, visitors=False)
        self._end_run(crashes=self.random.random() < 0.5)
        self.ledger.now += self.random.choice([1, 30])
        self._start(dict(self.world.modes))


class SharpAudit(Audit):
    """Nothing else happens close to a fault, so the counts must be exact."""

    cut_slack = 2.5

    def complaints(self):
        yield from super().complaints()
        ledger = self.ledger
        truth = {"lost": len(ledger.lost) + sum(count for _, count in ledger.crashes)}
        truth |= {"gave_up": len(ledger.quits), "refused": len(ledger.refusals)}
        for figure, count in truth.items():
            if (told := sum(getattr(incident, figure) for incident in self.incidents)) != count:
                yield f"{figure}: {told} are told, of {count}"
        for server, modes in ledger.modes.items():
            recoveries = [start for start, end, mode in modes.spells() if mode is Mode.UP and end > start]
            for first, second in pairwise(sorted(o.began for o in self.outages if o.server == server)):
                if not any(first < recovery < second for recovery in recoveries):
                    yield f"one outage of {server} is told as two"
        for outage in self.outages:
            span = (outage.server, outage.last_worked or outage.began, outage.ended)
            exact = ["closed", "lost"]
            # A server that refuses is left at once, with no race.
            is_silent = ledger.modes[outage.server].during(*span[1:]) <= {Mode.UP, Mode.HUNG}
            if is_silent and ledger.maybe_cut.during(*span[1:]) == {False}:
                exact.append("rescued")
            for figure in exact:
                if (count := len(times_of(getattr(ledger, figure), *span))) != getattr(outage, figure):
                    yield f"{count} were {figure}: {outage}"


def complaints(seed):
    night = Night(seed)
    return [*night.miscounts[:1], *SharpAudit(night.ledger).complaints()]


@pytest.mark.parametrize("seed", range(12))
def test_every_figure_is_true(seed):
    assert not complaints(seed)


def test_an_outage_ends_though_its_server_leaves_the_list_while_it_recovers():
    world = RecordedWorld([A, B], A).run(5)
    world.set_mode(Mode.DEAD, A)
    world.run(5).set_mode(Mode.UP, A)
    world.time_until(lambda: world.state(A) is RECOVERING)
    world.set_members([B], A)
    world.run(20).end_run()
    assert [outage.ending for outage in Audit(world.ledger).outages] == ["removed"]


@pytest.mark.parametrize(
    ("where", "name", "mistake", "complaint"),
    [
        (Endings, "gave_up", lambda self, server, reason: self.lost(server or A, ""), "endings: "),
        (Endings, "ended_by_server", lambda *_: None, "were accepted"),
        (witness.Witness, "review", lambda self: None, "cut_off: "),
        (incidents.IncidentTracker, "_resume", lambda self, record: None, "is told as two"),
        (incidents.IncidentTracker, "_note_quitters", lambda self, record: None, "gave_up: "),
        (incidents.IncidentTracker, "_charge", lambda *_: False, "were closed"),
        (outages.Outage, "began", property(lambda self: self.fall.time - 9), "it was up when"),
    ],
)
def test_it_catches_a_story_that_is_not_true(monkeypatch, where, name, mistake, complaint):
    monkeypatch.setattr(where, name, mistake)
    assert any(complaint in made for seed in range(12) for made in complaints(seed))
