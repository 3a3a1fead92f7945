"""How the running process hands over: to a successor with ``--take-over``, or to systemd on SIGUSR2."""

import os
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import NoReturn

from twisted.internet.defer import CancelledError, Deferred, succeed

from lbservice.base.clock import sleep, within
from lbservice.base.errors import Refused, Unavailable
from lbservice.base.log import Log
from lbservice.base.text import describe_os_error, plural
from lbservice.handover.clients import guarding
from lbservice.handover.line import (
    SOCKET_FILE,
    LineBroken,
    Offer,
    Pause,
    Prepare,
    Prepared,
    Refusal,
    Stop,
    socket_path,
)
from lbservice.handover.line_to_new import LineToNew
from lbservice.handover.manifest import Manifest
from lbservice.handover.parcel import BadParcel, pack
from lbservice.handover.records import ExportedPort
from lbservice.handover.state import export
from lbservice.net.poller import ReactorPoller
from lbservice.proxy.listener import Listener
from lbservice.reporting.build import VERSION
from lbservice.service.balancer import Balancer, longest_stop, uses_fast_relay
from lbservice.service.systemd import Notifier
from lbservice.store.folder import StateFolder

# For the requests that the admin site has accepted to be answered.
_LAST_REQUESTS = 0.1
# What the disk has not taken by then goes in the parcel.
_LAST_WRITE = 1.0

_log = Log()


def bind_handover_socket(folder: StateFolder) -> socket.socket | None:
    """Blocks. Without the socket the service runs as well, but cannot be taken over."""
    if folder.lock is None or sys.platform != "linux":
        return None
    path = Path(socket_path(folder.lock))
    with suppress(OSError), ExitStack() as on_failure:
        path.unlink(missing_ok=True)
        sock = on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        # Linux gives the file the socket's mode.
        os.fchmod(sock.fileno(), 0o600)
        sock.bind(str(path))
        folder.give_to_owner(path)
        sock.listen()
        on_failure.pop_all()
        return sock
    return None


