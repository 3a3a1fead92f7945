"""The ``lbservice`` command.

A command is the function of that name in its module, and ``NAME_flags(parser)`` there declares its flags.
Only the module of the command in use is imported, so that ``status`` starts quickly.
"""

import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Collection, Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Any, NoReturn

from lbservice.base.errors import UserError
from lbservice.cli import fleet_flags
from lbservice.cli.exits import Exit
from lbservice.cli.output import note

_COMMANDS = {
    "status": ("remote", "show where traffic goes, and why"),
    "history": ("remote", "show a server's events, newest first"),
    "drain": ("remote", "give a server no new connection, and close its open ones at a deadline"),
    "undrain": ("remote", "lift a drain"),
    "failback": ("remote", "move every connection to one server"),
    "login": ("remote", "print a link that logs a browser in, once"),
    "reload": ("remote", "make the service read its file again"),
    "demo": ("demo", "run the service in front of local servers that you can break"),
    "run": ("service", "run the service in the foreground, with no pid file"),
    "check-config": ("service", "read the settings and the files that they name"),
    "doctor": ("doctor", "try the settings once, and explain what is wrong"),
}
# These take the service's own flags, which Twisted parses.
_WITH_SERVICE_FLAGS = ("run", "check-config", "doctor")
_EXIT_CODES = "Exit codes: 0 done, 1 refused or failed, 2 bad usage, 3 unreachable, 4 --wait ran out of time."


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        note(f"{self.prog}: error: {message}; see {self.prog} --help")
        sys.exit(Exit.BAD_USAGE)


def _find(module: str, name: str) -> Any:
    return getattr(import_module(f"lbservice.cli.{module}"), name.replace("-", "_"), None)


def _parser(in_use: Collection[str]) -> ArgumentParser:
    # SUPPRESS lets these stand before the command as well as after it.
    common = _Parser(add_help=False, argument_default=SUPPRESS)
    common.add_argument("--admin", metavar="ADDRESS", help="the admin site, as host:port or a URL")
    common.add_argument("--state-dir", metavar="DIR", help="where to find the admin site's address and token")
    common.add_argument("--token-file", metavar="FILE", help="the admin token, if it is not there")
    common.add_argument("--ca", metavar="FILE", help="verifies an https admin site")
    common.add_argument("--pool", metavar="NAME", help="needed when there are several")
    common.add_argument("--json", action="store_true", help="print the API's answer")
    top = _Parser("lbservice", description="A failover load balancer.", epilog=_EXIT_CODES, parents=[common])
    top.add_argument("--version", action="version", version=f"lbservice {version('lbservice')}")
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module, text) in _COMMANDS.items():
        parser = commands.add_parser(name, help=text, description=text, epilog=_EXIT_CODES, parents=[common])
        if name in in_use and (add_flags := _find(module, f"{name}_flags")):
            add_flags(parser)
        if name in fleet_flags.COMMANDS:
            group = parser.add_argument_group("the whole fleet")
            group.add_argument("--fleet", action="store_true", help="on every node, through Kubernetes")
            fleet_flags.add_flags(name, group)
            parser.set_defaults(fleet_only=group._group_actions)
    return top


def _dispatch(words: Sequence[str]) -> int:
    if words and words[0] in _WITH_SERVICE_FLAGS:
        return int(_find(_COMMANDS[words[0]][0], words[0])(words[1:]))
    unset = dict.fromkeys(("admin", "state_dir", "token_file", "ca", "pool", "json", "fleet"))
    parser = _parser(in_use=words)
    arguments = parser.parse_args(words, Namespace(**unset, fleet_only=()))
    if arguments.command in _WITH_SERVICE_FLAGS:
        parser.error(f"the flags of {arguments.command} come after it")
    for flag in arguments.fleet_only:
        if not arguments.fleet and getattr(arguments, flag.dest) != flag.default:
            parser.error(f"{flag.option_strings[0]} needs --fleet")
    module = "fleet" if arguments.fleet else _COMMANDS[arguments.command][0]
    return int(_find(module, arguments.command)(arguments))


def main() -> None:
    try:
        sys.exit(_dispatch(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)
    except UserError as error:
        for line in f"lbservice: {error}".split("\n"):
            note(line)
        sys.exit(getattr(error, "exit_code", Exit.FAILED))
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        note(f"lbservice: unexpected {type(error).__name__}: {error} (PYTHONDEVMODE=1 shows where)")
        sys.exit(Exit.FAILED)
