"""The Event that tells ``kubectl describe node`` of a time with no good server."""

from dataclasses import dataclass

from lbservice.base.text import rfc3339, span
from lbservice.fleet.report import Report

EVENTS = "/api/v1/namespaces/default/events"
_ON_FALLBACK = "LoadBalancerOnFallback", "on a standby server"
_CUT_OFF = "LoadBalancerCutOff", "cut off from the API servers"
# For a moment after a start, or a change of the list, no server may be good though none has failed.
_SHORTEST = 2.0
_LEAST_BETWEEN = 60.0


@dataclass(slots=True)
class _Stretch:
    """A time with no good server. It counts as a cut-off if no standby worked at some moment in it."""

    began: float
    is_cut_off: bool = False
    summary: str = ""
    is_worth_telling: bool = False
    ended: float | None = None


class Troubles:
    """Finds those stretches in a node's successive reports. Times are wall times."""

    def __init__(self) -> None:
        self._has_been_well = False
        self._current: _Stretch | None = None
        self._untold: _Stretch | None = None
        self._quiet_until = 0.0
        # Whether an Event has become due since ``event`` was last asked for one.
        self.has_news = False

    def note(self, report: Report, now: float) -> None:
        if not report.lacks_good_server:
            self._has_been_well = True
            if self._current:
                self._current.ended, self._current = now, None
            return
        usable = [server for server in report.servers if not server.is_drained]
        # A server whose checks have yet to decide may be good in a moment, so it begins nothing.
        if any(server.state in ("UNCHECKED", "RECOVERING") for server in usable):
            return
        if not (self._current or self._has_been_well or any(server.failing for server in usable)):
            return
        stretch = self._current = self._current or _Stretch(now)
        if not (report.is_on_fallback and stretch.is_cut_off):
            stretch.is_cut_off, stretch.summary = not report.is_on_fallback, report.summary
        if not stretch.is_worth_telling and now - stretch.began >= _SHORTEST:
            stretch.is_worth_telling, self._untold = True, stretch
            self.has_news = True

    def event(self, node: str, now: float) -> object | None:
        """The Event that is due, if any. Its name repeats, so that posting it twice makes only one."""
        stretch, self.has_news = self._untold, False
        if not stretch or now < self._quiet_until:
            return None
        reason, condition = _CUT_OFF if stretch.is_cut_off else _ON_FALLBACK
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
