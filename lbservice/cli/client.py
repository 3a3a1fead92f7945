"""Finds the running service and its token, and calls its API."""

import http.client
import json
import os
import ssl
from argparse import Namespace
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

import msgspec

from lbservice.base.address import Address, is_loopback, parse_address
from lbservice.base.errors import BadInput, Refused
from lbservice.base.text import describe_os_error, printable
from lbservice.config.files import read_file, read_token
from lbservice.config.places import DEFAULT_ADMIN, user_state_dir
from lbservice.store.folder import CONTACT_FILE, TOKEN_FILE
from lbservice.terminal.exits import Unreachable
from lbservice.terminal.user import user_name

SYSTEM_STATE_DIR = Path("/var/lib/lbservice")
_TIMEOUT = 20.0


class Contact(msgspec.Struct):
    """What a service leaves in its state folder, for the commands to find it by."""

    token_file: str
    url: str = ""
    cert: str | None = None
    # What it was started with, and in which folder.
    flags: list[str] | None = None
    cwd: str = "/"


class _Token(NamedTuple):
    file: str
    # The address that was recorded beside a token that we found, if any.
    home: Address | None
    was_found: bool

    def header_for(self, connection: http.client.HTTPConnection) -> bytes:
        secret = read_token(Path(self.file))
        if not self._may_travel(connection):
            raise BadInput(f"the token in {self.file} is not sent unencrypted to another host")
        return f"Bearer {secret}".encode()

    def _may_travel(self, connection: http.client.HTTPConnection) -> bool:
        """A token that nobody named leaves this host only encrypted, or for its own service."""
        # By the connected socket, since a name such as "x.localhost" can resolve to anywhere.
        ours, theirs = connection.sock.getsockname()[0], connection.sock.getpeername()[0]
        return (
            not self.was_found
            or isinstance(connection, http.client.HTTPSConnection)
            or (connection.host, connection.port) == self.home
            or theirs == ours
            or is_loopback(theirs)
        )


def state_folders(state_dir: str | None) -> list[Path]:
    return [Path(state_dir)] if state_dir else [user_state_dir(os.environ), SYSTEM_STATE_DIR]


def contact_in(folder: Path) -> Contact:
    with suppress(BadInput, msgspec.DecodeError):
        return msgspec.json.decode(read_file(folder / CONTACT_FILE), type=Contact)
    return Contact(str(folder / TOKEN_FILE))


class Client:
    def __init__(
        self, admin: str | None, state_dir: str | None, token_file: str | None, ca: str | None
    ) -> None:
        contacts = [contact_in(folder) for folder in state_folders(state_dir)]
        self._ca = ca
        found = [_Token(c.token_file, parse_address(c.url) if c.url else None, True) for c in contacts]
        self._tokens = [_Token(token_file, None, False)] if token_file else found
        # A folder may be left from a service that has stopped, so each address is tried.
        self._urls = [admin.strip()] if admin else [c.url for c in contacts if c.url] or [str(DEFAULT_ADMIN)]
        self._certificates = {parse_address(c.url): c.cert for c in contacts if c.url}

    @classmethod
    def from_flags(cls, arguments: Namespace) -> Self:
        return cls(arguments.admin, arguments.state_dir, arguments.token_file, arguments.ca)

    def call(self, method: str, path: str, body: object = None) -> Any:
        problems = []
        for token in self._tokens:
            status, answer, problem = self._send(method, path, body, token)
            if status == 200:
                return answer
            if status != 401:
                raise Refused(printable(str(answer.get("error", f"HTTP {status}")), 1000))
            problems.append(problem)
        found = "; ".join(problems)
        raise Refused(f"this needs the admin token, but {found}. Use sudo, --state-dir or --token-file")

    def _send(self, method: str, path: str, body: object, token: _Token) -> tuple[int, Any, str]:
        """The status, the answer, and what was wrong with the token if the status is 401."""
        headers = {"Content-Type": b"application/json", "X-Actor": printable(user_name(), 64).encode()}
        for url in self._urls:
            try:
                with closing(self._connection(url)) as connection:
                    target = (urlsplit(url).path.rstrip("/") if "://" in url else "") + path
                    connection.connect()
                    try:
                        headers["Authorization"] = token.header_for(connection)
                        problem = f"the one in {token.file} is not accepted"
                    except BadInput as withheld:
                        # Reading may need no token.
                        problem = str(withheld)
                    connection.request(method, target, None if body is None else json.dumps(body), headers)
                    response = connection.getresponse()
                    return response.status, msgspec.json.decode(response.read(), type=dict), problem
            except OSError as error:
                cause = describe_os_error(error)
                if not isinstance(error, ConnectionRefusedError):
                    break
            except (http.client.HTTPException, msgspec.DecodeError):
                cause = "something else answers at that address"
                break
        raise Unreachable(f"cannot reach lbservice at {url}: {cause}. If it runs elsewhere, give --admin")

    def _connection(self, url: str) -> http.client.HTTPConnection:
        address = parse_address(url)
        trusted = self._ca or self._certificates.get(address)
        if urlsplit(url).scheme == "http" if "://" in url else not trusted:
            return http.client.HTTPConnection(*address, timeout=_TIMEOUT)
        try:
            context = ssl.create_default_context(cafile=trusted)
        except OSError as error:
            raise BadInput(f"cannot load {trusted}: {describe_os_error(error)}") from None
        if trusted and not self._ca:
            # The service's own certificate is pinned, and need not name the loopback address.
            context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
            context.check_hostname = False
        return http.client.HTTPSConnection(*address, timeout=_TIMEOUT, context=context)
