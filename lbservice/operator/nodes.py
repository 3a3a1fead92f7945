"""The fleet at one moment: its orders, its Nodes, and what each has reported."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from lbservice.base.text import plural
from lbservice.config.settings import DEFAULT_FLEET
from lbservice.fleet.orders import Orders
from lbservice.fleet.report import HEARTBEAT, Report
from lbservice.operator.records import Records

# A node that has missed its heartbeat by this much is silent, whatever its last report says.
SILENT_AFTER = HEARTBEAT * 1.1 + 60
# Until an order is this old, a node that has not answered it is nothing out of the way.
TIME_TO_ANSWER = 3.0
# Once an API server is back, a node that lost it too has reported again within this time.
TIME_TO_REPORT = 30.0
_MOST_NAMED = 20


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    ready: bool = True
    zone: str = ""
    report: Report | None = None
    # Of its report, in seconds.
    age: float = 0.0
    # Why the report that it wrote cannot be read.
    bad_report: str = ""
    # The ConfigMap that it obeys, if that is not this fleet's.
    follows_other: str = ""
    # When its report was written, by the API server's clock.
    written: float = 0.0
    is_control_plane: bool = False

    @property
    def is_bare_control_plane(self) -> bool:
        """A control-plane node's kubelet talks to its own API server, so it is usual to run no lbservice."""
        return self.is_control_plane and not (self.report or self.bad_report or self.follows_other)

    @property
    def short_name(self) -> str:
        """Without its domain, where a cloud has made that long."""
        return self.name if len(self.name) <= 24 else self.name.partition(".")[0]

    @property
    def current(self) -> Report | None:
        """Its report, if that can be taken for the present."""
        return self.report if self.ready and self.age < SILENT_AFTER else None


@dataclass(frozen=True, slots=True)
class Tolerance:
    """How many nodes may be left out: a number, or a percentage of the fleet, rounded down."""

    amount: float = 0
    is_percent: bool = False

    def of(self, nodes: int) -> int:
        return int(self.amount * nodes / 100 if self.is_percent else self.amount)


@dataclass(frozen=True)
class Fleet:
    config_map: str
    orders: Orders
    # By the API server's clock.
    now: float
    nodes: tuple[Node, ...] = ()
    # Nodes that report, but that the selector leaves out. Orders reach them all the same.
    unselected: tuple[Node, ...] = ()
    # Why the Nodes or the reports could not be read. ``nodes`` is then empty, and means nothing.
    unreadable: str = ""
    # Why this may be out of date.
    outdated: str = ""
    # From the cluster's Endpoints: the servers and when they last changed, or why they could not be read.
    api_servers: tuple[str, ...] = ()
    api_servers_changed: float = 0.0
    api_servers_error: str = ""
    records: Records = field(default_factory=Records)
    # Left out by name. They are in neither of the lists above.
    ignored: tuple[Node, ...] = ()
    tolerance: Tolerance = field(default_factory=Tolerance)
    # When the API server last answered.
    contact: float = 0.0
    # For a short while after contact was lost and came back: when it was lost.
    contact_lost: float | None = None

    @property
    def doubt(self) -> str:
        """Why the reports cannot be taken for the present, if they cannot.

        While no API server works, no node can say so. The reports from before then still read well.
        """
        if self.outdated or self.contact_lost is None:
            return self.outdated
        old = sum(node.written <= self.contact_lost for node, _ in self.reporting)
        return (
            f"{plural(old, 'node')} must report again first" if old and 2 * old >= len(self.reporting) else ""
        )

    @property
    def tolerated(self) -> int:
        return self.tolerance.of(len(self.nodes))

    @property
    def problems(self) -> list[str]:
        return [*self.orders.problems, *filter(None, [self.records.bad_history, self.records.bad_roll])]

    @cached_property
    def due_stamp(self) -> int:
        """The latest order that every node has had time to answer."""
        stamps = [self.orders.stamp, *(entry.stamp for entry in self.records.history)]
        latest = min(self.orders.stamp, (self.now - TIME_TO_ANSWER) * 1000)
        return max((stamp for stamp in stamps if stamp <= latest), default=0)

    def _current(self, nodes: Iterable[Node]) -> list[tuple[Node, Report]]:
        return [
            (node, report) for node in nodes if (report := node.current) and report.heard >= self.due_stamp
        ]

    @cached_property
    def reporting(self) -> list[tuple[Node, Report]]:
        return self._current(self.nodes)

    @cached_property
    def everyone_reporting(self) -> list[tuple[Node, Report]]:
        return [*self.reporting, *self._current(self.unselected)]

    @property
    def why_no_reports(self) -> str:
        return "" if self.everyone_reporting else self.unreadable or "no node has a current report"

    @property
    def wrong_config_map(self) -> str:
        """Why it seems that no node would hear an order given here."""
        if any(node.report for node in (*self.nodes, *self.unselected, *self.ignored)):
            return ""
        if others := sorted({node.follows_other for node in self.nodes} - {""}):
            return f"the nodes that report follow the ConfigMap {others[0]}, and not {self.config_map}"
        is_there = self.orders.exists or self.config_map == DEFAULT_FLEET
        return "" if is_there else f"the ConfigMap {self.config_map} does not exist"


def names(nodes: Iterable[Node], most: int = _MOST_NAMED) -> str:
    listed = [node.name for node in nodes]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")
