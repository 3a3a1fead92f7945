"""Turns a context into an HTTP session. kr8s loads its credentials, and runs its plugin if it has one."""

import asyncio
import base64
import json
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import httpx
import kr8s.asyncio

from lbservice.base.address import is_loopback, parse_address
from lbservice.base.errors import BadInput
from lbservice.base.text import printable, quoted
from lbservice.config import values
from lbservice.config.credentials import IN_CLUSTER_NAMES
from lbservice.config.files import check_token, read_file, read_token
from lbservice.net.tls import ClientTls, Pem
from lbservice.net.tls_proxy import proxy_tls
from lbservice.net.tunnel import proxy_from_environment
from lbservice.operator.kubeconfig import PATH_KEYS, KubeContext, Table
from lbservice.operator.tls import TlsContext

TIMEOUT = 10.0
_TOLD_TO_PLUGINS = (
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "certificate-authority-data",
    "proxy-url",
)
_FOR_PLUGINS = "client.authentication.k8s.io/exec"
_LARGEST_FILE = 4 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class ApiSession:
    direct: httpx.Client
    # For the cluster's other servers, if they can be verified. Nodes give the addresses, and the same CA may
    # have signed the nodes' certificates. So each must prove a name that only an API server has.
    detour: httpx.Client | None


def server_url(context: KubeContext) -> str:
    server = context.cluster.get("server")
    if not isinstance(server, str):
        raise BadInput(f"the cluster {quoted(context.cluster_name)} has no server")
    url = server.strip() if "://" in server else f"https://{server.strip()}"
    parse_address(url)
    return url.rstrip("/")


def _verifies(context: KubeContext) -> bool:
    return not values.boolean(context.cluster.get("insecure-skip-tls-verify", False))


def has_own_authority(context: KubeContext) -> bool:
    """Then a server that passes verification is this cluster's, and not just anyone's."""
    return _verifies(context) and any(key.startswith("certificate-authority") for key in context.cluster)


def open_session(context: KubeContext) -> ApiSession:
    url = server_url(context)
    try:
        token, ca, cert, key = asyncio.run(_credentials(context, url))
        tls = ClientTls(ca, cert, key, _verifies(context))
        is_secure = url.lower().startswith("https:")
        headers = [*_impersonation(context.user), ("User-Agent", "lbservice")]
        if token and is_secure:
            headers.append(("Authorization", f"Bearer {check_token(token, 'its token')}"))
        proxy = _proxy(context.cluster.get("proxy-url") or _proxy_in_environment(url), ca)

        def client(verify: Any) -> httpx.Client:
            return httpx.Client(headers=headers, verify=verify, proxy=proxy, trust_env=False, timeout=TIMEOUT)

        names = [values.host(name)] if (name := context.cluster.get("tls-server-name")) else []
        detour = TlsContext(tls, names or [parse_address(url).host], IN_CLUSTER_NAMES)
        may_detour = is_secure and has_own_authority(context) and not urlsplit(url).path
        return ApiSession(client(TlsContext(tls, names)), client(detour) if may_detour else None)
    except json.JSONDecodeError:
        raise BadInput(f"the plugin of the context {quoted(context.name)} did not print JSON") from None
    except Exception as error:
        # The library has no errors of its own for a bad file, a bad key or a plugin that fails.
        cause = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise BadInput(f"cannot use the context {quoted(context.name)}: {printable(cause, 600)}") from None


