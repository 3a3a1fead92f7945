"""Where a new connection goes, and which server is ACTIVE."""

from collections.abc import Iterable

from lbservice.registry.roster import Roster
from lbservice.registry.rules import Policy
from lbservice.registry.server import Server
from lbservice.registry.states import ACTIVE, FAILED, STANDBY, Trigger


class Placement:
    """Choosing the ACTIVE server, or under ``spread`` any good one, costs constant time."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.good: list[Server] = []
        # At most one of these two is set, by ``failover`` and by ``spread``.
        self.active: Server | None = None
        self.least_loaded: LeastLoaded | None = None

    @property
    def spreads(self) -> bool:
        return self._roster.rules.policy is Policy.SPREAD

    def rank(self, server: Server) -> tuple[int, bool, int, int]:
        """Lower goes first."""
        if server.last_resort:
            # They take turns, so that a client that retries does not always meet the same broken one.
            return (-FAILED if server.state is FAILED else 0, False, server.last_turn, server.tiebreak)
        if self.spreads:
            level = ACTIVE if server.good else server.state
            return (-level, server.drain_set_aside, server.connections + server.dials, server.tiebreak)
        return (-server.state, server.drain_set_aside, -server.connections, server.tiebreak)

    def order(self) -> list[Server]:
        return sorted((s for s in self._roster.servers.values() if s.dialable), key=self.rank)

    def first(self) -> Server | None:
        if self.least_loaded is not None:
            return self.least_loaded.first()
        dialable = (server for server in self._roster.servers.values() if server.dialable)
        return self.active or min(dialable, key=self.rank, default=None)

    def review(self, now: float) -> None:
        """Decide which servers are good, and which of those are ACTIVE."""
        self.good = [server for server in self._roster.servers.values() if server.good]
        ranked = sorted(self.good, key=self.rank)
        chosen = [server for server in ranked if server.state is ACTIVE or server.connections]
        self.active = self.least_loaded = None
        if self.spreads and ranked:
            self.least_loaded = LeastLoaded(ranked)
        elif chosen:
            self.active = chosen[0]
            for other in chosen[1:]:
                self._roster.move(other, Trigger.RELIEVED, now, "policy change")
            del chosen[1:]
        for server in chosen:
            self._roster.move(server, Trigger.CHOSEN, now, "successful dial", "it carries traffic")


def may_join_race(candidate: Server, racing: Iterable[Server]) -> bool:
    """A server stays out of a race if its win would be closed at once."""
    for rival in racing:
        if rival.good and (candidate.state is STANDBY or candidate.failing):
            return False
        if rival.passing_standby and candidate.failing:
            return False
    return True


class LeastLoaded:
    """Names the least loaded of many servers in constant time. Equals take turns."""

    def __init__(self, servers: Iterable[Server]) -> None:
        self._load: dict[Server, int] = {}
        self._by_load: dict[int, dict[Server, None]] = {}
        for server in servers:
            self._file(server)
        self._lowest = min(self._by_load, default=0)

    def first(self) -> Server:
        while self._lowest not in self._by_load:
            self._lowest += 1
        return next(iter(self._by_load[self._lowest]))

    def update(self, server: Server) -> None:
        old = self._load.get(server)
        if old is None:
            return
        del self._by_load[old][server]
        if not self._by_load[old]:
            del self._by_load[old]
        self._lowest = min(self._lowest, self._file(server))

    def _file(self, server: Server) -> int:
        load = self._load[server] = server.connections + server.dials
        self._by_load.setdefault(load, {})[server] = None
        return load
