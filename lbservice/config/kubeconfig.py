"""Reads a kubeconfig: one context's server and credentials."""

import base64
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from lbservice.base.address import Address
from lbservice.base.errors import BadInput, blaming
from lbservice.base.text import printable, quoted
from lbservice.config import values
from lbservice.config.fields import Fields
from lbservice.config.files import check_token
from lbservice.net.tls import Pem

_MOST_ENTRIES = 2000
_TOP_KEYS = ["clusters", "users", "contexts", "current-context"]
_CA, _CERT, _KEY = "certificate-authority", "client-certificate", "client-key"
_KEYS = {
    "context": ["cluster", "user"],
    "cluster": ["server", _CA, f"{_CA}-data", "tls-server-name", "insecure-skip-tls-verify", "proxy-url"],
    "user": [_CERT, f"{_CERT}-data", _KEY, f"{_KEY}-data", "token", "tokenFile", "exec", "auth-provider"],
}


class UnsupportedPlugin(BadInput):
    """The credentials come from a program, which the service never runs."""


@dataclass(frozen=True, slots=True)
class Kubeconfig:
    server: Address
    plaintext: bool
    path_prefix: str
    proxy_url: str | None = field(repr=False)
    server_name: str | None
    insecure: bool
    ca: Pem | Path | None
    cert: Pem | Path | None
    key: Pem | Path | None
    token: str | Path | None = field(repr=False)


def parse_kubeconfig(
    text: str, path: Path, context_name: str | None = None, has_own_credentials: bool = False
) -> Kubeconfig:
    """``has_own_credentials`` makes a plugin that we cannot run no error, since it is not needed."""
    # Imported late, so that a service with no kubeconfig does not hold PyYAML.
    from lbservice.config.yaml_document import parse_yaml

    with blaming(path):
        return _read(parse_yaml(text), path, context_name, has_own_credentials)


def _check_kind(document: object) -> None:
    if not isinstance(document, dict):
        raise BadInput("it is not a kubeconfig", "give one such as kubelet.conf")
    if "clusters" not in document:
        kind = document.get("kind")
        if isinstance(kind, str) and kind.lower() != "config":
            raise BadInput(
                f"its kind is {quoted(kind)}, so it is not a kubeconfig", "give one such as kubelet.conf"
            )


def _read(document: object, path: Path, context_name: str | None, has_own_credentials: bool) -> Kubeconfig:
    _check_kind(document)
    top = Fields(document, _TOP_KEYS, foreign=True)
    context_name = context_name or top.get("current-context", values.text, None)
    has_contexts = bool(context_name or top.raw("contexts"))
    context = _entry(top, "context", context_name) if has_contexts else Fields({}, [])
    cluster = _entry(top, "cluster", context.get("cluster", values.text, None))
    user_name = context.get("user", values.text, None)
    has_user = user_name if has_contexts else top.raw("users")
    user = _entry(top, "user", user_name) if has_user else Fields({}, [])

    for key in ("exec", "auth-provider"):
        if key in user and not has_own_credentials:
            plugin = Fields(user.raw(key), ["command", "name"], user.path(key), foreign=True)
            name = plugin.get("command", values.text, None) or plugin.get("name", values.text, "")
            problem = f"{user.label(key)}: the plugin {quoted(name)} is not supported"
            raise UnsupportedPlugin(problem, "set check.token_file or check.cert (--token-file, --cert)")

    def file(value: object) -> Path:
        # The error for a missing file would repeat it, and it may be a private key.
        if values.text(value).startswith(("LS0tLS1CRUdJ", "-----BEGIN")):
            raise BadInput("it holds the data, and not a path", "add -data to the key's name")
        if not values.text(value).isprintable():
            raise BadInput("not a path")
        return path.parent / values.text(value)

    def pem(fields: Fields, key: str) -> Pem | Path | None:
        data = fields.get(f"{key}-data", inline_data, None)
        return Pem(data, f"{key}-data in {path}") if data else fields.get(key, file, None)

    return Kubeconfig(
        server=cluster.need("server", values.address),
        plaintext=cluster.need("server", values.text).lower().startswith("http://"),
        path_prefix=cluster.need("server", _path_prefix),
        proxy_url=cluster.get("proxy-url", values.text, None),
        server_name=cluster.get("tls-server-name", values.host, None),
        insecure=cluster.get("insecure-skip-tls-verify", values.boolean, False),
        ca=pem(cluster, _CA),
        cert=pem(user, _CERT),
        key=pem(user, _KEY),
        token=user.get("tokenFile", file, None)
        or user.get("token", lambda value: check_token(_refuse_redacted(values.text(value)), "it"), None),
    )


def _path_prefix(value: object) -> str:
    path = re.sub(r"^(\w+://)?[^/?#]*|[?#].*", "", values.text(value))
    return quote(path.rstrip("/"), safe="/%:~=+,", errors="replace")


def _entry(top: Fields, kind: str, name: str | None) -> Fields:
    """The named entry of ``clusters``, ``users`` or ``contexts``; with no name, the only one."""
    listed = top.raw(f"{kind}s") or []
    entries: dict[str, object] = {}
    if isinstance(listed, list) and len(listed) > _MOST_ENTRIES:
        raise BadInput(f"it has more than the limit of {_MOST_ENTRIES:,} {kind}s")
    for item in listed if isinstance(listed, list) else [listed]:
        entry = Fields(item, ["name", kind], f"{kind}s", foreign=True)
        entries.setdefault(entry.get("name", values.text, ""), entry.raw(kind))
    if name is None or name not in entries:
        matches = [other for other in entries if name is None or other.lower() == name.lower()]
        if len(matches) != 1:
            has = f"it has {printable(', '.join(entries), 200)}" if entries else "it has none"
            wanted = f"no {kind} is named {quoted(name)}" if name else f"no {kind} is chosen"
            raise BadInput(f"{wanted}; {has}")
        name = matches[0]
    table = entries[name] if isinstance(entries[name], dict) else {}
    return Fields(table, _KEYS[kind], f"{kind} {quoted(name)}", foreign=True)


def inline_data(value: object) -> bytes:
    """The value of a key such as ``client-key-data``."""
    if not isinstance(value, str):
        raise BadInput("expected base64 text")
    _refuse_redacted(value)
    if "-----BEGIN" in value:
        return value.encode(errors="replace")
    try:
        return base64.b64decode("".join(value.split()), validate=True)
    except ValueError:
        raise BadInput("not valid base64", "copy it again, or for a path take -data off the key") from None


def _refuse_redacted(value: str) -> str:
    if value.strip().startswith(("DATA+OMITTED", "REDACTED")):
        raise BadInput("its value was left out", "kubectl config view needs --raw to show it")
    return value
