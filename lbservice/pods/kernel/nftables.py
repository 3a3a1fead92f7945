"""As much of nftables as our rules need. The numbers are those of Linux's ``nf_tables.h``.

A rule is a row of expressions, and ends at the first that does not match. Each function here returns the
bytes of one or more expressions, and its docstring gives the same in the words of the ``nft`` program.
"""

import socket
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple

from lbservice.base.address import Address
from lbservice.config.values import IpNetwork
from lbservice.net.sockets import family_of
from lbservice.pods.kernel.netlink import (
    APPEND,
    CREATE,
    DUMP,
    Netlink,
    attribute,
    attributes,
    each_attribute,
    message,
    nested,
)

_SUBSYSTEM = 10
_BEGIN, _END = 16, 17
_NEW_TABLE, _DELETE_TABLE, _NEW_CHAIN = 0xA00, 0xA02, 0xA03
_NEW_RULE, _GET_RULES, _DELETE_RULES = 0xA06, 0xA07, 0xA08
_NEW_SET, _NEW_ELEMENT, _GET_ELEMENTS = 0xA09, 0xA0C, 0xA0D
# The family of tables that see both IPv4 and IPv6.
_INET = 1
# Registers hold four bytes each. A longer value, or several values, fill the ones that follow.
_VERDICT, _FIRST_REGISTER = 0, 8
_FILLED_BY_RULES, _WITH_TIMEOUTS = 0x20, 0x10
_FULLY_RANDOM_PORTS = 0x10
_OWNED_BY_SOCKET = 0x2


class Hook(IntEnum):
    PREROUTING = 0
    INPUT = 1
    OUTPUT = 3
    POSTROUTING = 4


class DataType(IntEnum):
    """Only ``nft`` reads these, to print a set."""

    FAMILY = 2
    IPV4 = 7
    IPV6 = 8
    PROTOCOL = 12
    PORT = 13


class Field(NamedTuple):
    """Something that a rule can read from a packet."""

    expression: str
    # The attributes that say what to read.
    selector: bytes
    size: int

    def read(self, register: int = _FIRST_REGISTER) -> bytes:
        return _expression(self.expression, attribute(1, register), self.selector)

    def equals(self, value: bytes | int, mask: bytes | int | None = None) -> bytes:
        """``FIELD & mask == value``. A number is in the host's byte order."""
        return self._compare(0, value, mask)

    def differs(self, value: bytes | int, mask: bytes | int | None = None) -> bytes:
        """``FIELD & mask != value``"""
        return self._compare(1, value, mask)

    def within(self, network: IpNetwork) -> bytes:
        return self.equals(network.network_address.packed, network.netmask.packed)

    def _compare(self, operator: int, value: bytes | int, mask: bytes | int | None) -> bytes:
        def data(kind: int, value: bytes | int) -> bytes:
            packed = value.to_bytes(self.size, sys.byteorder) if isinstance(value, int) else value
            return nested(kind, attribute(1, packed))

        source, steps = attribute(1, _FIRST_REGISTER), self.read()
        if mask is not None:
            result = attribute(2, _FIRST_REGISTER) + attribute(3, self.size)
            steps += _expression("bitwise", source, result, data(4, mask), data(5, 0))
        return steps + _expression("cmp", source, attribute(2, operator), data(3, value))


def _expression(name: str, *data: bytes) -> bytes:
    return nested(1, attribute(1, name), nested(2, *data))


def meta(key: int, size: int) -> Field:
    return Field("meta", attribute(2, key), size)


def ip_header(offset: int, size: int) -> Field:
    return Field("payload", attribute(2, 1) + attribute(3, offset) + attribute(4, size), size)


def transport_header(offset: int, size: int) -> Field:
    return Field("payload", attribute(2, 2) + attribute(3, offset) + attribute(4, size), size)


def tracked(key: int, size: int, direction: int | None = None) -> Field:
    """``ct KEY``, or ``ct DIRECTION KEY``"""
    side = b"" if direction is None else attribute(3, bytes([direction]))
    return Field("ct", attribute(2, key) + side, size)


def one_in(count: int) -> bytes:
    """``numgen random mod COUNT 0``"""
    return Field("numgen", attribute(2, count) + attribute(3, 1), 4).equals(0) if count > 1 else b""


def _verdict(code: int, chain: str = "") -> bytes:
    verdict = nested(2, attribute(1, code), attribute(2, chain) if chain else b"")
    return _expression("immediate", attribute(1, _VERDICT), nested(2, verdict))


DROP, ACCEPT = _verdict(0), _verdict(1)
RESET = _expression("reject", attribute(1, 1))
MASQUERADE = _expression("masq", attribute(1, _FULLY_RANDOM_PORTS))


def go_to(chain: str) -> bytes:
    return _verdict(-4, chain)


def send_to(server: Address) -> bytes:
    """``dnat to SERVER``"""
    family, port_register = family_of(server.host), _FIRST_REGISTER + 4
    values = {_FIRST_REGISTER: socket.inet_pton(family, server.host), port_register: server.port.to_bytes(2)}
    steps = (_expression("immediate", attribute(1, r), nested(2, attribute(1, v))) for r, v in values.items())
    target = attribute(2, family), attribute(3, _FIRST_REGISTER), attribute(5, port_register)
    return b"".join(steps) + _expression("nat", attribute(1, 1), *target)


