"""The page's timeline: outages and orders on one axis, and as a list."""

from collections import defaultdict
from dataclasses import dataclass

from lbservice.operator.coverage import Coverage
from lbservice.operator.incidents import FleetIncident, fleet_incidents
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
    # How many found no place. They need not be the oldest, since incidents and orders each have their share.
    left_out: int
    began: float
    # By server. Orders that name none are under the empty name.
    lanes: dict[str, list[Mark]]
    # The nodes that have no report.
    unheard: int
    # Before this time some node's list may lack outages. None if that is before the chart begins.
    complete_since: float | None


def timeline(fleet: Fleet, most: int) -> FleetTimeline:
    """An incident keeps a place however many orders have followed it."""
    coverage = Coverage(fleet)
    incidents, orders = fleet_incidents(fleet, coverage), fleet.records.history[::-1]
    shown = incidents[: max(most // 2, most - len(orders))]
    entries: list[tuple[float, FleetIncident | Logged]] = [(incident.began, incident) for incident in shown]
    entries += [(order.stamp / 1000, order) for order in orders[: most - len(shown)]]
    entries.sort(key=lambda entry: -entry[0])
    length = max(_SHORTEST, 1.03 * (fleet.now - entries[-1][0]) if entries else 0)
    began = fleet.now - length
    lanes: dict[str, list[Mark]] = defaultdict(list)

    def has_room(server: str, end: float) -> bool:
        return end >= began and len(lanes[server]) < _MOST_MARKS

    def mark(server: str, kind: str, start: float, end: float, title: str) -> None:
        """What began before the left edge is drawn from that edge."""
        start = max(start, began)
        left, width = min(100 * (start - began) / length, 99.5), 100 * (min(end, fleet.now) - start) / length
        lanes[server].append(Mark(kind, round(left, 2), round(max(width, 0.5), 2), title))

    outages = [outage for incident in incidents for outage in incident.outages]
    # Those that still last come first, so that no number of later ones can take their place.
    for outage in sorted(outages, key=lambda outage: -outage.ended):
        if has_room(outage.server, outage.ended):
            witnesses = len(coverage.reporting) - len(outage.unheard)
            kind = "outage" if 2 * len(outage.sightings) >= witnesses else "partial"
            kind = "planned" if outage.planned else kind
            mark(outage.server, kind, outage.began, outage.ended, outage.summary)
    for order in orders:
        if has_room(order.server, given := order.stamp / 1000):
            mark(order.server, "ordered", given, given, f"{order.kind} by {order.by}")
    # The cluster's own servers first, so that those that one node names cannot push them out.
    ranked = sorted(lanes, key=lambda server: (server not in fleet.api_servers, -len(lanes[server])))
    return FleetTimeline(
        entries,
        left_out=len(incidents) + len(orders) - len(entries),
        began=began,
        lanes={server: lanes[server] for server in sorted(ranked[:_MOST_LANES], key=in_numeric_order)},
        unheard=len(fleet.nodes) - len(coverage.reporting),
        complete_since=coverage.complete_since if coverage.complete_since > began else None,
    )
