"""``lbservice connections``."""

from argparse import ArgumentParser, Namespace
from typing import Any
from urllib.parse import unquote, urlencode

from lbservice.base.text import plural, span
from lbservice.cli.client import Client
from lbservice.cli.remote import SERVER_HELP, get_pools, only_pool, server_path
from lbservice.config import values
from lbservice.terminal.arguments import typed
from lbservice.terminal.exits import Exit
from lbservice.terminal.output import finish, say, table

_USUAL_LIMIT = 100


def connections_flags(parser: ArgumentParser) -> None:
    parser.add_argument("server", metavar="SERVER", nargs="?", help=f"{SERVER_HELP} (default: all servers)")
    parser.add_argument(
        "--client", metavar="IP:PORT", type=typed(values.address), help="show only this client's connection"
    )
    limit = typed(values.integer(1, 1000))
    parser.add_argument(
        "--limit",
        metavar="N",
        type=limit,
        default=_USUAL_LIMIT,
        help=f"show at most this many (default: {_USUAL_LIMIT})",
    )
    parser.add_argument(
        "--after", metavar="ID", help="show the next page of a long list; each page ends with the ID to give"
    )


def connections(arguments: Namespace) -> int:
    client, query = Client.from_flags(arguments), {}
    if arguments.server:
        pool_path, _, server = server_path(client, arguments).partition("/servers/")
        query["server"] = unquote(server)
    else:
        pool_path = f"/api/pools/{only_pool(get_pools(client, arguments))['name']}"
    query |= {key: str(value) for key in ("client", "limit", "after") if (value := getattr(arguments, key))}
    answer = client.call("GET", f"{pool_path}/connections?{urlencode(query)}")
    if arguments.json:
        return finish(arguments, answer, "")
    if rows := list(map(_row, answer["connections"])):
        table([["CLIENT", "SERVER", "AGE", "IDLE", "SENT", "RECEIVED", "WHO"], *rows])
    more = "" if answer["next"] is None else f"; for the next page, give --after {answer['next']}"
    say(f"{plural(answer['total'], 'open connection')}{more}")
    return Exit.DONE


def _row(connection: Any) -> list[str]:
    times = ("-" if connection[key] is None else span(int(connection[key])) for key in ("age", "idle"))
    sizes = ("-" if connection[key] is None else f"{connection[key]:,}" for key in ("sent", "received"))
    return [connection["client"], connection["server"], *times, *sizes, connection["who"] or "-"]
