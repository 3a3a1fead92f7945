"""Loads what a pool's checks and discovery need from disk. All of it blocks."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from lbservice.base.address import Address
from lbservice.base.errors import BadInput, MissingFile, UserError, blaming
from lbservice.config.files import LARGEST_PEM, MAX_FILE_SIZE, check_token, decode_text, read_file
from lbservice.config.kubeconfig import Kubeconfig, parse_kubeconfig
from lbservice.config.settings import PoolSettings
from lbservice.net.channel import ServerAccess
from lbservice.net.tls import ClientTls, Pem
from lbservice.net.tls_proxy import proxy_tls
from lbservice.net.tunnel import OutboundProxy, parse_proxy_url

Stamp = tuple[int, int, int, int] | None
IN_CLUSTER_NAMES = ("kubernetes.default.svc", "kubernetes")
BLIND_TO_HANGS = UserError(
    "a tcp check cannot see a hung process", "use an http, https or tls check if the servers allow one"
)


class NoFleetCredentials(BadInput):
    """The pool serves its clients all the same, so this stops no start."""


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
    # The pool's proxy, ready for use.
    proxy: OutboundProxy | None = None
    # The check is tcp only for want of better, and shakes hands once the clients are seen to speak TLS.
    follows_clients: bool = False

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(map(str, self.concerns))

    @property
    def check_access(self) -> ServerAccess:
        is_secure = self.check_type in ("tls", "https")
        return self.access if is_secure else ServerAccess(path_prefix=self.access.path_prefix)


def connection_inputs(pool: PoolSettings, credentials: Credentials) -> object:
    """All that shapes our own connections to a pool's servers. When it changes, they are made again."""
    return (credentials, pool.check, pool.proxy_protocol, pool.discovery.name)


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
        return Pem(self._read(source, LARGEST_PEM), str(source)) if isinstance(source, Path) else source

    def token(self, source: str | Path | None) -> str | None:
        return check_token(self.text(source), source) if isinstance(source, Path) else source


def load_credentials(
    pool: PoolSettings, may_wait: bool = True, reader: SecretReader | None = None
) -> Credentials:
    """With ``may_wait``, a kubeconfig that is not there yet gives tcp checks instead of an error."""
    reader, check = reader or SecretReader(), pool.check
    kube = ca = cert = key = token = None
    try:
        if pool.kubeconfig:
            with blaming(pool.label("kubeconfig")):
                text, has_own = reader.text(pool.kubeconfig), bool(check.token_file or check.cert)
                kube = parse_kubeconfig(text, pool.kubeconfig, pool.context, has_own)
                ca = None if check.ca else reader.pem(kube.ca)
                cert, key = (None, None) if check.cert else (reader.pem(kube.cert), reader.pem(kube.key))
                token = None if check.token_file else reader.token(kube.token)
    except MissingFile as error:
        if not may_wait:
            raise
        if not (pool.servers or pool.default or pool.discovery.needs_no_server):
            fix = "correct the path, or to start before the file exists, also name a server or a default"
            raise BadInput(
                str(error), "name one file, not a list" if ":" in str(pool.kubeconfig) else fix
            ) from None
        concern = UserError(str(error), "using tcp checks until it does")
        with blaming(pool.label("check.ca")):
            proxy = _proxy(pool, kube, reader.pem(check.ca) if check.ca and check.ca.exists() else None)
        follows = not _is_tcp_by_choice(pool)
        return Credentials("tcp", ServerAccess(), None, True, (concern,), b"", reader.stamps, proxy, follows)
    with blaming(pool.label("check.ca")):
        ca = ca or reader.pem(check.ca)
    with blaming(pool.label("check.cert")):
        cert = cert or reader.pem(check.cert)
    with blaming(pool.label("check.key")):
        key = key or reader.pem(check.key)
    with blaming(pool.label("check.token_file")):
        token = token or reader.token(check.token_file)

    # A plain check on a port of its own may stand beside TLS on the traffic port, as in kubeadm's etcd.
    only_check_is_plain = check.port and (ca or cert or check.insecure)
    plaintext = (check.type == "http" and not only_check_is_plain) or bool(kube and kube.plaintext)
    verify = not (check.insecure or (kube and kube.insecure and not check.ca))
    asks_kubernetes = pool.fleet or pool.discovery.type == "kubernetes"
    tls = None
    if not plaintext and (check.type in ("tls", "https") or ca or cert or asks_kubernetes or not verify):
        if ca:
            with blaming(pool.label("check.ca" if check.ca else "kubeconfig")):
                ca.certificates()
        with blaming(pool.label("check.cert" if check.cert else "kubeconfig")):
            tls = ClientTls(ca, cert, key, verify)

    access = _access(pool, kube, tls, token)
    if tls and cert:
        access = replace(access, anonymous_tls=ClientTls(ca, None, None, verify))
    check_type = {"https": "http", "tls": "tcp"}.get(check.type, check.type) if plaintext else check.type
    server, concerns = kube.server if kube else None, tuple(_concerns(pool, kube, check_type, access))
    digest, proxy = reader.digest.digest(), _proxy(pool, kube, ca)
    follows = check_type == "tcp" and not check.is_type_set
    return Credentials(check_type, access, server, False, concerns, digest, reader.stamps, proxy, follows)


def _is_tcp_by_choice(pool: PoolSettings) -> bool:
    return pool.check.type == "tcp" and pool.check.is_type_set


def _access(
    pool: PoolSettings, kube: Kubeconfig | None, tls: ClientTls | None, token: str | None
) -> ServerAccess:
    access = ServerAccess(tls, token, pool.check.server_name, pool.discovery.name)
    if kube:
        server_name = access.server_name or kube.server_name
        access = replace(access, server_name=server_name, front=kube.server, path_prefix=kube.path_prefix)
    if pool.discovery.type == "kubernetes" and not pool.check.server_name:
        # Discovery finds the nodes' own addresses, which the certificate need not have: no client dials them.
        front_name = [kube.server.host] if kube and not kube.server_name else []
        access = replace(access, cluster_names=(*front_name, *IN_CLUSTER_NAMES))
    return access


def _proxy(pool: PoolSettings, kube: Kubeconfig | None, ca: Pem | None) -> OutboundProxy | None:
    proxy = pool.proxy
    if pool.uses_proxy_url and kube and kube.proxy_url:
        with blaming(f"{pool.label('kubeconfig')}: proxy-url"):
            proxy = parse_proxy_url(kube.proxy_url)
    return replace(proxy, tls=proxy_tls(ca)) if proxy and proxy.scheme == "https" else proxy


def _concerns(
    pool: PoolSettings, kube: Kubeconfig | None, check_type: str, access: ServerAccess
) -> Iterator[UserError]:
    if kube and kube.proxy_url and pool.uses_proxy_url is None:
        yield UserError(
            "the kubeconfig has a proxy-url, but servers are dialled directly",
            f'in the settings file, set pools.{pool.name}.proxy = "kubeconfig" to use it, or to false',
        )
    if check_type == "tcp" and pool.check.is_type_set:
        yield BLIND_TO_HANGS
    if pool.fleet and access.tls and not (access.token or access.tls.client_validity):
        yield NoFleetCredentials(
            f"{pool.label('fleet')} needs credentials, and without them this node gets no fleet order",
            f"set {pool.label('kubeconfig')} to one that has some, such as the kubelet's",
        )
    if access.tls and not access.verifies:
        yield UserError("servers' certificates are not verified")
    if access.token and not access.verifies:
        yield UserError("the token is not sent, since servers are not verified over TLS")
