"""The changes that an operator can ask of a fleet: what each would do, and whether it is safe."""

from collections import Counter
from dataclasses import dataclass, field

from lbservice.base.address import Address, parse_address
from lbservice.base.errors import BadInput, NotFound, Refused
from lbservice.base.text import plural, quoted, span
from lbservice.config.settings import PoolSettings
from lbservice.fleet.operator.nodes import Fleet, Node, names
from lbservice.fleet.operator.progress import Standing, progress_of
from lbservice.fleet.orders import DrainOrder, FailbackOrder, UndrainOrder
from lbservice.fleet.report import Report

USUAL_TIMEOUT = PoolSettings("").drain_timeout
# More nodes than this, reconnecting together, are worth a word.
_A_CROWD = 50


@dataclass(slots=True)
class Review:
    """``objections`` stop a change unless it is forced. ``cautions`` do not."""

    effect: str
    objections: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)


def known_servers(fleet: Fleet) -> list[str]:
    return sorted({server.address for _, report in fleet.everyone_reporting for server in report.servers})


def find_server(fleet: Fleet, typed: str) -> Address:
    """As on a node, a host that is unique needs no port."""
    wanted = parse_address(typed, default_port=None if "://" in typed else 0)
    if wanted.port:
        return wanted
    known = {*known_servers(fleet), *fleet.orders.drained, *fleet.api_servers}
    matches = sorted(address for address in map(parse_address, known) if address.host == wanted.host)
    if not matches:
        raise NotFound(f"no node knows a server with the host {wanted.host}; give host:port")
    if len(matches) > 1:
        raise BadInput(f"{quoted(typed)} could be {', '.join(map(str, matches))}; give its port")
    return matches[0]


@dataclass(frozen=True, slots=True)
class Drain:
    server: Address
    timeout: float | None = None
    over: float | None = None
    reason: str = ""

    @property
    def deadline(self) -> float:
        return max(USUAL_TIMEOUT, self.over or 0) if self.timeout is None else self.timeout

    def order(self, stamp: int, by: str) -> DrainOrder:
        return DrainOrder(self.server, self.deadline, self.over, self.reason, by, stamp)

    def review(self, fleet: Fleet) -> Review:
        if self.over and self.over > self.deadline:
            raise BadInput(f"over: {span(self.over)} does not fit in a timeout of {span(self.deadline)}")
        review = Review(self._effect(fleet))
        # Draining it again takes no further server away.
        if str(self.server) not in fleet.orders.drained:
            self._check_reports(fleet, review)
            self._check_endpoints(fleet, review)
        return review

    def _effect(self, fleet: Fleet) -> str:
        when = f"within {span(self.deadline)}" if self.deadline else "now"
        if not fleet.everyone_reporting:
            return f"Every node closes its connections to {self.server} {when}."
        held = [s.connections for _, r in fleet.everyone_reporting if (s := r.server(str(self.server)))]
        if not any(held):
            return f"No node reports a connection to {self.server}, and none will make one."
        nodes = plural(sum(map(bool, held)), "node")
        return f"Closes about {plural(sum(held), 'connection')} on {nodes} {when}."

    def _check_reports(self, fleet: Fleet, review: Review) -> None:
        address, reporting = str(self.server), fleet.everyone_reporting
        if not reporting:
            cause = fleet.unreadable or "no node has a current report"
            review.cautions.append(f"cannot check that every node keeps a good server: {cause}")
            return
        if strangers := [node for node, report in reporting if not report.server(address)]:
            if len(strangers) == len(reporting):
                known = ", ".join(known_servers(fleet)[:20])
                review.objections.append(f"no node knows {address}: {names(strangers, 3)} know only {known}")
            else:
                review.cautions.append(f"{address} is unknown to {names(strangers)}, so nothing moves there")
        gone = fleet.orders.drained | {address}
        if stranded := [
            node
            for node, report in reporting
            if report.server(address) and not any(s.good and s.address not in gone for s in report.servers)
        ]:
            review.objections.append(f"draining {address} would leave no good server to {names(stranded)}")
        if unheard := progress_of(fleet).nodes(Standing.SILENT, Standing.NOT_REPORTING):
            review.cautions.append(
                f"cannot check that nodes with no current report keep a good server: {names(unheard)}"
            )
        if fleet.outdated:
            review.cautions.append(f"the reports may be out of date: {fleet.outdated}")

    def _check_endpoints(self, fleet: Fleet, review: Review) -> None:
        address, known = str(self.server), fleet.api_servers
        if not known:
            cause = fleet.api_servers_error or "the Endpoints list none"
            review.cautions.append(f"cannot check that an API server remains: {cause}")
        elif fleet.orders.drained | {address} >= set(known):
            review.objections.insert(0, "that would drain every API server, so instances would set it aside")
        elif address not in known and not fleet.everyone_reporting:
            review.cautions.append(f"{address} is not among the cluster's API servers: {' '.join(known)}")


@dataclass(frozen=True, slots=True)
class Undrain:
    server: Address

    def order(self, stamp: int, by: str) -> UndrainOrder:
        return UndrainOrder(stamp, str(self.server), by)

    def review(self, fleet: Fleet) -> Review:
        address = str(self.server)
        review = Review(f"Closes nothing. Each node may use {address} again once it holds it to be good.")
        if address not in fleet.orders.drained:
            drained = ", ".join(sorted(fleet.orders.drained)) or "none"
            review.cautions.append(f"{address} was not drained fleet-wide; drains in force: {drained}")
        if failing := [n for n, report in fleet.reporting if (s := report.server(address)) and s.failing]:
            review.cautions.append(f"{address} is failing for {names(failing, 3)}")
        return review


@dataclass(frozen=True, slots=True)
class Failback:
    server: Address | None = None
    over: float = 0.0

    def order(self, stamp: int, by: str) -> FailbackOrder:
        return FailbackOrder(stamp, self.over, self.server and str(self.server), by)

    def review(self, fleet: Fleet) -> Review:
        reporting = fleet.everyone_reporting
        when = f"over {span(self.over)}" if self.over else "now"
        if str(self.server) in fleet.orders.drained:
            raise Refused(f"{self.server} is drained; failback needs a listed, undrained, healthy server")
        if not reporting:
            cause = fleet.unreadable or "no node has a current report"
            effect = f"Each node returns to {self.server or 'its first choice'} {when}."
            return Review(effect, cautions=[f"cannot check which nodes would move: {cause}"])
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
            raise Refused(f"no node holds {self.server or 'any server'} to be good")
        after = ", ".join(f"{count:,} on {address}" for address, count in sorted(shares.items()))
        review = Review(f"Moves {plural(len(moving), 'node')} {when}, which leaves {after}.")
        if stuck:
            review.cautions.append(f"no good server to return to, so these stay as they are: {names(stuck)}")
        if others := progress_of(fleet).nodes(Standing.NOT_REPORTING):
            review.cautions.append(
                f"an older lbservice ignores a failback, and these do not report: {names(others)}"
            )
        if fleet.orders.drained and not self.server:
            review.cautions.append(
                f"no node returns to {', '.join(sorted(fleet.orders.drained))} while it is drained"
            )
        if len(moving) > _A_CROWD and not self.over:
            review.cautions.append("they all reconnect at once, unless the closings are spread")
        return review

    def _target(self, report: Report) -> str | None:
        server = report.server(str(self.server or report.home))
        return server.address if server and server.good else None


Change = Drain | Undrain | Failback
