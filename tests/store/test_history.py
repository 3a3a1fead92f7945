"""The store and the history, on a fake clock."""

import json
import sqlite3
from contextlib import closing

import pytest
from twisted.internet.defer import Deferred

from lbservice.base.address import Address
from lbservice.base.errors import Unavailable
from lbservice.registry import Event, Kind
from lbservice.store import database, store
from lbservice.store.query import Query
from lbservice.store.records import load_drains
from tests.store.rig import DAY, NOON, Rig, execute

DRAIN = {"since": NOON, "deadline": NOON, "over": 0, "reason": "", "actor": "", "fleet": False, "phase": 1}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "db"


@pytest.fixture
def rig(path):
    return Rig(path)


@pytest.fixture
def broken_writes(monkeypatch):
    def fail(*_):
        raise sqlite3.OperationalError("database or disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(database.Database, "write", fail)
        yield patch


def test_many_readers_each_get_the_whole_answer(rig):
    rig.note(100)
    rig.close()
    rig, pages = Rig(rig.path), []
    for _ in range(50):
        Deferred.fromCoroutine(rig.history.page(Query("api"))).addBoth(pages.append)
    rig.clock.advance(1)
    assert [len(page.records) for page in pages] == [100] * 50


def test_a_read_from_a_slow_disk_fails_and_the_next_one_works(rig):
    records = rig.note(3)
    rig.clock.advance(1)
    rig.disk.delay = 10
    for read in (rig.history.page(Query("api")), rig.history.after(0, 10)):
        with pytest.raises(Unavailable, match="cannot be read"):
            rig.finish(read)
    assert rig.finish(rig.history.after(records[0].id, 10)) == records[1:]
    rig.disk.delay = 0.001
    rig.clock.advance(60)
    assert rig.read() == records[::-1]


def test_what_could_not_be_written_is_read_and_written_later_but_a_refused_change_is_not(rig, broken_writes):
    records = rig.note(6000)
    with pytest.raises(Unavailable):
        rig.finish(rig.store.save("api", {"file default": "a:1"}))
    assert rig.finish(rig.history.after(0, 10_000)) == records
    broken_writes.undo()
    rig.close()
    again = Rig(rig.path)
    assert again.finish(again.history.after(0, 10_000)) == records
    assert again.store.saved("api", "file default") is None


def test_events_that_overflow_the_memory_are_counted_in_a_warning(rig):
    rig.note(store._MOST_UNWRITTEN + 7)
    assert rig.store.warnings == ["the history lacks 7 events, which could not be stored in time"]


@pytest.mark.parametrize("written", [0, 5, 9])
def test_stored_and_unwritten_events_answer_a_query_alike(rig, written):
    records = []
    for number, (server, kind) in enumerate([("a:1", "drain"), ("b:1", "stop"), ("", "stop")] * 3):
        if number == written:
            rig.clock.advance(1)
        rig.offset += 10
        records += rig.note(1, server, kind)
    if written == 9:
        rig.clock.advance(1)

    def found(**query):
        return [records.index(record) for record in rig.read(**query)]

    assert found() == [8, 6, 5, 3, 2, 0]
    assert found(server="b:1") == [7, 4, 1]
    assert found(kind="stop", limit=2) == [8, 5]
    assert found(before=records[6].id, limit=2) == [5, 3]
    assert found(after=records[2].id, limit=2) == [5, 3]
    assert found(since=records[3].time, until=records[6].time) == [5, 3]


def test_a_paced_closing_is_one_event_with_its_total_and_the_stream_has_its_steps(rig):
    def step(began):
        event = Event(
            rig.clock.seconds(), Address("a", 1), Kind.CLOSED, "drain", "", None, False, count=2, began=began
        )
        rig.history.add("api", event)

    rig.note()
    for number in range(1, 8):
        step(began=1.0)
        assert [record.closed for record in rig.read(limit=2)] == [2 * number, None]
        rig.clock.advance(0.07)
    step(began=2.0)
    rig.close()
    rig = Rig(rig.path)
    assert [record.closed for record in rig.read(kind="closed")] == [2, 14]
    assert [record.closed for record in rig.finish(rig.history.after(0, 100))] == [None] + [2] * 8


def test_a_week_is_kept_and_what_is_older_than_thirty_days_goes(rig, monkeypatch):
    monkeypatch.setattr(store, "_TOUCH", DAY)
    monkeypatch.setattr(store, "_HEARTBEAT", DAY)
    days = []
    for _ in range(7):
        days += rig.note(cause="timeout")
        rig.clock.advance(DAY)
    assert rig.read() == days[::-1]
    rig.clock.advance(26.5 * DAY)
    rig.finish(rig.store.flush())
    assert rig.read() == days[:3:-1]
    assert execute(rig.path, "SELECT count(*) FROM event_facts") == [(3,)]


def test_a_clock_that_jumps_ahead_erases_nothing_unless_it_stays_there(rig, monkeypatch):
    monkeypatch.setattr(store, "_TOUCH", DAY)
    monkeypatch.setattr(store, "_HEARTBEAT", 3600)
    (old,) = rig.note()
    rig.offset += 40 * DAY
    rig.clock.advance(120)
    rig.close()
    for _ in range(2):
        rig = Rig(rig.path, NOON + 41 * DAY)
        rig.close()
    rig = Rig(rig.path, NOON + 41 * DAY)
    rig.offset -= 40 * DAY
    rig.clock.advance(2 * DAY)
    assert rig.read() == [old] and all(began <= ended <= rig.wall.now() for began, ended in rig.store.runs)
    rig.offset += 40 * DAY
    rig.clock.advance(1.2 * DAY)
    assert rig.read() == []


@pytest.mark.parametrize(
    "damage",
    [
        {"since": "x"},
        {"deadline": None},
        {"over": -1},
        {"reason": 5},
        {"since": 1e300},
        {"phase": float("nan")},
    ],
)
def test_one_damaged_value_costs_only_itself_and_unknown_fields_cost_nothing(rig, damage):
    first, _, last = rig.note(3)
    rig.close()
    drains = {"a:1": DRAIN | {"ticket": 7}, "b:1": DRAIN | damage, "no port": DRAIN, "c:1": []}
    default = {"settings": [], "address": "d:1", "new": 1}
    for key, text in {"drains": json.dumps(drains), "default": json.dumps(default), "list": b"\xff{"}.items():
        execute(rig.path, "INSERT INTO saved VALUES ('api', ?, ?)", key, text)
    execute(rig.path, "UPDATE events SET time = 'x' WHERE id = ?", first.id + 1)
    execute(rig.path, "INSERT INTO runs VALUES ('x', 'y')")
    rig = Rig(rig.path, NOON + 10)
    assert list(load_drains(rig.store.saved("api", "drains"), rig.wall)) == [Address("a", 1)]
    assert (rig.store.saved("api", "default"), rig.store.saved("api", "list")) == (default, None)
    assert rig.read(limit=2) == [last, first] and len(rig.store.runs) == 2
    assert rig.finish(rig.history.after(0, 2)) == [first, last]
    assert len(rig.store.warnings) == 5 and "b:1" in str(rig.store.warnings)
    assert not list(rig.path.parent.glob("*.corrupt-*"))


def test_nothing_saved_is_overwritten_before_it_has_been_read(rig):
    rig.finish(rig.store.save("api", {"drains": {"a:1": DRAIN}}))
    rig.close()
    with closing(sqlite3.connect(rig.path)) as db:
        db.execute("BEGIN EXCLUSIVE")
        rig, loads = Rig(rig.path), []
    rig.store.on_late_load.append(lambda: loads.append(rig.store.saved("api", "drains")))
    rig.store.save_soon("api", "file default", "b:1")
    with pytest.raises(Unavailable, match="locked"):
        rig.finish(rig.store.save("api", {"drains": {}}))
    rig.close()
    assert loads == [{"a:1": DRAIN}]
    assert [Rig(rig.path).store.saved("api", key) for key in ("drains", "file default")] == [loads[0], "b:1"]


def test_only_the_first_corrupt_file_is_kept_aside(path):
    path.write_bytes(b"nonsense" * 100)
    rig = Rig(path)
    rig.clock.advance(1)
    path.write_bytes(b"nonsense" * 100)
    rig.note()
    rig.clock.advance(10)
    assert len(list(path.parent.glob("*.corrupt-*"))) == 1 and not rig.store.is_working


def test_a_successor_gets_all_that_was_not_written(rig):
    records = rig.note()
    rig.clock.advance(1)
    successor = Rig(rig.path, NOON + 1)
    records += rig.note(2)
    rig.store.save_soon("api", "file default", "a:1")
    successor.store.restore(json.dumps(json.loads(rig.store.export()) | {"later": 1}).encode())
    records += successor.note()
    successor.close()
    third = Rig(rig.path, NOON + 9)
    assert third.read() == records[::-1] and third.store.saved("api", "file default") == "a:1"
    assert len(third.store.runs) == 2
