"""When connections are closed. Every rule that the registry can apply is here."""

import math
import sys
from collections.abc import Collection, Sequence

from lbservice.base.outcome import Outcome
from lbservice.base.text import span
from lbservice.registry.events import CloseOrder, Reason
from lbservice.registry.health import Phase
from lbservice.registry.roster import Roster
from lbservice.registry.rules import Rules
from lbservice.registry.server import Server
from lbservice.registry.states import STANDBY

_EVERY_SERIAL = range(sys.maxsize)


def find_refuge(failing: Server, servers: Collection[Server]) -> Server | None:
    """Another server that has been seen working while this one was not.

    Each must have been checked since the other's phase began. So one refused dial moves nobody, and nor do
    servers that stumble and recover together.
    """
    check, trouble = failing.health.last_check, failing.health.trouble
    if check is None or check.ok or trouble is None:
        return None
    for other in servers:
        health = other.health
        passing = health.phase is Phase.PASSING and (other.good or other.passing_standby)
        if (
            passing
            and health.last_check
            and health.last_check.began > trouble.since
            and check.began > health.since
        ):
            return other
    return None


def grace(server: Server, rules: Rules, last_byte: float) -> tuple[float, str]:
    """Until when a failing server keeps its connections, and why."""
    trouble, until = server.health.trouble, server.health.since + rules.grace
    assert trouble is not None
    if trouble.shutdown_announced_at is not None and trouble.timeouts_in_a_row < rules.fall:
        return trouble.shutdown_announced_at + rules.drain_timeout, "it announced its shutdown"
    if trouble.cause is Outcome.REFUSED:
        return until, "it may be finishing its requests"
    if trouble.cause is Outcome.TIMEOUT:
        return min(until, last_byte + rules.recent_byte), "it is slow, but still sends"
    return -math.inf, ""


def judge(
    server: Server, roster: Roster, good: Sequence[Server], last_byte: float, now: float
) -> CloseOrder | float:
    """The order that is due for this server now, or else the time at which to ask again."""
    again = math.inf

    trouble = server.health.trouble
    if trouble and server.failing and (refuge := find_refuge(server, roster.servers.values())):
        again, _ = grace(server, roster.rules, last_byte)
        if now >= again:
            detail = f"{trouble.detail}, while {refuge.address} works"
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
