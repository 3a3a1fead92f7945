"""Failback: an operator moves every connection to one server, or under ``spread`` levels the load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lbservice.base.address import Address
from lbservice.base.errors import Refused
from lbservice.base.text import exact_span, plural
from lbservice.registry.blame import Blame
from lbservice.registry.events import Kind, Reason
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
    # Under ``spread`` it levels the load, and favours no server.
    levels: bool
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


class Failbacks:
    def __init__(self, roster: Roster, placement: Placement, blame: Blame, guard: StampedeGuard) -> None:
        self._roster = roster
        self._placement = placement
        self._blame = blame
        self._guard = guard
        # Of the latest, whose closings stop if this server ceases to be good and steady.
        self.target: Server | None = None

    def _preferred(self) -> list[Server]:
        """The good servers that ``prefer`` ranks best, whatever an earlier failback has pinned."""
        places = {server: self._roster.place_in_prefer(server.address) for server in self._placement.good}
        best = min(places.values(), default=0)
        return [server for server, place in places.items() if place == best]

    def plan(self, address: Address | None) -> FailbackPlan:
        """Validates and changes nothing."""
        placement, preferred = self._placement, self._preferred()
        if address is not None:
            target = self._roster.find(address).best
            if not target.good:
                condition = (
                    "drained" if target.drain else target.state.name if target.listed else "not listed"
                )
                raise Refused(f"{address} is {condition}; failback needs a listed, undrained, healthy server")
        elif preferred:
            choices = preferred if self._roster.pinned else placement.front
            target = min(choices, key=lambda s: (s.state is not ACTIVE, placement.rank(s)))
        else:
            raise Refused("no server is good, so there is none to fail back to")
        levels = self._roster.rules.policy is Policy.SPREAD
        if levels:
            keeps = dict.fromkeys(placement.good, 0) | level_quotas(preferred)
        else:
            keeps = {s: 0 for s in self._roster.servers.values() if s.address.named != target.address.named}
        return FailbackPlan(target, levels, {s: keep for s, keep in keeps.items() if s.connections > keep})

    def start(
        self, plan: FailbackPlan, over: float, now: float, actor: str, phase: float, leave_busy: bool
    ) -> None:
        roster, good, target = self._roster, self._placement.good, plan.target
        detail = f"closes {plural(plan.closes, 'connection')} " + (
            f"over {exact_span(over)}" if over else "now"
        )
        roster.record(Kind.FAILBACK, target.address.named, now, _REASON, detail, actor=actor)
        self._end()
        self.target = target if plan.keeps else None
        for server, keep in plan.keeps.items():
            roster.evict(
                server,
                _REASON,
                now,
                now + over,
                over=over,
                keep=keep,
                phase=phase,
                actor=actor,
                leave_busy=leave_busy,
            )

        # The operator knows more than the balancer's own caution does.
        for server in good if plan.levels else [target]:
            self._blame.pardon(server, now, _REASON)
        self._guard.end(now, _REASON)
        roster.pin(None if plan.levels or target in self._preferred() else target.address.named)
        if not plan.levels:
            for other in [server for server in good if server is not target]:
                roster.move(other, Trigger.RELIEVED, now, _REASON, f"to {target.address}")
            roster.move(target, Trigger.CHOSEN, now, _REASON)

    def review(self) -> None:
        if self.target and (not self.target.good or self.target.setbacks.demotion):
            self._end()

    def _end(self) -> None:
        self.target = None
        for server in self._roster.servers.values():
            server.evictions.pop(_REASON, None)
