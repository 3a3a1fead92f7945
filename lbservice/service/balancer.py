"""Wires the running service: its pools, their ports and the store. Starts, reloads and stops them."""

import socket
import sys
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace

from twisted.internet.defer import Deferred, DeferredLock

from lbservice.base.clock import Reactor, StallDetector, WallClock, sleep, within
from lbservice.base.errors import NotFound, Refused, Unavailable, UserError
from lbservice.base.log import Log
from lbservice.base.text import quoted
from lbservice.base.workers import Workers
from lbservice.config.configuration import Configuration
from lbservice.config.load import SettingsLoader
from lbservice.config.settings import Settings
from lbservice.net.poller import Poller, ReactorPoller
from lbservice.net.resolver import Resolver, look_up
from lbservice.proxy.capacity import Descriptors, raise_descriptor_limit
from lbservice.proxy.plain_relay import PlainRelay
from lbservice.proxy.ports import Ports
from lbservice.proxy.relay import Relay
from lbservice.reporting.log_writer import LogWriter
from lbservice.service.pool import Pool
from lbservice.service.process_login import Login, with_token
from lbservice.service.resources import ProcessResources
from lbservice.store.folder import DATABASE_FILE, FolderInUse, StateFolder
from lbservice.store.history import History
from lbservice.store.store import Store

if sys.platform == "linux":
    from lbservice.proxy.fast_relay import FastRelay

_READ_TIMEOUT = 10.0
# Signals that come this close together make one reload.
_SIGNAL_BURST = 0.1
# After stop_grace, the store and the log get this long. Then the process exits, whatever is stuck.
_EXIT_MARGIN = 8.0

_log = Log()


def uses_fast_relay(settings: Settings) -> bool:
    return settings.relay != "plain" and sys.platform == "linux"


def longest_stop(settings: Settings) -> float:
    return settings.stop_grace + _EXIT_MARGIN


