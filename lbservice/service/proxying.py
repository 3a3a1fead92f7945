"""Wires a pool's proxy to its settings, its log and the process's descriptors."""

from dataclasses import fields

from lbservice.base.log import Log
from lbservice.config.settings import PoolSettings
from lbservice.net.dial import Dial
from lbservice.proxy.connection import Connection
from lbservice.proxy.context import HelloWatcher, Limits, ProxyContext
from lbservice.proxy.factory import ProxyFactory
from lbservice.registry import Registry
from lbservice.reporting.narration import RefusalDigest, log_connection
from lbservice.service.resources import ProcessResources

_WAIT_FOR_FIRST_LIST = 3.0


class Proxying:
    def __init__(
        self, resources: ProcessResources, name: str, log: Log, registry: Registry, dial: Dial
    ) -> None:
        reactor = resources.reactor
        self._resources = resources
        self._name = name
        self._log = log
        self._registry = registry
        self._refusals = RefusalDigest(reactor, log)
        context = ProxyContext(
            reactor, registry, dial, resources.poller, resources.relay, resources.stalls, self._refusals.note
        )
        self.factory = ProxyFactory(context, resources.descriptors)

    def watch_hellos(self, watcher: HelloWatcher | None) -> None:
        self.factory.context.hello_watcher = watcher

    @property
    def has_relayed_an_answer(self) -> bool:
        return any(traffic.from_server.bytes for traffic in self.factory.traffic.values())

    def configure(self, settings: PoolSettings) -> None:
        self.factory.configure(Limits(**{f.name: getattr(settings, f.name) for f in fields(Limits)}))

    def wait_for_first_server(self) -> None:
        """For a pool that starts with no server to offer: its first clients wait for one."""
        self.factory.context.patient_until = self._resources.reactor.seconds() + _WAIT_FOR_FIRST_LIST

    def follow_servers(self) -> None:
        servers, traffic = self._registry.servers, self.factory.traffic
        for address in [address for address in traffic if address not in servers]:
            del traffic[address]
        self.factory.context.endings.keep_only(self._registry.rows)
        self._resources.descriptors.keep_for_checks(self._name, len(servers))

    def log_connections(self, enabled: bool) -> None:
        self.factory.table.on_end = self._log_connection if enabled else None

    def stop(self, why: str) -> None:
        self.factory.stop(why)
        self._refusals.stop()
        self._resources.descriptors.keep_for_checks(self._name, 0)

    def _log_connection(self, connection: Connection, why: str) -> None:
        log_connection(self._log, connection, why, self._resources.reactor.seconds())
