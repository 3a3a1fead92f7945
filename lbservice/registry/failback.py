"""Failback: an operator moves every connection to one server, or under ``spread`` levels the load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lbservice.base.address import Address
from lbservice.base.errors import Refused
from lbservice.base.text import plural, span
from lbservice.registry.events import Kind, Reason
from lbservice.registry.placement import Placement
from lbservice.registry.roster import Roster
from lbservice.registry.server import Server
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
    def __init__(self, roster: Roster, placement: Placement) -> None:
        self._roster = roster
        self._placement = placement
        self._target: Server | None = None

    def plan(self, address: Address | None) -> FailbackPlan:
        """Validates and changes nothing."""
        good = self._placement.good
        if address is not None:
            target = self._roster.find(address)
            if not target.good:
                condition = (
                    "drained" if target.drain else target.state.name if target.listed else "not listed"
                )
                raise Refused(f"{address} is {condition}; failback needs a listed, undrained, healthy server")
        elif good:
            target = min([s for s in good if s.state is ACTIVE] or good, key=self._placement.rank)
        else:
            raise Refused("no server is good, so there is none to fail back to")
        if self._placement.spreads:
            keeps = level_quotas(good)
        else:
            keeps = {server: 0 for server in self._roster.servers.values() if server is not target}
        return FailbackPlan(target, {s: keep for s, keep in keeps.items() if s.connections > keep})

    def start(self, address: Address | None, over: float, now: float, actor: str) -> None:
        roster, plan, active = self._roster, self.plan(address), self._placement.active
        detail = f"closes {plural(plan.closes, 'connection')} " + (f"over {span(over)}" if over else "now")
        roster.record(Kind.FAILBACK, plan.target.address, now, _REASON, detail, actor=actor)
        self._end()
        self._target = plan.target
        for server, keep in plan.keeps.items():
            roster.evict(server, _REASON, now + over, over=over, keep=keep, actor=actor)
        if active and active is not plan.target:
            roster.move(active, Trigger.RELIEVED, now, _REASON, f"to {plan.target.address}")
        roster.move(plan.target, Trigger.CHOSEN, now, _REASON)

    def review(self) -> None:
        if self._target and not self._target.good:
            self._end()

    def _end(self) -> None:
        self._target = None
        for server in self._roster.servers.values():
            server.evictions.pop(_REASON, None)
