"""What the reports add up to: each server's share, groups of like nodes, and the nodes that differ."""

import re
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import StrEnum

from lbservice.base.text import plural
from lbservice.fleet.operator.nodes import Fleet, Node, names
from lbservice.fleet.operator.progress import Standing, current_orders, given_at, progress_of
from lbservice.fleet.orders import Order
from lbservice.fleet.report import Report, ServerReport, Step

# Until an order is this old, a node that has not answered it is nothing out of the way.
_TIME_TO_ANSWER = 3.0
_STATUSES = {"fallback": "is on its fallback server", "down": "has no good server"}


class Sight(StrEnum):
    """How a node sees a server, in the detail that an operator compares."""

    GOOD = "good"
    FAILING = "failing"
    RECOVERING = "recovering"
    STANDBY = "standby"
    DRAINED = "drained"
    DRAINED_LOCALLY = "drained locally"
    SET_ASIDE = "drain set aside"
    ABSENT = "not listed"


def sight_of(server: ServerReport | None) -> Sight:
    if server is None:
        return Sight.ABSENT
    if server.failing:
        return Sight.FAILING
    if server.fleet_drain == Step.SET_ASIDE:
        return Sight.SET_ASIDE
    if server.good:
        return Sight.GOOD
    if server.drained_locally or server.fleet_drain:
        return Sight.DRAINED if server.fleet_drain else Sight.DRAINED_LOCALLY
    return Sight.RECOVERING if server.listed else Sight.STANDBY


@dataclass(slots=True)
class ServerSummary:
    address: str
    drained: bool
    is_listed: bool = False
    connections: int = 0
    knowing: list[Node] = field(default_factory=list)
    using: list[Node] = field(default_factory=list)
    failing: list[Node] = field(default_factory=list)
    # The nodes whose first choice it is.
    home_to: int = 0
    sights: Counter[Sight] = field(default_factory=Counter)
    causes: Counter[str] = field(default_factory=Counter)

    @property
    def usual(self) -> Sight:
        return self.sights.most_common(1)[0][0] if self.sights else Sight.ABSENT

    @property
    def cause(self) -> str:
        return self.causes.most_common(1)[0][0] if self.causes else ""

    @property
    def everywhere(self) -> bool:
        return len(self.failing) == len(self.knowing) > 0

    @property
    def who_sees_it_failing(self) -> str:
        """Tells a server that is down from one that part of the network cannot reach."""
        count = len(self.failing)
        if not count or self.everywhere:
            return "every node" if count else "no node"
        failing, knowing = (Counter(node.zone for node in nodes) for nodes in (self.failing, self.knowing))
        whole = sorted(zone for zone in failing if zone and failing[zone] == knowing[zone] > 1)
        if whole:
            others = count - sum(failing[zone] for zone in whole)
            zones = f"zone{'s' * (len(whole) > 1)} {', '.join(whole)} (all {count - others:,} nodes)"
            return f"{zones} and {plural(others, 'other node')}" if others else f"only {zones}"
        if count <= 3:
            return f"only {names(self.failing)}"
        return (
            f"{count:,} of {len(self.knowing):,} nodes{in_one_zone(self.failing) if len(knowing) > 1 else ''}"
        )


def in_one_zone(nodes: list[Node]) -> str:
    zone, *others = {node.zone for node in nodes}
    return f", all in zone {zone}" if zone and not others else ""


@dataclass(frozen=True, slots=True)
class Oddity:
    """Nodes that differ from the rest in the same ways."""

    ways: tuple[str, ...]
    nodes: list[Node]
    is_urgent: bool

    @property
    def key(self) -> str:
        return group_key(self.ways)


def group_key(likeness: object) -> str:
    """Names a group in links, for as long as any node is like that."""
    return f"{zlib.crc32(repr(likeness).encode()):08x}"


def summarize_servers(fleet: Fleet) -> list[ServerSummary]:
    reporting, drained = fleet.reporting, fleet.orders.drained
    addresses = drained | {server.address for _, report in reporting for server in report.servers}
    summaries = {address: ServerSummary(address, address in drained) for address in addresses}
    for node, report in reporting:
        for server in report.servers:
            summary = summaries[server.address]
            summary.knowing.append(node)
            summary.is_listed |= server.listed
            summary.connections += server.connections
            summary.home_to += report.home == server.address
            summary.sights[sight_of(server)] += 1
            if server.used:
                summary.using.append(node)
            if server.failing:
                summary.failing.append(node)
                summary.causes[server.cause] += 1
    for summary in summaries.values():
        if absent := len(reporting) - len(summary.knowing):
            summary.sights[Sight.ABSENT] = absent
    return sorted(summaries.values(), key=lambda summary: _in_numeric_order(summary.address))


