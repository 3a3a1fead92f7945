"""What the reports add up to: the fleet's condition, each drain's, and the nodes that differ."""

import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from lbservice.base.text import plural, rfc3339, span
from lbservice.fleet.orders import DrainOrder, Order
from lbservice.fleet.report import Report, Step
from lbservice.operator.guards import usual_budget
from lbservice.operator.nodes import TIME_TO_ANSWER, TIME_TO_REPORT, Fleet, Node, names
from lbservice.operator.progress import (
    Standing,
    current_orders,
    given_at,
    left_busy,
    maybe_connected,
    named,
    progress_of,
)
from lbservice.operator.servers import ServerSummary, ServerView, unavailable, view_of

_MOST_TOLD = 3


@dataclass(frozen=True, slots=True)
class OutlierGroup:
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


def versions(fleet: Fleet) -> Counter[str]:
    return Counter(node.report.version for node in fleet.nodes if node.report)


def _overdue(fleet: Fleet) -> list[Order]:
    return [order for order in current_orders(fleet) if fleet.now > given_at(order) + TIME_TO_ANSWER]


def _usual(server: ServerSummary) -> ServerView:
    """How a node in good health sees it, even if most nodes are not."""
    if not server.views or server.only_node:
        return ServerView.ABSENT
    commonest = server.views.most_common(1)[0][0]
    healthy = ServerView.DRAINED if server.drained else ServerView.GOOD
    return healthy if commonest is not ServerView.ABSENT and server.views[healthy] else commonest


def outliers(fleet: Fleet, servers: list[ServerSummary]) -> list[OutlierGroup]:
    usual = {server.address: _usual(server) for server in servers}
    expected = {address for address, view in usual.items() if view is not ServerView.ABSENT}
    lone = {server.address for server in servers if server.only_node}
    shared = common_warnings(fleet)
    common_version = versions(fleet).most_common(1)

    def is_usual(address: str, view: ServerView) -> bool:
        return view in (usual[address], ServerView.SET_ASIDE) or {view, usual[address]} == {
            ServerView.FAILING,
            ServerView.MISSING,
        }

    def differences(report: Report) -> list[str]:
        views = dict.fromkeys(expected, ServerView.ABSENT) | {s.address: view_of(s) for s in report.servers}
        stranded = "is on a standby server" if report.is_on_fallback else "has no good server"
        ways = [stranded] if report.lacks_good_server else []
        ways += [
            f"sees {a} as {view}"
            for a, view in sorted(views.items())
            if a not in lone and not is_usual(a, view)
        ]
        if own := [f"{address} ({view})" for address, view in views.items() if address in lone]:
            more = f" and {len(own) - _MOST_TOLD} more" if own[_MOST_TOLD:] else ""
            ways.append(f"is the only node that knows {', '.join(own[:_MOST_TOLD])}{more}")
        ways += [f"warns: {warning}" for warning in report.warnings if warning not in shared]
        return ways + ([f"runs {report.version}"] if report.version != common_version[0][0] else [])

    groups, reports = defaultdict(list), {node.name: report for node, report in fleet.reporting}
    for node, verdict in progress_of(fleet, *_overdue(fleet)).verdicts:
        ways = differences(report) if (report := reports.get(node.name)) else []
        if verdict.set_aside or verdict.standing not in (Standing.DONE, Standing.WORKING):
            ways.insert(0, verdict.detail if verdict.set_aside else f"{verdict.standing}: {verdict.detail}")
        is_stuck = verdict.set_aside or verdict.standing is Standing.SILENT
        if ways:
            groups[tuple(ways), is_stuck or bool(report and report.lacks_good_server)].append(node)
    found = [OutlierGroup(ways, nodes, is_urgent) for (ways, is_urgent), nodes in groups.items()]
    return sorted(found, key=lambda odd: (not odd.is_urgent, not odd.nodes[0].current, -len(odd.nodes)))


def common_warnings(fleet: Fleet) -> dict[str, int]:
    """Those that most nodes share, and how many do. They make no node differ."""
    reports = [report for _, report in fleet.reporting]
    warned = Counter(warning for report in reports for warning in set(report.warnings))
    return {warning: count for warning, count in sorted(warned.items()) if 2 * count > len(reports)}


