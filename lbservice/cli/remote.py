"""The commands that talk to a running service."""

import json
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any
from urllib.parse import quote, urlencode

from lbservice.base.address import parse_address
from lbservice.base.errors import BadInput, NotFound, Refused
from lbservice.base.text import plural, printable, quoted, span
from lbservice.cli.client import Client
from lbservice.cli.exits import Exit, Unreachable, WaitedTooLong

_POLL = 0.25
_DRAIN_MARGIN = 30.0
WAIT_FOR_GOOD = 300.0


def say(line: str) -> None:
    print(printable(line, 2000), flush=True)


def _table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    cells = [[printable(cell, 1000) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _until(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp() - time.time()


def _client(arguments: Namespace) -> Client:
    return Client(arguments.admin, arguments.state_dir, arguments.token_file, arguments.ca)


def _pools(client: Client, arguments: Namespace) -> list[Any]:
    if arguments.pool:
        return [client.call("GET", f"/api/pools/{quote(arguments.pool, safe='')}")]
    return list(client.call("GET", "/api/pools")["pools"])


def _only(pools: list[Any]) -> Any:
    if len(pools) > 1:
        raise BadInput(f"say which pool with --pool: {', '.join(pool['name'] for pool in pools)}")
    return pools[0]


def _server_path(client: Client, arguments: Namespace) -> str:
    pools = _pools(client, arguments)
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
    pool, address = matches[0] if matches else (_only(pools), wanted)
    return f"/api/pools/{pool['name']}/servers/{quote(str(address), safe=':')}"


def finish(arguments: Namespace, answer: object, line: str) -> int:
    if arguments.json:
        print(json.dumps(answer, indent=2))
    else:
        say(line)
    return Exit.DONE


def _server_row(server: Any) -> list[str]:
    check, drain = server["last_check"], server["drain"]
    notes = [f"{'passed' if check['ok'] else 'FAILED'}: {check['detail']}" if check else "not checked yet"]
    if drain:
        kind = (
            "fleet drain, set aside" if drain["set_aside"] else "fleet drain" if drain["fleet"] else "drained"
        )
        notes.insert(0, f"{kind} ({drain['reason']})" if drain["reason"] else kind)
    address = server["address"] + ("*" if server["default"] else "")
    return [
        address,
        server["state"],
        span(int(-_until(server["since"]))),
        str(server["connections"]),
        "; ".join(notes),
    ]


def status(arguments: Namespace) -> int:
    pools = _pools(_client(arguments), arguments)
    if arguments.json:
        return finish(arguments, {"pools": pools}, "")
    for number, pool in enumerate(pools):
        if number:
            say("")
        say(f"{pool['name']} on {pool['node']} ({', '.join(pool['listen'])}): {pool['status'].upper()}")
        say(f"  {pool['summary']}")
        say(f"  Next connection: {pool['next']['address'] or 'refused'}, since {pool['next']['reason']}.")
        _table([["SERVER", "STATE", "FOR", "CONNECTIONS", "NOTES"], *map(_server_row, pool["servers"])], "  ")
        for source in pool["sources"]:
            say(f"  {source['name']}: {source['detail']}")
        for address in pool["absent_drains"]:
            say(f"  {address} has left the pool, and stays drained")
        for warning in [
            *pool["warnings"],
            *(f"{s['address']}: {w}" for s in pool["servers"] for w in s["warnings"]),
        ]:
            say(f"  warning: {warning}")
    return Exit.DONE


def _event_row(event: Any) -> list[str]:
    what = {
        "transition": f"{event.get('from')}->{event.get('to')}",
        "closed": f"closed {event.get('count')}",
    }.get(event["kind"], event["kind"])
    cause = ": ".join(filter(None, [event["reason"], event["detail"]]))
    return [event["time"], what, cause + (f"; by {event['actor']}" if "actor" in event else "")]


def history(arguments: Namespace) -> int:
    client = _client(arguments)
    query = urlencode({key: getattr(arguments, key) or "" for key in ("limit", "before", "kind")})
    answer = client.call("GET", f"{_server_path(client, arguments)}/history?{query}")
    if arguments.json:
        return finish(arguments, answer, "")
    _table([["TIME", "EVENT", "CAUSE"], *map(_event_row, answer["events"])])
    if answer["next"]:
        say(f"There are older ones: --before {answer['next']}")
    return Exit.DONE


def _wait(
    client: Client, path: str, server: Any, limit: float, remaining: Callable[[Any], str | None]
) -> Any:
    """Polls until ``remaining`` has nothing to say. A restart of the service does not end the wait."""
    deadline, shown = time.monotonic() + limit, None
    progress = remaining(server)
    while progress is not None:
        if progress != shown:
            print(printable(progress), file=sys.stderr, flush=True)
            shown = progress
        if time.monotonic() >= deadline:
            raise WaitedTooLong(f"gave up after {span(limit)}: {progress}")
        time.sleep(_POLL)
        try:
            pool = client.call("GET", path.partition("/servers/")[0])
        except Unreachable as error:
            progress = str(error)
            continue
        gone = {**server, "state": None, "connections": 0, "good": False, "last_check": None}
        server = next((other for other in pool["servers"] if other["address"] == server["address"]), gone)
        progress = remaining(server)
    return server


def drain(arguments: Namespace) -> int:
    def remaining(server: Any) -> str | None:
        if server["drain"] is None:
            raise Refused(f"the drain of {server['address']} was lifted while waiting")
        count = server["connections"]
        return f"{server['address']} still has {plural(count, 'connection')}" if count else None

    client = _client(arguments)
    path = _server_path(client, arguments)
    body = {key: getattr(arguments, key) for key in ("timeout", "over", "reason", "force")}
    server = client.call("POST", f"{path}/drain", body)
    left = max(_until(server["drain"]["deadline"]), 0)
    if arguments.wait:
        limit = left + _DRAIN_MARGIN if arguments.wait_timeout is None else arguments.wait_timeout
        server = _wait(client, path, server, limit, remaining)
    count = server["connections"]
    outlook = f"; {plural(count, 'connection')} will be closed within {span(left)}" if count else " and empty"
    return finish(arguments, server, f"{server['address']} is drained{outlook}")


def undrain(arguments: Namespace) -> int:
    def remaining(server: Any) -> str | None:
        check = server["last_check"]
        condition = "still drained" if server["drain"] else server["state"] or "not in the pool"
        cause = f" ({check['detail']})" if check and not check["ok"] else ""
        return None if server["good"] else f"{server['address']} is {condition}{cause}"

    client = _client(arguments)
    path = _server_path(client, arguments)
    server = client.call("POST", f"{path}/undrain")
    if arguments.wait:
        limit = WAIT_FOR_GOOD if arguments.wait_timeout is None else arguments.wait_timeout
        server = _wait(client, path, server, limit, remaining)
    condition = "still drained fleet-wide" if server["drain"] else server["state"] or "not in the pool"
    return finish(arguments, server, f"{server['address']} is undrained here, and {condition}")


def failback(arguments: Namespace) -> int:
    client = _client(arguments)
    if arguments.server:
        path = _server_path(client, arguments)
    else:
        path = f"/api/pools/{_only(_pools(client, arguments))['name']}"
    answer = client.call("POST", f"{path}/failback", {"over": arguments.over})
    if answer.get("policy") == "spread":
        return finish(arguments, answer, "Levelling the good servers")
    return finish(arguments, answer, f"Failed back to {answer.get('address') or answer['next']['address']}")


def login(arguments: Namespace) -> int:
    answer = _client(arguments).call("POST", "/api/login-link")
    return finish(arguments, answer, answer["url"])


def reload(arguments: Namespace) -> int:
    return finish(arguments, _client(arguments).call("POST", "/api/reload"), "Reloaded")
