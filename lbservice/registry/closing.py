"""When connections are closed. Every rule that the registry can apply is here."""

import math
import sys
from collections.abc import Collection

from lbservice.base.outcome import Outcome
from lbservice.base.text import span
from lbservice.registry.events import CloseOrder, Reason
from lbservice.registry.health import Check, Phase, Trouble
from lbservice.registry.placement import Placement
from lbservice.registry.roster import Roster
from lbservice.registry.rules import Rules
from lbservice.registry.server import Server
from lbservice.registry.stampede import StampedeGuard
from lbservice.registry.states import STANDBY

_EVERY_SERIAL = range(sys.maxsize)
_AT_ONCE = {
    Reason.REMOVAL: "it left the list, and drain_timeout is over",
    Reason.DRAIN: "the drain's deadline has come",
    Reason.FORCED_FAILBACK: "ordered at once",
}


def find_refuge(failing: Server, servers: Collection[Server]) -> Server | None:
    """Another server that has been seen working while this one was not."""
    check, trouble = failing.health.last_check, failing.health.trouble
    if check is None or check.ok or trouble is None:
        return None
    refuges = [other for other in servers if _passes_meanwhile(other, trouble, check)]
    if not refuges and not failing.slow:
        refuges = [other for other in servers if _is_only_slow_meanwhile(other, trouble, check)]
    return max(refuges, key=lambda other: other.is_next, default=None)


def _passes_meanwhile(other: Server, trouble: Trouble, failed: Check) -> bool:
    """Each must have been checked since the other's phase began.

    So one refused dial moves nobody, and nor do servers that stumble and recover together.
    """
    health = other.health
    if health.phase is not Phase.PASSING or health.last_check is None:
        return False
    in_turn = health.last_check.began > trouble.since and failed.began > health.since
    return in_turn and (other.good or other.passing_standby)


def _is_only_slow_meanwhile(other: Server, trouble: Trouble, failed: Check) -> bool:
    """The failing server must have had longer than the other took, since all may be slow alike."""
    its = other.health.trouble
    if its is None or (late := its.late_pass) is None or late.began < its.refuted_at or not other.dialable:
        return False
    return (
        late.began > trouble.missing_since and failed.began - trouble.missing_since > late.ended - late.began
    )


def grace(server: Server, rules: Rules, last_byte: float) -> tuple[float, str]:
    """Until when a failing server keeps its connections, and why."""
    trouble, setbacks = server.health.trouble, server.setbacks
    assert trouble is not None
    until, announced_at = setbacks.stretch_began + rules.grace, setbacks.shutdown_announced_at
    if trouble.announced_shutdown and announced_at is not None and trouble.timeouts_in_a_row < rules.fall:
        return announced_at + rules.drain_timeout, "it announced its shutdown"
    if trouble.cause is Outcome.REFUSED:
        return until, "it may be finishing its requests"
    if server.slow:
        return until, "it is slow, but still passes its checks"
    if trouble.cause in (Outcome.TIMEOUT, Outcome.NO_SOURCE):
        return min(until, last_byte + rules.recent_byte), "it still sends to its clients"
    return -math.inf, ""


class Closing:
    """Each rule gives the order that is due for a server now, or else the time at which to ask again."""

    def __init__(self, roster: Roster, placement: Placement, guard: StampedeGuard) -> None:
        self._roster = roster
        self._placement = placement
        self._guard = guard

    def judge(self, server: Server, last_byte: float, now: float) -> CloseOrder | float:
        failure = self._for_failure(server, last_byte, now)
        if isinstance(failure, CloseOrder):
            return failure
        other = self._for_automatic_failback(server) or self._for_deadline(server, now)
        return other if isinstance(other, CloseOrder) else min(failure, other)

    def _for_failure(self, server: Server, last_byte: float, now: float) -> CloseOrder | float:
        rules, trouble, count = self._roster.rules, server.health.trouble, server.connections
        if trouble is None or not server.failing:
            return math.inf
        if rules.strict:
            detail = f"{trouble.detail}, and the pool is strict"
        elif (refuge := find_refuge(server, self._roster.servers.values())) is None:
            return math.inf
        elif now < (until := grace(server, rules, last_byte)[0]):
            return until
        else:
            detail = (
                f"{trouble.detail}, while {refuge.address.label} {'is only slow' if refuge.slow else 'works'}"
            )
            still_answers = (
                now < last_byte + rules.recent_byte or trouble.cause is Outcome.ERROR or server.slow
            )
            if self._guard.is_on and still_answers:
                count = self._next_share(server, trouble, now)
                detail += "; a share at a time, for the stampede guard"
        if not count:
            # Its next check, or its silence, brings more.
            silent_at = last_byte + rules.recent_byte
            return silent_at if silent_at > now else math.inf
        return CloseOrder(server.address, count, _EVERY_SERIAL, Reason.FAILURE, detail, began=trouble.since)

    def _next_share(self, server: Server, trouble: Trouble, now: float) -> int:
        """Nothing, until a check that began after the last share has failed too."""
        check = server.health.last_check
        if check is None or check.began <= trouble.share_closed_at:
            return 0
        setbacks = server.setbacks
        setbacks.share = max(setbacks.share, math.ceil(server.connections / self._roster.rules.guard_shares))
        trouble.share_closed_at = now
        return min(setbacks.share, server.connections)

    def _for_automatic_failback(self, server: Server) -> CloseOrder | None:
        if server.state is not STANDBY:
            return None
        # Clients that a suspect server has just turned away would be turned away again.
        trusted = next((other for other in self._placement.good if not other.suspect), None)
        # Connections from its time in the list wait for the removal rule.
        earlier = server.evictions.get(Reason.REMOVAL)
        count = server.connections - (earlier.remaining if earlier else 0)
        if trusted is None or not count:
            return None
        serials = range(earlier.before if earlier else 0, sys.maxsize)
        return CloseOrder(
            server.address, count, serials, Reason.AUTOMATIC_FAILBACK, f"{trusted.address} is good"
        )

    def _for_deadline(self, server: Server, now: float) -> CloseOrder | float:
        again = math.inf
        for reason, eviction in server.evictions.items():
            if not eviction.surplus or (reason is Reason.REMOVAL and not self._placement.good):
                continue
            if count := eviction.take_due(now):
                detail = f"spread over {span(eviction.over)}" if eviction.over else _AT_ONCE[reason]
                serials = range(eviction.before)
                return CloseOrder(
                    server.address, count, serials, reason, detail, eviction.actor, eviction.began
                )
            again = min(again, eviction.next_due())
        return again
