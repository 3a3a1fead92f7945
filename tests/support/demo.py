"""Runs ``lbservice demo``."""

import subprocess

from tests.support.service import BIN, environment


def start_demo(folder, cleanup, **variables):
    """Returns the process, which takes typed lines on ``stdin``, and the file that gets all its output."""
    output = folder / "output"
    demo = subprocess.Popen(
        [BIN / "lbservice", "demo"],
        stdin=subprocess.PIPE,
        stdout=cleanup.enter_context(output.open("w")),
        stderr=subprocess.STDOUT,
        text=True,
        bufsize=1,
        env=environment(folder, TMPDIR=str(folder), **variables),
    )
    cleanup.enter_context(demo)
    cleanup.callback(demo.terminate)
    return demo, output