class OldProcess:
    """``exit_at_once`` ends the process without closing a connection or writing to the store."""

    def __init__(
        self,
        balancer: Balancer,
        notifier: Notifier,
        sock: socket.socket | None,
        exit_at_once: Callable[[], NoReturn],
    ) -> None:
        self._balancer = balancer
        self._reactor = balancer.shared.reactor
        self._notifier = notifier
        self._sock = sock
        self._exit_at_once = exit_at_once
        self._in_charge_since = time.monotonic()
        self._successor: LineToNew | None = None
        self._serving: Deferred[None] = succeed(None)
        self._is_parking = self._stops_for_successor = False
        if sock is not None:
            sock.setblocking(False)
            Listener(ReactorPoller(self._reactor), sock, self._greet)
        elif sys.platform == "linux" and not notifier.is_in_a_unit:
            _log.warning(f"--take-over will not work: no socket can be made in {balancer.folder.path}")

    def begin_to_stop(self) -> None:
        """A successor that is taking over is left to start once this process has exited."""
        if self._successor is not None and not self._stops_for_successor:
            self._stops_for_successor = True
            self._serving.cancel()
            self._successor.tell(self._stopping())

    def remove_socket(self) -> None:
        """At the very end, since it is how a successor learns that this process is stopping."""
        folder = self._balancer.folder.lock
        if self._sock is not None and folder is not None and not self._stops_for_successor:
            with suppress(OSError):
                os.unlink(SOCKET_FILE, dir_fd=folder)

    def _stopping(self) -> Refusal:
        return Refusal("the service is stopping", longest_stop(self._balancer.configuration.settings))

    # systemctl restart

    def park(self) -> None:
        if not self._notifier.is_listened_to:
            _log.warning("SIGUSR2 is ignored: it is for systemd's restarts. Elsewhere, use --take-over")
        elif not (self._is_parking or self._balancer.stopping):
            self._is_parking = True
            Deferred.fromCoroutine(self._park())

    async def _park(self) -> None:
        try:
            if not uses_fast_relay(self._balancer.configuration.settings):
                raise Refused("the plain relay cannot hand them over")
            async with self._settled():
                await self._write_store()
                if self._balancer.stopping:
                    return
                manifest = export(self._balancer)
                # systemd passes its own listeners to the next process.
                manifest.ports = [port for port in self._ports() if not port.from_systemd]
                with pack(manifest) as parcel:
                    self._notifier.park(parcel)
                self.remove_socket()
                _log.info(f"Left {plural(manifest.clients, 'connection')} with systemd, for the next process")
                self._exit_at_once()
        except (Refused, BadParcel, OSError) as error:
            _log.warning(f"Connections will be closed, since {_describe(error)}")
        finally:
            self._stop_service()

    # --take-over

    def _greet(self, client: socket.SocketType, _: object) -> None:
        successor = LineToNew(self._reactor, socket.socket(fileno=client.detach()))
        if refusal := self._refusal(successor):
            if refusal.exits_within is None:
                _log.warning(f"Process {successor.pid} may not take over: {refusal.reason}")
            successor.dismiss(refusal)
        else:
            self._successor = successor
            self._serving = Deferred.fromCoroutine(self._serve(successor))

    def _refusal(self, successor: LineToNew) -> Refusal | None:
        if not successor.is_allowed:
            return Refusal(f"only root and user {os.geteuid()} may take over")
        if self._notifier.is_in_a_unit:
            return Refusal("systemd runs the service, and would start it again; use systemctl restart")
        if self._balancer.stopping or self._is_parking:
            return self._stopping()
        if self._successor is not None:
            return Refusal(f"process {self._successor.pid} is taking over already")
        return None

    async def _serve(self, successor: LineToNew) -> None:
        reason = "an unexpected error"
        try:
            # From before the offer, after which the successor reads the settings and relies on the ports.
            async with self._settled():
                self._offer(successor)
                request = await successor.expect(Prepare, Stop)
                if isinstance(request, Prepare):
                    successor.pid = request.pid
                    await self._hand_over(successor)
            _log.warning(
                f"Stopping for process {successor.pid}: the plain relay cannot hand connections over"
            )
            self._stops_for_successor = True
            self._stop_service()
        except CancelledError:
            _log.info(f"Process {successor.pid} was taking over, and will start once this one has stopped")
        except (Refused, BadParcel, LineBroken, OSError) as error:
            reason = _describe(error)
            _log.warning(f"Process {successor.pid} did not take over, and this one carries on: {reason}")
        finally:
            # Otherwise the line stays open, and its end tells the successor that this process has exited.
            if not self._stops_for_successor:
                if not successor.revoke():
                    self._exit_at_once()
                self._successor = None
                successor.dismiss(Refusal(reason))

    def _offer(self, successor: LineToNew) -> None:
        balancer = self._balancer
        assert self._sock is not None and balancer.folder.lock is not None
        offer = Offer(
            os.getpid(),
            self._in_charge_since,
            keeps_connections=uses_fast_relay(balancer.configuration.settings),
            sockets=2 * sum(pool.factory.clients for pool in balancer.pools.values()),
        )
        ports = Manifest(VERSION, self._ports())
        successor.offer(offer, [balancer.folder.lock, self._sock.fileno()], ports)

    async def _hand_over(self, successor: LineToNew) -> NoReturn:
        await self._write_store()
        successor.send(Prepared())
        await successor.expect(Pause)
        manifest = export(self._balancer)
        successor.hand_over(manifest)
        _log.info(f"Handed {plural(manifest.clients, 'connection')} over to process {successor.pid}")
        self._exit_at_once()

    # Both

    @asynccontextmanager
    async def _settled(self) -> AsyncIterator[None]:
        """Traffic goes on, but no operator's change is under way, and admin clients wait in the backlog."""
        with self._guarding(), self._balancer.ports.sites.paused():
            await sleep(self._reactor, _LAST_REQUESTS)
            async with self._balancer.no_changes():
                # Once more, for any pool that a reload has added meanwhile.
                with self._guarding():
                    yield

    async def _write_store(self) -> None:
        with suppress(Unavailable, TimeoutError):
            await within(self._reactor, _LAST_WRITE, self._balancer.shared.store.flush())

    def _ports(self) -> list[ExportedPort]:
        return [ExportedPort(*port) for port in self._balancer.ports.export()]

    def _guarding(self) -> ExitStack:
        stack = ExitStack()
        for pool in self._balancer.pools.values():
            stack.enter_context(guarding(pool.factory))
        return stack

    def _stop_service(self) -> None:
        if not self._balancer.stopping:
            signal.raise_signal(signal.SIGTERM)


def _describe(error: Exception) -> str:
    return describe_os_error(error) if isinstance(error, OSError) else str(error)
