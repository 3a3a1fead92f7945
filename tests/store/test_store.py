"""The database, and the real process on a disk that misbehaves."""

import os
import resource
import signal
import sqlite3
import time
from contextlib import closing
from datetime import datetime

import pytest
from msgspec.structs import replace

from lbservice.store import database
from lbservice.store.database import Database
from lbservice.store.records import Record
from tests.support import needs
from tests.support.released import unpack_release


def sql(service, statement):
    with closing(sqlite3.connect(service.state / "lbservice.db")) as db, db:
        db.execute(statement)


def test_the_history_is_bounded_in_age_and_in_number(tmp_path):
    db, now = Database(tmp_path / "db"), time.time()
    old = Record(0, now - 31 * 86400, "api", "a:1", "added", "", "")
    db.write({}, [old], (now, now))
    assert db.after(-1, 1) == []
    db.write({}, [replace(old, id=n, time=now) for n in range(1, 100_011)], (now, now))
    assert [record.id for record in db.after(0, 1)] == [11]
    db.close()


def test_a_migration_keeps_the_data_and_a_failed_one_changes_nothing(tmp_path, monkeypatch):
    with closing(Database(tmp_path / "db")) as db:
        db.write({("api", "file default"): "a:1"}, [], (1, 1))
    released = database.MIGRATIONS
    monkeypatch.setattr(database, "MIGRATIONS", [*released, "DELETE FROM saved; NONSENSE"])
    with pytest.raises(sqlite3.OperationalError):
        Database(tmp_path / "db")
    monkeypatch.setattr(database, "MIGRATIONS", [*released, "ALTER TABLE events ADD COLUMN more"])
    with closing(Database(tmp_path / "db")) as db:
        assert db.saved() == {("api", "file default"): "a:1"}


def test_a_store_of_format_1_opens_whole(make_service):
    """The fixture is what the first release wrote. It must never be edited."""
    service = make_service({"servers": ["127.0.0.1:1"], "discovery": {"path": "missing"}})
    service.state.mkdir()
    script = (needs.ROOT / "tests/store/format-1.sql").read_text().replace("@now", str(time.time()))
    with closing(sqlite3.connect(service.state / "lbservice.db")) as db:
        db.executescript(script)
    service.start().wait_listed("127.0.0.1:2", "127.0.0.1:3")
    assert service.server("127.0.0.1:2")["drain"]["reason"] == "upgrade"
    assert service.pool()["default"] == "127.0.0.1:4"
    assert service.closings("127.0.0.1:2") == [("drain", 12)]


def test_acknowledged_changes_survive_kill_9(balance, make_server, hold):
    a, b, c, d = (make_server(name) for name in "abcd")
    service = balance(a, b)
    service.set_servers(a, c)
    service.wait_good(c)
    assert service.post("/api/pools/api/default", {"address": d}, "PUT").status == 200
    drain = service.act(a, "drain", reason="kernel").json["drain"]
    service.restart(signal.SIGKILL)
    assert {client.server for client in hold(service, 5)} == {"c"}
    assert set(service.servers()) == {str(a), str(c), str(d)}
    restored = service.server(a)["drain"]
    assert restored["reason"] == "kernel"
    assert (
        abs(
            datetime.fromisoformat(restored["deadline"]) - datetime.fromisoformat(drain["deadline"])
        ).total_seconds()
        < 1
    )
    assert service.history(a, "drain")[0]["reason"] == "kernel"
    service.act(a, "undrain")
    assert service.restart(signal.SIGKILL).server(a)["drain"] is None
    service.settings["pools"]["api"]["servers"] = [b]
    assert set(service.restart().servers()) == {str(b)}


def test_a_full_disk_refuses_changes_but_never_stops_the_proxy(balance, make_server, hold):
    a, b, c = (make_server(name) for name in "abc")
    service = balance(a, b, c)
    service.act(c, "drain")
    limits = resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    refused = service.act(a, "drain")
    assert refused.status == 503 and "nothing was changed" in refused.json["error"]
    assert service.server(a)["drain"] is None
    service.wait_warning("changes cannot be saved")
    assert service.act(c, "undrain").status == 503 and service.server(c)["drain"] is None
    assert service.act(b, "failback").status == 200 and hold(service)[0].server == "b"
    assert service.history(b, "failback")

    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, limits)
    service.wait(lambda: not service.pool()["warnings"])
    service.restart(signal.SIGKILL)
    assert [server["drain"] for server in service.servers().values()] == [None] * 3
    assert service.history(b, "failback")


def test_a_locked_store_holds_up_neither_traffic_nor_the_dashboard(balance, make_server, hold):
    a, b = make_server("a"), make_server("b")
    service = balance(a, b)
    with closing(sqlite3.connect(service.state / "lbservice.db", timeout=20)) as db:
        db.execute("BEGIN EXCLUSIVE")
        assert service.act(a, "drain").status == 503
        assert hold(service)[0].server and service.request("GET", "/").status == 200
    service.wait(lambda: service.act(a, "drain").status == 200)


def test_a_read_only_store_is_still_obeyed(balance, make_server, hold):
    needs.root("to mount a folder read-only")
    a, b = make_server("a"), make_server("b")
    service = balance(a, b)
    service.act(a, "drain")
    service.stop()
    mount = f'mount --bind -o ro {service.state} {service.state} && exec "$@"'
    service.start(runner=[needs.program("unshare"), "-m", "sh", "-c", mount, "sh", *service.process.args[:4]])
    service.wait_warning("changes cannot be saved")
    assert {client.server for client in hold(service, 5)} == {"b"}
    assert service.act(b, "drain", force=True).status == 503


