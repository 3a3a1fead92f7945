"""How far each node has got with an order. Only a node's own report can make it done."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from lbservice.base.text import exact_span, span
from lbservice.fleet.orders import DrainOrder, FailbackOrder, ForgetOrder, Order, UndrainOrder
from lbservice.fleet.report import Report, Step
from lbservice.operator.nodes import SILENT_AFTER, TIME_TO_ANSWER, Fleet, Node, names

# An order other than a drain is shown until it is carried out, and for this long at most.
_SHOWN_FOR = 600.0


class Standing(StrEnum):
    DONE = "done"
    WORKING = "working"
    SILENT = "silent"
    NOT_READY = "not ready"
    NOT_REPORTING = "not reporting"


@dataclass(frozen=True, slots=True)
class NodeProgress:
    standing: Standing
    detail: str = ""
    # It has the order, and will not carry it out as things are.
    set_aside: bool = False


_DONE = NodeProgress(Standing.DONE)
_UNANSWERED = NodeProgress(Standing.SILENT, "has not answered")
_ABOUT_TO_ANSWER = NodeProgress(Standing.WORKING, "has yet to answer")


@dataclass(frozen=True, slots=True)
class Progress:
    verdicts: Sequence[tuple[Node, NodeProgress]]
    has_orders: bool

    def word(self, standing: Standing) -> str:
        """With no order there is nothing to be done with."""
        return "reporting" if standing is Standing.DONE and not self.has_orders else standing

    def nodes(self, *standings: Standing) -> list[Node]:
        return [node for node, verdict in self.verdicts if verdict.standing in standings]

    @property
    def counts(self) -> dict[Standing, int]:
        return {standing: len(self.nodes(standing)) for standing in Standing}

    @property
    def shown_counts(self) -> dict[Standing, int]:
        return {s: count for s, count in self.counts.items() if self.has_orders or s is not Standing.WORKING}

    @property
    def tally(self) -> str:
        return ", ".join(f"{count:,} {self.word(standing)}" for standing, count in self.shown_counts.items())

    @property
    def outstanding(self) -> list[tuple[NodeProgress, list[Node]]]:
        """The nodes that a wait is for, in groups. Those that need an operator come first."""
        groups = defaultdict(list)
        for node, verdict in self.verdicts:
            if verdict.standing in (Standing.WORKING, Standing.SILENT):
                groups[verdict].append(node)
        return sorted(groups.items(), key=lambda g: (not g[0].set_aside, g[0].standing is Standing.WORKING))

    def lines(self) -> list[str]:
        return [
            f"{verdict.standing} ({verdict.detail}): {names(nodes)}" for verdict, nodes in self.outstanding
        ]


def current_orders(fleet: Fleet) -> list[Order]:
    """One drain for each server, and the other orders that some node has yet to carry out."""
    orders = fleet.orders
    passing: list[Order] = [order for order in orders.forgets if fleet.now < given_at(order) + _SHOWN_FOR]
    undrain, failback = orders.undrain, orders.failback
    if undrain and undrain.server not in orders.drained and fleet.now < given_at(undrain) + _SHOWN_FOR:
        passing.append(undrain)
    # A later order moves the nodes again.
    is_latest = failback and failback.stamp == orders.stamp
    if failback and is_latest and fleet.now < given_at(failback) + failback.over + _SHOWN_FOR:
        passing.append(failback)
    reports = [node.report for node in fleet.nodes if node.ready and node.report]
    unfinished = [order for order in passing if any(_judge(order, report) != _DONE for report in reports)]
    first_holds = {order.server: order for order in sorted(orders.drains.values(), key=lambda o: -o.stamp)}
    return [*reversed(first_holds.values()), *unfinished]


def deadline_of(fleet: Fleet, server: object) -> float | None:
    """When the closings end: the earliest of its holders' deadlines, if they are known."""
    ends = [
        order.deadline / 1000 or given_at(order) + order.timeout
        for order in fleet.orders.holds_on(server).values()
        if order.stamp and order.timeout is not None
    ]
    return min(ends, default=None)


def maybe_connected(fleet: Fleet, order: DrainOrder) -> list[tuple[str, list[Node]]]:
    """Nodes that no wait is for, and that have not said that they let go. In groups, with the reason."""
    groups = {
        "not Ready": [node for node in fleet.nodes if not node.ready],
        "ignored": fleet.ignored,
        "not selected": [node for node in fleet.unselected if node.report],
        "no report": progress_of(fleet).nodes(Standing.NOT_REPORTING),
    }
    doubted = {
        why: [node for node in nodes if not node.report or _judge(order, node.report) != _DONE]
        for why, nodes in groups.items()
    }
    return [(why, nodes) for why, nodes in doubted.items() if nodes]


def left_busy(fleet: Fleet, server: object) -> int:
    """How many connections a roll's drain has left open on the server, since they were never quiet."""
    return sum(seen.left_busy for _, report in fleet.reporting if (seen := report.server(str(server))))


def named(groups: Sequence[tuple[str, Sequence[Node]]], most: int = 5) -> str:
    return "; ".join(f"{names(nodes, most)} ({why})" for why, nodes in groups)


