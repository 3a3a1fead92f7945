"""``lbservice report``: one file to attach to a bug report."""

import json
import os
import platform
import ssl
import sys
import time
from argparse import ArgumentParser, Namespace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lbservice.base.errors import Refused
from lbservice.base.text import describe_os_error, rfc3339
from lbservice.cli.client import Client
from lbservice.cli.remote import get_pools
from lbservice.terminal.exits import Exit
from lbservice.terminal.output import finish, note, write

_PACKAGES = ("lbservice", "twisted", "klein", "pyopenssl", "cryptography", "msgspec")


def report_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="the file to write, or - for standard output (default: lbservice-report-TIME.json)",
    )


def _part(client: Client, path: str) -> Any:
    """A report is wanted most when something is broken, so a part that cannot be had says why."""
    try:
        return client.call("GET", path)
    except Refused as error:
        note(f"The report lacks {path}: {error}")
        return {"error": str(error)}


def _gather(client: Client, arguments: Namespace) -> dict[str, Any]:
    pools = get_pools(client, arguments)
    paths = {pool["name"]: f"/api/pools/{pool['name']}" for pool in pools}
    return {
        "written": rfc3339(time.time()),
        "versions": {
            "service": pools[0]["version"],
            "command": {name: version(name) for name in _PACKAGES}
            | {
                "python": platform.python_version(),
                "openssl": ssl.OPENSSL_VERSION,
                "system": platform.platform(),
            },
        },
        "settings": _part(client, "/api/settings"),
        "pools": pools,
        "incidents": {name: _part(client, f"{path}/incidents?limit=100") for name, path in paths.items()},
        "history": {name: _part(client, f"{path}/history?limit=1000") for name, path in paths.items()},
    }


def report(arguments: Namespace) -> int:
    text = json.dumps(_gather(Client.from_flags(arguments), arguments), indent=2)
    if arguments.output == "-":
        write(text, sys.stdout)
        return Exit.DONE
    path = Path(arguments.output or time.strftime("lbservice-report-%Y%m%dT%H%M%SZ.json", time.gmtime()))
    try:
        # A name that can be guessed may be a link that someone left in a shared folder.
        with open(
            path, "w" if arguments.output else "x", opener=lambda name, flags: os.open(name, flags, 0o600)
        ) as file:
            file.write(text + "\n")
    except OSError as error:
        raise Refused(f"cannot write {path}: {describe_os_error(error)}") from None
    line = f"Wrote {path}. It holds no token or key, but it does name hosts, files and who made changes."
    return finish(arguments, {"file": str(path)}, line)
