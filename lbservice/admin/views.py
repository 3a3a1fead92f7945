"""Gathers what the dashboard and a server's page show."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from lbservice.admin import charts, explain
from lbservice.admin.requests import event_id, event_kind
from lbservice.base.address import Address
from lbservice.config import values
from lbservice.config.fields import Fields
from lbservice.registry.events import Kind
from lbservice.service.pool import Pool

RANGES = {"1h": 3600, "24h": 86400, "7d": 7 * 86400}
_DASHBOARD_WINDOWS = (120, 300, 900, 3600)
_MOST_CHANGES = 2000
_PAGE = 50
_MOST_CONNECTIONS = 100


async def _timelines(pool: Pool, addresses: Sequence[Address], window: float) -> dict[str, Any]:
    shared = pool.shared
    limit = max(_MOST_CHANGES // max(len(addresses), 1), 20)
    changes = await shared.history.changes(
        pool.name, list(map(str, addresses)), shared.wall.now() - window, limit
    )
    runs = shared.store.runs
    end = runs[-1][1]

    def of(address: Address) -> list[charts.Segment]:
        server, records = pool.registry.servers.get(address), changes[str(address)]
        if server and server.wanted:
            present = (server.state.name, shared.wall.at(server.since))
        else:
            present = (charts.ABSENT, end)
        return charts.timeline(records, runs, present, end - window, end, len(records) < limit)

    return {"of": of, "start": end - window, "end": end, "window": window}


async def pool_view(pool: Pool) -> dict[str, Any]:
    registry, shared = pool.registry, pool.shared
    servers = list(registry.servers.values())
    # A young installation gets a short timeline, instead of an hour of "not running".
    age = shared.wall.now() - shared.store.runs[0][0]
    window = next((window for window in _DASHBOARD_WINDOWS if window > age), _DASHBOARD_WINDOWS[-1])
    timelines = await _timelines(pool, [server.address for server in servers], window)
    now = shared.reactor.seconds()
    return {
        "pool": pool,
        "status": registry.status,
        "condition": explain.condition(registry, now),
        "next": explain.next_connection(registry, now),
        "warnings": explain.pool_warnings(pool),
        "servers": servers,
        "carrying": sorted((s for s in servers if s.connections), key=lambda s: -s.connections),
        "last_closing": shared.history.last_closings.get(pool.name),
        "sources": [source.health for source in pool.sources],
        "absent_drains": [address for address in registry.drains.local if address not in registry.servers],
        "timelines": timelines,
    }


async def server_view(pool: Pool, address: Address, query: Fields) -> dict[str, Any]:
    chosen = query.get("range", values.choice(*RANGES), "1h")
    before, kind = query.get("before", event_id, None), query.get("kind", event_kind, None)
    records, older = await pool.shared.history.page(pool.name, str(address), _PAGE, before, kind)
    if not records and before is None and kind is None:
        pool.registry.find(address)
    timelines = await _timelines(pool, [address], RANGES[chosen])
    server = pool.registry.servers.get(address)
    view = {
        "pool": pool,
        "address": address,
        "server": server,
        "timelines": timelines,
        "range": chosen,
        "ranges": RANGES,
        "records": records,
        "kind": kind,
        "kinds": list(Kind),
        "before": before,
        "older": older,
        "connections": list(islice(pool.factory.connections_to(address), _MOST_CONNECTIONS)),
    }
    if server is not None:
        trend = pool.trends.of(address)
        view["latency"] = charts.plot(
            [*trend.latency, trend.slowest], 0.01, [*trend.failed, trend.any_failed]
        )
        view["load"] = charts.plot([*trend.connections, server.connections], 2)
    return view
