"""Recognises a TLS ClientHello: the only bytes of a client's that may be sent to more than one server."""

from enum import Enum, auto

# The type of a handshake record.
HELLO_BEGINS = b"\x16"
LONGEST_HELLO = 20 * 1024

_RECORD_BEGINS = HELLO_BEGINS + b"\x03"
_CLIENT_HELLO = 1
_EARLY_DATA = 42
_RECORD_HEAD, _MESSAGE_HEAD = 5, 4


class Verdict(Enum):
    UNFINISHED = auto()
    # One whole ClientHello that offers no early data, with nothing after it.
    HELLO = auto()
    OTHER = auto()


class HelloReader:
    """Takes a client's first bytes, cut anywhere, until its verdict is OTHER."""

    __slots__ = ("_message", "_parsed", "data")

    def __init__(self) -> None:
        self.data = bytearray()
        self._parsed = 0
        self._message = bytearray()

    def feed(self, chunk: bytes) -> Verdict:
        data, message = self.data, self._message
        data += chunk
        if len(data) > LONGEST_HELLO or self._missing() <= 0:
            return Verdict.OTHER
        while head := data[self._parsed : self._parsed + _RECORD_HEAD]:
            if not _RECORD_BEGINS.startswith(head[:2]) or self._missing() <= 0:
                return Verdict.OTHER
            start = self._parsed + _RECORD_HEAD
            end = start + int.from_bytes(head[3:])
            if end > len(data):
                return Verdict.UNFINISHED
            message += data[start:end]
            self._parsed = end
            if end == start or message[0] != _CLIENT_HELLO:
                return Verdict.OTHER
        if self._missing() > 0:
            return Verdict.UNFINISHED
        return Verdict.HELLO if self._missing() == 0 and _is_safe(bytes(message)) else Verdict.OTHER

    def _missing(self) -> int:
        """How many more bytes the message needs, at least."""
        return _MESSAGE_HEAD + int.from_bytes(self._message[1:_MESSAGE_HEAD]) - len(self._message)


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
    while place < len(message):
        if int.from_bytes(message[place : place + 2]) == _EARLY_DATA:
            return False
        place = after_field(place + 2, 2)
    return place == len(message)
