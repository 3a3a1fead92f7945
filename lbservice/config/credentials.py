"""Loads what a pool's checks and discovery need from disk. All of it blocks."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from lbservice.base.address import Address
from lbservice.base.errors import BadInput, MissingFile
from lbservice.config.files import check_token, decode_text, read_file
from lbservice.config.kubeconfig import Kubeconfig, parse_kubeconfig
from lbservice.config.settings import PoolSettings
from lbservice.net.channel import ServerAccess
from lbservice.net.tls import ClientTls, Pem

Stamp = tuple[int, int, int, int] | None
# System trust bundles are larger than anything that people write.
_LARGEST_PEM = 4 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class Credentials:
    """Two are equal when they were made from the same bytes."""

    check_type: str
    access: ServerAccess = field(compare=False)
    kubeconfig_server: Address | None = None
    # True until the kubeconfig exists: there is nothing to discover with.
    waiting: bool = False
    warnings: tuple[str, ...] = ()
    digest: bytes = b""
    stamps: dict[Path, Stamp] = field(default_factory=dict, compare=False)

    @property
    def check_access(self) -> ServerAccess:
        return self.access if self.check_type in ("tls", "https") else ServerAccess()


def connection_inputs(pool: PoolSettings, credentials: Credentials) -> object:
    """All that shapes our own connections to a pool's servers. When it changes, they are made again."""
    return (credentials, pool.check, pool.proxy, pool.proxy_protocol, pool.discovery.name)


def stamps_of(paths: Iterable[Path]) -> dict[Path, Stamp]:
    stamps: dict[Path, Stamp] = {}
    for path in paths:
        try:
            found = path.stat()
            stamps[path] = (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        except OSError:
            stamps[path] = None
    return stamps


def read_pem(path: Path) -> Pem:
    return Pem(read_file(path, _LARGEST_PEM), str(path))


@contextmanager
def blaming(setting: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise type(error)(f"{setting}: {error}") from None


class _Reader:
    """Notes every file that it reads, so that they can be watched."""

    def __init__(self) -> None:
        self.stamps: dict[Path, Stamp] = {}
        self.digest = hashlib.sha256()
        self._pems: dict[Path, Pem] = {}

    def text(self, path: Path) -> str:
        self.stamps.update(stamps_of([path]))
        data = read_file(path)
        self.digest.update(data)
        return decode_text(data, path)

    def pem(self, source: Pem | Path | None) -> Pem | None:
        if not isinstance(source, Path):
            return source
        # Read once, so that a file that is both certificate and key cannot rotate between the two.
        if source not in self._pems:
            self.stamps.update(stamps_of([source]))
            self._pems[source] = read_pem(source)
            self.digest.update(self._pems[source].data)
        return self._pems[source]

    def token(self, source: str | Path | None) -> str | None:
        return check_token(self.text(source), source) if isinstance(source, Path) else source


def load_credentials(pool: PoolSettings, may_wait: bool = True) -> Credentials:
    """With ``may_wait``, a kubeconfig that is not there yet gives tcp checks instead of an error."""
    reader = _Reader()
    try:
        return _load(pool, reader)
    except MissingFile as error:
        is_kubeconfigs = str(error).startswith(f"{pool.label('kubeconfig')}: ")
        if not (is_kubeconfigs and may_wait):
            raise
        if not (pool.servers or pool.default or pool.discovery.needs_no_server):
            raise BadInput(f"{error}; to start before it does, also name a server or a default") from None
        warning = f"{error}; using tcp checks until it does"
        return Credentials("tcp", ServerAccess(), waiting=True, warnings=(warning,), stamps=reader.stamps)


def _load(pool: PoolSettings, reader: _Reader) -> Credentials:
    check = pool.check
    kube: Kubeconfig | None = None
    ca = cert = key = token = None
    if pool.kubeconfig:
        with blaming(pool.label("kubeconfig")):
            kube = parse_kubeconfig(reader.text(pool.kubeconfig), pool.kubeconfig, pool.context)
            ca = None if check.ca else reader.pem(kube.ca)
            cert, key = (None, None) if check.cert else (reader.pem(kube.cert), reader.pem(kube.key))
            token = None if check.token_file else reader.token(kube.token)
    with blaming(pool.label("check.ca")):
        ca = ca or reader.pem(check.ca)
    with blaming(pool.label("check.cert")):
        cert = cert or reader.pem(check.cert)
    with blaming(pool.label("check.key")):
        key = key or reader.pem(check.key)
    with blaming(pool.label("check.token_file")):
        token = token or reader.token(check.token_file)

    plaintext = check.type == "http" or bool(kube and kube.plaintext)
    verify = not (check.insecure or (kube and kube.insecure and not check.ca))
    wants_tls = (
        check.uses_tls or bool(ca or cert or pool.fleet) or not verify or pool.discovery.type == "kubernetes"
    )
    tls = None
    if wants_tls and not plaintext:
        if ca:
            with blaming(pool.label("check.ca" if check.ca else "kubeconfig")):
                ca.certificates()
        with blaming(pool.label("check.cert" if check.cert else "kubeconfig")):
            tls = ClientTls(ca, cert, key, verify)

    access = ServerAccess(
        tls, token, check.server_name or (kube and kube.server_name) or None, pool.discovery.name
    )
    check_type = {"https": "http", "tls": "tcp"}.get(check.type, check.type) if plaintext else check.type
    warnings = []
    if check_type == "tcp":
        warnings.append(
            "a tcp check cannot see a hung process; use an https or http check if the servers have one"
        )
    if tls and not verify:
        warnings.append("servers' certificates are not verified")
    if token and not access.verifies:
        warnings.append("the token is not sent, since servers are not verified over TLS")
    server = kube.server if kube else None
    return Credentials(
        check_type, access, server, False, tuple(warnings), reader.digest.digest(), reader.stamps
    )
