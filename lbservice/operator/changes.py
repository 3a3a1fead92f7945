"""The changes that an operator can ask of a fleet: what each would do, and whether it is safe."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from lbservice.base.address import Address
from lbservice.base.errors import BadInput, NotFound, Refused
from lbservice.base.text import exact_span, plural
from lbservice.config.settings import PoolSettings
from lbservice.fleet.orders import (
    FAILBACK,
    FORGET,
    UNDRAIN,
    DrainOrder,
    FailbackOrder,
    ForgetOrder,
    UndrainOrder,
)
from lbservice.fleet.report import Report
from lbservice.operator.draft import Draft
from lbservice.operator.guards import (
    Review,
    check_budget,
    check_budget_can_be_counted,
    check_endpoints,
    check_reports,
)
from lbservice.operator.nodes import Fleet, Node, names
from lbservice.operator.progress import Standing, deadline_of, progress_of
from lbservice.operator.records import log_of
from lbservice.operator.servers import known_servers, summarize_servers, unavailable

USUAL_TIMEOUT = PoolSettings("").drain_timeout
# More nodes than this, reconnecting together, are worth a word.
_A_CROWD = 50
_MOST_FORGETS = 10


class OverExceedsTimeout(BadInput):
    """Its message leaves the field's name to the command or the form."""


def holders(holds: Iterable[DrainOrder]) -> str:
    return ", ".join(order.holder + (order.reason and f" ({order.reason})") for order in holds)


@dataclass(frozen=True, slots=True)
class DrainChange:
    server: Address
    timeout: float | None = None
    over: float | None = None
    reason: str = ""
    holder: str = ""
    max_unavailable: int | None = None
    forced: bool = False
    leave_busy: bool = False

    @property
    def asked(self) -> float:
        return max(USUAL_TIMEOUT, self.over or 0) if self.timeout is None else self.timeout

    def time_left(self, fleet: Fleet) -> float:
        """Nodes keep the earliest deadline that they have heard."""
        earlier = deadline_of(fleet, self.server)
        return self.asked if earlier is None else min(self.asked, max(math.ceil(earlier - fleet.now), 0))

    def enter(self, draft: Draft, by: str) -> DrainOrder:
        fleet, stamp = draft.fleet, draft.new_stamp()
        holds = fleet.orders.holds_on(self.server).values()
        timeout = min([self.asked, *(order.timeout for order in holds if order.timeout is not None)])
        over = self.over and min(self.over, timeout)
        reason = self.reason or next((order.reason for order in holds if order.holder == self.holder), "")
        deadline = round(1000 * min(fleet.now + self.asked, deadline_of(fleet, self.server) or math.inf))
        order = DrainOrder(
            self.server, timeout, over, reason, by, stamp, self.holder, deadline, self.forced, self.leave_busy
        )
        draft.hold(order)
        draft.log(log_of(order))
        return order

    def review(self, fleet: Fleet) -> Review:
        if self.over and self.over > self.asked:
            raise OverExceedsTimeout(
                f"{exact_span(self.over)} is longer than the deadline, {exact_span(self.asked)}"
            )
        address, review = str(self.server), Review(self._effect(fleet))
        self._check_budget(fleet, review)
        holds = fleet.orders.holds_on(address).values()
        # Draining it again takes no further server away.
        if not holds:
            check_reports(fleet, address, review)
            check_endpoints(fleet, address, review)
        if others := [order for order in holds if order.holder != self.holder]:
            review.cautions.append(f"{address} also has a drain held by {holders(others)}")
        if self.time_left(fleet) < self.asked:
            review.cautions.append(f"{address} is drained already, and keeps its earlier deadline")
        return review

    def _check_budget(self, fleet: Fleet, review: Review) -> None:
        check_budget(fleet, str(self.server), self.max_unavailable, unavailable(fleet), review)
        if self.max_unavailable:
            check_budget_can_be_counted(fleet, review)

    def _effect(self, fleet: Fleet) -> str:
        when = f"within {exact_span(left)}" if (left := self.time_left(fleet)) else "now"
        if not fleet.everyone_reporting:
            return f"Every node closes its connections to {self.server} {when}."
        held = [s.connections for _, r in fleet.everyone_reporting if (s := r.server(str(self.server)))]
        if not any(held):
            return f"No node reports a connection to {self.server}, and none will make one."
        nodes = plural(sum(map(bool, held)), "node")
        return f"Closes about {plural(sum(held), 'connection')} on {nodes} {when}."


