"""``lbservice run``: twistd in the foreground, with no pid file."""

import sys
from collections.abc import Sequence

from twisted.scripts import twistd

from lbservice.terminal.exits import Exit


def run(words: Sequence[str]) -> int:
    sys.argv = ["twistd", "--nodaemon", "--pidfile=", "lbservice", *words]
    twistd.run()
    return Exit.DONE
