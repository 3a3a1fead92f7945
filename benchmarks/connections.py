"""What listing 10,000 open connections costs a client of the proxy."""

import resource
import socket
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import figure, hardware, lbservice, main, nginx, print_table, summary, timed
from tests.support.servers import Client, Repeating, free_address

_, MOST_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)
# Each takes two of the service's descriptors, and it keeps some back.
CONNECTIONS = min(10_000, MOST_FILES // 2 - 150)
ROUNDS = 5


def measure(stack, folder):
    server, listen = free_address(), free_address()
    site = f"listen {server} backlog=4096; client_header_timeout 1h; keepalive_requests 1000000; return 200;"
    stack.enter_context(nginx(folder, server, f"http {{ access_log off; server {{ {site} }} }}"))
    service = stack.enter_context(lbservice(folder, listen, {"servers": [server]})).wait_good(server)
    client = Client(listen)
    stack.callback(client.close)
    for _ in range(CONNECTIONS - 1):
        stack.enter_context(socket.create_connection(listen))
    service.wait(lambda: service.server(server)["connections"] == CONNECTIONS, timeout=60)
    service.wait_checks(server, 3)

    def list_all():
        named, after = 0, ""
        while after is not None:
            page = service.get(f"/api/pools/api/connections?limit=1000&after={after}")
            named, after = named + sum(bool(row["who"]) for row in page["connections"]), page["next"]
        assert named == CONNECTIONS

    def row(name, act):
        with Repeating(lambda: 1000 * timed(client.ask), pause=0.002) as traffic:
            times = [1000 * timed(act) for _ in range(ROUNDS)]
        assert not traffic.errors
        return name, summary(times), figure(statistics.median(traffic.results)), figure(max(traffic.results))

    rows = [row("nothing", lambda: time.sleep(2)), row("all of them, in pages of 1,000", list_all)]
    print_table(["Listing", "ms", "A proxied request, median ms", "Slowest"], rows)
    print(f"\n{CONNECTIONS:,} connections; {hardware()}")


def run():
    resource.setrlimit(resource.RLIMIT_NOFILE, (MOST_FILES, MOST_FILES))
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        measure(stack, Path(folder))


if __name__ == "__main__":
    main(run)
