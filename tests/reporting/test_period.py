"""What a period cost, from a real store on a fake clock."""

import math

from lbservice.base.address import Address
from lbservice.registry import Event, Kind
from lbservice.reporting.digest import Digest
from lbservice.store.census import Count, Unrecorded
from lbservice.store.finished import FinishedCounts
from lbservice.store.records import CRASHED
from tests.store.rig import DAY, NOON, Rig


def period(rig, since, until, finished=None):
    digest = Digest(rig.clock, rig.history)
    assert rig.finish(digest.wait(5)) is None
    return digest.period("api", NOON + since, NOON + until, finished or {})


def test_a_period_adds_up_every_ending_and_is_the_same_after_a_restart(tmp_path):
    rig = Rig(tmp_path / "db")
    for second, server, kind, more in [
        (0, "", "start", {}),
        (10, "a:1", "transition", {"state": "FAILED"}),
        (10, "", "cut-off", {}),
        (11, "a:1", "lost", {"closed": 1}),
        (12, "a:1", "closed", {"closed": 2, "ending": "lost"}),
        (13, "", "gave-up", {"closed": 4}),
        (14, "", "refused", {"closed": 8}),
        (15, "a:1", "rescued", {"closed": 100}),
        (30, "", "restored", {}),
        (31, "a:1", "closed", {"closed": 16, "ending": "moved"}),
        (40, "", "stall", {"seconds": 3}),
        (41, "", "handover", {"closed": 100}),
        (50, "b:1", "closed", {"closed": 32, "ending": "stopped"}),
        (55, "", "stop", {"closed": 64}),
    ]:
        rig.history.note(NOON + second, "api", server, kind, CRASHED if kind == "stop" else "", "", **more)
    rig.clock.advance(60)
    whole = period(rig, -100, 58, {"b:1": 7})
    assert whole.endings == {
        "": {"gave_up": 4, "refused": 8, "lost": 64},
        "a:1": {"lost": 3, "moved": 16},
        "b:1": {"stopped": 32, "finished": 7},
    }
    assert (whole.known, whole.cut_off, whole.stalled, whole.at_least) == (58, 20, 3, True)
    assert [(outage.server, outage.began) for outage in whole.outages] == [("a:1", NOON + 10)]
    early, late = period(rig, 0, 12), period(rig, 12, 58)
    assert (early.total("lost"), late.total("lost"), early.cut_off, early.at_least) == (1, 66, 2, False)
    rig.close()
    assert period(Rig(tmp_path / "db", NOON + 500), -100, 58, {"b:1": 7}) == whole


def test_a_run_of_give_ups_is_one_row_of_the_history_for_each_server(tmp_path):
    rig, servers = Rig(tmp_path / "db"), [Address(name, 1) for name in "abc"]
    for pause in [*[1] * 20, 300, 1]:
        for server in servers:
            rig.history.add("api", Event(rig.clock.now, server, Kind.GAVE_UP, "", "", None, False, count=2))
        rig.clock.advance(pause)
    assert [record.closed for record in rig.read()] == [2, 2, 2, 42, 42, 42]
    assert period(rig, 0, 1000).total("gave_up") == 132


def test_finished_connections_are_kept_for_a_month_in_few_sums(tmp_path):
    rig = Rig(tmp_path / "db", NOON - DAY / 2)
    counts = FinishedCounts("api", rig.store, rig.wall)
    for _ in range(40 * 12):
        counts.add({"a:1": 1, "b:1": 2})
        rig.offset += 7200
    midnight = rig.wall.now()
    days = [counts.between(midnight - (n + 1) * DAY, midnight - n * DAY) for n in range(30)]
    assert days == [{"a:1": 12, "b:1": 24}] * 30
    assert len(rig.store.saved("api", "finished")["sums"]) < 60


def run_and_crash(path, before_the_crash):
    rig = Rig(path)
    counts = FinishedCounts("api", rig.store, rig.wall)
    counts.add({"a:1": 5})
    waiting = [Count("", "gave-up", "", "", 44, None, None)]
    rig.store.unrecorded["api"] = lambda: Unrecorded(waiting, counts.unsaved())
    rig.clock.advance(0.6)
    before_the_crash(rig, counts)
    rig.clock.advance(0.3)
    rig = Rig(path, NOON + 10)
    counts, left = FinishedCounts("api", rig.store, rig.wall), rig.store.last_unrecorded["api"]
    counts.recover(left.finished)
    return counts.between(0, math.inf), [count.closed for count in left.counts]


def test_the_census_gives_back_what_a_crash_took_and_nothing_that_was_stored_since(tmp_path):
    def store_them(rig, counts):
        counts.save()
        rig.note(kind="gave-up", closed=44)

    assert run_and_crash(tmp_path / "one", lambda *_: None) == ({"a:1": 5}, [44])
    assert run_and_crash(tmp_path / "two", store_them) == ({"a:1": 5}, [])
