"""A roll's drain. A restart follows it with nobody watching, so it has stricter guards."""

from dataclasses import dataclass

from lbservice.operator.changes import DrainChange
from lbservice.operator.guards import Review, check_budget, check_budget_can_be_counted
from lbservice.operator.nodes import Fleet
from lbservice.operator.servers import pool_members, unavailable


@dataclass(frozen=True, slots=True)
class RollDrain(DrainChange):
    leave_busy: bool = True
    # The servers on whose hosts an etcd member is down. They count against the budget, though they serve.
    without_etcd: tuple[str, ...] = ()

    def _check_budget(self, fleet: Fleet, review: Review) -> None:
        members = pool_members(fleet)
        out = {server: "its etcd member is down" for server in self.without_etcd if server in members}
        check_budget(fleet, str(self.server), self.max_unavailable, out | unavailable(fleet), review)
        check_budget_can_be_counted(fleet, review)
