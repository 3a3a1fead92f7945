"""When a node writes, on a fake clock."""

import json
import random
from itertools import pairwise

import pytest
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock

from lbservice.base.clock import WallClock
from lbservice.base.log import Log
from lbservice.base.outcome import Fault, Outcome
from lbservice.base.totals import ServerTally, Tally
from lbservice.fleet.mailbox import Mailbox
from lbservice.fleet.report import IncidentFacts, OutageReport, ServerReport, parse_report
from lbservice.fleet.reporter import Reporter
from lbservice.net.http import Response
from tests.support.fleet import A, B, drained, failing, good, report

WELL, CUT_OFF = report(good(A, 1), good(B)), report(failing(A), failing(B), summary="Both refuse.")


class Node:
    """A reporter, and as much of an API server as it needs."""

    def __init__(self):
        self.clock, self.report = Clock(), WELL
        self.user, self.uid = "system:node:n1", "first"
        # A status to answer writes with, or a coroutine function that stands in for every answer.
        self.refusal = self.trouble = None
        self.stored, self.attempts, self.writes, self.events = None, [], [], []
        wall = WallClock(self.clock, lambda: 1e9 + self.clock.seconds())
        mailbox = Mailbox(self.send, lambda: "Host")
        self.reporter = Reporter(self.clock, wall, Log(), mailbox, lambda: self.report)

    async def send(self, method, path, body):
        if self.trouble:
            await self.trouble()
        status, answer = self.answer(method, path, body and json.loads(body))
        return Response(status, {}, json.dumps(answer).encode())

    def answer(self, method, path, body):
        if path.endswith("selfsubjectreviews"):
            return 201, {"status": {"userInfo": {"username": self.user}}}
        if "/nodes/" in path:
            return 200 if self.uid else 404, {
                "metadata": {"name": path.rpartition("/")[2].partition("?")[0], "uid": self.uid}
            }
        if path.endswith("/events"):
            self.events.append(body)
            return 201, {}
        self.attempts.append(self.clock.seconds())
        if self.refusal or (method == "PUT" and not self.stored):
            return self.refusal or 404, {"message": "no"}
        if body["metadata"]["resourceVersion"] not in ("", str(len(self.writes))):
            return 409, {}
        self.stored = body
        self.writes.append(self.clock.seconds())
        return 200, {"metadata": {"resourceVersion": str(len(self.writes))}}

    def run(self, seconds, each_second=lambda second: None):
        """Returns the times of the writes in it, from its start."""
        began = self.clock.seconds()
        for second in range(seconds):
            each_second(second)
            self.clock.pump([0.25] * 4)
        return [moment - began for moment in self.writes if moment > began]

    @property
    def told(self):
        return parse_report(self.stored["data"]["report"])


@pytest.fixture
def node():
    random.seed(1)
    node = Node()
    assert len(node.run(6)) == 1
    return node


async def refuse():
    raise Fault(Outcome.REFUSED, "connection refused")


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]


def test_at_rest_it_writes_every_five_minutes(node):
    def age(second):
        node.report = report(*WELL.servers, summary=f"Good for {second} s.")

    writes = node.run(1400, age)
    assert len(writes) == 4 and all(300 <= gap <= 331 for gap in gaps(writes))


def test_counts_are_written_once_a_minute_at_most(node):
    def count(second):
        node.report = report(good(A, second + 2), good(B))

    writes = node.run(600, count)
    assert len(writes) >= 8 and min(gaps(writes)) >= 60


def test_news_is_written_within_seconds_and_a_fleet_does_not_write_it_together():
    random.seed(1)
    delays = []
    for node in (Node() for _ in range(30)):
        node.run(6)
        node.report = report(good(A, 1), failing(B))
        delays += node.run(6)
    assert len(delays) == 30 and max(delays) - min(delays) > 3


def test_a_flapping_node_is_held_back_but_still_answers_an_order_at_once(node):
    def flap(second):
        node.report = WELL if second // 6 % 2 else report(good(A, 1), failing(B))

    assert 20 <= len(node.run(600, flap)) <= 5 + 600 / 15
    for step in ("working", "done"):
        node.report = report(drained(A, step), good(B), heard=1)
        node.run(2)
        assert node.told.server(A).fleet_drain == step


