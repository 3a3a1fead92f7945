"""Reads one ``[pools.NAME]`` table."""

import re
from collections.abc import Callable, Mapping
from dataclasses import fields as fields_of
from pathlib import Path
from typing import Any

from lbservice.base.address import Address, parse_address
from lbservice.base.errors import BadInput, blaming
from lbservice.base.text import quoted
from lbservice.config import values
from lbservice.config.fields import Fields
from lbservice.config.settings import DEFAULT_FLEET, CheckSettings, DiscoverySettings, PoolSettings
from lbservice.net.tunnel import parse_proxy_url, proxy_from_environment

PathReader = Callable[[object], Path]

_NOT_KEYS = ("name", "labels", "uses_proxy_url")
POOL_KEYS = [f.name for f in fields_of(PoolSettings) if f.name not in _NOT_KEYS]
CHECK_KEYS = [f.name for f in fields_of(CheckSettings) if f.name != "is_type_set"]
DISCOVERY_KEYS = [f.name for f in fields_of(DiscoverySettings)]

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def pool_name(value: object) -> str:
    name = str(value).strip().lower()
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,62}", name):
        raise BadInput(f"{quoted(value)} is not a pool name; use up to 63 letters, digits, dots and dashes")
    return name


def config_map(value: object) -> str | None:
    """``namespace/name``, from that, a bare name, or a boolean."""
    if (flag := values.as_boolean(value)) is not None:
        return DEFAULT_FLEET if flag else None
    words = values.text(value).lower()
    if not re.fullmatch(r"([a-z0-9][a-z0-9-]{0,62}/)?[a-z0-9][a-z0-9.-]{0,252}", words):
        raise BadInput(f"{quoted(value)} is not true, false or a ConfigMap's namespace/name")
    return words if "/" in words else f"kube-system/{words}"


def read_pool(name: str, pool: Fields, path: PathReader, environment: Mapping[str, str]) -> PoolSettings:
    given = pool.declared(PoolSettings, path)
    kubeconfig, fleet = given.get("kubeconfig"), pool.get("fleet", config_map, None)
    account = {}
    if given.get("in_cluster"):
        if kubeconfig:
            raise pool.error("in_cluster", f"cannot be combined with {pool.label('kubeconfig')}")
        given["default"] = given.get("default") or _kubernetes_service(pool, environment)
        account = {"ca": _SERVICE_ACCOUNT / "ca.crt", "token_file": _SERVICE_ACCOUNT / "token"}
    knows_cluster = bool(kubeconfig or account)
    discovery_table = pool.table("discovery", DISCOVERY_KEYS, "type")
    discovery = _read_discovery(discovery_table, path, knows_cluster)
    asks_api = bool(fleet or given.get("pods"))
    check_table = pool.table("check", CHECK_KEYS, "type")
    check = _read_check(check_table, path, kubeconfig, asks_api, discovery.type, account)
    given |= pool.get("proxy", lambda value: _proxy(value, environment), dict[str, Any]())
    given["proxy_protocol"] = pool.get("proxy_protocol", _proxy_protocol, None)
    settings = PoolSettings(name, **given, fleet=fleet, check=check, discovery=discovery, labels=pool.labels)
    if not settings.listen:
        raise pool.error("listen", "is empty")
    if settings.context and not kubeconfig:
        raise pool.error("context", f"needs {pool.label('kubeconfig')}")
    if settings.uses_proxy_url and not kubeconfig:
        raise pool.error("proxy", f"needs {pool.label('kubeconfig')}")
    if not (settings.servers or settings.default or kubeconfig or discovery.needs_no_server):
        raise pool.error("servers", "the pool has no server; give servers, a default or a kubeconfig")
    return settings


def _kubernetes_service(pool: Fields, environment: Mapping[str, str]) -> Address:
    host, port = (environment.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    if not (host and port):
        raise pool.error("in_cluster", "needs a pod: KUBERNETES_SERVICE_HOST and _PORT are not both set")
    with blaming("KUBERNETES_SERVICE_HOST and _PORT"):
        return Address(values.host(host), values.port(port))


def _proxy(value: object, environment: Mapping[str, str]) -> dict[str, Any]:
    flag, proxy = values.as_boolean(value), None
    word = values.text(value).lower() if flag is None else ""
    if flag or word in ("env", "environment"):
        proxy = proxy_from_environment(environment)
    elif word not in ("", "kubeconfig"):
        proxy = parse_proxy_url(values.text(value))
    return {"proxy": proxy, "uses_proxy_url": word == "kubeconfig"}


def _proxy_protocol(value: object) -> int | None:
    if values.as_boolean(value) is False:
        return None
    return int(values.choice("v1", "v2")(f"v{value}" if str(value).strip() in ("1", "2") else value)[1])


def _read_check(
    check: Fields,
    path: PathReader,
    kubeconfig: Path | None,
    asks_api: bool,
    discovery: str,
    account: Mapping[str, Path],
) -> CheckSettings:
    given: dict[str, Any] = {**account, **check.declared(CheckSettings, path)}
    tls_keys = CheckSettings(**given).tls_keys
    speaks_kubernetes = kubeconfig or asks_api or discovery == "kubernetes"
    usual: dict[str, Any] = {"type": "https" if "path" in check else "tcp"}
    if discovery == "etcd":
        usual = {"type": "http", "path": "/health"}
    if tls_keys or speaks_kubernetes:
        usual["type"] = "https"
    settings = CheckSettings(**usual | given, is_type_set="type" in given)
    # With a check port of its own, the TLS settings are for the traffic port.
    is_plain = settings.type == "http" and not settings.port
    if settings.token_file and (is_plain or settings.insecure or not (settings.ca or kubeconfig)):
        raise check.error(
            "token_file",
            f"a token goes only to a verified server, so it needs {check.label('ca')} and an https "
            f"check, without {check.label('insecure')}",
        )
    if settings.key and not settings.cert:
        raise check.error("key", f"needs {check.label('cert')}")
    if "path" in check and settings.type in ("tcp", "tls"):
        raise check.error("path", f"a {settings.type} check asks for no path; use http or https")
    # With a tcp check, discovery may still have a use for them.
    asks_servers = speaks_kubernetes or discovery == "etcd"
    if tls_keys and (is_plain or (settings.type == "tcp" and not asks_servers)):
        raise check.error(
            tls_keys[0],
            f"has no effect on {'an' if is_plain else 'a'} {settings.type} check; "
            f"use {'https' if is_plain else 'tls or https'}, or remove it",
        )
    return settings


def _read_discovery(discovery: Fields, path: PathReader, knows_cluster: bool) -> DiscoverySettings:
    usual_type = "kubernetes" if knows_cluster else "none"
    usual_type = "dns" if "name" in discovery else "file" if "path" in discovery else usual_type
    given = discovery.declared(DiscoverySettings, path)
    kind = given.setdefault("type", usual_type)
    for key, owner in (("name", "dns"), ("path", "file")):
        if key in discovery and kind != owner:
            raise discovery.error(key, f"belongs to {owner} discovery, not to {kind}")
    if kind == "dns":
        if "port" not in given and re.fullmatch(r"_[\w-]+\._tcp\.[^:]+", str(discovery.raw("name"))):
            raise discovery.error("name", "SRV records are not read; give a name with addresses, and a port")
        port = given.get("port")
        name, named_port = discovery.need("name", lambda v: parse_address(values.text(v), default_port=port))
        given |= {"name": name, "port": port or named_port}
    if kind == "file":
        given = {"interval": 0.5, **given, "path": discovery.need("path", path)}
    return DiscoverySettings(**given)
