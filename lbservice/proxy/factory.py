"""The proxy factory of one pool. It owns the connections, and closes them when told to."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from twisted.internet.protocol import ServerFactory

from lbservice.base.address import Address
from lbservice.base.clock import Alarm
from lbservice.base.text import span
from lbservice.net.proxy_protocol import client_header
from lbservice.net.sockets import Socket, fault_of, reset, watch_for_death
from lbservice.proxy.race import Race, RaceContext
from lbservice.proxy.relay import Ending, Flow, Relay, Stream

# Resetting thousands at once would stall the reactor, and their clients would overflow the backlog.
_RESETS_PER_TURN = 128
_LONGEST_SWEEP = 5.0
# Keepalive takes five system calls to set up, and matters only to a connection that lasts.
_KEEPALIVE_AFTER = 1.0
_DEAD = (Ending.CLIENT_DEAD, Ending.SERVER_DEAD)


@dataclass(frozen=True, slots=True)
class Limits:
    half_close_timeout: float = 300.0
    idle_timeout: float | None = None
    max_connections: int | None = None
    proxy_protocol: int | None = None


class Traffic:
    """One server's connections, oldest first, and their bytes."""

    __slots__ = ("connections", "from_clients", "from_server")

    def __init__(self) -> None:
        self.connections: dict[int, Connection] = {}
        self.from_clients = Flow()
        self.from_server = Flow()


class Connection:
    """The protocol for one client. Its transport is the raw socket, which is not read until a dial wins."""

    __slots__ = ("client", "factory", "opened", "serial", "server", "sock", "stream")
    sock: Socket
    server: Address
    serial: int
    opened: float
    stream: Stream

    def __init__(self, factory: "ProxyFactory", client: tuple[str, int]) -> None:
        self.factory = factory
        self.client = client

    @property
    def client_address(self) -> Address:
        return Address(*self.client[:2])

    def makeConnection(self, sock: Socket) -> None:
        self.sock = sock
        self.factory.admit(self)

    def won(self, address: Address, sock: Socket, serial: int, now: float) -> None:
        self.server, self.serial, self.opened = address, serial, now
        self.factory.relay_for(self, sock)

    def lost(self, cause: str) -> None:
        self.factory.turn_away(self, cause)

    def ended(self, ending: Ending) -> None:
        if ending is not Ending.FINISHED and ending in _DEAD:
            self.factory.tally(self.server, "dead peer", ending.value)
        self.factory.forget(self, ending)
        self.factory.release()


