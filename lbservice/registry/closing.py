"""When connections are closed. Every rule that the registry can apply is here."""

import math
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from lbservice.base.address import Address
from lbservice.base.outcome import Outcome
from lbservice.base.text import span
from lbservice.registry.events import CloseOrder, Reason
from lbservice.registry.server import Rules, Server
from lbservice.registry.states import STANDBY

SHORT_GRACE = 10.0
RECENT_BYTE = 3.0
_EVERY_SERIAL = range(sys.maxsize)


@dataclass(frozen=True, slots=True)
class Situation:
    now: float
    rules: Rules
    servers: Collection[Server]
    good: Sequence[Server]
    last_byte: Callable[[Address], float]


def find_refuge(failing: Server, servers: Collection[Server]) -> Server | None:
    """Another server that has been seen working while this one was not.

    The two orderings keep one refused dial, or servers that stumble and recover together, from moving anyone.
    """
    check, trouble_since = failing.last_check, failing.trouble_since
    if check is None or check.ok or trouble_since is None:
        return None
    for other in servers:
        if (
            other.risen_at is not None
            and other.risen_at < check.began
            and other.last_check is not None
            and other.last_check.began > trouble_since
            and (other.good or other.passing_standby)
        ):
            return other
    return None


def grace(server: Server, rules: Rules, last_byte: float) -> tuple[float, str]:
    """Until when a failing server keeps its connections, and why."""
    assert server.failing_since is not None
    if server.announced_at is not None and server.timeouts < rules.fall:
        return server.announced_at + rules.drain_timeout, "it announced its shutdown"
    if server.cause is Outcome.REFUSED:
        return server.failing_since + SHORT_GRACE, "it may be finishing its requests"
    if server.cause is Outcome.TIMEOUT:
        return min(server.failing_since + SHORT_GRACE, last_byte + RECENT_BYTE), "it is slow, but still sends"
    return -math.inf, ""


def judge(server: Server, situation: Situation) -> CloseOrder | float:
    """The order that is due for this server now, or else the time at which to ask again."""
    now, good = situation.now, situation.good
    again = math.inf

    if server.failing and (refuge := find_refuge(server, situation.servers)):
        again, _ = grace(server, situation.rules, situation.last_byte(server.address))
        if now >= again:
            detail = f"{server.cause_detail}, while {refuge.address} works"
            return CloseOrder(server.address, server.connections, _EVERY_SERIAL, Reason.FAILURE, detail)

    if server.state is STANDBY and good:
        # Connections from its time in the list wait for the removal rule.
        earlier = server.evictions.get(Reason.REMOVAL)
        if count := server.connections - (earlier.remaining if earlier else 0):
            serials = range(earlier.before if earlier else 0, sys.maxsize)
            detail = f"{good[0].address} is good"
            return CloseOrder(server.address, count, serials, Reason.AUTOMATIC_FAILBACK, detail)

    for reason, eviction in server.evictions.items():
        if not eviction.surplus or (reason is Reason.REMOVAL and not good):
            continue
        if count := eviction.take_due(now):
            detail = f"spread over {span(eviction.over)}" if eviction.over else _AT_ONCE[reason]
            return CloseOrder(server.address, count, range(eviction.before), reason, detail, eviction.actor)
        again = min(again, eviction.next_due())
    return again


_AT_ONCE = {
    Reason.REMOVAL: "it left the list, and drain_timeout is over",
    Reason.DRAIN: "the drain's deadline has come",
    Reason.FORCED_FAILBACK: "ordered at once",
}


def level_quotas(good: Sequence[Server]) -> dict[Server, int]:
    """How many connections each server keeps, so that closing the fewest makes them level."""
    share, extra = divmod(sum(s.connections for s in good), len(good))
    fullest_first = sorted(good, key=lambda s: -s.connections)
    return {server: share + (place < extra) for place, server in enumerate(fullest_first)}