@dataclass(frozen=True, slots=True)
class UndrainChange:
    server: Address
    # With none, every holder's drain is lifted.
    holder: str | None = None
    # The person who asks, for whom it is a risk to lift a drain in another name, or a roll's.
    by: str | None = None

    def _lifted(self, fleet: Fleet) -> dict[str, DrainOrder]:
        holds = fleet.orders.holds_on(self.server)
        return {key: order for key, order in holds.items() if self.holder in (None, order.holder)}

    def staying(self, fleet: Fleet) -> list[DrainOrder]:
        lifted = self._lifted(fleet)
        return [order for key, order in fleet.orders.holds_on(self.server).items() if key not in lifted]

    def enter(self, draft: Draft, by: str) -> UndrainOrder | None:
        """None if the server stays drained."""
        lifted, staying = self._lifted(draft.fleet), self.staying(draft.fleet)
        if staying and not lifted:
            return None
        spoilt = draft.spoilt_keys(self.server)
        if spoilt and self.holder is not None and not lifted:
            raise Refused(
                f"the entry for {self.server} cannot be read, so its holder is unknown", "use --all"
            )
        keys = [*lifted, *spoilt] if self.holder is None else list(lifted)
        for key in keys:
            del draft.entries[key]
        is_change = bool(keys)
        # Even with nothing to lift, a new stamp has the nodes say afresh whether the server is good.
        order = UndrainOrder(draft.new_stamp(), str(self.server), by)
        if is_change:
            told = {"lifted the drain held by": lifted.values(), "still held by": staying}
            parts = [f"{what} {', '.join(o.holder for o in some)}" for what, some in told.items() if some]
            draft.log(log_of(order, "; ".join(parts)))
        if is_change and not staying:
            draft.annotate(UNDRAIN, order)
        return None if staying else order

    def review(self, fleet: Fleet) -> Review:
        address, lifted = str(self.server), self._lifted(fleet).values()
        review = Review(f"Closes nothing. Each node may use {address} again once it finds it good.")
        if staying := self.staying(fleet):
            review.effect = f"{address} stays drained, held by {holders(staying)}."
            if not lifted:
                review.cautions.append(f"{self.holder} holds no drain of {address}")
        elif not lifted:
            drained = ", ".join(sorted(fleet.orders.drained)) or "none"
            if fleet.everyone_reporting and not (fleet.orders.problems or _is_known(fleet, address)):
                raise NotFound(f"{address} is not drained, and no node knows it; drains in force: {drained}")
            review.cautions.append(f"{address} was not drained fleet-wide; drains in force: {drained}")
        if others := [order for order in lifted if order.holder != (self.by or self.holder)]:
            review.risks.append(f"this lifts the drain held by {holders(others)}")
        roll = fleet.records.roll
        if self.by and roll and roll.server == address and any(o.holder == roll.holder for o in lifted):
            review.risks.append(f"a roll by {roll.by} may be restarting {address}: {roll.story(fleet.now)}")
        if failing := [n for n, report in fleet.reporting if (s := report.server(address)) and s.failing]:
            review.cautions.append(f"{address} is failing for {names(failing, 3)}")
        return review


def _is_known(fleet: Fleet, address: str) -> bool:
    """A server that is gone counts if an order once named it, so that a script can be run twice."""
    return address in (*known_servers(fleet), *fleet.api_servers, *(e.server for e in fleet.records.history))