async def _credentials(
    context: KubeContext, url: str
) -> tuple[str | None, Pem | None, Pem | None, Pem | None]:
    """The token, the CA, the client's certificate and its key."""
    cluster: Table = context.cluster | {"server": url, "insecure-skip-tls-verify": not _verifies(context)}
    user = dict(context.user)
    for key, path in (cluster | user).items():
        if key in PATH_KEYS:
            # For its error, which the library's would not make clear.
            read_file(Path(path), _LARGEST_FILE)
    if "tokenFile" in user:
        user["token"] = read_token(Path(user["tokenFile"]))
    plugin = user.pop("exec", None)
    if plugin and not user.keys() & {"token", "client-certificate", "client-certificate-data"}:
        user["exec"] = _plugin(plugin, cluster)
    single: Any = {
        "current-context": "chosen",
        "contexts": [{"name": "chosen", "context": {"cluster": "chosen", "user": "chosen"}}],
        "clusters": [{"name": "chosen", "cluster": cluster}],
        "users": [{"name": "chosen", "user": user}],
    }
    # The library writes keys to temporary files, and never removes them.
    usual = tempfile.tempdir
    try:
        with tempfile.TemporaryDirectory() as tempfile.tempdir:
            auth = await kr8s.asyncio.Api(bypass_factory=True, kubeconfig=single, serviceaccount="").auth
            return (
                auth.token,
                _pem(auth.server_ca_file, "its certificate authority"),
                _pem(auth.client_cert_file, "its client certificate"),
                _pem(auth.client_key_file, "its client key"),
            )
    finally:
        tempfile.tempdir = usual


def _pem(file: Any, what: str) -> Pem | None:
    return Pem(read_file(Path(file), _LARGEST_FILE), what) if file else None


def _proxy(url: str | None, ca: Pem | None) -> httpx.Proxy | str | None:
    if url and url.lower().startswith("https:"):
        verify: Any = TlsContext(proxy_tls(ca))
        return httpx.Proxy(url, ssl_context=verify)
    return url


def _cluster_info(cluster: Table) -> Table:
    info = {key: cluster[key] for key in _TOLD_TO_PLUGINS if cluster.get(key)}
    if file := cluster.get("certificate-authority"):
        info.setdefault(
            "certificate-authority-data", base64.b64encode(read_file(Path(file), _LARGEST_FILE)).decode()
        )
    extensions = {entry.get("name"): entry.get("extension") for entry in cluster.get("extensions", [])}
    return info | {"config": extensions.get(_FOR_PLUGINS)}


def _plugin(plugin: Table, cluster: Table) -> Table:
    """Adds what kubectl gives a plugin and the library does not: its input, and the terminal."""
    words = [plugin["command"], *(plugin.get("args") or [])]
    if not shutil.which(words[0]):
        raise BadInput(f"its plugin {words[0]} is not installed. {plugin.get('installHint') or ''}")
    spec: Table = {"interactive": os.isatty(0) and plugin.get("interactiveMode") != "Never"}
    if values.boolean(plugin.get("provideClusterInfo") or False):
        spec["cluster"] = _cluster_info(cluster)
    request = {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential", "spec": spec}
    if os.isatty(2):
        # A login by device code prints its instructions there.
        words = ["sh", "-c", 'exec "$@" 2>"$0"', os.ttyname(2), *words]
    variables = [*(plugin.get("env") or []), {"name": "KUBERNETES_EXEC_INFO", "value": json.dumps(request)}]
    return plugin | {"command": words[0], "args": words[1:], "env": variables}


def _impersonation(user: Table) -> list[tuple[str, str]]:
    pairs = [("User", user.get("as")), ("Uid", user.get("as-uid"))]
    pairs += [("Group", group) for group in user.get("as-groups", [])]
    for key, extras in user.get("as-user-extra", {}).items():
        pairs += [(f"Extra-{quote(key, safe='')}", extra) for extra in extras]
    return [(f"Impersonate-{name}", value) for name, value in pairs if value]


def _proxy_in_environment(url: str) -> str | None:
    """httpx would miss the networks in NO_PROXY, and would send loopback to the proxy."""
    address = parse_address(url)
    if is_loopback(address.host) or not (proxy := proxy_from_environment(os.environ)):
        return None
    login = f"{quote(proxy.user, safe='')}:{quote(proxy.password, safe='')}@" if proxy.user else ""
    return f"{proxy.scheme}://{login}{proxy.address}" if proxy.applies_to(address) else None
