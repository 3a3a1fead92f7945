"""A node's report: one JSON document, in a ConfigMap that is named for the node.

Releases share this format. Add fields only with a default, and expect words that a later release invents.
"""

import heapq
import math
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from lbservice.base.address import parse_address
from lbservice.base.errors import BadInput
from lbservice.base.text import printable
from lbservice.base.totals import DAY, Tally

NAMESPACE = "lbservice"
REPORTS = f"/api/v1/namespaces/{NAMESPACE}/configmaps"
KEY = "report"
# deploy/fleet-rbac.yaml holds writers to the same length.
LONGEST_REPORT = 65536
MOST_SERVERS = 50
MOST_WARNINGS = 10
# The commands of 0.3.0 cannot read a report that has more outages.
MOST_OUTAGES = 20
MOST_WITHOUT_OUTAGE = 10
MOST_STRETCHES = 20
OUTAGES_KEPT_FOR = 7 * DAY
# Nodes see one failure this many seconds apart, since a check that rests comes only every 10 s.
APART = 15.0
# The commands of 0.3.0 believe a report's outages and missing servers only if it gives this format.
FORMAT = 2
# A node writes at least this often, give or take its jitter.
HEARTBEAT = 300.0

Count = Annotated[int, Meta(ge=0, le=10**9)]
Stamp = Annotated[int, Meta(ge=0, le=10**14)]
WallTime = Annotated[float, Meta(ge=0, le=10**11)]
Seconds = WallTime
Word = Annotated[str, Meta(max_length=64)]
Text = Annotated[str, Meta(max_length=500)]


class Step(StrEnum):
    """How far a node has got with an order."""

    WORKING = "working"
    DONE = "done"
    SET_ASIDE = "set aside"


class ServerReport(Struct, frozen=True, omit_defaults=True):
    address: Text
    state: Word
    connections: Count = 0
    listed: bool = True
    good: bool = False
    failing: bool = False
    # It carries the node's connections, or will carry the first.
    used: bool = False
    drained_locally: bool = False
    # A Step, while a fleet drain marks the server.
    fleet_drain: Word = ""
    # Why its last check failed.
    cause: Text = ""
    missing: bool = False
    # It is good only by checks from before its fleet drain was lifted.
    unproven: bool = False
    # Those of its connections that a roll's order has left open, since they were never quiet.
    left_busy: Count = 0

    @property
    def is_drained(self) -> bool:
        return self.drained_locally or self.fleet_drain in (Step.WORKING, Step.DONE)


class FailbackReport(Struct, frozen=True, omit_defaults=True):
    stamp: Stamp
    step: Word
    detail: Text = ""


class IncidentReport(Struct, frozen=True):
    began: WallTime
    ended: WallTime | None
    summary: Text


class OutageReport(Struct, frozen=True, omit_defaults=True):
    """Its times are by the node's clock, so a reader takes them as ages: so long before ``written``."""

    server: Text
    began: WallTime
    ended: WallTime | None = None
    cause: Word = ""
    ending: Word = ""
    planned: bool = False
    closed: Count = 0
    freed_in: Seconds | None = None
    rescued: Count = 0
    lost: Count = 0


