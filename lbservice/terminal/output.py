"""What commands print. A reader that goes away does not end a command, so its exit code stays true."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import TextIO

from lbservice.base.errors import Refused
from lbservice.base.text import describe_os_error, printable
from lbservice.terminal.exits import Exit


def write(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        # Otherwise Python would try the same bytes again at exit, and change the exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise Refused(f"cannot write the output: {describe_os_error(error)}") from None


def say(line: str) -> None:
    write(printable(line, 2000), sys.stdout)


def note(line: str) -> None:
    """Progress and errors, on standard error."""
    write(printable(line, 2000), sys.stderr)


def table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    cells = [[printable(cell, 1000) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def finish(arguments: Namespace, answer: object, line: str) -> int:
    """Prints the line, or with ``--json`` the answer."""
    write(json.dumps(answer, indent=2) if arguments.json else printable(line, 2000), sys.stdout)
    return Exit.DONE
