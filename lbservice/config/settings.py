"""The settings, typed and checked. The defaults are here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lbservice.base.address import Address
from lbservice.net.tunnel import OutboundProxy

DEFAULT_LISTEN = Address("127.0.0.1", 7445)
DEFAULT_ADMIN = Address("127.0.0.1", 9180)
DEFAULT_FLEET = "kube-system/lbservice-fleet"


@dataclass(frozen=True, slots=True)
class CheckSettings:
    type: str = "tcp"
    path: str = "/readyz"
    port: int | None = None
    interval: float = 1.0
    timeout: float = 1.0
    fall: int = 3
    rise: int = 2
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    token_file: Path | None = None
    server_name: str | None = None
    insecure: bool = False

    @property
    def uses_tls(self) -> bool:
        return self.type in ("tls", "https")


@dataclass(frozen=True, slots=True)
class DiscoverySettings:
    type: str = "none"
    name: str | None = None
    path: Path | None = None
    port: int | None = None
    family: str | None = None
    interval: float = 5.0

    @property
    def is_on(self) -> bool:
        return self.type != "none"

    @property
    def needs_no_server(self) -> bool:
        return self.type in ("dns", "file")

    def can_start(self, waiting_for_kubeconfig: bool) -> bool:
        return self.needs_no_server or (self.is_on and not waiting_for_kubeconfig)


@dataclass(frozen=True, slots=True)
class PoolSettings:
    name: str
    listen: tuple[Address, ...] = (DEFAULT_LISTEN,)
    freebind: bool = False
    servers: tuple[Address, ...] = ()
    default: Address | None = None
    policy: str = "failover"
    connect_timeout: float = 5.0
    drain_timeout: float = 60.0
    half_close_timeout: float = 300.0
    idle_timeout: float | None = None
    max_connections: int | None = None
    proxy: OutboundProxy | None = None
    proxy_protocol: int | None = None
    kubeconfig: Path | None = None
    context: str | None = None
    fleet: str | None = None
    check: CheckSettings = CheckSettings()
    discovery: DiscoverySettings = DiscoverySettings()
    # The flags that stand for settings, when there is no file.
    labels: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    def label(self, key: str) -> str:
        """A setting's name, as its user wrote it."""
        path = f"pools.{self.name}.{key}"
        return self.labels.get(path, path)


@dataclass(frozen=True, slots=True)
class AdminSettings:
    listen: Address = DEFAULT_ADMIN
    cert: Path | None = None
    key: Path | None = None
    token_file: Path | None = None
    read_token_file: Path | None = None
    public_url: str | None = None
    allow_plaintext: bool = False
    listen_label: str = field(default="admin.listen", compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class LogSettings:
    level: str = "info"
    format: str = "text"
    connections: bool = False


@dataclass(frozen=True, slots=True)
class Settings:
    pools: Mapping[str, PoolSettings]
    state_dir: Path
    admin: AdminSettings = AdminSettings()
    log: LogSettings = LogSettings()
    relay: str = "auto"
    stop_grace: float = 2.0
