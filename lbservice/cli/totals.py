"""``lbservice totals``."""

from argparse import ArgumentParser, Namespace
from urllib.parse import urlencode

from lbservice.base.documents import decode_as
from lbservice.base.totals import USUAL_DAYS, Totals
from lbservice.cli.client import Client
from lbservice.cli.remote import get_pools, only_pool
from lbservice.terminal.exits import Exit
from lbservice.terminal.output import finish
from lbservice.terminal.totals import print_totals


def totals_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--since",
        metavar="TIME",
        default=f"{USUAL_DAYS}d",
        help="start at this time, such as 2026-03-01T12:00Z, or this long ago, such as 7d"
        f" (default: {USUAL_DAYS}d)",
    )


def totals(arguments: Namespace) -> int:
    client = Client.from_flags(arguments)
    pool = only_pool(get_pools(client, arguments))["name"]
    answer = client.call("GET", f"/api/pools/{pool}/totals?{urlencode({'since': arguments.since})}")
    if arguments.json:
        return finish(arguments, answer, "")
    print_totals(decode_as(answer, Totals))
    return Exit.DONE
