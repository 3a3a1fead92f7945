"""The proxy factory of one pool: what the rest of the service knows of its connections."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from twisted.internet.protocol import ServerFactory

from lbservice.base.address import Address
from lbservice.base.endings import ConnectionEnding
from lbservice.net.sockets import peek
from lbservice.proxy.capacity import Descriptors
from lbservice.proxy.connection import Connection
from lbservice.proxy.context import Limits, ProxyContext
from lbservice.proxy.endings import Closing
from lbservice.proxy.gate import Gate
from lbservice.proxy.table import CLOSING, NOT_PLACED, Table
from lbservice.proxy.upkeep import Upkeep
from lbservice.registry import CloseOrder, Reason, is_quiet


def _is_quiet(connection: Connection, now: float, pause: float) -> bool:
    stream = connection.stream
    if not is_quiet(stream.last_from_client, stream.last_from_server, now, pause):
        return False
    # If this process has been stalled, the silence was its own, and bytes wait unread.
    return not any(isinstance(data := peek(sock), bytes) and data for sock in connection.sockets)


class ProxyFactory(ServerFactory):
    noisy = False

    def __init__(self, context: ProxyContext, descriptors: Descriptors) -> None:
        self.context = context
        self.table: Table[Connection] = Table(context)
        self.gate = Gate(descriptors)
        self.traffic = self.table.traffic
        self._upkeep = Upkeep(self.table)

    def configure(self, limits: Limits) -> None:
        old, self.context.limits = self.context.limits, limits
        present = (c.client[0] for c in self.table.everyone)
        self.gate.set_limits(limits.max_connections, limits.max_connections_per_client, present)
        self._upkeep.follow_limits(old)

    def buildProtocol(self, addr: Any) -> Connection:  # type: ignore[override]
        return Connection(self.table, self.gate, addr)

    @property
    def clients(self) -> int:
        return len(self.table.everyone)

    def departed(self) -> Counter[Address]:
        """How many of the connections that the registry counts on each server have lost their clients."""
        return Counter(c.server for c in self.table.departed if c.serial != NOT_PLACED)

    def last_byte(self, server: Address) -> float:
        traffic = self.traffic.get(server)
        return traffic.from_server.last if traffic else float("-inf")

    def connections_to(self, server: Address) -> Iterator[Connection]:
        traffic = self.traffic.get(server)
        return iter(traffic.connections.values() if traffic else ())

    def close(self, order: CloseOrder) -> int:
        """Returns how many connections it closed. An unanswered client may move on instead."""
        closed = 0
        chosen = (
            c for c in self.connections_to(order.server) if order.concerns(c.serial, c.stream.last_active)
        )
        if (pause := order.pause) is not None:
            now = self.context.clock.seconds()
            chosen = (connection for connection in chosen if _is_quiet(connection, now, pause))
        for connection in list(islice(chosen, order.count)):
            try:
                closed += self._obey(connection, order.reason)
            except Exception:
                connection.abort()
        return closed

    def _obey(self, connection: Connection, reason: str) -> bool:
        """Whether its ending is left to be counted with the order."""
        if connection.gave_up:
            connection.close(reason)
        elif hello := connection.unanswered_hello:
            connection.resend_hello_elsewhere(hello)
        elif reason == Reason.FAILURE and connection.is_untouched:
            connection.redial()
        elif reason == Reason.FAILURE and connection.stream.server_finished:
            self.context.endings.lost(connection.server, "their clients had not noticed")
            connection.close(reason)
        elif reason == Reason.FAILURE and connection.was_abandoned:
            connection.close_and_count(Closing(ConnectionEnding.FINISHED, reason, "their clients had left"))
        else:
            connection.close(reason)
            return True
        return False

    def finish_closings(self) -> None:
        """Do now the resets, and the counting, that were put off."""
        self.table.finish_closings()
        self.context.tallies.report()

    def stop(self, detail: str) -> None:
        """Reset every client now, and leave no timer."""
        for connection in list(self.table.everyone):
            if connection.phase is not CLOSING:
                connection.close_and_count(Closing.for_stop(detail))
        for part in (self.table, self._upkeep, self.context.waiting_room, self.context.endings):
            part.stop()
        self.gate.close()