class Costs(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What an incident cost, beyond what its outages count."""

    cut_off: Seconds = 0
    gave_up: Count = 0
    refused: Count = 0
    stopped: Count = 0
    # Such as the connections that were moved back from a fallback, or were lost in a crash.
    other_closed: Count = 0
    other_lost: Count = 0
    other_rescued: Count = 0
    # More connections may have ended than were counted.
    at_least: bool = False

    @property
    def harm(self) -> float:
        """Ranks incidents. A second with no server weighs as much as one client that was failed."""
        return self.cut_off + self.gave_up + self.refused + self.stopped + self.other_lost


class IncidentFacts(Costs, frozen=True, omit_defaults=True):
    outages: Annotated[tuple[OutageReport, ...], Meta(min_length=1, max_length=MOST_OUTAGES)]


class IncidentWithoutOutage(Costs, frozen=True, omit_defaults=True):
    """Such as a crash of lbservice itself. Its times are by the node's clock, as an outage's are."""

    began: WallTime
    ended: WallTime | None
    summary: Text


def worst_moment(outages: Sequence[OutageReport]) -> OutageReport:
    """The first outage at whose beginning the most were under way. Its incident's costs are told with it."""
    if len(outages) == 1:
        return outages[0]
    # The ends of the outages that are under way, as a heap.
    ends: list[float] = []
    worst, most = outages[0], 0
    for outage in sorted(outages, key=lambda outage: (outage.began, outage.server)):
        while ends and ends[0] < outage.began:
            heapq.heappop(ends)
        heapq.heappush(ends, outage.ended or math.inf)
        if len(ends) > most:
            worst, most = outage, len(ends)
    return worst


class Report(Struct, frozen=True, omit_defaults=True):
    version: Word
    # The ConfigMap whose orders it obeys, and the stamp of the latest one that it has heard.
    follows: Text
    heard: Stamp
    status: Word
    servers: Annotated[tuple[ServerReport, ...], Meta(max_length=MOST_SERVERS)]
    summary: Text = ""
    # Discovery owns its list, so a server that is missing from it may yet return.
    discovers: bool = False
    # Its own first choice among the good servers.
    home: Text | None = None
    warnings: Annotated[tuple[Text, ...], Meta(max_length=MOST_WARNINGS)] = ()
    incident: IncidentReport | None = None
    failback: FailbackReport | None = None
    # Makes each write a change, whose time the API server then records by its own clock.
    written: WallTime = 0
    format: Count = 1
    # Above ``heard`` after the ConfigMap was put back to an older copy. Only later orders are obeyed.
    newest_heard: Stamp = 0
    # It runs in a pod, so the node's kubelet does not go through it.
    in_cluster: bool = False
    # A PodsState, if the node has pods on.
    pods: Word = ""
    # Newest first.
    past: Annotated[tuple[IncidentFacts, ...], Meta(max_length=MOST_OUTAGES)] = ()
    without_outage: Annotated[tuple[IncidentWithoutOutage, ...], Meta(max_length=MOST_WITHOUT_OUTAGE)] = ()
    # Those two lists lack nothing from this time on, nor in these earlier stretches. 0.3.0 does not say.
    complete_since: WallTime | None = None
    complete_earlier: Annotated[tuple[tuple[WallTime, WallTime], ...], Meta(max_length=MOST_STRETCHES)] = ()
    # The totals of each UTC day by the node's clock, oldest first.
    days: tuple[Tally, ...] = ()

    @property
    def lacks_good_server(self) -> bool:
        return self.status in ("fallback", "down")

    @property
    def is_on_fallback(self) -> bool:
        """The status "fallback" alone does not say so: it also stands for trying servers that all fail."""
        return self.status == "fallback" and any(
            not (server.listed or server.failing or server.is_drained) for server in self.servers
        )

    @property
    def outages(self) -> list[OutageReport]:
        return [outage for incident in self.past for outage in incident.outages]

    def server(self, address: str) -> ServerReport | None:
        return next((server for server in self.servers if server.address == address), None)


def fitted(report: Report) -> Report:
    """Leaves out as many of the oldest days as it takes to stay within the size that a report may have."""
    while report.days and len(msgspec.json.encode(report)) > LONGEST_REPORT:
        report = replace(report, days=report.days[1:])
    return report


def parse_report(text: str) -> Report:
    if len(text) > LONGEST_REPORT:
        raise BadInput(f"it is longer than {LONGEST_REPORT:,} characters")
    try:
        report = msgspec.json.decode(text, type=Report)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(printable(str(error), 150)) from None
    addresses = [server.address for server in report.servers]
    if addresses != [str(address) for address in dict.fromkeys(map(parse_address, addresses))]:
        raise BadInput("each server must appear once, as host:port")
    if len(report.outages) > MOST_OUTAGES:
        raise BadInput(f"it has more than {MOST_OUTAGES} outages")
    return report