def test_a_state_folder_that_cannot_be_made_does_not_stop_the_proxy(balance, make_server, hold):
    service = balance(make_server("a"), top={"state_dir": "lbservice.toml/state"})
    service.wait_warning("cannot be used")
    assert hold(service)[0].server == "a"


@pytest.mark.parametrize("damage", ["header", "pages"])
def test_a_corrupt_store_is_kept_aside(damage, balance, make_server):
    a, b = make_server("a"), make_server("b")
    service = balance(a, b)
    service.act(a, "drain")
    service.stop()
    path = service.state / "lbservice.db"
    keep = 0 if damage == "header" else 4096
    path.write_bytes(path.read_bytes()[:keep] + os.urandom(path.stat().st_size - keep))
    damaged = path.read_bytes()
    service.start().wait_good(a, b).wait_warning("the store was corrupt")
    assert [aside.read_bytes() for aside in service.state.glob("*.corrupt-*")] == [damaged]
    assert service.act(b, "drain").status == 200


def test_a_store_that_is_locked_at_the_start_is_obeyed_once_it_is_free(balance, make_server, hold):
    a, b, c = (make_server(name) for name in "abc")
    service = balance(a, b)
    service.set_servers(a, c)
    service.act(a, "drain", reason="kernel", force=True)
    service.stop()
    with closing(sqlite3.connect(service.state / "lbservice.db")) as db:
        db.execute("BEGIN EXCLUSIVE")
        service.start().wait_warning("Saved drains and lists apply once it can be read")
        assert hold(service)[0].server and service.act(a, "undrain").status == 503
        for path in (f"servers/{a}/history", "history", "incidents"):
            assert service.request("GET", f"/api/pools/api/{path}").status == 503
        assert service.request("GET", "/api/events", headers={"Last-Event-ID": "1"}).status == 503
        page = service.request("GET", "/pools/api")
        assert page.status == 200 and "The history cannot be read" in page.text
        assert "go back only to when lbservice started" in page.text
    service.wait_listed(a, c)
    assert service.server(a)["drain"]["reason"] == "kernel"
    assert {client.server for client in hold(service, 3)} == {"c"}
    service.wait(lambda: service.request("GET", "/api/pools/api/incidents").status == 200)


def test_the_first_releases_store_goes_on_and_then_survives_a_rollback_to_the_last(
    make_service, make_server, tmp_path
):
    a, b = make_server("a"), make_server("b")
    first = unpack_release(tmp_path / "first", "0.1.0")
    service = make_service({"servers": [a, b, "127.0.0.1:1"]}).start(env=first).wait_good(a, b)
    service.wait_state("127.0.0.1:1", "FAILED")
    service.act(a, "drain", reason="old")
    service.stop()

    service.start()
    oldest = service.get("/api/pools/api/incidents")["incidents"][-1]
    assert oldest["servers"] == ["127.0.0.1:1"] and oldest["ended"] and "lost" not in oldest["summary"]
    assert service.act(b, "drain", reason="new", force=True).json["drain"]["forced"]
    assert service.restart().server(b)["drain"]["forced"]
    service.stop()

    service.start(env=unpack_release(tmp_path / "last", "0.3.0"))
    assert [service.server(s)["drain"]["reason"] for s in (a, b)] == ["old", "new"]
    assert service.history(b, "drain") and service.request("GET", f"/pools/api/servers/{b}").status == 200
    assert not any("store" in warning for warning in service.pool()["warnings"])


def test_starts_stops_and_a_crash_are_recorded_when_they_happened(balance, make_server):
    a, b = make_server("a"), make_server("b")
    service = balance(a, b)
    service.settings["pools"]["api"]["servers"] = [a]
    service.restart()
    written = time.time()
    service.wait(lambda: time.time() > written + 3)
    killed = time.time()
    service.restart(signal.SIGKILL)

    def story(events):
        return [event for event in events[::-1] if event["kind"] != "transition"]

    assert [e["kind"] for e in story(service.history(a))] == ["added", "stop", "start", "stop", "start"]
    assert [e["kind"] for e in story(service.history(b))] == ["added", "stop", "removed"]
    clean, crash = story(service.get("/api/pools/api/history?kind=stop")["events"])
    assert "stopped" in clean["reason"] and "killed" in crash["reason"]
    assert abs(datetime.fromisoformat(crash["time"]).timestamp() - killed) < 2


def test_a_store_from_a_newer_version_is_left_untouched(balance, make_server, hold):
    a, b = make_server("a"), make_server("b")
    service = balance(a, b)
    service.stop()
    sql(service, "PRAGMA user_version = 99")
    before = (service.state / "lbservice.db").read_bytes()
    service.start().wait_good(a, b).wait_warning("from a newer lbservice")
    assert hold(service)[0].server and service.act(a, "drain").status == 503
    service.stop()
    assert (service.state / "lbservice.db").read_bytes() == before


def test_the_folder_is_private_and_a_second_process_is_refused(balance, make_server, make_service):
    first = balance(server := make_server())
    modes = {path.name: path.stat().st_mode & 0o777 for path in (first.state, *first.state.iterdir())}
    assert modes.pop("state") == 0o700 and set(modes.values()) == {0o600}
    second = make_service({"servers": [server]}, state_dir=first.state).launch()
    assert second.process.wait(30) == 1 and "another lbservice is using" in second.log
