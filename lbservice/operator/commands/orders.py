"""``drain``, ``undrain``, ``failback`` and ``forget`` for the whole fleet."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from lbservice.base.address import Address
from lbservice.base.errors import BadInput, Refused
from lbservice.base.text import exact_span
from lbservice.operator.changes import (
    Change,
    DrainChange,
    FailbackChange,
    ForgetChange,
    OverExceedsTimeout,
    UndrainChange,
    holders,
)
from lbservice.operator.commands.access import command_line, operator_name, reading
from lbservice.operator.commands.waiting import Waited, wait_for_nodes
from lbservice.operator.giving import Given, Objected, edit, enter, unless_objected
from lbservice.operator.guards import OverBudget, Review, check_budget
from lbservice.operator.nodes import Fleet
from lbservice.operator.progress import named
from lbservice.operator.reader import FleetReader
from lbservice.operator.servers import find_server, unavailable
from lbservice.operator.summary import left_to_the_server, pods_protection
from lbservice.terminal.exits import WaitedTooLong
from lbservice.terminal.output import finish, note


def drain(arguments: Namespace) -> int:
    with reading(arguments) as reader:
        server = find_server(reader.fleet(), arguments.server)
        timing, holder = (arguments.timeout, arguments.over), arguments.holder or operator_name()
        change = DrainChange(
            server, *timing, arguments.reason or "", holder, arguments.max_unavailable, arguments.force
        )
        left, given = change.time_left(reader.fleet()), _give(reader, change, arguments)
        note(pods_protection(given.before))
        if arguments.dry_run:
            return _rehearsed(reader, given, arguments, f"drain {server}")
        line = f"{server} is drained fleet-wide; its connections will be closed within {exact_span(left)}"
        if arguments.wait:
            lift = command_line(arguments, "undrain", str(server), f"--holder={change.holder}")
            it_stays = f"The drain stays. To lift it: {lift}"
            line = drained_line(server, _wait(reader, given, arguments, it_stays))
            if problem := _budget_spent_meanwhile(reader.fleet(), change):
                raise Refused(f"do not stop {server} now, since {problem} ({reader.client})\n{it_stays}")
        return finish(arguments, given.entries, f"{line} ({reader.client})")


def _budget_spent_meanwhile(fleet: Fleet, change: DrainChange) -> str:
    """A script stops the server once the wait succeeds, and another may have failed during the wait."""
    found = Review("")
    try:
        check_budget(fleet, str(change.server), change.max_unavailable, unavailable(fleet), found)
    except OverBudget as refusal:
        return str(refusal)
    return "" if change.forced else "; ".join(found.objections)


def drained_line(server: Address, waited: Waited) -> str:
    who = "the nodes that were waited for have" if waited.left_some_out else "every ready node has"
    outcome = f"{who} let go" if waited.is_confirmed else "its deadline has passed"
    if waited.left_some_out and not waited.is_confirmed:
        outcome = "the wait is over"
    doubts = f", but {named(waited.doubts)} may still be connected" if waited.doubts else ""
    left = f", except for {left_to_the_server(waited.left_busy)}" if waited.left_busy else ""
    return f"{server} is drained fleet-wide, and {outcome}{left}{doubts}"


def undrain(arguments: Namespace) -> int:
    with reading(arguments) as reader:
        server = find_server(reader.fleet(), arguments.server)
        holder = None if arguments.all else arguments.holder or operator_name()
        # A job that names its holder lifts its own drain, whichever user it runs as.
        change = UndrainChange(server, holder, by=arguments.holder or operator_name())
        given = _give(reader, change, arguments)
        if given.order is None:
            line = f"{server} stays drained fleet-wide, held by {holders(change.staying(given.before))}"
            note("To lift a drain that someone else holds, give --holder NAME or --all.")
            if arguments.wait:
                raise Refused(f"{line}, so there is nothing to wait for ({reader.client})")
        else:
            line = f"{server} is no longer drained fleet-wide"
        if arguments.dry_run:
            return _rehearsed(reader, given, arguments, f"undrain {server}")
        if (
            arguments.wait
            and (waited := _wait(reader, given, arguments, "The drain stays lifted.")).is_confirmed
        ):
            who = (
                "every node that was waited for" if waited.left_some_out else "every ready node that lists it"
            )
            line += f", and is good on {who}"
        return finish(arguments, given.entries, f"{line} ({reader.client})")


def failback(arguments: Namespace) -> int:
    with reading(arguments) as reader:
        server = find_server(reader.fleet(), arguments.server) if arguments.server else None
        change, target = FailbackChange(server, arguments.over or 0.0), server or "their first choices"
        given = _give(reader, change, arguments)
        if arguments.dry_run:
            return _rehearsed(reader, given, arguments, f"fail the nodes back to {target}")
        who = "The nodes are failing"
        if arguments.wait:
            left_some_out = _wait(reader, given, arguments, "The failback goes on.").left_some_out
            who = f"The nodes that {'were waited for' if left_some_out else 'report'} have failed"
        line = f"{who} back to {target} ({reader.client})"
        return finish(arguments, {"server": server and str(server), "over": change.over}, line)


def forget(arguments: Namespace) -> int:
    with reading(arguments) as reader:
        server = find_server(reader.fleet(), arguments.server)
        given = _give(reader, ForgetChange(server), arguments)
        if arguments.dry_run:
            return _rehearsed(reader, given, arguments, f"have every node forget {server}")
        if arguments.wait:
            _wait(reader, given, arguments, "The order stays.")
        who = (
            "The nodes that were waited for have forgotten" if arguments.wait else "The nodes are forgetting"
        )
        return finish(arguments, {"server": str(server)}, f"{who} {server} ({reader.client})")


@contextmanager
def naming_flags(reader: FleetReader) -> Iterator[None]:
    """Puts a refusal in the command's own terms."""
    try:
        yield
    except Objected as objection:
        raise Refused(f"{objection}; use --force ({reader.client})") from None
    except OverBudget as refusal:
        raise Refused(f"--max-unavailable: {refusal} ({reader.client})") from None
    except OverExceedsTimeout as error:
        raise BadInput(f"--over: {error}") from None


def warn_of(given: Given) -> None:
    for warning in given.review.warnings:
        note(f"warning: {warning}")


def _give(reader: FleetReader, change: Change, arguments: Namespace) -> Given:
    accepts, dry_run = unless_objected(getattr(arguments, "force", False)), arguments.dry_run
    with naming_flags(reader):
        given = edit(reader, lambda draft: enter(draft, change, operator_name(), accepts), dry_run)
    warn_of(given)
    # The last line names the cluster too, but it may be JSON, or come late or never.
    if not dry_run and (arguments.wait or arguments.json):
        note(f"Ordered in {reader.client}.")
    if not dry_run and not arguments.wait and (given.order or arguments.json):
        note(given.review.effect)
    return given


def _rehearsed(reader: FleetReader, given: Given, arguments: Namespace, what: str) -> int:
    answer = {"dry_run": True, "summary": given.review.effect, "warnings": given.review.warnings}
    return finish(
        arguments, answer, f"Would {what} in {reader.client}. {given.review.effect} Nothing was changed."
    )


def _wait(reader: FleetReader, given: Given, arguments: Namespace, if_cut_short: str) -> Waited:
    assert given.order is not None
    try:
        return wait_for_nodes(reader, given.order, arguments)
    except KeyboardInterrupt:
        note(f"Interrupted. {if_cut_short}")
        raise
    except WaitedTooLong as error:
        raise WaitedTooLong(f"{error}\n{if_cut_short}") from None
