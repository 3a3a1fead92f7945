"""``--wait``: follows the nodes' answers to an order."""

import math
import time
from argparse import Namespace
from dataclasses import dataclass

from lbservice.base.text import span
from lbservice.fleet.orders import DrainOrder, FailbackOrder, Order, UndrainOrder
from lbservice.operator.confirmation import Confirmation
from lbservice.operator.nodes import Node, names
from lbservice.operator.progress import Progress, Standing, left_busy, maybe_connected
from lbservice.operator.reader import FleetReader
from lbservice.terminal.exits import WaitedTooLong
from lbservice.terminal.output import note

# How long a wait lasts without --wait-timeout: past the last closing, and for a server to start.
_MARGIN = 30.0
WAIT_FOR_GOOD = 300.0
_LOOK_EVERY = 0.2
_TELL_EVERY = 2.0


@dataclass(frozen=True, slots=True)
class Waited:
    # Every ready node that was waited for said so itself. Otherwise some could only be given time.
    is_confirmed: bool
    # Nodes that were not waited for, and may not have obeyed: in groups, with the reason.
    doubts: list[tuple[str, list[Node]]]
    # Some of those are ready, and so "every ready node" would be untrue.
    left_some_out: bool
    # Connections that the nodes have left open on a drained server, since they were never quiet.
    left_busy: int


def _usual_limit(order: Order) -> float:
    if isinstance(order, DrainOrder):
        return (order.timeout or 0) + _MARGIN
    if isinstance(order, FailbackOrder):
        return order.over + _MARGIN
    return WAIT_FOR_GOOD if isinstance(order, UndrainOrder) else _MARGIN


def _way_round(progress: Progress) -> list[str]:
    """Advice for a wait that silent nodes hold up, or just a few. None is given while most are at work."""
    late = progress.nodes(Standing.WORKING, Standing.SILENT)
    if not late or len(progress.nodes(Standing.WORKING)) >= max(len(progress.nodes(Standing.DONE)), 1):
        return []
    return [
        f"To go on without {names(late, 3)}, add --tolerate {len(late)}, or name each with --ignore-node."
    ]


def wait_for_nodes(reader: FleetReader, order: Order, arguments: Namespace) -> Waited:
    limit = _usual_limit(order) if arguments.wait_timeout is None else arguments.wait_timeout
    confirmation = Confirmation(order, reader.client.why_not_ready)
    began, told_at, told = time.monotonic(), -math.inf, ""
    reader.follow()
    while True:
        waited, fleet = time.monotonic() - began, reader.fleet()
        outlook = confirmation.look(fleet, waited)
        progress = outlook.progress
        tally = [f"Nodes: {progress.tally}"] if progress.verdicts else []
        if not outlook.obstacles:
            break
        if outlook.is_hopeless or waited >= limit:
            raise WaitedTooLong(
                "\n".join(
                    [f"gave up after {span(waited)}", *tally, *outlook.obstacles, *_way_round(progress)]
                )
            )
        # Nearly every node is silent for the first second, which is no news.
        line = "; ".join([*tally, *outlook.obstacles[:2]])
        if line != told and waited >= max(told_at, 0) + _TELL_EVERY:
            note(line)
            told_at, told = waited, line
        time.sleep(_LOOK_EVERY)
    for line in tally:
        note(line)
    left_out = {
        "not Ready": progress.nodes(Standing.NOT_READY),
        "ignored": list(fleet.ignored),
        "tolerated": outlook.tolerated,
    }
    doubts = [(why, nodes) for why, nodes in left_out.items() if nodes]
    for why, nodes in doubts:
        note(f"warning: these nodes are not waited for, since they are {why}: {names(nodes)}")
    if isinstance(order, DrainOrder):
        late = [node for node in outlook.tolerated if node.report or node.bad_report]
        doubts = maybe_connected(fleet, order) + ([("tolerated", late)] if late else [])
    is_confirmed = bool(progress.nodes(Standing.DONE)) and not progress.nodes(Standing.NOT_REPORTING)
    return Waited(
        is_confirmed, doubts, bool(fleet.ignored or outlook.tolerated), left_busy(fleet, order.server)
    )
