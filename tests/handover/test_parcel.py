"""The parcel's format, on real sockets."""

import os
import resource
import socket
import struct
import time
import zlib

import msgspec
import pytest

from lbservice.handover import parcel as parcels
from lbservice.handover.line import Baton
from lbservice.handover.manifest import ExportedPool, Manifest
from lbservice.handover.parcel import BadParcel, discard_if_unusable, pack, unpack
from lbservice.handover.records import ExportedProxy, ExportedRacer
from lbservice.net.sockets import reset_on_close
from tests.support.handover import assert_reset


@pytest.fixture
def connect(cleanup):
    """Returns a client, and our end of its connection."""
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    reset_on_close(listener)

    def make():
        client = cleanup.enter_context(socket.create_connection(listener.getsockname(), 10))
        return client, cleanup.enter_context(listener.accept()[0])

    return make


def packed(socks):
    """Afterwards only the parcel holds them."""
    racers = [ExportedRacer(sock.fileno(), sock.getpeername()) for sock in socks]
    parcel = pack(Manifest("9.9", pools={"api": ExportedPool(ExportedProxy(racers=racers))}))
    for sock in socks:
        sock.close()
    return parcel


def handmade(sock, content, version=1, age=0, magic=b"lbparcel", checksum=None):
    """As docs/reference.md describes it, with nothing of the code's."""
    parcel, sender = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with sender, sock, os.fdopen(os.memfd_create("test"), "wb", buffering=0) as file:
        file.write(content)
        label = struct.pack("!8sIdI", magic, version, time.monotonic() - age, checksum or zlib.crc32(content))
        socket.send_fds(sender, [label], [file.fileno()])
        socket.send_fds(sender, [b"\1"], [sock.fileno()])
    return parcel


def manifest_of_format_1(order=(7,), **extra):
    racer = {"fd": 7, "peer": ["127.0.0.1", 1], **extra}
    pool = {"state": b"not read with the sockets", "proxy": {"racers": [racer], **extra}, **extra}
    return msgspec.msgpack.encode({"release": "0.3.0", "pools": {"api": pool}, "order": order, **extra})


def test_more_sockets_than_one_message_holds_arrive_under_their_names(connect, cleanup):
    clients, socks = zip(*(connect() for _ in range(300)), strict=True)
    parcel = unpack(packed(socks))
    for client, racer in zip(clients, parcel.manifest.pools["api"].proxy.racers, strict=True):
        sock = cleanup.enter_context(socket.socket(fileno=parcel.take(racer.fd)))
        assert sock.getpeername() == client.getsockname() == racer.peer


def test_fields_of_a_later_release_are_ignored(connect):
    client, sock = connect()
    parcel = unpack(handmade(sock, manifest_of_format_1(added_later=[1])))
    with socket.socket(fileno=parcel.take(7)) as taken:
        taken.sendall(b"x")
        assert client.recv(1) == b"x" and parcel.manifest.release == "0.3.0"


@pytest.mark.parametrize(
    ("flaw", "cause"),
    [
        ({"version": 2}, "has format 2, and this release reads format 1"),
        ({"age": 61}, "too old"),
        ({"age": -3600}, "too old"),
        ({"magic": b"nonsense"}, "no label"),
        ({"checksum": 1}, "checksum"),
        ({"content": b"\xc1"}, "damaged"),
        ({"content": msgspec.msgpack.encode({"release": 5})}, "damaged"),
        ({"content": manifest_of_format_1(order=[8])}, "not those in its manifest"),
        ({"content": manifest_of_format_1(order=[7, 8])}, "not those in its manifest"),
    ],
)
def test_a_bad_parcel_ends_in_resets_though_systemd_still_holds_it(flaw, cause, connect):
    client, sock = connect()
    parcel = handmade(sock, **{"content": manifest_of_format_1(), **flaw})
    with parcel.dup():
        with pytest.raises(BadParcel, match=cause):
            unpack(parcel)
        assert_reset(client)


def test_sockets_beyond_the_limit_on_open_files_are_not_lost_quietly(connect):
    clients, socks = zip(*(connect() for _ in range(20)), strict=True)
    parcel, limits = packed(socks), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (clients[10].fileno(), limits[1]))
    try:
        with pytest.raises(BadParcel, match="limit on open files"):
            unpack(parcel)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert_reset(*clients)


def test_a_start_that_fails_leaves_a_parcel_only_while_it_is_fresh(connect, monkeypatch):
    (_, kept), (client, dropped) = connect(), connect()
    discard_if_unusable(fresh := packed([kept]))
    unpack(fresh).close()
    with packed([dropped]) as stale:
        monkeypatch.setattr(parcels, "MAX_AGE", 0)
        discard_if_unusable(stale)
        assert_reset(client)


def test_only_one_holder_gets_the_baton():
    ours = Baton()
    theirs = Baton(os.dup(ours.fd))
    assert [theirs.take(), ours.take(), theirs.take(), ours.take()] == [True, False, True, False]
