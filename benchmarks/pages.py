"""How long each page takes with a full history, and what loading it costs a client of the proxy."""

import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import figure, hardware, main, print_table, summary
from lbservice.store.database import MAX_EVENTS
from tests.store.rig import DAY, flap
from tests.support.servers import Client, FakeServer, Repeating
from tests.support.service import Service, memory_kib

ROUNDS = 10


def milliseconds(act):
    began = time.perf_counter()
    act()
    return 1000 * (time.perf_counter() - began)


def measure(stack, folder):
    servers = [FakeServer(name) for name in "abc"]
    for server in servers:
        stack.callback(server.stop)
    service = Service(folder, {"servers": servers})
    stack.callback(service.stop)
    flap(service.state / "lbservice.db", servers[:2], MAX_EVENTS, time.time() - 10, 7 * DAY)
    client = Client(service.start().listen)
    stack.callback(client.close)

    def row(name, act, rounds=ROUNDS):
        with Repeating(lambda: milliseconds(client.ask), pause=0.002) as traffic:
            times = [milliseconds(act) for _ in range(rounds)]
        assert not traffic.errors
        return name, summary(times), figure(statistics.median(traffic.results)), figure(max(traffic.results))

    def load(path):
        assert service.request("GET", path).status == 200

    def is_digested():
        return service.request("GET", "/api/pools/api/incidents").status == 200

    rows = [row("reading the history after a start", lambda: service.wait(is_digested), 1)]
    rows.append(row("nothing", lambda: time.sleep(0.1)))
    paths = ["/", "/pools/api?range=7d", f"/pools/api/servers/{servers[0]}?range=7d", "/pools/api?kind=drain"]
    rows += [row(f"`{path}`", lambda path=path: load(path)) for path in [*paths, "/api/pools/api/incidents"]]
    print_table(["Loading", "ms", "A proxied request, median ms", "Slowest"], rows)
    print(f"\n{MAX_EVENTS:,} events; {memory_kib(service.process.pid) / 1024:.0f} MiB resident; {hardware()}")


def run():
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        measure(stack, Path(folder))


if __name__ == "__main__":
    main(run)
