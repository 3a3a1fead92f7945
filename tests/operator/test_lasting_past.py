"""What the fleet says of an outage stays the same however many follow, or else says that it is incomplete."""

import math
import random

import msgspec
import pytest

from lbservice.fleet.past import facts_of, listing
from lbservice.fleet.report import MOST_OUTAGES, parse_report
from lbservice.operator.coverage import Coverage
from lbservice.operator.incidents import fleet_incidents, incident_document
from lbservice.operator.nodes import Node
from lbservice.reporting.snapshot import IncidentSnapshot, OutageSnapshot
from tests.support.fleet import A, B, C, fleet_of, report

NOW = 200_000.0
NAMES = "n1", "n2", "n3", "n4"


def outage(server, began, ended, closed=0, lost=0, rescued=0, **more):
    return OutageSnapshot(server, began, ended, "timeout", False, closed, None, rescued, lost, **more)


def incident(*outages, began=None, closed=0, lost=0, rescued=0, refused=0, **more):
    """The counts are those beyond the outages'. One with no outage needs ``began``."""
    ends = [o.ended for o in outages] or [began + 1]
    return IncidentSnapshot(
        0,
        min((o.began for o in outages), default=began),
        None if None in ends else max(ends),
        (),
        "Its story.",
        closed + sum(o.closed for o in outages),
        lost + sum(o.lost for o in outages),
        rescued + sum(o.rescued for o in outages),
        refused,
        outages,
        **more,
    )


def member(name, incidents, watched=((0, math.inf),)):
    """A node with those incidents, oldest first, as the commands read its report."""
    facts = [found for one in reversed(incidents) if (found := facts_of(one))]
    sent = msgspec.json.encode(report(written=NOW, **listing(facts, watched)._asdict()))
    return Node(name, report=parse_report(sent.decode()), written=NOW - 0.5)


def told(*nodes):
    """Oldest first."""
    return [incident_document(found) for found in reversed(fleet_incidents(fleet_of(*nodes, now=NOW)))]


def total_outage():
    return incident(*(outage(server, 100, 160, lost=2) for server in (A, B, C)), cut_off=60, gave_up=5)


def short_outages(count, start=1000, **counts):
    return [incident(outage(A, start + 100 * n, start + 100 * n + 3, **counts)) for n in range(count)]


@pytest.mark.parametrize("counts", [{}, {"closed": 3}])
def test_one_nodes_21_short_outages_leave_a_total_outage_as_it_was(counts):
    others = [member(name, [total_outage()]) for name in NAMES[1:]]
    (before,) = told(member("n1", [total_outage()]), *others)
    flapping = member("n1", [total_outage(), *short_outages(21, **counts)])
    assert told(flapping, *others)[0] == before
    assert "every node had no working server" in before["summary"] and before["lost"] == 24
    assert Coverage(fleet_of(flapping, *others)).leaving_out(0, NOW) == [flapping]


def test_lone_rescues_take_no_place_in_a_report():
    rescues = [incident(began=1000 + 100 * n, rescued=1) for n in range(50)]
    assert member("n", [total_outage(), *rescues]).report == member("n", [total_outage()]).report


def test_a_node_that_left_an_outage_out_is_not_taken_to_have_missed_it():
    harmless = incident(outage(B, 100, 160))
    first, *_ = told(member("n1", [harmless]), member("n2", [harmless, *short_outages(21, closed=1)]))
    assert (first["incomplete"], first["unheard"], first["outages"][0]["unheard"]) == (True, ["n2"], ["n2"])
    assert "for at least n1 from" in first["summary"] and "only" not in first["summary"]


def test_a_node_is_no_witness_before_it_first_ran_or_while_it_was_stopped():
    saw = member("saw", [incident(outage(A, 100, 160))])
    for watched, unheard in (
        ([(500, math.inf)], ["n"]),
        ([(0, 90), (170, math.inf)], ["n"]),
        ([(0, 200), (900, math.inf)], []),
        ([(0, 120), (121, math.inf)], []),
    ):
        assert told(saw, member("n", [], watched))[0]["unheard"] == unheard


def test_a_full_list_from_0_3_0_covers_only_the_time_since_its_oldest_outage():
    saw = member("saw", [incident(outage(B, 100, 160))])
    for count, unheard in ((MOST_OUTAGES - 1, []), (MOST_OUTAGES, ["old"])):
        old_report = report(written=NOW, past=member("old", short_outages(count)).report.past)
        assert told(saw, Node("old", report=old_report, written=NOW))[0]["unheard"] == unheard


