"""Reaching a server through an outbound HTTP CONNECT or SOCKS5 proxy."""

import base64
import ipaddress
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol
from urllib.parse import unquote, urlsplit

from lbservice.base.address import Address, as_ip, parse_address
from lbservice.base.errors import BadInput, blaming
from lbservice.base.outcome import Cause, Fault, Outcome
from lbservice.base.text import printable
from lbservice.net.tls import ClientTls

_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
# As in Go, a proxy from the environment is never used for these.
_LOOPBACK = ("localhost", "127.0.0.0/8", "::1")
_LONGEST_REPLY = 8192
_SOCKS_REPLIES = {
    1: "general failure",
    2: "not allowed by its rules",
    3: "network unreachable",
    4: "host unreachable",
    5: "connection refused",
    6: "timed out",
    7: "command not supported",
    8: "address type not supported",
}


class Wire(Protocol):
    def send(self, data: bytes) -> None: ...

    async def receive(self, count: int) -> bytes:
        """Exactly that many: what follows the proxy's reply belongs to the client."""


@dataclass(frozen=True, slots=True)
class OutboundProxy:
    scheme: str
    address: Address
    user: str = ""
    password: str = field(default="", repr=False)
    bypass: tuple[str, ...] = ()
    # For an https:// proxy, once the credentials are loaded.
    tls: ClientTls | None = field(default=None, compare=False)

    def applies_to(self, target: Address) -> bool:
        return not any(_matches(pattern, target) for pattern in self.bypass)

    def failure(self, why: str, cause: Cause = Cause.PROXY) -> Fault:
        return Fault(Outcome.ERROR, f"the proxy {self.address} failed, not the server: {why}", cause)

    async def open_tunnel(self, wire: Wire, target: Address) -> None:
        await (self._socks if self.scheme == "socks5" else self._connect)(wire, target)

    def _unreachable(self, cause: str, refused: bool) -> Fault:
        outcome = Outcome.REFUSED if refused else Outcome.ERROR
        return Fault(outcome, f"the proxy {self.address} could not reach it: {cause}")

    async def _connect(self, wire: Wire, target: Address) -> None:
        head = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n"
        if self.user:
            secret = base64.b64encode(f"{self.user}:{self.password}".encode()).decode()
            head += f"Proxy-Authorization: Basic {secret}\r\n"
        wire.send(f"{head}\r\n".encode())
        reply = await wire.receive(12)
        if not re.fullmatch(rb"HTTP/1\.[01] \d{3}", reply):
            raise self.failure("its answer is not HTTP")
        while not reply.endswith((b"\r\n\r\n", b"\n\n")):
            if len(reply) > _LONGEST_REPLY:
                raise self.failure("its answer is too long")
            reply += await wire.receive(1)
        status = printable(reply.splitlines()[0][9:].decode("latin-1"), 80)
        if status.startswith("5"):
            # CONNECT does not say why. Taking it for a refusal gives the server's connections a grace.
            raise self._unreachable(f"HTTP {status}", refused=True)
        if not status.startswith("2"):
            raise self.failure(f"it answered HTTP {status}")

    async def _socks(self, wire: Wire, target: Address) -> None:
        wire.send(b"\5\2\0\2" if self.user else b"\5\1\0")
        version, method = await wire.receive(2)
        if version != 5:
            raise self.failure("its answer is not SOCKS5")
        if method == 2 and self.user:
            wire.send(b"\1" + _counted(self.user) + _counted(self.password))
            if (await wire.receive(2))[1] != 0:
                raise self.failure("it refused the user name and password")
        elif method != 0:
            raise self.failure("it wants a user name and password")
        ip = as_ip(target.host)
        host = b"\3" + _counted(target.host) if ip is None else (b"\1", b"\4")[ip.version == 6] + ip.packed
        wire.send(b"\5\1\0" + host + target.port.to_bytes(2))
        _, code, _, kind = await wire.receive(4)
        cause = _SOCKS_REPLIES.get(code, f"error {code}")
        if code in (3, 4, 5, 6):
            raise self._unreachable(cause, refused=code == 5)
        if code:
            raise self.failure(cause)
        length = {1: 4, 4: 16}.get(kind) or (await wire.receive(1))[0]
        await wire.receive(length + 2)


def _counted(text: str) -> bytes:
    return len(text.encode()).to_bytes() + text.encode()


def _matches(pattern: str, target: Address) -> bool:
    """One NO_PROXY entry: ``*``, a network, or a host or domain with an optional port."""
    if pattern == "*":
        return True
    with suppress(ValueError):
        network, ip = ipaddress.ip_network(pattern, strict=False), as_ip(target.host)
        return ip is not None and ip in network
    with suppress(BadInput):
        host, port = parse_address(pattern.lstrip("*."), default_port=target.port)
        return port == target.port and (target.host == host or target.host.endswith(f".{host}"))
    return False


def parse_proxy_url(text: str, bypass: tuple[str, ...] = ()) -> OutboundProxy:
    """Errors never repeat the URL, which may hold a password."""
    text = text.strip()
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        port = _DEFAULT_PORTS[url.scheme]
        address = parse_address(url.netloc.rpartition("@")[2], default_port=port if "://" in text else None)
    except (ValueError, KeyError, BadInput):
        raise BadInput(
            'not a proxy URL; write http(s)://host:port, socks5://host:port or "environment"'
        ) from None
    user, password = unquote(url.username or ""), unquote(url.password or "")
    if max(len(user.encode()), len(password.encode())) > 255:
        raise BadInput("the proxy's user name or password is longer than 255 bytes")
    return OutboundProxy(url.scheme.removesuffix("h"), address, user, password, bypass)


def proxy_from_environment(environment: Mapping[str, str]) -> OutboundProxy | None:
    url = environment.get("HTTPS_PROXY") or environment.get("https_proxy") or ""
    bypass = environment.get("NO_PROXY") or environment.get("no_proxy") or ""
    if not url.strip():
        return None
    with blaming("HTTPS_PROXY"):
        return parse_proxy_url(url, (*_LOOPBACK, *bypass.lower().replace(",", " ").split()))
