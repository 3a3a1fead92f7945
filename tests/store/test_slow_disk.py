"""On a disk that is too slow, what was answered is what a restart finds."""

import signal

import pytest

from lbservice.base.errors import Unavailable
from lbservice.store.database import peek
from lbservice.store.store import MayStillBeStored
from tests.store.rig import Rig

# While the file "slow" exists, a write lands and then never returns, as if its last fsync did not.
STUCK_AFTER_COMMIT = """
import os, time
from lbservice.store.database import Database
write = Database.write
def stuck(self, values, *rest):
    write(self, values, *rest)
    while len(values) > 1 and os.path.exists("slow"):
        time.sleep(0.05)
Database.write = stuck
"""


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path / "lbservice.db")
    rig.finish(rig.store.save("api", {"note": "old"}))
    rig.disk.delay = 12
    return rig


def refuse(rig, values):
    with pytest.raises(Unavailable, match="does not answer") as refusal:
        rig.finish(rig.store.save("api", values))
    return refusal.value


@pytest.mark.parametrize("crash_after", [0, 8, 14, 20, 40])
def test_refused_changes_are_gone_whenever_the_service_dies(rig, crash_after):
    refuse(rig, {"note": "refused", "new": 1})
    refuse(rig, {"other": 2})
    rig.clock.advance(crash_after)
    assert peek(rig.path)["api", "note"] == "old"
    for _ in range(2):
        again = Rig(rig.path)
        assert [again.store.saved("api", key) for key in ("note", "new", "other")] == ["old", None, None]
        again.close()
    assert not rig.path.with_suffix(".pending").exists()


def test_a_change_that_applies_unstored_is_found_with_its_event(rig):
    rig.store.save_soon("api", "note", "lifted")
    events = rig.note()
    with pytest.raises(Unavailable):
        rig.finish(rig.store.flush())
    again = Rig(rig.path)
    assert (again.store.saved("api", "note"), again.read()) == ("lifted", events)


def test_an_old_refusal_does_not_undo_a_later_change(rig):
    refuse(rig, {"note": "new"})
    pending = rig.path.with_suffix(".pending")
    left_over, rig.disk.delay = pending.read_bytes(), 0.001
    rig.clock.advance(30)
    rig.finish(rig.store.save("api", {"note": "new"}))
    pending.write_bytes(left_over)
    assert Rig(rig.path).store.saved("api", "note") == "new"


def test_it_says_so_when_it_cannot_overrule_the_write(rig):
    rig.spare_disk.delay = 12
    assert isinstance(refuse(rig, {"note": "refused"}), MayStillBeStored)


def test_a_refused_drain_is_not_in_force_after_a_crash(make_service, make_server, tmp_path):
    a, b = make_server("a", tls=False), make_server("b", tls=False)
    service = make_service({"servers": [a, b]})
    (tmp_path / "sitecustomize.py").write_text(STUCK_AFTER_COMMIT)
    service.start(env={"PYTHONPATH": str(tmp_path)}).wait_good(a, b)
    assert service.act(b, "undrain").status == 200
    (service.folder / "slow").touch()
    answer = service.act(a, "drain", force=True)
    assert answer.status == 503 and "nothing was changed, since" in answer.text
    service.stop(signal.SIGKILL)
    assert str(a).encode() + b'": {"since"' in (service.state / "lbservice.db").read_bytes()
    assert service.start().server(a)["drain"] is None
