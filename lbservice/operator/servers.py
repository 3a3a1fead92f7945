"""What the nodes' reports add up to for each server."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from lbservice.base.address import Address, parse_address
from lbservice.base.errors import BadInput, NotFound
from lbservice.base.text import plural, quoted
from lbservice.fleet.report import Report, ServerReport, Step
from lbservice.operator.nodes import Fleet, Node, names


class ServerView(StrEnum):
    """How a node sees a server, in the detail that an operator compares."""

    GOOD = "good"
    FAILING = "failing"
    MISSING = "missing"
    RECOVERING = "recovering"
    STANDBY = "standby"
    DRAINED = "drained"
    DRAINED_LOCALLY = "drained locally"
    SET_ASIDE = "drain set aside"
    ABSENT = "not listed"


def view_of(server: ServerReport | None) -> ServerView:
    if server is None:
        return ServerView.ABSENT
    if server.missing:
        return ServerView.MISSING
    if server.failing:
        return ServerView.FAILING
    if server.fleet_drain == Step.SET_ASIDE:
        return ServerView.SET_ASIDE
    if server.good:
        return ServerView.GOOD
    if server.drained_locally or server.fleet_drain:
        return ServerView.DRAINED if server.fleet_drain else ServerView.DRAINED_LOCALLY
    return ServerView.RECOVERING if server.listed else ServerView.STANDBY


@dataclass(slots=True)
class ServerSummary:
    address: str
    drained: bool
    connections: int = 0
    knowing: list[Node] = field(default_factory=list)
    listing: list[Node] = field(default_factory=list)
    using: list[Node] = field(default_factory=list)
    good: list[Node] = field(default_factory=list)
    failing: list[Node] = field(default_factory=list)
    missing: list[Node] = field(default_factory=list)
    # Of the whole fleet, from 0 to 1. A node that uses two servers gives each a half.
    share: float = 0.0
    # The nodes whose first choice it is.
    home_to: int = 0
    # The one node that knows it, if nothing else bears that out.
    only_node: Node | None = None
    views: Counter[ServerView] = field(default_factory=Counter)
    causes: Counter[str] = field(default_factory=Counter)

    @property
    def cause(self) -> str:
        return self.causes.most_common(1)[0][0] if self.causes else ""

    @property
    def _down_for(self) -> list[Node]:
        """A default that fails, or a server that was replaced, is no trouble."""
        listed = {node.name for node in self.listing}
        return [*(node for node in self.failing if node.name in listed), *self.missing]

    @property
    def is_out(self) -> bool:
        """Failing or missing for at least half of the nodes that can say."""
        if self.only_node or not (down := self._down_for):
            return False
        abstaining = {node.name for node in self.failing} - {node.name for node in down}
        return 2 * len(down) >= len(self.knowing) - len(abstaining)

    @property
    def is_missing(self) -> bool:
        return bool(self.missing) and len(self.missing) >= len(self.listing)

    @property
    def word(self) -> str:
        return "missing" if self.is_missing else "failing"

    @property
    def trouble(self) -> str:
        """The rest of a sentence that begins with its address. Empty if it has none."""
        if not self._down_for:
            return ""
        if self.is_missing:
            return f"is missing for {who(self.missing, self.knowing)}"
        return f"is failing for {who(self.failing or self.missing, self.knowing)}"


def who(some: Sequence[Node], among: Sequence[Node]) -> str:
    """Tells a server that is down from one that part of the network cannot reach."""
    count = len(some)
    if count == 1 and len(among) > 1:
        return f"only {some[0].name}"
    if count in (0, len(among)):
        return "every node" if count else "no node"
    theirs, everyone = (Counter(node.zone for node in nodes) for nodes in (some, among))
    if whole := sorted(zone for zone in theirs if zone and theirs[zone] == everyone[zone] > 1):
        others = count - sum(theirs[zone] for zone in whole)
        zones = f"{'zones' if len(whole) > 1 else 'zone'} {', '.join(whole)} (all {count - others:,} nodes)"
        return f"{zones} and {plural(others, 'other node')}" if others else f"only {zones}"
    if count <= 3:
        return f"only {names(some)}"
    return f"{count:,} of {len(among):,} nodes{in_one_zone(some) if len(everyone) > 1 else ''}"


def in_nodes(share: float, nodes: int) -> str:
    """A server's share as a number of nodes, which need not be whole, so that the shares add up."""
    count = round(share * nodes, 1)
    return plural(int(count), "node") if count.is_integer() else f"{count:,} nodes"


