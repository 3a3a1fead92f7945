"""How far each node has got with an order. Only a node's own report can make it done."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from lbservice.base.text import span
from lbservice.fleet.operator.nodes import SILENT_AFTER, Fleet, Node, names
from lbservice.fleet.orders import DrainOrder, FailbackOrder, Order, UndrainOrder
from lbservice.fleet.report import Report, Step

# An undrain or a failback is over and done with, and is shown only for this long after.
_SHOWN_FOR = 600.0


class Standing(StrEnum):
    DONE = "done"
    WORKING = "working"
    SILENT = "silent"
    NOT_READY = "not ready"
    NOT_REPORTING = "not reporting"


@dataclass(frozen=True, slots=True)
class Verdict:
    standing: Standing
    detail: str = ""
    # It has the order, and will not carry it out as things are.
    set_aside: bool = False


_DONE = Verdict(Standing.DONE)
_UNANSWERED = Verdict(Standing.SILENT, "has not answered")


@dataclass(frozen=True, slots=True)
class Progress:
    verdicts: Sequence[tuple[Node, Verdict]]

    def nodes(self, *standings: Standing) -> list[Node]:
        return [node for node, verdict in self.verdicts if verdict.standing in standings]

    @property
    def counts(self) -> dict[Standing, int]:
        return {standing: len(self.nodes(standing)) for standing in Standing}

    @property
    def tally(self) -> str:
        return ", ".join(f"{count:,} {standing}" for standing, count in self.counts.items())

    @property
    def outstanding(self) -> list[tuple[Verdict, list[Node]]]:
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
    orders: list[Order] = [*fleet.orders.drains.values()]
    undrain, failback = fleet.orders.undrain, fleet.orders.failback
    if undrain and undrain.server not in fleet.orders.drained and fleet.now < given_at(undrain) + _SHOWN_FOR:
        orders.append(undrain)
    # A later order moves the nodes again.
    is_latest = failback and failback.stamp == fleet.orders.stamp
    if failback and is_latest and fleet.now < given_at(failback) + failback.over + _SHOWN_FOR:
        orders.append(failback)
    return orders


def given_at(order: Order) -> float:
    return order.stamp / 1000


def title_of(order: Order) -> str:
    if isinstance(order, FailbackOrder):
        return f"Failback to {order.server or 'first choices'}"
    return f"{'Drain' if isinstance(order, DrainOrder) else 'Undrain'} of {order.server}"


def story_of(order: Order, now: float) -> str:
    age = max(now - given_at(order), 0)
    parts = [f"ordered {span(int(age))} ago" if order.stamp else "entered in the ConfigMap"]
    parts[0] += f" by {order.by}" if order.by else ""
    if isinstance(order, DrainOrder):
        if order.stamp and order.timeout is not None:
            left = math.ceil(order.timeout - age)
            parts.append(f"deadline in {span(left)}" if left > 0 else "deadline passed")
        if order.reason:
            parts.append(f"reason: {order.reason}")
    elif isinstance(order, FailbackOrder) and order.over:
        parts.append(f"spread over {span(order.over)}")
    return "; ".join(parts)


def progress_of(fleet: Fleet, *orders: Order) -> Progress:
    """With several orders, a node is done when it is done with all."""
    return Progress([(node, _verdict(node, orders)) for node in fleet.nodes])


def _verdict(node: Node, orders: Sequence[Order]) -> Verdict:
    if not node.ready:
        return Verdict(Standing.NOT_READY, "its Node is not Ready")
    if node.bad_report:
        return Verdict(Standing.SILENT, f"its report is not understood: {node.bad_report}")
    if node.follows_other:
        return Verdict(Standing.NOT_REPORTING, f"follows the ConfigMap {node.follows_other}")
    if (report := node.report) is None:
        return Verdict(Standing.NOT_REPORTING, "no lbservice, or an older one")
    if node.current is None:
        return Verdict(Standing.SILENT, f"no report for more than {span(SILENT_AFTER)}")
    if any(report.heard < order.stamp for order in orders):
        return _UNANSWERED
    unfinished = [verdict for order in orders if (verdict := _judge(order, report)) != _DONE]
    return max(unfinished, key=lambda verdict: verdict.set_aside, default=_DONE)


def _judge(order: Order, report: Report) -> Verdict:
    if isinstance(order, DrainOrder):
        return _drain(str(order.server), report)
    return _undrain(order, report) if isinstance(order, UndrainOrder) else _failback(order, report)


def _drain(address: str, report: Report) -> Verdict:
    server = report.server(address)
    if server is None or server.fleet_drain == Step.DONE:
        return _DONE
    if server.fleet_drain == Step.SET_ASIDE:
        return Verdict(Standing.WORKING, "has set the drain aside, having no other good server", True)
    return Verdict(Standing.WORKING, f"still connected to {address}") if server.fleet_drain else _UNANSWERED


def _undrain(order: UndrainOrder, report: Report) -> Verdict:
    server = report.server(order.server)
    if server and server.fleet_drain:
        return Verdict(Standing.WORKING, f"still holds the drain of {order.server}")
    if not (server and server.listed):
        lack = Verdict(Standing.WORKING, f"discovery has not listed {order.server} again")
        return lack if report.discovers else _DONE
    if server.drained_locally:
        return Verdict(Standing.WORKING, f"has a drain of its own on {order.server}", True)
    return _DONE if server.good else Verdict(Standing.WORKING, f"holds {order.server} to be {server.state}")


def _failback(order: FailbackOrder, report: Report) -> Verdict:
    answer = report.failback
    if answer is None or answer.stamp != order.stamp:
        return _UNANSWERED
    if answer.step == Step.SET_ASIDE:
        return Verdict(Standing.WORKING, f"has set the failback aside: {answer.detail}", True)
    return _DONE if answer.step == Step.DONE else Verdict(Standing.WORKING, "has not moved yet")
