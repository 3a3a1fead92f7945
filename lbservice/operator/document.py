"""The fleet as JSON, for scripts. Its fields are public."""

from collections import Counter
from typing import Any

import msgspec

from lbservice.base.text import rfc3339
from lbservice.fleet.orders import DrainOrder
from lbservice.operator import summary
from lbservice.operator.kubeconfig import KubeContext
from lbservice.operator.nodes import Fleet, Node
from lbservice.operator.progress import (
    NodeProgress,
    Progress,
    current_orders,
    deadline_of,
    given_at,
    maybe_connected,
    progress_of,
)
from lbservice.operator.records import Roll
from lbservice.operator.servers import ServerSummary, summarize_servers, unavailable


def fleet_document(fleet: Fleet, context: KubeContext) -> dict[str, Any]:
    servers = summarize_servers(fleet)
    condition, progress = summary.condition(fleet, servers), progress_of(fleet, *current_orders(fleet))
    ways = {node.name: odd.ways for odd in summary.outliers(fleet, servers) for node in odd.nodes}
    return {
        "context": context.name,
        "cluster": context.cluster_name,
        "configmap": fleet.config_map,
        "status": condition.status,
        "summary": " ".join(condition.sentences),
        "counts": _counts(progress),
        "versions": summary.versions(fleet),
        "pods": Counter(report.pods for _, report in fleet.reporting if report.pods),
        "warnings": fleet.problems,
        "unavailable": unavailable(fleet),
        "ignored": [node.name for node in fleet.ignored],
        "roll": fleet.records.roll and roll_document(fleet.records.roll, fleet.now),
        "drains": [_drain(fleet, order, servers) for order in fleet.orders.drains.values()],
        "servers": [
            {
                "address": server.address,
                "nodes_using": len(server.using),
                "nodes_failing": len(server.failing),
                "nodes_knowing": len(server.knowing),
                "connections": server.connections,
                "drained": server.drained,
                "nodes_missing": len(server.missing),
                "share": round(server.share, 4),
                "only_known_to": server.only_node and server.only_node.name,
            }
            for server in servers
        ],
        "nodes": [_node(node, verdict, ways.get(node.name, ())) for node, verdict in progress.verdicts],
    }


def _counts(progress: Progress) -> dict[str, int]:
    return {standing.name.lower(): count for standing, count in progress.counts.items()}


def roll_document(roll: Roll, now: float) -> dict[str, Any]:
    return {
        "since": rfc3339(roll.began / 1000),
        "by": roll.by,
        "holder": roll.holder,
        "servers": roll.servers,
        "done": roll.done,
        "step": roll.step,
        "running": roll.is_running(now),
        "summary": roll.story(now),
    }


def _drain(fleet: Fleet, order: DrainOrder, servers: list[ServerSummary]) -> dict[str, Any]:
    deadline = deadline_of(fleet, order.server)
    return {
        "server": str(order.server),
        "since": rfc3339(given_at(order)) if order.stamp else None,
        "timeout": order.timeout,
        "over": order.over,
        "reason": order.reason,
        "by": order.by,
        "holder": order.holder,
        "forced": order.forced,
        "deadline": deadline and rfc3339(deadline),
        "state": summary.drain_state(fleet, order, servers).word,
        "maybe_connected": [node.name for _, nodes in maybe_connected(fleet, order) for node in nodes],
        "counts": _counts(progress_of(fleet, order)),
    }


def _node(node: Node, verdict: NodeProgress, ways: tuple[str, ...]) -> dict[str, Any]:
    report = node.report
    incident = report.incident if report else None
    return {
        "name": node.name,
        "zone": node.zone or None,
        "ready": node.ready,
        "reporting": report is not None,
        # An old report is no status.
        "status": node.current.status if node.current and verdict.standing != "silent" else None,
        "standing": verdict.standing,
        "detail": verdict.detail,
        "differs": ways,
        "version": report and report.version,
        "pods": (report and report.pods) or None,
        "in_cluster": report and report.in_cluster,
        "report_age": report and round(node.age),
        "home": report and report.home,
        "servers": [msgspec.structs.asdict(server) for server in report.servers] if report else [],
        "warnings": report.warnings if report else [],
        "incident": incident
        and {
            "began": rfc3339(incident.began),
            "ended": None if incident.ended is None else rfc3339(incident.ended),
            "summary": incident.summary,
        },
    }
