"""Events in, stories out."""

import pytest
from msgspec.structs import replace

from lbservice.base.endings import WHILE_STALLED
from lbservice.reporting.digest import Digest, PoolDigest
from lbservice.reporting.incidents import MOST_INCIDENTS
from lbservice.store.records import CRASHED, Record
from tests.store.rig import DAY, NOON, Rig, flap


def event(second, server, kind, reason="", detail="", **more):
    more |= {key: more[key] + NOON for key in ("began", "other_result") if more.get(key) is not None}
    more = {"watched": True, "expected": True if server else None, **more}
    return Record(int(second * 1000), NOON + second, "api", server, kind, reason, detail, **more)


def fell(second, server, cause="timeout", previous="ACTIVE", **more):
    worked = None if previous == "UNCHECKED" else more.get("began", second) - 1
    more = {"other_result": worked, "state": "FAILED", **more}
    return event(second, server, "transition", previous=previous, cause=cause, **more)


def back(second, server, **more):
    return event(second, server, "transition", state="PREFERRED", **more)


def restart(stopped, started, why="the service stopped", **more):
    return event(stopped, "", "stop", why, **more), event(started, "", "start")


def incidents(*records, now=100):
    digest = PoolDigest()
    for record in records:
        digest.add(record)
    return digest.incidents(NOON + now, 10**6)[::-1]


def from_an_earlier_release(*records):
    return incidents(*(replace(r, watched=None, expected=None, other_result=None) for r in records))


HANG = (
    event(10, "cp1", "rescued", closed=2),
    fell(11, "cp1", began=9),
    event(11.4, "cp1", "closed", "failure", closed=8, target="cp2"),
    event(12, "cp1", "rescued", closed=1),
    event(20, "cp2", "closed", "drain", closed=5),
    event(27, "cp1", "transition", state="RECOVERING"),
    back(28, "cp1"),
)


@pytest.mark.parametrize(("read", "unrecorded"), [(incidents, 0), (from_an_earlier_release, None)])
def test_a_hang_is_told_from_its_first_sign_to_its_end(read, unrecorded):
    (incident,) = read(*HANG)
    assert incident.summary == (
        "cp1 did not answer at 12:00:09, and was back at 12:00:28: "
        "8 connections were moved off it in 2.4 s, 3 new connections were rescued."
    )
    assert (incident.began, incident.ended, incident.servers) == (NOON + 9, NOON + 28, ("cp1",))
    assert (incident.closed, incident.rescued, incident.lost, incident.refused) == (8, 3, 0, 0)
    assert incident.cut_off == incident.gave_up == unrecorded
    (outage,) = incident.outages
    assert (outage.cause, outage.closed, outage.freed_in, outage.rescued) == ("timeout", 8, 2.4, 3)


def test_overlapping_outages_have_their_own_times_and_counts():
    (incident,) = incidents(
        fell(2, "a", began=0),
        event(2.6, "a", "closed", "failure", closed=8),
        fell(42, "b", began=40),
        event(42.6, "b", "closed", "failure", closed=7),
        back(50, "a"),
        fell(55, "a", "refused"),
        back(60, "b"),
    )
    assert [(o.server, o.began - NOON, o.ended, o.closed, o.freed_in) for o in incident.outages] == [
        ("a", 0, NOON + 50, 8, 2.6),
        ("b", 40, NOON + 60, 7, 2.6),
        ("a", 55, None, 0, None),
    ]
    assert incident.summary == " ".join(outage.summary for outage in incident.outages)


def test_a_change_of_cause_a_relapse_and_a_return_on_another_day():
    (incident,) = incidents(
        fell(0, "cp1"),
        event(5, "cp1", "cause", cause="error"),
        event(5.5, "cp1", "cause", cause="refused"),
        event(6, "cp1", "lost", closed=1),
        fell(9, "cp1", "refused", "RECOVERING"),
        back(DAY, "cp1"),
    )
    assert incident.summary == (
        "cp1 did not answer at 12:00:00, then refused connections at 12:00:05, failed 2 times in all, "
        "and was back at 12:00:00 on 2026-03-02: 1 open connection was lost."
    )


