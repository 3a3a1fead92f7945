"""What pods meet with kube-proxy alone, and with lbservice beside it. It fails if a limit is passed.

The first table counts failed kubectl calls and lost Leases while a server hangs or loses power, on four kinds
of network. The second times a small request, a new connection and a list of 100 MB. The third gives
lbservice's own cost under many watches.
"""

import argparse
import socket
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.common import cpu_seconds, figure, hardware, main, print_table, summary, timed
from lbservice.proxy.capacity import raise_descriptor_limit
from tests.support.cluster import Cluster
from tests.support.namespace import private_network
from tests.support.pod_pairs import Controller, Pairs, only_to_first_server
from tests.support.pods import Pod, ask, is_reset, kubectl_in, side_by_side
from tests.support.servers import Repeating
from tests.support.service import memory_kib

CALLS, CALL_EVERY, CALL_LIMIT = 50, 0.5, 3
MOST_FAILED = {"hangs": 4, "loses power": 2}
FREED_WITHIN = 4
PODS, WATCHES = 250, 10
UNRELATED = 200_000
# Long enough for lbservice to list all flows once.
REST = 121
MAPS = "/api/v1/namespaces/default/configmaps"


def seconds_until_reset(connections):
    """None if one of them is not reset while the calls are made."""
    began = time.monotonic()
    is_freed = all(is_reset(connection, CALLS * CALL_EVERY) for connection in connections)
    return time.monotonic() - began if is_freed else None


def measure_fault(pairs, callers, fault):
    """For each caller: its failed calls, whether its node kept a Lease, and when its clients were freed."""
    nodes = [caller.node for caller in callers]
    pairs.wait_until_sound()
    with ExitStack() as stack, ThreadPoolExecutor(100) as threads:

        def gather(node):
            with ExitStack() as pinned:
                if node not in pairs.ours:
                    pinned.enter_context(only_to_first_server(node))
                silent = [stack.enter_context(closing(client.open(100))) for client in node.clients]
                return Controller(pairs.plane, node, stack), silent

        controllers, silent = zip(*side_by_side(gather, nodes), strict=True)
        with ExitStack() as mend:
            mend.enter_context(pairs.plane.frozen(*pairs.first_servers))
            if fault == "loses power":
                mend.enter_context(pairs.plane.lan.unplugged(*pairs.first_servers))
            freed = [threads.submit(seconds_until_reset, connections) for connections in silent]

            def call_in_turn(caller):
                # Calls that began at the same moment would starve each other of processor time.
                call = threads.submit(kubectl_in, caller, CALL_LIMIT)
                time.sleep(CALL_EVERY / len(callers))
                return call

            rounds = [list(map(call_in_turn, callers)) for _ in range(CALLS)]
            failed = [sum(bool(call.exception()) for call in calls) for calls in zip(*rounds, strict=True)]
            return failed, [controller.renews(1) for controller in controllers], [f.result() for f in freed]


def print_faults(pairs):
    """Returns whether every limit holds."""
    callers = {
        "kube-proxy alone": pairs.plain.alone.routed,
        "nftables mode": pairs.plain.ours.routed,
        "iptables mode, a bridge, and a plugin that masquerades": pairs.plugin_masquerades.ours.bridged,
        "`--masquerade-all`, from the host": pairs.masquerade_all.ours,
        "IPv6": pairs.six.ours.routed,
    }
    rows, holds = [], True
    for fault, most_failed in MOST_FAILED.items():
        failed, leases, freed = measure_fault(pairs, list(callers.values()), fault)
        rows.append([f"A server {fault}: failed calls, of {CALLS}", *failed])
        rows.append(["A scheduler's Lease", *("kept" if is_kept else "lost" for is_kept in leases)])
        rows.append(["Silent clients are freed", *("never" if s is None else f"in {s:.1f} s" for s in freed)])
        is_freed_in_time = all(seconds is not None and seconds <= FREED_WITHIN for seconds in freed[1:])
        holds &= max(failed[1:]) <= most_failed and all(leases[1:]) and is_freed_in_time
    print_table(["", *callers], rows)
    return holds


def latencies(acts, count):
    """Medians in milliseconds. The two take turns, so that both meet the same load."""
    rounds = [[timed(act) for act in acts] for _ in range(count)]
    return [f"{1000 * statistics.median(times):.2f} ms" for times in zip(*rounds, strict=True)]


