"""When a node writes its report. Each write costs the API servers, and a fleet's nodes change together."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from lbservice.base.token_bucket import TokenBucket
from lbservice.fleet.report import HEARTBEAT, Report

# The longest random delay: for an answer, which an operator is waiting for, and for other news.
ANSWER_JITTER = 1.5
_NEWS_JITTER = 5.0
_COUNTS_EVERY = 60.0
# A flapping node may write this many in a row, and then one in each period.
_BURST = 5
_REFILL_PERIOD = 15.0


def _answers(report: Report) -> object:
    return (
        report.heard,
        report.failback,
        [(s.address, s.fleet_drain) for s in report.servers if s.fleet_drain or s.unproven],
    )


def _news(report: Report) -> object:
    """Leaves out what drifts by itself: counts, the ages in sentences, and one good state or another."""
    servers = [
        (s.address, s.listed, s.good, s.failing, s.missing, s.used, s.drained_locally) for s in report.servers
    ]
    incident = report.incident and (report.incident.began, report.incident.ended)
    outages = [(outage.server, outage.began, outage.ended) for outage in report.outages]
    standing = report.follows, report.status, report.home, report.pods, len(report.warnings)
    others = [(other.began, other.ended) for other in report.without_outage]
    return standing, incident, servers, outages, others


def _counts(report: Report) -> object:
    """All but what changes with time alone: the ages in its summary, and the seconds in its days."""
    endings = [[(server.server, server.endings) for server in day.servers] for day in report.days]
    return replace(report, summary="", days=()), endings


class ReportPace:
    def __init__(self, random: Callable[[], float]) -> None:
        self._random = random
        self._last: Report | None = None
        self._written_at = -math.inf
        self._draw = random()
        self._news_due = math.inf
        self._writes = TokenBucket(size=_BURST, per_second=1 / _REFILL_PERIOD)

    def due(self, report: Report, now: float) -> float:
        """When this report should be written. Asking again does not put that off."""
        last = self._last
        if last is not None and _answers(report) != _answers(last):
            jitter = ANSWER_JITTER
        elif last is None or _news(report) != _news(last):
            jitter = _NEWS_JITTER
        else:
            self._news_due = math.inf
            is_same = _counts(report) == _counts(last)
            return self._written_at + (HEARTBEAT if is_same else _COUNTS_EVERY) * (1 + self._draw / 10)
        self._news_due = min(self._news_due, now + self._draw * jitter)
        if last is not None and report.heard != last.heard:
            # A new order always gets its answers, however much the node has had to say before.
            self._writes.fill()
        return max(self._news_due, self._writes.has_token_at())

    def wrote(self, report: Report, now: float) -> None:
        self._last, self._written_at = report, now
        self._draw, self._news_due = self._random(), math.inf
        self._writes.take(now)