def test_what_a_resting_check_finds_has_a_window():
    (stop,) = incidents(fell(17, "a", "refused", began=16, other_result=6), back(40, "a", other_result=29))
    assert stop.outages[0].summary == (
        "a refused connections between 12:00:06 and 12:00:16, and was back between 12:00:29 and 12:00:40."
    )
    (silence,) = incidents(fell(17, "a", began=16, other_result=6))
    assert silence.summary.startswith("a last worked at 12:00:06, did not answer at 12:00:16, and is not")
    assert silence.outages[0].last_worked == NOON + 6


def test_an_outage_of_everything_says_how_long_and_who_gave_up():
    records = [
        event(2, "a", "gave-up", closed=3),
        *(fell(3, server, began=1) for server in "ab"),
        event(3, "", "cut-off", began=1),
        event(9, "", "gave-up", closed=55),
        event(26, "", "restored"),
        *(back(27, server) for server in "ab"),
    ]
    (incident,) = incidents(*records)
    assert incident.summary.endswith(
        " No server worked for 25 s, from 12:00:01. 58 clients gave up before any server had answered."
    )
    assert (incident.cut_off, incident.gave_up) == (25, 58)
    (so_far,) = incidents(*records[:5], now=11)
    assert so_far.cut_off == 10 and "No server has worked since 12:00:01." in so_far.summary


def test_clients_that_give_up_on_a_sound_server_are_no_incident_and_join_none():
    quitters = event(1, "b", "gave-up", closed=1), event(9, "b", "gave-up", closed=1)
    assert not incidents(*quitters)
    assert [i.gave_up for i in incidents(quitters[0], fell(2, "a"), quitters[1])] == [0]


def test_what_no_failed_server_caused_stands_apart():
    (incident,) = incidents(
        fell(0, "a", "refused"),
        event(5, "", "refused", "limit", "max_connections (8) is reached", closed=7),
        event(6, "b", "rescued", closed=2),
        event(7, "", "refused", "no server", "all refused", closed=1),
        fell(30, "b"),
    )
    assert incident.summary.endswith(
        " 7 clients were refused at 12:00:05 (max_connections (8) is reached)."
        " 1 client was refused at 12:00:07 (all refused)."
        " 2 new connections were rescued from b at 12:00:06, though it had not failed."
    )
    assert [outage.rescued for outage in incident.outages] == [0, 0] and incident.rescued == 2


def test_a_drained_servers_outage_is_planned_and_is_not_news():
    digest = PoolDigest()
    for record in (*HANG, fell(60, "b", "refused", drained=True)):
        digest.add(record)
    planned, news = digest.incidents(NOON, 9)
    assert planned.planned and planned.summary.startswith("Planned work. b, which was drained, refused")
    assert digest.news(NOON) == news and not news.planned
    overdue = digest.incidents(NOON + 1000, 9)[0].summary
    assert overdue.startswith("A drained server has been down for more than 15 min. b, which was drained")
    digest.add(fell(61, "c"))
    assert [outage.planned for outage in digest.news(NOON).outages] == [True, False]


def test_a_server_that_stays_dead_does_not_swallow_later_trouble():
    dead, later, last = incidents(
        fell(0, "a", "refused", "UNCHECKED"), fell(900, "b"), back(910, "b"), fell(911, "b")
    )
    assert dead.summary.startswith("a was already refusing connections at 12:00:00") and dead.ended is None
    assert (later.servers, later.ended, last.began) == (("b",), NOON + 910, NOON + 911)


def test_a_server_that_flaps_beside_a_dead_one_does_not_fill_one_incident():
    flaps = [record for n in range(1, 100) for record in (fell(9 * n, "b"), back(9 * n + 5, "b"))]
    sizes = [len(incident.outages) for incident in incidents(fell(0, "a"), *flaps)]
    assert max(sizes) == 20 and sum(sizes) == 100


