"""``lbservice history`` and ``lbservice incidents``."""

from argparse import ArgumentParser, Namespace
from typing import Any
from urllib.parse import urlencode

from lbservice.cli.client import Client
from lbservice.cli.remote import SERVER_HELP, get_pools, only_pool, server_path
from lbservice.config import values
from lbservice.terminal.arguments import typed
from lbservice.terminal.exits import Exit
from lbservice.terminal.output import finish, say, table

_MOMENT = "start at this time, such as 2026-03-01T12:00Z, or this long ago, such as 2h"


def _paging_flags(parser: ArgumentParser, usual: int) -> None:
    parser.add_argument(
        "--limit",
        metavar="N",
        type=typed(values.integer(1, 1000)),
        default=usual,
        help=f"show at most this many (default: {usual})",
    )
    parser.add_argument(
        "--before", metavar="ID", help="show the next page of a long list; each page ends with the ID to give"
    )
    parser.add_argument("--since", metavar="TIME", help=_MOMENT)
    parser.add_argument("--until", metavar="TIME", help="end at this time, written as for --since")


def _ask(arguments: Namespace, what: str, *more_keys: str) -> Any:
    client = Client.from_flags(arguments)
    if getattr(arguments, "server", None):
        path = server_path(client, arguments)
    else:
        path = f"/api/pools/{only_pool(get_pools(client, arguments))['name']}"
    keys = ("limit", "before", "since", "until", *more_keys)
    query = urlencode({key: value for key in keys if (value := getattr(arguments, key))})
    return client.call("GET", f"{path}/{what}?{query}")


def _end(answer: Any) -> int:
    if answer["next"]:
        say(f"There are older ones: --before {answer['next']}")
    return Exit.DONE


def history_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "server", metavar="SERVER", nargs="?", help=f"{SERVER_HELP} (default: the whole pool)"
    )
    _paging_flags(parser, 50)
    parser.add_argument("--kind", help="show only events of this kind, such as transition or closed")


def _event_row(event: Any) -> list[str]:
    what = f"{event['from']}->{event['to']}" if event["kind"] == "transition" else event["kind"]
    cause = ": ".join(filter(None, [event["reason"], event["detail"]]))
    return [
        event["time"],
        event["server"] or "-",
        what + (f" {event['count']}" if "count" in event else ""),
        cause + (f"; by {event['actor']}" if "actor" in event else ""),
    ]


def history(arguments: Namespace) -> int:
    answer = _ask(arguments, "history", "kind")
    if arguments.json:
        return finish(arguments, answer, "")
    rows = [["TIME", "SERVER", "EVENT", "CAUSE"], *map(_event_row, answer["events"])]
    table([[time, *rest] for time, _, *rest in rows] if arguments.server else rows)
    return _end(answer)


def incidents_flags(parser: ArgumentParser) -> None:
    _paging_flags(parser, 20)


def incidents(arguments: Namespace) -> int:
    answer = _ask(arguments, "incidents")
    if arguments.json:
        return finish(arguments, answer, "")
    for incident in answer["incidents"]:
        say(f"{incident['began'][:10]} (UTC)  {incident['summary']}")
    if not answer["incidents"]:
        say(
            "No incident is on record"
            + " in that period" * any((arguments.since, arguments.until, arguments.before))
        )
    return _end(answer)
