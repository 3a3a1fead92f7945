"""Fleets for tests: as values, and in a real cluster."""

import ctypes
import http.client
import json
import os
import re
import signal
import socket
import subprocess
from contextlib import closing

import msgspec
from msgspec import structs

from lbservice.base.totals import DAY, USUAL_DAYS, ServerTally, Tally
from lbservice.config.settings import DEFAULT_FLEET
from lbservice.fleet.orders import Orders
from lbservice.fleet.report import FORMAT, KEY, REPORTS, IncidentFacts, Report, ServerReport
from lbservice.operator.nodes import Fleet, Node
from tests.support import needs
from tests.support.service import BIN, Service, command, environment

A, B, C = (f"10.0.0.{n}:6443" for n in (1, 2, 3))
ZONE = "topology.kubernetes.io/zone"
_CLONE_NEWUTS = 0x04000000


def good(address, connections=0, **fields):
    usual = {"state": "HEALTHY", "good": True, "used": bool(connections)}
    return ServerReport(address, connections=connections, **usual | fields)


def failing(address, cause="connection refused"):
    return ServerReport(address, "FAILED", failing=True, cause=cause)


def missing(address):
    return ServerReport(
        address, "STANDBY", listed=False, failing=True, missing=True, cause="connection refused"
    )


def drained(address, step, connections=0):
    return good(address, connections, good=step == "set aside", fleet_drain=step)


def report(*servers, **fields):
    servers = servers or (good(A, 1), good(B), good(C))
    status = "ok" if all(s.good for s in servers) else "degraded" if any(s.good for s in servers) else "down"
    return Report(
        **{"version": "0.3.0", "follows": DEFAULT_FLEET, "heard": 0, "status": status, "format": FORMAT}
        | fields,
        servers=servers,
    )


def node(name, *servers, zone="", ready=True, age=0, **fields):
    return Node(name, ready, zone, report(*servers, **fields), age)


def witness(name, now, *incidents, clock_ahead=0, zone="", **facts):
    """A node that wrote just now. Each incident is a list of outages, timed by the API server's clock."""

    def by_its_clock(outage):
        ended = outage.ended and outage.ended + clock_ahead
        return structs.replace(outage, began=outage.began + clock_ahead, ended=ended)

    past = tuple(IncidentFacts(tuple(map(by_its_clock, outages)), **facts) for outages in incidents)
    return Node(name, True, zone, report(past=past, written=now + clock_ahead), written=now)


def full_days(now, servers):
    """As many days as a report holds, in each of which every server had outages and every kind of ending."""
    today = int(now // DAY * DAY)
    parts = tuple(ServerTally(server, (12345, 12, 3, 4, 1, 2), 2, 1, 123.456) for server in servers)
    return tuple(
        Tally(day, min(now - day, DAY), 2.345, 0.5, False, parts)
        for day in range(today - USUAL_DAYS * DAY, today + 1, DAY)
    )


def fleet_of(*nodes, drains=(), stamp=0, **fields):
    orders = Orders(
        {f"{order.server}.{order.holder}": order for order in drains},
        stamp,
        expects_reports=True,
        exists=True,
    )
    usual = {"orders": orders, "now": 0.0, "api_servers": (A, B, C)}
    return Fleet(DEFAULT_FLEET, nodes=nodes, **usual | fields)


def report_object(name, uid, text):
    """As a node writes it."""
    owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}
    text = text if isinstance(text, str) else msgspec.json.encode(text).decode()
    return {"metadata": {"name": name, "ownerReferences": [owner]}, "data": {KEY: text}}