class ProxyFactory(ServerFactory):
    noisy = False

    def __init__(self, context: RaceContext, relay: Relay, on_refusal: Callable[[str], None]) -> None:
        self.context = context
        self.traffic: dict[Address, Traffic] = {}
        # Every client that holds descriptors: dialling, relayed, or waiting for its reset.
        self.clients = 0
        self.refused: Counter[str] = Counter()
        self.on_end: Callable[[Connection, str], None] | None = None
        self._relay = relay
        self._on_refusal = on_refusal
        self._limits = Limits()
        self._races: dict[Connection, Race] = {}
        self._young: dict[Connection, Socket] = {}
        self._doomed: deque[Stream] = deque()
        self._tallies: Counter[tuple[Address, str, str]] = Counter()
        self._keepalive_alarm = Alarm(context.clock, self._start_keepalives)
        self._reset_alarm = Alarm(context.clock, self._reset_some)
        self._tally_alarm = Alarm(context.clock, self._report_tallies)
        self._sweep_alarm = Alarm(context.clock, self._sweep)

    def configure(self, limits: Limits) -> None:
        self._limits = limits
        self._sweep()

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
        chosen = list(islice((c for c in self.connections_to(server) if c.serial in serials), count))
        for connection in chosen:
            self._condemn(connection, reason)
        return len(chosen)

    def stop(self, detail: str) -> None:
        """Reset every client now, and leave no timer."""
        for connection, race in list(self._races.items()):
            race.cancel()
            self._dismiss(connection)
        for server, traffic in self.traffic.items():
            for connection in list(traffic.connections.values()):
                self.tally(server, "stop", detail)
                self._condemn(connection, "stop")
        while self._doomed:
            self._reset_some()
        self._report_tallies()
        for alarm in (self._keepalive_alarm, self._reset_alarm, self._tally_alarm, self._sweep_alarm):
            alarm.clear()

    # For connections

    def admit(self, connection: Connection) -> None:
        descriptors, most = self.context.descriptors, self._limits.max_connections
        if most is not None and self.clients >= most:
            cause = f"max_connections ({most}) is reached"
        elif descriptors.free < 2:
            cause = "the limit on open files is reached; raise it (LimitNOFILE, ulimit -n)"
        else:
            self.clients += 1
            descriptors.free -= 2
            race = self._races[connection] = Race(self.context, connection)
            race.start()
            return
        reset(connection.sock)
        self._count_refusal("limit", cause)

    def relay_for(self, connection: Connection, sock: Socket) -> None:
        traffic = self.traffic.get(connection.server)
        if traffic is None:
            traffic = self.traffic[connection.server] = Traffic()
        try:
            if version := self._limits.proxy_protocol:
                # A failure here is the peer's reset, which the relay will meet and pass on.
                with suppress(ConnectionError):
                    sock.sendall(client_header(version, connection.client, connection.sock.getsockname()))
            connection.stream = self._relay.join(
                connection.sock, sock, traffic.from_clients, traffic.from_server, connection.ended
            )
        except OSError as error:
            reset(sock)
            self.context.registry.connection_closed(connection.server, connection.serial)
            self.turn_away(connection, fault_of(error).detail)
            return
        del self._races[connection]
        traffic.connections[connection.serial] = connection
        self._young[connection] = sock
        self._keepalive_alarm.set_once(_KEEPALIVE_AFTER)

    def turn_away(self, connection: Connection, cause: str) -> None:
        self._dismiss(connection)
        self._count_refusal("no server", cause)

    def forget(self, connection: Connection, why: Ending | str) -> None:
        del self.traffic[connection.server].connections[connection.serial]
        self._young.pop(connection, None)
        self.context.registry.connection_closed(connection.server, connection.serial)
        if self.on_end is not None:
            self.on_end(connection, why.value if isinstance(why, Ending) else f"closed for {why}")

    def release(self) -> None:
        self.clients -= 1
        self.context.descriptors.free += 2

    def tally(self, server: Address, reason: str, detail: str) -> None:
        """Count a closing that the registry did not order. Those of one second make one event."""
        self._tallies[server, reason, detail] += 1
        self._tally_alarm.set_once(1.0)

    def _dismiss(self, connection: Connection) -> None:
        del self._races[connection]
        reset(connection.sock)
        self.release()

    def _count_refusal(self, kind: str, cause: str) -> None:
        self.refused[kind] += 1
        self._on_refusal(cause)

    def _condemn(self, connection: Connection, reason: str) -> None:
        self.forget(connection, reason)
        connection.stream.disown()
        self._doomed.append(connection.stream)
        self._reset_alarm.set_once(0)

    def _start_keepalives(self) -> None:
        young, self._young = self._young, {}
        for sock in young.values():
            watch_for_death(sock)

    def _reset_some(self) -> None:
        for _ in range(min(len(self._doomed), _RESETS_PER_TURN)):
            self._doomed.popleft().reset()
            self.release()
        if self._doomed:
            self._reset_alarm.set(0)

    def _report_tallies(self) -> None:
        tallies, self._tallies = self._tallies, Counter()
        for (server, reason, detail), count in tallies.items():
            self.context.registry.note_closing(server, count, reason, detail, self.context.clock.seconds())

    def _sweep(self) -> None:
        now = self.context.clock.seconds()
        half_close, idle = self._limits.half_close_timeout, self._limits.idle_timeout or float("inf")
        shortest = min(half_close, idle)
        for traffic in self.traffic.values():
            for connection in [c for c in traffic.connections.values() if now - c.opened >= shortest]:
                silence = now - connection.stream.last_active
                if silence >= idle:
                    detail = f"silent for idle_timeout ({span(idle)})"
                elif silence >= half_close and connection.stream.half_closed:
                    detail = f"half-closed, and silent for half_close_timeout ({span(half_close)})"
                else:
                    continue
                self.tally(connection.server, "silence", detail)
                self._condemn(connection, "silence")
        self._sweep_alarm.set(min(max(shortest / 10, 0.05), _LONGEST_SWEEP))
