"""The Event that tells ``kubectl describe node`` of a time with no good server."""

from dataclasses import dataclass

from lbservice.base.text import rfc3339, span
from lbservice.fleet.report import Report

EVENTS = "/api/v1/namespaces/default/events"
_TROUBLES = {
    "fallback": ("LoadBalancerOnFallback", "on its fallback server"),
    "down": ("LoadBalancerCutOff", "cut off from the API servers"),
}
_LEAST_BETWEEN = 60.0


@dataclass(slots=True)
class _Stretch:
    began: float
    status: str
    summary: str
    ended: float | None = None


class Troubles:
    """Finds those stretches in a node's successive reports. Times are wall times."""

    def __init__(self) -> None:
        self._has_been_well = False
        self._current: _Stretch | None = None
        self._untold: _Stretch | None = None
        self._quiet_until = 0.0

    def note(self, report: Report, now: float) -> None:
        if report.status not in _TROUBLES:
            self._has_been_well = True
            if self._current:
                self._current.ended, self._current = now, None
        elif self._current:
            if self._current.status != "down" or report.status == "down":
                self._current.status, self._current.summary = report.status, report.summary
        # No server is good just after a start either, and that is no trouble.
        elif self._has_been_well or any(server.failing for server in report.servers):
            self._current = self._untold = _Stretch(now, report.status, report.summary)

    def event(self, node: str, now: float) -> object | None:
        """The Event that is due, if any. Its name repeats, so that posting it twice makes only one."""
        stretch = self._untold
        if not stretch or now < self._quiet_until:
            return None
        reason, condition = _TROUBLES[stretch.status]
        if stretch.ended:
            story = f"was {condition} for {span(stretch.ended - stretch.began)}, from"
        else:
            story = f"has been {condition} since"
        return {
            "metadata": {"name": f"{node[:200].rstrip('.-')}.lbservice-{round(stretch.began * 1000):x}"},
            # The kubelet gives the Node's name as its uid, and kubectl looks for that.
            "involvedObject": {"kind": "Node", "name": node, "uid": node},
            "type": "Warning",
            "reason": reason,
            "message": f"This node {story} {rfc3339(stretch.began)}. {stretch.summary}",
            "source": {"component": "lbservice", "host": node},
            "firstTimestamp": rfc3339(stretch.began),
            "lastTimestamp": rfc3339(stretch.ended or now),
            "count": 1,
        }

    def told(self, now: float) -> None:
        self._untold, self._quiet_until = None, now + _LEAST_BETWEEN
