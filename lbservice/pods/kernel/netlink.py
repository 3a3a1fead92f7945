"""Netfilter's netlink protocol: messages that are made of typed attributes."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

# Flags of a message.
DUMP, CREATE, APPEND = 0x300, 0x400, 0x800

_NETFILTER = 12
_REQUEST = 0x1
_ERROR, _DONE = 2, 3
_NESTED, _TYPE_BITS = 0x8000, 0x3FFF
_SO_SNDBUFFORCE = 32
_LARGEST_REQUEST = 4 << 20
# The kernel sends a long answer in parts of at most this size.
_LARGEST_PART = 32 << 10
# Length, type, flags, sequence number and sender; then the address family, a version and a subsystem.
_HEADER = struct.Struct("=IHHIIBB2s")
_ATTRIBUTE = struct.Struct("=HH")
_ERROR_CODE = struct.Struct("=16xi")


def attribute(kind: int, value: bytes | str | int) -> bytes:
    """A number takes four bytes, in network order."""
    if isinstance(value, int):
        value = value.to_bytes(4, signed=value < 0)
    elif isinstance(value, str):
        value = value.encode() + b"\0"
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def nested(kind: int, *attributes: bytes) -> bytes:
    return attribute(kind | _NESTED, b"".join(attributes))


def each_attribute(data: bytes) -> Iterator[tuple[int, bytes]]:
    start = 0
    while start < len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, start)
        yield kind & _TYPE_BITS, data[start + _ATTRIBUTE.size : start + length]
        start += length + -length % 4


def attributes(data: bytes) -> dict[int, bytes]:
    return dict(each_attribute(data))


def message(kind: int, family: int, *attributes: bytes, flags: int = 0, subsystem: int = 0) -> bytes:
    body = b"".join(attributes)
    length = _HEADER.size + len(body)
    return _HEADER.pack(length, kind, _REQUEST | flags, 0, 0, family, 0, subsystem.to_bytes(2)) + body


class Netlink:
    """One socket, for one thread."""

    def __init__(self, port: int = 0) -> None:
        """Only one socket in a network namespace can have a given ``port``. With 0, the kernel picks one."""
        self._sock = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, _NETFILTER)
        try:
            self._sock.bind((port, 0))
        except OSError:
            self._sock.close()
            raise
        # A whole table goes in one request. The usual buffer is enough unless `pods_except` is very long.
        with suppress(PermissionError):
            self._sock.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, _LARGEST_REQUEST)

    def close(self) -> None:
        self._sock.close()

    def ask(self, request: bytes, containing: bytes = b"") -> list[bytes]:
        """Returns the attributes of each answer that has those bytes in it. Raises the kernel's first error.

        The kernel does its work inside our system calls, so an empty socket means that it has finished.
        """
        self._sock.send(request)
        answers, code = [], 0
        with suppress(BlockingIOError):
            while True:
                part, start = self._sock.recv(_LARGEST_PART), 0
                while start < len(part):
                    length, kind, *_ = _HEADER.unpack_from(part, start)
                    if kind in (_ERROR, _DONE):
                        code = code or -_ERROR_CODE.unpack_from(part, start)[0]
                    elif containing in (answer := part[start + _HEADER.size : start + length]):
                        answers.append(answer)
                    start += length + -length % 4
        if code:
            raise OSError(code, os.strerror(code))
        return answers