class Balancer:
    def __init__(
        self,
        reactor: Reactor,
        source: SettingsLoader,
        configuration: Configuration,
        ports: Ports,
        folder: StateFolder,
        login: Login,
        log_writer: LogWriter,
    ) -> None:
        """Reads the store, so call it before the reactor runs, and after any fork."""
        self.source = source
        self.configuration = configuration
        self.folder = folder
        self.pools: dict[str, Pool] = {}
        self.reload_problem: str | None = None
        self.needs_restart: list[str] = []
        self.stopping = False
        self.ports = ports
        self._log_writer = log_writer
        self._login = login
        self._reload_lock = DeferredLock()
        self._signalled = False

        relay: Relay = PlainRelay(reactor)
        poller: Poller = ReactorPoller(reactor)
        if uses_fast_relay(configuration.settings):
            relay = poller = FastRelay(reactor)
        wall, lookups = WallClock(reactor), Workers(reactor, "lookups", 8)
        workers = Workers(reactor, "store", 1), Workers(reactor, "store's spare", 1)
        store = Store(reactor, wall, *workers, folder.path / DATABASE_FILE)
        store.load()
        self.shared = ProcessResources(
            reactor=reactor,
            node=socket.gethostname(),
            wall=wall,
            stalls=StallDetector(reactor),
            descriptors=Descriptors(raise_descriptor_limit()),
            relay=relay,
            poller=poller,
            resolver=Resolver(reactor, lambda host: lookups.run(look_up, host)),
            files=Workers(reactor, "files", 4),
            lookups=lookups,
            store=store,
            history=History(store, wall),
            ports=ports,
        )

    @property
    def warnings(self) -> list[str]:
        """Those that concern the whole process, and no one pool."""
        warnings = [*self.folder.warnings, *self.shared.store.warnings]
        if self.reload_problem:
            warnings.append(f"the last reload changed nothing: {self.reload_problem}")
        if self.needs_restart:
            warnings.append(f"a change to {', '.join(self.needs_restart)} takes effect only after a restart")
        if not self.stopping:
            warnings += [
                f"systemd passed a socket on {a}, but no pool listens there" for a in self.ports.unused
            ]
        return warnings

    def pool(self, name: str) -> Pool:
        try:
            return self.pools[name.strip().lower()]
        except KeyError:
            raise NotFound(
                f"there is no pool {quoted(name)}; the pools are {', '.join(self.pools)}"
            ) from None

    def start(self, remark: str = "") -> None:
        """``remark`` goes in the history, with the start of each pool."""
        self.shared.stalls.start()
        self._configure_pools(remark)
        self.ports.keep_only(self.configuration.settings.pools)
        for warning in self.warnings:
            if warning not in self.shared.store.warnings:
                _log.warning(warning)

    def switch_ports(self) -> None:
        """After ``start``, once this process is in charge."""
        self.ports.switch_over(self.configuration.settings.pools, self.shared.reactor, self.shared.poller)

    async def reload(self, actor: str) -> bool:
        """Applies the whole file or none of it, and says whether anything changed. Do not cancel it."""
        async with self._reload_lock:
            self._signalled, before = False, self.configuration
            try:
                await self._reload()
            except UserError as error:
                if self.source.file is not None:
                    self.reload_problem = str(error)
                _log.error(f"Reload by {actor} changed nothing: {error}")
                raise
            finally:
                await self._renew_login()
            self.reload_problem = None
            _log.info(f"Reloaded {self.source.file} by {actor}")
            if self.needs_restart:
                _log.warning(f"A change to {', '.join(self.needs_restart)} takes effect only after a restart")
            return self.configuration != before

    async def reload_if_changed(self) -> None:
        """After a start. Neither this process nor the one before could heed a SIGHUP that came during it."""
        with suppress(UserError):
            if self.source.file is not None:
                new = await self.read_file_again()
                token = new.admin_secrets.token or self.configuration.admin_secrets.token
                if with_token(new, token) != self.configuration and not self.stopping:
                    await self.reload("a change during the start")

    def reload_on_signal(self) -> None:
        """A reload that has yet to read the file serves every signal that comes until it does."""

        async def reload() -> None:
            await sleep(self.shared.reactor, _SIGNAL_BURST)
            with suppress(UserError):
                await self.reload("SIGHUP")

        if not self._signalled:
            self._signalled = True
            Deferred.fromCoroutine(reload())

    @asynccontextmanager
    async def no_changes(self) -> AsyncIterator[None]:
        """Waits for the reload and the operators' changes that are under way, and holds back new ones."""
        async with self._reload_lock, self._pools_locked():
            yield

    async def stop(self) -> None:
        self.stopping = True
        reactor = self.shared.reactor
        self.ports.keep_only({})
        deadline = reactor.seconds() + self.configuration.settings.stop_grace
        while reactor.seconds() < deadline and any(pool.factory.clients for pool in self.pools.values()):
            await sleep(reactor, 0.02)
        for pool in self.pools.values():
            pool.stop("the service stopped")
        for pool in self.pools.values():
            await pool.steering.stopped
        self.shared.stalls.stop()
        await self.shared.store.close()

    async def read_file_again(self) -> Configuration:
        if self.source.file is None:
            raise Refused("the service was started with flags, so there is no file to read again")
        try:
            running = {name: (pool.settings, pool.credentials) for name, pool in self.pools.items()}
            reading = self.shared.files.run(Configuration.read, self.source, running)
            return await within(self.shared.reactor, _READ_TIMEOUT, reading)
        except TimeoutError:
            raise Unavailable(f"reading {self.source.file} takes too long") from None

    async def _reload(self) -> None:
        new = await self.read_file_again()
        async with self._pools_locked():
            self._switch_to(new)

    @asynccontextmanager
    async def _pools_locked(self) -> AsyncIterator[None]:
        with ExitStack() as locks:
            for pool in list(self.pools.values()):
                await pool.change_lock.acquire()
                locks.callback(pool.change_lock.release)
            yield

    async def _renew_login(self) -> None:
        """A full disk may have room again, or the settings may no longer name a token."""
        admin = self.configuration.settings.admin

        def renew() -> str | None:
            if self.folder.lock is None:
                self.folder.claim()
            self._login.write_contact(admin)
            return self._login.own_token(admin)

        with suppress(TimeoutError, FolderInUse):
            token = await within(self.shared.reactor, _READ_TIMEOUT, self.shared.files.run(renew))
            self.configuration = with_token(self.configuration, token)

    def _switch_to(self, new: Configuration) -> None:
        old, wanted = self.configuration.settings, new.settings
        if self.stopping:
            raise Unavailable("the service is stopping")
        self.ports.try_binding(wanted.admin.listen, wanted.admin.listen_label)
        if wanted.monitor:
            self.ports.try_binding(wanted.monitor, wanted.monitor_label)
        self.ports.bind_new(wanted.pools)
        self.needs_restart = fixed_at_start(old, wanted)
        settings = replace(wanted, state_dir=old.state_dir, relay=old.relay, monitor=old.monitor)
        # The token in force stands until there is another, so that a reload never locks everyone out.
        secrets = replace(
            new.admin_secrets, token=new.admin_secrets.token or self.configuration.admin_secrets.token
        )
        if (old.admin.listen, bool(old.admin.cert)) != (wanted.admin.listen, bool(wanted.admin.cert)):
            settings, secrets = replace(settings, admin=old.admin), self.configuration.admin_secrets
        self.configuration = replace(new, settings=settings, admin_secrets=secrets)
        retired = [pool for name, pool in self.pools.items() if name not in wanted.pools]
        self._configure_pools()
        self.ports.keep_only(wanted.pools)
        self.switch_ports()
        for pool in retired:
            pool.stop("a reload removed its pool")
            pool.log.info(f"Stopped load balancer {pool.name}")

    def _configure_pools(self, remark: str = "") -> None:
        settings = self.configuration.settings
        self._log_writer.settings = settings.log
        self.pools = {
            name: self.pools.get(name) or Pool(self.shared, name, start_detail=remark)
            for name in settings.pools
        }
        for name, pool in self.pools.items():
            wanted, credentials = settings.pools[name], self.configuration.credentials[name]
            pool.configure(
                wanted, credentials, self.ports.addresses_of(wanted), self.configuration.interfaces
            )
            pool.log_connections(settings.log.connections)
            self.ports.serve(wanted, pool.factory, self.shared.poller)


def fixed_at_start(old: Settings, new: Settings) -> list[str]:
    differences = {
        "state_dir": old.state_dir != new.state_dir,
        "relay": old.relay != new.relay,
        "monitor.listen": old.monitor != new.monitor,
        "admin.listen": old.admin.listen != new.admin.listen,
        "admin.cert": bool(old.admin.cert) != bool(new.admin.cert),
    }
    return [name for name, differs in differences.items() if differs]
