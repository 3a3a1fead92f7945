"""Prometheus metrics, from a snapshot taken at each scrape. So a server's series end when it leaves."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, chain

from msgspec.structs import asdict
from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from lbservice.base.clock import sleep
from lbservice.base.endings import ConnectionEnding
from lbservice.base.totals import Totals
from lbservice.proxy.stats import DIAL_BUCKETS
from lbservice.registry import State, Status
from lbservice.reporting.build import VERSION
from lbservice.reporting.reader import ServiceReader
from lbservice.reporting.snapshot import PoolCounters, PoolSnapshot, RollState
from lbservice.reporting.totals import totals_of

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_LONG_FAMILY = 100

_G, _C = GaugeMetricFamily, CounterMetricFamily
_POOL, _SERVER = ["name"], ["name", "server"]
FAMILIES: dict[str, tuple[type[GaugeMetricFamily] | type[CounterMetricFamily], list[str], str]] = {
    "loadbalancer_server_connections": (_G, _SERVER, "Open connections to the server."),
    "loadbalancer_server_health": (
        _G,
        _SERVER,
        "FAILED 1, STANDBY 2, UNCHECKED 3, RECOVERING 4, HEALTHY 5, PREFERRED 6, ACTIVE 7.",
    ),
    "server_drained": (_G, _SERVER, "1 while a drain is in force."),
    "server_drain_set_aside": (_G, _SERVER, "1 while a drain is set aside on this node."),
    "server_certificate_start_timestamp_seconds": (
        _G,
        _SERVER,
        "When the server's certificate became valid.",
    ),
    "server_certificate_expiry_timestamp_seconds": (_G, _SERVER, "When the server's certificate expires."),
    "server_missing": (_G, _SERVER, "1 while the server is missing: dropped by discovery, and failing."),
    "server_passive": (_G, _SERVER, "1 while it is FAILED by design, as a strict pool's replica is."),
    "server_default": (_G, _SERVER, "1 for the pool's default server."),
    "server_suspect": (_G, _SERVER, "1 while the server is suspect."),
    "server_held_down": (_G, _SERVER, "1 during a hold-down or a warm-up."),
    "demotions": (_C, [*_SERVER, "reason"], "Times that the server was put behind the other good ones."),
    "rescued_connections": (_C, [*_SERVER, "race"], "New connections that a race rescued from the server."),
    "stampede_guard": (_G, _POOL, "1 while the stampede guard is on."),
    "roll_stopped": (_G, _POOL, "1 while the fleet has a roll that stopped, or whose process was killed."),
    "checks": (_C, [*_SERVER, "result"], "Health checks, by their result."),
    "transitions": (_C, [*_SERVER, "to"], "Changes of state."),
    "closed_connections": (_C, [*_SERVER, "reason"], "Connections that lbservice closed."),
    "ended_connections": (_C, [*_SERVER, "ending"], "Each connection, once, by how it ended."),
    "server_last_drill_timestamp_seconds": (_G, _SERVER, "When this node last drilled the server."),
    "bytes": (_C, [*_SERVER, "direction"], "Bytes relayed."),
    "last_resort_dials": (_C, _POOL, "Dials to a server that is failing."),
    "refused_connections": (_C, [*_POOL, "reason"], "Clients that got no server."),
    "pool_status": (_G, [*_POOL, "status"], "1 for the pool's present status."),
    "pool_warnings": (_G, _POOL, "Warnings on the pool and its servers."),
    "client_certificate_start_timestamp_seconds": (_G, _POOL, "When the checks' certificate became valid."),
    "client_certificate_expiry_timestamp_seconds": (_G, _POOL, "When the checks' own certificate expires."),
    "source_up": (_G, [*_POOL, "source"], "1 while discovery, or the fleet's ConfigMap, is being followed."),
    "pod_connections": (_G, _SERVER, "How many of the server's connections are from pods."),
    "pods_accepted_connections": (_C, _POOL, "Connections seen to the addresses that are steered."),
    "pods_diverting": (_G, _POOL, "1 while the kernel steers new connections to the chosen server."),
    "totals_known_seconds": (_G, _POOL, "How much of the last 30 days the other totals cover."),
    "totals_cut_off_seconds": (_G, _POOL, "Time in the last 30 days in which no server worked."),
    "totals_stalled_seconds": (_G, _POOL, "Time in the last 30 days in which lbservice was stalled."),
    "totals_availability_ratio": (
        _G,
        _POOL,
        "The share of the known time in which a server worked and lbservice was not stalled.",
    ),
    "totals_at_least": (_G, _POOL, "1 if more connections may have ended than the totals count."),
    "totals_outages": (_G, [*_SERVER, "planned"], "Outages in the last 30 days, without drills."),
    "totals_down_seconds": (_G, _SERVER, "Time in the last 30 days in outages that were not planned."),
    "totals_connections": (_G, [*_SERVER, "ending"], "Connections that ended in the last 30 days."),
    "build_info": (_G, ["version"], "Always 1."),
    "store_up": (_G, [], "1 while changes can be stored."),
    "reload_failed": (_G, [], "1 if the last reload failed."),
    "stalls": (_C, [], "Times that the event loop ran over 250 ms late."),
}

Sample = tuple[str, list[str], float]


def _by_name(endings: Mapping[ConnectionEnding, int]) -> dict[str, int]:
    return {ending.value: count for ending, count in endings.items()}


def _pool_samples(pool: PoolSnapshot, counters: PoolCounters) -> Iterator[Sample]:
    name = pool.name
    for server, counts in zip(pool.servers, counters.servers, strict=True):
        labels = [name, server.address]
        yield "loadbalancer_server_connections", labels, server.connections
        yield "loadbalancer_server_health", labels, State[str(server.state)]
        if pool.pods:
            yield "pod_connections", labels, server.pod_connections
        yield "server_drained", labels, server.drained
        yield "server_drain_set_aside", labels, bool(server.drain and server.drain.set_aside)
        yield "server_missing", labels, server.missing
        yield "server_passive", labels, server.passive
        yield "server_default", labels, server.default
        yield "server_suspect", labels, server.suspect
        yield "server_held_down", labels, server.hold is not None
        if server.certificate_start is not None:
            yield "server_certificate_start_timestamp_seconds", labels, server.certificate_start
        if server.certificate_expiry is not None:
            yield "server_certificate_expiry_timestamp_seconds", labels, server.certificate_expiry
        if server.address in counters.drills:
            yield "server_last_drill_timestamp_seconds", labels, counters.drills[server.address]
        # The zeros are there so that an alert on a rate sees the first increase.
        for family, counted in (
            ("checks", {"pass": 0, "fail": 0, **counts.checks}),
            ("transitions", {"FAILED": 0, **counts.transitions}),
            ("closed_connections", {"failure": 0, **counts.closings}),
            ("ended_connections", {"moved": 0, "lost": 0, "gave_up": 0, **_by_name(counts.endings)}),
            ("demotions", {"suspicion": 0, "hold-down": 0, **counts.demotions}),
            ("rescued_connections", {"handshake race": 0, **counts.rescues}),
            ("bytes", {"to_server": counts.bytes_to_server, "to_client": counts.bytes_to_client}),
        ):
            yield from ((family, [*labels, label], count) for label, count in counted.items())
    for ending in ConnectionEnding:
        yield "ended_connections", [name, "", ending.value], counters.endings.get(ending, 0)
    yield "stampede_guard", [name], pool.stampede_guard_until is not None
    yield "roll_stopped", [name], pool.roll is RollState.STOPPED
    if pool.pods:
        yield "pods_accepted_connections", [name], pool.pods.accepted
        yield "pods_diverting", [name], pool.pods.is_live
    yield "last_resort_dials", [name], counters.dials.last_resort
    yield from (("refused_connections", [name, why], counters.refused[why]) for why in ("no server", "limit"))
    yield from (("pool_status", [name, status.value], status is pool.status) for status in Status)
    yield "pool_warnings", [name], len(pool.warnings) + sum(len(server.warnings) for server in pool.servers)
    if pool.client_certificate_start is not None and pool.client_certificate_expiry is not None:
        yield "client_certificate_start_timestamp_seconds", [name], pool.client_certificate_start
        yield "client_certificate_expiry_timestamp_seconds", [name], pool.client_certificate_expiry
    yield from (("source_up", [name, source.name], not source.failing) for source in pool.sources)


def _totals_samples(pool: PoolSnapshot, totals: Totals) -> Iterator[Sample]:
    name = pool.name
    yield "totals_known_seconds", [name], totals.known
    yield "totals_cut_off_seconds", [name], totals.cut_off
    yield "totals_stalled_seconds", [name], totals.stalled
    yield "totals_at_least", [name], totals.at_least
    if totals.availability is not None:
        yield "totals_availability_ratio", [name], totals.availability
    # Servers that have left are counted under the empty name, so that their series end with them.
    present, endings = {server.address for server in pool.servers}, Counter[tuple[str, str]]()
    outages = Counter[tuple[str, str]]()
    for row in totals.servers:
        server = row.server if row.server in present else ""
        endings.update({(server, ending): count for ending, count in asdict(row.endings).items()})
        outages.update({(server, "false"): row.outages, (server, "true"): row.planned})
        if server:
            yield "totals_down_seconds", [name, server], row.down
    yield from (("totals_connections", [name, *labels], count) for labels, count in endings.items())
    yield from (("totals_outages", [name, *labels], count) for labels, count in outages.items())


@dataclass
class _Families(Collector):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


class Metrics:
    def __init__(self, service: ServiceReader) -> None:
        self._service = service
        self._process = ProcessCollector(registry=None)

    async def render(self) -> bytes:
        """A family at a time, since hundreds of servers make thousands of lines."""
        parts = []
        for family in [*self._collect(), *self._collect_process()]:
            parts.append(generate_latest(_Families([family])))
            if len(family.samples) > _LONG_FAMILY:
                await sleep(self._service.clock, 0)
        return b"".join(parts)

    def _collect_process(self) -> Iterator[Metric]:
        """The library knows only this process, and its one counter must go on through a handover."""
        for family in self._process.collect():
            if family.name == "process_cpu_seconds":
                yield _C(family.name, family.documentation, self._service.process().cpu_seconds)
            else:
                yield family

    def _collect(self) -> Iterator[Metric]:
        process = self._service.process()
        families = {
            name: kind(f"lbservice_{name}", text, labels=labels)
            for name, (kind, labels, text) in FAMILIES.items()
        }
        dials = HistogramMetricFamily(
            "lbservice_loadbalancer_dial_duration_seconds",
            "Time to dial a server.",
            labels=["name", "status"],
        )
        bounds = [*map(str, DIAL_BUCKETS), "+Inf"]
        for pool in self._service.pools():
            snapshot, counters = pool.snapshot(), pool.counters()
            totals = _totals_samples(snapshot, totals_of(pool, snapshot, self._service.wall.now()))
            for name, labels, value in chain(_pool_samples(snapshot, counters), totals):
                families[name].add_metric(labels, float(value))
            stats = counters.dials
            for status, durations in (("success", stats.succeeded), ("error", stats.failed)):
                buckets = list(zip(bounds, map(float, accumulate(durations.counts)), strict=True))
                dials.add_metric([pool.name, status], buckets, durations.total)
        families["build_info"].add_metric([VERSION], 1)
        families["store_up"].add_metric([], process.store_works)
        families["reload_failed"].add_metric([], process.reload_failed)
        families["stalls"].add_metric([], process.stalls)
        yield from families.values()
        yield dials
