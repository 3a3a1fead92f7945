"""Gathers what the dashboard and a server's page show."""

from collections.abc import Sequence
from typing import Any

from lbservice.admin import charts
from lbservice.admin.requests import event_id, event_kind
from lbservice.base.address import Address
from lbservice.config import values
from lbservice.config.fields import Fields
from lbservice.registry.events import Kind
from lbservice.reporting.reader import PoolReader
from lbservice.reporting.snapshot import PoolSnapshot
from lbservice.store.history import History

RANGES = {"1h": 3600, "24h": 86400, "7d": 7 * 86400}
_DASHBOARD_WINDOWS = (120, 300, 900, 3600)
_MOST_CHANGES = 2000
_PAGE = 50
_MOST_CONNECTIONS = 100


async def _timelines(
    history: History, pool: PoolSnapshot, addresses: Sequence[str], window: float
) -> dict[str, Any]:
    limit = max(_MOST_CHANGES // max(len(addresses), 1), 20)
    runs = history.runs
    end = runs[-1][1]
    changes = await history.changes(pool.name, addresses, end - window, limit)
    present = {s.address: (s.state, s.since) for s in pool.servers if s.state and s.since and not s.removed}

    def of(address: str) -> list[charts.Segment]:
        records, state = changes[address], present.get(address, (charts.ABSENT, end))
        return charts.timeline(records, runs, state, end - window, end, len(records) < limit)

    return {"of": of, "start": end - window, "end": end, "window": window}


async def pool_view(reader: PoolReader, history: History) -> dict[str, Any]:
    pool, runs = reader.snapshot(), history.runs
    # A young installation gets a short timeline, instead of an hour of "not running".
    age = runs[-1][1] - runs[0][0]
    window = next((window for window in _DASHBOARD_WINDOWS if window > age), _DASHBOARD_WINDOWS[-1])
    return {
        "pool": pool,
        "carrying": sorted((s for s in pool.servers if s.connections), key=lambda s: -s.connections),
        "last_closing": history.last_closings.get(pool.name),
        "timelines": await _timelines(history, pool, [server.address for server in pool.servers], window),
    }


async def server_view(
    reader: PoolReader, history: History, address: Address, query: Fields
) -> dict[str, Any]:
    chosen = query.get("range", values.choice(*RANGES), "1h")
    before, kind = query.get("before", event_id, None), query.get("kind", event_kind, None)
    records, older = await history.page(reader.name, str(address), _PAGE, before, kind)
    if not records and before is None and kind is None:
        reader.server(address)
    pool, server = reader.snapshot([address]), reader.server(address, may_be_gone=True)
    view = {
        "pool": pool,
        "server": server,
        "timelines": await _timelines(history, pool, [server.address], RANGES[chosen]),
        "range": chosen,
        "ranges": RANGES,
        "records": records,
        "kind": kind,
        "kinds": list(Kind),
        "before": before,
        "older": older,
        "connections": reader.oldest_connections(address, _MOST_CONNECTIONS),
    }
    if pool.servers:
        trend = reader.trend(address)
        view["latency"] = charts.plot(
            [*trend.latency, trend.slowest], 0.01, [*trend.failed, trend.any_failed]
        )
        view["load"] = charts.plot([*trend.connections, server.connections], 2)
    return view
