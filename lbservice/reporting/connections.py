"""Lists the connections that a pool's servers have: those that we relay, and pods' flows in the kernel."""

import heapq
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Protocol

from msgspec import Meta, Struct
from msgspec.structs import replace

from lbservice.base.address import Address
from lbservice.base.clock import Clock, sleep
from lbservice.net.socket_owners import Ends
from lbservice.proxy.connection import Connection
from lbservice.proxy.factory import ProxyFactory
from lbservice.reporting.client_names import ClientNames

# Describing one takes a system call or two, so traffic runs between batches.
_DESCRIBED_PER_TURN = 100


class ConnectionSnapshot(Struct, frozen=True):
    """An open connection."""

    client: Annotated[str, Meta(description="The client's IP address and port.")]
    server: Annotated[str, Meta(description="The server that it goes to, as host:port.")]
    age: Annotated[
        float | None,
        Meta(
            description="Seconds since it was connected to this server. Null for a steered connection that"
            " is older than this process."
        ),
    ]
    idle: Annotated[
        float | None,
        Meta(
            description="Seconds since either side sent a byte. Null for a steered connection that has been"
            " silent for over a minute."
        ),
    ]
    sent: Annotated[int | None, Meta(description="Bytes from the client. Null for a steered connection.")]
    received: Annotated[int | None, Meta(description="Bytes from the server. Null for a steered connection.")]
    relayed: Annotated[
        bool,
        Meta(description="True if lbservice relays the connection. False if it is steered, as a pod's is."),
    ]
    who: Annotated[
        str | None,
        Meta(description="The client's pod, process or systemd unit. Null if lbservice cannot learn it."),
    ] = None


class Connections(Struct, frozen=True):
    """One page of the open connections."""

    connections: Annotated[list[ConnectionSnapshot], Meta(description="The connections, oldest first.")]
    total: Annotated[int, Meta(description="How many connections match the filters, on all pages.")]
    next: Annotated[
        int | None, Meta(description="To get the next page, give this as `after`. Null on the last page.")
    ]


class Flow(Protocol):
    @property
    def serial(self) -> int: ...
    @property
    def server(self) -> Address: ...
    @property
    def began(self) -> float: ...
    @property
    def ends(self) -> Ends: ...


class Flows(Protocol):
    def listed(self, client: Address | None) -> Iterable[Flow]: ...
    def silence_of(self, ends: Ends) -> float: ...


@dataclass(frozen=True, slots=True)
class ConnectionList:
    _clock: Clock
    _factory: ProxyFactory
    _flows: Flows
    _names: ClientNames

    async def page(
        self, server: Address | None, client: Address | None, after: int, limit: int, patience: float
    ) -> Connections:
        """``after`` is a serial number. Learning the clients' names may take ``patience`` seconds."""
        matching = self._matching(server, client)
        later = (connection for connection in matching if connection.serial > after)
        chosen = {c.serial: c for c in heapq.nsmallest(limit + 1, later, key=attrgetter("serial"))}
        serials, described, ends = list(chosen)[:limit], {}, {}
        for number, serial in enumerate(serials):
            if number % _DESCRIBED_PER_TURN == 0:
                await sleep(self._clock, 0)
            # Since it was chosen, it may have ended or gone to another server.
            if chosen[serial].serial == serial:
                with suppress(OSError):
                    ends[serial], described[serial] = self._describe(chosen[serial])
        names = await self._names.of(ends, patience)
        rows = [replace(row, who=names.get(serial)) for serial, row in described.items()]
        return Connections(rows, len(matching), serials[-1] if len(chosen) > limit else None)

    def _matching(self, server: Address | None, client: Address | None) -> list[Connection | Flow]:
        matching: list[Connection | Flow] = [
            connection
            for address, traffic in self._factory.traffic.items()
            if server in (None, address.named)
            for connection in traffic.connections.values()
            if not connection.gave_up and (client is None or connection.client[:2] == client)
        ]
        return matching + [flow for flow in self._flows.listed(client) if server in (None, flow.server.named)]

    def _describe(self, one: Connection | Flow) -> tuple[Ends, ConnectionSnapshot]:
        now, is_relayed = self._clock.seconds(), isinstance(one, Connection)
        sent = received = None
        if isinstance(one, Connection):
            host, port, *_ = one.sock.getsockname()
            ends = Ends(one.client_address, Address(host.removeprefix("::ffff:"), port))
            age, idle = now - one.opened, now - one.stream.last_active
            sent, received = one.stream.bytes_from_client, one.stream.bytes_from_server
        else:
            ends, age, idle = one.ends, now - one.began, self._flows.silence_of(one.ends)
        client, server = str(ends.client), str(one.server)
        return ends, ConnectionSnapshot(client, server, _known(age), _known(idle), sent, received, is_relayed)


def _known(seconds: float) -> float | None:
    return None if seconds == math.inf else round(max(seconds, 0), 3)