def given_at(order: Order) -> float:
    return order.stamp / 1000


def title_of(order: Order) -> str:
    if isinstance(order, FailbackOrder):
        return f"Failback to {order.server or 'first choices'}"
    verb = {DrainOrder: "Drain", UndrainOrder: "Undrain", ForgetOrder: "Forgetting"}[type(order)]
    return f"{verb} of {order.server}"


def story_of(order: Order, now: float) -> str:
    age = max(now - given_at(order), 0)
    parts = [f"ordered {span(int(age))} ago" if order.stamp else "entered in the ConfigMap"]
    parts[0] += f" by {order.by}" if order.by else ""
    if isinstance(order, DrainOrder):
        parts += [f"reason: {order.reason}"] if order.reason else []
        parts += ["forced"] if order.forced else []
    elif isinstance(order, FailbackOrder) and order.over:
        parts.append(f"spread over {span(order.over)}")
    return "; ".join(parts)


def countdown(fleet: Fleet, server: object) -> str:
    if (deadline := deadline_of(fleet, server)) is None:
        return "each node has its own deadline"
    left = math.ceil(deadline - fleet.now)
    return f"deadline in {exact_span(left)}" if left > 0 else "deadline passed"


def progress_of(fleet: Fleet, *orders: Order, until_good: bool = False) -> Progress:
    """With several orders, a node is done when it is done with all.

    ``until_good`` is for a wait. With it, an undrain is not done until the server is good again.
    """
    verdicts = [(node, _verdict(node, orders, fleet, until_good)) for node in fleet.nodes]
    return Progress(verdicts, bool(orders))


def _verdict(node: Node, orders: Sequence[Order], fleet: Fleet, until_good: bool) -> NodeProgress:
    if not node.ready:
        return NodeProgress(Standing.NOT_READY, "its Node is not Ready")
    if node.bad_report:
        return NodeProgress(Standing.SILENT, f"its report is not understood: {node.bad_report}")
    if node.follows_other:
        return NodeProgress(Standing.NOT_REPORTING, f"follows the ConfigMap {node.follows_other}")
    if (report := node.report) is None:
        return NodeProgress(Standing.NOT_REPORTING, "no lbservice, or fleet is off")
    if node.current is None:
        return NodeProgress(Standing.SILENT, f"no report for more than {span(SILENT_AFTER)}")
    if report.heard < fleet.due_stamp:
        return _UNANSWERED

    def judge(order: Order) -> NodeProgress:
        verdict = _judge(order, report, until_good)
        is_new = order.stamp > 0 and fleet.now < given_at(order) + TIME_TO_ANSWER
        return _ABOUT_TO_ANSWER if is_new and verdict == _UNANSWERED else verdict

    unfinished = [verdict for verdict in map(judge, orders) if verdict != _DONE]
    return max(unfinished, key=lambda verdict: (verdict == _UNANSWERED, verdict.set_aside), default=_DONE)


def _judge(order: Order, report: Report, until_good: bool = False) -> NodeProgress:
    if report.heard < order.stamp:
        return _UNANSWERED
    if isinstance(order, DrainOrder):
        return _drain(str(order.server), report)
    if isinstance(order, UndrainOrder):
        return _undrain(order, report, until_good)
    return _failback(order, report) if isinstance(order, FailbackOrder) else _DONE


def _drain(address: str, report: Report) -> NodeProgress:
    server = report.server(address)
    if server is None or server.fleet_drain == Step.DONE:
        return _DONE
    if server.fleet_drain == Step.SET_ASIDE:
        return NodeProgress(
            Standing.WORKING, "has set the drain aside, since it has no other good server", True
        )
    return (
        NodeProgress(Standing.WORKING, f"still connected to {address}") if server.fleet_drain else _UNANSWERED
    )


def _undrain(order: UndrainOrder, report: Report, until_good: bool) -> NodeProgress:
    server = report.server(order.server)
    if server and server.fleet_drain:
        return NodeProgress(Standing.WORKING, f"still holds the drain of {order.server}")
    if not until_good:
        return _DONE
    if not (server and server.listed):
        lack = NodeProgress(Standing.WORKING, f"discovery has not listed {order.server} again")
        return lack if report.discovers else _DONE
    if server.drained_locally:
        return NodeProgress(Standing.WORKING, f"has a drain of its own on {order.server}", True)
    if server.unproven:
        return NodeProgress(Standing.WORKING, f"{order.server} has passed no check since the undrain")
    return _DONE if server.good else NodeProgress(Standing.WORKING, f"sees {order.server} as {server.state}")


def _failback(order: FailbackOrder, report: Report) -> NodeProgress:
    answer = report.failback
    if answer is None or answer.stamp != order.stamp:
        return _UNANSWERED
    if answer.step == Step.SET_ASIDE:
        return NodeProgress(Standing.WORKING, f"has set the failback aside: {answer.detail}", True)
    return _DONE if answer.step == Step.DONE else NodeProgress(Standing.WORKING, "has not moved yet")
