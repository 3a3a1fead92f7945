"""Looks over a pool's connections from time to time: the young ones once, and all for silence and death."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import takewhile

from lbservice.base.address import Address
from lbservice.base.clock import Alarm
from lbservice.base.text import span
from lbservice.net.sockets import USUAL_DEAD_PEER_TIMEOUT, Socket, keep_alive
from lbservice.proxy.connection import Connection, Traffic
from lbservice.proxy.dead_peers import Backlog, backlog_of, probe_often
from lbservice.proxy.race import RaceContext
from lbservice.proxy.relay import Ending

# Most connections are over by then, and so never cost the system calls of keepalive.
_YOUNG_FOR = 1.0
_LOOK_AT_YOUNG_EVERY = 0.2
_LONGEST_SWEEP = 5.0


@dataclass(frozen=True, slots=True)
class Limits:
    half_close_timeout: float = 300.0
    idle_timeout: float | None = None
    max_connections: int | None = None
    proxy_protocol: int | None = None
    race_handshakes: bool = True
    dead_peer_timeout: float = USUAL_DEAD_PEER_TIMEOUT


class Upkeep:
    """``close`` takes a connection, the reason and the detail."""

    def __init__(
        self,
        context: RaceContext,
        traffic: Mapping[Address, Traffic],
        close: Callable[[Connection, str, str], None],
    ) -> None:
        self._context = context
        self._traffic = traffic
        self._close = close
        self._limits = Limits()
        # Oldest first. Whoever adds one sets ``young_alarm``.
        self.young: dict[Connection, None] = {}
        self.young_alarm = Alarm(context.clock, self._look_at_young)
        self._sweep_alarm = Alarm(context.clock, self._sweep)
        self._swept_at = float("-inf")
        # The sockets whose bytes had not all been delivered at the last sweep.
        self._backlogs: dict[Socket, Backlog] = {}

    def configure(self, limits: Limits) -> None:
        old, self._limits = self._limits, limits
        if limits.dead_peer_timeout != old.dead_peer_timeout:
            for connection in self._connections():
                keep_alive(connection.sock, limits.dead_peer_timeout)
                keep_alive(connection.server_sock, limits.dead_peer_timeout)
        if limits != old or not self._sweep_alarm.is_set:
            self._sweep()

    def stop(self) -> None:
        self.young_alarm.clear()
        self._sweep_alarm.clear()

    def _connections(self) -> list[Connection]:
        return [c for traffic in self._traffic.values() for c in traffic.connections.values()]

    def _look_at_young(self) -> None:
        context, timeout = self._context, self._limits.dead_peer_timeout
        now = context.clock.seconds()
        for connection in list(takewhile(lambda c: now - c.opened >= _YOUNG_FOR, self.young)):
            del self.young[connection]
            keep_alive(connection.server_sock, timeout)
            # The client's socket has the usual one from its listener.
            if timeout != USUAL_DEAD_PEER_TIMEOUT:
                keep_alive(connection.sock, timeout)
            connection.factory.guard(connection.sock, connection.server_sock)
            if connection.stream.bytes_from_server:
                context.registry.client_answered(connection.server, now)
            elif connection.stream.bytes_from_client and not context.stalls.stalled_since(connection.opened):
                context.registry.client_unanswered(connection.server, connection.opened, now)
        if self.young:
            self.young_alarm.set(_LOOK_AT_YOUNG_EVERY)

    def _sweep(self) -> None:
        now, limits = self._context.clock.seconds(), self._limits
        half_close, idle = limits.half_close_timeout, limits.idle_timeout or float("inf")
        earlier, self._backlogs = self._backlogs, {}
        for connection in self._connections():
            active = connection.stream.last_active
            if now - active >= idle:
                self._close(connection, "silence", f"silent for idle_timeout ({span(idle)})")
            elif now - active >= half_close and connection.stream.half_closed:
                detail = f"half-closed, and silent for half_close_timeout ({span(half_close)})"
                self._close(connection, "silence", detail)
            elif active >= self._swept_at or connection.sock in earlier or connection.server_sock in earlier:
                if self._is_gone(connection.server_sock, earlier):
                    self._close(connection, "dead peer", Ending.SERVER_DEAD.value)
                elif self._is_gone(connection.sock, earlier):
                    self._close(connection, "dead peer", Ending.CLIENT_DEAD.value)
        # Connections that are taken over arrive after the first sweep, and must all be looked at.
        self._swept_at = now if self._traffic else float("-inf")
        shortest = min(half_close, idle, limits.dead_peer_timeout)
        self._sweep_alarm.set(min(max(shortest / 10, 0.05), _LONGEST_SWEEP))

    def _is_gone(self, sock: Socket, earlier: Mapping[Socket, Backlog]) -> bool:
        """It takes two sweeps, since any one may fall between a probe and its acknowledgement."""
        backlog, silence = backlog_of(sock)
        if backlog is not Backlog.DELIVERED:
            self._backlogs[sock] = backlog
            if sock in earlier:
                probe_often(sock, self._limits.dead_peer_timeout)
        return (
            backlog is earlier.get(sock) is Backlog.UNACKNOWLEDGED
            and silence >= self._limits.dead_peer_timeout
        )
