"""An upgrade from an installed 0.3.0, and the rollback, between real processes."""

import select
import socket
import sys
import time
from datetime import datetime

from tests.support.handover import fill, read_exactly, works
from tests.support.hellos import made_hello
from tests.support.needs import ROOT
from tests.support.released import install_release
from tests.support.servers import Repeating, free_address
from tests.support.service import QUICK

# As twistd, but it says whose code it runs: both may have the same version.
_TWISTD = """
import os, lbservice
from twisted.scripts.twistd import run
print(f"process {os.getpid()} runs {lbservice.__path__[0]}", flush=True)
run()
"""
RUNNER = [sys.executable, "-c", _TWISTD, "-n", "--pidfile=", "lbservice"]
PACED = 20


def count_closed(pairs):
    poller = select.poll()
    for client, _ in pairs:
        poller.register(client, select.POLLIN)
    return len(poller.poll(0))


def standing(service):
    """Each release learns the servers' states from its own checks, so only the verdicts must agree."""
    return {
        (pool["name"], server["address"]): (
            server["good"],
            server["failing"],
            server["drain"] and {key: server["drain"][key] for key in ("over", "reason", "actor", "forced")},
        )
        for pool in service.get("/api/pools")["pools"]
        for server in pool["servers"]
    }


def deadline_of(service, server):
    return datetime.fromisoformat(service.server(server, "kept")["drain"]["deadline"]).timestamp()


def test_an_upgrade_and_its_rollback_keep_every_connection_and_drain(make_service, make_backend, tmp_path):
    release = install_release(tmp_path / "release", "0.3.0")
    used, other, default, dead = make_backend(), make_backend(), make_backend(), free_address()
    same = {"servers": [used, other, dead], "default": default, "prefer": [used], "check": QUICK}
    pools = {name: {"listen": free_address(), **same} for name in ("api", "kept", "draining")}
    launched = time.monotonic()
    service = make_service(pools=pools).start(runner=RUNNER, env=release)
    # The paced closings must outlast two more starts, however busy the machine is.
    over = max(15, round(8 * (time.monotonic() - launched)))

    def connect(pool, server=used):
        return server.connect(pools[pool]["listen"])

    def order(pool, server, action, **body):
        answer = service.post(f"/api/pools/{pool}/servers/{server}/{action}", body)
        assert answer.status == 200, answer.text

    def runs(folder):
        return f"process {service.process.pid} runs {folder / 'lbservice'}\n" in service.log

    for pool in pools:
        service.wait_good(used, other, pool=pool)
        service.wait(lambda pool=pool: service.server(dead, pool)["state"] == "FAILED")
    assert runs(tmp_path / "release/installed")
    idle, kept, download, half_closed = connect("api"), connect("kept"), connect("api"), connect("api")
    down = fill(download[1], 1)
    half_closed[0].shutdown(socket.SHUT_WR)
    greeting, hello = socket.create_connection(pools["api"]["listen"], 20), made_hello()
    greeting.sendall(hello[:20])
    greeted = used.accept()
    paced = [connect("draining") for _ in range(PACED)]

    order("kept", used, "drain", timeout="1h", reason="upgrade")
    began = time.monotonic()
    order("draining", used, "drain", timeout=over, over=over)
    before, deadline = standing(service), deadline_of(service, used)

    def wait_for_more_closings():
        so_far = count_closed(paced)
        assert so_far < PACED, "the closings must be under way still"
        service.wait(lambda: count_closed(paced) > so_far)

    with Repeating(lambda: (count_closed(paced), time.monotonic() - began)) as watching:
        wait_for_more_closings()
        for env, folder in (({}, ROOT), (release, tmp_path / "release/installed")):
            old = service.process
            service.take_over(runner=RUNNER, env=env)
            assert old.returncode == 0 and runs(folder)
            service.wait(lambda: standing(service) == before, "the checks to catch up")
            assert abs(deadline_of(service, used) - deadline) < 1
            assert works(*idle) and works(*kept)
            wait_for_more_closings()
        service.wait(lambda: count_closed(paced) == PACED, "the closings to end", timeout=over)
    assert time.monotonic() - began < 1.2 * over, "a handover began the closings again"
    assert all(count <= 1 + PACED * age / over for count, age in watching.results), "some were closed early"

    assert read_exactly(download[0], len(down)) == down
    half_closed[1].sendall(b"answer")
    assert half_closed[1].recv(1) == b"" and half_closed[0].recv(100) == b"answer"
    with greeting:
        greeting.sendall(hello[20:])
        assert read_exactly(greeted, len(hello) - 1) == hello[1:]
    # The drains still keep new clients off.
    assert all(works(*connect(pool, other)) for pool in ("kept", "draining"))
    assert "The handover failed" not in service.log
