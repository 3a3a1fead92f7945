import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from lbservice.base.outcome import Outcome
from lbservice.proxy.handshake_race import HandshakeRace
from lbservice.registry import closing, evidence
from lbservice.registry.server import Server
from lbservice.registry.states import FAILED
from tests.simulation.machine import Machine


def simulate(examples):
    run_state_machine_as_test(
        Machine,
        settings=settings(
            max_examples=examples, stateful_step_count=40, phases=[Phase.generate], report_multiple_bugs=False
        ),
    )


def test_the_promises_hold():
    simulate(150)


def test_it_catches_checks_that_cut_the_only_server(monkeypatch):
    monkeypatch.setattr(closing, "find_refuge", lambda failing, servers: failing)
    with pytest.raises(AssertionError, match=r"connections (were|are) (cut|closed)"):
        simulate(500)


def test_it_catches_checks_that_make_a_server_undialable(monkeypatch):
    dialable = Server.dialable.fget
    monkeypatch.setattr(Server, "dialable", property(lambda s: dialable(s) and s.state is not FAILED))
    with pytest.raises(AssertionError, match="promise 1: a client was refused"):
        simulate(500)


def test_it_catches_clients_stuck_on_the_default(monkeypatch):
    monkeypatch.setattr(closing.Closing, "_for_automatic_failback", lambda self, server: None)
    with pytest.raises(AssertionError, match="promise 2"):
        simulate(500)


def test_it_catches_a_local_error_that_never_counts(monkeypatch):
    count = evidence.Evidence.count_check

    def unless_local(self, server, finding, *times):
        return None if finding.outcome is Outcome.NO_SOURCE else count(self, server, finding, *times)

    monkeypatch.setattr(evidence.Evidence, "count_check", unless_local)
    with pytest.raises(AssertionError, match="promise 2"):
        simulate(500)


def test_it_catches_a_handshake_race_that_nobody_joins(monkeypatch):
    monkeypatch.setattr(HandshakeRace, "_may_join", lambda self, candidate: False)
    with pytest.raises(AssertionError, match="promise 2"):
        simulate(500)
