import math

import pytest
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from lbservice.registry import closing, registry
from lbservice.registry.server import Server
from lbservice.registry.states import FAILED, STANDBY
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
    def judge(server, *situation):
        return math.inf if server.state is STANDBY and not server.drain else closing.judge(server, *situation)

    monkeypatch.setattr(registry, "judge", judge)
    with pytest.raises(AssertionError, match="promise 2"):
        simulate(500)