def in_one_zone(nodes: Sequence[Node]) -> str:
    zone, *others = {node.zone for node in nodes}
    return f", all in zone {zone}" if zone and not others else ""


def summarize_servers(fleet: Fleet, everyone: bool = False) -> list[ServerSummary]:
    """``everyone`` counts the nodes that the selector leaves out too, as a guard must."""
    reporting, drained = fleet.everyone_reporting if everyone else fleet.reporting, fleet.orders.drained
    addresses = drained | {server.address for _, report in reporting for server in report.servers}
    summaries = {address: ServerSummary(address, address in drained) for address in addresses}
    for node, report in reporting:
        used = sum(server.used for server in report.servers)
        for server in report.servers:
            summary = summaries[server.address]
            _count(summary, node, report, server)
            summary.share += server.used and 1 / used / len(reporting)
    for summary in summaries.values():
        if absent := len(reporting) - len(summary.knowing):
            summary.views[ServerView.ABSENT] = absent
        if (
            absent
            and len(summary.knowing) == 1
            and not (summary.drained or summary.address in fleet.api_servers)
        ):
            summary.only_node = summary.knowing[0]
    return sorted(summaries.values(), key=lambda summary: in_numeric_order(summary.address))


def _count(summary: ServerSummary, node: Node, report: Report, server: ServerReport) -> None:
    summary.knowing.append(node)
    summary.connections += server.connections
    summary.home_to += report.home == server.address
    summary.views[view_of(server)] += 1
    if server.listed:
        summary.listing.append(node)
    if server.used:
        summary.using.append(node)
    if server.good:
        summary.good.append(node)
    if server.missing:
        summary.missing.append(node)
    if server.failing:
        summary.failing.append(node)
        summary.causes[server.cause] += 1


def in_numeric_order(address: str) -> list[str]:
    return [part.zfill(5) for part in re.split(r"(\d+)", address)]


def unavailable(fleet: Fleet) -> dict[str, str]:
    """The servers that a budget counts, and why."""
    found = {}
    for server in summarize_servers(fleet, everyone=True):
        holders = ", ".join(order.holder for order in fleet.orders.holds_on(server.address).values())
        why = [f"drained by {holders}"] if server.drained else []
        why += [server.word] if server.is_out else []
        if why:
            found[server.address] = ", and ".join(why)
    return found


def listed_servers(fleet: Fleet) -> list[str]:
    """Those that the nodes list or, if no node reports, those in the cluster's Endpoints."""
    listed = [s.address for s in summarize_servers(fleet, everyone=True) if s.listing and not s.only_node]
    return listed or sorted(fleet.api_servers, key=in_numeric_order)


def pool_members(fleet: Fleet) -> set[str]:
    """The servers that the pool should have. One that is drained or missing may be listed by nobody."""
    return {*listed_servers(fleet), *unavailable(fleet)}


def known_servers(fleet: Fleet) -> list[str]:
    return [server.address for server in summarize_servers(fleet, everyone=True) if server.knowing]


def find_server(fleet: Fleet, typed: str) -> Address:
    """As on a node, a host that is unique needs no port."""
    wanted = parse_address(typed, default_port=None if "://" in typed else 0)
    if wanted.port:
        return wanted
    servers = summarize_servers(fleet, everyone=True)
    shared = {*(server.address for server in servers if not server.only_node), *fleet.api_servers}
    for known in (shared, {server.address for server in servers}):
        matches = sorted(address for address in map(parse_address, known) if address.host == wanted.host)
        if len(matches) > 1:
            raise BadInput(f"{quoted(typed)} could be {', '.join(map(str, matches))}; give its port")
        if matches:
            return matches[0]
    raise NotFound(f"no node knows a server with the host {wanted.host}; give host:port")