def test_an_outage_goes_on_through_a_handover_and_a_restart():
    (incident,) = incidents(fell(0, "a"), event(5, "", "handover", closed=9), event(5, "a", "handover"))
    assert (incident.ended, incident.closed) == (None, 0)
    restarted = [fell(0, "a"), event(5, "a", "closed", "stop", closed=1), *restart(5, 65)]
    restarted += [event(65, "a", "start", state="UNCHECKED")]
    (incident,) = incidents(*restarted, fell(68, "a", previous="UNCHECKED"))
    assert incident.outages[0].summary == (
        "a did not answer at 12:00:00, and is not back yet (lbservice did not run for 60 s of that time)."
    )
    (incident,) = incidents(*restarted, back(66, "a"))
    assert "was back between 12:00:05 and 12:01:06" in incident.summary and incident.closed == 0
    (incident,) = from_an_earlier_release(*restarted)
    assert incident.ended == NOON + 5 and "was still not back" in incident.summary


@pytest.mark.parametrize(("worked", "count"), [(None, 1), (50, 2)])
def test_a_standbys_outage_goes_on_after_a_restart_unless_it_has_worked(worked, count):
    first = event(0, "z", "outage", state="STANDBY", cause="refused")
    again = event(60, "z", "outage", state="STANDBY", cause="refused", other_result=worked)
    assert len(incidents(first, *restart(5, 6), event(6, "z", "start", state="STANDBY"), again)) == count


@pytest.mark.parametrize(
    ("kind", "ending"), [("found", "back"), ("replaced", "replaced"), ("forgotten", "forgotten")]
)
def test_an_outage_outlasts_its_servers_place_in_the_list(kind, ending):
    dropped = fell(0, "a"), event(28, "a", "removed"), event(28, "a", "transition", state="STANDBY")
    assert incidents(*dropped)[0].ended is None
    (outage,) = incidents(*dropped, event(90, "a", kind))[0].outages
    assert (outage.ending, outage.ended) == (ending, NOON + 90)
    assert "left the pool at 12:00:28" in from_an_earlier_release(*dropped)[0].summary


def test_a_server_that_the_pool_has_given_up_counts_only_if_clients_meet_it():
    closing = event(9, "a", "closed", "failure", closed=4, expected=False)
    (incident,) = incidents(fell(0, "a"), event(1, "a", "removed", expected=False), closing)
    assert (incident.closed, incident.ended, incident.outages[0].ending) == (4, NOON + 9, "removed")
    assert not incidents(fell(0, "a", expected=False))
    (incident,) = incidents(fell(0, "a", expected=False), closing)
    assert (incident.closed, incident.began, incident.ended) == (4, NOON, NOON + 9)


def test_a_crash_is_an_incident_and_a_stop_is_not():
    assert not incidents(*restart(5, 9))
    (incident,) = incidents(*restart(5, 9, CRASHED, closed=8))
    assert incident.summary == (
        "lbservice was killed, or its machine went down, at 12:00:05, "
        "with 8 connections open at the last count, and ran again at 12:00:09."
    )
    assert (incident.lost, incident.outages, incident.ended) == (8, (), NOON + 9)


def test_refusals_with_no_failure_are_an_incident_and_a_drain_is_not():
    def refusals(*seconds):
        found = incidents(*(event(second, "", "refused", "limit", closed=3) for second in seconds))
        return [(i.refused, i.ended - i.began) for i in found]

    assert refusals(1, 2, 60) == [(6, 1), (3, 0)]
    assert refusals(*range(20), 50, 80, 300) == [(66, 80), (3, 0)]
    assert not incidents(event(0, "a", "drain"), event(1, "a", "closed", "drain", closed=4), back(2, "a"))


