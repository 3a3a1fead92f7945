"""Requests, connections and bulk bytes a second, beside HAProxy and nginx. The rounds are interleaved."""

import argparse
import os
import re
import subprocess
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from statistics import median

from benchmarks import common
from tests.support import needs
from tests.support.namespace import private_network
from tests.support.pki import Pki
from tests.support.released import unpack_release
from tests.support.servers import free_address

TLS = "TLS handshakes"
WORKLOADS = {
    "small requests, 64 connections": (["-c64"], "/"),
    "small requests, one connection": (["-c1"], "/"),
    "new connections": (["-c64", "-H", "Connection: close"], "/"),
    TLS: (["-c8", "-H", "Connection: close"], "/"),
    "16 MiB bodies": (["-c4"], "/big"),
}
PEERS = ("HAProxy", "nginx")
TUNED_PEERS = ("HAProxy, 1 MiB pipes", "nginx, 64 KiB buffers")
# Ratios to the peers differ from host to host, so only this tells whether a load has become slower.
RELEASE = "lbservice 0.3.0"
# The load generator's own limit. Two cores can beat it a little, by taking some of the kernel's work off it.
DIRECT = "no balancer"


def start_backend(stack, folder, core, address=None, tls=False):
    address = address or free_address()
    pem = Pki(folder / "pki").issue("127.0.0.1")
    # With neither tickets nor a cache, every handshake is a full one.
    secure = f" ssl; ssl_certificate {pem}; ssl_certificate_key {pem}; ssl_protocols TLSv1.3;"
    secure += " ssl_session_tickets off; ssl_session_cache off"
    (folder / "big").write_bytes(bytes(16 << 20))
    paths = " ".join(
        f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    body = (
        f"http {{ {paths} access_log off; sendfile on; keepalive_requests 100000000; keepalive_timeout 600;"
        f" server {{ listen {address} backlog=4096{secure if tls else ''}; root {folder};"
        " location = /big { } location / { return 200 ok; } } }"
    )
    stack.enter_context(common.nginx(folder, address, body, core))
    return address


def start_balancers(stack, folder, backend, core, tls=False):
    """Name, address and process id of each, beginning with today's code and the release."""
    for name, relay, env in (
        ("lbservice", "fast", None),
        (RELEASE, "fast", unpack_release(folder / f"release-{backend.port}", RELEASE.split()[1])),
        ("lbservice, plain relay", "plain", None),
    ):
        pool = {
            "servers": [backend],
            "check": {"type": "https", "insecure": True} if tls else {"type": "http"},
        }
        service = stack.enter_context(common.lbservice(folder, free_address(), pool, core, env, relay=relay))
        yield name, service.wait_good(backend).listen, service.process.pid
    server = f" option httpchk GET /readyz\n server one {backend} check inter 1s"
    server += " check-ssl verify none" if tls else ""
    for name, options, tuning in (
        ("HAProxy", " option splice-auto\n", ""),
        (
            "HAProxy, 1 MiB pipes",
            " option splice-request\n option splice-response\n",
            " tune.pipesize 1048576",
        ),
    ):
        address = free_address()
        yield (
            name,
            address,
            stack.enter_context(common.haproxy(folder, address, options + server, core, tuning)).pid,
        )
    for name, tuning in (("nginx", ""), ("nginx, 64 KiB buffers", "proxy_buffer_size 64k;")):
        address = free_address()
        body = f"stream {{ server {{ listen {address} backlog=4096; {tuning} proxy_pass {backend}; }} }}"
        yield name, address, stack.enter_context(common.nginx(folder, address, body, core)).pid


def measure(address, pid, workload, seconds, core):
    """Units a second, and microseconds of the balancer's CPU for each."""
    flags, path = WORKLOADS[workload]
    before = common.cpu_seconds(pid)
    words = [
        needs.program("wrk"),
        "-t1",
        f"-d{seconds}s",
        "--timeout",
        "10s",
        *flags,
        f"{'https' if workload == TLS else 'http'}://{address}{path}",
    ]
    report = subprocess.run(
        words, capture_output=True, text=True, check=True, **common.pinned_to(core)
    ).stdout
    if "Socket errors" in report or "Non-2xx" in report:
        raise AssertionError(f"requests failed, so the figure is worthless:\n{report}")
    count = int(re.search(r"(\d+) requests in", report)[1])
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1]), 1e6 * (
        common.cpu_seconds(pid) - before
    ) / count


def run():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21, help="each takes about 40 times --seconds")
    parser.add_argument("--seconds", type=int, default=1, help="for each load on each balancer")
    parser.add_argument("--only", default="", help="only the workloads with this in their name")
    parser.add_argument("--alone", action="store_true", help=f"only today's code and {RELEASE}")
    arguments = parser.parse_args()
    balancer_core, load_core = common.cores()
    workloads = [name for name in WORKLOADS if arguments.only in name]
    rates, costs = defaultdict(list), defaultdict(list)
    print(f"{common.hardware()}, {common.peer_versions()}")
    print(f"{arguments.rounds} rounds of {arguments.seconds} s", flush=True)
    with private_network(), tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        rigs = {}
        for tls in {workload == TLS for workload in workloads}:
            backend = start_backend(stack, Path(name), load_core, tls=tls)
            starting = start_balancers(stack, Path(name), backend, balancer_core, tls)
            direct = (DIRECT, backend, os.getpid())
            balancers = rigs[tls] = list(islice(starting, 2)) if arguments.alone else [*starting, direct]
        for turn in range(arguments.rounds):
            first = turn % len(balancers)
            for workload in workloads:
                balancers = rigs[workload == TLS]
                for balancer, address, pid in balancers[first:] + balancers[:first]:
                    rate, cost = measure(address, pid, workload, arguments.seconds, load_core)
                    rates[workload, balancer].append(rate)
                    costs[workload, balancer].append(cost)
    print_rates([balancer for balancer, _, _ in balancers], workloads, rates, costs)
    print_ratios(workloads, rates, costs, with_peers=not arguments.alone)


def headings(workloads):
    return [name[0].upper() + name[1:] for name in workloads]


def print_rates(balancers, workloads, rates, costs):
    def cell(workload, balancer):
        cost = "" if balancer == DIRECT else f"; {common.figure(median(costs[workload, balancer]))} µs"
        return common.summary(rates[workload, balancer]) + cost

    rows = [[balancer, *(cell(workload, balancer) for workload in workloads)] for balancer in balancers]
    common.print_table(["A second", *headings(workloads)], rows)


def print_ratios(workloads, rates, costs, with_peers):
    def ratio(figures, workload, others):
        """Round by round, since a shared machine's speed drifts by more than the balancers differ."""
        theirs = max((figures[workload, other] for other in others), key=median)
        return median(a / b for a, b in zip(figures[workload, "lbservice"], theirs, strict=True))

    def row(label, figures, others):
        return [label, *(f"{ratio(figures, workload, others):.2f}x" for workload in workloads)]

    rows = [
        row(RELEASE, rates, [RELEASE]),
        row(f"{RELEASE}, in CPU for each (less is better)", costs, [RELEASE]),
    ]
    if with_peers:
        rows.insert(0, row("the faster of HAProxy and nginx", rates, PEERS))
        rows.insert(1, row("the fastest, tuned ones included", rates, PEERS + TUNED_PEERS))
    common.print_table(["lbservice against", *headings(workloads)], rows)


if __name__ == "__main__":
    common.main(run)
