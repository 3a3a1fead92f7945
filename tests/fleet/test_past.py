"""A report's past, from a real store on a fake clock."""

from types import SimpleNamespace

import msgspec

from lbservice.fleet.past import NodePast
from lbservice.fleet.report import MOST_OUTAGES, parse_report
from lbservice.reporting.digest import Digest
from tests.store.rig import DAY, NOON, Rig
from tests.support.fleet import A, B, report


class Node:
    def __init__(self, path):
        self.rig = rig = Rig(path)
        rig.history.note(NOON, "api", "", "start", "", "")

    def outage(self, server, lost=0):
        for kind, facts in (("transition", {"state": "FAILED"}), ("lost", {"closed": lost})):
            self.rig.history.note(self.rig.wall.now(), "api", server, kind, "", "", **facts)
        self.rig.offset += 5
        self.rig.history.note(self.rig.wall.now(), "api", server, "transition", "", "", state="HEALTHY")

    def begin_reporting(self):
        rig = self.rig
        digest = Digest(rig.clock, rig.history)
        assert rig.finish(digest.wait(5)) is None
        reader = SimpleNamespace(
            name="api",
            incidents=lambda limit, since, **more: digest.of("api").incidents(
                rig.wall.now(), limit, since=since, **more
            ),
            period=lambda since, until: digest.period("api", since, until, {}),
        )
        self.past = NodePast(lambda: reader, rig.history, digest, rig.wall)

    def report(self):
        return parse_report(msgspec.json.encode(self.past.added_to(report())).decode())


def lost_in(sent):
    return sum(server.endings[2] for day in sent.days for server in day.servers)


def test_a_long_past_is_read_in_steps_and_is_not_called_complete_before_it_is(tmp_path):
    node = Node(tmp_path / "db")
    node.outage(B, lost=7)
    for _ in range(250):
        node.rig.offset += 1500
        node.outage(A)
    node.begin_reporting()
    first = node.report()
    assert B not in {outage.server for outage in first.outages} and lost_in(first) == 0
    assert min(since for since, _ in first.complete_earlier) > NOON + DAY
    node.report()
    last = node.report()
    assert len(last.outages) == MOST_OUTAGES and last.outages[-1].server == B and lost_in(last) == 7
    assert sum(server.outages for day in last.days for server in day.servers) == 251


def test_outages_leave_a_report_after_a_week_and_its_totals_after_30_days(tmp_path):
    node = Node(tmp_path / "db")
    node.begin_reporting()
    assert not node.report().outages
    node.outage(A, lost=2)
    held = []
    for _ in range(33):
        sent = node.report()
        held.append((len(sent.outages), lost_in(sent)))
        node.rig.offset += DAY
    assert held == [(1, 2)] * 8 + [(0, 2)] * 23 + [(0, 0)] * 2
    assert len(sent.days) == 31 and sent.complete_since > node.rig.wall.now() - 9 * DAY


def test_a_day_of_many_servers_keeps_every_count(tmp_path):
    node = Node(tmp_path / "db")
    for number in range(1, 31):
        node.outage(f"10.1.0.{number}:6443", lost=number)
    node.begin_reporting()
    (today,) = (sent := node.report()).days
    assert len(today.servers) == 12 and lost_in(sent) == sum(range(31))
