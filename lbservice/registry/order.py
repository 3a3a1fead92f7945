"""Where a new connection goes."""

import hashlib
from collections.abc import Iterable

from lbservice.base.address import Address
from lbservice.registry.server import Policy, Server
from lbservice.registry.states import ACTIVE, FAILED, STANDBY


def tiebreak(node: str, address: Address) -> int:
    """Stable on one node, and different on the next, so that a fleet does not pile onto one server."""
    return int.from_bytes(hashlib.sha256(f"{node} {address}".encode()).digest()[:8])


def rank(server: Server, policy: Policy) -> tuple[int, bool, int, int]:
    """Lower goes first."""
    troubled_standby = server.state is STANDBY and server.trouble_since is not None
    if troubled_standby or server.state is FAILED:
        # They take turns, so that a client that retries does not always meet the same broken one.
        return (0 if troubled_standby else -FAILED, False, server.last_turn, server.tiebreak)
    if policy is Policy.SPREAD:
        level = ACTIVE if server.good else server.state
        return (-level, server.drain_set_aside, server.connections + server.dials, server.tiebreak)
    return (-server.state, server.drain_set_aside, -server.connections, server.tiebreak)


def dial_order(servers: Iterable[Server], policy: Policy) -> list[Server]:
    return sorted((s for s in servers if s.dialable), key=lambda s: rank(s, policy))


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
