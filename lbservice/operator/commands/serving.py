"""``dashboard --fleet``: serves the fleet page on the operator's own loopback."""

from argparse import Namespace
from typing import Any

from lbservice.base.address import is_loopback
from lbservice.base.clock import make_monotonic
from lbservice.base.errors import BadInput
from lbservice.operator.commands.access import followed_fleet, operator_name, reading
from lbservice.operator.flags import DASHBOARD
from lbservice.operator.site import FleetSite
from lbservice.proxy.listener import bind
from lbservice.terminal.exits import Exit
from lbservice.terminal.output import say


def serve(arguments: Namespace) -> int:
    from twisted.internet import reactor

    address = arguments.listen or DASHBOARD
    if not is_loopback(address.host):
        raise BadInput("--listen: the page acts with your kubeconfig, so it stays on loopback; tunnel to it")
    with bind(address, "--listen") as sock, reading(arguments) as reader:
        followed_fleet(reader)
        loop: Any = reactor
        make_monotonic(loop)
        site = FleetSite(loop, reader, sock, operator_name())
        reader.follow()
        say(f"The fleet in {reader.client}: {site.url}/")
        say(f"Log in once with {site.login_link()}")
        say(f"or at any time with the token {site.token}")
        loop.addSystemEventTrigger("before", "shutdown", site.stop)
        loop.run()
    return Exit.DONE
