"""Planned closings of real connections, on each relay."""

import threading
import time
from contextlib import suppress

import pytest

from tests.support.waiting import wait_for


def test_a_drain_lets_a_slow_answer_through_and_closes_an_idle_connection_first(relay):
    asked, may_answer = threading.Event(), threading.Event()

    def serve(sock):
        while request := sock.recv(100):
            if request == b"slow":
                asked.set()
                may_answer.wait(30)
            sock.sendall(b"done")

    service = relay(serve, servers=2)
    with service.connect() as idle, service.connect() as waiting:
        for sock in (idle, waiting):
            sock.sendall(b"quick")
            assert sock.recv(100) == b"done"
        waiting.sendall(b"slow")
        assert asked.wait(30)
        serving = next(s for s in service.backends if service.server(s)["connections"])
        service.act(serving, "drain", timeout=0)
        with pytest.raises(ConnectionResetError):
            idle.recv(100)
        assert "as soon as they are quiet" in service.server(serving)["fate"]
        may_answer.set()
        assert waiting.recv(100) == b"done"
        with pytest.raises(ConnectionResetError):
            waiting.recv(100)
    assert not any("no quiet moment" in event["detail"] for event in service.history(serving, "closed"))


def test_a_client_that_writes_without_a_pause_is_never_taken_for_quiet(relay):
    def serve(sock):
        while sock.recv(100):
            sock.sendall(b"done")

    service = relay(serve, servers=2)
    with service.connect() as sock:
        sock.sendall(b"write")
        assert sock.recv(100) == b"done"
        serving = next(s for s in service.backends if service.server(s)["connections"])
        began = time.monotonic()
        drain = threading.Thread(target=service.act, args=(serving, "drain"), kwargs={"timeout": 0})
        drain.start()
        with suppress(ConnectionError):
            while time.monotonic() < began + 30:
                sock.sendall(b"write")
                sock.recv(100)
        drain.join()
    # After 3 s, a busy machine may give it a short pause.
    assert 3 <= time.monotonic() - began < 30
    wait_for(lambda: service.history(serving, "closed"), "the closing's event")