class TimedSet(NamedTuple):
    """A set that rules fill. An element leaves it ``timeout`` seconds after a rule last put it there."""

    name: str
    key: Sequence[Field]
    key_types: Sequence[DataType]
    timeout: float
    capacity: int
    # The keys of the elements that it starts with.
    elements: Sequence[bytes] = ()

    def has(self) -> bytes:
        """``KEY @set``"""
        return self._look_up(0)

    def lacks(self) -> bytes:
        """``KEY != @set``"""
        return self._look_up(1)

    def update(self, key: Sequence[Field] = ()) -> bytes:
        """``update @set { KEY }``. It does not match if the set is full."""
        return self._change(1, key or self.key)

    def delete(self) -> bytes:
        """``delete @set { KEY }``"""
        return self._change(2, self.key)

    def _look_up(self, flags: int) -> bytes:
        where = attribute(1, self.name), attribute(2, _FIRST_REGISTER), attribute(5, flags)
        return _read_all(self.key) + _expression("lookup", *where)

    def _change(self, operation: int, key: Sequence[Field]) -> bytes:
        how = attribute(1, self.name), attribute(3, operation), attribute(4, _FIRST_REGISTER)
        return _read_all(key) + _expression("dynset", *how)


def _registers_for(field: Field) -> int:
    return (field.size + 3) // 4


def _read_all(fields: Iterable[Field]) -> bytes:
    steps, register = b"", _FIRST_REGISTER
    for field in fields:
        steps += field.read(register)
        register += _registers_for(field)
    return steps


class Chain(NamedTuple):
    name: str
    rules: Sequence[bytes]
    # For a chain that packets enter by themselves: its type, its hook and its priority.
    entry: tuple[str, Hook, int] | None = None


class Table:
    """One table of the ``inet`` family. Each change of it is one transaction."""

    def __init__(self, netlink: Netlink, name: str) -> None:
        self._netlink = netlink
        self._name = attribute(1, name)

    def create(
        self, sets: Sequence[TimedSet], chains: Sequence[Chain], ends_with_socket: bool = False
    ) -> None:
        """Replaces any table of that name."""
        declared = [self._new_set(each, number) for number, each in enumerate(sets)]
        self._commit(
            *self._removal(),
            self._message(
                _NEW_TABLE, attribute(2, _OWNED_BY_SOCKET if ends_with_socket else 0), flags=CREATE
            ),
            *declared,
            *(self._about(_NEW_ELEMENT, each, key, CREATE) for each in sets for key in each.elements),
            *map(self._new_chain, chains),
            *self._new_rules(chains),
        )

    def replace_rules(self, chains: Sequence[Chain]) -> None:
        """The sets keep their elements."""
        self._commit(self._message(_DELETE_RULES), *self._new_rules(chains))

    def remove(self) -> None:
        self._commit(*self._removal())

    def count_rules(self) -> int:
        return len(self._netlink.ask(self._message(_GET_RULES, flags=DUMP)))

    def ages(self, timed_set: TimedSet) -> dict[bytes, float]:
        """The seconds since each element was updated. Raises FileNotFoundError if there is no such set."""
        return self._ages(timed_set, self._message(_GET_ELEMENTS, attribute(2, timed_set.name), flags=DUMP))

    def age_of(self, timed_set: TimedSet, key: bytes) -> float:
        """Infinity if the set lacks that element."""
        ages = {}
        with suppress(FileNotFoundError):
            ages = self._ages(timed_set, self._about(_GET_ELEMENTS, timed_set, key))
        return ages.get(key, float("inf"))

    def _ages(self, timed_set: TimedSet, request: bytes) -> dict[bytes, float]:
        ages = {}
        for answer in self._netlink.ask(request):
            for _, element in each_attribute(attributes(answer).get(3, b"")):
                found = attributes(element)
                milliseconds_left = int.from_bytes(found.get(5, b""))
                ages[attributes(found[1])[1]] = timed_set.timeout - milliseconds_left / 1000
        return ages

    def _message(self, kind: int, *more: bytes, flags: int = 0) -> bytes:
        return message(kind, _INET, self._name, *more, flags=flags)

    def _about(self, kind: int, timed_set: TimedSet, key: bytes, flags: int = 0) -> bytes:
        """A message about one element."""
        element = nested(3, nested(1, nested(1, attribute(1, key))))
        return self._message(kind, attribute(2, timed_set.name), element, flags=flags)

    def _commit(self, *changes: bytes) -> None:
        begin, end = (message(kind, 0, subsystem=_SUBSYSTEM) for kind in (_BEGIN, _END))
        self._netlink.ask(b"".join([begin, *changes, end]))

    def _removal(self) -> list[bytes]:
        # Adding the table first makes it no error that there is none.
        return [self._message(_NEW_TABLE, flags=CREATE), self._message(_DELETE_TABLE)]

    def _new_set(self, timed_set: TimedSet, number: int) -> bytes:
        key, key_type = timed_set.key, 0
        for part in timed_set.key_types:
            key_type = key_type << 6 | part
        return self._message(
            _NEW_SET,
            attribute(2, timed_set.name),
            attribute(3, _FILLED_BY_RULES | _WITH_TIMEOUTS),
            attribute(4, key_type),
            attribute(5, key[0].size if len(key) == 1 else 4 * sum(map(_registers_for, key))),
            nested(9, attribute(1, timed_set.capacity)),
            attribute(10, number),
            attribute(11, round(timed_set.timeout * 1000).to_bytes(8)),
            flags=CREATE,
        )

    def _new_chain(self, chain: Chain) -> bytes:
        entry = b""
        if chain.entry:
            kind, hook, priority = chain.entry
            entry = nested(4, attribute(1, hook), attribute(2, priority)) + attribute(7, kind)
        return self._message(_NEW_CHAIN, attribute(3, chain.name), entry, flags=CREATE)

    def _new_rules(self, chains: Sequence[Chain]) -> list[bytes]:
        return [
            self._message(_NEW_RULE, attribute(2, chain.name), nested(4, rule), flags=CREATE | APPEND)
            for chain in chains
            for rule in chain.rules
        ]
