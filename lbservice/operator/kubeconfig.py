"""Chooses a context by kubectl's rules, from one kubeconfig or from the several that KUBECONFIG lists."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lbservice.base.address import parse_address
from lbservice.base.documents import decode_as
from lbservice.base.errors import BadInput
from lbservice.base.text import quoted
from lbservice.config import values
from lbservice.config.files import read_text
from lbservice.config.yaml_document import parse_yaml

_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")

Table = dict[str, Any]


@dataclass(frozen=True, slots=True)
class KubeContext:
    """The paths in its tables are absolute."""

    name: str
    cluster_name: str
    cluster: Table
    user: Table = field(repr=False)

    @property
    def url(self) -> str:
        server = self.cluster.get("server")
        if not isinstance(server, str):
            raise BadInput(f"the cluster {quoted(self.cluster_name)} has no server")
        url = server.strip() if "://" in server else f"https://{server.strip()}"
        parse_address(url)
        return url.rstrip("/")

    @property
    def verifies(self) -> bool:
        return not values.boolean(self.cluster.get("insecure-skip-tls-verify", False))

    @property
    def has_own_authority(self) -> bool:
        """If so, a server that passes verification is this cluster's, and not just anyone's."""
        return self.verifies and any(key.startswith("certificate-authority") for key in self.cluster)


def choose_context(kubeconfig: str | None, name: str | None, environment: Mapping[str, str]) -> KubeContext:
    """The first file to name an entry, or a current context, wins."""
    entries: dict[str, dict[str, Table]] = {"context": {}, "cluster": {}, "user": {}}
    for path in _files(kubeconfig, environment):
        text = read_text(path)
        try:
            document = decode_as(parse_yaml(text), Table) if text.strip() else {}
            name = name or decode_as(document.get("current-context") or "", str)
            for kind, known in entries.items():
                entries[kind] = _entries(document, kind, path.absolute().parent) | known
        except BadInput as error:
            raise BadInput(f"{path}: {error}") from None

    def find(kind: str, wanted: object) -> Table:
        if not isinstance(wanted, str) or wanted not in entries[kind]:
            lack = f"no {kind} named {quoted(wanted)}" if wanted else f"chosen no {kind}"
            raise BadInput(f"the kubeconfig has {lack}; it has {', '.join(entries[kind]) or 'none'}")
        return entries[kind][wanted]

    context = find("context", name)
    cluster = find("cluster", context.get("cluster"))
    user = find("user", context["user"]) if "user" in context else {}
    return KubeContext(str(name), context["cluster"], cluster, user)


def _files(kubeconfig: str | None, environment: Mapping[str, str]) -> list[Path]:
    if kubeconfig or not environment.get("KUBECONFIG"):
        return [Path(kubeconfig or "~/.kube/config").expanduser()]
    listed = [Path(name).expanduser() for name in environment["KUBECONFIG"].split(os.pathsep) if name]
    if not (found := [path for path in listed if path.exists()]):
        raise BadInput(f"KUBECONFIG: {quoted(environment['KUBECONFIG'])} does not exist")
    return found


def _entries(document: Table, kind: str, folder: Path) -> dict[str, Table]:
    entries: dict[str, Table] = {}
    for entry in decode_as(document.get(f"{kind}s") or [], list[Table]):
        name = decode_as(entry.get("name") or "", str)
        if name in entries:
            raise BadInput(f"two {kind}s are named {quoted(name)}")
        table = {key: value for key, value in decode_as(entry.get(kind) or {}, Table).items() if value}
        for key in table.keys() & _PATH_KEYS:
            table[key] = str(folder / decode_as(table[key], str))
        plugin = decode_as(table.get("exec", {}), Table)
        if os.sep in (command := decode_as(plugin.get("command") or "", str)):
            table["exec"] = plugin | {"command": str(folder / command)}
        entries[name] = table
    return entries
