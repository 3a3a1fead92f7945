"""How fast a fleet-wide drain arrives, and what instances ask of real API servers."""

import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks import common
from tests.support import needs
from tests.support.cluster import HOSTS, Cluster
from tests.support.namespace import private_network
from tests.support.service import Service, command

INSTANCES = 5
SECONDS = 120


def requests_served(cluster, servers):
    """From the API servers' own counters."""
    counts = Counter()
    for server in servers:
        for family in text_string_to_metric_families(cluster.get(server.address, "/metrics")[1]):
            for sample in family.samples if family.name == "apiserver_request" else ():
                labels = sample.labels
                counts[labels["verb"], labels["resource"] or labels["subresource"]] += sample.value
    return counts


def rates(cluster, servers):
    before = requests_served(cluster, servers)
    time.sleep(SECONDS)
    return {key: count / SECONDS for key, count in (requests_served(cluster, servers) - before).items()}


def delays(cluster, fleet, server, admin):
    """From the command's start, and from the first instance's hearing of it, to the last one's."""
    for verb in ("drain", "undrain") * 5:
        began = time.time()
        assert command(cluster.folder, verb, "--fleet", server, "--kubeconfig", admin).returncode == 0
        heard = []
        for service in fleet:
            service.wait(
                lambda service=service, verb=verb: bool(service.server(server)["drain"]) == (verb == "drain")
            )
            heard.append(datetime.fromisoformat(service.history(server, verb)[0]["time"]).timestamp())
        yield max(heard) - began, 1000 * (max(heard) - min(heard))


def run():
    with private_network() as network, tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        cluster = Cluster(Path(name), network, stack)
        servers = cluster.api_servers(*HOSTS[:2])
        cluster.kubectl(servers[0], "apply", "-f", needs.ROOT / "deploy/fleet-rbac.yaml")
        background = rates(cluster, servers)
        kubelet = cluster.kubeconfig("kubelet.conf", servers[0], cluster.kubelet)
        fleet = [
            Service(Path(name, str(n)), {"kubeconfig": kubelet, "fleet": True}) for n in range(INSTANCES)
        ]
        for service in fleet:
            stack.callback(service.stop)
            service.start().wait_good(*servers)
        loaded = rates(cluster, servers)
        admin = cluster.kubeconfig("admin.conf", servers[1], cluster.admin)
        whole, spread = zip(*delays(cluster, fleet, servers[0], admin), strict=True)
    print(f"{common.hardware()}; {INSTANCES} instances, two API servers")
    print(f"From the command's start to the last instance: {common.summary(whole)} s")
    print(f"From the first instance to the last: {common.summary(spread)} ms")
    each = {key: (rate - background.get(key, 0)) / INSTANCES for key, rate in loaded.items()}
    rows = [
        [" ".join(key), f"{rate:.3f}", f"{1000 * rate:,.0f}"]
        for key, rate in sorted(each.items())
        if rate > 0.01
    ]
    common.print_table(["Request", "A second, for each instance", "For 1,000"], rows)


if __name__ == "__main__":
    common.main(run)
