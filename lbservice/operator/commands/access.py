"""From a command's flags to a fleet that has been read."""

import os
import shlex
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from lbservice.base.address import parse_address
from lbservice.base.errors import NotFound, Refused
from lbservice.config.pools import config_map
from lbservice.config.settings import DEFAULT_FLEET
from lbservice.operator.client import ApiClient, ApiUnreachable
from lbservice.operator.kubeconfig import choose_context
from lbservice.operator.nodes import Fleet, Tolerance
from lbservice.operator.reader import FleetReader
from lbservice.terminal.exits import Unreachable
from lbservice.terminal.output import note
from lbservice.terminal.user import user_name


def operator_name() -> str:
    return user_name() or f"uid {os.getuid()}"


@contextmanager
def reading(
    arguments: Namespace, detours: Callable[[ApiClient], Sequence[str]] = lambda client: ()
) -> Iterator[FleetReader]:
    name = config_map(arguments.configmap or DEFAULT_FLEET) or DEFAULT_FLEET
    client = ApiClient(choose_context(arguments.kubeconfig, arguments.context, os.environ), note)
    port = parse_address(client.url).port
    via = [str(parse_address(arguments.via, default_port=port))] if arguments.via else []
    client.detours = [*via, *detours(client)]
    ignored = {node for nodes in arguments.ignore_node or () for node in nodes}
    tolerance = Tolerance(*getattr(arguments, "tolerate", None) or ())
    reader = FleetReader(client, name, arguments.selector, ignored, tolerance)
    try:
        reader.load()
        fleet = reader.fleet()
        # Only a warning, since a job's list may name a Node that has been deleted.
        if not fleet.unreadable and (unknown := ignored - {node.name for node in fleet.ignored}):
            note(f"warning: --ignore-node: no such Node is counted: {', '.join(sorted(unknown))}")
        yield reader
    except ApiUnreachable as error:
        raise Unreachable(str(error)) from None


def followed_fleet(reader: FleetReader) -> Fleet:
    if mistake := (fleet := reader.fleet()).wrong_config_map:
        raise NotFound(f"{mistake} ({reader.client})")
    return fleet


def require_reports(fleet: Fleet) -> None:
    if fleet.unreadable:
        raise Refused(f"cannot read the nodes' reports; see deploy/fleet-rbac.yaml. {fleet.unreadable}")


def command_line(arguments: Namespace, verb: str, *words: str) -> str:
    """Another command for the same fleet, to be pasted."""
    chosen = {flag: getattr(arguments, flag) for flag in ("kubeconfig", "context", "configmap")}
    flags = [f"--{flag}={value}" for flag, value in chosen.items() if value]
    return shlex.join(["lbservice", verb, "--fleet", *words, *flags])
