"""Where a new connection goes, which servers are ACTIVE, and who may join a race for a client.

The order of servers is one list of criteria. It gives the sort, the reason for a choice, and the docs' table.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from enum import Enum, IntFlag, auto
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from lbservice.registry import observe
from lbservice.registry.rules import Policy
from lbservice.registry.state import PINNED, PoolState, Server
from lbservice.registry.states import ACTIVE, FAILED, PREFERRED, STANDBY


class Group(IntFlag):
    GOOD = auto()
    # Neither good nor failing: recovering, unchecked or a standby.
    UNPROVEN = auto()
    # The last resorts: failing, or a standby whose last check failed.
    FAILING = auto()

    @staticmethod
    def of(server: Server) -> "Group":
        return Group.GOOD if server.good else Group.FAILING if server.last_resort else Group.UNPROVEN


class Mode(IntFlag):
    FAILOVER = auto()
    SPREAD = auto()
    # The stampede guard is on, whatever the policy.
    GUARD = auto()


_ALL, _NOT_FAILING = ~Group(0), ~Group.FAILING
_ALWAYS, _SPREADING = ~Mode(0), ~Mode.FAILOVER


class Key(NamedTuple):
    among: Group
    modes: Mode
    # Lower goes first.
    key: Callable[[Server], int]
    in_words: str


class Criterion(Enum):
    """Each breaks the ties of those above it."""

    NOT_FAILING = Key(_ALL, _ALWAYS, lambda s: s.last_resort, "It is not a last resort.")
    GOOD = Key(_NOT_FAILING, _ALWAYS, lambda s: not s.good, "It is good.")
    SLOW = Key(Group.FAILING, _ALWAYS, lambda s: not s.slow, "It answers its checks, though too slowly.")
    LISTED = Key(Group.FAILING, _ALWAYS, lambda s: s.state is not FAILED, "It is listed, and not a standby.")
    STATE = Key(
        Group.UNPROVEN,
        _ALWAYS,
        lambda s: -s.state,
        "Its state is better: RECOVERING, then UNCHECKED, then STANDBY.",
    )
    TRUSTED = Key(Group.GOOD, _ALWAYS, lambda s: s.suspect, "It is not suspect.")
    STEADY = Key(Group.GOOD, _ALWAYS, lambda s: s.setbacks.demotion is not None, "It is not demoted.")
    PINNED = Key(Group.GOOD, ~Mode.GUARD, lambda s: s.preference != PINNED, "A failback chose it.")
    PREFER = Key(_NOT_FAILING, ~Mode.GUARD, lambda s: s.preference, "It is the best match in `prefer`.")
    ACTIVE = Key(Group.GOOD, Mode.FAILOVER, lambda s: s.state is not ACTIVE, "It is ACTIVE.")
    RESTARTED = Key(Group.GOOD, Mode.FAILOVER, lambda s: s.state is not PREFERRED, "It is PREFERRED.")
    IN_USE = Key(Group.UNPROVEN, Mode.FAILOVER, lambda s: -s.connections, "It has the most connections.")
    WAITED = Key(
        Group.GOOD,
        _SPREADING,
        lambda s: s.pool.lineup.must_wait(s),
        "It is not waiting for its turn after dropping a client.",
    )
    LOAD = Key(_NOT_FAILING, _SPREADING, lambda s: s.connections + s.dials, "It has the fewest connections.")
    TURN = Key(_NOT_FAILING, _SPREADING, lambda s: s.last_turn, "It has waited longest for a client.")
    RETRY = Key(Group.FAILING, _ALWAYS, lambda s: s.last_turn, "It was tried longest ago.")
    HASH = Key(_ALL, _ALWAYS, lambda s: s.tiebreak, "It wins by a hash of its address and the node's name.")


# Servers that only these tell apart share the new clients, since each client changes the answer.
SHARING = frozenset({Criterion.WAITED, Criterion.LOAD, Criterion.TURN, Criterion.RETRY})
# A good server that is behind by one of these cannot be ACTIVE. Being suspect once is too brief to count.
LASTING = frozenset({Criterion.STEADY, Criterion.PINNED, Criterion.PREFER})


@cache
def criteria_for(group: Group, mode: Mode) -> dict[Criterion, Callable[[Server], int]]:
    """Those that apply, in order, with their keys."""
    return {c: c.value.key for c in Criterion if group in c.value.among and mode in c.value.modes}


def mode_of(pool: PoolState) -> Mode:
    if pool.guard:
        return Mode.GUARD
    return Mode.SPREAD if pool.rules.policy is Policy.SPREAD else Mode.FAILOVER


def rank(server: Server) -> list[int]:
    """Lower goes first."""
    return [key(server) for key in criteria_for(Group.of(server), mode_of(server.pool)).values()]


def dial_order(pool: PoolState) -> list[Server]:
    return sorted(_dialable(pool), key=rank)


def first_choice(pool: PoolState) -> Server | None:
    """This costs constant time while any server is good."""
    return pool.lineup.first() or min(_dialable(pool), key=rank, default=None)


def _dialable(pool: PoolState) -> list[Server]:
    return [server for server in pool.servers.values() if server.dialable]


class Choice(NamedTuple):
    """The server that the next client is offered to."""

    server: Server
    # That server, and those that share the new clients with it.
    sharing: list[Server]
    # The others, under the criterion that put each behind. The last of those criteria made the choice.
    passed_over: Mapping[Criterion, list[Server]]


def choice(pool: PoolState) -> Choice | None:
    """The first choice, with its reasons."""
    if (first := first_choice(pool)) is None:
        return None
    servers, sharing = _dialable(pool), None
    passed_over: dict[Criterion, list[Server]] = {}
    for criterion in criteria_for(Group.of(first), mode_of(pool)):
        if criterion in SHARING:
            sharing = sharing or servers
        servers, behind = _split(servers, criterion)
        if behind:
            passed_over[criterion] = behind
    return Choice(servers[0], sharing or servers, passed_over)


def _best_by(criteria: Iterable[Criterion], servers: list[Server]) -> list[Server]:
    for criterion in criteria:
        servers, _ = _split(servers, criterion)
    return servers


def _split(servers: list[Server], criterion: Criterion) -> tuple[list[Server], list[Server]]:
    """The best by one criterion, and the rest."""
    if len(servers) < 2:
        return servers, []
    keys = list(map(criterion.value.key, servers))
    lowest = min(keys)
    if lowest == max(keys):
        return servers, []
    keyed = list(zip(servers, keys, strict=True))
    return [s for s, key in keyed if key == lowest], [s for s, key in keyed if key > lowest]


def _front(good: list[Server], mode: Mode) -> list[Server]:
    """The good servers that may be ACTIVE."""
    return _best_by((c for c in criteria_for(Group.GOOD, mode) if c in LASTING), good)


def line_up(pool: PoolState, now: float) -> "Lineup":
    """Decide which servers are ACTIVE, and which take the new clients."""
    good = _good(pool)
    if pool.pinned and not any(s.key.name == pool.pinned and not s.setbacks.demotion for s in good):
        pool.pinned = None
    front = _front(good, mode_of(pool))
    _choose_active(good, front, mode_of(pool), now)
    return Lineup(pool, good, front)


def line_up_as_it_is(pool: PoolState) -> "Lineup":
    """For a state that has just been decoded. This decides nothing."""
    good = _good(pool)
    return Lineup(pool, good, _front(good, mode_of(pool)))


def _good(pool: PoolState) -> list[Server]:
    return [server for server in pool.servers.values() if server.good]


def _choose_active(good: list[Server], front: list[Server], mode: Mode, now: float) -> None:
    """The servers at the front that carry connections are ACTIVE. Under ``failover`` only one is."""
    active = dict.fromkeys(server for server in good if server.state is ACTIVE)
    chosen = [server for server in front if server.connections or server in active]
    if chosen and mode is Mode.FAILOVER:
        chosen = [min(chosen, key=lambda s: (s not in active, rank(s)))]
    staying = set(chosen)
    for server in [server for server in active if server not in staying]:
        behind = demotion.kind if (demotion := server.setbacks.demotion) else "preference"
        observe.relieve(server, now, "policy change" if server in front else behind)
    for server in chosen:
        if server not in active:
            observe.activate(server, now)


class Lineup:
    """What follows from the order of the good servers, worked out once so that a connection need not."""

    __slots__ = ("active", "favourite", "front", "good", "least_loaded", "next_in_line", "spreads")

    def __init__(self, pool: PoolState, good: list[Server], front: list[Server]) -> None:
        mode = mode_of(pool)
        self.spreads = mode is not Mode.FAILOVER
        self.good, self.front = good, front
        sharing = _best_by(takewhile(lambda c: c not in SHARING, criteria_for(Group.GOOD, mode)), good)
        # The servers that take the new clients.
        self.next_in_line = dict.fromkeys(sharing)
        # While a server is good, exactly one of these two is set.
        self.least_loaded = LeastLoaded(pool, sharing) if sharing and self.spreads else None
        self.favourite = sharing[0] if sharing and not self.spreads else None
        # The favourite, if it is ACTIVE already. Opening or closing a connection to it changes only counts.
        self.active = self.favourite if self.favourite and self.favourite.state is ACTIVE else None

    def first(self) -> Server | None:
        return self.least_loaded.first() if self.least_loaded else self.favourite

    def must_wait(self, server: Server) -> bool:
        return self.least_loaded is not None and self.least_loaded.must_wait(server)


class LeastLoaded:
    """Follows the criteria WAITED, LOAD and TURN among many servers, in constant time."""

    def __init__(self, pool: PoolState, servers: Iterable[Server]) -> None:
        self._pool = pool
        self._load: dict[Server, int] = {}
        self._by_load: dict[int, dict[Server, None]] = {}
        for server in sorted(servers, key=lambda server: (server.last_turn, server.tiebreak)):
            self._file(server)
        self._lowest = min(self._by_load, default=0)
        # How many clients have been offered to these servers, and how many had been when each got its last.
        self._offers = pool.next_serial
        self._offers_at_turn = {server: server.last_serial + 1 for server in self._load}
        self._keeping_clients = {server for server in self._load if not server.drops_clients}

    def first(self) -> Server:
        while self._lowest not in self._by_load:
            self._lowest += 1
        server = next(iter(self._by_load[self._lowest]))
        if server.drops_clients and self.must_wait(server):
            in_order = (other for load in sorted(self._by_load) for other in self._by_load[load])
            return next(other for other in in_order if not self.must_wait(other))
        return server

    def must_wait(self, server: Server) -> bool:
        """A server that drops its clients always has the fewest, and would get them all.

        So after each client it waits until the others could have had one each. If all the servers end their
        connections that soon, it is the nature of the traffic, and none waits.
        """
        if not (server.drops_clients and self._keeping_clients and server in self._load):
            return False
        return self._offers - self._offers_at_turn[server] < len(self._load) - 1

    def follow_drops(self, server: Server) -> None:
        if server.drops_clients:
            self._keeping_clients.discard(server)
        elif server in self._load:
            self._keeping_clients.add(server)

    def update(self, server: Server) -> None:
        """The server's load has changed, and it goes behind the others that have the same load."""
        old = self._load.get(server)
        if old is None:
            return
        del self._by_load[old][server]
        if not self._by_load[old]:
            del self._by_load[old]
        server.last_turn = self._pool.turn = self._pool.turn + 1
        load = self._file(server)
        if load > old:
            self._offers = self._offers_at_turn[server] = self._offers + 1
        elif load < self._lowest:
            self._lowest = load

    def _file(self, server: Server) -> int:
        load = self._load[server] = server.connections + server.dials
        self._by_load.setdefault(load, {})[server] = None
        return load


