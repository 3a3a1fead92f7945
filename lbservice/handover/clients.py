"""Describes a pool's clients for a handover, and carries on with those of the process before."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lbservice.base.address import Address
from lbservice.base.endings import ConnectionEnding
from lbservice.handover.records import (
    ExportedConnection,
    ExportedOpening,
    ExportedProxy,
    ExportedRacer,
    ExportedTraffic,
)
from lbservice.net.sockets import Socket, keep_alive
from lbservice.proxy.connection import Connection
from lbservice.proxy.endings import Closing, Undecided
from lbservice.proxy.factory import ProxyFactory
from lbservice.proxy.opening import Opening
from lbservice.proxy.relay import EndState
from lbservice.proxy.table import NOT_PLACED, OPENING, RELAYING, Traffic
from lbservice.registry import ServerKey

# Gives this process's descriptor for a number in the export. The caller then owns it.
Take = Callable[[int], int]
# Combining an enum's members costs more than making the socket does.
_FAMILY, _TYPE = int(socket.AF_INET6), int(socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0))


@contextmanager
def guarding(factory: ProxyFactory) -> Iterator[None]:
    """For as long as a handover is under way, so that a kill at any step of it ends in resets."""
    table = factory.table
    if not table.handovers:
        table.finish_closings()
        for connection in table.everyone:
            # The others were set when they came of age, and traffic would wait while they were set again.
            if connection.phase is not RELAYING or connection in table.young:
                table.reset_if_process_dies(*connection.sockets)
    table.handovers += 1
    try:
        yield
    finally:
        table.handovers -= 1


def export_clients(factory: ProxyFactory, is_bridged: Callable[[Address], bool]) -> ExportedProxy:
    """Call it while ``guarding``. It is true until the reactor's next turn, and the factory can carry on."""
    factory.finish_closings()
    traffic = [
        ExportedTraffic(
            ServerKey.of(server),
            (traffic.from_clients.bytes, traffic.from_clients.last),
            (traffic.from_server.bytes, traffic.from_server.last),
            [_export_placed(connection) for connection in traffic.connections.values()],
            is_bridged(server),
        )
        for server, traffic in factory.traffic.items()
    ]
    racers = [
        ExportedRacer(c.sock.fileno(), c.client[:2], c.unanswered_hello or b"", c.gave_up)
        for c in factory.table.everyone
        if c.serial == NOT_PLACED
    ]
    endings = factory.context.endings
    return ExportedProxy(
        traffic,
        racers,
        factory.context.limits.dead_peer_timeout,
        [(server, {e.value: n for e, n in counts.items()}) for server, counts in endings.counts().items()],
        [(ServerKey.of(e.server), e.from_pod, e.at, e.connections) for e in endings.undecided],
    )


def _export_placed(connection: Connection) -> ExportedConnection:
    stream, table = connection.stream, connection.table
    head = (connection.serial, connection.opened, connection.client[:2])
    is_young = connection in table.young
    if connection.phase is RELAYING:
        assert table.transferable is not None
        near, far = table.transferable.export(stream)
        return ExportedConnection(*head, near, far, is_young, gave_up=connection.gave_up)
    # One that is racing goes back to its opening: it keeps this server, and races the others again.
    state = stream.export() if isinstance(stream, Opening) else (connection.unanswered_hello or b"", False)
    client = EndState(connection.sock.fileno(), stream.bytes_from_client, stream.last_active)
    server = EndState(connection.server_sock.fileno(), 0, stream.last_active)
    return ExportedConnection(*head, client, server, is_young, ExportedOpening(*state), connection.gave_up)


def adopt_connections(factory: ProxyFactory, exported: ExportedProxy, take: Take) -> None:
    """The registry counts them already. No socket is touched, so the old process may still carry on."""
    counts = factory.context.endings.counts()
    for name, earlier in exported.endings:
        counts[name].update({ending: earlier.get(ending, 0) for ending in ConnectionEnding})
    for part in exported.traffic:
        server = part.server.address
        traffic = factory.traffic[server] = Traffic()
        traffic.from_clients.bytes, traffic.from_clients.last = part.from_clients
        traffic.from_server.bytes, traffic.from_server.last = part.from_server
        for record in part.connections:
            connection = factory.buildProtocol(record.peer)
            connection.adopt(_socket(take(record.client.fd)), record.opened, record.gave_up)
            connection.server, connection.serial, connection.opened = server, record.serial, record.opened
            connection.server_sock = _socket(take(record.server.fd))
            _resume(connection, record, traffic)
            traffic.connections[record.serial] = connection
            if record.is_young:
                factory.table.place(connection)


def _resume(connection: Connection, record: ExportedConnection, traffic: Traffic[Connection]) -> None:
    table = connection.table
    assert table.transferable is not None
    if record.opening is None:
        connection.phase = RELAYING
        connection.stream = table.transferable.resume(
            (connection.sock, traffic.from_clients, record.client),
            (connection.server_sock, traffic.from_server, record.server),
            connection,
        )
    else:
        connection.phase = OPENING
        connection.stream = Opening(table.context, connection, traffic.from_clients)
        connection.stream.resume(record.opening.data, record.opening.server_failed)


def take_charge_of_clients(factory: ProxyFactory, exported: ExportedProxy, take: Take) -> None:
    """Does what ``adopt_connections`` had to leave until this process is in charge."""
    timeout = factory.context.limits.dead_peer_timeout
    for part in exported.traffic:
        connections = list(factory.connections_to(part.server.address))
        if part.is_bridged:
            for connection in connections:
                connection.close_and_count(Closing.for_stop("TLS to an https:// proxy cannot be handed over"))
        elif timeout != exported.dead_peer_timeout:
            for connection in connections:
                keep_alive(connection.sock, timeout)
                keep_alive(connection.server_sock, timeout)
    for key, from_pod, at, count in exported.undecided:
        factory.context.endings.await_verdict(Undecided(key.address, from_pod, at, count))
    for racer in exported.racers:
        connection = factory.buildProtocol(racer.peer)
        connection.adopt(_socket(take(racer.fd)), factory.context.clock.seconds(), racer.gave_up)
        connection.find_server(racer.hello)


def _socket(fd: int) -> Socket:
    # It is non-blocking already. Saying so here saves a system call, and the family is never asked for.
    return Socket(_FAMILY, _TYPE, 0, fd)
