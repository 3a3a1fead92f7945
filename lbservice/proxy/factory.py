"""The proxy factory of one pool. It owns the connections, and closes them when told to."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from typing import Any

from twisted.internet.protocol import ServerFactory

from lbservice.base.address import Address
from lbservice.base.clock import Alarm
from lbservice.net.sockets import Socket, reset, reset_on_close
from lbservice.proxy.connection import Connection, Traffic
from lbservice.proxy.race import Race, RaceContext
from lbservice.proxy.relay import Relay, Stream, TransferableRelay
from lbservice.proxy.upkeep import Limits, Upkeep
from lbservice.registry.events import ENDED_BY_SERVER, Kind, Reason, Tally

# Resetting thousands at once would stall the reactor, and their clients would overflow the backlog.
_RESETS_PER_TURN = 128
# Guarding takes system calls, which a connection that is over by then is spared.
_GUARD_AFTER = 0.05


class ProxyFactory(ServerFactory):
    """Each client is in ``races``, or in its server's ``traffic``, or waits for its reset."""

    noisy = False

    def __init__(self, context: RaceContext, relay: Relay, on_refusal: Callable[[str], None]) -> None:
        self.context = context
        self.relay = relay
        self.transferable = relay if isinstance(relay, TransferableRelay) else None
        # While a handover is under way, every socket is guarded from the start.
        self.handovers = 0
        self.limits = Limits()
        self.races: dict[Connection, Race] = {}
        self.traffic: dict[Address, Traffic] = {}
        # Every client that holds descriptors.
        self.clients = 0
        self.refused: Counter[str] = Counter()
        self.on_end: Callable[[Connection, str], None] | None = None
        self._on_refusal = on_refusal
        self._upkeep = Upkeep(context, self.traffic, self.close_unordered)
        self.young = self._upkeep.young
        self._doomed: deque[Stream] = deque()
        self._reset_alarm = Alarm(context.clock, self._reset_some)
        self._guard_alarm = Alarm(context.clock, self._guard_newcomers)
        self._guarded_until = float("-inf")

    def configure(self, limits: Limits) -> None:
        self.limits = limits
        self._upkeep.configure(limits)

    def buildProtocol(self, addr: Any) -> Any:
        return Connection(self, addr)

    # For the driver and the admin site

    def last_byte(self, server: Address) -> float:
        traffic = self.traffic.get(server)
        return traffic.from_server.last if traffic else float("-inf")

    def connections_to(self, server: Address) -> Iterator[Connection]:
        traffic = self.traffic.get(server)
        return iter(traffic.connections.values() if traffic else ())

    def close(self, server: Address, count: int, serials: range, reason: str) -> int:
        """Returns how many it closed. A client that its server has not yet answered may move on instead."""
        closed = 0
        for connection in list(
            islice((c for c in self.connections_to(server) if c.serial in serials), count)
        ):
            if hello := connection.unanswered_hello:
                connection.move_on(hello)
            elif reason == Reason.FAILURE and connection.is_untouched:
                connection.start_over()
            elif reason == Reason.FAILURE and connection.stream.server_finished:
                self.context.tallies.add(
                    Tally(Kind.LOST, server, ENDED_BY_SERVER, "their clients had not noticed")
                )
                self._condemn(connection, reason)
            else:
                self._condemn(connection, reason)
                closed += 1
        return closed

    def stop(self, detail: str) -> None:
        """Reset every client now, and leave no timer."""
        for connection, race in list(self.races.items()):
            race.cancel()
            connection.lost(None)
        for traffic in self.traffic.values():
            for connection in list(traffic.connections.values()):
                self.close_unordered(connection, "stop", detail)
        self.finish_closings()
        self._upkeep.stop()
        self._guard_alarm.clear()

    def finish_closings(self) -> None:
        """Do now the resets, and the counting, that were put off."""
        while self._doomed:
            self._reset_some()
        self._reset_alarm.clear()
        self.context.tallies.report()

    def guard(self, *socks: Socket) -> None:
        """Have them reset if this process dies, so that nobody takes a cut stream for a whole one."""
        if self.transferable is not None:
            for sock in socks:
                reset_on_close(sock)
                self.transferable.guarded.add(sock.fileno())

    # For connections

    def admit(self, connection: Connection) -> None:
        descriptors, most = self.context.descriptors, self.limits.max_connections
        if most is not None and self.clients >= most:
            cause = f"max_connections ({most}) is reached"
        elif descriptors.free < 2:
            cause = "the limit on open files is reached; raise it (LimitNOFILE, ulimit -n)"
        else:
            self.clients += 1
            descriptors.free -= 2
            if self.handovers:
                self.guard(connection.sock)
            connection.dial()
            return
        reset(connection.sock)
        self.count_refusal("limit", cause)

    def hold(self) -> None:
        """Count a client that was handed over, which no limit turns away."""
        self.clients += 1
        self.context.descriptors.free -= 2

    def release(self) -> None:
        self.clients -= 1
        self.context.descriptors.free += 2

    def place(self, connection: Connection) -> Traffic:
        traffic = self.traffic.get(connection.server)
        if traffic is None:
            traffic = self.traffic[connection.server] = Traffic()
        traffic.connections[connection.serial] = connection
        if not self.young:
            self._upkeep.young_alarm.set_once(0.5)
            if self.transferable:
                self._guard_alarm.set_once(_GUARD_AFTER)
        self.young[connection] = None
        if self.handovers:
            self.guard(connection.server_sock)
        return traffic

    def unplace(self, connection: Connection) -> None:
        del self.traffic[connection.server].connections[connection.serial]
        self.young.pop(connection, None)
        self.context.registry.connection_closed(connection.server, connection.serial)

    def count_refusal(self, kind: str, cause: str) -> None:
        self.refused[kind] += 1
        self.context.tallies.add(Tally(Kind.REFUSED, None, kind, cause))
        self._on_refusal(cause)

    def close_unordered(self, connection: Connection, reason: str, detail: str) -> None:
        self.context.tallies.add(Tally(Kind.CLOSED, connection.server, reason, detail))
        self._condemn(connection, reason)

    def _guard_newcomers(self) -> None:
        since, self._guarded_until = self._guarded_until, self.context.clock.seconds() - _GUARD_AFTER
        for connection in takewhile(lambda c: c.opened > since, reversed(self.young)):
            if connection.opened <= self._guarded_until:
                self.guard(connection.sock, connection.server_sock)
        if self.young:
            self._guard_alarm.set(_GUARD_AFTER)

    def _condemn(self, connection: Connection, reason: str) -> None:
        self.unplace(connection)
        if self.on_end is not None:
            self.on_end(connection, f"closed for {reason}")
        connection.stream.disown()
        self._doomed.append(connection.stream)
        self._reset_alarm.set_once(0)

    def _reset_some(self) -> None:
        for _ in range(min(len(self._doomed), _RESETS_PER_TURN)):
            self._doomed.popleft().reset()
            self.release()
        if self._doomed:
            self._reset_alarm.set(0)
