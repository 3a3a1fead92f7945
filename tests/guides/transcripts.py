"""Follows the ``console`` blocks of a guide, and compares what they show with what the commands print.

A block has one command, after ``$ `` or after the demo's ``> ``, and then lines of its output. A page may
leave lines out, but each line that it shows must have been printed. Times, percentages and counts of
connections may differ.

To write the real output into the pages, run ``RECORD_GUIDES=1 pytest tests/guides``. Then shorten it by hand,
with ``...`` for lines that are left out, or for the end of a line.
"""

import os
import re
import subprocess

from tests.support.needs import ROOT
from tests.support.service import BIN

IS_RECORDING = bool(os.environ.get("RECORD_GUIDES"))
BLOCK = re.compile(r"(?ms)^```console\n[$>] (?P<command>[^\n]*)\n(?P<output>.*?)^```$")
# The pages have example addresses, which are never dialled. The tests' own exist only in their namespace.
_EXAMPLE_NETWORK, _TEST_NETWORK = "192.0.2.", "10.99.0."
_VARYING = {
    r"\d{4}-\d\d-\d\d[ T]|\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d{4})?": "",
    r"timed out after [^[]*": "timed out ",
    r"PREFERRED|HEALTHY": "GOOD",
    r"^api on \S+": "api on HOST",
    r"(\b[\d.]+ (ms|s|min|h|d)\b ?)+": "LENGTH ",
    r"127\.0\.0\.1:\d{5}": "127.0.0.1:PORT",
    r"\b(\d+ of )?\d+ (new )?connections?": "SOME",
    r"[\d.]+%": "SHARE",
    r"(?<=  )[\d,]+(?=  |$)": "CELL",
    r"\s+": " ",
}


def _steady(line):
    """Without the parts that differ from one run to the next."""
    for pattern, replacement in _VARYING.items():
        line = re.sub(pattern, replacement, line)
    return line.strip()


def not_printed(shown, printed):
    lines = {*map(_steady, printed.splitlines()), ""}

    def was_printed(line):
        if line.endswith("..."):
            return any(whole.startswith(line.removesuffix("...").rstrip()) for whole in lines)
        return line in lines

    return [line for line in shown.splitlines() if not was_printed(_steady(line))]


class Guide:
    """``names`` maps a text that is particular to the test, such as its folder, to what the page has."""

    def __init__(self, page):
        self._page, self._place = ROOT / "docs" / page, 0
        self.names = {_TEST_NETWORK: _EXAMPLE_NETWORK, "default-context": "prod", "default-cluster": "prod"}

    def _blocks_left(self):
        return list(BLOCK.finditer(self._page.read_text()))[self._place :]

    def command(self, beginning):
        """The page's next command, which must begin so."""
        command = self._blocks_left()[0]["command"]
        assert command.startswith(beginning), f"{self._page.name} has `{command}` next"
        return command.replace(_EXAMPLE_NETWORK, _TEST_NETWORK)

    def shows(self, printed):
        """Compares the output of that command, and goes on to the next."""
        for ours, theirs in self.names.items():
            printed = printed.replace(ours, theirs)
        block = self._blocks_left()[0]
        self._place += 1
        if IS_RECORDING:
            text = block.string
            self._page.write_text(text[: block.start("output")] + printed + text[block.end("output") :])
        else:
            assert not not_printed(block["output"], printed), f"`{block['command']}` printed:\n{printed}"

    def run(self, beginning, folder, env, flags="", code=0):
        """Runs the next command in a shell, with these further flags, and compares its output."""
        done = subprocess.run(
            f"{self.command(beginning)} {flags}",
            shell=True,
            cwd=folder,
            env=env | {"PATH": f"{BIN}{os.pathsep}{env['PATH']}"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        assert done.returncode == code, done.stdout
        self.shows(done.stdout)

    def ends(self):
        assert [block["command"] for block in self._blocks_left()] == [], "these commands were not run"
