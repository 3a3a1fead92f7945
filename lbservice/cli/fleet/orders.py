"""``drain``, ``undrain`` and ``failback`` for the whole fleet."""

import math
import time
from argparse import Namespace

from lbservice.base.errors import Refused
from lbservice.base.text import span
from lbservice.cli.client import user_name
from lbservice.cli.exits import WaitedTooLong
from lbservice.cli.fleet.access import reading
from lbservice.cli.output import finish, note
from lbservice.fleet.operator.changes import Change, Drain, Failback, Undrain, find_server
from lbservice.fleet.operator.confirmation import Confirmation
from lbservice.fleet.operator.giving import Given, Objected, give
from lbservice.fleet.operator.nodes import names
from lbservice.fleet.operator.progress import Standing
from lbservice.fleet.operator.reader import FleetReader

# How long a wait lasts without --wait-timeout: past the last closing, and for a server to start.
_MARGIN = 30.0
_WAIT_FOR_GOOD = 300.0
_LOOK_EVERY = 0.2
_TELL_EVERY = 2.0


def drain(arguments: Namespace) -> int:
    with reading(arguments) as reader:
        server = find_server(reader.fleet(), arguments.server)
        change = Drain(server, arguments.timeout, arguments.over, arguments.reason or "")
        given = _give(reader, change, arguments)
        outcome = f"; closings end within {span(change.deadline)}"
        if arguments.wait:
            is_confirmed = _wait(reader, given, arguments, change.deadline + _MARGIN)
            outcome = ", and every ready node has let go" if is_confirmed else ", and its deadline has passed"
        return finish(arguments, given.entries, f"{server} is drained fleet-wide{outcome} ({reader.client})")


def undrain(arguments: Namespace) -> int:
    with reading(arguments) as reader:
        server = find_server(reader.fleet(), arguments.server)
        given = _give(reader, Undrain(server), arguments)
        is_confirmed = arguments.wait and _wait(reader, given, arguments, _WAIT_FOR_GOOD)
        outcome = ", and is good on every ready node that lists it" if is_confirmed else ""
        line = f"{server} is no longer drained fleet-wide{outcome} ({reader.client})"
        return finish(arguments, given.entries, line)


def failback(arguments: Namespace) -> int:
    with reading(arguments) as reader:
        server = find_server(reader.fleet(), arguments.server) if arguments.server else None
        change = Failback(server, arguments.over or 0.0)
        given = _give(reader, change, arguments)
        if arguments.wait:
            _wait(reader, given, arguments, change.over + _MARGIN)
        who = "The nodes that report have failed" if arguments.wait else "The nodes are failing"
        line = f"{who} back to {server or 'their first choices'} ({reader.client})"
        return finish(arguments, {"server": server and str(server), "over": change.over}, line)


def _give(reader: FleetReader, change: Change, arguments: Namespace) -> Given:
    try:
        given = give(reader, change, user_name(), getattr(arguments, "force", False))
    except Objected as objection:
        raise Refused(f"{objection}; use --force ({reader.client})") from None
    for warning in (*given.review.objections, *given.review.cautions):
        note(f"warning: {warning}")
    # The last line names the cluster too, but it may be JSON, or come late or never.
    note(f"Ordered in {reader.client}." if arguments.wait or arguments.json else given.review.effect)
    return given


def _wait(reader: FleetReader, given: Given, arguments: Namespace, usual_limit: float) -> bool:
    """True if every ready node confirmed it, and False if some could only be given time."""
    limit = usual_limit if arguments.wait_timeout is None else arguments.wait_timeout
    confirmation = Confirmation(given.order, reader.client.why_not_ready)
    began, told_at, told = time.monotonic(), -math.inf, ""
    reader.follow()
    while True:
        waited = time.monotonic() - began
        outlook = confirmation.look(reader.fleet(), waited)
        progress = outlook.progress
        tally = [f"Nodes: {progress.tally}"] if progress.verdicts else []
        if not outlook.obstacles:
            break
        if outlook.is_hopeless or waited >= limit:
            raise WaitedTooLong("\n".join([f"gave up after {span(waited)}", *tally, *outlook.obstacles]))
        # Nearly every node is silent for the first second, which is no news.
        line = "; ".join([*tally, *outlook.obstacles[:2]])
        if line != told and waited >= max(told_at, 0) + _TELL_EVERY:
            note(line)
            told_at, told = waited, line
        time.sleep(_LOOK_EVERY)
    for line in tally:
        note(line)
    if not_ready := progress.nodes(Standing.NOT_READY):
        note(f"warning: not waited for, since they are not Ready: {names(not_ready)}")
    return bool(progress.nodes(Standing.DONE)) and not progress.nodes(Standing.NOT_REPORTING)
