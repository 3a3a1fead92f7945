"""Wires one pool: its registry, and all that reports to it or listens to it."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from twisted.internet.defer import DeferredLock

from lbservice.base.address import Address, as_ip, parse_address
from lbservice.base.log import Log
from lbservice.config.credential_watch import CredentialWatch
from lbservice.config.credentials import BLIND_TO_HANGS, Credentials, connection_inputs
from lbservice.config.settings import PoolSettings
from lbservice.discovery.membership import Membership
from lbservice.discovery.pod_names import PodNames
from lbservice.discovery.pool_discovery import PoolDiscovery
from lbservice.discovery.sources import Source, SourceContext
from lbservice.fleet.member import FleetMember
from lbservice.fleet.past import NodePast
from lbservice.health.agent import AgentContext, Agents
from lbservice.health.known_addresses import KnownAddresses
from lbservice.health.names import Names
from lbservice.health.pool_probes import PoolProbes
from lbservice.health.tls_servers import TlsServers
from lbservice.net.channel import Connector
from lbservice.net.dial import Dialer
from lbservice.net.http import HttpClient
from lbservice.net.interfaces import Interfaces
from lbservice.net.proxy_protocol import local_header
from lbservice.pods.steering import Steering
from lbservice.registry import Drain, Event, Kind, Registry, Rules
from lbservice.reporting.bookkeeper import Bookkeeper
from lbservice.reporting.build import VERSION
from lbservice.reporting.client_names import ClientNames
from lbservice.reporting.connections import ConnectionList
from lbservice.reporting.narration import describe_list, log_event
from lbservice.reporting.reader import PoolReader, PoolSetup
from lbservice.reporting.trends import Trends
from lbservice.reporting.witness import Witness
from lbservice.service.control import Control
from lbservice.service.driver import Driver
from lbservice.service.proxying import Proxying
from lbservice.service.resources import ProcessResources
from lbservice.service.rules import RulesKeeper
from lbservice.store.recorder import Handover, Recorder
from lbservice.store.records import dump_drains, load_drains


class Pool:
    """``configure`` starts it, and later changes only what the new settings concern."""

    settings: PoolSettings
    credentials: Credentials
    reader: PoolReader

    def __init__(
        self, resources: ProcessResources, name: str, handover: Handover | None = None, start_detail: str = ""
    ) -> None:
        reactor = resources.reactor
        self.name = name
        self._resources = resources
        self.log = Log(name)
        self.listening: Sequence[Address] = ()
        # Held by an operator's change, and by a reload.
        self.change_lock = DeferredLock()
        self.bookkeeper = Bookkeeper(
            name, resources.store, resources.history, resources.wall, handover is not None
        )
        self._recorder = Recorder(name, resources.history, resources.store, resources.wall)
        detail = "; ".join(filter(None, [f"version {VERSION}", start_detail]))
        self._recorder.start(detail, handover, lambda: self.factory.table.open)
        self.trends = Trends(reactor, lambda: self.reader.open_by_server())
        self.driver = Driver(reactor)
        self.registry = Registry(Rules(), resources.node, reactor.seconds(), self._publish, self.driver.wake)
        self._witness = Witness(
            reactor,
            self.log,
            self.registry,
            self.trends,
            self._recorder,
            lambda address: self.membership.absences.is_awaited(address),
            lambda address: self.membership.is_retired(address),
        )
        resources.stalls.listeners.append(self._witness.note_stall)
        self.membership: Membership = Membership(
            name,
            reactor,
            resources.wall,
            resources.store,
            self._apply_members,
            self._witness.note_whereabouts,
        )
        self.credential_watch = CredentialWatch(reactor, resources.files, self.log, self._use_credentials)
        self._dialer = Dialer(reactor, resources.poller, resources.resolver)
        self._connector = Connector(reactor, self._dialer.dial, self.log.warning)
        self._proxying = Proxying(resources, name, self.log, self.registry, self._dialer.dial)
        self.factory = self._proxying.factory
        self.bookkeeper.follow(self.factory.context)
        self._agents = Agents(
            AgentContext(reactor, self.registry, resources.stalls, random.random, self._note_check)
        )
        self._tls_servers = TlsServers(
            lambda: self.registry.rows, partial(resources.store.save_soon, name, "tls servers")
        )
        if tls_servers := resources.store.saved(name, "tls servers"):
            if handover is None:
                # The servers may have turned to plaintext since, and every client is about to connect anew.
                resources.store.save_soon(name, "tls servers", [])
            else:
                self._tls_servers.restore(map(parse_address, tls_servers))
        self._rules = RulesKeeper(reactor, self.registry, resources.lookups)
        self._names = Names(reactor, self.registry, resources.resolver, self._dialer.is_direct)
        self._known = KnownAddresses(
            reactor, self.log, resources.resolver, partial(resources.store.save_soon, name, "addresses")
        )
        self._known.restore(resources.store.saved(name, "addresses"))
        context = SourceContext(reactor, self.log, self, resources.files, resources.lookups)
        self._discovery = PoolDiscovery(context, self.membership, self._dialer, resources.store)
        self._fleet = FleetMember(
            context,
            self.registry,
            resources.store,
            resources.wall,
            lambda: self.reader.snapshot(),
            NodePast(lambda: self.reader, resources.history, resources.digest, resources.wall),
            self.membership.forget,
            took_over=handover is not None,
        )
        self.steering = Steering(
            name, resources, context, self.registry, self._dialer, self.factory.context.endings
        )
        client_names = ClientNames(
            reactor,
            resources.files,
            PodNames(context, resources.node),
            lambda: self.settings.pods or self.settings.discovery.type == "kubernetes",
        )
        self.reader = PoolReader(
            name,
            resources.node,
            reactor,
            resources.wall,
            self.registry,
            self.factory,
            self.trends,
            resources.digest,
            self.membership.origin,
            self._setup,
            ConnectionList(reactor, self.factory, self.steering.flows, client_names),
            self.bookkeeper.finished_between,
        )
        self.control = Control(
            name,
            reactor,
            resources.wall,
            self.registry,
            self.membership,
            resources.store,
            self.change_lock,
            lambda: self.settings,
            self.driver.settle,
            self.driver.last_byte,
            self._witness.note_drill,
        )
        # What each running part was started with, to tell whether a change concerns it.
        self._built_from: dict[str, object] = {}
        self._check_warnings: dict[Address, str | None] = {}
        self._announced: str | None = None

        self.driver.start(self.registry, self.factory, self._follow_registry, self.steering.flows)
        self.restore_drains()
        resources.store.on_late_load.append(self._apply_saved)

    def configure(
        self,
        settings: PoolSettings,
        credentials: Credentials,
        listening: Sequence[Address],
        interfaces: Interfaces | None = None,
    ) -> None:
        is_new = self._announced is None
        self.settings, self.listening = settings, listening
        self._dialer.own_listeners = listening
        self._proxying.configure(settings)
        self._rules.configure(settings, interfaces)
        self.credential_watch.follow(settings, credentials)
        self._use_credentials(credentials)
        self.steering.configure(settings)
        if self._changed("listening", tuple(listening)):
            self._announced = describe_list(self.registry.listed, self.registry.default)
            self.log.info(
                f"Running load balancer {self.name} {' '.join(map(str, listening))} -> {self._announced}"
            )
        if is_new and (settings.strict or not self.registry.servers):
            self._proxying.wait_for_first_server()

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self._discovery.source, self._fleet.source) if source]

    def log_connections(self, enabled: bool) -> None:
        self._proxying.log_connections(enabled)

    def stop(self, why: str) -> None:
        self.driver.stop()
        self.steering.stop()
        self._proxying.stop(why)
        askers = (self._agents, self._discovery, self._fleet, self._rules, self._names, self._known)
        for part in (*askers, self.credential_watch, self.trends):
            part.stop()
        self._connector.paths.keep_only(())
        self.bookkeeper.stop()
        self._recorder.stop(why)
        self._resources.stalls.listeners.remove(self._witness.note_stall)
        self._resources.store.on_late_load.remove(self._apply_saved)

    # What discovery needs to know

    def best_first(self) -> list[Address]:
        drained = [
            s.address for s in self.registry.servers.values() if s.drained and s.wanted and not s.is_own
        ]
        return [*self.registry.dial_order(), *drained]

    def is_working(self, address: Address) -> bool:
        server = self.registry.servers.get(address)
        if server is None or not server.dialable:
            return False
        return server.good or (not self.registry.good and server.is_passing)

    def client_for(self, address: Address) -> HttpClient:
        return HttpClient(
            self._connector, address, self.credentials.access, local_header(self.settings.proxy_protocol)
        )

    def restore_drains(self) -> None:
        now = self._resources.reactor.seconds()
        self.registry.restore_drains(self._saved_drains("drains"), self._saved_drains("fleet"), now)

    def _saved_drains(self, key: str) -> dict[Address, Drain]:
        store = self._resources.store
        forced = store.saved(self.name, "forced drains") if key == "drains" else None
        return load_drains(store.saved(self.name, key) or {}, self._resources.wall, set(forced or ()))

    def _apply_saved(self) -> None:
        """The store could not be read at the start, and now has been."""
        now, source = self._resources.reactor.seconds(), self._fleet.source
        self._known.restore(self._resources.store.saved(self.name, "addresses"))
        self.membership.read_saved_again()
        # The fleet's own answer is newer than what was saved of it.
        heard = not self.settings.fleet or (source is not None and source.health.last_success is not None)
        if heard:
            fleet = dump_drains(self.registry.drains.fleet, self._resources.wall)
            self._resources.store.save_soon(self.name, "fleet", fleet)
        fleet_drains = self.registry.drains.fleet if heard else self._saved_drains("fleet")
        local = self._saved_drains("drains")
        for address, row in self.registry.rows.items():
            if address in local or (address in fleet_drains and not heard):
                detail = "in force from now on, since the store can be read"
                self._publish(
                    Event(now, address, Kind.DRAIN, "saved drain", detail, row.state, row.is_default)
                )
        self.registry.restore_drains(local, fleet_drains, now)

    def _setup(self) -> PoolSetup:
        steering = self.steering.status()
        warnings = [*self.credentials.warnings, self.credential_watch.problem, self._rules.problem]
        warnings += [self._discovery.problem, self._discovery.bypass, *steering.warnings().values()]
        warnings += [*self._connector.paths.warnings, self._known.warning]
        warnings += [warning for source in self.sources for warning in source.warnings]
        credentials = self.credentials
        if credentials.follows_clients and self._tls_servers:
            credentials = replace(credentials, check_type="tls")
        elif credentials.follows_clients and self._proxying.has_relayed_an_answer:
            warnings.append(str(BLIND_TO_HANGS))
        sources = [source.health for source in self.sources]
        return PoolSetup(
            self.settings,
            credentials,
            self.listening,
            sources,
            warnings,
            steering.snapshot,
            self.steering.flows.count_on,
            self._fleet.roll_state,
            steering.endpoints(),
        )

    def _changed(self, part: str, inputs: object) -> bool:
        changed = part not in self._built_from or self._built_from[part] != inputs
        self._built_from[part] = inputs
        return changed

    def _use_credentials(self, credentials: Credentials) -> None:
        self.credentials = credentials
        self._dialer.proxy = credentials.proxy
        self._follow_names()
        settings = self.settings
        if self._changed("warnings", credentials.warnings):
            for warning in credentials.warnings:
                self.log.warning(warning)
        self._fleet.configure(settings, credentials)
        self._discovery.configure(settings, credentials)
        if self._changed("checks", connection_inputs(settings, credentials)):
            probes = PoolProbes(self._connector, settings, credentials, self._tls_servers)
            self._agents.adopt(probes.make, self.registry.servers)
            self._proxying.watch_hellos(self._tls_servers if credentials.follows_clients else None)

    def _apply_members(self, why: str, actor: str | None) -> None:
        members = self.membership
        members.apply_to(self.registry, self._resources.reactor.seconds(), why, actor)
        rows = (row for row in self.registry.rows.values() if row.wanted)
        self._recorder.note_members({str(row.address): (row.state.name, row.best.drained) for row in rows})
        description = describe_list(members.listed, members.default)
        if self._announced not in (None, description):
            self._announced = description
            self.log.info(f"Updated load balancer {self.name} server addresses -> {description}")

    def _follow_registry(self) -> None:
        servers = self.registry.servers
        self._agents.follow(servers)
        self._connector.paths.keep_only(servers)
        self._tls_servers.forget_departed()
        self._names.follow()
        self._follow_names()
        self._witness.review()
        self.trends.follow(self.registry.rows)
        self._proxying.follow_servers()
        self.steering.review()
        self._check_warnings = {a: warning for a, warning in self._check_warnings.items() if a in servers}
        for source in self.sources:
            source.review()

    def _follow_names(self) -> None:
        proxy = self._dialer.proxy
        named_proxy = {proxy.address.host} if proxy and not as_ip(proxy.address.host) else set()
        self._known.follow(self._names.hosts | named_proxy)

    def _publish(self, event: Event) -> None:
        log_event(self.log, self.name, event)
        self._witness.note_event(event)
        self.trends.note_event(event)

    def _note_check(self, address: Address, passed: bool, latency: float) -> None:
        self.trends.note_check(address.named, passed, latency)
        server = self.registry.servers[address]
        self.membership.note_check(address.named, passed, self.registry.rows[address.named].best.failing)
        if not passed and server.evidence.last_check is not None:
            self.log.debug(
                f"Check of {address.label} failed: {server.evidence.last_check.detail}", server=str(address)
            )
        if server.check_warning and server.check_warning != self._check_warnings.get(address):
            self.log.warning(f"Server {address}: {server.check_warning}", server=str(address))
        if passed or server.check_warning:
            self._check_warnings[address] = server.check_warning
