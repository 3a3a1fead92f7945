"""Clients fare no worse through a roll than when they dial the servers, and those are simply restarted."""

import http.client
import itertools
import json
import select
import threading
import time
from contextlib import contextmanager

import pytest

from tests.support.cluster import Cluster
from tests.support.control_plane import ControlPlane
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster
CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"
LEASE = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/kube-scheduler"


class Writer:
    """Creates objects without a pause, on one connection at a time. ``failures`` is its own log.

    It does what Kubernetes's Go client does, and no more. It tries the next address if it cannot connect. If
    the server ends an idle connection in good order just as a request is sent, it sends that request again.
    It also does so if the server asks for that with Retry-After, as one does in the last instant of its
    shutdown.
    """

    def __init__(self, cluster, addresses, prefix):
        self.written, self.failures, self.is_done = 0, [], False
        self._trust = cluster.pki.trusting()
        self._trust.load_cert_chain(cluster.admin)
        self._addresses, self._connection = itertools.cycle(addresses), None
        self._names = (f"{prefix}-{number}" for number in itertools.count())

    def run(self):
        while not self.is_done:
            name = next(self._names)
            try:
                try:
                    status = self._create(name)
                except http.client.RemoteDisconnected:
                    status = self._create(name)
            except (OSError, http.client.HTTPException) as error:
                status = repr(error)
            if status == 201:
                self.written += 1
            else:
                self.failures.append((name, status))
        self._connection.close()

    def _create(self, name, retries=10):
        self._connect()
        try:
            body = json.dumps({"metadata": {"name": name}})
            self._connection.request("POST", CONFIG_MAPS, body, {"Content-Type": "application/json"})
            response = self._connection.getresponse()
            response.read()
        except BaseException:
            self._connection.close()
            raise
        if response.status == 503 and retries and (seconds := response.getheader("Retry-After")):
            time.sleep(int(seconds))
            return self._create(name, retries - 1)
        return response.status

    def _connect(self):
        sock = self._connection and self._connection.sock
        # Between requests, a connection has something to read only if it has been ended.
        if sock and not select.select([sock], [], [], 0)[0]:
            return
        for tries_left in reversed(range(3)):
            if self._connection:
                self._connection.close()
            self._connection = http.client.HTTPSConnection(
                *next(self._addresses), timeout=30, context=self._trust
            )
            try:
                self._connection.connect()
                break
            except OSError:
                if not tries_left:
                    raise


@contextmanager
def clients(plane, addresses, prefix):
    """The writer, and a real scheduler that dials the first address. Gives what they met, once they end."""
    writer, met = Writer(plane.cluster, addresses, prefix), {}
    scheduler = plane.cluster.scheduler(addresses[0])
    thread = threading.Thread(target=writer.run, daemon=True)

    def lease():
        return plane.fleet.call("GET", LEASE)[1].get("spec", {})

    before = wait_for(lambda: (found := lease()).get("holderIdentity") and found, "a leader", 60)
    thread.start()
    try:
        wait_for(lambda: writer.written > 10)
        yield met
        written, renewed = writer.written, lease()["renewTime"]
        wait_for(lambda: writer.written > written + 10)
        # A scheduler that has lost its Lease exits.
        wait_for(lambda: scheduler.process.poll() is not None or lease()["renewTime"] > renewed, timeout=60)
        met["kept its Lease"] = (
            scheduler.process.poll() is None and lease()["acquireTime"] == before["acquireTime"]
        )
    finally:
        writer.is_done = True
        thread.join(60)
        scheduler.stop()
    plane.fleet.call("DELETE", LEASE)
    met |= {"written": writer.written, "failures": writer.failures}


def test_a_client_that_never_pauses_and_a_controller_with_a_lease(tmp_path, network, cleanup):
    plane = ControlPlane(Cluster(tmp_path, network, cleanup), cleanup)
    node = plane.add_node("worker")
    plane.settle()

    assert node.act(plane.servers[0], "failback").status == 200
    with clients(plane, [node.listen], "rolled") as rolled:
        roll = plane.roll("--timeout=1s", "--soak=1s")
        for server in plane.servers:
            roll.reaches(server)
            plane.restart(server)
            roll.let_return()
        results = roll.ends(0)["results"]
    node.stop()

    with clients(plane, [server.address for server in plane.servers], "plain") as plain:
        for server in plane.servers:
            plane.restart(server)
            plane.cluster.wait_ready(server)

    print(f"through a roll: {rolled}\nthrough plain restarts: {plain}\n{roll.notes}")
    assert len(rolled["failures"]) <= len(plain["failures"]), (rolled, plain)
    assert rolled["kept its Lease"]
    assert any(result["left_busy"] for result in results) and "left to the server's own" in roll.notes
