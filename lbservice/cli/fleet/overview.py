"""``status --fleet``."""

from argparse import Namespace

from lbservice.base.errors import NotFound, Refused
from lbservice.base.text import plural
from lbservice.cli.exits import Exit
from lbservice.cli.fleet.access import reading
from lbservice.cli.output import finish, say, table
from lbservice.fleet.operator import summary
from lbservice.fleet.operator.document import fleet_document
from lbservice.fleet.operator.nodes import Fleet, names
from lbservice.fleet.operator.progress import current_orders, progress_of, story_of, title_of

_MOST_ODDITIES = 30


def status(arguments: Namespace) -> int:
    with reading(arguments) as reader:
        fleet, place = reader.fleet(), str(reader.client)
    if fleet.wrong_config_map:
        raise NotFound(f"{fleet.wrong_config_map} ({place})")
    if fleet.unreadable:
        if not arguments.json:
            _show_orders(fleet)
        raise Refused(f"cannot read the nodes' reports; see deploy/fleet-rbac.yaml. {fleet.unreadable}")
    servers = summary.summarize_servers(fleet)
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
    for order in current_orders(fleet):
        say(f"  {title_of(order)}: {story_of(order, fleet.now)}")
        if fleet.nodes:
            say(f"    {progress_of(fleet, order).tally}")
    for problem in fleet.orders.problems:
        say(f"  warning: {problem}")


def _show(fleet: Fleet, servers: list[summary.ServerSummary]) -> None:
    say(f"  {plural(len(fleet.nodes), 'node')}: {progress_of(fleet, *current_orders(fleet)).tally}")
    if versions := summary.versions(fleet).most_common(10):
        say(f"  Versions: {', '.join(f'{version} on {count:,}' for version, count in versions)}")
    _show_orders(fleet)
    for warning, count in summary.common_warnings(fleet).items():
        say(f"  warning, on {plural(count, 'node')}: {warning}")
    if servers:
        say("")
        table(
            [["SERVER", "NODES USING", "SEE IT FAILING", "CONNECTIONS", "NOTES"], *map(_row, servers)], "  "
        )
    if oddities := summary.oddities(fleet, servers):
        say("")
        say("  Nodes that differ:")
    for oddity in oddities[:_MOST_ODDITIES]:
        say(f"    {names(oddity.nodes, 8)}: {'; '.join(oddity.ways)}")
    if rest := sum(len(oddity.nodes) for oddity in oddities[_MOST_ODDITIES:]):
        say(f"    and {plural(rest, 'other node')}; --json has them all")


def _row(server: summary.ServerSummary) -> list[str]:
    notes = ["drained"] * server.drained
    if server.failing:
        notes.append(f"failing for {server.who_sees_it_failing}{server.cause and f': {server.cause}'}")
    elif not server.is_listed:
        notes.append("no node lists it")
    counts = len(server.using), len(server.failing), server.connections
    return [server.address, *(f"{count:,}" for count in counts), "; ".join(notes)]
