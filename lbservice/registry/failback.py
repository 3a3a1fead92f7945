"""Failback: an operator moves every connection to one server, or under ``spread`` levels the load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lbservice.base.address import Address
from lbservice.base.errors import Refused
from lbservice.base.text import plural, span
from lbservice.registry.events import Kind, Reason
from lbservice.registry.evidence import Evidence
from lbservice.registry.placement import Placement
from lbservice.registry.roster import Roster
from lbservice.registry.rules import Policy
from lbservice.registry.server import Server
from lbservice.registry.stampede import StampedeGuard
from lbservice.registry.states import ACTIVE, Trigger

_REASON = Reason.FORCED_FAILBACK


@dataclass(frozen=True, slots=True)
class FailbackPlan:
    target: Server
    # The servers that lose connections, and how many each keeps.
    keeps: Mapping[Server, int]

    @property
    def closes(self) -> int:
        return sum(server.connections - keep for server, keep in self.keeps.items())


def level_quotas(servers: Sequence[Server]) -> dict[Server, int]:
    """How many connections each server keeps, so that closing the fewest makes them level."""
    share, extra = divmod(sum(s.connections for s in servers), len(servers))
    fullest_first = sorted(servers, key=lambda s: -s.connections)
    return {server: share + (place < extra) for place, server in enumerate(fullest_first)}


class Failback:
    def __init__(
        self, roster: Roster, placement: Placement, evidence: Evidence, guard: StampedeGuard
    ) -> None:
        self._roster = roster
        self._placement = placement
        self._evidence = evidence
        self._guard = guard
        self.target: Server | None = None

    def plan(self, address: Address | None) -> FailbackPlan:
        """Validates and changes nothing."""
        good = self._placement.good
        if address is not None:
            target = self._roster.find(address).best
            if not target.good:
                condition = (
                    "drained" if target.drain else target.state.name if target.listed else "not listed"
                )
                raise Refused(f"{address} is {condition}; failback needs a listed, undrained, healthy server")
        elif good:
            # With no server named, an earlier failback's choice gives way to ``prefer``.
            best = min(server.preference for server in good)
            choices = (
                [s for s in good if s.preference == best] if self._placement.pinned else self._placement.front
            )
            target = min(choices, key=lambda s: (s.state is not ACTIVE, self._placement.rank(s)))
        else:
            raise Refused("no server is good, so there is none to fail back to")
        if self._roster.rules.policy is Policy.SPREAD:
            best = min(server.preference for server in good)
            keeps = dict.fromkeys(good, 0) | level_quotas([s for s in good if s.preference == best])
        else:
            keeps = {s: 0 for s in self._roster.servers.values() if s.address.named != target.address.named}
        return FailbackPlan(target, {s: keep for s, keep in keeps.items() if s.connections > keep})

    def start(self, address: Address | None, over: float, now: float, actor: str, phase: float) -> None:
        roster, placement, plan = self._roster, self._placement, self.plan(address)
        target, levels = plan.target, roster.rules.policy is Policy.SPREAD
        detail = f"closes {plural(plan.closes, 'connection')} " + (f"over {span(over)}" if over else "now")
        roster.record(Kind.FAILBACK, target.address.named, now, _REASON, detail, actor=actor)
        self._end()
        self.target = target
        for server, keep in plan.keeps.items():
            roster.evict(server, _REASON, now, now + over, over=over, keep=keep, phase=phase, actor=actor)

        # The operator knows more than the balancer's own caution does.
        for server in placement.good if levels else [target]:
            self._evidence.lift_hold(server, now, _REASON)
            self._evidence.clear_suspicion(server, now, _REASON)
        if not levels:
            self._guard.end(now, _REASON)
            outranked = any(server.preference < target.preference for server in placement.good)
            placement.pinned = target.address.named if outranked else None
            for other in [server for server in placement.good if server is not target]:
                roster.move(other, Trigger.RELIEVED, now, _REASON, f"to {target.address}")
            roster.move(target, Trigger.CHOSEN, now, _REASON)
        elif target.preference == min(server.preference for server in placement.good):
            roster.move(target, Trigger.CHOSEN, now, _REASON)

    def review(self) -> None:
        if self.target and (not self.target.good or self.target.suspicion.keeps_losing):
            self._end()

    def _end(self) -> None:
        self.target = None
        for server in self._roster.servers.values():
            server.evictions.pop(_REASON, None)
