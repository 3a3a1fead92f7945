"""``lbservice drill``: makes the server in use look hung to this node, and reports what clients then meet.

The service is told only so that its history can call the outage a drill. It must find the hang by itself.
"""

import socket
import ssl
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from urllib.parse import quote, urlencode

import msgspec

from lbservice.base.address import Address
from lbservice.base.errors import BadInput, Refused
from lbservice.base.text import describe_os_error, exact_span, quoted
from lbservice.cli.client import Client
from lbservice.cli.drill import clients
from lbservice.cli.drill.clients import Route
from lbservice.cli.drill.hang import begin_hang, firewall
from lbservice.cli.drill.plan import LISTENER, POD, SERVICE, Plan, make_plan, pod_networks
from lbservice.cli.drill.verdict import DrillResult, RouteResult, judge
from lbservice.cli.remote import SERVER_HELP, find_server, get_pools, only_pool
from lbservice.config.values import LONGEST_DRILL
from lbservice.pods.kernel.netlink import Netlink
from lbservice.terminal.arguments import duration
from lbservice.terminal.exits import Exit
from lbservice.terminal.output import finish, note, say

_SHORTEST = 5.0
# Under `spread`, or while kube-proxy still chooses, a connection may go to another server.
_MOST_TRIES = 30
_COUNTED_WITHIN = 2.0
_MOST_PODS_TRIED = 5


def drill_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "server", metavar="SERVER", nargs="?", help=f"{SERVER_HELP} (default: the server in use)"
    )
    parser.add_argument(
        "--for",
        dest="seconds",
        type=duration,
        default=15.0,
        metavar="DURATION",
        help="how long the server looks hung (default: 15s)",
    )
    parser.add_argument(
        "--pod-network",
        type=Path,
        metavar="FILE",
        help="test pods' connections from this network namespace, such as /proc/PID/ns/net"
        " (default: that of a pod that containerd runs here)",
    )
    parser.add_argument("--dry-run", action="store_true", help="say what it would do, and change nothing")


def drill(arguments: Namespace) -> int:
    client, seconds = Client.from_flags(arguments), arguments.seconds
    if not _SHORTEST <= seconds <= LONGEST_DRILL:
        raise BadInput(f"--for must be from {exact_span(_SHORTEST)} to {exact_span(LONGEST_DRILL)}")
    pool, wanted = (
        find_server(client, arguments)
        if arguments.server
        else (only_pool(get_pools(client, arguments)), None)
    )
    settings = client.call("GET", "/api/settings")["pools"][pool["name"]]
    with firewall() as netlink:
        plan = make_plan(pool, settings, wanted and str(wanted))
        plan.routes.extend(_pod_route(plan, arguments.pod_network))
        what = f"{plan.server} will look hung to this node for {exact_span(seconds)}"
        if arguments.dry_run:
            ways = "; ".join(f"{route.name} ({route.address})" for route in plan.routes)
            summary = f"Dry run, so nothing was dropped. {what}. It would test these routes: {ways}."
            result = DrillResult(plan.pool, plan.server, seconds, True, None, summary)
        else:
            routes = _run(client, netlink, plan, seconds, announce=lambda: note(f"{what}."))
            passed = all(route.passed for route in routes)
            summary = _conclusion(routes, pool["check"])
            result = DrillResult(plan.pool, plan.server, seconds, False, passed, summary, routes)
    for route in () if arguments.json else result.routes:
        say(f"{'ok    ' if route.passed else 'FAILED'} {route.name} ({route.address}): {route.summary}")
    finish(arguments, msgspec.to_builtins(result), result.summary)
    return Exit.FAILED if result.passed is False else Exit.DONE


def _pod_route(plan: Plan, named: Path | None) -> list[Route]:
    """A network plugin may treat pods otherwise than the host, so a pod's own network is tried too."""
    service = next((route.address for route in plan.routes if route.name == SERVICE), None)
    if service is None and named:
        raise BadInput("--pod-network needs a pool with pods on")
    if service is None:
        return []
    if named and not named.exists():
        raise BadInput(f"--pod-network: there is no file {quoted(str(named))}")
    if named:
        return [Route(POD, service, named)]
    for network in pod_networks()[:_MOST_PODS_TRIED]:
        # Its policy may forbid the API.
        with suppress(OSError), clients.hold(Route(POD, service, network)):
            return [Route(POD, service, network)]
    return []


def _run(
    client: Client, netlink: Netlink, plan: Plan, seconds: float, announce: Callable[[], None]
) -> list[RouteResult]:
    with ExitStack() as held:
        socks = [held.enter_context(_hold_on_server(client, plan, route)) for route in plan.routes]
        path = f"/api/pools/{plan.pool}/servers/{quote(plan.server, safe=':')}/drill"
        client.call("POST", path, {"for": seconds})
        announce()
        began = time.monotonic()
        begin_hang(netlink, plan.addresses, seconds)
        # The exit does not wait for these threads, so Ctrl-C ends the command at once.
        threads = held.enter_context(ThreadPool(2 * len(socks)))
        freed = [threads.apply_async(clients.wait_for_reset, (sock, began, seconds)) for sock in socks]
        fresh = [threads.apply_async(clients.try_new_connections, (r, began, seconds)) for r in plan.routes]
        time.sleep(seconds)
        return [judge(r, f.get(), n.get()) for r, f, n in zip(plan.routes, freed, fresh, strict=True)]


def _hold_on_server(client: Client, plan: Plan, route: Route) -> socket.socket:
    """Raises Refused if it cannot, since a hang would then only harm that route's real clients."""
    stopped = f"the drill fails, and nothing was dropped: a connection by way of {route.name}"
    with ExitStack() as elsewhere:
        for _ in range(_MOST_TRIES):
            try:
                sock = clients.hold(route)
            except ssl.SSLError:
                raise Refused(
                    "the servers do not speak TLS, which is all that the drill's clients speak"
                ) from None
            except OSError as error:
                raise Refused(f"{stopped} does not work: {describe_os_error(error)}") from None
            server = _server_of(client, plan.pool, Address(*sock.getsockname()[:2]))
            if server == plan.server:
                return sock
            # It is kept for now, so that the next goes to a server with fewer connections.
            elsewhere.enter_context(sock)
            if server is None and route.name != LISTENER:
                raise Refused(
                    f"{stopped} is not seen by lbservice",
                    "it may be in pods_except, or the network plugin may translate the Service itself",
                )
    raise Refused(f"{stopped} is not steered to {plan.server}", "lbservice status may say why")


def _server_of(client: Client, pool: str, local_end: Address) -> str | None:
    path = f"/api/pools/{pool}/connections?{urlencode({'client': local_end})}"
    deadline = time.monotonic() + _COUNTED_WITHIN
    while not (found := client.call("GET", path)["connections"]) and time.monotonic() < deadline:
        time.sleep(0.1)
    return str(found[0]["server"]) if found else None


def _conclusion(routes: Sequence[RouteResult], check: str) -> str:
    names = {route.name for route in routes}
    if all(route.passed for route in routes):
        untried = " No pod's own network was tried; name one with --pod-network."
        return "The drill passed." + (untried if SERVICE in names and POD not in names else "")
    if check == "tcp" and all(route.freed_after is None for route in routes):
        return "The drill failed. A tcp check cannot see a hang; set check.type to tls or https."
    return "The drill failed. For what the service made of it, run: lbservice history"
