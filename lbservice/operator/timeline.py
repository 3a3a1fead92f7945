"""The page's timeline: outages and orders on one axis, and as a list."""

from collections import defaultdict
from dataclasses import dataclass

from lbservice.operator.incidents import FleetIncident, fleet_incidents, witnesses
from lbservice.operator.nodes import Fleet
from lbservice.operator.records import Logged
from lbservice.operator.servers import in_numeric_order

_SHORTEST = 300.0
_MOST_LANES = 9
_MOST_MARKS = 100


@dataclass(frozen=True, slots=True)
class Mark:
    """``kind`` is outage, partial (under half of the nodes saw it), planned or ordered. Sizes are percent."""

    kind: str
    left: float
    width: float
    title: str


@dataclass(frozen=True, slots=True)
class FleetTimeline:
    # Newest first, each with its time.
    entries: list[tuple[float, FleetIncident | Logged]]
    older: int
    began: float
    # By server. Orders that name none are under the empty name.
    lanes: dict[str, list[Mark]]
    # The nodes whose outages are not known.
    unheard: int


def timeline(fleet: Fleet, most: int) -> FleetTimeline:
    """An incident keeps a place however many orders have followed it."""
    incidents, orders = fleet_incidents(fleet), fleet.records.history[::-1]
    shown = incidents[: max(most // 2, most - len(orders))]
    entries: list[tuple[float, FleetIncident | Logged]] = [(incident.began, incident) for incident in shown]
    entries += [(order.stamp / 1000, order) for order in orders[: most - len(shown)]]
    entries.sort(key=lambda entry: -entry[0])
    length = max(_SHORTEST, 1.03 * (fleet.now - entries[-1][0]) if entries else 0)
    began = fleet.now - length
    lanes: dict[str, list[Mark]] = defaultdict(list)

    def mark(server: str, kind: str, start: float, end: float, title: str) -> None:
        left = min(100 * (start - began) / length, 99.5)
        if left >= 0 and len(lanes[server]) < _MOST_MARKS:
            width = 100 * (min(end, fleet.now) - start) / length
            lanes[server].append(Mark(kind, round(left, 2), round(max(width, 0.5), 2), title))

    for outage in (outage for incident in incidents for outage in incident.outages):
        kind = "outage" if 2 * len(outage.sightings) >= len(outage.among) else "partial"
        mark(outage.server, "planned" if outage.planned else kind, outage.began, outage.ended, outage.summary)
    for order in orders:
        mark(order.server, "ordered", order.stamp / 1000, order.stamp / 1000, f"{order.kind} by {order.by}")
    # The cluster's own servers first, so that those that one node names cannot push them out.
    ranked = sorted(lanes, key=lambda server: (server not in fleet.api_servers, -len(lanes[server])))
    kept = {server: lanes[server] for server in sorted(ranked[:_MOST_LANES], key=in_numeric_order)}
    older = len(incidents) + len(orders) - len(entries)
    return FleetTimeline(entries, older, began, kept, len(fleet.nodes) - len(witnesses(fleet)))
