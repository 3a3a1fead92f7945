"""Decides when the wait for an order is over."""

from collections.abc import Callable
from dataclasses import dataclass, field

from lbservice.base.address import Address, parse_address
from lbservice.base.errors import Refused
from lbservice.fleet.orders import DrainOrder, FailbackOrder, ForgetOrder, Order, UndrainOrder
from lbservice.operator.nodes import TIME_TO_ANSWER, Fleet, Node, names
from lbservice.operator.progress import Progress, Standing, progress_of

# Allowances for nodes that do not report: to hear of an order, and to discover and check a server again.
_TO_HEAR = 2.0
_TO_REDISCOVER = 7.0


@dataclass(frozen=True, slots=True)
class Outlook:
    progress: Progress
    # What is still waited for. The order is confirmed when there is nothing.
    obstacles: list[str]
    # Waiting longer cannot help.
    is_hopeless: bool = False
    tolerated: list[Node] = field(default_factory=list)


class Confirmation:
    """``why_not_ready`` asks a server itself, for fleets in which no node can say."""

    def __init__(self, order: Order, why_not_ready: Callable[[Address], str | None]) -> None:
        self._order = order
        self._why_not_ready = why_not_ready
        self._good_since: float | None = None
        self._few_since: float | None = None

    def look(self, fleet: Fleet, waited: float) -> Outlook:
        order = self._order
        if fleet.orders.stamp >= order.stamp:
            _check_it_stands(order, fleet)
        progress = progress_of(fleet, order, until_good=True)
        tolerated = self._tolerated(progress, fleet.tolerated, waited)
        rest = Progress([(n, v) for n, v in progress.verdicts if n.name not in tolerated], True)
        obstacles = rest.lines()
        if fleet.outdated and (fleet.orders.expects_reports or fleet.reporting):
            obstacles.append(f"the reports may be out of date: {fleet.outdated}")
        unheard = rest.nodes(Standing.NOT_REPORTING)
        is_blind = bool(unheard) or not fleet.reporting
        who = f"{names(unheard, 3)} (no report)" if unheard else "any node that does not report"
        if isinstance(order, DrainOrder):
            if is_blind and waited < (order.timeout or 0) + _TO_HEAR:
                obstacles.append(f"waiting until the deadline, since {who} cannot confirm the drain")
        elif isinstance(order, UndrainOrder):
            if obstacles or (obstacles := self._why_not_good(order, fleet)):
                self._good_since = None
            elif is_blind:
                self._good_since = waited if self._good_since is None else self._good_since
                if waited < self._good_since + _TO_REDISCOVER:
                    obstacles.append(f"allowing time for {who} to find {order.server} good")
        elif not obstacles and not fleet.reporting:
            return Outlook(progress, [f"cannot confirm it: {fleet.unreadable or 'no node reports'}"], True)
        if not obstacles and fleet.unreadable and fleet.orders.expects_reports:
            return Outlook(
                progress, [f"cannot confirm it, since the reports cannot be read: {fleet.unreadable}"], True
            )
        return Outlook(progress, obstacles, tolerated=list(tolerated.values()))

    def _tolerated(self, progress: Progress, most: int, waited: float) -> dict[str, Node]:
        """The last few nodes, once they have had time. One that is at work gets until the deadline."""
        late = [(node, verdict) for verdict, nodes in progress.outstanding for node in nodes]
        if len(late) > most:
            self._few_since = None
            return {}
        self._few_since = waited if self._few_since is None else self._few_since
        order, since = self._order, self._few_since
        if any(verdict.standing is Standing.WORKING and not verdict.set_aside for _, verdict in late):
            usual = order.over if isinstance(order, FailbackOrder) else since + _TO_REDISCOVER
            since = max(since, (order.timeout or 0) if isinstance(order, DrainOrder) else usual)
        if waited < since + TIME_TO_ANSWER:
            return {}
        everyone = [*(node for node, _ in late), *progress.nodes(Standing.NOT_REPORTING)]
        return {node.name: node for node in everyone[: most if len(everyone) <= most else len(late)]}

    def _why_not_good(self, order: UndrainOrder, fleet: Fleet) -> list[str]:
        """Nodes that do not list the server are done at once, which alone proves nothing."""
        if any((server := report.server(order.server)) and server.good for _, report in fleet.reporting):
            return []
        if fleet.reporting:
            return [f"no node finds {order.server} good"]
        return [problem] if (problem := self._why_not_ready(parse_address(order.server))) else []


def _check_it_stands(order: Order, fleet: Fleet) -> None:
    if isinstance(order, FailbackOrder):
        if fleet.orders.failback != order:
            raise Refused("another failback took its place while waiting")
    elif isinstance(order, ForgetOrder):
        return
    elif (str(order.server) in fleet.orders.drained) != isinstance(order, DrainOrder):
        undone = "the drain was lifted" if isinstance(order, DrainOrder) else "it was drained again"
        raise Refused(f"{order.server}: {undone} while waiting")
