"""Recognises a TLS ClientHello: the only bytes of a client's that may be sent to more than one server."""

import struct
from enum import Enum, auto

# The type of a handshake record.
HELLO_BEGINS = b"\x16"
LONGEST_HELLO = 20 * 1024
# Each costs a step in Python. Short records of one size, from the start of a read, count as one.
MOST_RECORDS_IN_A_READ = 64
MOST_EXTENSIONS = 100

_RECORD_BEGINS = HELLO_BEGINS + b"\x03"
# A record's type and major version as one number, and its length.
_read_head = struct.Struct("!HxH").unpack_from
_read_extension = struct.Struct("!HH").unpack_from
_HANDSHAKE_RECORD = int.from_bytes(_RECORD_BEGINS)
_CLIENT_HELLO = 1
_EARLY_DATA = 42
_RECORD_HEAD, _MESSAGE_HEAD = 5, 4
_SERVER_HELLO = b"\x02"
SERVER_HELLO_HEAD = _RECORD_HEAD + 1


def is_server_hello(answer: bytes) -> bool:
    """Takes the first ``SERVER_HELLO_HEAD`` bytes of a server's answer."""
    return answer.startswith(_RECORD_BEGINS) and answer[_RECORD_HEAD:] == _SERVER_HELLO


class Reading(Enum):
    UNFINISHED = auto()
    # One whole ClientHello that offers no early data, with nothing after it.
    HELLO = auto()
    OTHER = auto()


class HelloReader:
    """Takes a client's first bytes, cut anywhere, until it reads them as OTHER."""

    __slots__ = ("_message", "_parsed", "data")

    def __init__(self) -> None:
        self.data = bytearray()
        self._parsed = 0
        self._message = bytearray()

    def feed(self, chunk: bytes) -> Reading:
        data, message = self.data, self._message
        data += chunk
        size, place = len(data), self._parsed
        if size > LONGEST_HELLO or self._missing() <= 0:
            return Reading.OTHER
        steps = 0
        while place + _RECORD_HEAD <= size:
            kind, length = _read_head(data, place)
            if kind != _HANDSHAKE_RECORD or not length or steps == MOST_RECORDS_IN_A_READ:
                return Reading.OTHER
            if (whole := (size - place) // (stride := _RECORD_HEAD + length)) == 0:
                break
            if (
                not steps
                and whole > length
                and (bodies := _bodies(data[place : place + whole * stride], stride))
            ):
                message += bodies
                place += whole * stride
            else:
                message += data[place + _RECORD_HEAD : place + stride]
                place += stride
            steps += 1
        self._parsed = place
        if (message and message[0] != _CLIENT_HELLO) or not _RECORD_BEGINS.startswith(
            data[place : place + 2]
        ):
            return Reading.OTHER
        if (missing := self._missing()) > 0:
            return Reading.UNFINISHED
        return Reading.HELLO if not missing and place == size and _is_safe(bytes(message)) else Reading.OTHER

    def _missing(self) -> int:
        """How many more bytes the message needs, at least."""
        return _MESSAGE_HEAD + int.from_bytes(self._message[1:_MESSAGE_HEAD]) - len(self._message)


def _bodies(records: bytearray, stride: int) -> bytearray | None:
    """Strips the heads off many short records, a column at a time. None unless all have the same head."""
    count, length = len(records) // stride, stride - _RECORD_HEAD
    if any(records[n::stride] != records[n : n + 1] * count for n in range(_RECORD_HEAD)):
        return None
    bodies = bytearray(count * length)
    for n in range(length):
        bodies[n::length] = records[_RECORD_HEAD + n :: stride]
    return bodies


def _is_safe(message: bytes) -> bool:
    """Whether it is well formed, and offers no early data, which a server may act on at once."""

    def after_field(place: int, length_size: int) -> int:
        return place + length_size + int.from_bytes(message[place : place + length_size])

    # The version and the random, then the session, the cipher suites and the compression methods.
    place = _MESSAGE_HEAD + 2 + 32
    for length_size in (1, 2, 1):
        place = after_field(place, length_size)
    if place >= len(message) or after_field(place, 2) != len(message):
        return place == len(message)
    place += 2
    for _ in range(MOST_EXTENSIONS):
        if place + 4 > len(message):
            break
        kind, length = _read_extension(message, place)
        if kind == _EARLY_DATA:
            return False
        place += 4 + length
    return place == len(message)
