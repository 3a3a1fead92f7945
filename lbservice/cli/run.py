"""``lbservice run``: twistd in the foreground, with no pid file."""

import sys
from collections.abc import Sequence

from lbservice.base.unused_modules import leave_out_unused_modules
from lbservice.terminal.exits import Exit


def run(words: Sequence[str]) -> int:
    # Twisted itself imports the largest of those modules, so it must come second.
    leave_out_unused_modules()
    from twisted.scripts import twistd

    sys.argv = ["twistd", "--nodaemon", "--pidfile=", "lbservice", *words]
    twistd.run()
    return Exit.DONE
