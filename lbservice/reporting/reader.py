"""Takes snapshots of a running pool. Only this module and ``explain`` look into the registry for readers."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import chain
from typing import Any

from lbservice.base.address import Address, ResolvedAddress
from lbservice.base.clock import Clock, WallClock
from lbservice.config.credentials import Credentials
from lbservice.config.settings import PoolSettings, Settings
from lbservice.discovery.follower import SourceHealth
from lbservice.proxy.factory import ProxyFactory
from lbservice.registry import Check, Registry, Row, Wait
from lbservice.reporting import explain
from lbservice.reporting import snapshot as frozen
from lbservice.reporting.build import VERSION
from lbservice.reporting.connections import ConnectionList
from lbservice.reporting.digest import Digest
from lbservice.reporting.period import Period
from lbservice.reporting.pods import EndpointSnapshot, PodsSnapshot, drain_coverage
from lbservice.reporting.series import Sample, Swing
from lbservice.reporting.snapshot import Time
from lbservice.reporting.trends import Trends, scale_for


@dataclass(frozen=True, slots=True)
class PoolSetup:
    """What is known of a pool outside its registry."""

    settings: PoolSettings
    credentials: Credentials
    listening: Sequence[Address]
    sources: Sequence[SourceHealth]
    warnings: Sequence[str | None]
    pods: Callable[[], PodsSnapshot | None] = lambda: None
    # How many of a server's connections the kernel carries.
    flows_on: Callable[[Address], int] = lambda server: 0
    roll: frozen.RollState | None = None
    steer: tuple[EndpointSnapshot, ...] = ()


@dataclass(frozen=True, slots=True)
class PoolReader:
    name: str
    node: str
    _clock: Clock
    _wall: WallClock
    _registry: Registry
    _factory: ProxyFactory
    _trends: Trends
    _digest: Digest
    _origin: Callable[[Address, bool], str]
    _setup: Callable[[], PoolSetup]
    open_connections: ConnectionList
    # How many connections each server finished between two wall times.
    _finished: Callable[[float, float], Mapping[str, int]]

    def snapshot(self, only: Iterable[Address] | None = None) -> frozen.PoolSnapshot:
        """A pool may have 2,000 servers. With ``only``, the others are left out of ``servers``."""
        registry, setup = self._registry, self._setup()
        now, offset = self._clock.seconds(), self._wall.at(0)
        choice, pods = registry.choice(), setup.pods()
        tls, discovery = setup.credentials.access.tls, setup.settings.discovery
        validity = tls.client_validity if tls else None
        warnings = [
            *setup.warnings,
            explain.expiry_warning("the checks' client certificate", validity, now + offset),
            *explain.pool_warnings(registry, discovery.needs_no_server),
        ]
        departed = self._factory.departed()
        shown = registry.rows if only is None else [a for a in only if a in registry.rows]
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
            summary=explain.condition(registry, choice, now),
            next=frozen.NextConnection(
                choice and str(choice.server.address), explain.why_chosen(choice, now)
            ),
            warnings=tuple(filter(None, warnings)),
            sources=tuple(_source(health, offset) for health in setup.sources),
            client_certificate_start=Time(validity.start) if validity else None,
            client_certificate_expiry=Time(validity.expiry) if validity else None,
            last_incident=self._digest.of(self.name).news(now + offset),
            absent_drains=tuple(str(a) for a in registry.drains.local if a not in registry.rows),
            servers=tuple(self._server(address, now, offset, setup.flows_on, departed) for address in shown),
            strict=registry.rules.strict,
            pods=pods,
            steer=setup.steer,
            roll=setup.roll,
            drain_coverage=drain_coverage(pods, discovery.type == "kubernetes"),
            stampede_guard_until=Time(registry.guard.until + offset) if registry.guard else None,
        )

    @property
    def has_good_server(self) -> bool:
        """For probes, which ask often and need no more than this."""
        return self._registry.status in frozen.WORKING

    @property
    def list_can_shrink(self) -> bool:
        """Whether an operator may take a server off the list."""
        has_another = len(self._registry.listed) > 1 or self._registry.default is not None
        return has_another and not self._setup().settings.discovery.is_on

    def server(self, address: Address, *, may_be_gone: bool = False) -> frozen.ServerSnapshot:
        """A change can concern a server that is gone: its drain outlasts it, or it was just emptied."""
        if not may_be_gone:
            self._registry.find(address)
        return self._server(
            address, self._clock.seconds(), self._wall.at(0), self._setup().flows_on, self._factory.departed()
        )

    def incidents(self, limit: int, since: float = -math.inf, **more: Any) -> list[frozen.IncidentSnapshot]:
        """Takes the terms of ``PoolDigest.incidents``."""
        return self._digest.of(self.name).incidents(self._wall.now(), limit, since=since, **more)

    def period(self, since: float, until: float) -> Period:
        """The endings and the outages between two wall times."""
        return self._digest.period(self.name, since, until, self._finished(since, until))

    def open_by_server(self) -> dict[Address, int]:
        departed = self._factory.departed()
        return {address: _open_on(row, departed) for address, row in self._registry.rows.items()}

    def counters(self) -> frozen.PoolCounters:
        servers, endings = [], self._factory.context.endings
        ended = {server: dict(counts) for server, counts in endings.counts().items()}
        for address, row in self._registry.rows.items():
            trend = self._trends.of(address)
            counts = dict(trend.checks), dict(trend.transitions), dict(trend.closings)
            races = dict(trend.rescues), dict(trend.demotions)
            traffic = [found for s in row.servers if (found := self._factory.traffic.get(s.address))]
            sent, received = (
                sum(t.from_clients.bytes for t in traffic),
                sum(t.from_server.bytes for t in traffic),
            )
            servers.append(frozen.ServerCounters(*counts, *races, sent, received, ended.get(address, {})))
        dials = deepcopy(self._factory.context.stats)
        return frozen.PoolCounters(
            dials,
            endings.refusals_by_reason.copy(),
            tuple(servers),
            ended.get(None, {}),
            dict(self._digest.of(self.name).drills),
        )

    def latency(self, address: Address, window: float) -> list[Sample]:
        """Its checks, as finely as is kept for so long a window."""
        return list(self._trends.of(address).latencies[scale_for(window).period].samples(self._wall.at(0)))

    def ever_used(self) -> list[tuple[Address, int]]:
        """The servers that have had a connection, and how many they have now."""
        return self._trends.ever_used()

    def connections(self, address: Address, window: float) -> list[Swing]:
        """How its count has moved, as finely as is kept for so long a window."""
        return list(self._trends.of(address).loads[scale_for(window).period].swings(self._wall.at(0)))

    def _server(
        self,
        address: Address,
        now: float,
        offset: float,
        flows_on: Callable[[Address], int],
        departed: Counter[Address],
    ) -> frozen.ServerSnapshot:
        """``offset`` turns a monotonic time into wall time."""
        row, drain = self._registry.rows.get(address), self._drain(address, offset)
        if row is None:
            return frozen.ServerSnapshot.gone(str(address), drain)
        registry, server = self._registry, row.best
        check, validity = server.evidence.last_check, server.certificate
        # The API tells repeated suspicion as ``suspect``.
        hold = None if server.setbacks.is_repeatedly_suspect else server.setbacks.demotion
        fates = [list(registry.fates(s, self._factory.last_byte(s.address), now)) for s in row.servers]
        connections = _open_on(row, departed)
        return frozen.ServerSnapshot(
            address=str(address),
            state=row.state.name,
            since=Time(row.since + offset),
            good=server.good,
            failing=server.failing,
            listed=row.listed,
            default=row.is_default,
            removed=not row.wanted,
            source=self._origin(address, row.listed),
            connections=connections,
            pod_connections=sum(flows_on(server.address) for server in row.servers),
            fate=explain.fate(chain(*fates), row.connections, now) if connections else None,
            left_busy=sum(max((f.count for f in own if f.wait is Wait.LEFT), default=0) for own in fates),
            warnings=explain.server_warnings(row, registry.drains.is_set_aside(address), now + offset),
            suspect=server.suspect,
            slow=server.slow,
            takes_new=registry.takes_new_clients(row),
            hold=frozen.HoldSnapshot(hold.kind.value, Time(hold.until + offset)) if hold else None,
            notes=tuple(explain.notes(row, self._trends.of(address).latest_rescues(now), now)),
            missing=row.missing,
            passive=server.is_passive,
            addresses=tuple(_addresses(row, offset, departed)),
            drain=drain,
            last_check=None if check is None else _check(check, offset),
            certificate_start=Time(validity.start) if validity else None,
            certificate_expiry=Time(validity.expiry) if validity else None,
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
            forced=drain.forced,
            local=address in drains.local,
            fleet=address in drains.fleet,
            set_aside=drains.is_set_aside(address),
        )


def _open_on(row: Row, departed: Counter[Address]) -> int:
    return (
        row.connections - sum(departed[server.address] for server in row.servers)
        if departed
        else row.connections
    )


def _check(check: Check, offset: float) -> frozen.CheckSnapshot:
    latency = round(check.ended - check.began, 6)
    return frozen.CheckSnapshot(Time(check.ended + offset), check.ok, latency, check.detail)


def _addresses(row: Row, offset: float, departed: Counter[Address]) -> Iterator[frozen.AddressSnapshot]:
    for server in row.servers:
        if isinstance(server.address, ResolvedAddress):
            check = _check(last, offset) if (last := server.evidence.last_check) else None
            yield frozen.AddressSnapshot(
                server.address.ip,
                server.state.name,
                not server.outdated,
                server.connections - departed[server.address],
                check,
            )


def _source(health: SourceHealth, offset: float) -> frozen.SourceSnapshot:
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
    settings: Callable[[], Settings]