def _in_numeric_order(address: str) -> list[str]:
    return [part.zfill(5) for part in re.split(r"(\d+)", address)]


def versions(fleet: Fleet) -> Counter[str]:
    return Counter(node.report.version for node in fleet.nodes if node.report)


def _overdue(fleet: Fleet) -> list[Order]:
    return [order for order in current_orders(fleet) if fleet.now > given_at(order) + _TIME_TO_ANSWER]


def oddities(fleet: Fleet, servers: list[ServerSummary]) -> list[Oddity]:
    usual = {server.address: server.usual for server in servers}
    expected = {address for address, sight in usual.items() if sight is not Sight.ABSENT}
    shared = common_warnings(fleet)
    common_version = versions(fleet).most_common(1)

    def differences(report: Report) -> list[str]:
        sights = dict.fromkeys(expected, Sight.ABSENT) | {s.address: sight_of(s) for s in report.servers}
        ways = [_STATUSES[report.status]] if report.status in _STATUSES else []
        unusual = {a: sight for a, sight in sights.items() if sight not in (usual[a], Sight.SET_ASIDE)}
        ways += [f"sees {address} as {sight}" for address, sight in sorted(unusual.items())]
        ways += [f"warns: {warning}" for warning in report.warnings if warning not in shared]
        return ways + ([f"runs {report.version}"] if report.version != common_version[0][0] else [])

    groups = defaultdict(list)
    for node, verdict in progress_of(fleet, *_overdue(fleet)).verdicts:
        ways = differences(report) if (report := node.current) else []
        if verdict.set_aside or verdict.standing not in (Standing.DONE, Standing.WORKING):
            ways.insert(0, verdict.detail if verdict.set_aside else f"{verdict.standing}: {verdict.detail}")
        is_stuck = verdict.set_aside or verdict.standing is Standing.SILENT
        if ways:
            groups[tuple(ways), is_stuck or bool(report and report.status in _STATUSES)].append(node)
    found = [Oddity(ways, nodes, is_urgent) for (ways, is_urgent), nodes in groups.items()]
    return sorted(found, key=lambda odd: (not odd.is_urgent, not odd.nodes[0].current, -len(odd.nodes)))


def common_warnings(fleet: Fleet) -> dict[str, int]:
    """Those that most nodes share, and how many do. They make no node differ."""
    reports = [report for _, report in fleet.reporting]
    warned = Counter(warning for report in reports for warning in set(report.warnings))
    return {warning: count for warning, count in sorted(warned.items()) if 2 * count > len(reports)}


@dataclass(frozen=True, slots=True)
class Condition:
    """``status`` is a pool's word: ok, degraded or down; or unknown."""

    status: str
    # The gravest first.
    sentences: list[str]


def condition(fleet: Fleet, servers: list[ServerSummary]) -> Condition:
    if fleet.unreadable:
        return Condition("unknown", ["The nodes' reports cannot be read."])
    if not (reporting := fleet.reporting):
        return Condition("unknown", ["No node has a current report."])
    stranded = [node for node, report in reporting if report.status in _STATUSES]
    progress = progress_of(fleet, *_overdue(fleet))
    troubles = [f"No good server for {names(stranded, 3)}."] if stranded else []
    if defiant := [
        n for n, report in reporting if any(s.fleet_drain == Step.SET_ASIDE for s in report.servers)
    ]:
        troubles.append(f"Drains are set aside on {names(defiant, 3)}.")
    for server in sorted(servers, key=lambda server: -len(server.failing))[:3]:
        # A default that fails is no trouble until it is needed.
        if server.failing and server.is_listed:
            troubles.append(f"{server.address} is failing for {server.who_sees_it_failing}.")
    if drained := [server.address for server in servers if server.drained]:
        troubles.append(
            f"{drained[0]} is drained." if len(drained) == 1 else f"{len(drained)} servers are drained."
        )
    if silent := progress.nodes(Standing.SILENT):
        troubles.append(f"No word from {names(silent, 3)}.")
    if unheard := progress.nodes(Standing.NOT_REPORTING):
        troubles.append(f"No report from {names(unheard, 3)}.")
    if troubles:
        return Condition("down" if stranded else "degraded", troubles)
    if unwell := [node for node, report in reporting if report.status != "ok"]:
        return Condition("degraded", [f"Not every server is good for {names(unwell, 3)}."])
    count = len(reporting)
    who = f"all {count:,} nodes" if count == len(fleet.nodes) > 1 else f"the {plural(count, 'ready node')}"
    return Condition("ok", [f"Every server is good for {who}."])
