"""The part of the surface that shows only with real API servers: ``pods``, and the fleet's commands."""

import json
import re
from collections import defaultdict
from contextlib import ExitStack

from tests.compatibility.documents import fields_of, metrics_of
from tests.support.cluster import HOSTS, Cluster
from tests.support.fleet import RealFleet
from tests.support.namespace import private_network


def _observe(fleet, other, env):
    seen = defaultdict(set)
    member = fleet.member("n1", {"topology.kubernetes.io/zone": "a"}, env, pods=True).wait_up()
    member.wait_good(fleet.entry, other, timeout=60)
    member.wait(lambda: member.pool()["pods"]["service"], "the Service's address", timeout=60)
    seen["fields of pods"].update(fields_of(member.pool()["pods"], "pool.pods"))
    metrics = metrics_of(member.request("GET", "/metrics").text)
    seen["metrics of pods"].update(metric for metric in metrics if "lbservice_pod" in metric)

    def document(*words):
        return json.loads(fleet.run(*words, "--json", **env).stdout)

    def run(case, *words):
        done = fleet.run(*words, "--json", **env)
        seen["exit codes of the fleet"].add(f"{case}: {done.returncode}")
        if not done.returncode:
            answer = json.loads(done.stdout)
            # Its keys are the nodes' versions.
            answer.get("versions", {}).clear()
            seen["fields of the fleet"].update(fields_of(answer, case))

    def has_two_good_servers():
        status = document("status")
        return status["status"] == "ok" and len(status["servers"]) == 2

    member.wait(has_two_good_servers, "the node's report", timeout=60)
    drain = ("drain", other, "--holder", "job", "--reason", "test", "--timeout", "0")
    run("dry run", *drain, "--dry-run")
    run("drain", *drain, "--wait")
    run("over the budget", "drain", fleet.entry, "--max-unavailable", "1")
    run("status during a drain", "status")
    run("undrain", "undrain", other, "--holder", "job", "--wait")
    run("failback", "failback", fleet.entry, "--wait")

    given = fleet.cluster.folder / "given"
    run("failed roll", "roll", other, "--timeout", "0", "--exec", f"env >{given}; exit 1")
    seen["variables"].update(re.findall(r"(?m)^LBSERVICE_\w+", given.read_text()))
    seen["fields of the fleet"].update(fields_of(document("status")["roll"], "status.roll"))
    seen["exit codes of the fleet"].add(f"abort: {fleet.run('roll', '--abort', **env).returncode}")
    run("history", "history")

    other.stop()
    member.wait(lambda: document("incidents")["incidents"], "the outage to be reported", timeout=60)
    run("incidents", "incidents")
    run("failed check", "status", "--check")
    return seen


def observe_in_a_cluster(folder, env):
    with private_network() as network, ExitStack() as cleanup:
        network.ip("route", "add", "10.98.0.0/24", "dev", "lo")
        cluster = Cluster(folder, network, cleanup)
        entry, other = cluster.api_servers(*HOSTS[:2])
        fleet = RealFleet(cluster, entry, cleanup)
        fleet.apply_roles()
        return _observe(fleet, other, env)
