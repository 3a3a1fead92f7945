"""``incidents --fleet`` and ``history --fleet``."""

import gc
import math
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import TypeVar

from lbservice.base.address import Address, parse_address
from lbservice.base.errors import Refused, blaming
from lbservice.base.text import rfc3339
from lbservice.config import values
from lbservice.config.moment import moment
from lbservice.operator.commands.access import followed_fleet, reading, require_reports
from lbservice.operator.coverage import Coverage
from lbservice.operator.incidents import fleet_incidents, incident_document
from lbservice.operator.nodes import names
from lbservice.operator.progress import Standing, progress_of
from lbservice.operator.records import KINDS
from lbservice.terminal.exits import Exit
from lbservice.terminal.output import finish, note, say, table

T = TypeVar("T")


def _period(arguments: Namespace) -> tuple[float, float]:
    with blaming("--since"):
        since = moment(arguments.since) if arguments.since else -math.inf
    with blaming("--until"):
        return since, moment(arguments.until) if arguments.until else math.inf


def _page(
    arguments: Namespace, newest_first: Iterable[T], times: Callable[[T], tuple[float, float]]
) -> tuple[list[T], int | None]:
    """Those that the flags choose, and the id to go on from. An id is a beginning in milliseconds."""
    since, until = _period(arguments)
    with blaming("--before"):
        before = values.integer(0, 10**15)(arguments.before) if arguments.before else math.inf
    chosen = [
        item
        for item in newest_first
        for began, ended in [times(item)]
        if ended >= since and began <= until and round(began * 1000) < before
    ]
    page = chosen[: arguments.limit]
    return page, round(times(page[-1])[0] * 1000) if chosen[arguments.limit :] else None


def _end(older: int | None) -> int:
    if older:
        say(f"There are older ones: --before {older}")
    return Exit.DONE


def incidents(arguments: Namespace) -> int:
    # A large fleet's outages are many thousands of objects, all of which are needed until the exit.
    gc.disable()
    with reading(arguments) as reader:
        fleet = followed_fleet(reader)
    require_reports(fleet)
    coverage = Coverage(fleet)
    if not coverage.reporting:
        raise Refused("no node reports its outages; set fleet = true on the nodes")
    answering = {node.name for node in progress_of(fleet).nodes(Standing.DONE)}
    if silent := [node for node in fleet.nodes if node.name not in answering]:
        note(
            "warning: the list may be incomplete, since these nodes are silent or do not report: "
            f"{names(silent)}"
        )
    # An outage that every node has left out is not listed at all, so only this can tell of it.
    partial = [node for node in coverage.leaving_out(*_period(arguments)) if node.name in answering]
    complete_since = rfc3339(coverage.complete_since)
    if partial:
        note(
            f"warning: before {complete_since[:19]}Z, the list may lack outages that these nodes saw: "
            f"{names(partial)}"
        )
    everything = fleet_incidents(fleet, coverage)
    found, older = _page(arguments, everything, lambda incident: (incident.began, incident.ended))
    if arguments.json:
        answer = {
            "incidents": list(map(incident_document, found)),
            "next": older,
            "unheard": sorted(node.name for node in (*silent, *partial)),
            "complete_since": complete_since,
        }
        return finish(arguments, answer, "")
    for incident in found:
        date = f"{rfc3339(incident.began)[:10]} (UTC)"
        for number, sentence in enumerate(incident.sentences):
            say(f"{' ' * len(date) if number else date}  {sentence}")
    if not found:
        has_period = arguments.since or arguments.until or arguments.before
        say("No node reports an outage" + (" in that period" if has_period else ""))
    return _end(older)


def _names(text: str, wanted: Address) -> bool:
    return text == str(wanted) if wanted.port else text.rpartition(":")[0] == str(wanted).rpartition(":")[0]


def history(arguments: Namespace) -> int:
    with blaming("--kind"):
        kind = arguments.kind and values.choice(*KINDS)(arguments.kind)
    wanted = arguments.server and parse_address(arguments.server, default_port=0)
    with reading(arguments) as reader:
        records = followed_fleet(reader).records
    if records.bad_history:
        note(f"warning: {records.bad_history}")
    entries = [entry for entry in reversed(records.history) if kind in (None, entry.kind)]
    if wanted:
        entries = [entry for entry in entries if _names(entry.server, wanted)]
    found, older = _page(arguments, entries, lambda entry: (entry.stamp / 1000,) * 2)
    events = [
        {
            "id": entry.stamp,
            "time": rfc3339(entry.stamp / 1000),
            "kind": entry.kind,
            "server": entry.server or None,
            "by": entry.by,
            "detail": entry.detail,
        }
        for entry in found
    ]
    if arguments.json:
        return finish(arguments, {"orders": events, "next": older}, "")
    rows = [
        [str(event[key] or "-") for key in ("time", "server", "kind", "by", "detail")] for event in events
    ]
    table([["TIME", "SERVER", "ORDER", "BY", "DETAIL"], *rows]) if rows else say("No such order is on record")
    return _end(older)
