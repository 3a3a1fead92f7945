"""The parts of an X.509 certificate that we judge it by, read as Go reads them, and so kubectl.

OpenSSL verifies the chain. The fields are read here because cryptography and service-identity refuse a
whole certificate for oddities that real clusters have and Go skips, such as serial 0 or one unusable name.
"""

import ipaddress
from dataclasses import dataclass
from datetime import datetime

from OpenSSL import crypto

from lbservice.base.address import as_ip
from lbservice.base.validity import Validity

# Object identifiers, as the hex of their DER content.
_ALT_NAMES, _BASIC_CONSTRAINTS, _NAME_CONSTRAINTS, _USAGES = "551d11", "551d13", "551d1e", "551d25"
_KEY_USAGE, _CERTIFICATE_SIGNING = "551d0f", 0x04
_SERVER_USAGES = {"2b06010505070301", "551d2500"}
# Go knows only the extensions under 2.5.29, and OpenSSL refuses the unknown ones among those.
_STANDARD = "551d"
_BOOLEAN, _DNS_NAME, _IP_ADDRESS, _VERSION, _EXTENSIONS = 0x01, 0x82, 0x87, 0xA0, 0xA3


@dataclass(frozen=True, slots=True)
class Certificate:
    issuer: bytes
    subject: bytes
    dns_names: tuple[str, ...]
    ips: tuple[str, ...]
    validity: Validity
    may_serve: bool
    may_sign: bool
    constrains_names: bool
    has_foreign_critical_extension: bool

    @property
    def names(self) -> list[str]:
        return [*(f"DNS:{name}" for name in self.dns_names), *(f"IP:{ip}" for ip in self.ips)]

    def covers(self, host: str) -> bool:
        if as_ip(host):
            return host in self.ips
        _, dot, parent = (host := host.removesuffix(".")).partition(".")
        return any(name.lower() == host or (dot and name.lower() == f"*.{parent}") for name in self.dns_names)


def read_certificate(loaded: crypto.X509) -> Certificate:
    """Raises ValueError for one that Go cannot parse either."""
    fields = _elements(_sequence(crypto.dump_certificate(crypto.FILETYPE_ASN1, loaded))[0][1])
    has_version = fields[0][0] == _VERSION
    serial, _, issuer, _, subject, *_ = (content for _, content in fields[has_version:])
    if int.from_bytes(serial, signed=True) < 0:
        raise ValueError("its serial number is negative")
    extensions: dict[str, bytes] = {}
    critical = []
    for _, extension in _sequence(fields[-1][1]) if fields[-1][0] == _EXTENSIONS else []:
        (_, oid), *flags, (_, value) = _elements(extension)
        if oid.hex() in extensions:
            raise ValueError("it has an extension twice")
        extensions[oid.hex()] = value
        critical += [oid.hex()] * _is_true(flags)
    names, usages, constraints = (
        _sequence(extensions[oid]) if oid in extensions else []
        for oid in (_ALT_NAMES, _USAGES, _BASIC_CONSTRAINTS)
    )
    if not all(name.isascii() for tag, name in names if tag == _DNS_NAME):
        raise ValueError("it has a DNS name that is not ASCII")
    ips = [ipaddress.ip_address(packed) for tag, packed in names if tag == _IP_ADDRESS]
    (_, key_usage), *_ = _elements(extensions[_KEY_USAGE]) if _KEY_USAGE in extensions else [(0, b"")]
    key_may_sign = not any(key_usage[1:]) or bool(key_usage[1] & _CERTIFICATE_SIGNING)
    return Certificate(
        issuer=issuer,
        subject=subject,
        dns_names=tuple(name.decode() for tag, name in names if tag == _DNS_NAME),
        ips=tuple(str(getattr(ip, "ipv4_mapped", None) or ip) for ip in ips),
        validity=Validity(_time(loaded.get_notBefore()), _time(loaded.get_notAfter())),
        may_serve=not usages or any(oid.hex() in _SERVER_USAGES for _, oid in usages),
        # Version 1 has no extensions with which to say so.
        may_sign=(_is_true(constraints) and key_may_sign) or not has_version,
        constrains_names=_NAME_CONSTRAINTS in extensions,
        has_foreign_critical_extension=not all(oid.startswith(_STANDARD) for oid in critical),
    )


def _time(stamp: bytes | None) -> float:
    text = (stamp or b"").decode()
    return datetime.fromisoformat(f"{text[:8]}T{text[8:]}").timestamp()


def _is_true(elements: list[tuple[int, bytes]]) -> bool:
    return any(tag == _BOOLEAN and any(content) for tag, content in elements)


def _sequence(der: bytes) -> list[tuple[int, bytes]]:
    (_, content), *_ = _elements(der)
    return _elements(content)


def _elements(der: bytes) -> list[tuple[int, bytes]]:
    """The tag and content of each DER element in a row."""
    elements, start = [], 0
    while start < len(der):
        tag, length = der[start : start + 2]
        start += 2
        if length & 0x80:
            digits = length & 0x7F
            length = int.from_bytes(der[start : start + digits])
            start += digits
        if start + length > len(der):
            raise ValueError("it is cut short")
        elements.append((tag, der[start : start + length]))
        start += length
    return elements
