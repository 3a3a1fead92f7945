"""The commands that talk to a running service."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import Any
from urllib.parse import quote

from lbservice.base.address import Address, parse_address
from lbservice.base.errors import BadInput, NotFound, Refused
from lbservice.base.text import exact_span, plural, quoted, span
from lbservice.cli.client import Client
from lbservice.config import values
from lbservice.service import operations
from lbservice.terminal.arguments import duration, typed
from lbservice.terminal.exits import Exit, Unreachable, WaitedTooLong
from lbservice.terminal.output import finish, note, say, table

_POLL = 0.25
_DRAIN_MARGIN = 30.0
WAIT_FOR_GOOD = 300.0
SERVER_HELP = "the server, as host:port; the host is enough if no other server has it"


def _seconds_until(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp() - time.time()


def get_pools(client: Client, arguments: Namespace) -> list[Any]:
    if arguments.pool:
        return [client.call("GET", f"/api/pools/{quote(arguments.pool, safe='')}")]
    return list(client.call("GET", "/api/pools")["pools"])


def only_pool(pools: list[Any]) -> Any:
    if len(pools) > 1:
        raise BadInput(
            f"there are several pools; choose one with --pool: {', '.join(pool['name'] for pool in pools)}"
        )
    return pools[0]


def find_server(client: Client, arguments: Namespace) -> tuple[Any, Address]:
    """The server that the arguments name, with its pool."""
    pools = get_pools(client, arguments)
    wanted = parse_address(arguments.server, default_port=None if "://" in arguments.server else 0)
    matches = [
        (pool, address)
        for pool in pools
        for address in map(parse_address, [*(s["address"] for s in pool["servers"]), *pool["absent_drains"]])
        if address.host == wanted.host and wanted.port in (0, address.port)
    ]
    if len(matches) > 1:
        choices = ", ".join(f"{address} in {pool['name']}" for pool, address in matches)
        raise BadInput(f"{quoted(arguments.server)} could be {choices}; give its port, or --pool")
    if not matches and not wanted.port:
        raise NotFound(f"no server has the host {wanted.host}; for one that is gone, give host:port")
    return matches[0] if matches else (only_pool(pools), wanted)


def server_path(client: Client, arguments: Namespace) -> str:
    pool, address = find_server(client, arguments)
    return f"/api/pools/{pool['name']}/servers/{quote(str(address), safe=':')}"


def _pool_path(client: Client, arguments: Namespace) -> str:
    return f"/api/pools/{only_pool(get_pools(client, arguments))['name']}"


def _dry_run_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="say what it would do, and change nothing")


def _change(
    client: Client,
    arguments: Namespace,
    kind: type[operations.Operation[Any]],
    parent: str,
    tell: Callable[[Any], str],
) -> int:
    """Rehearses or makes the change. Its body's fields are the flags of the same names.

    ``tell`` gives the line to print for the service's answer. It may first wait, and bring that up to date.
    """
    body = {key: getattr(arguments, key) for key in kind.body_type.__struct_fields__}
    if arguments.dry_run:
        return _rehearse(client, arguments, kind.preview_path(parent), body)
    answer = client.call(kind.method, f"{parent}/{kind.name}", body)
    line = tell(answer)
    return finish(arguments, answer, line if answer["changed"] else f"{line} (nothing changed)")


def _rehearse(client: Client, arguments: Namespace, path: str, body: object = None) -> int:
    preview = client.call("POST", path, body)
    if caution := preview.get("caution"):
        note(f"warning: {caution}")
    return finish(arguments, preview, f"Dry run, so nothing was changed. {preview['summary']}")


def _server_row(server: Any) -> list[str]:
    check, drain = server["last_check"], server["drain"]
    notes = f"{'passed' if check['ok'] else 'FAILED'}: {check['detail']}" if check else "not checked yet"
    if drain:
        kind = ("fleet drain" if drain["fleet"] else "drained") + ", set aside" * drain["set_aside"]
        notes = f"{kind} ({drain['reason']}); {notes}" if drain["reason"] else f"{kind}; {notes}"
    age = span(int(-_seconds_until(server["since"])))
    return [
        server["address"] + "*" * server["default"],
        server["state"],
        age,
        f"{server['connections']}",
        notes,
    ]


def show_pools(pools: list[Any]) -> None:
    for number, pool in enumerate(pools):
        if number:
            say("")
        say(f"{pool['name']} on {pool['node']} ({', '.join(pool['listen'])}): {pool['status'].upper()}")
        say(f"  {pool['summary']}")
        say(f"  Next connection: {pool['next']['address'] or 'refused'}, since {pool['next']['reason']}.")
        table([["SERVER", "STATE", "FOR", "CONNECTIONS", "NOTES"], *map(_server_row, pool["servers"])], "  ")
        for server in pool["servers"]:
            for remark in server["notes"]:
                say(f"  {server['address']}: {remark}")
        if pods := pool["pods"]:
            say(f"  pods: {pods['summary']}")
        for endpoint in pool.get("steer", ()):
            say(f"  {endpoint['address']}: {endpoint['summary']}")
        for source in pool["sources"]:
            say(f"  {source['name']}: {source['detail']}")
        for address in pool["absent_drains"]:
            say(f"  {address} has left the pool, and stays drained")
        of_servers = [f"{s['address']}: {warning}" for s in pool["servers"] for warning in s["warnings"]]
        for warning in pool["warnings"] + of_servers:
            say(f"  warning: {warning}")
    if pools:
        say(f"lbservice {pools[0]['version']}")


def status_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="exit with 1 unless the status is OK")


def status(arguments: Namespace) -> int:
    pools = get_pools(Client.from_flags(arguments), arguments)
    if arguments.json:
        finish(arguments, {"pools": pools}, "")
    else:
        show_pools(pools)
    unwell = [f"{pool['name']} is {pool['status']}" for pool in pools if pool["status"] != "ok"]
    if unwell and arguments.check:
        raise Refused(", ".join(unwell))
    return Exit.DONE


@contextmanager
def _on_interrupt(what_stays: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        note(f"Interrupted. {what_stays}.")
        raise


def _wait(
    client: Client, path: str, server: Any, limit: float, remaining: Callable[[Any], str | None]
) -> None:
    """Keeps ``server`` up to date until ``remaining`` has nothing to say, even through a restart."""
    deadline, shown = time.monotonic() + limit, None
    progress = remaining(server)
    while progress is not None:
        if progress != shown:
            note(progress)
            shown = progress
        if time.monotonic() >= deadline:
            raise WaitedTooLong(f"gave up after {span(limit)}: {progress}")
        time.sleep(_POLL)
        try:
            pool = client.call("GET", path.partition("/servers/")[0])
        except Unreachable as error:
            progress = str(error)
            continue
        gone = {"state": None, "connections": 0, "good": False, "last_check": None}
        # Merged, so that "changed" from the change's own answer is kept.
        server |= next((other for other in pool["servers"] if other["address"] == server["address"]), gone)
        progress = remaining(server)


def _wait_flags(parser: ArgumentParser, goal: str) -> None:
    parser.add_argument("server", metavar="SERVER", help=SERVER_HELP)
    parser.add_argument("--wait", action="store_true", help=f"wait until the server {goal}")
    parser.add_argument(
        "--wait-timeout",
        type=duration,
        metavar="DURATION",
        help="stop waiting after this long, and exit with 4; the change stays in force",
    )
    _dry_run_flag(parser)


def drain_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=duration,
        metavar="DURATION",
        help="how long open connections may stay, such as 30s or 0"
        " (default: the pool's drain_timeout, or 60s with --fleet)",
    )
    parser.add_argument(
        "--over",
        type=duration,
        metavar="DURATION",
        help="close the connections gradually, during this long before the deadline"
        " (default: 0, or all of --timeout with --fleet)",
    )
    parser.add_argument(
        "--reason", metavar="TEXT", type=typed(values.reason), help="a note to keep in the history"
    )
    parser.add_argument(
        "--force",
        action="store_true",
        help="drain it even if no other server works;"
        " with --fleet, override every safeguard except --max-unavailable",
    )
    _wait_flags(parser, "has no connections")


def drain(arguments: Namespace) -> int:
    def remaining(server: Any) -> str | None:
        if server["drain"] is None:
            raise Refused(f"the drain of {server['address']} was lifted while waiting")
        if server["drain"]["set_aside"]:
            return f"the drain of {server['address']} is set aside, since no other server works"
        count = server["connections"]
        return f"{server['address']} still has {plural(count, 'connection')}" if count else None

    def tell(server: Any) -> str:
        if arguments.wait:
            left = max(_seconds_until(server["drain"]["deadline"]), 0)
            limit = left + _DRAIN_MARGIN if arguments.wait_timeout is None else arguments.wait_timeout
            with _on_interrupt("The drain stays"):
                _wait(client, path, server, limit, remaining)
        if server["drain"]["set_aside"]:
            return f"The drain of {server['address']} is set aside until another server works"
        count = server["connections"]
        outlook = f"; {plural(count, 'connection')} will be {server['fate']}" if count else " and empty"
        return f"{server['address']} is drained{outlook}"

    client = Client.from_flags(arguments)
    path = server_path(client, arguments)
    if coverage := client.call("GET", path.partition("/servers/")[0])["drain_coverage"]:
        note(coverage)
    return _change(client, arguments, operations.Drain, path, tell)


def undrain_flags(parser: ArgumentParser) -> None:
    _wait_flags(parser, "is good, and has passed a new check")


def undrain(arguments: Namespace) -> int:
    def remaining(earlier_check: Any, server: Any) -> str | None:
        check = server["last_check"]
        condition = "still drained" if server["drain"] else server["state"] or "not in the pool"
        cause = f" ({check['detail']})" if check and not check["ok"] else ""
        if not server["good"]:
            return f"{server['address']} is {condition}{cause}"
        # It may have been stopped just before the undrain, and be good only by older checks.
        is_proven = check and check["ok"] and check != earlier_check
        return None if is_proven else f"{server['address']} has passed no check since the undrain{cause}"

    def tell(server: Any) -> str:
        if arguments.wait:
            limit = WAIT_FOR_GOOD if arguments.wait_timeout is None else arguments.wait_timeout
            with _on_interrupt("The drain stays lifted"):
                _wait(client, path, server, limit, partial(remaining, server["last_check"]))
        condition = "still drained fleet-wide" if server["drain"] else server["state"] or "not in the pool"
        return f"{server['address']} is undrained here, and {condition}"

    client = Client.from_flags(arguments)
    path = server_path(client, arguments)
    return _change(client, arguments, operations.Undrain, path, tell)


def forget_flags(parser: ArgumentParser) -> None:
    parser.add_argument("server", metavar="SERVER", help=SERVER_HELP)
    _dry_run_flag(parser)


def forget(arguments: Namespace) -> int:
    client = Client.from_flags(arguments)
    path = server_path(client, arguments)
    return _change(client, arguments, operations.Forget, path, lambda gone: f"{gone['address']} is forgotten")


def failback_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "server",
        metavar="SERVER",
        nargs="?",
        help="the server to move to (default: the ACTIVE one, or else the best)",
    )
    parser.add_argument(
        "--over",
        type=duration,
        metavar="DURATION",
        help="move the connections gradually, over this long (default: all at once)",
    )
    _dry_run_flag(parser)


def failback(arguments: Namespace) -> int:
    def tell(answer: Any) -> str:
        if answer.get("policy") == "spread":
            return "Levelling the good servers"
        target = answer.get("address") or answer["next"]["address"]
        if arguments.over:
            return f"Failing back to {target} over {exact_span(arguments.over)}"
        return f"Failed back to {target}"

    client = Client.from_flags(arguments)
    path = server_path(client, arguments) if arguments.server else _pool_path(client, arguments)
    return _change(client, arguments, operations.Failback, path, tell)


def set_servers_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "servers", metavar="ADDRESS", nargs="+", type=typed(values.addresses), help="a server, as host:port"
    )
    _dry_run_flag(parser)


def set_servers(arguments: Namespace) -> int:
    def tell(pool: Any) -> str:
        listed = " ".join(server["address"] for server in pool["servers"] if server["listed"])
        return f"The servers of {pool['name']} are {listed}"

    client = Client.from_flags(arguments)
    arguments.servers = [str(address) for word in arguments.servers for address in word]
    return _change(client, arguments, operations.SetServers, _pool_path(client, arguments), tell)


def set_default_flags(parser: ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument(
        "address", metavar="ADDRESS", nargs="?", type=typed(values.address), help="a server, as host:port"
    )
    choice.add_argument("--none", action="store_true", help="leave the pool with no default server")
    _dry_run_flag(parser)


def set_default(arguments: Namespace) -> int:
    client = Client.from_flags(arguments)
    address = arguments.address = arguments.address and str(arguments.address)
    has = f"has the default server {address}" if address else "has no default server"
    path = _pool_path(client, arguments)
    return _change(client, arguments, operations.SetDefault, path, lambda pool: f"{pool['name']} {has}")


def login(arguments: Namespace) -> int:
    answer = Client.from_flags(arguments).call("POST", "/api/login-link")
    return finish(arguments, answer, answer["url"])


reload_flags = _dry_run_flag


def reload(arguments: Namespace) -> int:
    client = Client.from_flags(arguments)
    if arguments.dry_run:
        return _rehearse(client, arguments, "/api/reload/preview")
    answer = client.call("POST", "/api/reload")
    for warning in dict.fromkeys(warning for pool in answer["pools"] for warning in pool["warnings"]):
        note(f"warning: {warning}")
    return finish(arguments, answer, "Reloaded")