def test_a_cluster_that_grants_no_writes_is_asked_seldom_and_raises_no_warning():
    node = Node()
    node.refusal = 403
    node.run(3600)
    assert len(node.attempts) < 35 and node.reporter.warnings == []
    node.refusal = None
    node.reporter.orders_changed(expects_reports=True)
    assert node.run(2)


def test_writes_that_keep_failing_are_a_warning_until_one_works(node):
    node.refusal, node.report = 403, report(good(A, 1), failing(B))
    node.run(60)
    assert "HTTP 403" in node.reporter.warnings[0]
    # A failed write may have arrived, so it writes again even with nothing new to say.
    node.refusal, node.report = None, WELL
    assert node.run(16) and node.reporter.warnings == []


def test_it_writes_over_an_edit_and_follows_its_node_through_deletion(node):
    node.writes.append(0)
    node.report = report(heard=1)
    node.run(2)
    assert node.told.heard == 1
    node.stored, node.uid, node.report = None, None, report(heard=2)
    assert not node.run(120) and node.reporter.warnings == []
    node.uid = "second"
    assert node.run(16) and node.stored["metadata"]["ownerReferences"][0]["uid"] == "second"


def test_a_node_that_is_registered_again_has_a_report_again_with_no_news_to_tell(node):
    node.run(30)
    node.stored, node.uid = None, "second"
    assert node.run(21) and node.stored["metadata"]["ownerReferences"][0]["uid"] == "second"


def test_an_outage_that_came_and_went_between_two_looks_is_news(node):
    node.report = report(*WELL.servers, past=(IncidentFacts((OutageReport(A, 1, 2),)),))
    assert node.run(6) and node.told.outages


def test_credentials_that_name_no_node_report_under_the_hosts_name():
    node = Node()
    node.user = "kubernetes-admin"
    node.run(6)
    assert node.stored["metadata"]["name"] == "host"


def test_a_node_that_was_cut_off_posts_one_event_when_it_can(node):
    node.trouble, node.report = refuse, CUT_OFF
    node.run(40)
    node.trouble, node.report = None, WELL
    node.run(900)
    (event,) = node.events
    assert event["reason"] == "LoadBalancerCutOff" and event["involvedObject"]["name"] == "n1"
    assert "for 40 s" in event["message"] and event["message"].endswith("Both refuse.")


@pytest.mark.parametrize(
    ("default", "reason"),
    [({"failing": True}, "LoadBalancerCutOff"), ({}, "LoadBalancerOnFallback")],
)
def test_a_node_is_on_its_fallback_only_while_that_works(node, default, reason):
    for facts in ({}, default):
        node.report = report(failing(A), ServerReport(B, "STANDBY", listed=False, **facts), status="fallback")
        node.run(1)
    node.run(10)
    assert [event["reason"] for event in node.events] == [reason]


@pytest.mark.parametrize(
    ("servers", "seconds"),
    [
        ((failing(A), ServerReport(B, "UNCHECKED")), 10),
        ((ServerReport(A, "RECOVERING"),), 10),
        ((failing(A),), 1),
    ],
)
def test_servers_that_are_about_to_be_good_are_no_trouble_to_post(node, servers, seconds):
    node.report = report(*servers, status="fallback")
    node.run(seconds)
    node.report = WELL
    node.run(600)
    assert not node.events


def test_the_passing_of_the_day_is_no_reason_to_write_but_a_count_is(node):
    def today(known, moved):
        return report(
            *WELL.servers, days=(Tally(0, known, servers=(ServerTally(A, (0, moved, 0, 0, 0, 0)),)),)
        )

    node.report = today(10, 0)
    assert node.run(70)
    node.report = today(80, 0)
    assert not node.run(100)
    node.report = today(180, 1)
    assert node.run(67)


def test_a_start_is_no_trouble_to_post():
    node = Node()
    node.report = report(good(A, good=False, state="UNCHECKED"))
    node.run(6)
    node.report = WELL
    node.run(600)
    assert node.writes and not node.events


def test_stopping_in_a_write_that_hangs_leaves_nothing_running(node):
    hung = Deferred()
    node.trouble, node.report = lambda: hung, CUT_OFF
    node.run(10)
    node.reporter.stop()
    assert hung.called and not node.clock.getDelayedCalls()
