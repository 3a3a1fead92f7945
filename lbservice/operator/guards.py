"""Whether a server can be spared."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from lbservice.base.errors import Refused
from lbservice.base.text import plural
from lbservice.operator.nodes import Fleet, names
from lbservice.operator.progress import Standing, progress_of
from lbservice.operator.servers import known_servers, pool_members, summarize_servers


class OverBudget(Refused):
    """A change would exceed a budget that the operator set. Force does not override that."""


@dataclass(slots=True)
class Review:
    """``objections`` stop a change unless it is forced. ``risks`` stop it only on the page, until ticked."""

    effect: str
    objections: list[str] = field(default_factory=list)
    risks: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        return [*self.objections, *self.risks, *self.cautions]

    @property
    def consent(self) -> str:
        """Names exactly what a tick agrees to. Empty if none is needed."""
        agreed = [*self.objections, *self.risks]
        return f"{zlib.crc32(repr(agreed).encode()):08x}" if agreed else ""


def usual_budget(fleet: Fleet) -> int:
    """As many servers as a quorum can spare: one of three, two of five, and never less than one."""
    return max((len(pool_members(fleet)) - 1) // 2, 1)


def check_budget(
    fleet: Fleet, address: str, most: int | None, out: Mapping[str, str], review: Review
) -> None:
    """``out`` has the servers that are unavailable, and why. Force overrides only the usual budget."""
    others = {other: why for other, why in out.items() if other != address}
    count, budget = len(others) + 1, most or usual_budget(fleet)
    story = f"{plural(count, 'server')} would be unavailable: "
    story += ", ".join([address, *(f"{other} ({why})" for other, why in others.items())])
    if count > budget and most:
        raise OverBudget(f"the budget is {most}, and {story}")
    if count > budget:
        review.objections.append(f"the budget is {budget}, and {story}; stacked etcd may lose its quorum")
    elif others and not most:
        review.cautions.append(story)


def check_budget_can_be_counted(fleet: Fleet, review: Review) -> None:
    if blind := fleet.outdated or fleet.why_no_reports:
        review.objections.append(f"cannot count failing or missing servers for the budget: {blind}")


def check_reports(fleet: Fleet, address: str, review: Review) -> None:
    reporting = fleet.everyone_reporting
    if not reporting:
        review.cautions.append(f"cannot check that every node keeps a good server: {fleet.why_no_reports}")
        return
    if strangers := [node for node, report in reporting if not report.server(address)]:
        if len(strangers) == len(reporting):
            known = ", ".join(known_servers(fleet)[:20])
            review.objections.append(f"no node knows {address}: {names(strangers, 3)} know only {known}")
        else:
            review.cautions.append(
                f"{address} is unknown to {names(strangers)}, so the drain changes nothing there"
            )
    gone = fleet.orders.drained | {address}
    if stranded := [
        node
        for node, report in reporting
        if report.server(address) and not any(s.good and s.address not in gone for s in report.servers)
    ]:
        problem = f"draining {address} would leave {names(stranded)} with no good server"
        if len(stranded) > fleet.tolerated:
            review.objections.append(problem)
        else:
            review.cautions.append(f"tolerated: {problem}")
    for server in summarize_servers(fleet):
        if server.trouble and not (server.is_out or server.only_node or server.address in gone):
            review.cautions.append(f"{server.address} {server.trouble}")
    if unheard := progress_of(fleet).nodes(Standing.SILENT, Standing.NOT_REPORTING):
        review.cautions.append(
            f"cannot check that nodes with no current report keep a good server: {names(unheard)}"
        )
    if fleet.outdated:
        review.cautions.append(f"the reports may be out of date: {fleet.outdated}")


def check_endpoints(fleet: Fleet, address: str, review: Review) -> None:
    known = fleet.api_servers
    if not known:
        cause = fleet.api_servers_error or "the Endpoints list none"
        review.cautions.append(f"cannot check that an API server remains: {cause}")
    elif fleet.orders.drained | {address} >= set(known):
        review.objections.insert(
            0, "that would drain every API server, so the nodes would set the drain aside"
        )
    elif address not in known and not fleet.everyone_reporting:
        review.cautions.append(f"{address} is not among the cluster's API servers: {' '.join(known)}")
