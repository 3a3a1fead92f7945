"""Turns a context into an HTTP session, with its TLS, credentials, impersonation and proxy."""

import os
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from lbservice.base.address import is_loopback, parse_address
from lbservice.base.documents import decode_as
from lbservice.base.errors import BadInput
from lbservice.base.text import printable, quoted
from lbservice.config import values
from lbservice.config.credentials import IN_CLUSTER_NAMES
from lbservice.net.tls import ClientTls, Pem
from lbservice.net.tls_proxy import proxy_tls
from lbservice.net.tunnel import proxy_from_environment
from lbservice.operator.credentials import authority_of, credentials_of
from lbservice.operator.kubeconfig import KubeContext, Table
from lbservice.operator.tls import TlsContext

TIMEOUT = 10.0


@dataclass(frozen=True, slots=True)
class ApiSession:
    direct: httpx.Client
    # For the cluster's other servers, if they can be verified. Nodes give the addresses, and the same CA may
    # have signed the nodes' certificates. So each must prove a name that only an API server has.
    detour: httpx.Client | None
    # When its credentials expire, in wall time.
    expires_at: float


def open_session(context: KubeContext) -> ApiSession:
    try:
        return _open(context)
    # httpx raises the other two for a proxy's URL, or a header, that it cannot use.
    except (BadInput, ValueError, httpx.InvalidURL) as error:
        raise BadInput(
            f"cannot use the context {quoted(context.name)}: {printable(str(error), 800)}"
        ) from None


def _open(context: KubeContext) -> ApiSession:
    url, ca, user = context.url, authority_of(context), credentials_of(context)
    tls = ClientTls(ca, user.cert, user.key, context.verifies)
    is_secure = url.lower().startswith("https:")
    headers = [*_impersonation(context.user), ("User-Agent", "lbservice")]
    if user.token and is_secure:
        headers.append(("Authorization", f"Bearer {user.token}"))
    proxy = _proxy(values.text(context.cluster.get("proxy-url", "")) or _proxy_in_environment(url), ca)

    def client(verify: Any) -> httpx.Client:
        return httpx.Client(headers=headers, verify=verify, proxy=proxy, trust_env=False, timeout=TIMEOUT)

    names = [values.host(name)] if (name := context.cluster.get("tls-server-name")) else []
    detour = TlsContext(tls, names or [parse_address(url).host], IN_CLUSTER_NAMES)
    may_detour = is_secure and context.has_own_authority and not urlsplit(url).path
    return ApiSession(client(TlsContext(tls, names)), client(detour) if may_detour else None, user.expires_at)


def _proxy(url: str | None, ca: Pem | None) -> httpx.Proxy | str | None:
    if url and url.lower().startswith("https:"):
        verify: Any = TlsContext(proxy_tls(ca))
        return httpx.Proxy(url, ssl_context=verify)
    return url


def _impersonation(user: Table) -> list[tuple[str, str]]:
    pairs = [("User", values.text(user.get("as", ""))), ("Uid", values.text(user.get("as-uid", "")))]
    pairs += [("Group", group) for group in decode_as(user.get("as-groups", []), list[str])]
    for key, extras in decode_as(user.get("as-user-extra", {}), dict[str, list[str]]).items():
        pairs += [(f"Extra-{quote(key, safe='')}", extra) for extra in extras]
    return [(f"Impersonate-{name}", value) for name, value in pairs if value]


def _proxy_in_environment(url: str) -> str | None:
    """httpx would miss the networks in NO_PROXY, and would send loopback to the proxy."""
    address = parse_address(url)
    if is_loopback(address.host) or not (proxy := proxy_from_environment(os.environ)):
        return None
    login = f"{quote(proxy.user, safe='')}:{quote(proxy.password, safe='')}@" if proxy.user else ""
    return f"{proxy.scheme}://{login}{proxy.address}" if proxy.applies_to(address) else None
