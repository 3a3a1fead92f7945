"""Finds the running service and its token, and calls its API."""

import getpass
import http.client
import json
import os
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lbservice.base.address import parse_address
from lbservice.base.errors import BadInput, Refused
from lbservice.base.text import describe_os_error, printable
from lbservice.cli.exits import Unreachable
from lbservice.config.fields import parse_json
from lbservice.config.files import read_file, read_token
from lbservice.config.load import user_state_dir
from lbservice.config.settings import DEFAULT_ADMIN
from lbservice.store.folder import CONTACT_FILE, TOKEN_FILE

SYSTEM_STATE_DIR = Path("/var/lib/lbservice")
_TIMEOUT = 20.0


def user_name() -> str:
    with suppress(KeyError, OSError):
        return (os.environ.get("SUDO_USER") or getpass.getuser()).encode("ascii", "replace").decode()
    return ""


def _contact_in(folder: Path) -> dict[str, str]:
    with suppress(BadInput):
        contact = parse_json(read_file(folder / CONTACT_FILE), CONTACT_FILE)
        if isinstance(contact, dict):
            return contact
    return {}


class Client:
    def __init__(
        self, admin: str | None, state_dir: str | None, token_file: str | None, ca: str | None
    ) -> None:
        folders = [Path(state_dir)] if state_dir else [user_state_dir(os.environ), SYSTEM_STATE_DIR]
        contacts = [_contact_in(folder) for folder in folders]
        self._ca = ca
        self._token_files = (
            [Path(token_file)]
            if token_file
            else [
                Path(contact.get("token_file") or folder / TOKEN_FILE)
                for folder, contact in zip(folders, contacts, strict=True)
            ]
        )
        # A folder may be left from a service that has stopped, so each address is tried.
        urls = [admin] if admin else [contact["url"] for contact in contacts if contact.get("url")]
        self._urls = [url.strip() for url in urls] or [str(DEFAULT_ADMIN)]
        self._certificates = {parse_address(c["url"]): c.get("cert") for c in contacts if c.get("url")}

    def call(self, method: str, path: str, body: object = None) -> Any:
        tokens, problems = [], []
        for file in self._token_files:
            try:
                tokens.append(read_token(file))
            except BadInput as error:
                problems.append(str(error))
        for token in tokens or [""]:
            status, answer = self._send(method, path, body, token)
            if status != 401:
                break
        if status == 401:
            found = (
                "; ".join(problems) if not tokens else f"the one in {self._token_files[0]} is not accepted"
            )
            raise Refused(f"this needs the admin token, but {found}. Use sudo, --state-dir or --token-file")
        if status != 200:
            raise Refused(printable(str(answer.get("error", f"HTTP {status}")), 1000))
        return answer

    def _send(self, method: str, path: str, body: object, token: str) -> tuple[int, Any]:
        headers = {"Content-Type": "application/json", "X-Actor": printable(user_name(), 64)}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        cause = ""
        for url in self._urls:
            connection = self._connection(url)
            prefix = urlsplit(url).path.rstrip("/") if "://" in url else ""
            try:
                connection.request(method, prefix + path, None if body is None else json.dumps(body), headers)
                response = connection.getresponse()
                answer = json.loads(response.read())
                if not isinstance(answer, dict):
                    raise ValueError
                return response.status, answer
            except OSError as error:
                cause = describe_os_error(error)
                if not isinstance(error, ConnectionRefusedError):
                    break
            except (http.client.HTTPException, ValueError):
                cause = "what answers there is not its API"
                break
            finally:
                connection.close()
        raise Unreachable(f"cannot reach lbservice at {url}: {cause}. If it runs elsewhere, give --admin")

    def _connection(self, url: str) -> http.client.HTTPConnection:
        address = parse_address(url)
        own_certificate = self._certificates.get(address)
        scheme = urlsplit(url).scheme if "://" in url else "https" if self._ca or own_certificate else "http"
        if scheme == "http":
            return http.client.HTTPConnection(*address, timeout=_TIMEOUT)
        try:
            context = ssl.create_default_context(cafile=self._ca or own_certificate)
        except OSError as error:
            raise BadInput(f"cannot load {self._ca or own_certificate}: {describe_os_error(error)}") from None
        if own_certificate and not self._ca:
            # The service's own certificate is pinned, and need not name the loopback address.
            context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
            context.check_hostname = False
        return http.client.HTTPSConnection(*address, timeout=_TIMEOUT, context=context)
