"""How fast a fleet answers, and what it asks of real API servers.

``python -m benchmarks.fleet [INSTANCES [SIMULATED [SECONDS]]]``
"""

import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import common
from benchmarks.fleet_simulation import Simulation
from lbservice.fleet.report import KEY, LONGEST_REPORT, REPORTS
from tests.support.cluster import HOSTS, Cluster
from tests.support.fleet import RealFleet
from tests.support.namespace import private_network
from tests.support.waiting import wait_for

REAL = ("--selector", "real")
ROUNDS = 5


def requests_served(cluster, servers):
    """From the API servers' own counters."""
    counts = Counter()
    for server in servers:
        lines = cluster.get(server.address, "/metrics")[1].splitlines()
        wanted = "\n".join(line for line in lines if line.startswith("apiserver_request_total"))
        for family in text_string_to_metric_families(wanted):
            for _, labels, value, *_ in family.samples:
                counts[labels["verb"], labels["resource"] or labels["subresource"]] += value
    return counts


def cpu_used(servers):
    return sum(common.cpu_seconds(server.process.pid) for server in servers)


def load(cluster, servers, seconds):
    """Requests a second, by kind, and the share of one core that the servers use together."""
    before, began, cpu = requests_served(cluster, servers), time.monotonic(), cpu_used(servers)
    time.sleep(seconds)
    share = (cpu_used(servers) - cpu) / seconds
    counts, took = requests_served(cluster, servers) - before, time.monotonic() - began
    return {key: count / took for key, count in counts.items()}, share


def run_command(fleet, *words):
    done = fleet.run(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout


def fleet_page(browser):
    return browser.get("/").raise_for_status().text


def answer_times(fleet, server, browser):
    def confirmed(verb, goal):
        assert goal in run_command(fleet, verb, server, "--wait", *REAL)

    reads = {
        "status --fleet": lambda: run_command(fleet, "status"),
        "incidents --fleet": lambda: run_command(fleet, "incidents"),
        "totals --fleet": lambda: run_command(fleet, "totals"),
        "The fleet page": lambda: fleet_page(browser),
    }
    orders = {
        "drain --fleet --wait, of an empty server": lambda: confirmed("drain", "every ready node has let go"),
        "undrain --fleet --wait": lambda: confirmed("undrain", "good on every ready node"),
    }
    # The reads come first, since the simulated nodes answer no order, and are silent after one.
    for work in (reads, orders):
        rounds = [[common.timed(each) for each in work.values()] for _ in range(ROUNDS)]
        for name, times in zip(work, zip(*rounds, strict=True), strict=True):
            yield [name, common.summary(times)]


def fleet_wide_failure(simulation, lost, survivor, browser):
    began, cpu = time.monotonic(), cpu_used([survivor])
    lost.stop()
    simulation.lose(str(lost))
    wait_for(lambda: time.sleep(0.5) or "Failing for every node" in fleet_page(browser), "every report", 120)
    took, cpu = time.monotonic() - began, cpu_used([survivor]) - cpu
    writes = simulation.writes_since(began)
    peak = max(Counter(int(ended - began) for _, ended in writes).values())
    latency = statistics.quantiles([1000 * (ended - start) for start, ended in writes], n=100)
    print(
        f"\nWith one server killed, the page showed every node's report of it after {took:.1f} s."
        f" The simulated nodes made {len(writes):,} writes, {peak} in the busiest second."
        f" Each took {latency[49]:.0f} ms (99th percentile {latency[98]:.0f} ms)."
        f" The other server used {cpu:.1f} s of CPU in that time."
    )


def run(instances=20, simulated=1000, seconds=63):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with private_network() as network, tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        cluster = Cluster(Path(name), network, stack)
        servers = cluster.api_servers(*HOSTS[:2])
        fleet = RealFleet(cluster, servers[1], stack)
        fleet.apply_roles()
        idle, idle_cpu = load(cluster, servers, seconds / 3)
        members = [fleet.member(f"real-{n:02}", {"real": "yes"}) for n in range(instances)]
        for member in members:
            member.wait(
                lambda m=member: (found := fleet.report_of(m.name)) and found.status == "ok", timeout=120
            )
        simulation = Simulation(fleet, simulated, [str(server) for server in servers])
        stack.callback(simulation.stop)
        rates, cpu = load(cluster, servers, seconds)

        print(f"{common.hardware()}; {instances} instances, {simulated:,} simulated nodes, two API servers")
        writes = rates.pop(("PUT", "configmaps"), 0)
        print(f"At rest, all the reports are {writes:.1f} writes a second.")
        reports = fleet.call("GET", REPORTS)[1]["items"]
        longest = max(len(found.get("data", {}).get(KEY, "").encode()) for found in reports)
        print(f"The longest report has {longest / 1024:.1f} KiB, of the {LONGEST_REPORT // 1024} allowed.")
        print(f"The API servers use {cpu:.0%} of a core together, and {idle_cpu:.0%} with no fleet.")
        each = {key: (rate - idle.get(key, 0)) / instances for key, rate in sorted(rates.items())}
        rows = [
            [" ".join(key), f"{rate:.3f}", f"{1000 * rate:,.0f}"] for key, rate in each.items() if rate > 0.02
        ]
        common.print_table(["Other requests", "A second, for each instance", "For 1,000"], rows)
        _, url, login_link = fleet.dashboard()
        browser = stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=60))
        browser.get(login_link)
        common.print_table(["", f"Seconds, over {ROUNDS} runs"], [*answer_times(fleet, servers[0], browser)])
        simulation.hear_orders()
        wait_for(lambda: time.sleep(1) or not fleet.status()["counts"]["silent"], "every answer", 120)
        fleet_wide_failure(simulation, *servers, browser)


if __name__ == "__main__":
    common.main(lambda: run(*map(int, sys.argv[1:])))
