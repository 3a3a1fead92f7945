"""``roll --fleet``: begins, resumes or gives up a roll, and remembers other ways to the API for it."""

import hashlib
import os
import signal
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from lbservice.base.address import parse_address
from lbservice.base.errors import BadInput
from lbservice.config.files import read_text
from lbservice.config.places import user_state_dir
from lbservice.operator.client import ApiClient
from lbservice.operator.commands.access import operator_name, reading
from lbservice.operator.commands.roll_run import RollRun
from lbservice.operator.giving import edit
from lbservice.operator.reader import FleetReader
from lbservice.operator.roll.record import abort_roll
from lbservice.terminal.output import finish


def roll(arguments: Namespace) -> int:
    for name in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(name) is not signal.SIG_IGN:
            signal.signal(name, signal.default_int_handler)
    with reading(arguments, lambda client: _detours(client, arguments)) as reader:
        if arguments.abort:
            return _abort(reader, arguments)
        run = RollRun(reader, arguments)
        if arguments.dry_run:
            return run.rehearse()
        _remember_detours(reader.client)
        try:
            return run.go()
        finally:
            # The command may have replaced servers.
            _remember_detours(reader.client)


def _servers_file(client: ApiClient) -> Path:
    return user_state_dir(os.environ) / f"api-servers-{hashlib.sha256(client.url.encode()).hexdigest()[:12]}"


def _detours(client: ApiClient, arguments: Namespace) -> list[str]:
    """A roll that stopped may have left the kubeconfig's own server down, and then no report can be read."""
    words, port = list(arguments.servers), parse_address(client.url).port
    with suppress(BadInput):
        words += read_text(_servers_file(client)).split()
    return [str(parse_address(word, default_port=port)) for word in words]


def _remember_detours(client: ApiClient) -> None:
    with suppress(OSError):
        (file := _servers_file(client)).parent.mkdir(0o700, parents=True, exist_ok=True)
        file.write_text("".join(f"{server}\n" for server in client.detours))


def _abort(reader: FleetReader, arguments: Namespace) -> int:
    dry_run = arguments.dry_run
    found = edit(reader, lambda draft: abort_roll(draft, operator_name(), arguments.force), dry_run)
    line = "No roll is unfinished"
    if found:
        gave, lifted = ("Would give", "lift") if dry_run else ("Gave", "lifted")
        line = f"{gave} up the roll, with {found.tally}"
        line += f", and {lifted} any drain that it held on {found.server}" if found.server else ""
    answer = {"aborted": bool(found)} | ({"dry_run": True} if dry_run else {})
    return finish(arguments, answer, f"{line} ({reader.client})")
