"""``lbservice completion``: a shell's completion script, made from the parser."""

import sys
from argparse import ArgumentParser, Namespace

import shtab

from lbservice.cli.commands import COMMANDS, make_parser
from lbservice.terminal.exits import Exit
from lbservice.terminal.output import write

_PATHS = ("ca", "cert", "config", "key", "kubeconfig", "output", "state_dir", "token_file")


def _complete_paths(parser: ArgumentParser) -> None:
    for action in parser._actions:
        if action.dest in _PATHS:
            vars(action)["complete"] = shtab.FILE
        elif isinstance(action.choices, dict):
            for command in action.choices.values():
                _complete_paths(command)


def completion_flags(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh"), help="the shell that you use")


def completion(arguments: Namespace) -> int:
    parser = make_parser(in_use=COMMANDS)
    _complete_paths(parser)
    write(shtab.complete(parser, arguments.shell), sys.stdout)
    return Exit.DONE
