"""The proxy's sockets, as a handover describes them.

Releases read each other's, so a new field needs a default. Times are monotonic, and an ``fd`` is the number
that a descriptor has in the process that exports it.
"""

from collections.abc import Iterator

from msgspec import Struct

from lbservice.base.address import Address
from lbservice.net.sockets import USUAL_DEAD_PEER_TIMEOUT
from lbservice.proxy.relay import EndState
from lbservice.registry import ServerKey


class ExportedPort(Struct):
    fd: int
    # As the settings give it, so the port may be 0.
    address: Address
    # The pool or the site that listens, if the port is 0.
    owner: str = ""
    from_systemd: bool = False


class ExportedOpening(Struct, gc=False):
    # All that the client has sent, which the server has had.
    data: bytes
    # The socket has reported a reset, and will not report it again.
    server_failed: bool = False


class ExportedConnection(Struct, gc=False, omit_defaults=True):
    serial: int
    opened: float
    peer: tuple[str, int]
    client: EndState
    server: EndState
    # It has yet to be given keepalive.
    is_young: bool = False
    opening: ExportedOpening | None = None
    gave_up: bool = False


class ExportedTraffic(Struct):
    server: ServerKey
    # Bytes, and the time of the last.
    from_clients: tuple[int, float]
    from_server: tuple[int, float]
    connections: list[ExportedConnection]
    # They reach the server by way of a TLS session in the exporting process, which ends with it.
    is_bridged: bool = False


class ExportedRacer(Struct, gc=False):
    """A client that no server has answered yet. Its race starts again."""

    fd: int
    peer: tuple[str, int]
    hello: bytes = b""
    gave_up: bool = False


class ExportedProxy(Struct):
    traffic: list[ExportedTraffic] = []
    racers: list[ExportedRacer] = []
    dead_peer_timeout: float = USUAL_DEAD_PEER_TIMEOUT
    # How each server's connections have ended so far, and the fields of each ``Undecided``.
    endings: list[tuple[Address | None, dict[str, int]]] = []
    undecided: list[tuple[ServerKey, bool, float, int]] = []

    def ends(self) -> Iterator[EndState]:
        for traffic in self.traffic:
            for connection in traffic.connections:
                yield from (connection.client, connection.server)

    def descriptors(self) -> list[int]:
        numbers = [racer.fd for racer in self.racers]
        for traffic in self.traffic:
            numbers += [c.client.fd for c in traffic.connections]
            numbers += [c.server.fd for c in traffic.connections]
        return numbers

    @property
    def clients(self) -> int:
        return len(self.racers) + sum(len(traffic.connections) for traffic in self.traffic)

    @property
    def clients_kept(self) -> int:
        return self.clients - sum(len(traffic.connections) for traffic in self.traffic if traffic.is_bridged)
