"""The service that ``twistd lbservice`` and ``twist lbservice`` run.

``makeService`` checks all that it can: it runs while there is still a terminal to complain to, and before
``--uid`` drops the right to bind ports and read keys. Threads, epoll and the database wait for
``startService``, which runs after the fork.
So does the last step of a take-over.
"""

import codecs
import gc
import os
import pwd
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

from twisted.application.service import Service
from twisted.internet.defer import Deferred
from twisted.logger import ILogObserver

from lbservice.base.clock import Reactor, make_monotonic, sleep
from lbservice.base.errors import Refused, UserError
from lbservice.base.log import Log
from lbservice.base.memory import release_freed_memory
from lbservice.config.configuration import Configuration
from lbservice.config.flags import Flags
from lbservice.config.settings import Settings
from lbservice.handover.new_process import NewProcess
from lbservice.handover.old_process import OldProcess, bind_handover_socket
from lbservice.handover.parcel import discard_if_unusable
from lbservice.handover.pid_file import PidFile
from lbservice.reporting.log_output import open_output, write_to
from lbservice.reporting.log_writer import LogWriter
from lbservice.service.balancer import Balancer, longest_stop
from lbservice.service.process_login import Login, with_token
from lbservice.service.systemd import Notifier, Passed, passed_by_systemd
from lbservice.store.folder import StateFolder

if TYPE_CHECKING:
    from lbservice.admin.monitor import MonitorSite
    from lbservice.admin.rendering import Renderer
    from lbservice.admin.site import AdminSite

# Time for the clients that waited through a restart, before loading the admin site competes with them.
_ADMIN_DELAY = 0.05
_ADMIN_RETRY = 5.0
# The codecs of host names, of headers, of escaped text, and of the JSON bodies that clients may send.
_ENCODINGS = "idna punycode ascii latin-1 unicode_escape utf-8-sig utf-16 utf-32-le utf-32-be"

_log = Log()


class Options(Flags):
    def parseOptions(self, options: Sequence[str] | None = None) -> None:
        try:
            super().parseOptions(options)
        except UserError as error:
            _give_up(error)
        self.pid_file = PidFile(self.parent or {})
        if self["take-over"]:
            self.pid_file.hide()


def makeService(options: Options) -> Service:
    # SIGHUP would kill a process that is still starting. It looks at the file again once it has started.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # A restart must wait until this process has something to hand over again.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    try:
        return LoadBalancerService(options, passed_by_systemd())
    except UserError as error:
        _give_up(error)


def _give_up(error: UserError) -> NoReturn:
    with suppress(UserError):
        if parcel := passed_by_systemd().parcel:
            discard_if_unusable(parcel)
    # A UsageError would bury the message under twistd's whole help.
    sys.exit(f"lbservice: {error}")


def _future_owner(runner: Mapping[str, Any]) -> tuple[int, int] | None:
    uid, gid = runner.get("uid"), runner.get("gid")
    if uid is None or os.geteuid() != 0:
        return None
    return uid, pwd.getpwuid(uid).pw_gid if gid is None else gid


def _ignore_repeated_stop_signals() -> None:
    """Twisted answers a second SIGTERM or SIGINT with a traceback."""
    handlers: dict[int, Any] = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT)}

    def stop(number: int, frame: Any) -> None:
        for other in handlers:
            signal.signal(other, signal.SIG_IGN)
        handlers[number](number, frame)

    for number, handler in handlers.items():
        if callable(handler):
            signal.signal(number, stop)


@cache
def _load_sites() -> "tuple[type[AdminSite], type[MonitorSite], Renderer]":
    """Klein takes a fifth of the start, so the proxy does not wait for it."""
    # The sites speak only HTTP/1.1. Twisted takes this to mean that h2 is not installed, which saves 1 MiB.
    sys.modules.setdefault("twisted.web._http2", None)  # type: ignore[arg-type]
    from lbservice.admin.monitor import MonitorSite
    from lbservice.admin.rendering import Renderer
    from lbservice.admin.site import AdminSite

    renderer = Renderer()
    release_freed_memory()
    return AdminSite, MonitorSite, renderer


def _load_all_that_comes_late() -> None:
    """After ``--uid`` or ``--chroot``, Python's own files may be out of reach."""
    _, _, renderer = _load_sites()
    renderer.compile()
    import_module("lbservice.config.yaml_document")
    for encoding in _ENCODINGS.split():
        codecs.lookup(encoding)


