"""How soon a server is checked, and on what connection."""

from typing import NamedTuple

from lbservice.registry.health import NEVER, Phase
from lbservice.registry.placement import Placement
from lbservice.registry.rules import Rules
from lbservice.registry.server import Server
from lbservice.registry.states import STANDBY

_MOST_AT_ONCE = 3


class CheckNeed(NamedTuple):
    # The time between two checks, in intervals.
    pace: float
    # How many unanswered checks may be under way: all but the first are second opinions.
    at_once: int
    # A connection that was opened before this moment may not be used.
    fresh_since: float
    # A check must have begun since this moment.
    urgent_since: float


def need_of(server: Server, placement: Placement, rules: Rules, news_at: float, now: float) -> CheckNeed:
    """``news_at`` is the pool's latest trouble, or operator's order."""
    health, suspicion = server.health, server.suspicion
    if health.phase is Phase.STUMBLING:
        pace = 0.5
    else:
        pace = rules.rest_pace if _may_rest(server, placement, rules, news_at, now) else 1.0
    to_fall = rules.fall - (health.trouble.failed_checks if health.trouble else 0)
    return CheckNeed(
        pace,
        at_once=1 if server.failing else min(max(to_fall, 1), _MOST_AT_ONCE),
        fresh_since=now if server.suspect else max(health.dial_failed_at, suspicion.doubted_at),
        urgent_since=NEVER if server.failing else suspicion.doubted_at,
    )


def _may_rest(server: Server, placement: Placement, rules: Rules, news_at: float, now: float) -> bool:
    if server.connections or not placement.good or server.is_next or server.suspect:
        return False
    if server.state is STANDBY and not server.is_default:
        return True
    return (
        server.health.phase is Phase.PASSING and now >= max(server.health.since, news_at) + rules.rest_after
    )
