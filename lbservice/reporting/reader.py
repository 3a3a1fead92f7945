"""Takes snapshots of a running pool. Only this module and ``explain`` look into the registry for readers."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice

from lbservice.base.address import Address
from lbservice.base.clock import Clock, WallClock
from lbservice.config.credentials import Credentials
from lbservice.config.settings import PoolSettings
from lbservice.discovery.follower import Health
from lbservice.proxy.factory import ProxyFactory, Traffic
from lbservice.registry.health import Check
from lbservice.registry.registry import Registry
from lbservice.reporting import explain
from lbservice.reporting import snapshot as frozen
from lbservice.reporting.build import VERSION
from lbservice.reporting.snapshot import Time
from lbservice.reporting.trends import Trend, Trends

_NO_TRAFFIC = Traffic()


@dataclass(frozen=True, slots=True)
class PoolSetup:
    """What is known of a pool outside its registry."""

    settings: PoolSettings
    credentials: Credentials
    listening: Sequence[Address]
    sources: Sequence[Health]
    warnings: Sequence[str | None]


@dataclass(frozen=True, slots=True)
class PoolReader:
    name: str
    node: str
    _clock: Clock
    _wall: WallClock
    _registry: Registry
    _factory: ProxyFactory
    _trends: Trends
    _origin: Callable[[Address, bool], str]
    _setup: Callable[[], PoolSetup]

    def snapshot(self, only: Iterable[Address] | None = None) -> frozen.PoolSnapshot:
        """A pool may have 2,000 servers. With ``only``, the others are left out of ``servers``."""
        registry, setup = self._registry, self._setup()
        now, offset = self._clock.seconds(), self._wall.at(0)
        address, why = explain.next_connection(registry, now)
        tls, discovery = setup.credentials.access.tls, setup.settings.discovery
        expiry = tls.client_expiry if tls else None
        warnings = [
            *setup.warnings,
            explain.expiry_warning("the checks' client certificate", expiry, now + offset),
            *explain.pool_warnings(registry, discovery.needs_no_server),
        ]
        shown = registry.servers if only is None else [a for a in only if a in registry.servers]
        return frozen.PoolSnapshot(
            name=self.name,
            node=self.node,
            version=VERSION,
            listen=tuple(map(str, setup.listening)),
            policy=registry.rules.policy,
            check=setup.credentials.check_type,
            discovery=discovery.type if discovery.is_on else None,
            drain_timeout=setup.settings.drain_timeout,
            default=str(registry.default) if registry.default else None,
            status=registry.status,
            since=Time(registry.status_since + offset),
            summary=explain.condition(registry, now),
            next=frozen.NextConnection(str(address) if address else None, why),
            warnings=tuple(filter(None, warnings)),
            sources=tuple(_source(health, offset) for health in setup.sources),
            client_certificate_expiry=None if expiry is None else Time(expiry),
            last_incident=None,
            absent_drains=tuple(str(a) for a in registry.drains.local if a not in registry.servers),
            servers=tuple(self._server(address, now, offset) for address in shown),
        )

    def server(self, address: Address, *, may_be_gone: bool = False) -> frozen.ServerSnapshot:
        """A change can concern a server that is gone: its drain outlasts it, or it was just emptied."""
        if not may_be_gone:
            self._registry.find(address)
        return self._server(address, self._clock.seconds(), self._wall.at(0))

    def counters(self) -> frozen.PoolCounters:
        servers = []
        for address in self._registry.servers:
            trend, traffic = self._trends.of(address), self._factory.traffic.get(address, _NO_TRAFFIC)
            counts = dict(trend.checks), dict(trend.transitions), dict(trend.closings)
            servers.append(
                frozen.ServerCounters(*counts, traffic.from_clients.bytes, traffic.from_server.bytes)
            )
        dials = deepcopy(self._factory.context.stats)
        return frozen.PoolCounters(dials, self._factory.refused.copy(), tuple(servers))

    def trend(self, address: Address) -> Trend:
        return deepcopy(self._trends.of(address))

    def oldest_connections(self, address: Address, most: int) -> list[frozen.ConnectionSnapshot]:
        now = self._clock.seconds()
        return [
            frozen.ConnectionSnapshot(
                str(c.client_address), now - c.opened, c.stream.bytes_from_client, c.stream.bytes_from_server
            )
            for c in islice(self._factory.connections_to(address), most)
        ]

    def _server(self, address: Address, now: float, offset: float) -> frozen.ServerSnapshot:
        """``offset`` turns a monotonic time into wall time."""
        server, drain = self._registry.servers.get(address), self._drain(address, offset)
        if server is None:
            return frozen.ServerSnapshot(
                str(address),
                None,
                None,
                False,
                False,
                False,
                False,
                True,
                "removed",
                0,
                None,
                (),
                drain,
                None,
                None,
            )
        check, expiry = server.health.last_check, server.certificate_expiry
        return frozen.ServerSnapshot(
            address=str(address),
            state=server.state.name,
            since=Time(server.since + offset),
            good=server.good,
            failing=server.failing,
            listed=server.listed,
            default=server.is_default,
            removed=not server.wanted,
            source=self._origin(address, server.listed),
            connections=server.connections,
            fate=explain.fate(self._registry, server, self._factory.last_byte(address), now),
            warnings=explain.server_warnings(server, now + offset),
            drain=drain,
            last_check=None if check is None else _check(check, offset),
            certificate_expiry=None if expiry is None else Time(expiry),
        )

    def _drain(self, address: Address, offset: float) -> frozen.DrainSnapshot | None:
        drains = self._registry.drains
        if (drain := drains.shown(address)) is None:
            return None
        return frozen.DrainSnapshot(
            since=Time(drain.since + offset),
            deadline=Time(drain.deadline + offset),
            over=drain.over,
            reason=drain.reason,
            actor=drain.actor,
            local=address in drains.local,
            fleet=address in drains.fleet,
            set_aside=drains.in_force(address) is None,
        )


def _check(check: Check, offset: float) -> frozen.CheckSnapshot:
    latency = round(check.ended - check.began, 6)
    return frozen.CheckSnapshot(Time(check.ended + offset), check.ok, latency, check.detail)


def _source(health: Health, offset: float) -> frozen.SourceSnapshot:
    success, error = health.last_success, health.last_error
    return frozen.SourceSnapshot(
        name=health.name,
        ok=success is not None and not health.failing,
        failing=health.failing,
        detail=health.detail,
        last_success=None if success is None else Time(success + offset),
        last_error=error and frozen.SourceError(Time(error[0] + offset), error[1]),
    )


@dataclass(frozen=True, slots=True)
class ServiceReader:
    """All that can be read of a running service. A reload changes the pools, so ask anew each time."""

    node: str
    clock: Clock
    wall: WallClock
    pools: Callable[[], list[PoolReader]]
    pool: Callable[[str], PoolReader]
    process: Callable[[], frozen.ProcessSnapshot]
