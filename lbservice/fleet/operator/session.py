"""Turns a context into an HTTP session. kr8s loads its credentials, and runs its plugin if it has one."""

import asyncio
import json
import os
import shutil
import ssl
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
import kr8s.asyncio

from lbservice.base.address import is_loopback, parse_address
from lbservice.base.errors import BadInput
from lbservice.base.text import printable, quoted
from lbservice.config import values
from lbservice.config.files import check_token, read_file, read_token
from lbservice.fleet.operator.kubeconfig import PATH_KEYS, KubeContext, Table
from lbservice.net.tunnel import proxy_from_environment

TIMEOUT = 10.0
_TOLD_TO_PLUGINS = (
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "certificate-authority-data",
    "proxy-url",
)
_LARGEST_FILE = 4 * 1024 * 1024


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


def open_session(context: KubeContext) -> httpx.Client:
    url = server_url(context)
    try:
        token, tls = asyncio.run(_credentials(context, url))
        headers = [*_impersonation(context.user), ("User-Agent", "lbservice")]
        if token and url.lower().startswith("https:"):
            headers.append(("Authorization", f"Bearer {check_token(token, 'its token')}"))
        proxy = context.cluster.get("proxy-url") or _proxy_in_environment(url)
        return httpx.Client(headers=headers, verify=tls, proxy=proxy, trust_env=False, timeout=TIMEOUT)
    except json.JSONDecodeError:
        raise BadInput(f"the plugin of the context {quoted(context.name)} did not print JSON") from None
    except Exception as error:
        # The library has no errors of its own for a bad file, a bad key or a plugin that fails.
        cause = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise BadInput(f"cannot use the context {quoted(context.name)}: {printable(cause, 600)}") from None


async def _credentials(context: KubeContext, url: str) -> tuple[str | None, ssl.SSLContext]:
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
            tls = await auth.ssl_context()
    finally:
        tempfile.tempdir = usual
    tls = ssl.create_default_context() if tls is True else tls
    if not auth.server_ca_file:
        tls.load_default_certs()
    # As in Go, an intermediate in the bundle is trusted without its root.
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if auth.tls_server_name:
        # httpx has a way to say this, which it forgets behind an HTTP proxy.
        wrap = tls.wrap_socket
        name = auth.tls_server_name
        tls.wrap_socket = lambda sock, server_hostname: wrap(sock, server_hostname=name)  # type: ignore[method-assign]
    return auth.token, tls


def _plugin(plugin: Table, cluster: Table) -> Table:
    """Adds what kubectl gives a plugin and the library does not: its input, and the terminal."""
    words = [plugin["command"], *(plugin.get("args") or [])]
    if not shutil.which(words[0]):
        raise BadInput(f"its plugin {words[0]} is not installed. {plugin.get('installHint') or ''}")
    spec: Table = {"interactive": os.isatty(0) and plugin.get("interactiveMode") != "Never"}
    if values.boolean(plugin.get("provideClusterInfo") or False):
        spec["cluster"] = {key: cluster[key] for key in _TOLD_TO_PLUGINS if key in cluster}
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
