"""A node's report: one JSON document, in a ConfigMap that is named for the node.

Releases share this format. Add fields only with a default, and expect words that a later release invents.
"""

from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from lbservice.base.address import parse_address
from lbservice.base.errors import BadInput
from lbservice.base.text import printable

NAMESPACE = "lbservice"
REPORTS = f"/api/v1/namespaces/{NAMESPACE}/configmaps"
KEY = "report"
# deploy/fleet-rbac.yaml holds writers to the same length.
LONGEST_REPORT = 65536
MOST_SERVERS = 50
MOST_WARNINGS = 10
MOST_OUTAGES = 20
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


class IncidentFacts(Struct, frozen=True, omit_defaults=True):
    outages: Annotated[tuple[OutageReport, ...], Meta(min_length=1, max_length=MOST_OUTAGES)]
    cut_off: Seconds = 0
    gave_up: Count = 0
    refused: Count = 0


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

    @property
    def outages(self) -> list[OutageReport]:
        return [outage for incident in self.past for outage in incident.outages]

    def server(self, address: str) -> ServerReport | None:
        return next((server for server in self.servers if server.address == address), None)


def parse_report(text: str) -> Report:
    if len(text) > LONGEST_REPORT:
        raise BadInput(f"it is longer than {LONGEST_REPORT:,} characters")
    try:
        report = msgspec.json.decode(text, type=Report)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(printable(str(error), 150)) from None
    addresses = [server.address for server in report.servers]
    if addresses != [str(address) for address in dict.fromkeys(map(parse_address, addresses))]:
        raise BadInput("each server must stand once, as host:port")
    if len(report.outages) > MOST_OUTAGES:
        raise BadInput(f"it has more than {MOST_OUTAGES} outages")
    return report
