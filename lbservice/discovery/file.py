"""A watched file of servers: one address a line, or the JSON that k3s saves."""

import re
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from lbservice.base.address import Address, parse_address
from lbservice.base.documents import parse_json
from lbservice.base.errors import BadInput, blaming
from lbservice.base.text import quoted
from lbservice.config import values
from lbservice.config.credentials import Stamp, stamp_of
from lbservice.config.fields import Fields
from lbservice.config.files import read_text
from lbservice.config.structure import check_json_structure

# A file must have been left alone for this long, or its writer may be between two lines.
_SETTLE = 0.5
_SETTLE_UNFINISHED_LINE = 2.0
_MOST_ENTRIES = values.MOST_REPEATS * values.MAX_SERVERS
# "[masters]" and "servers:" would pass for hosts when the settings supply the port. "//" starts no comment.
_NO_ADDRESS = re.compile(r"\[[\w-]+\]|[\w-]+:|//.*")
_FORMAT = "write one host:port a line, with # before a comment"


@dataclass(frozen=True, slots=True)
class ServerFile:
    servers: tuple[Address, ...]
    default: Address | None = None


def parse_server_file(text: str, source: object, port: int | None = None) -> ServerFile:
    def address(value: object) -> Address:
        return parse_address(values.text(value), default_port=port)

    addresses = values.list_of(address, values.MAX_SERVERS)
    if text.lstrip().startswith("{"):
        with blaming(source):
            check_json_structure(text)
        saved = Fields(parse_json(text, source), ["ServerURL", "ServerAddresses"], str(source), foreign=True)
        if not (saved.mentions("ServerURL") or saved.mentions("ServerAddresses")):
            raise BadInput(f"{source} is JSON, but has no ServerAddresses", _FORMAT)
        default = saved.get("ServerURL", address, None)
        default = default and Address(default.host, port or default.port)
        return ServerFile(saved.get("ServerAddresses", addresses, ()), default)
    servers: list[Address] = []
    for number, line in enumerate(text.split("\n"), start=1):
        if entries := line.partition("#")[0].replace('"', "").strip(" \t,;"):
            with blaming(f"{source}: line {number}"):
                if _NO_ADDRESS.fullmatch(entries):
                    raise BadInput(f"{quoted(entries)} is not an address", _FORMAT)
                servers += map(address, values.split_addresses(entries)[: _MOST_ENTRIES + 1])
            if len(servers) > _MOST_ENTRIES:
                break
    if len(servers) > _MOST_ENTRIES or len(set(servers)) > values.MAX_SERVERS:
        raise BadInput(f"{source}: more than the limit of {values.MAX_SERVERS} servers")
    return ServerFile(tuple(dict.fromkeys(servers)))


class FileReader:
    """``read`` blocks."""

    def __init__(self, path: Path, port: int | None) -> None:
        self._path = path
        self._port = port
        self._seen: tuple[Stamp, float] = (None, 0.0)
        self._parsed: tuple[Stamp, ServerFile | str] | None = None

    def read(self, known: Collection[Address]) -> ServerFile | None:
        """None while the file may still be being written."""
        stamp = stamp_of(self._path)
        if self._parsed and self._parsed[0] == stamp:
            return self._result(self._parsed[1])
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
        try:
            self._parsed = (stamp, parse_server_file(text, self._path, self._port))
        except BadInput as error:
            self._parsed = (stamp, str(error))
        return self._result(self._parsed[1])

    @staticmethod
    def _result(parsed: ServerFile | str) -> ServerFile:
        if isinstance(parsed, str):
            raise BadInput(parsed)
        return parsed
