"""The ``lbservice`` command. Each subcommand imports what it needs, so that ``status`` starts quickly."""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from typing import TypeVar

from lbservice.base.errors import BadInput, UserError
from lbservice.base.text import printable
from lbservice.cli.exits import EXIT_CODES, Exit, exit_code_of
from lbservice.config import values

T = TypeVar("T")

# These take the service's own flags, which argparse does not know.
_WITH_SERVICE_FLAGS = {
    "run": ("service", "run", "run the service in the foreground, with no pid file"),
    "check-config": ("service", "check_config", "read the settings and the files that they name"),
    "doctor": ("doctor", "doctor", "try the settings once, and explain what is wrong"),
}


def _typed(read: Callable[[object], T]) -> Callable[[str], T]:
    def convert(text: str) -> T:
        try:
            return read(text)
        except BadInput as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _contact_flags() -> argparse.ArgumentParser:
    # SUPPRESS lets them stand before the subcommand as well as after it.
    flags = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    flags.add_argument("--admin", metavar="ADDRESS", help="the admin site, as host:port or a URL")
    flags.add_argument("--state-dir", metavar="DIR", help="where to find the admin site's address and token")
    flags.add_argument("--token-file", metavar="FILE", help="the admin token, if it is not there")
    flags.add_argument("--ca", metavar="FILE", help="verifies an https admin site")
    flags.add_argument("--pool", metavar="NAME", help="needed when there are several")
    flags.add_argument("--json", action="store_true", help="print the API's answer")
    return flags


def _parser() -> argparse.ArgumentParser:
    contact, duration = _contact_flags(), _typed(values.duration)
    parser = argparse.ArgumentParser(
        prog="lbservice", description="A failover load balancer.", epilog=EXIT_CODES, parents=[contact]
    )
    parser.add_argument("--version", action="version", version=f"lbservice {version('lbservice')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, epilog=EXIT_CODES, parents=[contact])

    command("status", "show where traffic goes, and why")
    history = command("history", "show a server's events, newest first")
    drain = command("drain", "give a server no new connection, and close its open ones at a deadline")
    undrain = command("undrain", "lift a drain")
    failback = command("failback", "move every connection to one server")
    command("login", "print a link that logs a browser in, once")
    command("reload", "make the service read its file again")
    for parser_with_server in (history, drain, undrain):
        parser_with_server.add_argument(
            "server", metavar="SERVER", help="host:port, or a host that is unique"
        )
    failback.add_argument("server", metavar="SERVER", nargs="?", help="default: the active or best server")
    history.add_argument("--limit", type=_typed(values.integer(1, 1000)), default=50, help="default: 50")
    history.add_argument("--before", metavar="ID", help="only events older than this one")
    history.add_argument("--kind", help="only events of this kind, such as transition or closed")
    drain.add_argument("--timeout", type=duration, help="the deadline; 0 is now (default: drain_timeout)")
    drain.add_argument("--reason", type=_typed(values.reason), help="for the history")
    drain.add_argument("--force", action="store_true", help="even if no other server works")
    for paced in (drain, failback):
        paced.add_argument("--over", type=duration, help="spread the closings over this long")
    for waiting, goal in ((drain, "empty"), (undrain, "good")):
        waiting.add_argument("--wait", action="store_true", help=f"return when the server is {goal}")
        waiting.add_argument(
            "--wait-timeout", type=duration, metavar="DURATION", help="give up after this long"
        )
        waiting.add_argument("--fleet", action="store_true", help="on every node, through the ConfigMap")
        waiting.add_argument("--kubeconfig", metavar="FILE", help="for --fleet (default: as kubectl)")
        waiting.add_argument("--context", metavar="NAME", help="for --fleet")
        waiting.add_argument("--configmap", metavar="NAMESPACE/NAME", help="for --fleet")
    commands.add_parser("demo", help="run the service in front of local servers that you can break")
    for name, (_, _, text) in _WITH_SERVICE_FLAGS.items():
        commands.add_parser(name, help=text, add_help=False)
    return parser


def _dispatch(words: Sequence[str]) -> int:
    if words and words[0] in _WITH_SERVICE_FLAGS:
        module, function, _ = _WITH_SERVICE_FLAGS[words[0]]
        return int(getattr(import_module(f"lbservice.cli.{module}"), function)(words[1:]))
    unset = dict.fromkeys(("admin", "state_dir", "token_file", "ca", "pool", "json", "fleet"))
    parser = _parser()
    arguments = parser.parse_args(words, argparse.Namespace(**unset))
    if arguments.command in _WITH_SERVICE_FLAGS:
        parser.error(f"the flags of {arguments.command} come after it")
    if not arguments.fleet and any(
        getattr(arguments, key, None) for key in ("kubeconfig", "context", "configmap")
    ):
        parser.error("--kubeconfig, --context and --configmap need --fleet")
    module = "demo" if arguments.command == "demo" else "fleet" if arguments.fleet else "remote"
    return int(getattr(import_module(f"lbservice.cli.{module}"), arguments.command)(arguments))


def main() -> None:
    try:
        code = _dispatch(sys.argv[1:])
    except UserError as error:
        lines = "\n".join(printable(line, 2000) for line in str(error).split("\n"))
        print(f"lbservice: {lines}", file=sys.stderr)
        code = exit_code_of(error)
    except KeyboardInterrupt:
        code = Exit.INTERRUPTED
    except BrokenPipeError:
        code = Exit.DONE
    sys.exit(code)