class LoadBalancerService(Service):
    def __init__(self, options: Options, passed: Passed) -> None:
        # The options of twistd or twist.
        runner: Any = options.parent or {}
        self._source = options.source()
        configuration = Configuration.read(self._source)
        self._pid_file, self._had_parcel = options.pid_file, passed.parcel is not None
        self._sites: list[AdminSite | MonitorSite] = []
        if runner.get("uid") is not None or runner.get("chroot"):
            _load_all_that_comes_late()
        elif options["take-over"]:
            # Later, that would compete with the inherited traffic.
            _load_sites()
        owner = _future_owner(runner)
        self._folder = StateFolder(configuration.settings.state_dir, owner)
        self._new_process = NewProcess(configuration.settings, self._folder, passed, options["take-over"])
        if options["take-over"]:
            configuration = self._read_settings_again()
        settings, admin = configuration.settings, configuration.settings.admin
        line, ports = self._new_process.line, self._new_process.ports
        self._new_process.bind(lambda: self._bind(settings))
        if owner:
            ports.give_to(owner[0])
        self._configuration = with_token(configuration, self._login.own_token(admin))
        self._handover_socket = line.socket if line else bind_handover_socket(self._folder)
        if "fileLogObserverFactory" in runner:
            self._log_writer = LogWriter(settings.log, write_to(runner["logFile"]))
            runner["fileLogObserverFactory"] = lambda _: self._log_writer
        else:
            self._log_writer = LogWriter(settings.log, open_output(runner))
            if not runner.get("nodaemon", True):
                print(self._login.describe(admin), flush=True)

    def _read_settings_again(self) -> Configuration:
        """The old process may have acknowledged a reload since the first reading. It accepts no more now."""
        configuration = Configuration.read(self._source)
        if configuration.settings.state_dir != self._folder.path:
            raise Refused(
                "--take-over changed nothing: state_dir was changed while this process was starting"
            )
        return configuration

    def _bind(self, settings: Settings) -> None:
        line, ports, admin = self._new_process.line, self._new_process.ports, settings.admin
        ports.bind_new(settings.pools)
        bound = ports.bind_site(admin.listen, admin.listen_label, "admin")
        self._login = Login(self._folder, admin, bound, self._source)
        if settings.monitor:
            ports.bind_site(settings.monitor, settings.monitor_label, "monitor")
        self._pid_file.open(line.offer.pid if line else None)

    def setServiceParent(self, parent: Any) -> None:
        super().setServiceParent(parent)  # type: ignore[no-untyped-call]
        parent.setComponent(ILogObserver, self._log_writer)

    def startService(self) -> None:
        reactor: Reactor = import_module("twisted.internet.reactor")
        super().startService()  # type: ignore[no-untyped-call]
        make_monotonic(reactor)
        self._log_writer.start()
        self._notifier = Notifier(reactor)
        self._start_balancer(reactor)
        self._pid_file.write()
        if line := self._new_process.line:
            line.hang_up()
            if line.socket_is_gone:
                line.socket.close()
                self._handover_socket = bind_handover_socket(self._folder)
        if self._had_parcel:
            self._notifier.forget_parcel()
        self._old_process = OldProcess(
            self._balancer, self._notifier, self._handover_socket, self._exit_at_once
        )
        admin = self._configuration.settings.admin
        self._login.write_contact(admin)
        _log.info(self._login.describe(admin))
        signal.signal(signal.SIGHUP, lambda *_: reactor.callFromThread(self._balancer.reload_on_signal))
        signal.signal(signal.SIGUSR2, lambda *_: reactor.callFromThread(self._old_process.park))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
        reactor.callWhenRunning(_ignore_repeated_stop_signals)
        reactor.callWhenRunning(self._notifier.ready)
        reactor.callLater(_ADMIN_DELAY, lambda: Deferred.fromCoroutine(self._start_sites()))

    def _start_balancer(self, reactor: Reactor) -> None:
        try:
            self._new_process.prepare(self._configuration.settings)
            self._balancer = Balancer(
                reactor,
                self._source,
                self._configuration,
                self._new_process.ports,
                self._folder,
                self._login,
                self._log_writer,
            )
            self._new_process.start(self._balancer)
        except UserError as error:
            _log.error(str(error))
            self._exit_at_once(1)

    async def _start_sites(self) -> None:
        """Their clients wait in the backlog until they have loaded."""
        balancer, shared = self._balancer, self._balancer.shared
        await balancer.reload_if_changed()
        while self.running and not self._sites:
            try:
                admin_site, monitor_site, renderer = await shared.files.run(_load_sites)
                if self.running:
                    self._serve("admin", admin_site(balancer, renderer, url=self._login.url))
                    if self._configuration.settings.monitor:
                        self._serve("monitor", monitor_site(balancer))
            except (OSError, ImportError) as error:
                _log.error(f"The admin site does not load, and will be tried again: {error}")
                await sleep(shared.reactor, _ADMIN_RETRY)
        # What is loaded by now stays for good, and every collection would walk through it again.
        gc.freeze()

    def _serve(self, name: str, site: "AdminSite | MonitorSite") -> None:
        self._sites.append(site)
        self._balancer.ports.sites.serve(name, self._balancer.shared.reactor, site.factory)

    def _exit_at_once(self, status: int = 0) -> NoReturn:
        """Another process has our sockets and our store, so none of the usual cleaning up may run."""
        self._pid_file.remove_if_ours()
        self._log_writer.flush(timeout=1.0)
        os._exit(status)

    def stopService(self) -> Deferred[None]:
        super().stopService()  # type: ignore[no-untyped-call]
        last_resort = threading.Timer(longest_stop(self._balancer.configuration.settings), os._exit, [1])
        last_resort.daemon = True
        with suppress(RuntimeError):
            last_resort.start()
        return Deferred.fromCoroutine(self._stop())

    async def _stop(self) -> None:
        self._notifier.stopping()
        self._old_process.begin_to_stop()
        _log.info("Stopping")
        try:
            await self._balancer.stop()
            self._balancer.ports.sites.stop()
            for site in self._sites:
                site.stop()
            _log.info("Stopped")
        finally:
            self._old_process.remove_socket()
            self._notifier.stop()
            self._log_writer.flush(timeout=1.0)
