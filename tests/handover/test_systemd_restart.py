"""``systemctl restart``, with a stand-in for systemd."""

import os
import signal
import socket
from contextlib import closing

import pytest

from tests.support.handover import assert_reset, fill, read_exactly, works
from tests.support.handover_systemd import Manager
from tests.support.servers import Repeating


@pytest.fixture
def manage(make_service, backend, cleanup):
    def start(activated=False, **top):
        manager = Manager(make_service({"servers": [backend]}, **top), activated)
        cleanup.enter_context(closing(manager))
        return manager, manager.start()

    return start


@pytest.mark.parametrize("activated", [True, False])
def test_a_restart_keeps_connections_and_a_stop_resets_them(activated, manage, backend):
    manager, service = manage(activated)
    pair, upload = backend.connect(service.listen), backend.connect(service.listen)
    sent = fill(upload[0], 1)
    with Repeating(lambda: service.connect().close()) as clients:
        assert manager.end_for_restart() == 0
        pair[0].sendall(b"while parked")
        manager.start()
    assert pair[1].recv(100) == b"while parked" and read_exactly(upload[1], len(sent)) == sent
    assert not clients.errors
    service.wait(lambda: not manager.store, "the empty parcel to be removed")
    manager.stop()
    assert service.process.returncode == -signal.SIGTERM
    assert_reset(*pair)


def test_a_parcel_outlives_a_failed_start_and_one_that_nobody_takes_ends_in_resets(manage, backend):
    manager, service = manage()
    pair = backend.connect(service.listen)
    assert service.launch_successor().wait(30) == 1 and "use systemctl restart" in service.log
    manager.end_for_restart()
    service.settings["relay"] = "nonsense"
    assert manager.launch().wait(30) == 1
    service.settings["relay"] = "auto"
    manager.start()
    assert works(*pair)
    manager.end_for_restart()
    manager.stop()
    assert_reset(*pair)


def test_a_damaged_parcel_ends_in_resets_and_a_normal_start(manage, backend):
    manager, service = manage()
    pair = backend.connect(service.listen)
    manager.end_for_restart()
    with socket.socket(fileno=os.dup(manager.store[0][1])) as parcel:
        assert parcel.recv(100).startswith(b"lbparcel")
    manager.start()
    assert_reset(*pair)
    assert "were reset: the parcel is damaged" in service.log and works(*backend.connect(service.listen))


def test_with_the_plain_relay_it_says_so_and_restarts(manage, backend):
    manager, service = manage()
    pair = backend.connect(service.listen)
    service.settings["relay"] = "plain"
    manager.restart()
    assert_reset(*pair)
    service.wait_log("the plain relay cannot take connections over")
    pair = backend.connect(service.listen)
    manager.end_for_restart()
    assert_reset(*pair)
    assert "Connections will be closed, since the plain relay" in service.log and not manager.store
