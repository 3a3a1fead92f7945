"""Looks over a pool's connections from time to time: the young ones once, and all for silence and death."""

import math
from itertools import takewhile

from lbservice.base.clock import Alarm
from lbservice.base.text import span
from lbservice.net.sockets import USUAL_DEAD_PEER_TIMEOUT, Socket, keep_alive
from lbservice.proxy.connection import Connection
from lbservice.proxy.context import Limits
from lbservice.proxy.dead_peers import Backlog, backlog_of, probe_often
from lbservice.proxy.endings import CLIENT_DEAD, SERVER_DEAD, Closing
from lbservice.proxy.handshake_race import HandshakeRace
from lbservice.proxy.table import CLOSING, NOT_PLACED, Table

# Most connections are over by then, and so never cost the system calls of keepalive.
_YOUNG_FOR = 1.0
_LOOK_AT_YOUNG_EVERY = 0.2
_QUIET_AFTER = 0.6
_LONGEST_SWEEP = 5.0
_SWEPT_PER_TURN = 1000


class Upkeep:
    def __init__(self, table: Table[Connection]) -> None:
        self._table = table
        self._context = context = table.context
        self._young_alarm = Alarm(context.clock, self._look_at_young)
        table.on_first_young = lambda: self._young_alarm.set_once(_YOUNG_FOR / 2)
        self._sweep_alarm = Alarm(context.clock, self._sweep_some)
        self._unswept: list[Connection] = []
        # When this sweep began, and the one before it.
        self._began = self._last_began = -math.inf
        # The sockets whose bytes had not all been delivered, in this sweep and in the one before it.
        self._backlogs: dict[Socket, Backlog] = {}
        self._last_backlogs: dict[Socket, Backlog] = {}

    def follow_limits(self, old: Limits) -> None:
        limits = self._context.limits
        if limits.dead_peer_timeout != old.dead_peer_timeout:
            for connection in self._table.everyone:
                for sock in (connection.sock, *_server_sockets(connection)):
                    keep_alive(sock, limits.dead_peer_timeout)
        if limits != old or not self._sweep_alarm.is_set:
            self._sweep_some()

    def stop(self) -> None:
        self._young_alarm.clear()
        self._sweep_alarm.clear()

    def _look_at_young(self) -> None:
        context, young = self._context, self._table.young
        now, timeout = context.clock.seconds(), context.limits.dead_peer_timeout
        self._young_alarm.set(_LOOK_AT_YOUNG_EVERY)
        for connection in list(takewhile(lambda c: now - c.opened >= _YOUNG_FOR, young)):
            del young[connection]
            keep_alive(connection.server_sock, timeout)
            # The client's socket has the usual one from its listener.
            if timeout != USUAL_DEAD_PEER_TIMEOUT:
                keep_alive(connection.sock, timeout)
            self._table.reset_if_process_dies(connection.sock, connection.server_sock)
            stream = connection.stream
            context.registry.note_first_second(connection.server, was_dropped=stream.server_finished)
            # A server may finish the handshake, and answer nothing after it.
            if stream.bytes_from_client and (
                not stream.bytes_from_server or now - stream.last_active > _QUIET_AFTER
            ):
                context.registry.request_recheck(connection.server, "a new connection to it went silent", now)
        if not young:
            self._young_alarm.clear()

    def _sweep_some(self) -> None:
        now, limits, everyone = self._context.clock.seconds(), self._context.limits, self._table.everyone
        if not self._unswept:
            self._unswept = list(everyone)
            # Connections that are taken over arrive after the first sweep, and must all be looked at.
            self._last_began, self._began = self._began, now if everyone else -math.inf
            self._last_backlogs, self._backlogs = self._backlogs, {}
        batch = self._unswept[-_SWEPT_PER_TURN:]
        del self._unswept[-_SWEPT_PER_TURN:]
        shortest = min(limits.half_close_timeout, limits.idle_timeout or math.inf, limits.dead_peer_timeout)
        self._sweep_alarm.set(0 if self._unswept else min(max(shortest / 10, 0.05), _LONGEST_SWEEP))
        for connection in batch:
            if connection in everyone and connection.phase is not CLOSING:
                self._sweep(connection, limits, now)

    def _sweep(self, connection: Connection, limits: Limits, now: float) -> None:
        active, earlier = connection.stream.last_active, self._last_backlogs
        if limits.idle_timeout and now - active >= limits.idle_timeout:
            connection.close_and_count(
                Closing.for_silence(f"silent for idle_timeout ({span(limits.idle_timeout)})")
            )
        elif now - active >= limits.half_close_timeout and connection.stream.half_closed:
            detail = f"half-closed, and silent for half_close_timeout ({span(limits.half_close_timeout)})"
            connection.close_and_count(Closing.for_silence(detail))
        elif isinstance(race := connection.stream, HandshakeRace):
            for address, sock in list(race.greeted.items()):
                if (race.last_sent >= self._last_began or sock in earlier) and self._is_gone(sock):
                    race.drop_dead_server(address)
        elif connection.serial != NOT_PLACED and (
            active >= self._last_began or connection.sock in earlier or connection.server_sock in earlier
        ):
            if self._is_gone(connection.server_sock):
                connection.close_and_count(SERVER_DEAD)
            elif self._is_gone(connection.sock):
                connection.close_and_count(CLIENT_DEAD)

    def _is_gone(self, sock: Socket) -> bool:
        """It takes two sweeps, since any one may fall between a probe and its acknowledgement."""
        backlog, silence = backlog_of(sock)
        earlier, timeout = self._last_backlogs.get(sock), self._context.limits.dead_peer_timeout
        if backlog is not Backlog.DELIVERED:
            self._backlogs[sock] = backlog
            if earlier is not None:
                probe_often(sock, timeout)
        return backlog is earlier is Backlog.UNACKNOWLEDGED and silence >= timeout


def _server_sockets(connection: Connection) -> list[Socket]:
    if isinstance(connection.stream, HandshakeRace):
        return list(connection.stream.greeted.values())
    return list(connection.sockets[1:])
