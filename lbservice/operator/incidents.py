"""The fleet's past: the outages that nodes report, merged by server and by time."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lbservice.base.text import exact_span, plural, rfc3339
from lbservice.fleet.report import IncidentFacts, OutageReport
from lbservice.operator.nodes import Fleet, Node
from lbservice.operator.servers import who

# Nodes see one failure this far apart, since a check that rests comes only every 10 s.
_APART = 15.0
# The API server dates a report to the second, and a write takes a moment to arrive.
_BLUR = 1.0
_CAUSES = {"timeout": "did not answer", "refused": "refused connections", "shutdown": "shut down"}


class Sighting(NamedTuple):
    """One node's view of an outage, on the API server's clock. One with no end has an infinite one."""

    node: Node
    began: float
    ended: float
    outage: OutageReport
    # The node's own incident, on the outage of it that began last.
    incident: IncidentFacts | None


@dataclass(slots=True)
class FleetOutage:
    """Sightings that began together and ended together. ``among`` is the nodes that could have seen it."""

    among: Sequence[Node]
    among_all: bool
    sightings: list[Sighting]
    # So that one node's two failures are never one.
    _seen_by: set[str] = field(default_factory=set)

    def takes(self, other: Sighting) -> bool:
        first = self.sightings[0]
        ends_together = other.ended == first.ended or abs(other.ended - first.ended) <= _APART
        began_together = other.began <= min(first.began + _APART, first.ended + _BLUR)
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

    def commonest(self, what: str) -> str:
        return str(
            Counter(getattr(sighting.outage, what) for sighting in self.sightings).most_common(1)[0][0]
        )

    @property
    def freed_in(self) -> float | None:
        return max((s.outage.freed_in for s in self.sightings if s.outage.freed_in is not None), default=None)

    def whom(self, nodes: Sequence[Node]) -> str:
        is_hedged = len(nodes) == len(self.among) and not self.among_all
        return who(nodes, self.among) + (" that reports outages" if is_hedged else "")

    @property
    def summary(self) -> str:
        if self.ended < math.inf:
            length = exact_span(max(round(self.ended - self.began), 1))
            when = f"from {_clock(self.began)} to {_clock(self.ended)} ({length})"
            when += "" if (ending := self.commonest("ending")) in ("", "back") else f", when it was {ending}"
        else:
            is_watched = any(node.current for node in self.nodes)
            when = (
                f"from {_clock(self.began)}, and {'is not back' if is_watched else 'there is no word since'}"
            )
        what = _CAUSES.get(self.commonest("cause"), "failed") + (" while drained" if self.planned else "")
        counts = [f"{self.total(key):,} {key}" for key in ("closed", "rescued", "lost") if self.total(key)]
        totals = f" Connections: {', '.join(counts)}." if counts else ""
        return f"{self.server} {what} for {self.whom(self.nodes)} {when}.{totals}"


@dataclass(slots=True)
class FleetIncident:
    """Outages that overlap, oldest first."""

    outages: list[FleetOutage]
    ended: float

    @property
    def began(self) -> float:
        return self.outages[0].began

    @property
    def planned(self) -> bool:
        return all(outage.planned for outage in self.outages) and not self.cut_off

    @property
    def _own(self) -> list[tuple[Node, IncidentFacts]]:
        return [(s.node, s.incident) for outage in self.outages for s in outage.sightings if s.incident]

    @property
    def cut_off(self) -> dict[str, float]:
        """For each node that had no working server, how many seconds that lasted."""
        seconds: dict[str, float] = defaultdict(float)
        for node, facts in self._own:
            if facts.cut_off:
                seconds[node.name] += facts.cut_off
        return seconds

    def total(self, what: str) -> int:
        return sum(getattr(facts, what) for _, facts in self._own)

    @property
    def sentences(self) -> list[str]:
        told = [outage.summary for outage in self.outages]
        if cut_off := self.cut_off:
            nodes = {node.name: node for node, _ in self._own if node.name in cut_off}
            longest = exact_span(math.ceil(max(cut_off.values())))
            whom = self.outages[0].whom(list(nodes.values()))
            told.append(f"No server worked for {whom}, for {'up to ' if len(nodes) > 1 else ''}{longest}.")
        losses = {"got no server": self.total("refused"), "gave up": self.total("gave_up")}
        return told + [f"{plural(count, 'client')} {what}." for what, count in losses.items() if count]


def _clock(moment: float) -> str:
    return rfc3339(moment)[11:19]


def witnesses(fleet: Fleet) -> list[Node]:
    """The nodes that can tell of outages. A report that is out of date still tells the past."""
    return [node for node in fleet.nodes if node.report]


def sightings(node: Node) -> Iterator[Sighting]:
    assert node.report is not None
    # The API server's time is rounded down.
    written, own_written = node.written + _BLUR / 2, node.report.written
    for incident in node.report.past:
        last = max(incident.outages, key=lambda outage: outage.began)
        for outage in incident.outages:
            began = written - min(max(own_written - outage.began, 0), written)
            ended = (
                math.inf
                if outage.ended is None
                else min(began + max(outage.ended - outage.began, 0), written)
            )
            yield Sighting(node, began, ended, outage, incident if outage is last else None)


def fleet_incidents(fleet: Fleet) -> list[FleetIncident]:
    """Newest first."""
    among = witnesses(fleet)
    outages: list[FleetOutage] = []
    recent: dict[str, list[FleetOutage]] = defaultdict(list)
    for sighting in sorted((s for node in among for s in sightings(node)), key=lambda s: s.began):
        near = recent[sighting.outage.server]
        near[:] = [outage for outage in near if sighting.began <= outage.began + _APART]
        if (outage := next((outage for outage in reversed(near) if outage.takes(sighting)), None)) is None:
            outages.append(outage := FleetOutage(among, len(among) == len(fleet.nodes), []))
            near.append(outage)
        outage.add(sighting)
    incidents: list[FleetIncident] = []
    latest: dict[str, FleetIncident] = {}
    for outage in outages:
        # What only one node saw stands apart, so that its long outage does not swallow the fleet's.
        witness = outage.sightings[0].node.name if len(outage.sightings) == 1 else ""
        if (incident := latest.get(witness)) and outage.began <= incident.ended + _BLUR:
            incident.outages.append(outage)
            incident.ended = max(incident.ended, outage.ended)
        else:
            incidents.append(FleetIncident([outage], outage.ended))
            latest[witness] = incidents[-1]
    return incidents[::-1]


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
        **{key: incident.total(key) for key in ("refused", "gave_up")},
        **{key: sum(outage.total(key) for outage in outages) for key in ("closed", "rescued", "lost")},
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
                **{key: outage.total(key) for key in ("closed", "rescued", "lost")},
                "summary": outage.summary,
            }
            for outage in outages
        ],
    }
