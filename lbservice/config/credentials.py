"""Loads what a pool's checks and discovery need from disk. All of it blocks."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lbservice.base.address import Address
from lbservice.base.errors import BadInput, MissingFile, UserError, blaming
from lbservice.config.files import MAX_FILE_SIZE, check_token, decode_text, read_file
from lbservice.config.kubeconfig import parse_kubeconfig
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
    concerns: tuple[UserError, ...] = field(default=(), compare=False)
    digest: bytes = b""
    stamps: dict[Path, Stamp] = field(default_factory=dict, compare=False)

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(map(str, self.concerns))

    @property
    def check_access(self) -> ServerAccess:
        return self.access if self.check_type in ("tls", "https") else ServerAccess()


def connection_inputs(pool: PoolSettings, credentials: Credentials) -> object:
    """All that shapes our own connections to a pool's servers. When it changes, they are made again."""
    return (credentials, pool.check, pool.proxy, pool.proxy_protocol, pool.discovery.name)


def stamp_of(path: Path) -> Stamp:
    """Changes whenever the file does."""
    try:
        found = path.stat()
    except OSError:
        return None
    return (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class SecretReader:
    """Notes every file that it reads, so that they can be watched."""

    def __init__(self) -> None:
        self.stamps: dict[Path, Stamp] = {}
        self.digest = hashlib.sha256()
        self._contents: dict[Path, bytes] = {}

    def _read(self, path: Path, limit: int) -> bytes:
        # Once only, so that a file that is both certificate and key cannot rotate between the two.
        if path not in self._contents:
            self.stamps[path] = stamp_of(path)
            self._contents[path] = read_file(path, limit)
            self.digest.update(self._contents[path])
        return self._contents[path]

    def text(self, path: Path) -> str:
        return decode_text(self._read(path, MAX_FILE_SIZE), path)

    def pem(self, source: Pem | Path | None) -> Pem | None:
        return Pem(self._read(source, _LARGEST_PEM), str(source)) if isinstance(source, Path) else source

    def token(self, source: str | Path | None) -> str | None:
        return check_token(self.text(source), source) if isinstance(source, Path) else source


def load_credentials(pool: PoolSettings, may_wait: bool = True) -> Credentials:
    """With ``may_wait``, a kubeconfig that is not there yet gives tcp checks instead of an error."""
    reader, check = SecretReader(), pool.check
    kube = ca = cert = key = token = None
    try:
        if pool.kubeconfig:
            with blaming(pool.label("kubeconfig")):
                kube = parse_kubeconfig(reader.text(pool.kubeconfig), pool.kubeconfig, pool.context)
                ca = None if check.ca else reader.pem(kube.ca)
                cert, key = (None, None) if check.cert else (reader.pem(kube.cert), reader.pem(kube.key))
                token = None if check.token_file else reader.token(kube.token)
    except MissingFile as error:
        if not may_wait:
            raise
        if not (pool.servers or pool.default or pool.discovery.needs_no_server):
            raise BadInput(str(error), "to start before it does, also name a server or a default") from None
        concern = UserError(str(error), "using tcp checks until it does")
        return Credentials("tcp", ServerAccess(), waiting=True, concerns=(concern,), stamps=reader.stamps)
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
    asks_kubernetes = pool.fleet or pool.discovery.type == "kubernetes"
    tls = None
    if not plaintext and (check.type in ("tls", "https") or ca or cert or asks_kubernetes or not verify):
        if ca:
            with blaming(pool.label("check.ca" if check.ca else "kubeconfig")):
                ca.certificates()
        with blaming(pool.label("check.cert" if check.cert else "kubeconfig")):
            tls = ClientTls(ca, cert, key, verify)

    server_name = check.server_name or (kube.server_name if kube else None)
    access = ServerAccess(tls, token, server_name, pool.discovery.name)
    check_type = {"https": "http", "tls": "tcp"}.get(check.type, check.type) if plaintext else check.type
    server, concerns = kube.server if kube else None, tuple(_concerns(check_type, access))
    return Credentials(check_type, access, server, False, concerns, reader.digest.digest(), reader.stamps)


def _concerns(check_type: str, access: ServerAccess) -> Iterator[UserError]:
    if check_type == "tcp":
        yield UserError(
            "a tcp check cannot see a hung process", "use an https or http check if the servers have one"
        )
    if access.tls and not access.verifies:
        yield UserError("servers' certificates are not verified")
    if access.token and not access.verifies:
        yield UserError("the token is not sent, since servers are not verified over TLS")
