"""``totals --fleet``."""

import gc
from argparse import Namespace

import msgspec

from lbservice.base.errors import Refused, blaming
from lbservice.config.moment import past_moment
from lbservice.operator.commands.access import followed_fleet, reading, require_reports
from lbservice.operator.totals import fleet_totals, remarks
from lbservice.terminal.exits import Exit
from lbservice.terminal.output import finish, say
from lbservice.terminal.totals import print_totals


def totals(arguments: Namespace) -> int:
    with blaming("--since"):
        since = past_moment(arguments.since)
    # A large fleet's days are many thousands of objects, all of which are needed until the exit.
    gc.disable()
    with reading(arguments) as reader:
        fleet = followed_fleet(reader)
    require_reports(fleet)
    if not any(node.report for node in fleet.nodes):
        raise Refused("no node reports its totals; set fleet = true on the nodes")
    found = fleet_totals(fleet, since)
    if arguments.json:
        of_the_fleet = {
            "nodes": len(found.counted),
            "unheard": [node.name for node in found.unheard],
            "cut_off_nodes": found.cut_off,
        }
        return finish(arguments, msgspec.to_builtins(found.totals) | of_the_fleet, "")
    print_totals(found.totals)
    say("")
    for remark in remarks(found):
        say(remark)
    return Exit.DONE
