"""``status --fleet``."""

from argparse import Namespace

from lbservice.base.text import plural
from lbservice.fleet.orders import DrainOrder
from lbservice.operator import summary
from lbservice.operator.commands.access import followed_fleet, reading, require_reports
from lbservice.operator.document import fleet_document
from lbservice.operator.nodes import Fleet, names
from lbservice.operator.progress import countdown, current_orders, progress_of, story_of, title_of
from lbservice.operator.servers import ServerSummary, summarize_servers
from lbservice.terminal.exits import Exit
from lbservice.terminal.output import finish, say, table

_MOST_OUTLIERS = 30


def status(arguments: Namespace) -> int:
    with reading(arguments) as reader:
        fleet, place = followed_fleet(reader), str(reader.client)
    if fleet.unreadable and not arguments.json:
        _show_orders(fleet)
    require_reports(fleet)
    servers = summarize_servers(fleet)
    condition = summary.condition(fleet, servers)
    if arguments.json:
        finish(arguments, fleet_document(fleet, reader.client.context), "")
    else:
        say(f"The fleet in {place}: {condition.status.upper()}")
        say(f"  {' '.join(condition.sentences)}")
        _show(fleet, servers)
    return Exit.FAILED if getattr(arguments, "check", False) and condition.status != "ok" else Exit.DONE


def _show_orders(fleet: Fleet) -> None:
    if not fleet.orders.drains:
        say("  No drain is in force.")
    if roll := fleet.records.roll:
        say(f"  Roll by {roll.by}: {roll.story(fleet.now)}")
    for order in current_orders(fleet):
        if isinstance(order, DrainOrder):
            say(f"  {title_of(order)}: {countdown(fleet, order.server)}")
            for hold in fleet.orders.holds_on(order.server).values():
                say(f"    held by {hold.holder}: {story_of(hold, fleet.now)}")
        else:
            say(f"  {title_of(order)}: {story_of(order, fleet.now)}")
        if fleet.nodes:
            say(f"    {progress_of(fleet, order).tally}")
    for problem in fleet.problems:
        say(f"  warning: {problem}")


def _show(fleet: Fleet, servers: list[ServerSummary]) -> None:
    say(f"  {plural(len(fleet.nodes), 'node')}: {progress_of(fleet, *current_orders(fleet)).tally}")
    if freshness := summary.freshness(fleet):
        say(f"  {freshness}.")
    if versions := summary.versions(fleet).most_common(10):
        say(f"  Versions: {', '.join(f'{version} on {count:,}' for version, count in versions)}")
    say(f"  {summary.pods_protection(fleet)}")
    if unprotected := summary.unprotected_kubelets(fleet):
        say(f"  {unprotected}")
    _show_orders(fleet)
    for warning, count in summary.common_warnings(fleet).items():
        say(f"  warning, on {plural(count, 'node')}: {warning}")
    if shared := [server for server in servers if not server.only_node]:
        say("")
        table([["SERVER", "NODES USING", "SEE IT FAILING", "CONNECTIONS", "NOTES"], *map(_row, shared)], "  ")
    if outliers := summary.outliers(fleet, servers):
        say("")
        say("  Nodes that differ:")
    for group in outliers[:_MOST_OUTLIERS]:
        say(f"    {names(group.nodes, 8)}: {'; '.join(group.ways)}")
    if rest := sum(len(group.nodes) for group in outliers[_MOST_OUTLIERS:]):
        say(f"    and {plural(rest, 'other node')}; --json has them all")


def _row(server: ServerSummary) -> list[str]:
    notes = ["drained"] if server.drained else []
    if server.trouble:
        notes.append(server.trouble.removeprefix("is ") + (server.cause and f": {server.cause}"))
    elif not server.listing:
        notes.append("not listed on any node")
    counts = len(server.using), len(server.failing), server.connections
    return [server.address, *(f"{count:,}" for count in counts), "; ".join(notes)]
