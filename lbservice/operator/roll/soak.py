"""A roll believes what it sees, and not its command's exit code.

After the command has returned, the server must be well for a whole stretch of time, the soak. That one rule
covers a reboot that comes late, a release that crashes soon after its start, and an etcd member that stays
away.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic, sleep

from lbservice.base.errors import Refused, Unavailable
from lbservice.base.text import exact_span, span
from lbservice.fleet.report import Report
from lbservice.operator.incidents import sightings
from lbservice.operator.nodes import Fleet, names
from lbservice.operator.records import Baseline
from lbservice.operator.roll.hosts import READYZ, Hosts, lack_of
from lbservice.operator.servers import listed_servers
from lbservice.terminal.exits import WaitedTooLong

_LOOK_EVERY = 1.0


@dataclass(frozen=True, slots=True)
class Finding:
    """What one look at a server found."""

    # The server that the command was run for, or the one that has replaced it.
    server: str
    problems: list[str]
    # Seconds since the nodes last saw it fail. A short failure can come and go between two looks.
    failed_ago: float = math.inf


def wait_until_soaked(
    look: Callable[[], Finding], soak: float, limit: float, tell: Callable[[str], None]
) -> str:
    """Returns the server that has soaked. Its last, unbroken stretch must begin within ``limit``."""
    began, well_since, previous = monotonic(), math.inf, None
    while True:
        found = look()
        now = monotonic()
        if previous is None:
            # However short the limit, a server that is well at the first look gets its soak.
            limit = max(limit, now - began)
        if found.problems:
            well_since = math.inf
        elif previous is None or previous.problems or previous.server != found.server:
            well_since = now
        else:
            well_since = max(well_since, now - found.failed_ago)
        if now - well_since >= soak:
            return found.server
        if min(well_since, now) - began > limit:
            problems = "; ".join(found.problems) or "it has failed again"
            raise WaitedTooLong(f"{found.server} had not recovered after {span(now - began)}: {problems}")
        if previous is None or (previous.server, previous.problems) != (found.server, found.problems):
            tell(
                "; ".join(found.problems)
                or f"{found.server} is well, and must stay so for {exact_span(soak)}"
            )
        previous = found
        sleep(_LOOK_EVERY)


def examine(fleet: Fleet, hosts: Hosts, rolled: str, baseline: Baseline) -> Finding:
    """Looks at the server that the command was run for, or at its successor."""
    server = _successor(fleet, rolled, baseline) or rolled
    if fleet.outdated:
        return Finding(server, [f"the reports may be out of date: {fleet.outdated}"])
    lacking = set(baseline.signs)
    if not fleet.reporting:
        lacking.add(READYZ)
    elif server != rolled:
        # This machine may have no way to the new address, and the nodes can speak for it.
        lacking.discard(READYZ)
    try:
        lacking -= hosts.signs(server, lacking)
        if server != rolled:
            # Only the API server may have moved, while etcd stays on the old host.
            lacking -= hosts.signs(rolled, lacking - {READYZ})
    except (Refused, Unavailable) as error:
        return Finding(server, [f"cannot look at the host of {server}: {error}"])
    problems = [*nodes_complaints(fleet, server), *(lack_of(sign, server) for sign in sorted(lacking))]
    return Finding(server, problems, _failed_ago(fleet, server))


def _successor(fleet: Fleet, rolled: str, baseline: Baseline) -> str | None:
    listed = listed_servers(fleet)
    return None if rolled in listed else next((s for s in listed if s not in baseline.servers), None)


def nodes_complaints(fleet: Fleet, server: str) -> list[str]:
    """Why the nodes would not call the server good, were it not drained."""
    groups = defaultdict(list)
    for node, report in fleet.reporting:
        if complaint := _complaint(report, server):
            groups[complaint].append(node)
    if sum(map(len, groups.values())) > min(fleet.tolerated, max(len(fleet.reporting) - 1, 0)):
        return [f"{server} is {complaint} for {names(nodes, 3)}" for complaint, nodes in groups.items()]
    return []


def _complaint(report: Report, server: str) -> str:
    seen = report.server(server)
    if seen is None or not seen.listed:
        # A node with a fixed list that lacks the server has no opinion.
        return "not listed" if report.discovers else ""
    # A node is quick to report that a drained server fails, or has ceased to. Its other states are no news,
    # so the report may say RECOVERING for a minute after the server is good.
    return "failing" if seen.failing else ""


def _failed_ago(fleet: Fleet, server: str) -> float:
    """The latest failure that more nodes saw than are tolerated."""
    ages = sorted(
        min((fleet.now - s.began for s in sightings(node) if s.outage.server == server), default=math.inf)
        for node, _ in fleet.reporting
    )
    return max(ages[fleet.tolerated], 0) if len(ages) > fleet.tolerated else math.inf
