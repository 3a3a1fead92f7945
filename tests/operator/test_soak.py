"""The soak with its default settings, on a fake clock, and what one look at a server finds."""

import math
from dataclasses import replace

import pytest

from lbservice.cli.commands import make_parser
from lbservice.fleet.report import OutageReport, ServerReport
from lbservice.operator.commands.waiting import WAIT_FOR_GOOD
from lbservice.operator.nodes import Node, Tolerance
from lbservice.operator.records import Baseline
from lbservice.operator.roll import soak
from lbservice.operator.roll.hosts import ETCD_PORT, NODE, READYZ
from lbservice.operator.roll.soak import Finding, examine, wait_until_soaked
from lbservice.terminal.exits import WaitedTooLong
from tests.support.fleet import A, B, C, drained, failing, fleet_of, good, missing, node, witness

D = "10.0.0.4:6443"
DEFAULTS = make_parser(["roll"]).parse_args(["roll", "--fleet", "--exec=true"])


class Clock:
    now = 0.0

    def sleep(self, seconds):
        self.now += seconds

    def soak(self, look, limit=WAIT_FOR_GOOD):
        return wait_until_soaked(lambda: look(self.now), DEFAULTS.soak, limit, lambda line: None)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(soak, "monotonic", lambda: clock.now)
    monkeypatch.setattr(soak, "sleep", clock.sleep)
    return clock


def down(*stretches):
    return lambda now: Finding(A, ["down"] if any(begin <= now < end for begin, end in stretches) else [])


def test_a_command_gets_half_an_hour():
    assert DEFAULTS.exec_timeout == 1800


@pytest.mark.parametrize(
    ("stretches", "done_at"),
    [([], 120), ([(0, 30)], 150), ([(15, 75)], 195), ([(0, 10), (129, 131)], 251), ([(15, 300)], 420)],
    ids=["never down", "a restart", "a late reboot", "a late blip", "a slow reboot"],
)
def test_a_server_must_be_well_for_two_minutes_without_a_break(clock, stretches, done_at):
    assert clock.soak(down(*stretches)) == A and clock.now == done_at


@pytest.mark.parametrize(
    "stretches",
    [[(0, 10), (30, math.inf)], [(begin, begin + 5) for begin in range(0, 9000, 25)]],
    ids=["it crashes 20 s after its start", "it does so again and again"],
)
def test_a_release_that_crashes_stops_the_roll_after_five_minutes(clock, stretches):
    with pytest.raises(WaitedTooLong, match=f"{A} had not recovered after 5 min.*: down"):
        clock.soak(down(*stretches))
    assert clock.now == 301


def test_a_failure_between_two_looks_and_a_successor_each_begin_the_soak_again(clock):
    clock.soak(lambda now: Finding(A, [], now - 50.5 if now > 55 else math.inf))
    assert clock.now == 171
    assert clock.soak(lambda now: Finding(A if now < 200 else D, [])) == D and clock.now == 320


def test_a_limit_does_not_cut_short_a_soak_that_is_going_well(clock):
    def slow_look(now):
        clock.sleep(1)
        return Finding(A, [])

    assert clock.soak(slow_look, limit=0) == A


class Hosts:
    def __init__(self, signs):
        self._signs = signs

    def signs(self, server, among):
        return set(self._signs.get(server, ())) & among


def look(*nodes, worked=(), works=None, **fields):
    return examine(fleet_of(*nodes, **fields), Hosts(works or {}), A, Baseline((A, B, C), worked))


def seeing(name, *servers):
    return node(name, *servers, good(B), good(C), discovers=True)


def test_a_drained_server_is_well_when_every_node_sees_it_pass():
    well, unwell = seeing("well", drained(A, "done")), seeing("unwell", failing(A))
    assert look(well).problems == []
    assert look(well, unwell).problems == [f"{A} is failing for unwell"]
    assert look(seeing("n", ServerReport(A, "RECOVERING"))).problems == []
    assert look(well, seeing("n", missing(A))).problems == [f"{A} is not listed for n"]
    assert look(well, unwell, tolerance=Tolerance(1)).problems == []
    assert look(unwell, tolerance=Tolerance(5)).problems
    assert "out of date" in look(well, outdated="no answer").problems[0]


def test_with_no_reports_the_server_itself_is_asked():
    assert look(Node("bare")).problems == [f"{A} does not answer that it is ready"]
    assert look(Node("bare"), works={A: [READYZ]}).problems == []


def test_only_what_worked_before_must_work_again():
    found = look(node("n"), worked=(ETCD_PORT, NODE), works={A: [NODE]})
    assert found.problems == ["etcd does not answer on port 2379 of 10.0.0.1"]


def test_a_successor_is_a_new_address_that_is_listed_while_the_old_one_is_not():
    assert look(seeing("n", good(A), good(D))).server == A
    assert look(seeing("n", missing(A))).server == A
    replaced = seeing("n", missing(A), good(D))
    found = look(replaced, worked=(ETCD_PORT, NODE, READYZ), works={A: [ETCD_PORT]})
    assert (found.server, found.problems) == (D, ["the Node of 10.0.0.4 is not Ready"])


def test_an_outage_that_is_over_by_the_time_of_its_report_still_counts():
    saw = witness("saw", 1000, [OutageReport(A, 990, 992)], [OutageReport(B, 998, 999)], clock_ahead=500)
    assert look(saw, node("n"), now=1000).failed_ago == pytest.approx(10, abs=1)
    assert look(saw, replace(saw, name="n", report=None), now=1000, tolerance=Tolerance(1)).failed_ago > 1e9