class Caller:
    """Calls an API server as the owner of ``pem``, over one connection."""

    def __init__(self, cluster, server, pem):
        trust = cluster.pki.trusting()
        trust.load_cert_chain(pem)
        self._connection = http.client.HTTPSConnection(
            *getattr(server, "address", server), timeout=60, context=trust
        )

    def __call__(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        self._connection.request(method, path, body and json.dumps(body), {"Content-Type": kind})
        response = self._connection.getresponse()
        return response.status, json.load(response)

    def close(self):
        self._connection.close()


def _named(host_name, group):
    """A node's first choice comes from its host name. A firewall rule can tell its packets by their group."""

    def enter():
        assert ctypes.CDLL(None).unshare(_CLONE_NEWUTS) == 0
        socket.sethostname(host_name)
        os.setgid(group)

    return enter


class Member(Service):
    """The real process, on a host with the node's name."""

    def __init__(self, folder, name, pool, env, group):
        super().__init__(folder, pool)
        self.name, self._env, self._group = name, env, group

    def launch(self, flags=None, **options):
        return super().launch(flags, env=self._env, preexec_fn=_named(self.name, self._group), **options)

    def wait_up(self):
        self.wait(self._is_up, "the admin site", timeout=60)
        return self


class RealFleet:
    """Nodes and an operator that have only the shipped roles. ``entry`` is the API server that they name."""

    def __init__(self, cluster, entry, cleanup):
        self.cluster, self.entry, self._cleanup = cluster, entry, cleanup
        self.pems, self.uids = {}, {}
        operator = cluster.pki.issue_raw("operator", "lbservice:operators")
        self.kubeconfig = cluster.kubeconfig("operator.conf", entry, operator)

    def call(self, method, path, body=None, user=None):
        """As the admin, or as the node named ``user``."""
        with closing(Caller(self.cluster, self.entry, self.pems.get(user, self.cluster.admin))) as call:
            return call(method, path, body)

    def apply_roles(self):
        self.cluster.kubectl(self.entry, "apply", "-f", needs.ROOT / "deploy/fleet-rbac.yaml")

    def add_node(self, name, ready=True, labels=None, **status):
        """Registers it as its kubelet would."""
        self.pems[name] = self.cluster.pki.issue_raw(f"system:node:{name}", "system:nodes")
        status = {"conditions": [{"type": "Ready", "status": "True" if ready else "Unknown"}]} | status
        document = {"metadata": {"name": name, "labels": labels or {}}, "status": status}
        code, answer = self.call("POST", "/api/v1/nodes", document, user=name)
        assert code == 201, answer
        self.uids[name] = answer["metadata"]["uid"]

    def remove_node(self, name):
        self.call("DELETE", f"/api/v1/nodes/{name}")

    def member(self, name, labels=None, env=None, group=0, user=None, **pool):
        """Launched, and perhaps not up yet. With ``user``, its credentials are for a node of that name."""
        self.add_node(name, labels=labels)
        pem = self.cluster.pki.issue_raw(f"system:node:{user}", "system:nodes") if user else self.pems[name]
        kubeconfig = self.cluster.kubeconfig(f"{name}.conf", self.entry, pem)
        member = Member(
            self.cluster.folder / name, name, {"kubeconfig": kubeconfig, "fleet": True} | pool, env, group
        )
        self._cleanup.callback(member.stop)
        return member.launch()

    def write_report(self, name, text, user=None):
        document = report_object(name, self.uids[name], text)
        code, answer = self.call("PUT", f"{REPORTS}/{name}", document, user or name)
        return self.call("POST", REPORTS, document, user or name) if code == 404 else (code, answer)

    def report_of(self, name):
        code, answer = self.call("GET", f"{REPORTS}/{name}")
        return msgspec.json.decode(answer["data"][KEY], type=Report) if code == 200 else None

    def run(self, verb, *words, **options):
        return command(
            self.cluster.folder, verb, "--fleet", *words, KUBECONFIG=str(self.kubeconfig), **options
        )

    def begin(self, verb, *words):
        process = subprocess.Popen(
            [BIN / "lbservice", verb, "--fleet", *map(str, words)],
            env=environment(self.cluster.folder, KUBECONFIG=str(self.kubeconfig)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A test run that was started in the background ignores SIGINT, and would pass that on.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def status(self, *words):
        done = self.run("status", "--json", *words)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def dashboard(self, *words):
        """The process, its URL, and a link that logs in."""
        process = self.begin("dashboard", "--listen", "127.0.0.1:0", *words)
        lines = process.stdout.readline() + process.stdout.readline()
        found = re.search(r"(http://\S+)/login\S+", lines)
        assert found, process.stderr.read()
        return process, found[1], found[0]
