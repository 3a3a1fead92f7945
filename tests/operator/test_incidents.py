"""The fleet's past, from what each node reports of its own."""

from dataclasses import replace

from lbservice.fleet.describe import bounded
from lbservice.fleet.report import OutageReport
from lbservice.operator.incidents import fleet_incidents, incident_document
from lbservice.operator.nodes import Node
from lbservice.operator.records import Logged, Records
from lbservice.operator.timeline import timeline
from tests.support.fleet import A, B, fleet_of, witness

NOW = 86400.0


def seen(began, ended, server=A, **facts):
    return OutageReport(server, began, ended, **{"cause": "timeout"} | facts)


def told(*nodes):
    return [incident.sentences for incident in fleet_incidents(fleet_of(*nodes, now=NOW))]


def test_nodes_whose_clocks_differ_tell_of_one_outage():
    nodes = [
        witness(f"n{n}", NOW, [seen(100 + n, 160, closed=2, lost=n)], clock_ahead=ahead, zone="ab"[n % 2])
        for n, ahead in enumerate((0, 3600, 1e6))
    ]
    (incident,) = fleet_incidents(fleet_of(*nodes))
    assert incident.sentences == [
        f"{A} did not answer for every node from 00:01:40 to 00:02:40 (60 s). Connections: 6 moved, 3 lost."
    ]
    (outage,) = incident_document(incident)["outages"]
    assert (outage["nodes"], outage["zones"]) == (["n0", "n1", "n2"], ["a", "b"])


def test_a_zones_long_outage_is_not_given_to_the_nodes_that_had_a_short_one():
    long = [witness(f"b{n}", NOW, [seen(100, 1000)], zone="b", cut_off=899.2, gave_up=2) for n in (1, 2)]
    short = [witness(f"a{n}", NOW, [seen(500, 520)], zone="a") for n in (1, 2)]
    assert told(*long, *short) == [
        [
            f"{A} did not answer for only zone b (all 2 nodes) from 00:01:40 to 00:16:40 (15 min).",
            f"{A} did not answer for only zone a (all 2 nodes) from 00:08:20 to 00:08:40 (20 s).",
            "For up to 15 min, only zone b (all 2 nodes) had no working server.",
            "4 clients gave up.",
        ]
    ]


def test_two_failures_close_together_stay_two():
    assert len(told(*(witness(name, NOW, [seen(108, 111)], [seen(100, 103)]) for name in "ab"))) == 2


def test_what_one_node_claims_is_its_own_and_swallows_nothing():
    shared = [seen(500, 520)], [seen(100, 120)]
    wild = witness("wild", NOW, [seen(0, None, "made-up:1")], *shared)
    *others, (claim,) = told(wild, witness("n", NOW, *shared))
    assert len(others) == 2 and claim.startswith("made-up:1 did not answer for only wild")


def test_an_outage_is_said_to_go_on_only_while_a_node_still_sees_it():
    watching = witness("n", NOW, [seen(100, None, planned=True)])
    assert told(watching) == [
        [f"{A}, which was drained, did not answer for every node from 00:01:40, and is not back."]
    ]
    assert told(replace(watching, ready=False))[0][0].endswith("no node that saw it has reported since.")


def test_a_node_with_no_report_is_not_taken_to_have_seen_nothing():
    fleet = fleet_of(witness("n", NOW, [seen(100, 120)]), Node("bare"), now=NOW)
    assert "for every reporting node" in fleet_incidents(fleet)[0].sentences[0]
    assert timeline(fleet, 8).unheard == 1


def test_orders_do_not_push_an_outage_off_the_timeline():
    orders = tuple(Logged(1000 * (200 + n), "drain", B) for n in range(100))
    past = timeline(fleet_of(witness("n", NOW, [seen(100, 120)]), now=NOW, records=Records(orders)), 8)
    assert (len(past.entries), past.left_out) == (8, 93) and past.entries[-1][1].outages
    assert [mark.kind for mark in past.lanes[A]] == ["outage"]


def test_an_outage_from_before_the_charts_left_edge_is_drawn_from_that_edge():
    dead = [seen(100, None, B)]
    later = [[seen(NOW - 10 * n, NOW - 10 * n + 1)] for n in range(1, 10)]
    past = timeline(fleet_of(witness("n", NOW, *later, dead), witness("m", NOW, dead), now=NOW), 8)
    assert past.began > 100 and [(mark.left, mark.width) for mark in past.lanes[B]] == [(0, 100)]


def test_a_long_text_is_cut_after_a_sentence_or_a_word():
    assert bounded("It stopped at noon. " * 9, 50) == "It stopped at noon. It stopped at noon. ..."
    assert bounded("connections " * 9, 50) == "connections connections connections ..."
    assert [len(bounded(text, 50)) for text in ("x" * 99, "\n" * 40, "x" * 50)] == [50, 50, 50]


def test_an_incident_with_many_outages_leads_with_what_cost_most_and_leaves_none_out():
    outages = [seen(100 + n, 200, f"cp{n}:1", lost=7 * (n == 13)) for n in range(14)]
    (sentences,) = told(witness("n", NOW, outages, cut_off=30, gave_up=2))
    assert "had no working server" in sentences[0] and sentences[1].startswith("cp13:1 ")
    assert "2 clients gave up." in sentences[:12]
    assert sum(sentence.startswith("cp") for sentence in sentences) == 14
