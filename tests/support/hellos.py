"""TLS ClientHellos for tests."""

import ssl
from contextlib import suppress
from itertools import pairwise

PADDING, EARLY_DATA = 21, 42


def client_hello(context=None, session=None):
    """What Python's own TLS sends first."""
    outgoing = ssl.MemoryBIO()
    context = context or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client = context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname="localhost", session=session)
    with suppress(ssl.SSLWantReadError):
        client.do_handshake()
    return outgoing.read()


def made_hello(extensions=(), record_size=16384, random=bytes(32)):
    """With these extensions, as pairs of type and body, in records of that size."""
    listed = b"".join(kind.to_bytes(2) + len(body).to_bytes(2) + body for kind, body in extensions)
    body = b"\3\3" + random + b"\0" + b"\0\2\x13\1" + b"\1\0" + len(listed).to_bytes(2) + listed
    message = b"\1" + len(body).to_bytes(3) + body
    parts = [message[start : start + record_size] for start in range(0, len(message), record_size)]
    return b"".join(b"\x16\3\1" + len(part).to_bytes(2) + part for part in parts)


def cut_at(data, places):
    edges = sorted({0, len(data), *(place for place in places if place < len(data))})
    return [data[start:end] for start, end in pairwise(edges)]
