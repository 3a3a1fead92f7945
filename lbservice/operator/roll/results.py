"""What one run of a roll did for each server, for ``--json``. Its fields are public."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from lbservice.base.text import rfc3339
from lbservice.operator.incidents import sightings
from lbservice.operator.nodes import Fleet


class Outcome(StrEnum):
    DONE_BEFORE = "done before"
    ROLLED = "rolled"
    REPLACED = "replaced"
    STOPPED = "stopped"
    NOT_REACHED = "not reached"


@dataclass(slots=True)
class Result:
    """It is filled in as the run goes on. Times are by the API server's clock."""

    server: str
    outcome: Outcome
    node: str | None = None
    replaced_by: str | None = None
    exit_code: int | None = None
    began: float | None = None
    command_began: float | None = None
    command_ended: float | None = None
    ended: float | None = None
    # Connections that were never quiet, and so were still open when the command began.
    left_busy: int | None = None
    clients: dict[str, float] | None = None

    def close(self, fleet: Fleet) -> None:
        """Notes the end, and adds up what the nodes have reported of their clients since the beginning."""
        self.ended = fleet.now
        if self.began is None or not fleet.reporting:
            return
        seen = [s for node, _ in fleet.reporting for s in sightings(node) if s.began >= self.began]
        outages, incidents = [s.outage for s in seen], [s.incident for s in seen if s.incident]
        self.clients = {
            "closed": sum(outage.closed for outage in outages) + sum(i.other_closed for i in incidents),
            "lost": sum(outage.lost for outage in outages) + sum(i.other_lost for i in incidents),
            "rescued": sum(outage.rescued for outage in outages) + sum(i.other_rescued for i in incidents),
            "refused": sum(incident.refused for incident in incidents),
            "gave_up": sum(incident.gave_up for incident in incidents),
            "cut_off": max((incident.cut_off for incident in incidents), default=0),
        }

    def document(self) -> dict[str, Any]:
        fields = asdict(self)
        times = ("began", "command_began", "command_ended", "ended")
        return fields | {name: rfc3339(fields[name]) for name in times if fields[name] is not None}