# Races


def may_join_race(candidate: Server, racing: Collection[Server]) -> bool:
    """A server stays out of a race if a connection that it won would be closed at once."""
    for rival in racing:
        if rival.good and (candidate.state is STANDBY or candidate.failing):
            return False
        if candidate.failing and (rival.passing_standby or (rival.slow and not candidate.slow)):
            return False
    return True


def spend_extra_hello(candidate: Server, racing: Collection[Server], now: float) -> bool:
    """Whether the candidate may be sent a ClientHello that the racing servers have not answered.

    There is a budget for that, so that racing handshakes cannot feed an overload of all the servers.
    """
    if _doubt(candidate) < min(map(_doubt, racing)):
        return True
    pool = candidate.pool
    earned = pool.hellos_seen * pool.rules.hellos_per_client
    # A race that is under way may overdraw. Or else, with two servers hung, no client would reach a third.
    if pool.spare_hellos.tokens(now, earned) < (0 if len(racing) > 1 else 1):
        return False
    pool.spare_hellos.take(now, earned=earned)
    pool.hellos_seen = 0
    return True


def _doubt(server: Server) -> int:
    """How strong the signs are that this server, and not the whole pool, is at fault."""
    if not server.dialable or (server.failing and not server.slow):
        return 2
    return int(server.suspect or server.trouble is not None)
