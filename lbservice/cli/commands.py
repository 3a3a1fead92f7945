"""The table of commands, and the parser that is made from it.

A command is the function of that name in its module, and ``NAME_flags(parser)`` there declares its flags.
Only the module of the command in use is imported, so that ``status`` starts quickly. With ``--fleet``, the
function is in ``lbservice.operator.commands``.
"""

import sys
from argparse import SUPPRESS, ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Collection
from importlib import import_module
from importlib.metadata import version
from textwrap import fill
from typing import Any, NamedTuple, NoReturn

from lbservice.base.memory import building_to_keep
from lbservice.terminal.exits import Exit
from lbservice.terminal.output import note

# The module of a command that exists only with --fleet. It holds just the flags.
FLEET_ONLY = "operator.flags"


class Command(NamedTuple):
    """The list of commands shows ``summary``. The command's own help adds ``example`` and ``details``."""

    module: str
    summary: str
    example: str
    details: str = ""


_USES_RUNNING_SETTINGS = "Given no settings, it uses those of the service that is running."

COMMANDS = {
    "status": Command("cli.remote", "show where clients are sent, and why", "--check"),
    "connections": Command(
        "cli.connections", "list the open connections, and who their clients are", "10.0.0.1:6443"
    ),
    "history": Command(
        "cli.history",
        "show the events of a pool or of one server, newest first",
        "10.0.0.1:6443 --kind closed --since 2h",
        "With --fleet, it shows the orders that were given to the fleet, and who gave each.",
    ),
    "incidents": Command(
        "cli.history",
        "describe each incident, and what it did to the clients",
        "--since 24h",
        "An incident is one stretch of trouble, such as a server's outage. The newest comes first.",
    ),
    "totals": Command(
        "cli.totals", "add up a period's outages, availability and ended connections", "--since 7d"
    ),
    "report": Command(
        "cli.report",
        "write one file to attach to a bug report",
        "--output report.json",
        "The file has the versions, the settings, the servers' states and the latest history. It names hosts,"
        " files and people, but holds no secret.",
    ),
    "drain": Command(
        "cli.remote",
        "take a server out of use, and close its connections at a deadline",
        "10.0.0.1:6443 --timeout 30s --reason upgrade --wait",
        "The server gets no new connections until you run undrain."
        " Without --fleet, only this node drains it.",
    ),
    "undrain": Command(
        "cli.remote",
        "put a drained server back into use",
        "10.0.0.1:6443 --wait",
        "No client is moved back to the server. To do that, run failback.",
    ),
    "forget": Command(
        "cli.remote",
        "stop waiting for a missing server that is gone for good",
        "10.0.0.1:6443",
        "A server is missing if discovery has dropped it, it fails its checks, and no new server has replaced"
        " it. The pool is degraded while a server is missing.",
    ),
    "failback": Command(
        "cli.remote",
        "move every connection to one server",
        "10.0.0.1:6443 --over 30s",
        "It closes the connections on the other servers, so that their clients reconnect. With --fleet and no"
        " SERVER, each node goes to its own first choice, which spreads the nodes over the servers.",
    ),
    "set-servers": Command(
        "cli.remote",
        "replace a pool's list of servers",
        "10.0.0.1:6443 10.0.0.2:6443",
        "It is refused if discovery keeps the list.",
    ),
    "set-default": Command(
        "cli.remote",
        "set or clear the default server",
        "--none",
        "The default server is the one to use when no listed server works.",
    ),
    "drill": Command(
        "cli.drill", "test failover, by making a server look hung to this node alone", "--for 15s --dry-run"
    ),
    "login": Command(
        "cli.remote",
        "print a link that logs a browser in to the dashboard",
        "--state-dir state",
        "The link works once, within ten minutes.",
    ),
    "reload": Command(
        "cli.remote",
        "make the service read its settings file again",
        "--state-dir state",
        "If the file has an error, the settings in force stay.",
    ),
    "roll": Command(
        FLEET_ONLY,
        "restart or upgrade the API servers, one at a time (needs --fleet)",
        """--fleet --exec 'ssh "$LBSERVICE_HOST" sudo ./upgrade' --reason upgrade""",
        "It drains a server on every node, runs your --exec command, waits until the server works again, and"
        " lifts the drain. Then it goes on to the next."
        " If a roll stops, run the same command again to resume it.",
    ),
    "dashboard": Command(
        FLEET_ONLY,
        "serve a web page that shows every node (needs --fleet)",
        "--fleet --listen 127.0.0.1:7447",
        "The page acts with your kubeconfig, so it listens only on loopback and needs a login.",
    ),
    "run": Command(
        "cli.run", "run the service in the foreground, with no pid file", "--config lbservice.toml"
    ),
    "check-config": Command(
        "cli.service",
        "check the settings and the files that they name",
        "--config lbservice.toml",
        _USES_RUNNING_SETTINGS,
    ),
    "doctor": Command(
        "cli.doctor",
        "try each server once, and explain what is wrong",
        "--kubeconfig /etc/kubernetes/kubelet.conf",
        _USES_RUNNING_SETTINGS,
    ),
    "adopt": Command(
        "cli.adopt",
        "point this node's kubelet at lbservice, or undo that",
        "--dry-run",
        "It edits the kubelet's kubeconfig, and restarts the kubelet.",
    ),
    "demo": Command("cli.demo", "run the service in front of local servers that you can break", ""),
    "completion": Command("cli.completion", "print a shell script that completes commands and flags", "bash"),
}
# These take the service's own flags, which Twisted parses.
WITH_SERVICE_FLAGS = ("run", "check-config", "doctor")
_WITHOUT_CLIENT = (*WITH_SERVICE_FLAGS, "adopt", "dashboard", "demo", "completion")
_INTRODUCTION = """\
A failover load balancer. To learn about one command, run
lbservice COMMAND --help."""
_EXIT_CODES = """\
exit codes:
  0  done
  1  refused or failed
  2  bad usage
  3  cannot reach the service (or, with --fleet, the API server)
  4  a wait ran out of time"""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        note(f"{self.prog}: error: {message}; see {self.prog} --help")
        sys.exit(Exit.BAD_USAGE)


