"""A watched file of servers: one address a line, or the JSON that k3s saves."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from lbservice.base.address import Address, parse_address
from lbservice.base.errors import BadInput, blaming
from lbservice.config import values
from lbservice.config.credentials import Stamp, stamp_of
from lbservice.config.fields import Fields, parse_json
from lbservice.config.files import read_text

# A file must have been left alone for this long, or its writer may be between two lines.
_SETTLE = 0.5
_SETTLE_UNFINISHED_LINE = 2.0


@dataclass(frozen=True, slots=True)
class ServerFile:
    servers: tuple[Address, ...]
    default: Address | None = None


def parse_server_file(text: str, source: object, port: int | None = None) -> ServerFile:
    def address(value: object) -> Address:
        return parse_address(values.text(value), default_port=port)

    addresses = values.list_of(address, values.MAX_SERVERS)
    if text.lstrip().startswith("{"):
        saved = Fields(parse_json(text, source), ["ServerURL", "ServerAddresses"], str(source), foreign=True)
        return ServerFile(saved.get("ServerAddresses", addresses, ()), saved.get("ServerURL", address, None))
    servers: dict[Address, None] = {}
    for number, line in enumerate(text.split("\n"), start=1):
        with blaming(f"{source}: line {number}"):
            servers.update(dict.fromkeys(addresses(line.partition("#")[0].replace('"', ""))))
        if len(servers) > values.MAX_SERVERS:
            raise BadInput(f"{source}: more than the limit of {values.MAX_SERVERS} servers")
    return ServerFile(tuple(servers))


class FileReader:
    """``read`` blocks."""

    def __init__(self, path: Path, port: int | None) -> None:
        self._path = path
        self._port = port
        self._seen: tuple[Stamp, float] = (None, 0.0)
        self._accepted: tuple[Stamp, ServerFile] | None = None

    def read(self, known: Collection[Address]) -> ServerFile | None:
        """None while the file may still be being written."""
        stamp = stamp_of(self._path)
        if self._accepted and self._accepted[0] == stamp:
            return self._accepted[1]
        text = read_text(self._path)
        if stamp is None or stamp != stamp_of(self._path):
            return None
        if stamp != self._seen[0]:
            self._seen = (stamp, time.monotonic() - max(time.time() - stamp[2] / 1e9, 0))
        tail = "" if text.lstrip().startswith("{") else text.rpartition("\n")[2].strip()
        if time.monotonic() - self._seen[1] < (_SETTLE_UNFINISHED_LINE if tail else _SETTLE):
            return None
        names = {str(address) for address in known}
        if tail and tail not in names and any(name.startswith(tail) for name in names):
            raise BadInput(f"{self._path}: its last line looks cut off", "if it is whole, add a newline")
        self._accepted = (stamp, parse_server_file(text, self._path, self._port))
        return self._accepted[1]
