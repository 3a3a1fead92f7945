"""The log lines for a pool's events. They begin as k3s's do, so that existing searches match."""

from collections.abc import Iterable

from lbservice.base.address import Address
from lbservice.base.clock import Alarm, Clock
from lbservice.base.log import Log
from lbservice.base.outcome import Outcome
from lbservice.base.text import span
from lbservice.proxy.connection import Connection
from lbservice.registry import FAILED, Event, Kind, Reason, State

_MOST_LISTED = 100
_OPENINGS = {
    Kind.CAUSE: "Server {server} fails in another way",
    Kind.OUTAGE: "Server {server} is failing",
    Kind.RETURN: "Server {server} passes again",
    Kind.LOST: "Lost {count} connections to server {server}",
    Kind.RESCUED: "Rescued {count} new connections from server {server}",
    Kind.GAVE_UP: "{count} clients of load balancer {pool} left before any server had answered",
    Kind.SUSPECT: "Server {server} is suspect",
    Kind.HOLD_DOWN: "Holding down server {server}",
    Kind.CLEARED: "Server {server} is cleared",
    Kind.STAMPEDE: "Stampede guard on for load balancer {pool}, after server {server} fell",
    Kind.STEADY: "Stampede guard off for load balancer {pool}",
}
_ALARMING = (Kind.OUTAGE, Kind.LOST, Kind.SUSPECT, Kind.STAMPEDE)


def describe_list(listed: Iterable[Address], default: Address | None) -> str:
    names = [str(address) for address in listed]
    if len(names) > _MOST_LISTED:
        names[_MOST_LISTED:] = [f"and {len(names) - _MOST_LISTED} more"]
    return f"[{' '.join(names)}] [default: {default or ''}]"


def _labelled(event: Event, state: State | None) -> str:
    return f"{event.server}{f'@{state.name}' if state else ''}{'*' if event.is_default else ''}"


def log_event(log: Log, pool: str, event: Event) -> None:
    server = _labelled(event, event.state)
    cause = ": ".join(filter(None, [event.reason, event.detail]))
    if event.actor:
        cause += f"; by {event.actor}"
    match event.kind:
        case Kind.ADDED:
            line = f"Adding server to load balancer {pool}: {event.server} ({cause})"
        case Kind.REMOVED:
            line = f"Removing server from load balancer {pool}: {event.server} ({cause})"
        case Kind.TRANSITION:
            assert event.state is not None
            line = f"Server {_labelled(event, event.previous)}->{event.state.name} from {cause}"
        case Kind.CLOSED if event.server is None:
            line = f"Closing {event.count} connections to load balancer {pool} for {cause}"
        case Kind.CLOSED:
            line = f"Closing {event.count} connections to load balancer server {server} for {cause}"
        case Kind.DRAIN:
            line = f"Draining server {server} ({cause})"
        case Kind.UNDRAIN:
            line = f"No longer draining server {server} ({cause})"
        case Kind.FAILBACK:
            line = f"Failing back to server {server} ({cause})"
        case Kind.RETURN if event.cause is Outcome.DECLINED:
            line = f"Server {server} answers again, and is passive ({event.detail})"
        case Kind.REFUSED:
            # ``RefusalDigest`` logs these, at a slower pace.
            return
        case _:
            line = _OPENINGS[event.kind].format(server=server, count=event.count, pool=pool)
            if event.kind is Kind.GAVE_UP and event.server:
                cause = ", ".join(filter(None, [cause, f"waiting for {server}"]))
            line += f" ({cause})" if cause else ""
    fell = event.kind is Kind.TRANSITION and event.state is FAILED and event.cause is not Outcome.DECLINED
    cut = event.kind is Kind.CLOSED and event.reason == Reason.FAILURE
    (log.warning if fell or cut or event.kind in _ALARMING else log.info)(
        line,
        server=str(event.server),
        kind=event.kind,
        reason=event.reason,
        count=event.count,
        actor=event.actor,
    )


def log_connection(log: Log, connection: Connection, why: str, now: float) -> None:
    client, stream = connection.client_address, connection.stream
    sent, received, age = stream.bytes_from_client, stream.bytes_from_server, now - connection.opened
    log.info(
        f"Connection {client} -> {connection.server} ended after {span(age)}, "
        f"{sent} bytes sent and {received} received: {why}",
        client=str(client),
        server=str(connection.server),
        seconds=round(age, 3),
        bytes_from_client=sent,
        bytes_from_server=received,
        reason=why,
    )


class RefusalDigest:
    """Logs the first refused client at once, and after it one summary for each period."""

    PERIOD = 10.0

    def __init__(self, clock: Clock, log: Log) -> None:
        self._log = log
        self._alarm = Alarm(clock, self._summarise)
        self._count = 0
        self._cause = self._client = ""

    def note(self, cause: str, client: str) -> None:
        if self._alarm.is_set:
            self._count, self._cause, self._client = self._count + 1, cause, client
        else:
            self._log.warning(f"Refused a client: {cause} (from {client})", count=1, client=client)
            self._alarm.set(self.PERIOD)

    def stop(self) -> None:
        self._summarise()
        self._alarm.clear()

    def _summarise(self) -> None:
        if count := self._count:
            line = f"Refused {count} more within {span(self.PERIOD)}: {self._cause}"
            self._log.warning(f"{line} (the last from {self._client})", count=count, client=self._client)
            self._count = 0
            self._alarm.set(self.PERIOD)
