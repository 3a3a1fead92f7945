"""PROXY protocol headers, which tell a server who the client is."""

import ipaddress
import struct

_SIGNATURE = b"\r\n\r\n\0\r\nQUIT\n"


def client_header(version: int, source: tuple[str, int], destination: tuple[str, int]) -> bytes:
    source_ip, destination_ip = (_plain_ip(end[0]) for end in (source, destination))
    if version == 1:
        line = f"PROXY TCP{source_ip.version} {source_ip} {destination_ip} {source[1]} {destination[1]}\r\n"
        return line.encode()
    body = source_ip.packed + destination_ip.packed + struct.pack("!HH", source[1], destination[1])
    return _SIGNATURE + struct.pack("!BBH", 0x21, 0x11 if source_ip.version == 4 else 0x21, len(body)) + body


def local_header(version: int | None) -> bytes:
    """For connections of our own, such as checks."""
    if version is None:
        return b""
    return b"PROXY UNKNOWN\r\n" if version == 1 else _SIGNATURE + b"\x20\0\0\0"


def _plain_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    ip = ipaddress.ip_address(host.partition("%")[0])
    return getattr(ip, "ipv4_mapped", None) or ip
