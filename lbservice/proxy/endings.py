"""The one place where the end of a connection is counted, whether we relay it or the kernel carries it.

Each connection is reported here exactly once. All that is said about connections adds these reports up.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from lbservice.base.address import Address
from lbservice.base.clock import Alarm, Clock
from lbservice.base.endings import ConnectionEnding
from lbservice.proxy.relay import Ending
from lbservice.proxy.tallies import Tallies
from lbservice.registry import ENDED_BY_SERVER, CloseOrder, Kind, Registry, Tally

_DECIDE_EVERY = 0.5
# A server whose checks give no verdict for this long is not blamed.
_LONGEST_DOUBT = 60.0


class Closing(NamedTuple):
    """Why the proxy closes a connection with no order from the registry."""

    ending: ConnectionEnding
    reason: str
    detail: str

    @classmethod
    def for_stop(cls, detail: str) -> "Closing":
        return cls(ConnectionEnding.STOPPED, "stop", detail)

    @classmethod
    def for_silence(cls, detail: str) -> "Closing":
        return cls(ConnectionEnding.FINISHED, "silence", detail)


CLIENT_DEAD = Closing(ConnectionEnding.FINISHED, "dead peer", Ending.CLIENT_DEAD.value)
SERVER_DEAD = Closing(ConnectionEnding.LOST, "dead peer", Ending.SERVER_DEAD.value)
BUG = Closing(ConnectionEnding.LOST, "error", Ending.BUG.value)


class Undecided(NamedTuple):
    """Connections that a server ended within a tenth of a second, the last of them ``at`` that time."""

    server: Address
    from_pod: bool
    at: float
    connections: int


class Endings:
    def __init__(self, clock: Clock, registry: Registry, tallies: Tallies) -> None:
        self._clock, self._registry, self._tallies = clock, registry, tallies
        self._counts: defaultdict[Address | None, Counter[ConnectionEnding]] = defaultdict(Counter)
        self._undecided: dict[tuple[Address, bool, int], Undecided] = {}
        self._alarm = Alarm(clock, self._decide)
        # Most connections end this way, so whoever ends one adds it here, and is spared a call.
        self.finished: defaultdict[Address | None, int] = defaultdict(int)
        # It is given those in batches, by server. The other endings become events.
        self.on_finished: Callable[[Mapping[str, int]], None] = lambda counts: None
        self.refusals_by_reason: Counter[str] = Counter()

    # The ways to end

    def gave_up(self, server: Address | None, reason: str = "", from_pod: bool = False) -> None:
        self._add(ConnectionEnding.GAVE_UP, Tally(Kind.GAVE_UP, server, reason, from_pod=from_pod))

    def refused(self, reason: str, cause: str) -> None:
        self.refusals_by_reason[reason] += 1
        self._add(ConnectionEnding.REFUSED, Tally(Kind.REFUSED, None, reason, cause))

    def closed(self, server: Address | None, why: Closing) -> None:
        self._add(why.ending, Tally(Kind.CLOSED, server, why.reason, why.detail, ending=why.ending))

    def closed_on_order(self, order: CloseOrder, count: int, of_pods: int) -> None:
        ending = self._registry.note_order_done(order, count, self._clock.seconds(), of_pods)
        self._counts[order.server.named][ending] += count

    def lost(self, server: Address, detail: str, from_pod: bool = False) -> None:
        self._add(ConnectionEnding.LOST, Tally(Kind.LOST, server, ENDED_BY_SERVER, detail, from_pod=from_pod))

    def ended_by_server(self, server: Address, from_pod: bool = False) -> None:
        """Servers end connections all the time. One is lost only if its server fails before its next pass."""
        now = self._clock.seconds()
        if self._registry.was_lost(server, now):
            self.lost(server, self._fault_of(server), from_pod)
        else:
            self.await_verdict(Undecided(server, from_pod, now, 1))

    def await_verdict(self, ended: Undecided) -> None:
        key = ended.server, ended.from_pod, int(ended.at * 10)
        if earlier := self._undecided.get(key):
            ended = ended._replace(connections=earlier.connections + ended.connections)
        self._undecided[key] = ended
        self._alarm.set_once(_DECIDE_EVERY)

    def _add(self, ending: ConnectionEnding, tally: Tally) -> None:
        self._counts[tally.server and tally.server.named][ending] += 1
        self._tallies.add(tally)

    def _decide(self, is_final: bool = False) -> None:
        now, lost = self._clock.seconds(), Counter[tuple[Address, bool]]()
        for key, (server, from_pod, at, count) in list(self._undecided.items()):
            verdict = self._registry.was_lost(server, at)
            if verdict is None and (is_final or now > at + _LONGEST_DOUBT):
                verdict = bool(self._fault_of(server))
            if verdict is None:
                continue
            del self._undecided[key]
            if verdict:
                lost[server, from_pod] += count
            else:
                self.finished[server] += count
        for (server, from_pod), count in lost.items():
            self._counts[server.named][ConnectionEnding.LOST] += count
            # They have waited already, so they skip the tallies' second.
            tally = Tally(Kind.LOST, server, ENDED_BY_SERVER, self._fault_of(server), from_pod=from_pod)
            self._registry.note_count(tally, count, now)
        if self._undecided:
            self._alarm.set(_DECIDE_EVERY)

    def _fault_of(self, address: Address) -> str:
        server = self._registry.servers.get(address)
        return server.trouble.detail if server and server.trouble else ""

    # Reading

    @property
    def undecided(self) -> list[Undecided]:
        return list(self._undecided.values())

    def hand_on_finished(self) -> None:
        by_name = Counter[str]()
        for server, count in self.finished.items():
            self._counts[server and server.named][ConnectionEnding.FINISHED] += count
            by_name[str(server or "")] += count
        self.finished.clear()
        self.on_finished(by_name)

    def counts(self) -> defaultdict[Address | None, Counter[ConnectionEnding]]:
        """Since the start, by server as it is listed. None has those of no one server."""
        self.hand_on_finished()
        return self._counts

    # Lifetime

    def keep_only(self, servers: Collection[Address]) -> None:
        for gone in [server for server in self._counts if server and server not in servers]:
            del self._counts[gone]

    def stop(self) -> None:
        self._decide(is_final=True)
        self._alarm.clear()
        self._tallies.report()
        self.hand_on_finished()
