"""Just enough gRPC to ask etcd a question that has no arguments.

etcd's HTTP gateway refuses the client certificates of a cluster with authentication, and may be absent.
"""

from collections import defaultdict
from urllib.parse import unquote

from lbservice.base.errors import BadInput
from lbservice.base.outcome import Cause, Fault, Outcome
from lbservice.base.text import printable
from lbservice.net.http import HttpClient

# Each message follows a compression flag and its length.
_EMPTY_MESSAGE = bytes(5)
# PERMISSION_DENIED and UNAUTHENTICATED.
_FORBIDDEN = ("7", "16")
_MOST_FIELDS = 20_000
_VARINT, _COUNTED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


async def call(client: HttpClient, method: str, limit: int) -> bytes:
    """The answer's message, over a connection of its own. The caller owns the deadline."""
    # Only pools of etcd pay for these modules' memory.
    from h2 import events
    from h2.connection import H2Connection
    from h2.exceptions import H2Error

    try:
        channel = await client.connect(alpn=b"h2")
        client.stage = "waiting for the answer"
        head = {":method": "POST", ":scheme": "https" if client.access.tls else "http", ":path": method}
        head |= {":authority": client.authority, "content-type": "application/grpc", "te": "trailers"}
        http = H2Connection()
        http.initiate_connection()
        http.send_headers(1, list((head | client.common_headers).items()))
        http.send_data(1, _EMPTY_MESSAGE, end_stream=True)
        headers: dict[bytes, bytes] = {}
        body, received, ended = b"", 0, False
        while not ended:
            channel.send(http.data_to_send())
            data = await channel.receive()
            received += len(data)
            if not data or received > limit:
                why = "its answer is too large" if data else "connection closed before a whole answer"
                raise Fault(Outcome.ERROR, why)
            for event in http.receive_data(data):
                if isinstance(event, events.ResponseReceived | events.TrailersReceived):
                    headers.update(event.headers)
                elif isinstance(event, events.DataReceived):
                    body += event.data
                    http.acknowledge_received_data(event.flow_controlled_length, 1)
                ended = ended or isinstance(event, events.StreamEnded | events.StreamReset)
    except H2Error:
        client.abort()
        raise Fault(Outcome.ERROR, "its answer is not gRPC") from None
    except BaseException:
        client.abort()
        raise
    client.close()
    return _message_in(headers, body)


def _message_in(headers: dict[bytes, bytes], body: bytes) -> bytes:
    status = headers.get(b"grpc-status", b"").decode(errors="replace")
    if status not in ("", "0"):
        detail = printable(f"gRPC status {status}: {unquote(headers.get(b'grpc-message', b''))}")
        raise Fault(Outcome.ERROR, detail, Cause.FORBIDDEN if status in _FORBIDDEN else None)
    if not status or body[:5] != b"\0" + max(len(body) - 5, 0).to_bytes(4):
        raise Fault(Outcome.ERROR, "its answer is not gRPC")
    return body[5:]


def fields_of(message: bytes) -> defaultdict[int, list[bytes]]:
    """A protocol buffer's values by field number, each as its raw bytes. Raises BadInput."""
    fields: defaultdict[int, list[bytes]] = defaultdict(list)
    start = 0
    for _ in range(_MOST_FIELDS):
        if start == len(message):
            return fields
        key, start = _varint(message, start)
        kind = key & 7
        if kind == _COUNTED:
            length, start = _varint(message, start)
        else:
            length = _varint(message, start)[1] - start if kind == _VARINT else _FIXED_SIZES.get(kind, -1)
        if not 0 <= length <= len(message) - start:
            break
        fields[key >> 3].append(message[start : start + length])
        start += length
    raise BadInput("it is not a protocol buffer")


def is_true(values: list[bytes]) -> bool:
    return any(map(any, values))


def _varint(message: bytes, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for place, byte in enumerate(message[start : start + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, start + place + 1
    raise BadInput("it is not a protocol buffer")
