"""Where a new connection goes, and which server is ACTIVE.

Good servers go first, and among them those in *front*: not held down, not losing again and again, and best
by ``prefer``. Only a server in front can be ACTIVE. One that is suspect for the first time keeps its state,
and is passed over until its check has spoken.
"""

from collections.abc import Iterable

from lbservice.base.address import Address
from lbservice.registry.roster import Roster
from lbservice.registry.rules import Policy
from lbservice.registry.server import Server
from lbservice.registry.stampede import StampedeGuard
from lbservice.registry.states import ACTIVE, FAILED, Trigger


class Placement:
    """Choosing among good servers costs constant time."""

    def __init__(self, roster: Roster, guard: StampedeGuard) -> None:
        self._roster = roster
        self._guard = guard
        self.good: list[Server] = []
        self.front: list[Server] = []
        # An operator failed back to this server though ``prefer`` ranks another higher.
        self.pinned: Address | None = None
        # While a server is good, ``failover`` sets the first of these, and ``spread`` the second.
        self.favourite: Server | None = None
        self.least_loaded: LeastLoaded | None = None

    @property
    def spreads(self) -> bool:
        return self._roster.rules.policy is Policy.SPREAD or self._guard.is_on

    @property
    def follows_preference(self) -> bool:
        return self.pinned is None and not self._guard.is_on

    def _tier(self, server: Server) -> tuple[bool, bool, int]:
        if self.follows_preference:
            preference = server.preference
        else:
            preference = self.pinned not in (None, server.address.named)
        return (server.suspicion.keeps_losing, server.setbacks.hold is not None, preference)

    def rank(self, server: Server) -> tuple[int, ...]:
        """Lower goes first."""
        if server.last_resort:
            # They take turns, so that a client that retries does not always meet the same broken one.
            return (2, not server.slow, server.state is not FAILED, server.last_turn, server.tiebreak)
        if self.spreads:
            within = (0, server.drain_set_aside, server.connections + server.dials, 0)
        else:
            within = (-server.state, server.drain_set_aside, len(server.setbacks.falls), -server.connections)
        if server.good:
            return (0, server.suspect, *self._tier(server), *within, server.tiebreak)
        return (1, -server.state, server.preference, *within, server.tiebreak)

    def order(self) -> list[Server]:
        return sorted((s for s in self._roster.servers.values() if s.dialable), key=self.rank)

    def first(self) -> Server | None:
        if self.least_loaded is not None:
            return self.least_loaded.first()
        dialable = (server for server in self._roster.servers.values() if server.dialable)
        return self.favourite or min(dialable, key=self.rank, default=None)

    def home(self) -> Server | None:
        """The good server that this node would choose if it had no past."""
        return min(
            self.good, key=lambda s: (s.suspicion.keeps_losing, s.preference, s.tiebreak), default=None
        )

    def review(self, now: float) -> None:
        """Decide which servers are good, which of those are ACTIVE, and which are next."""
        servers = self._roster.servers.values()
        self.good = [server for server in servers if server.good]
        if not any(s.address.named == self.pinned and not s.suspicion.keeps_losing for s in self.good):
            self.pinned = None
        best = min(map(self._tier, self.good), default=None)
        self.front = [server for server in self.good if self._tier(server) == best]
        self._choose_active(now)

        ranked = sorted(self.good, key=self.rank)
        self.favourite = self.least_loaded = None
        if ranked and self.spreads:
            head = (ranked[0].suspect, self._tier(ranked[0]))
            ranked = [server for server in ranked if (server.suspect, self._tier(server)) == head]
            self.least_loaded = LeastLoaded(ranked)
        elif ranked:
            self.favourite, ranked = ranked[0], ranked[:1]
        for server in servers:
            server.is_next, server.barred = False, self._roster.rules.strict and not server.good
        for server in ranked:
            server.is_next = True

    def _choose_active(self, now: float) -> None:
        chosen = [server for server in self.front if server.state is ACTIVE or server.connections]
        if chosen and not self.spreads:
            chosen = [min(chosen, key=lambda s: (s.state is not ACTIVE, self.rank(s)))]
        staying = set(chosen)
        for server in [s for s in self.good if s.state is ACTIVE and s not in staying]:
            self._roster.move(server, Trigger.RELIEVED, now, self._why_behind(server))
        for server in chosen:
            self._activate(server, now)

    def activate_beside_others(self, server: Server, now: float) -> bool:
        """Whether it could become ACTIVE with no review, which each of hundreds would otherwise cost."""
        return self.spreads and server in self.front and self._activate(server, now)

    def _activate(self, server: Server, now: float) -> bool:
        return self._roster.move(server, Trigger.CHOSEN, now, "successful dial", "it carries traffic")

    def _why_behind(self, server: Server) -> str:
        if server in self.front:
            return "policy change"
        if server.suspicion.keeps_losing:
            return "suspicion"
        return server.setbacks.hold.reason if server.setbacks.hold else "preference"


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
