"""The kubelet: where its kubeconfig points, and where its connection goes."""

import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import yaml

from lbservice.base.address import Address
from lbservice.base.errors import BadInput, MissingFile, Refused
from lbservice.base.text import printable, span
from lbservice.cli.host.sockets import connections_of
from lbservice.cli.host.units import main_process, systemctl
from lbservice.config.credentials import SecretReader
from lbservice.config.files import read_text
from lbservice.config.kubeconfig import UnsupportedPlugin, parse_kubeconfig
from lbservice.net.tls import ClientTls
from lbservice.operator.tls import TlsContext

UNIT = "kubelet.service"
_REQUEST_TIMEOUT = 10.0
# A connection that lasts this long has got through TLS.
_LASTING = 2.0
_TEXT = "tag:yaml.org,2002:str"


class Target(NamedTuple):
    """A kubeconfig's ``server`` and ``tls-server-name``."""

    url: str
    name: str | None


def _get(mapping: Any, key: str) -> Any:
    return next((value for name, value in mapping.value if name.value == key), None)


def _named(entries: Any, name: Any) -> Any:
    matches = (e for e in entries.value if name is None or _get(e, "name").value == name.value)
    return next(matches)


def _cluster_in(top: Any) -> Any:
    context = _get(_named(_get(top, "contexts"), _get(top, "current-context")), "context")
    return _get(_named(_get(top, "clusters"), _get(context, "cluster")), "cluster")


def ips_of(host: str) -> set[str]:
    with suppress(OSError):
        return {str(found[4][0]) for found in socket.getaddrinfo(host, None)}
    return set()


def replace_file(path: Path, content: bytes, like: Path | None = None) -> None:
    """All at once, through any link, and with the owner and mode of ``like``. Otherwise it is private."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".lbservice") as scratch:
        draft = Path(scratch, path.name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if like:
            os.chown(draft, like.stat().st_uid, like.stat().st_gid)
        draft.chmod(like.stat().st_mode if like else 0o600)
        draft.replace(path)


class Kubeconfig:
    """As it was when this was made."""

    def __init__(self, path: Path, text: str | None = None) -> None:
        self.path = path
        self.text = read_text(path) if text is None else text
        self.parsed = parse_kubeconfig(self.text, path)
        self.server = self.parsed.server
        try:
            self.target = Target(
                _get(_cluster_in(yaml.compose(self.text)), "server").value, self.parsed.server_name
            )
        except (AttributeError, StopIteration, TypeError, yaml.YAMLError):
            raise BadInput(f"{path} is not laid out as a kubelet's kubeconfig is") from None

    @classmethod
    def of_kubelet(cls, path: Path) -> "Kubeconfig":
        try:
            return cls(path)
        except MissingFile as error:
            fix = "join the node first, or give --kubeconfig. On k3s, RKE2, k0s and Talos, use the chart"
            raise BadInput(str(error), fix) from None
        except UnsupportedPlugin as error:
            fix = (
                "adopt must test a request with the kubelet's own credentials, and runs no plugin. "
                "Use the chart, which has its own credentials, and list the kubelet's endpoint in steer"
            )
            raise BadInput(error.problem, fix) from None

    def pointed_at(self, target: Target) -> "Kubeconfig":
        """Edits the YAML's nodes, so that every other value keeps its type and its spelling."""
        top: Any = yaml.compose(self.text)
        cluster, style = _cluster_in(top), '"' if top.flow_style else None
        changes = {"server": target.url, "tls-server-name": target.name}
        cluster.value = [entry for entry in cluster.value if entry[0].value not in changes]
        for key, value in changes.items():
            if value:
                cluster.value.append([yaml.ScalarNode(_TEXT, text, style=style) for text in (key, value)])
        return Kubeconfig(self.path, yaml.serialize(top, width=2**31, allow_unicode=True))

    def get(self, path: str) -> httpx.Response:
        """Asks as the kubelet would."""
        kube, files = self.parsed, SecretReader()
        tls = ClientTls(files.pem(kube.ca), files.pem(kube.cert), files.pem(kube.key), not kube.insecure)
        trust: Any = TlsContext(tls, [kube.server_name] if kube.server_name else [])
        headers = (
            {"Authorization": f"Bearer {files.token(kube.token)}"}
            if kube.token and not kube.plaintext
            else {}
        )
        url = self.target.url.rstrip("/") + path
        try:
            with httpx.Client(verify=trust, trust_env=False, timeout=_REQUEST_TIMEOUT) as client:
                return client.get(url, headers=headers)
        except httpx.HTTPError as error:
            raise Refused(
                f"{self.server} does not answer the kubelet's request: {printable(str(error))}"
            ) from None

    def prove(self) -> None:
        """Only a user whom the cluster knows may ask for this path."""
        if (status := self.get("/api").status_code) != 200:
            raise Refused(f"{self.server} answers the kubelet's request with HTTP {status}")


def attempts(limit: float) -> Iterator[None]:
    deadline = time.monotonic() + limit
    yield
    while time.monotonic() < deadline:
        time.sleep(0.25)
        yield


def connections_to(server: Address) -> set[Address]:
    """The local end of each that the kubelet has."""
    ends = {Address(ip, server.port) for ip in ips_of(server.host)}
    return {local for local, peer in connections_of(main_process(UNIT)) if peer in ends}


def restart(limit: float) -> None:
    systemctl("restart", UNIT, limit=limit)


def wait_for_connection(server: Address, limit: float) -> None:
    first_seen: dict[Address, float] = {}
    for _ in attempts(limit):
        now = time.monotonic()
        first_seen = {end: first_seen.get(end, now) for end in connections_to(server)}
        if any(now - then >= _LASTING for then in first_seen.values()):
            return
    raise Refused(
        f"the kubelet did not connect to {server} within {span(limit)}", "see journalctl -u kubelet"
    )
