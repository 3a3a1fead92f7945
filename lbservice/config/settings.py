"""The settings, each with its default and, in ``Annotated``, its reader. pools.py reads the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated

from lbservice.base.address import Address
from lbservice.config import values
from lbservice.config.places import DEFAULT_ADMIN
from lbservice.config.preference import Preference, preferences
from lbservice.net.tunnel import OutboundProxy

DEFAULT_LISTEN = Address("127.0.0.1", 7445)
DEFAULT_FLEET = "kube-system/lbservice-fleet"

Period = Annotated[float, values.period]
BriefPeriod = Annotated[float, values.brief_period]
Duration = Annotated[float, values.duration]
PeriodOrOff = Annotated[float | None, values.period_or_off]
Switch = Annotated[bool, values.boolean]
Port = Annotated[int | None, values.port]
# Relative to the settings file's folder.
File = Annotated[Path | None, Path]
# For settings that are usually a few seconds: a bare 300 may be five minutes, but 250 or 500 is milliseconds.
_short_period = partial(values.period, unit_needed_from=250)
_short_duration = partial(values.duration, unit_needed_from=250)


@dataclass(frozen=True, slots=True)
class CheckSettings:
    type: Annotated[str, values.choice("tcp", "tls", "http", "https")] = "tcp"
    path: Annotated[str, values.url_path] = "/readyz"
    port: Port = None
    interval: BriefPeriod = 1.0
    rest_interval: Annotated[float | None, _short_period] = None
    timeout: BriefPeriod = 1.0
    fall: Annotated[int, values.integer(1, 1000)] = 3
    rise: Annotated[int, values.integer(1, 1000)] = 2
    ca: File = None
    cert: File = None
    key: File = None
    token_file: File = None
    server_name: Annotated[str | None, values.host] = None
    insecure: Switch = False
    # Whether the type was named, and not worked out from the other settings.
    is_type_set: bool = field(default=False, repr=False)

    @property
    def tls_keys(self) -> list[str]:
        """Those of its settings for TLS that are given."""
        keys = ("ca", "cert", "key", "token_file", "server_name", "insecure")
        return [key for key in keys if getattr(self, key)]


@dataclass(frozen=True, slots=True)
class DiscoverySettings:
    type: Annotated[str, values.choice("none", "kubernetes", "etcd", "dns", "file")] = "none"
    name: str | None = None
    path: File = None
    port: Port = None
    family: Annotated[str | None, values.choice("ipv4", "ipv6")] = None
    interval: Annotated[float, _short_period] = 5.0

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
    listen: Annotated[tuple[Address, ...], values.listeners] = (DEFAULT_LISTEN,)
    freebind: Switch = False
    servers: Annotated[tuple[Address, ...], values.addresses] = ()
    default: Annotated[Address | None, values.address] = None
    expected_servers: Annotated[int | None, values.count_or_off(2000)] = None
    policy: Annotated[str, values.choice("failover", "spread")] = "failover"
    prefer: Annotated[tuple[Preference, ...], preferences] = ()
    return_after: PeriodOrOff = None
    strict: Switch = False
    race_handshakes: Switch = True
    hold_down: PeriodOrOff = 30.0
    warm_up: PeriodOrOff = None
    connect_timeout: BriefPeriod = 5.0
    drain_timeout: Duration = 60.0
    half_close_timeout: Period = 300.0
    idle_timeout: PeriodOrOff = None
    dead_peer_timeout: Period = 30.0
    max_connections: Annotated[int | None, values.count_or_off(10_000_000)] = None
    max_connections_per_client: Annotated[int | None, values.count_or_off(10_000_000)] = None
    # Dial through Credentials.proxy, which is this one made ready, or the kubeconfig's.
    proxy: OutboundProxy | None = None
    # Whether the proxy setting asks for the kubeconfig's proxy-url. None if there is no such setting.
    uses_proxy_url: bool | None = None
    proxy_protocol: int | None = None
    in_cluster: Switch = False
    kubeconfig: File = None
    context: Annotated[str | None, values.text] = None
    fleet: str | None = None
    pods: Switch = False
    pods_except: Annotated[tuple[values.IpNetwork, ...], values.networks] = ()
    steer: Annotated[tuple[Address, ...], values.list_of(values.address, 16, values.split_addresses)] = ()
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
    listen: Annotated[Address, values.listen_address] = DEFAULT_ADMIN
    cert: File = None
    key: File = None
    token_file: File = None
    read_token_file: File = None
    public_url: Annotated[str | None, values.public_url] = None
    allow_plaintext: Switch = False
    listen_label: str = field(default="admin.listen", compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class LogSettings:
    level: Annotated[str, values.choice("debug", "info", "warning", "warn", "error")] = "info"
    format: Annotated[str, values.choice("text", "json")] = "text"
    connections: Switch = False


@dataclass(frozen=True, slots=True)
class Settings:
    pools: Mapping[str, PoolSettings]
    state_dir: Annotated[Path, Path]
    admin: AdminSettings = AdminSettings()
    log: LogSettings = LogSettings()
    relay: Annotated[str, values.relay] = "auto"
    stop_grace: Annotated[float, _short_duration] = 2.0
    monitor: Address | None = None
    monitor_label: str = field(default="monitor.listen", compare=False, repr=False)
