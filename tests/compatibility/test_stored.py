"""What each release stored opens whole. ``save_stored.py`` says how the files in ``stored/`` were made."""

import json
import re
import sqlite3
import time
from contextlib import closing
from datetime import datetime

import pytest

from lbservice.operator.reader import read_orders
from tests.compatibility.save_stored import DEFAULT, FOLDER, POOL, A, B, what_it_knows
from tests.support.cluster import HOSTS
from tests.support.released import COMMITS

# Seconds since 1970, as SQLite or JSON spells them.
_SECONDS = re.compile(r"\b1\.\d+e\+09\b|\b1\d{9}\.\d+")
_TIMES = ("time", "began", "since", "deadline")


def restore_store(release, folder):
    """Moves its times forward, since events are kept for only 30 days. Returns by how many seconds."""
    script = (FOLDER / f"store-{release}.sql").read_text()
    shift = int(time.time()) - int(re.match(r"-- Written at (\d+)", script)[1])
    folder.mkdir()
    with closing(sqlite3.connect(folder / "lbservice.db")) as db:
        db.executescript(_SECONDS.sub(lambda seconds: repr(float(seconds[0]) + shift), script))
    return shift


def check_is_kept(then, now, shift):
    """Every field has the value that the release gave it. There may be more fields now."""
    for name, value in then.items():
        if name in _TIMES:
            moved = datetime.fromisoformat(now[name]) - datetime.fromisoformat(value)
            assert moved.total_seconds() == pytest.approx(shift, abs=0.01), (name, then)
        else:
            assert now[name] == value, (name, then)


@pytest.mark.parametrize("release", COMMITS)
def test_a_releases_store_opens_whole(release, network, make_service):
    then = json.loads((FOLDER / f"store-{release}.json").read_text())
    service = make_service(POOL)
    shift = restore_store(release, service.state)
    now = what_it_knows(service.start())

    assert (now["default"], now["listed"]) == (then["default"], then["listed"])
    assert list(now["drains"]) == list(then["drains"]) == [str(A)]
    # This one field is not stored. It tells whether another server is good just now.
    del then["drains"][str(A)]["set_aside"]
    check_is_kept(then["drains"][str(A)], now["drains"][str(A)], shift)
    for server, events in then["events"].items():
        by_id = {event["id"]: event for event in now["events"][server]}
        for event in events:
            check_is_kept(event, by_id[event["id"]], shift)
    oldest = service.get("/api/pools/api/incidents")["incidents"][-1]["outages"][0]
    assert (oldest["server"], oldest["closed"], oldest["ending"]) == (str(B), 1, "back")
    assert not [warning for warning in service.pool()["warnings"] if "store" in warning]


def orders_of(release):
    return read_orders(json.loads((FOLDER / f"orders-{release}.json").read_text()))


@pytest.mark.parametrize("release", COMMITS)
def test_a_releases_fleet_drain_is_read_whole(release):
    orders, _ = orders_of(release)
    (drain,) = (drain for drain in orders.drains.values() if drain.holder == "operator")
    assert (drain.server, drain.timeout, drain.over) == (A, 90, 30)
    assert (drain.reason, drain.by, orders.problems) == ("upgrade", "operator", ())


def test_holders_history_and_a_stopped_roll_are_read_whole():
    orders, records = orders_of("0.3.0")
    first, second = (f"{host}:6443" for host in HOSTS[:2])
    holds = {(str(drain.server), drain.holder) for drain in orders.drains.values()}
    assert holds == {(str(A), "operator"), (str(A), "backup-job"), (second, "roll")}
    assert (orders.undrain.server, orders.failback.server, orders.failback.over) == (second, first, 2)
    assert [order.server for order in orders.forgets] == [str(DEFAULT)]
    kinds = ["forget", "drain", "undrain", "failback", "roll", "drain", "roll", "drain", "drain"]
    assert [entry.kind for entry in records.history] == kinds
    assert (records.roll.servers, records.roll.done, records.roll.step) == ((second, first), 0, "exec")
