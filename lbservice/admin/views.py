"""Gathers what the dashboard, a pool's page and a server's page show."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from lbservice.admin import charts
from lbservice.admin.requests import event_id, read_page, read_query
from lbservice.base.address import Address
from lbservice.base.errors import Unavailable
from lbservice.config import values
from lbservice.config.fields import Fields
from lbservice.reporting.digest import Digest
from lbservice.reporting.reader import PoolReader
from lbservice.reporting.snapshot import PoolSnapshot, ServerSnapshot
from lbservice.reporting.timeline import ABSENT, NOT_RUNNING, UNKNOWN, Segment, Timeline, shown_state
from lbservice.reporting.totals import totals_of
from lbservice.reporting.trends import scale_for
from lbservice.store.history import History
from lbservice.store.records import KINDS

RANGES = {"2m": 120, "15m": 900, "1h": 3600, "24h": 86400, "7d": 7 * 86400}
_PLACE_KEYS = ("range", "kind", "before", "after", "incidents", "connections")
_DASHBOARD_WINDOWS = (120, 300, 900, 3600)
# Marks on one page, shared among its timelines.
_MOST_MARKS = 3000
_EVENTS_PER_PAGE = 50
_INCIDENTS_PER_PAGE = 10
_MOST_CONNECTIONS = 100
_MOST_PLOTS = 50
_MOST_GONE = 100
# Just after a start, a page waits this long for the earlier history, and then goes without.
_DIGEST_PATIENCE = 0.5
# Clients' names that take longer to learn are shown when the page next refreshes itself.
_NAMES_PATIENCE = 0.25


class Place:
    """Where the reader is on a page: its range, filter and paging. Every link on the page keeps the rest."""

    def __init__(self, query: Mapping[str, str]) -> None:
        self._values = {key: query[key] for key in _PLACE_KEYS if query.get(key)}
        self.fields = Fields(self._values, _PLACE_KEYS)

    def link(self, **changes: object) -> str:
        return "?" + urlencode({key: value for key, value in (self._values | changes).items() if value})


def range_query(typed: Mapping[str, str]) -> str:
    """The query that carries the chosen time range on to another page, if one was chosen."""
    return f"?range={typed['range']}" if typed.get("range") in RANGES else ""


class Timelines:
    def __init__(self, digest: Digest, history: History, pool: PoolSnapshot, window: float) -> None:
        runs = history.runs
        self.axis = charts.Axis(runs[-1][1] - window, runs[-1][1])
        self.problem = digest.problem
        self._runs = [run for run in runs if run[1] >= self.axis.start]
        self._known_since = digest.known_since
        self._recorded = digest.of(pool.name).timelines
        self._servers = {server.address: server for server in pool.servers}
        self._most = min(max(_MOST_MARKS // max(len(pool.servers), 1), 8), 600)
        if self.problem:
            # Whether the service ran before this run, and with which servers, is not known.
            self._runs = [(min(self.axis.start, runs[-1][0]), runs[-1][1])]

    def of(self, address: str) -> list[Segment]:
        server, axis = self._servers.get(address), self.axis
        present = (_shown(server), server.since or axis.end) if server else (ABSENT, axis.end)
        timeline = self._recorded.get(address) or Timeline()
        return timeline.segments(self._runs, present, axis.start, axis.end, self._known_since, self._most)

    def gone(self) -> list[str]:
        """The servers that have left, but were in the pool within the window. The newest hundred."""
        left = [address for address in self._recorded if address not in self._servers][-_MOST_GONE:]
        return [a for a in left if any(s.state not in (ABSENT, NOT_RUNNING, UNKNOWN) for s in self.of(a))]


def _shown(server: ServerSnapshot) -> str:
    return shown_state(
        server.state, in_pool=not server.removed, failing=server.failing, drained=server.drained
    )


@dataclass(frozen=True, slots=True)
class Views:
    _history: History
    _digest: Digest

    async def dashboard(self, readers: list[PoolReader]) -> list[dict[str, Any]]:
        await self._digest.wait(_DIGEST_PATIENCE)
        return [self._card(reader) for reader in readers]

    def _card(self, reader: PoolReader) -> dict[str, Any]:
        pool = reader.snapshot()
        # A young installation gets a short timeline, instead of an hour of "not running".
        window = next((window for window in _DASHBOARD_WINDOWS if window > self._age), _DASHBOARD_WINDOWS[-1])
        return {
            "pool": pool,
            "may_remove": reader.list_can_shrink,
            "open_in_pool": sum(server.connections for server in pool.servers),
            "default_fails": any(server.default and server.failing for server in pool.servers),
            "carrying": sorted((s for s in pool.servers if s.connections), key=lambda s: -s.connections),
            "last_closing": self._digest.of(pool.name).last_closing,
            "timelines": Timelines(self._digest, self._history, pool, window),
        }

    async def pool(self, reader: PoolReader, place: Place) -> dict[str, Any]:
        view = await self._common(reader, None, place)
        axis = view["timelines"].axis
        busiest_first = sorted(reader.ever_used(), key=lambda pair: -pair[1])[:_MOST_PLOTS]
        swings = {str(address): reader.connections(address, axis.length) for address, _ in busiest_first}
        top = charts.round_top(max([2, *(charts.highest(some, axis) for some in swings.values())]))
        loads = {address: charts.plot_counts(some, axis, top) for address, some in swings.items()}
        totals = totals_of(reader, view["pool"], axis.end)
        return view | {"loads": loads, "top": top, "totals": totals}

    async def server(self, reader: PoolReader, address: Address, place: Place) -> dict[str, Any]:
        view = await self._common(reader, address, place)
        view["server"] = reader.server(address, may_be_gone=True)
        view["may_remove"] = reader.list_can_shrink
        view["open_in_pool"] = sum(count for _, count in reader.ever_used())
        view["connections"] = await reader.open_connections.page(
            address, None, place.fields.get("connections", event_id, -1), _MOST_CONNECTIONS, _NAMES_PATIENCE
        )
        if view["server"].state:
            axis = view["timelines"].axis
            swings = reader.connections(address, axis.length)
            top = charts.round_top(max(charts.highest(swings, axis), 2))
            view["load"] = charts.plot_counts(swings, axis, top)
            view["latency"] = charts.plot_checks(reader.latency(address, axis.length), axis)
            view["period"] = scale_for(axis.length).period
        return view

    @property
    def _age(self) -> float:
        runs = self._history.runs
        return runs[-1][1] - runs[0][0]

    async def _common(self, reader: PoolReader, address: Address | None, place: Place) -> dict[str, Any]:
        usual = next((name for name in ("2m", "15m") if RANGES[name] > self._age), "1h")
        chosen = place.fields.get("range", values.choice(*RANGES), usual)
        query, problem = read_query(place.fields, reader.name, address, _EVENTS_PER_PAGE), None
        try:
            records, more = await read_page(self._history, query, reader, address)
        except Unavailable as error:
            records, more, problem = self._history.page_from_memory(query).records, False, str(error)
            if address and not records and not reader.server(address, may_be_gone=True).state:
                raise
        await self._digest.wait(_DIGEST_PATIENCE)
        pool = reader.snapshot(None if address is None else [address])
        paged_back, paged_forward = "before" in place.fields, query.after is not None
        before = place.fields.get("incidents", event_id, None)
        incidents = reader.incidents(_INCIDENTS_PER_PAGE + 1, before=before, server=address and str(address))
        return {
            "incidents": incidents[:_INCIDENTS_PER_PAGE],
            "incidents_before": before,
            "has_older_incidents": len(incidents) > _INCIDENTS_PER_PAGE,
            "pool": pool,
            "place": place,
            "range": chosen,
            "ranges": RANGES,
            "timelines": Timelines(self._digest, self._history, pool, RANGES[chosen]),
            "records": records,
            "history_problem": problem,
            "kind": query.kind,
            "kinds": tuple(
                kind for kind in KINDS if kind == query.kind or kind in self._digest.of(pool.name).kinds
            ),
            "is_paged": paged_back or paged_forward,
            "newer": records[0].id if records and (more if paged_forward else paged_back) else None,
            "older": records[-1].id if records and (paged_forward or more) else None,
        }
