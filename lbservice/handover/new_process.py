"""How a starting process comes by its state folder, its ports, and the connections of the one before it."""

import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from lbservice.base.errors import BadInput, Refused, UserError
from lbservice.base.log import Log
from lbservice.base.memory import building_to_keep
from lbservice.base.text import plural, span
from lbservice.config.settings import Settings
from lbservice.handover.line_to_old import LineToOld, Stopping, call_old_process
from lbservice.handover.parcel import BadParcel, Parcel, unpack
from lbservice.handover.state import finish_restoring, restore
from lbservice.proxy.capacity import raise_descriptor_limit
from lbservice.proxy.ports import Ports
from lbservice.reporting.build import VERSION
from lbservice.service.balancer import Balancer, longest_stop, uses_fast_relay
from lbservice.service.systemd import Passed
from lbservice.store.folder import FolderInUse, StateFolder

# A process that is exiting may let go of the folder a moment before its ports and its pid.
_LAST_MOMENT = 1.0
_LOOK_EVERY = 0.05

_log = Log()


@contextmanager
def _taking_over() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise Refused(f"--take-over changed nothing: {error}") from None


class NewProcess:
    """Call ``bind`` and ``prepare``, read the store, then ``start``. Each blocks, and may raise UserError."""

    def __init__(self, settings: Settings, folder: StateFolder, passed: Passed, take_over: bool) -> None:
        self._takes_over = take_over
        self._keeps_connections = False
        self._parcel: Parcel | None = None
        self._problem: BadParcel | None = None
        self.line: LineToOld | None = None
        self.ports = Ports(passed.listeners)
        raise_descriptor_limit()
        if take_over:
            with _taking_over():
                self.line = _claim_or_call_old_process(folder, longest_stop(settings))
        else:
            folder.claim()
        if self.line is not None:
            folder.lock = self.line.lock
            self._adopt_ports(self.line.ports)
        elif passed.parcel is not None:
            self._unpark(passed.parcel)

    def bind(self, bind_all: Callable[[], None]) -> None:
        deadline = time.monotonic() + _LAST_MOMENT
        while self._takes_over and self.line is None and time.monotonic() < deadline:
            with suppress(BadInput):
                return bind_all()
            time.sleep(_LOOK_EVERY)
        return bind_all()

    def prepare(self, settings: Settings) -> None:
        if self.line is None:
            return
        self._keeps_connections = uses_fast_relay(settings) and self.line.offer.keeps_connections
        with _taking_over():
            if self._keeps_connections:
                self.line.prepare()
            else:
                _log.warning("Connections will be closed, since the plain relay cannot hand them over")
                self.line.stop()

    def start(self, balancer: Balancer) -> None:
        """Nothing is relayed or stored until the reactor runs, so a failure here leaves no trace."""
        # Collections would walk through the new connections again and again, while their clients wait.
        with building_to_keep():
            if self.line is None:
                self._start_alone(balancer)
            else:
                with _taking_over():
                    self._take_over(balancer, self.line)
        balancer.switch_ports()
        if self._parcel is not None:
            kept = finish_restoring(balancer, self._parcel)
            _log.info(
                f"Took over {plural(kept, 'connection')} from lbservice {self._parcel.manifest.release}, "
                f"as {VERSION}, {span(time.monotonic() - self._parcel.packed_at)} after they were packed"
            )
            self._parcel = None

    def _take_over(self, balancer: Balancer, line: LineToOld) -> None:
        self._parcel = line.pause()
        if self._parcel is not None:
            restore(balancer, self._parcel)
        else:
            # It may have written more since this process read the store.
            balancer.shared.store.load()
            if self._keeps_connections and not line.was_stopped:
                _start_after_loss(balancer, "it died before it had packed them")
            else:
                _log.info(f"Starting with no connections, since process {line.offer.pid} has stopped")
                balancer.start()
        line.take_charge()

    def _start_alone(self, balancer: Balancer) -> None:
        if self._parcel is not None:
            try:
                restore(balancer, self._parcel)
            except BadParcel as error:
                self._parcel.close()
                self._parcel, self._problem = None, error
        if self._problem is not None:
            _start_after_loss(balancer, str(self._problem))
        elif self._parcel is None:
            balancer.start()

    def _unpark(self, parked: socket.socket) -> None:
        try:
            self._parcel = unpack(parked)
        except BadParcel as error:
            self._problem = error
        else:
            self._adopt_ports(self._parcel)

    def _adopt_ports(self, parcel: Parcel) -> None:
        for port in parcel.manifest.ports:
            sock = socket.socket(fileno=parcel.take(port.fd))
            self.ports.adopt(sock, port.address, port.owner, port.from_systemd)


def _start_after_loss(balancer: Balancer, cause: str) -> None:
    loss = f"the connections of the process before this one were reset: {cause}"
    _log.warning(f"The handover failed, and {loss}")
    balancer.start(loss)


def _claim_or_call_old_process(folder: StateFolder, patience: float) -> LineToOld | None:
    """A process that holds the folder and does not answer may be starting, or stopping."""
    began, promised = time.monotonic(), None
    while True:
        with suppress(FolderInUse):
            folder.claim()
            return None
        try:
            if sys.platform == "linux":
                with folder.opened() as fd:
                    if line := call_old_process(fd):
                        return line
        except Stopping as stopping:
            if promised is None:
                began, promised = time.monotonic(), stopping.exits_within
        if time.monotonic() > began + (promised or patience):
            break
        time.sleep(_LOOK_EVERY)
    if promised:
        raise Refused(
            f"the process that is using {folder.path} is stopping, but has not exited within {span(promised)}"
        )
    raise Refused(
        f"the process that is using {folder.path} cannot hand over: it has no socket for that, "
        f"and has not exited within {span(patience)}",
        "if systemd runs it, use systemctl restart; else stop it, which closes its connections",
    )