def list_rates(plane, pair):
    for number in range(100):
        big = {"metadata": {"name": f"big-{number}"}, "data": {"text": "x" * 1_000_000}}
        assert plane.call(plane.servers[0], "POST", MAPS, big)[0] == 201

    def rate(node):
        with closing(node.routed.open(timeout=60)) as connection:
            began, size = time.perf_counter(), 0
            connection.request("GET", f"{MAPS}?resourceVersion=0")
            response = connection.getresponse()
            while chunk := response.read(1 << 20):
                size += len(chunk)
            assert size > 100_000_000
            return size / 1e6 / (time.perf_counter() - began)

    rounds = [[rate(node) for node in pair] for _ in range(7)]
    plane.call(plane.servers[0], "DELETE", MAPS)
    return map(summary, zip(*rounds, strict=True))


def print_speed(pairs):
    pairs.wait_until_sound()
    with ExitStack() as stack:
        kept = [stack.enter_context(closing(node.routed.open())) for node in pairs.plain]
        rows = [["A small request", *latencies([lambda c=c: ask(c) for c in kept], 2000)]]
    opening = [lambda node=node: node.routed.open().close() for node in pairs.plain]
    rows.append(["A new connection, its TLS and one request", *latencies(opening, 400)])
    rows.append(["A list of 100 MB, in MB/s", *list_rates(pairs.plane, pairs.plain)])
    print_table(["", "kube-proxy alone", "With lbservice"], rows)


def fill_conntrack(node):
    node.set("netfilter/nf_conntrack_udp_timeout", 10 * REST)
    with node.entered(), socket.socket(type=socket.SOCK_DGRAM) as sock:
        for number in range(UNRELATED):
            sock.sendto(b"", (f"127.1.0.{1 + number // 50_000}", 10_000 + number % 50_000))
        assert int(Path("/proc/sys/net/netfilter/nf_conntrack_count").read_text()) >= UNRELATED


def cost_at_rest(node):
    service = node.lbservice
    service.wait(lambda: service.pods()["connections"] == PODS * WATCHES)
    pids = [node.proxy.process.pid, service.process.pid]
    before = list(map(cpu_seconds, pids))
    time.sleep(REST)
    cpu = [100 * (cpu_seconds(pid) - then) / REST for pid, then in zip(pids, before, strict=True)]
    return [
        f"{figure(share)}% and {figure(memory_kib(pid) / 1024)} MiB"
        for share, pid in zip(cpu, pids, strict=True)
    ]


def print_cost(pairs):
    """Each watch has a connection of its own, which is the worst case."""
    node, service = pairs.plain.ours, pairs.plain.ours.lbservice
    for other in pairs.nodes:
        if other is not node:
            other.proxy.stop()
            other.lbservice.stop()
    service.restart().wait_good(*node.servers)
    pods = [Pod(node, bridged=False) for _ in range(PODS)]
    node.wait_steered()
    with ExitStack() as stack:
        watches = []
        for pod in pods:
            for _ in range(WATCHES):
                watches.append(stack.enter_context(closing(pod.open(timeout=30))))
                watches[-1].request("GET", f"{MAPS}?watch=1&resourceVersion=0")
                assert watches[-1].getresponse().status == 200
        rows = [[f"{PODS} pods of {WATCHES} watches", *cost_at_rest(node)]]
        fill_conntrack(node)
        rows.append([f"and {UNRELATED:,} unrelated entries in conntrack", *cost_at_rest(node)])
        print_table(["Share of a core, and memory", "kube-proxy", "lbservice"], rows)

        assert service.server(node.servers[0])["pod_connections"] == len(watches)
        probing = Repeating(lambda: timed(lambda: service.request("GET", "/healthz")), pause=0.005)
        with probing as probes, pairs.plane.frozen(node.servers[0]):
            seconds = seconds_until_reset(watches)
        print(
            f"When their server then hung, all {len(watches):,} watches were freed in {seconds:.1f} s. "
            f"Meanwhile /healthz took {1000 * max(probes.results):.0f} ms at most."
        )


def run():
    parts = {"faults": print_faults, "speed": print_speed, "cost": print_cost}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    raise_descriptor_limit()
    with tempfile.TemporaryDirectory() as folder, private_network() as network, ExitStack() as cleanup:
        pairs = Pairs(Cluster(Path(folder), network, cleanup), cleanup)
        print(hardware())
        verdicts = [measure(pairs) for name, measure in parts.items() if only in (None, name)]
    return "A limit on failed calls, Leases or freed clients was passed." if False in verdicts else None


if __name__ == "__main__":
    main(run)
