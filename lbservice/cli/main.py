"""The ``lbservice`` command: runs one of ``commands.py``, and ends any error with a line and a code."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from io import TextIOWrapper

from lbservice.base.errors import UserError
from lbservice.cli.commands import COMMANDS, FLEET_ONLY, WITH_SERVICE_FLAGS, find, make_parser
from lbservice.terminal.exits import Exit
from lbservice.terminal.output import note


def _dispatch(words: Sequence[str]) -> int:
    if words and words[0] in WITH_SERVICE_FLAGS and not {"-h", "--help"} & set(words):
        return int(find(COMMANDS[words[0]].module, words[0])(words[1:]))
    unset = dict.fromkeys(("admin", "state_dir", "token_file", "ca", "pool", "json", "fleet"))
    parser = make_parser(in_use=words)
    arguments = parser.parse_args(words, Namespace(**unset, fleet_only=()))
    if arguments.command in WITH_SERVICE_FLAGS:
        parser.error(f"the flags of {arguments.command} come after it")
    for flag in arguments.fleet_only:
        if not arguments.fleet and getattr(arguments, flag.dest) != flag.default:
            parser.error(f"{flag.option_strings[0]} needs --fleet")
    module = "operator.commands" if arguments.fleet else COMMANDS[arguments.command].module
    if getattr(arguments, "all", False) and arguments.holder:
        parser.error("give --all or --holder, and not both")
    if module == FLEET_ONLY:
        parser.error(f"{arguments.command} needs --fleet")
    return int(find(module, arguments.command)(arguments))


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        # A name that the terminal cannot show must not fail a command that has done its work.
        sys.stdout.reconfigure(errors="backslashreplace")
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