def test_the_newest_outages_and_any_that_lasts_stay_however_little_they_cost():
    incidents = [incident(outage(C, 1, None)), *short_outages(30, lost=9), *short_outages(2, start=9000)]
    kept = [o.began for o in member("n", incidents).report.outages]
    assert len(kept) == MOST_OUTAGES and {1, 9000, 9100} <= set(kept)


def test_the_fleet_counts_failbacks_crashes_and_stops_as_the_node_does():
    own = [
        incident(outage(A, 100, 160, closed=2, lost=1), closed=3, lost=4, stopped=5, at_least=True),
        incident(began=900, lost=8),
    ]
    first, crash = told(member("n", own))
    assert [(f["closed"], f["lost"], f["stopped"]) for f in (first, crash)] == [(5, 5, 5), (0, 8, 0)]
    assert "Other connections: 3 moved, 4 lost, 5 closed because" in first["summary"] and first["at_least"]
    assert crash["summary"] == "On n: Its story."


def test_a_drill_is_none_of_the_fleets_outages():
    assert told(member("n", [incident(outage(A, 100, 115, closed=2, drill=True))])) == []


def test_a_cut_off_stays_with_its_outages_when_later_ones_join_the_incident():
    def node(name, *later):
        outages = outage(A, 100, 700), outage(B, 101, 160), *later
        return member(name, [incident(*outages, cut_off=59, gave_up=5)])

    flaps = [outage(B, 200 + 10 * n, 203 + 10 * n) for n in range(30)]
    first = told(node("n1", *flaps), node("n2"))[0]
    assert (first["cut_off_nodes"], first["gave_up"]) == (["n1", "n2"], 10)


def random_trouble(chance, start):
    """For each node that meets it, its incident. Most trouble is one node's, and most costs nothing."""
    nodes = chance.sample(NAMES, chance.choice([1, 1, 1, 2, 4, 4]))
    servers = chance.sample([A, B, C], chance.choice([0, 1, 1, 1, 2, 3]))
    length, most = chance.uniform(10, 200), chance.choice([0, 0, 9])

    def counts(*names):
        return {name: chance.randint(0, most) for name in names}

    def seen():
        began = start + chance.uniform(0, 5)
        outages = [outage(s, began, began + length, **counts("closed", "lost", "rescued")) for s in servers]
        cut_off = length if len(servers) == 3 else 0
        return incident(*outages, began=began, cut_off=cut_off, **counts("closed", "lost", "gave_up"))

    return {name: seen() for name in nodes}


@pytest.mark.parametrize("seed", range(25))
def test_later_outages_never_change_an_earlier_one_except_to_mark_it_incomplete(seed):
    chance, histories = random.Random(seed), {name: [] for name in NAMES}
    # What the fleet first said of each trouble, by the thousand seconds in which it happened.
    first_told, marked = {}, 0
    for slot in range(1, 50):
        for name, met in random_trouble(chance, 1000 * slot + 100).items():
            histories[name].append(met)
        nodes = [member(name, history) for name, history in histories.items()]
        now_told = {}
        for found in told(*nodes):
            now_told.setdefault(found["id"] // 1_000_000, []).append(found)
        first_told[slot] = now_told.get(slot, [])
        coverage = Coverage(fleet_of(*nodes, now=NOW))
        for earlier, before in first_told.items():
            if (after := now_told.get(earlier, [])) == before:
                continue
            marked += 1
            lacking = {node.name for node in coverage.leaving_out(1000 * earlier, 1000 * earlier + 999)}
            assert lacking, "it changed, though every list is said to be complete"
            assert all(found in before or found["incomplete"] for found in after)
            # Whoever is gone from it is named as unheard, and nobody is added.
            assert sighted(after) <= sighted(before)
            assert {name for _, name in sighted(before) - sighted(after)} <= lacking
            for found in (o for one in after for o in one["outages"]):
                gone = {
                    name for server, name in sighted(before) - sighted(after) if server == found["server"]
                }
                assert gone <= set(found["unheard"]) and not (gone and "only" in found["summary"])
    assert marked, "no list overflowed, so nothing was tested"


def sighted(incidents):
    return {(o["server"], name) for found in incidents for o in found["outages"] for name in o["nodes"]}
