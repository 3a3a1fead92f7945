"""The fleet's past: the outages that nodes report, merged by server and by time."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from lbservice.base.text import exact_span, plural, rfc3339
from lbservice.fleet.report import APART, Costs, IncidentWithoutOutage, OutageReport, worst_moment
from lbservice.operator.coverage import BLUR, Coverage, on_fleet_clock
from lbservice.operator.nodes import Fleet, Node, names
from lbservice.operator.servers import who

_CAUSES = {
    "timeout": "did not answer",
    "refused": "refused connections",
    "shutdown": "shut down",
}
# The counts that an outage has, by their names in JSON, with the words for them.
_OF_AN_OUTAGE = {"closed": "moved", "rescued": "rescued", "lost": "lost"}
# An incident with more outages than this is told worst first. So many of them precede its other costs.
_MOST_IN_ORDER, _LEADING = 10, 5


class Sighting(NamedTuple):
    """One node's view of an outage, on the API server's clock. One with no end has an infinite one."""

    node: Node
    began: float
    ended: float
    outage: OutageReport
    # The node's own incident, on the one outage of it that began its worst moment.
    incident: Costs | None


def _whom(nodes: Sequence[Node], coverage: Coverage, unheard: Sequence[Node]) -> str:
    """It says "only" and "every" of no nodes whose lists may have left the matter out."""
    words = who(nodes, coverage.reporting)
    if len(nodes) == len(coverage.reporting):
        return words if coverage.is_whole_fleet else "every reporting node"
    return f"at least {words.removeprefix('only ')}" if unheard else words


@dataclass
class FleetOutage:
    """Sightings that began together and ended together."""

    coverage: Coverage
    sightings: list[Sighting]
    # So that one node's two failures are never one.
    _seen_by: set[str] = field(default_factory=set)

    def takes(self, other: Sighting) -> bool:
        first = self.sightings[0]
        ends_together = other.ended == first.ended or abs(other.ended - first.ended) <= APART
        began_together = other.began <= min(first.began + APART, first.ended + BLUR)
        return began_together and ends_together and other.node.name not in self._seen_by

    def add(self, sighting: Sighting) -> None:
        self.sightings.append(sighting)
        self._seen_by.add(sighting.node.name)

    @property
    def server(self) -> str:
        return self.sightings[0].outage.server

    @property
    def began(self) -> float:
        return self.sightings[0].began

    @property
    def ended(self) -> float:
        return max(sighting.ended for sighting in self.sightings)

    @property
    def nodes(self) -> list[Node]:
        return sorted((sighting.node for sighting in self.sightings), key=lambda node: node.name)

    @property
    def planned(self) -> bool:
        return all(sighting.outage.planned for sighting in self.sightings)

    def total(self, what: str) -> int:
        return sum(getattr(sighting.outage, what) for sighting in self.sightings)

    @property
    def cost(self) -> tuple[int, int, int]:
        """The connections that it touched, with the worst kind first."""
        return self.total("lost"), self.total("closed"), self.total("rescued")

    def commonest(self, what: str) -> str:
        return str(
            Counter(getattr(sighting.outage, what) for sighting in self.sightings).most_common(1)[0][0]
        )

    @property
    def freed_in(self) -> float | None:
        return max((s.outage.freed_in for s in self.sightings if s.outage.freed_in is not None), default=None)

    @cached_property
    def unheard(self) -> list[Node]:
        """The nodes that do not list it, and whose lists do not cover its beginning."""
        unheard = self.coverage.unheard(self.began, self.began)
        return [node for node in unheard if node.name not in self._seen_by]

    @property
    def summary(self) -> str:
        if self.ended < math.inf:
            length = exact_span(max(round(self.ended - self.began), 1))
            when = f"from {_clock(self.began)} to {_clock(self.ended)} ({length})"
            when += "" if (ending := self.commonest("ending")) in ("", "back") else f", when it was {ending}"
        else:
            is_watched = any(node.current for node in self.nodes)
            when = (
                f"from {_clock(self.began)}, "
                f"and {'is not back' if is_watched else 'no node that saw it has reported since'}"
            )
        what = _CAUSES.get(self.commonest("cause"), "failed")
        server = f"{self.server}, which was drained," if self.planned else self.server
        counts = [f"{self.total(key):,} {word}" for key, word in _OF_AN_OUTAGE.items() if self.total(key)]
        totals = f" Connections: {', '.join(counts)}." if counts else ""
        return f"{server} {what} for {_whom(self.nodes, self.coverage, self.unheard)} {when}.{totals}"


@dataclass
class FleetIncident:
    """Outages that overlap, oldest first; or one node's incident that had no outage, such as its crash."""

    coverage: Coverage
    began: float
    ended: float
    outages: list[FleetOutage] = field(default_factory=list)
    without_outage: tuple[Node, IncidentWithoutOutage] | None = None

    @property
    def planned(self) -> bool:
        return bool(self.outages) and all(outage.planned for outage in self.outages) and not self.cut_off

    @cached_property
    def _costs(self) -> list[tuple[Node, Costs]]:
        if self.without_outage:
            return [self.without_outage]
        return [(s.node, s.incident) for outage in self.outages for s in outage.sightings if s.incident]

    @cached_property
    def unheard(self) -> list[Node]:
        """The nodes whose lists may lack some of it."""
        return [] if self.without_outage else self.coverage.unheard(self.began, self.ended)

    @property
    def cut_off(self) -> dict[str, float]:
        """For each node that had no working server, how many seconds that lasted."""
        seconds: dict[str, float] = defaultdict(float)
        for node, costs in self._costs:
            if costs.cut_off:
                seconds[node.name] += costs.cut_off
        return seconds

    def _beyond_outages(self, what: str) -> int:
        return sum(getattr(costs, what) for _, costs in self._costs)

    @property
    def counts(self) -> dict[str, int]:
        """As a node's own incident has them: with what belongs to none of its outages."""
        of_outages = {key: sum(outage.total(key) for outage in self.outages) for key in _OF_AN_OUTAGE}
        return {key: self._beyond_outages(key) for key in ("refused", "gave_up", "stopped")} | {
            key: count + self._beyond_outages(f"other_{key}") for key, count in of_outages.items()
        }

    @property
    def at_least(self) -> bool:
        return bool(self.unheard) or any(costs.at_least for _, costs in self._costs)

    @property
    def sentences(self) -> list[str]:
        if self.without_outage:
            node, incident = self.without_outage
            return [f"On {node.name}: {incident.summary}"]
        if len(self.outages) <= _MOST_IN_ORDER:
            return [
                *(outage.summary for outage in self.outages),
                *self._tell_cut_off(),
                *self._tell_the_rest(),
            ]
        ranked = [outage.summary for outage in sorted(self.outages, key=lambda o: o.cost, reverse=True)]
        return [*self._tell_cut_off(), *ranked[:_LEADING], *self._tell_the_rest(), *ranked[_LEADING:]]

    def _tell_cut_off(self) -> Iterator[str]:
        if cut_off := self.cut_off:
            nodes = {node.name: node for node, _ in self._costs if node.name in cut_off}
            longest = exact_span(math.ceil(max(cut_off.values())))
            whom = _whom(
                list(nodes.values()), self.coverage, [n for n in self.unheard if n.name not in nodes]
            )
            yield f"For {'up to ' if len(nodes) > 1 else ''}{longest}, {whom} had no working server."

    def _tell_the_rest(self) -> list[str]:
        told = []
        if refused := self._beyond_outages("refused"):
            told.append(f"{plural(refused, 'client')} {'was' if refused == 1 else 'were'} refused.")
        if gave_up := self._beyond_outages("gave_up"):
            told.append(f"{plural(gave_up, 'client')} gave up.")
        others = {f"other_{key}": word for key, word in _OF_AN_OUTAGE.items()}
        others["stopped"] = "closed because lbservice was stopped"
        if counts := [f"{n:,} {word}" for key, word in others.items() if (n := self._beyond_outages(key))]:
            told.append(f"Other connections: {', '.join(counts)}.")
        if self.unheard:
            told.append(
                "This may be incomplete: part of that time is not in the reports of "
                f"{names(self.unheard, 3)}."
            )
        elif self.at_least:
            told.append("The counts are lower bounds, since lbservice was killed meanwhile.")
        return told


