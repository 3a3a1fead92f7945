"""One pool's steering: it starts and stops the parts, and works out the rules."""

import socket
from collections.abc import Hashable
from contextlib import closing, suppress
from typing import Protocol

from twisted.internet.defer import Deferred, succeed

from lbservice.base.address import Address
from lbservice.base.clock import Reactor, sleep
from lbservice.base.errors import Unavailable, UserError
from lbservice.base.workers import Workers, spawn
from lbservice.config.settings import PoolSettings
from lbservice.discovery.sources import SourceContext
from lbservice.net.dial import Dialer
from lbservice.net.resolver import Resolver
from lbservice.net.sockets import family_of
from lbservice.pods import wording
from lbservice.pods.destinations import Destinations
from lbservice.pods.keeper import Keeper
from lbservice.pods.kernel.firewall import Firewall, TableInUse, explain
from lbservice.pods.kernel.rules import Layout
from lbservice.pods.observer import Observer
from lbservice.pods.status import SteeringStatus
from lbservice.proxy.endings import Endings
from lbservice.registry import Registry, Status
from lbservice.store.store import Store

_RETRY_AFTER = 5.0
# In a handover, the process before owns the table until it has exited. That is worth no warning.
_RETRY_WHILE_IN_USE, _WAIT_FOR_OWNER = 0.1, 2.0
# In the store: whether a table of ours may be in the kernel. It is removed even if `pods` is then turned off.
# Release 0.3.0 kept the Service's address under this key. With the same key, its table is removed too.
_HAS_TABLE = "pods service"


class Resources(Protocol):
    reactor: Reactor
    resolver: Resolver
    store: Store


