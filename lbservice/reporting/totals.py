"""A pool's totals for a period, from what its history holds of that period."""

import math
from collections import defaultdict

from msgspec.structs import astuple

from lbservice.base.totals import DAY, USUAL_DAYS, Endings, ServerTally, Tally, Totals, add_up
from lbservice.reporting.period import OutageSpan, Period
from lbservice.reporting.reader import PoolReader
from lbservice.reporting.snapshot import PoolSnapshot


def totals_of(reader: PoolReader, pool: PoolSnapshot, now: float, since: float | None = None) -> Totals:
    """Every server that the pool has now gets a row, and so does any other that has something to count."""
    since = now - USUAL_DAYS * DAY if since is None else since
    tally = tally_of(reader.period(since, now), now)
    return add_up(since, now, [[tally]], (server.address for server in pool.servers))


def tally_of(period: Period, now: float) -> Tally:
    """A drill is no outage, since its server was well. The connections that it moved count all the same."""
    outages: dict[str, list[OutageSpan]] = defaultdict(list)
    for outage in period.outages:
        if not outage.drill:
            outages[outage.server].append(outage)

    def seconds_of(outage: OutageSpan) -> float:
        ended = min(outage.ended or math.inf, period.until, now)
        return max(ended - max(outage.began, period.since), 0)

    def server_tally(server: str) -> ServerTally:
        endings = Endings(**{ending.value: count for ending, count in period.endings.get(server, {}).items()})
        new = [outage.planned for outage in outages[server] if outage.began >= period.since]
        earlier = [outage.planned for outage in outages[server] if outage.began < period.since]
        down = sum(seconds_of(outage) for outage in outages[server] if not outage.planned)
        return ServerTally(
            server,
            astuple(endings),
            outages=new.count(False),
            planned=new.count(True),
            # An outage may go on while lbservice does not run.
            down=round(min(down, period.known), 3),
            earlier_outages=earlier.count(False),
            earlier_planned=earlier.count(True),
        )

    servers = tuple(map(server_tally, sorted({*period.endings, *outages})))
    return Tally(period.since, period.known, period.cut_off, period.stalled, period.at_least, servers)