def _clock(moment: float) -> str:
    return rfc3339(moment)[11:19]


def _span(node: Node, reported: OutageReport | IncidentWithoutOutage) -> tuple[float, float]:
    began = on_fleet_clock(node, reported.began)
    return began, math.inf if reported.ended is None else max(on_fleet_clock(node, reported.ended), began)


def sightings(node: Node) -> Iterator[Sighting]:
    assert node.report is not None
    for incident in node.report.past:
        worst = worst_moment(incident.outages)
        for outage in incident.outages:
            yield Sighting(node, *_span(node, outage), outage, incident if outage is worst else None)


def fleet_incidents(fleet: Fleet, coverage: Coverage | None = None) -> list[FleetIncident]:
    """Newest first."""
    coverage = coverage or Coverage(fleet)
    outages: list[FleetOutage] = []
    recent: dict[str, list[FleetOutage]] = defaultdict(list)
    seen = [sighting for node in coverage.reporting for sighting in sightings(node)]
    for sighting in sorted(seen, key=lambda sighting: (sighting.began, sighting.outage.server)):
        near = recent[sighting.outage.server]
        near[:] = [outage for outage in near if sighting.began <= outage.began + APART]
        if (outage := next((outage for outage in reversed(near) if outage.takes(sighting)), None)) is None:
            outages.append(outage := FleetOutage(coverage, []))
            near.append(outage)
        outage.add(sighting)
    incidents: list[FleetIncident] = []
    latest: dict[str, FleetIncident] = {}
    for outage in outages:
        # What only one node saw stands apart, so that its long outage does not swallow the fleet's.
        witness = outage.sightings[0].node.name if len(outage.sightings) == 1 else ""
        if (incident := latest.get(witness)) and outage.began <= incident.ended + BLUR:
            incident.outages.append(outage)
            incident.ended = max(incident.ended, outage.ended)
        else:
            incidents.append(FleetIncident(coverage, outage.began, outage.ended, [outage]))
            latest[witness] = incidents[-1]
    incidents += [
        FleetIncident(coverage, *_span(node, other), without_outage=(node, other))
        for node in coverage.reporting
        for other in (node.report.without_outage if node.report else ())
    ]
    return sorted(incidents, key=lambda incident: -incident.began)