class Steering:
    def __init__(
        self,
        name: str,
        resources: Resources,
        context: SourceContext,
        registry: Registry,
        dialer: Dialer,
        endings: Endings,
    ) -> None:
        self._name, self._resources, self._registry, self._dialer = name, resources, registry, dialer
        self._clock, self._log = resources.reactor, context.log
        self._destinations = Destinations(
            context, registry, resources.resolver, dialer.is_direct, self._replan
        )
        self._observer = Observer(self._clock, registry, endings)
        self.flows = self._observer.flows
        self.flows.on_closing = self._wake
        # One thread, so that what is asked of the kernel keeps its order.
        self._thread = Workers(resources.reactor, "steering", 1)
        self._settings: PoolSettings | None = None
        # Each address that is steered, and the servers that are to share its new flows.
        self._routes: dict[Address, tuple[Address, ...]] = {}
        self._families: set[socket.AddressFamily] = set()
        self._keeping: Deferred[None] = succeed(None)
        self._keeper: Keeper | None = None
        self._kernel_obstacle: UserError | None = None
        self._warned_of: set[Hashable] = set()
        # After ``stop``, it fires when the table is gone.
        self.stopped: Deferred[None] = succeed(None)

    def configure(self, settings: PoolSettings) -> None:
        if not (settings.pods or settings.steer):
            self.stop()
            return
        self._settings, self._observer.excepted = settings, settings.pods_except
        self._destinations.configure(settings)
        self.review()

    def review(self) -> None:
        """Call it when the registry has changed."""
        if self._settings:
            self._destinations.follow_servers()
            if self._observer.follow_servers() and self._keeper:
                self._keeper.wake(to_list_flows=True)
            self._replan()

    def stop(self) -> None:
        """Open flows go on, and new ones go where they would without us."""
        # The kernel translates a flow only while some table has a NAT chain. For the Service, kube-proxy's
        # has.
        needs_our_chains = bool(self.flows.by_destination.keys() - {self._observer.service})
        self._settings = None
        self._destinations.configure(None)
        self._replan()
        if self._resources.store.saved(self._name, _HAS_TABLE) and not needs_our_chains:
            self._resources.store.save_soon(self._name, _HAS_TABLE, None)
            self.stopped = spawn(self._remove_table())

    # What the rules should be

    def _replan(self) -> None:
        destinations = self._destinations.all
        self._routes = {
            address: ()
            if self._obstacle_in_settings
            else self._destinations.servers_for(destination, address)
            for destination in destinations
            for address in destination.addresses
        }
        services = (address for each in destinations if each.endpoint is None for address in each.addresses)
        self._observer.service = next(services, None)
        if (families := {family_of(address.host) for address in self._routes}) != self._families:
            self._families = families
            self._keeping.cancel()
            self._kernel_obstacle = None
            if families:
                self._keeping = spawn(self._keep_rules())
        self._observer.newcomers.follow_routes(self._routes, self._clock.seconds())
        # In a pod the default server is the Service, which we dial before we have learnt that it is.
        default = self._registry.default if self._settings else None
        self._dialer.steered = {*self._routes, *([default] if default else [])}
        self._wake()
        self._log_new_warnings()

    def _wake(self) -> None:
        if self._keeper:
            self._keeper.wake()

    def _layout(self) -> Layout:
        now, observer, registry = self._clock.seconds(), self._observer, self._registry
        routes = self._routes
        if observer.detours.is_for_everyone(now):
            routes = routes | {address: () for address in routes if address == observer.service}
        if self._settings and self._settings.steer:
            # An address that a name no longer has is watched for as long as it has flows.
            routes = {
                a: () for a in self.flows.by_destination if family_of(a.host) in self._families
            } | routes
        any_server_would_do = registry.status is Status.OK and not any(s.suspect for s in registry.good)
        masquerades = observer.masquerading.known(now, may_ask_again=any_server_would_do)
        return Layout(routes, observer.service, masquerades, tuple(observer.excepted))

    # The table

    async def _keep_rules(self) -> None:
        # The kernel is left alone until the reactor runs, since a take-over may yet be called off.
        await sleep(self._clock, 0)
        began = self._clock.seconds()
        while True:
            try:
                await self._run_keeper()
            except OSError as error:
                obstacle: UserError = explain(error)
            except Unavailable as error:
                obstacle = error
            if isinstance(obstacle, TableInUse) and self._clock.seconds() - began < _WAIT_FOR_OWNER:
                await sleep(self._clock, _RETRY_WHILE_IN_USE)
                continue
            self._kernel_obstacle = obstacle
            self._log_new_warnings()
            await sleep(self._clock, _RETRY_AFTER)

    async def _run_keeper(self) -> None:
        firewall = Firewall(self._families)
        try:
            self._keeper = Keeper(
                self._clock, self._log, self._thread, firewall, self._observer, self._layout
            )
            self._resources.store.save_soon(self._name, _HAS_TABLE, True)
            await self._keeper.run()
        finally:
            self._keeper = None
            self.flows.stop()
            # After whatever the thread is still doing with it.
            self._thread.run(firewall.close)

    async def _remove_table(self) -> None:
        def remove() -> None:
            with suppress(OSError, Unavailable), closing(Firewall(())) as firewall:
                firewall.remove()

        await sleep(self._clock, 0)
        await self._thread.run(remove)

    # How things stand

    @property
    def _obstacle_in_settings(self) -> UserError | None:
        return wording.NEEDS_PROXY_HEADER if self._settings and self._settings.proxy_protocol else None

    def status(self) -> SteeringStatus:
        loaded = self._keeper.layout if self._keeper else None
        return SteeringStatus(
            now=self._clock.seconds(),
            destinations=self._destinations,
            observer=self._observer,
            has_good_server=bool(self._registry.good),
            loaded_layout=loaded,
            wanted_layout=self._layout,
            common_obstacle=self._obstacle_in_settings or (None if loaded else self._kernel_obstacle),
        )

    def _log_new_warnings(self) -> None:
        warnings = self.status().warnings()
        for trouble, warning in warnings.items():
            if trouble not in self._warned_of:
                self._log.warning(warning)
        self._warned_of = set(warnings)
