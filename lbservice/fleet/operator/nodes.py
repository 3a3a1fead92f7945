"""The fleet at one moment: its orders, its Nodes, and what each has reported."""

from collections.abc import Iterable
from dataclasses import dataclass

from lbservice.config.settings import DEFAULT_FLEET
from lbservice.fleet.orders import Orders
from lbservice.fleet.report import HEARTBEAT, Report

# A node that has missed its heartbeat by this much is silent, whatever its last report says.
SILENT_AFTER = HEARTBEAT * 1.1 + 60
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

    @property
    def short_name(self) -> str:
        """Without its domain, where a cloud has made that long."""
        return self.name if len(self.name) <= 24 else self.name.partition(".")[0]

    @property
    def current(self) -> Report | None:
        """Its report, if that can be taken for the present."""
        return self.report if self.ready and self.age < SILENT_AFTER else None


@dataclass(frozen=True, slots=True)
class Fleet:
    config_map: str
    orders: Orders
    # The operator's wall time.
    now: float
    nodes: tuple[Node, ...] = ()
    # Nodes that report, but that the selector leaves out. Orders reach them all the same.
    unselected: tuple[Node, ...] = ()
    # Why the Nodes or the reports could not be read. ``nodes`` is then empty, and means nothing.
    unreadable: str = ""
    # Why this may be out of date.
    outdated: str = ""
    # From the cluster's Endpoints, or why those could not be read.
    api_servers: tuple[str, ...] = ()
    api_servers_error: str = ""

    @property
    def reporting(self) -> list[tuple[Node, Report]]:
        return [(node, report) for node in self.nodes if (report := node.current)]

    @property
    def everyone_reporting(self) -> list[tuple[Node, Report]]:
        return [(node, report) for node in (*self.nodes, *self.unselected) if (report := node.current)]

    @property
    def wrong_config_map(self) -> str:
        """Why it seems that no node would hear an order given here."""
        if any(node.report for node in (*self.nodes, *self.unselected)):
            return ""
        if others := sorted({node.follows_other for node in self.nodes} - {""}):
            return f"the nodes that report follow the ConfigMap {others[0]}, and not {self.config_map}"
        is_there = self.orders.exists or self.config_map == DEFAULT_FLEET
        return "" if is_there else f"the ConfigMap {self.config_map} does not exist"


def names(nodes: Iterable[Node], most: int = _MOST_NAMED) -> str:
    listed = [node.name for node in nodes]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")
