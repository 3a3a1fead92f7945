"""Which nodes can tell of a time. A node is a witness only for the time that its list of outages covers."""

import math

from lbservice.fleet.report import MOST_OUTAGES, MOST_WITHOUT_OUTAGE, OUTAGES_KEPT_FOR, Report
from lbservice.operator.nodes import Fleet, Node

# The API server dates a report to the second, and a write takes a moment to arrive.
BLUR = 1.0


def on_fleet_clock(node: Node, moment: float) -> float:
    """Turns a time in the node's report into one by the API server's clock, through its age."""
    assert node.report is not None
    # The API server's time is rounded down.
    written = node.written + BLUR / 2
    return written - min(max(node.report.written - moment, 0), written)


def _is_full(report: Report) -> bool:
    return len(report.outages) == MOST_OUTAGES or len(report.without_outage) == MOST_WITHOUT_OUTAGE


def _complete_since(report: Report) -> float:
    if report.complete_since is not None:
        return report.complete_since
    # A node of 0.3.0 does not say. It lists the newest outages of a week, as many as fit.
    if not _is_full(report):
        return report.written - OUTAGES_KEPT_FOR
    # It keeps one that still lasts out of turn, so only those that are over show how far back it goes.
    return min((outage.began for outage in report.outages if outage.ended), default=report.written)


def _covered(node: Node) -> list[tuple[float, float]]:
    """Newest first. A node that is heard from would have told of any outage since its last report."""
    assert node.report is not None
    latest = on_fleet_clock(node, _complete_since(node.report)), math.inf if node.current else node.written
    earlier = [
        (on_fleet_clock(node, since), on_fleet_clock(node, until))
        for since, until in reversed(node.report.complete_earlier)
    ]
    return [latest, *earlier]


class Coverage:
    def __init__(self, fleet: Fleet) -> None:
        # A report that is out of date still tells the past.
        self.reporting = [node for node in fleet.nodes if node.report]
        self.is_whole_fleet = len(self.reporting) == len(fleet.nodes)
        self._covered = [(node, _covered(node)) for node in self.reporting]

    def unheard(self, since: float, until: float) -> list[Node]:
        """The nodes that have a report, and whose list may lack an outage between those times."""
        return [
            node
            for node, stretches in self._covered
            if not any(start <= since and until <= end for start, end in stretches)
        ]

    def leaving_out(self, since: float, until: float) -> list[Node]:
        """The nodes that have left outages of that period out of their lists, for want of room."""
        return [node for node in self.unheard(since, until) if node.report and _is_full(node.report)]

    @property
    def complete_since(self) -> float:
        """From when no list lacks anything, up to the time at which it was written."""
        return max((stretches[0][0] for _, stretches in self._covered), default=0)
