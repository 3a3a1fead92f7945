"""The fleet's totals, added up from the days that each node reports."""

from dataclasses import dataclass

from lbservice.base.text import exact_span, plural
from lbservice.base.totals import DAY, USUAL_DAYS, Tally, Totals, add_up
from lbservice.operator.nodes import Fleet, Node, names
from lbservice.operator.servers import listed_servers


@dataclass(frozen=True, slots=True)
class FleetTotals:
    totals: Totals
    # The nodes whose time counts as the period's. Those that tell nothing of it are also in ``unheard``.
    counted: list[Node]
    unheard: list[Node]
    # For each node that had no working server, how many seconds that lasted. The longest comes first.
    cut_off: dict[str, float]


def _days_from(node: Node, since: float) -> list[Tally]:
    if node.report is None:
        return []
    # A node's days are by its own clock. Each counts as the API server's day that it overlaps most.
    clock_behind = node.written - node.report.written
    return [day for day in node.report.days if day.since + clock_behind + DAY / 2 >= since]


def fleet_totals(fleet: Fleet, since: float) -> FleetTotals:
    """Reports hold whole days, so the period begins at the midnight (UTC) before ``since``."""
    since = since // DAY * DAY
    counted = [node for node in fleet.nodes if not node.is_bare_control_plane]
    days = {node.name: _days_from(node, since) for node in counted}
    cut_off = {name: round(sum(day.cut_off for day in own), 3) for name, own in days.items()}
    return FleetTotals(
        add_up(since, fleet.now, list(days.values()), listed_servers(fleet)),
        counted,
        [node for node in counted if not days[node.name]],
        {name: seconds for name, seconds in sorted(cut_off.items(), key=lambda pair: -pair[1]) if seconds},
    )


def remarks(found: FleetTotals) -> list[str]:
    """What a reader must know of a fleet's totals, beyond what a node's own would say."""
    told = []
    if found.cut_off:
        name, seconds = next(iter(found.cut_off.items()))
        some = plural(len(found.cut_off), "node")
        told.append(
            f"{some} spent time with no working server. {name} spent the most: {exact_span(seconds)}."
        )
    if found.unheard:
        why = "they have no report, an old one, or one from release 0.3.0"
        told.append(f"These nodes give no totals, since {why}: {names(found.unheard)}.")
    return [
        *told,
        f"A fleet's totals are kept by the UTC day, for {USUAL_DAYS} days."
        " A server's outages and time down are those of the node that saw the most.",
    ]