def unprotected_kubelets(fleet: Fleet) -> str:
    count = sum(report.in_cluster for _, report in fleet.reporting)
    where = f"On {plural(count, 'node')} lbservice runs in a pod"
    return (
        f"{where}, so the kubelet is not protected: it has no failover, and no drain moves it."
        if count
        else ""
    )


def pods_protection(fleet: Fleet) -> str:
    """Whether a drain moves the clients of the kubernetes Service."""
    states = Counter(report.pods for _, report in fleet.reporting)
    if not (states["diverting"] or states["idle"]):
        return "Pods are not protected: no node reports that it steers them."
    protected = f"Pods are protected on {states['diverting']:,} of {plural(len(fleet.nodes), 'node')}"
    idle = f" On {states['idle']:,} more, nothing has been steered yet." if states["idle"] else ""
    return f"{protected}.{idle}"


def freshness(fleet: Fleet) -> str:
    if not (ages := [int(node.age) for node, _ in fleet.reporting]):
        return ""
    newest, oldest = span(min(ages)), span(max(ages))
    return f"Reports are {oldest if newest == oldest else f'{newest} to {oldest}'} old"


@dataclass(frozen=True, slots=True)
class DrainState:
    """``word`` is draining, unconfirmed, empty (but too many others are out), down or safe to restart."""

    word: str
    sentence: str


def left_to_the_server(count: int) -> str:
    return f"{plural(count, 'busy connection')}, left to the server's own graceful shutdown"


def drain_state(fleet: Fleet, order: DrainOrder, servers: list[ServerSummary]) -> DrainState:
    address = str(order.server)
    server = next((server for server in servers if server.address == address), None)
    if blind := fleet.doubt or ("" if fleet.reporting else "no node has a current report"):
        return DrainState("unconfirmed", f"The drain of {address} is unconfirmed: {blind}.")
    if server and server.is_out:
        return DrainState("down", f"{address} is drained, and {server.trouble}.")
    if late := progress_of(fleet, order).nodes(Standing.WORKING, Standing.SILENT):
        return DrainState("draining", f"{address} is draining, with {plural(len(late), 'node')} to go.")
    if doubts := maybe_connected(fleet, order):
        return DrainState(
            "unconfirmed", f"{address} is drained, but {named(doubts, 3)} may still be connected."
        )
    others = [other for other in unavailable(fleet) if other != address]
    if len(others) >= usual_budget(fleet):
        risk = f"with {', '.join(others[:_MOST_TOLD])} unavailable too, a restart may cost etcd its quorum"
        return DrainState("empty", f"{address} has no connections left, but {risk}.")
    left = f", with {left_to_the_server(count)}" if (count := left_busy(fleet, address)) else ""
    return DrainState("safe to restart", f"{address} is drained, and safe to restart{left}.")


@dataclass(frozen=True, slots=True)
class FleetCondition:
    """``status`` is a pool's word: ok, degraded or down; or unknown."""

    status: str
    headline: list[str]
    besides: list[str] = field(default_factory=list)

    @property
    def sentences(self) -> list[str]:
        return [*self.headline, *self.besides]


