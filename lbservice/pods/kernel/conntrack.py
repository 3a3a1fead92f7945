"""Reads the kernel's connection tracking. The numbers are those of Linux's ``nfnetlink_conntrack.h``."""

import socket
import sys
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from lbservice.base.address import Address
from lbservice.net.sockets import family_of
from lbservice.pods.kernel.netlink import DUMP, Netlink, attribute, attributes, message, nested

_GET, _DELETE = 0x101, 0x102
_ORIGINAL, _REPLY, _PROTOCOL_INFO, _FILTER = 1, 2, 4, 25
_BY_DESTINATION, _BY_PROTOCOL, _BY_DESTINATION_PORT = 0x2, 0x8, 0x20
# The attributes for a source address and a destination address, by the size of an address.
_ADDRESS_ATTRIBUTES = {4: (1, 2), 16: (3, 4)}


class FlowKey(bytes):
    """Names a flow by what its client dialled, before any translation.

    It is the key of our nftables sets: the client's address and port, and then the destination's. Each port
    is padded to four bytes.
    """

    __slots__ = ()

    @classmethod
    def of(cls, client: Address, destination: Address) -> "FlowKey":
        return cls(pack(client) + pack(destination))

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET if len(self) == 16 else socket.AF_INET6

    @property
    def client(self) -> Address:
        return unpack(self[: len(self) // 2])

    @property
    def destination(self) -> Address:
        return unpack(self[len(self) // 2 :])


def pack(address: Address) -> bytes:
    return socket.inet_pton(family_of(address.host), address.host) + address.port.to_bytes(2) + bytes(2)


def unpack(packed: bytes) -> Address:
    family = socket.AF_INET if len(packed) == 8 else socket.AF_INET6
    return Address(socket.inet_ntop(family, packed[:-4]), int.from_bytes(packed[-4:-2]))


# Thousands of flows have the same few servers, and so can share their addresses.
_unpack_server = lru_cache(maxsize=64)(unpack)


class Stage(Enum):
    # Its SYN has had no answer.
    DIALLING = auto()
    OPEN = auto()
    # One side has closed it.
    OVER = auto()


# By the kernel's TCP state: SYN_SENT, SYN_RECV and ESTABLISHED.
_STAGES = {1: Stage.DIALLING, 2: Stage.OPEN, 3: Stage.OPEN}


class Entry(NamedTuple):
    """What the kernel knows of a flow."""

    key: FlowKey
    stage: Stage
    # Where its packets really go, and whom that server takes them to come from.
    server: Address
    source: Address

    @property
    def is_masqueraded(self) -> bool:
        return self.source.host != self.key.client.host


class Conntrack:
    def __init__(self, netlink: Netlink) -> None:
        self._netlink = netlink

    def find(self, key: FlowKey) -> Entry | None:
        with suppress(FileNotFoundError):
            return _read_entry(self._netlink.ask(message(_GET, key.family, _original_tuple(key)))[0])
        return None

    def delete(self, key: FlowKey) -> None:
        with suppress(FileNotFoundError):
            self._netlink.ask(message(_DELETE, key.family, _original_tuple(key)))

    def flows_to(self, destination: Address) -> list[Entry]:
        """The kernel walks its whole table for this, so it is for rare use."""
        key, criteria = FlowKey.of(destination, destination), _BY_PROTOCOL | _BY_DESTINATION_PORT
        # Linux's filter for IPv6 addresses is the wrong way round: it leaves out the address that is asked
        # for.
        if key.family == socket.AF_INET:
            criteria |= _BY_DESTINATION
        chosen = nested(_FILTER, attribute(1, criteria.to_bytes(4, sys.byteorder)), attribute(2, 0))
        request = message(_GET, key.family, _original_tuple(key), chosen, flags=DUMP)
        entries = map(_read_entry, self._netlink.ask(request, containing=pack(destination)[:-4]))
        return [entry for entry in entries if entry.key.endswith(key[len(key) // 2 :])]


def _original_tuple(key: FlowKey) -> bytes:
    client, destination = key[: len(key) // 2], key[len(key) // 2 :]
    of_source, of_destination = _ADDRESS_ATTRIBUTES[len(client) - 4]
    addresses = attribute(of_source, client[:-4]), attribute(of_destination, destination[:-4])
    ports = attribute(2, client[-4:-2]), attribute(3, destination[-4:-2])
    return nested(
        _ORIGINAL, nested(1, *addresses), nested(2, attribute(1, bytes([socket.IPPROTO_TCP])), *ports)
    )


def _read_tuple(data: bytes) -> tuple[bytes, bytes]:
    """The source and the destination, each as ``pack`` makes them."""
    parts = attributes(data)
    (source, destination), protocol = attributes(parts[1]).values(), attributes(parts[2])
    return source + protocol[2] + bytes(2), destination + protocol[3] + bytes(2)


def _read_entry(answer: bytes) -> Entry:
    parts = attributes(answer)
    server, source = _read_tuple(parts[_REPLY])
    state = attributes(attributes(parts[_PROTOCOL_INFO])[1])[1][0]
    key = FlowKey(b"".join(_read_tuple(parts[_ORIGINAL])))
    return Entry(key, _STAGES.get(state, Stage.OVER), _unpack_server(server), unpack(source))
