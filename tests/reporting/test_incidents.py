"""Events in, stories out."""

from lbservice.reporting.digest import Digest, PoolDigest
from lbservice.reporting.incidents import MOST_INCIDENTS
from lbservice.store.records import Record
from tests.store.rig import DAY, NOON, Rig, flap


def event(second, server, kind, reason="", detail="", **more):
    if "began" in more:
        more["began"] += NOON
    return Record(int(second * 1000), NOON + second, "api", server, kind, reason, detail, **more)


def fell(second, server, cause="timeout", previous="ACTIVE", **more):
    return event(second, server, "transition", state="FAILED", previous=previous, cause=cause, **more)


def back(second, server):
    return event(second, server, "transition", state="PREFERRED")


def incidents(*records):
    digest = PoolDigest()
    for record in records:
        digest.tracker.add(record)
    return digest.incidents(10**6)[::-1]


def test_a_hang_is_told_from_its_first_sign_to_its_end():
    (incident,) = incidents(
        event(10, "cp1", "rescued", closed=2),
        fell(11, "cp1", began=9),
        event(11.4, "cp1", "closed", "failure", closed=8, target="cp2"),
        event(12, "cp1", "rescued", closed=1),
        event(20, "cp2", "closed", "drain", closed=5),
        event(27, "cp1", "transition", state="RECOVERING"),
        back(28, "cp1"),
    )
    assert incident.summary == (
        "cp1 hung at 12:00:09. 8 connections moved to cp2 in 2.4 s, 3 new ones were rescued, none was lost. "
        "It was back at 12:00:28."
    )
    assert (incident.began, incident.ended, incident.servers) == (NOON + 9, NOON + 28, ("cp1",))
    assert (incident.closed, incident.rescued, incident.lost, incident.refused) == (8, 3, 0, 0)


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
        "cp1 hung at 12:00:00, then stopped at 12:00:05, and failed 2 times in all. "
        "1 open connection was lost. It was back at 12:00:00 on 2026-03-02."
    )


def test_an_outage_of_everything_is_one_incident():
    (incident,) = incidents(
        *(fell(1, server, "refused") for server in "abcd"),
        event(3, "z", "outage", state="STANDBY", detail="HTTP 500", cause="error"),
        event(4, "", "refused", "no server", closed=7),
        event(8, "z", "return"),
        event(9, "d", "removed"),
        back(20, "a"),
        event(20, "z", "closed", "automatic failback", closed=2),
    )
    assert incident.summary == (
        "4 servers stopped at 12:00:01; z failed (HTTP 500) at 12:00:03. 7 clients were refused (no server), "
        "no open connection was lost so far. a and z were all back at 12:00:20. "
        "b and c are not back yet. d left the pool at 12:00:09. 2 connections moved back from the fallback."
    )
    assert (incident.ended, incident.refused, incident.closed) == (None, 7, 2)


def test_a_server_that_stays_dead_does_not_swallow_later_trouble():
    dead, later, last = incidents(
        fell(0, "a", "refused", "UNCHECKED"), fell(900, "b"), back(910, "b"), fell(911, "b")
    )
    assert dead.summary.startswith("a refused connections at 12:00:00") and dead.ended is None
    assert (later.servers, later.ended, last.began) == (("b",), NOON + 910, NOON + 911)


def test_a_stop_ends_an_incident_and_a_handover_does_not():
    (incident,) = incidents(fell(0, "a"), event(5, "", "handover", closed=9), event(5, "a", "handover"))
    assert (incident.ended, incident.closed) == (None, 0)
    (incident,) = incidents(fell(0, "a"), event(5, "a", "closed", "stop", closed=1), event(5, "", "stop"))
    assert (incident.ended, incident.closed) == (NOON + 5, 0) and "was not back" in incident.summary


def test_connections_closed_after_their_server_left_the_pool_still_count():
    (incident,) = incidents(
        fell(0, "a"), event(1, "a", "removed"), event(9, "a", "closed", "failure", closed=4)
    )
    assert incident.closed == 4


def test_refusals_with_no_failure_are_an_incident_and_planned_work_is_not():
    refusals = [event(second, "", "refused", "limit", closed=3) for second in (1, 2, 60)]
    assert [(i.refused, i.ended - i.began) for i in incidents(*refusals)] == [(6, 1), (3, 0)]
    assert not incidents(event(0, "a", "drain"), event(1, "a", "closed", "drain", closed=4), back(2, "a"))


def test_the_digest_joins_the_stored_events_to_new_ones_and_stays_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr("lbservice.reporting.digest.MAX_EVENTS", 1000)
    flap(tmp_path / "db", ["a:1", "b:1"], 4 * MOST_INCIDENTS + 400, NOON - 10, DAY)
    rig = Rig(tmp_path / "db")
    digest = Digest(rig.clock, rig.history)
    rig.clock.advance(0.055)
    rig.note(1, "c:1", "transition", state="FAILED")
    assert digest.problem and len(digest.of("api").incidents(9)) == 1
    assert rig.finish(digest.wait(5)) is None
    found = digest.of("api").incidents(10**6)
    assert len(found) == MOST_INCIDENTS and [i.servers for i in found[:3]] == [("c:1",), ("b:1",), ("a:1",)]
    assert digest.of("api").incidents(1, found[1].id) == [found[2]]
    assert digest.of("api").incidents(9, None, found[2].ended, found[0].began) == found[1:3]
    assert sum(map(len, digest.of("api").timelines.values())) <= 1500 and digest.known_since > NOON - DAY / 2