def test_the_digest_joins_the_stored_events_to_new_ones_and_stays_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("lbservice.reporting.digest.MAX_EVENTS", 1000)
    flap(tmp_path / "db", ["a:1", "b:1"], 4 * MOST_INCIDENTS + 400, NOON - 10, DAY)
    rig = Rig(tmp_path / "db")
    digest = Digest(rig.clock, rig.history)
    rig.clock.advance(0.055)
    rig.note(1, "c:1", "transition", state="FAILED")
    assert digest.problem and len(digest.of("api").incidents(NOON, 9)) == 1
    assert rig.finish(digest.wait(5)) is None
    pool = digest.of("api")
    found = pool.incidents(NOON, 10**6)
    assert len(found) == MOST_INCIDENTS and [i.servers for i in found[:3]] == [("c:1",), ("b:1",), ("a:1",)]
    assert pool.incidents(NOON, 1, found[1].id) == pool.incidents(NOON, 1, server="a:1") == [found[2]]
    assert pool.incidents(NOON, 9, None, found[2].ended, found[0].began) == found[1:3]
    assert sum(map(len, pool.timelines.values())) <= 1500 and digest.known_since > NOON - DAY / 2


@pytest.mark.parametrize(
    "closing",
    [
        {"reason": "failure", "ending": "lost"},
        # As 0.3.0 stored it, with no ending.
        {"reason": "dead peer", "detail": "the server stopped answering"},
    ],
)
def test_a_closing_with_nowhere_to_go_is_a_loss_and_no_move(closing):
    (incident,) = incidents(fell(0, "a"), event(30, "a", "closed", closed=6, **closing))
    assert (incident.closed, incident.lost, incident.outages[0].freed_in) == (0, 6, None)
    assert "moved" not in incident.summary and "6 open connections were lost" in incident.summary


@pytest.mark.parametrize("second", [5, 5000])
def test_an_incident_does_not_deny_what_a_stop_or_a_drain_closed_meanwhile(second):
    (incident,) = incidents(
        fell(0, "a"), event(second, "b", "closed", "stop", closed=8), *restart(second, 5009)
    )
    assert (incident.stopped, incident.closed, incident.lost) == (8, 0, 0)
    assert incident.summary.endswith("which closed 8 connections.")
    (incident,) = incidents(fell(0, "a"), event(second, "b", "closed", "drain", closed=8))
    assert incident.closed == 0 and "No connection" not in incident.summary


def test_counts_and_a_cut_off_that_a_crash_ended_are_lower_bounds():
    records = fell(0, "a"), event(0, "", "cut-off"), event(9, "", "gave-up", closed=149)
    assert not incidents(*records)[0].at_least
    (incident,) = incidents(*records, *restart(20, 21, CRASHED))
    assert incident.at_least and "At least 149 clients gave up" in incident.summary
    assert "No server worked for at least 20 s" in incident.summary


def test_a_stall_is_an_incident_if_it_is_long_or_clients_gave_up_in_it():
    assert not incidents(event(10, "", "stall", seconds=2))
    assert incidents(event(10, "", "stall", seconds=8))[0].stalled == 8
    quitters = event(11, "", "gave-up", WHILE_STALLED, closed=20)
    (incident,) = incidents(event(10, "", "stall", seconds=2), quitters)
    assert (incident.began, incident.ended, incident.servers) == (NOON + 8, NOON + 10, ())
    assert incident.summary == (
        "lbservice itself was stalled for 2 s, from 12:00:08. "
        "20 clients gave up before any server had answered."
    )


def test_a_drill_marks_only_its_own_servers_outage_and_only_if_that_ends_with_it():
    drill = event(0, "a", "drill", seconds=15)
    (incident,) = incidents(drill, fell(2, "a"), back(17, "a"))
    assert incident.drill and incident.outages[0].drill and incident.summary.startswith("Drill. a did not")
    (incident,) = incidents(drill, fell(2, "a"), fell(3, "b"), back(17, "a"))
    assert not incident.drill and [outage.drill for outage in incident.outages] == [True, False]
    assert not incidents(drill, fell(16, "a"), back(20, "a"))[0].drill
    digest = PoolDigest()
    for record in (drill, fell(2, "a")):
        digest.add(record)
    assert digest.news(NOON + 10).drill and not digest.news(NOON + 60).drill