def condition(fleet: Fleet, servers: list[ServerSummary]) -> FleetCondition:
    if fleet.outdated:
        since = f"{rfc3339(fleet.contact)[11:19]} UTC, {span(int(fleet.now - fleet.contact))} ago"
        is_lost = fleet.now - fleet.contact > TIME_TO_ANSWER
        headline = (
            f"No contact with the API servers since {since}."
            if is_lost
            else "The nodes' reports cannot be kept up to date."
        )
        return FleetCondition("unknown", [headline], ["What follows is the last known state."])
    if fleet.unreadable:
        return FleetCondition("unknown", ["The nodes' reports cannot be read."])
    if fleet.doubt:
        headline = f"Contact with the API servers is back, but {fleet.doubt}."
        return FleetCondition("unknown", [headline], ["What follows may be from before contact was lost."])
    if not (reporting := fleet.reporting):
        return FleetCondition("unknown", ["No node has a current report."])
    stranded = [node for node, report in reporting if report.lacks_good_server]
    # One node's word does not speak for a fleet.
    is_down = len(stranded) >= min(2, len(reporting))
    grave = [f"No good server for {names(stranded, 3)}."] if is_down else []
    grave += [f"{s.address} {s.trouble}." for s in servers if s.is_out and not s.drained][:_MOST_TOLD]
    lesser = [f"{stranded[0].name} says that it has no good server."] if stranded and not is_down else []
    troubles = [*grave, *lesser, *_lesser_troubles(fleet, servers)]
    if not troubles and (unwell := [node for node, report in reporting if report.status != "ok"]):
        troubles = [f"Not every server is good for {names(unwell, 3)}."]
    left_out = [f"Left out: {names(fleet.ignored, 3)}."] if fleet.ignored else []
    if troubles:
        first = len(grave) or 1
        return FleetCondition(
            "down" if is_down else "degraded", troubles[:first], [*troubles[first:], *left_out]
        )
    if dropped := _dropped_since_the_reports(fleet, servers):
        lacking = ", ".join(dropped[:_MOST_TOLD])
        headline = (
            f"The cluster's Endpoints do not list {lacking}, and no node has reported since they changed."
        )
        return FleetCondition("unknown", [headline], ["What follows may be out of date.", *left_out])
    count = len(reporting)
    who = f"all {count:,} nodes" if count == len(fleet.nodes) > 1 else f"the {plural(count, 'ready node')}"
    if bare := [node for node in fleet.nodes if node.is_bare_control_plane]:
        who = f"the {plural(count, 'reporting node')}"
        left_out.append(f"These control-plane nodes do not report: {names(bare, 3)}.")
    return FleetCondition("ok", [f"Every server is good for {who}."], left_out)


def _dropped_since_the_reports(fleet: Fleet, servers: list[ServerSummary]) -> list[str]:
    """No node can report while every API server is down, so the last reports still say that all is well.

    A command that begins after such an outage has not met it. But the first server to return takes those that
    are still down out of the Endpoints.
    """
    changed, listed = fleet.api_servers_changed, [server.address for server in servers if server.listing]
    if fleet.now > changed + TIME_TO_REPORT or any(node.written > changed for node, _ in fleet.reporting):
        return []
    # Nodes may know the servers by other addresses, such as names. The Endpoints then say nothing of those.
    is_comparable = fleet.api_servers and set(fleet.api_servers) <= set(listed)
    return [address for address in listed if address not in fleet.api_servers] if is_comparable else []


def _lesser_troubles(fleet: Fleet, servers: list[ServerSummary]) -> list[str]:
    troubles = []
    if defiant := [
        n for n, report in fleet.reporting if any(s.fleet_drain == Step.SET_ASIDE for s in report.servers)
    ]:
        troubles.append(f"Drains are set aside on {names(defiant, 3)}.")
    partly = [server for server in servers if server.trouble and not (server.is_out or server.only_node)]
    troubles += [
        f"{s.address} {s.trouble}." for s in sorted(partly, key=lambda s: -len(s.failing))[:_MOST_TOLD]
    ]
    drains = [order for order in current_orders(fleet) if isinstance(order, DrainOrder)]
    troubles += [drain_state(fleet, order, servers).sentence for order in drains[:_MOST_TOLD]]
    if more := drains[_MOST_TOLD:]:
        troubles.append(f"Other drained servers: {len(more)}.")
    if (roll := fleet.records.roll) and not roll.is_running(fleet.now):
        troubles.append("A roll has stopped.")
    progress = progress_of(fleet, *_overdue(fleet))
    if silent := progress.nodes(Standing.SILENT):
        troubles.append(f"Silent nodes: {names(silent, 3)}.")
    if unheard := [node for node in progress.nodes(Standing.NOT_REPORTING) if not node.is_bare_control_plane]:
        troubles.append(f"No report from {names(unheard, 3)}.")
    return troubles