@dataclass(frozen=True, slots=True)
class ForgetChange:
    server: Address

    def enter(self, draft: Draft, by: str) -> ForgetOrder:
        order = ForgetOrder(draft.new_stamp(), str(self.server), by)
        draft.annotate(FORGET, [*draft.fleet.orders.forgets, order][-_MOST_FORGETS:])
        draft.log(log_of(order))
        return order

    def review(self, fleet: Fleet) -> Review:
        address = str(self.server)
        if blind := fleet.why_no_reports:
            effect = f"Each node for which {address} is missing forgets it."
            return Review(effect, cautions=[f"cannot check that it is missing: {blind}"])
        if not _is_known(fleet, address):
            raise NotFound(f"no node knows {address}")
        server = next((s for s in summarize_servers(fleet, everyone=True) if s.address == address), None)
        if server and len(server.listing) == len(server.knowing) > 0:
            raise Refused(
                f"{address} is still listed; only a server that discovery has dropped can be forgotten"
            )
        count = len(server.missing) if server else 0
        review = Review(
            f"{address} stops being missing for {plural(count, 'node')}, "
            "and no longer counts against the budget."
        )
        if not count:
            review.effect = (
                f"{address} is missing for no node. If it fails, no node will keep it as a standby."
            )
        if server and server.listing:
            review.cautions.append(f"these nodes still list it, and will keep it: {names(server.listing)}")
        if holds := fleet.orders.holds_on(address):
            review.cautions.append(
                f"it still counts as drained, since a drain is held by {holders(holds.values())}"
            )
        return review


@dataclass(frozen=True, slots=True)
class FailbackChange:
    server: Address | None = None
    over: float = 0.0
    leave_busy: bool = False

    def enter(self, draft: Draft, by: str) -> FailbackOrder:
        order = FailbackOrder(
            draft.new_stamp(), self.over, self.server and str(self.server), by, self.leave_busy
        )
        draft.annotate(FAILBACK, order)
        draft.log(log_of(order))
        return order

    def review(self, fleet: Fleet) -> Review:
        reporting = fleet.everyone_reporting
        when = f"over {exact_span(self.over)}" if self.over else "now"
        if str(self.server) in fleet.orders.drained:
            raise Refused(f"{self.server} is drained; a failback needs a good server")
        if not reporting:
            effect = f"Each node returns to {self.server or 'its first choice'} {when}."
            return Review(effect, cautions=[f"cannot check which nodes would move: {fleet.why_no_reports}"])
        shares: Counter[str] = Counter()
        moving: list[Node] = []
        stuck: list[Node] = []
        for node, report in reporting:
            if (target := self._target(report)) is None:
                stuck.append(node)
                continue
            shares[target] += 1
            if any(server.used and server.address != target for server in report.servers):
                moving.append(node)
        if not shares:
            raise Refused(f"no node finds {self.server or 'any server'} good")
        after = ", ".join(f"{count:,} on {address}" for address, count in sorted(shares.items()))
        review = Review(f"Moves {plural(len(moving), 'node')} {when}, which leaves {after}.")
        if stuck:
            review.cautions.append(
                f"these nodes have no good server to return to, so they stay where they are: {names(stuck)}"
            )
        if others := progress_of(fleet).nodes(Standing.NOT_REPORTING):
            review.cautions.append(f"cannot check that nodes with no report would move: {names(others)}")
        if fleet.orders.drained and not self.server:
            review.cautions.append(
                f"no node returns to {', '.join(sorted(fleet.orders.drained))} while it is drained"
            )
        if (roll := fleet.records.roll) and roll.server and roll.is_running(fleet.now):
            review.risks.append(
                f"a roll by {roll.by} is running, and may restart the servers that nodes move to"
            )
        if len(moving) > _A_CROWD and not self.over:
            review.cautions.append(
                "all their clients will reconnect at once, unless you spread the closings over some time"
            )
        return review

    def _target(self, report: Report) -> str | None:
        server = report.server(str(self.server or report.home))
        return server.address if server and server.good else None


Change = DrainChange | UndrainChange | FailbackChange | ForgetChange