def find(module: str, name: str) -> Any:
    # Loading makes little garbage, and looking for it takes much of a short command's time.
    with building_to_keep():
        return getattr(import_module(f"lbservice.{module}"), name.replace("-", "_"), None)


def _add_client_flags(parser: ArgumentParser) -> None:
    # SUPPRESS lets these stand before the command as well as after it.
    flags = parser.add_argument_group("talking to the service", argument_default=SUPPRESS)
    flags.add_argument(
        "--admin",
        metavar="ADDRESS",
        help="the service's admin site, as host:port or a URL"
        " (default: the one that the state folder records)",
    )
    flags.add_argument(
        "--state-dir",
        metavar="DIR",
        help="the service's state folder, which holds its address and token"
        " (default: ~/.local/state/lbservice, or else /var/lib/lbservice)",
    )
    flags.add_argument(
        "--token-file",
        metavar="FILE",
        help="a file with the admin token (default: admin-token in the state folder)",
    )
    flags.add_argument("--ca", metavar="FILE", help="the CA bundle with which to verify an https admin site")
    flags.add_argument("--pool", metavar="NAME", help="which pool, if the service has several")
    flags.add_argument("--json", action="store_true", help="print the result as JSON")


def _describe_service_flags(command: str, parser: ArgumentParser) -> None:
    """Only for help and completion."""
    from lbservice.config.flags import Flags

    flags = Flags()  # type: ignore[no-untyped-call]
    for option in sorted(set(flags.longOpt) - {"help"}):
        name, action = option.rstrip("="), "store" if option.endswith("=") else "store_true"
        parser.add_argument(f"--{name}", action=action, help=flags.docs[name].replace("%", "%%"))
    if command != "run":
        parser.add_argument("--json", action="store_true", help="Print the result as JSON.")


def make_parser(in_use: Collection[str]) -> ArgumentParser:
    """Only the commands in ``in_use`` get their flags."""
    # Imported late, since ``lbservice run`` needs no parser and must load nothing of the operator's side.
    from lbservice.operator import flags as fleet_flags

    layout = RawDescriptionHelpFormatter
    top = _Parser("lbservice", None, _INTRODUCTION, _EXIT_CODES, formatter_class=layout)
    top.add_argument("--version", action="version", version=f"lbservice {version('lbservice')}")
    _add_client_flags(top)
    parsers = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module, summary, example, details) in COMMANDS.items():
        epilog = f"example:\n  lbservice {name} {example}".rstrip() + f"\n\n{_EXIT_CODES}"
        description = f"{summary}\n\n{fill(details, 78)}".rstrip()
        parser = parsers.add_parser(
            name, help=summary, description=description, epilog=epilog, formatter_class=layout
        )
        if name not in in_use:
            continue
        if name in WITH_SERVICE_FLAGS:
            _describe_service_flags(name, parser)
        elif add_flags := find(module, f"{name}_flags"):
            add_flags(parser)
        if name not in _WITHOUT_CLIENT:
            _add_client_flags(parser)
        if name in fleet_flags.COMMANDS:
            group = parser.add_argument_group("the whole fleet")
            group.add_argument(
                "--fleet",
                action="store_true",
                help="act on every node through the Kubernetes API, and not on the service here;"
                " the flags below need this",
            )
            fleet_flags.add_flags(name, group)
            parser.set_defaults(fleet_only=group._group_actions)
    return top