def _end(moment: float) -> str | None:
    return rfc3339(moment) if moment < math.inf else None


def incident_document(incident: FleetIncident) -> dict[str, Any]:
    outages, cut_off = incident.outages, incident.cut_off
    return {
        "id": round(incident.began * 1000),
        "began": rfc3339(incident.began),
        "ended": _end(incident.ended),
        "servers": sorted({outage.server for outage in outages}),
        "summary": " ".join(incident.sentences),
        "planned": incident.planned,
        "cut_off": round(max(cut_off.values(), default=0), 1),
        "cut_off_nodes": sorted(cut_off),
        **incident.counts,
        "at_least": incident.at_least,
        "incomplete": bool(incident.unheard),
        "unheard": [node.name for node in incident.unheard],
        "outages": [
            {
                "server": outage.server,
                "began": rfc3339(outage.began),
                "ended": _end(outage.ended),
                "cause": outage.commonest("cause") or None,
                "planned": outage.planned,
                "nodes": [node.name for node in outage.nodes],
                "zones": sorted({node.zone for node in outage.nodes} - {""}),
                "freed_in": outage.freed_in,
                **{key: outage.total(key) for key in _OF_AN_OUTAGE},
                "unheard": [node.name for node in outage.unheard],
                "summary": outage.summary,
            }
            for outage in outages
        ],
    }
