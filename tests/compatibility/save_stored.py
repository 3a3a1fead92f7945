"""Has each release write a store and a fleet's orders, and saves them in ``stored/``.

Run ``python -m tests.compatibility.save_stored RELEASE`` as root, once for each release.
Never edit what it saves.
"""

import json
import sqlite3
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from lbservice.base.address import Address
from lbservice.cli.toy_server import NOT_READY
from tests.support.cluster import HOSTS, Cluster
from tests.support.fleet import RealFleet
from tests.support.namespace import private_network
from tests.support.released import unpack_release
from tests.support.servers import Client, FakeServer
from tests.support.service import Service

FOLDER = Path(__file__).with_name("stored")
A, B, C, DEFAULT = SERVERS = [Address("127.0.0.1", port) for port in (6441, 6442, 6443, 6444)]
POOL = {"servers": [A], "check": {"type": "http", "interval": 0.2, "timeout": 2}}
_ORDERS = "/api/v1/namespaces/kube-system/configmaps/lbservice-fleet"


def what_it_knows(service):
    """All that a service tells of its store's content."""
    pool = service.pool()
    return {
        "default": pool["default"],
        "listed": [server["address"] for server in pool["servers"] if server["listed"]],
        "drains": {server["address"]: server["drain"] for server in pool["servers"] if server["drain"]},
        "events": {str(server): service.history(server) for server in SERVERS},
    }


def save_store(release, folder, env, cleanup):
    """After changes of the list and the default, a drain, and an outage that cost a connection."""
    a, b, c, _ = servers = [FakeServer(str(address), None, address) for address in SERVERS]
    service = Service(folder / "service", POOL)
    for each in (*servers, service):
        cleanup.callback(each.stop)
    service.start(env=env).set_servers(a, b, c)
    service.post("/api/pools/api/default", {"address": str(DEFAULT)}, "PUT")
    service.wait_good(a, b, c)

    def hold_connection_to(server):
        service.act(server, "failback")
        cleanup.enter_context(closing(Client(service.listen))).ask()

    hold_connection_to(a)
    service.act(a, "drain", timeout=0, reason='Kernel "6.12" für März')
    service.wait(lambda: service.closings(a))
    hold_connection_to(b)
    b.readiness = NOT_READY
    service.wait(lambda: service.closings(b), timeout=60)
    b.revive()
    service.wait_good(b)
    known = what_it_knows(service)
    service.stop()
    with closing(sqlite3.connect(service.state / "lbservice.db")) as db:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        lines = [f"-- Written at {int(time.time())}", f"PRAGMA user_version = {version};", *db.iterdump()]
    (FOLDER / f"store-{release}.sql").write_text("\n".join(lines) + "\n")
    (FOLDER / f"store-{release}.json").write_text(json.dumps(known, indent=1) + "\n")


def save_orders(release, folder, network, env, cleanup):
    cluster = Cluster(folder, network, cleanup)
    server, other = cluster.api_servers(*HOSTS[:2])
    cluster.kubectl(server, "apply", "-f", folder / "release/deploy/fleet-rbac.yaml")
    fleet = RealFleet(cluster, server, cleanup)
    fleet.kubeconfig = cluster.kubeconfig("admin.conf", server, cluster.admin)

    def give(*words, exit_code=0):
        done = fleet.run(*words, SUDO_USER="operator", **env)
        assert done.returncode == exit_code, done.stderr

    if release not in ("0.1.0", "0.2.0"):
        give("forget", DEFAULT)
        node = fleet.member("n1", env=env).wait_up().wait_good(server, other, timeout=60)
        node.wait(lambda: str(other) in fleet.run("status", **env).stdout, timeout=60)
        give("drain", other, "--timeout", "0", "--force", "--wait")
        give("undrain", other, "--wait")
        give("failback", server, "--over", "2s", "--wait")
        give("roll", other, server, "--timeout", "0", "--exec", "false", exit_code=1)
        give("drain", A, "--holder", "backup-job", "--timeout", "5m", "--force")
    give("drain", A, "--timeout", "90s", "--over", "30s", "--reason", "upgrade", "--force")
    document = fleet.call("GET", _ORDERS)[1]
    del document["metadata"]["managedFields"]
    (FOLDER / f"orders-{release}.json").write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, private_network() as network:
        release, folder = sys.argv[1], Path(scratch)
        env = unpack_release(folder / "release", release)
        with ExitStack() as cleanup:
            save_store(release, folder, env, cleanup)
        with ExitStack() as cleanup:
            save_orders(release, folder, network, env, cleanup)
