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
# A node writes at least this often, give or take its jitter.
HEARTBEAT = 300.0

Count = Annotated[int, Meta(ge=0, le=10**9)]
Stamp = Annotated[int, Meta(ge=0, le=10**14)]
WallTime = Annotated[float, Meta(ge=0, le=10**11)]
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


class FailbackReport(Struct, frozen=True, omit_defaults=True):
    stamp: Stamp
    step: Word
    detail: Text = ""


class IncidentReport(Struct, frozen=True):
    began: WallTime
    ended: WallTime | None
    summary: Text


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
    return report
