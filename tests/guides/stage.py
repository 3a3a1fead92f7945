"""A small cluster for the guides: real lbservice processes, before stand-ins for the API servers and etcd."""

import json
import time
from contextlib import contextmanager
from functools import partial

from lbservice.base.address import Address
from lbservice.base.text import rfc3339
from lbservice.cli.toy_server import NOT_READY
from lbservice.discovery.kubernetes import ENDPOINTS, SLICES
from lbservice.fleet.report import KEY, REPORTS, parse_report
from lbservice.operator.objects import NODES, SYSTEM_PODS
from tests.support.fleet import Member
from tests.support.fleet_api import FleetApi
from tests.support.kubeconfigs import write_kubeconfig
from tests.support.servers import Client, RawServer
from tests.support.service import environment

_WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
_ENDPOINT_HOST = "10.99.0.10"


def _collection(items, request):
    """A watch gives the present and ends, so an operator asks again each second."""
    if "watch=true" in request.path:
        events = [{"type": "MODIFIED", "object": item} for item in list(items.values())]
        request.reply(200, "".join(json.dumps(event) + "\n" for event in events))
    else:
        request.reply(200, json.dumps({"metadata": {}, "items": list(items.values())}))


def _who_am_i(request):
    """A node's token is its name."""
    name = request.headers["Authorization"].removeprefix("Bearer ")
    request.reply(201, json.dumps({"status": {"userInfo": {"username": f"system:node:{name}"}}}))


class Stage:
    """``servers`` are those in the Endpoints. Every kubeconfig names ``endpoint``, the central balancer."""

    def __init__(self, folder, network, make_server, pki, cleanup):
        self.folder, self._network, self._make_server = folder, network, make_server
        self._pki, self._cleanup = pki, cleanup
        self._nodes, self._reports = {}, {}
        self.servers, self.etcd, self.workers = [], {}, []
        self.endpoint = self._api_server(_ENDPOINT_HOST)
        self.endpoint.routes |= {
            NODES: partial(_collection, self._nodes),
            REPORTS: partial(_collection, self._reports),
            SYSTEM_PODS: partial(_collection, {}),
            SLICES.partition("?")[0]: (403, "{}"),
            ENDPOINTS: self._endpoints,
            _WHO_AM_I: _who_am_i,
        }
        for number in (1, 2, 3):
            self.add_host(number)
        operator = write_kubeconfig(folder / "operator.conf", self.endpoint, pki.ca, token="operator")
        self.env = environment(folder, KUBECONFIG=str(operator), SUDO_USER="admin")

    def _api_server(self, host):
        tls = self._pki.serving(self._pki.issue(host, _ENDPOINT_HOST, "kubernetes", "127.0.0.1"))
        self._network.add_host(host)
        return self._make_server(tls=tls, address=Address(host, 6443), kind=FleetApi)

    def _endpoints(self, request):
        addresses = [{"ip": server.address.host} for server in self.servers]
        request.reply(200, json.dumps({"subsets": [{"addresses": addresses, "ports": [{"port": 6443}]}]}))

    def _add_node(self, name, *hosts):
        status = {
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"address": host} for host in hosts],
        }
        self._nodes[name] = {"metadata": {"name": name, "uid": name}, "status": status}
        self.endpoint.routes[f"{NODES}/{name}"] = (200, json.dumps(self._nodes[name]))

    def add_host(self, number):
        """A control-plane host, which runs no lbservice."""
        server = self._api_server(f"10.99.0.1{number}")
        server.routes = self.endpoint.routes
        self._add_node(f"cp{number}", server.address.host)
        self.start_etcd(server)
        self.servers.append(server)
        return server

    def start_etcd(self, server):
        """A roll asks only whether the port reacts."""
        self.etcd[server] = RawServer(lambda sock: None, Address(server.address.host, 2379))
        self._cleanup.callback(self.etcd[server].stop)

    def remove_host(self, server):
        self.servers.remove(server)
        server.stop()
        self.etcd[server].stop()
        del self._nodes[f"cp{server.address.host[-1]}"]

    def _take_report(self, name, request):
        metadata = {"name": name, "creationTimestamp": rfc3339(time.time())}
        self._reports[name] = {"metadata": metadata, "data": request.document["data"]}
        request.reply(200, '{"metadata": {"resourceVersion": "1"}}')

    def add_workers(self, *names, **pool):
        for name in names:
            self._add_node(name)
            self.endpoint.routes[f"{REPORTS}/{name}"] = partial(self._take_report, name)
            config = write_kubeconfig(self.folder / f"{name}.conf", self.endpoint, self._pki.ca, token=name)
            settings = {"kubeconfig": config, "fleet": True, "discovery": {"interval": 0.5}}
            # A busy machine must not fail a check.
            settings |= {"check": {"timeout": 5, "rest_interval": 1}, **pool}
            self.workers.append(Member(self.folder / name, name, settings, {}, 0).launch())
            self._cleanup.callback(self.workers[-1].stop)
        for worker in self.workers:
            worker.wait_up()
        self.settle()

    def connect(self, address):
        client = Client(address, self._pki.trusting())
        self._cleanup.callback(client.close)
        client.ask()
        return client

    def wait_reports(self, condition):
        """Until it holds for each worker's report."""

        def holds(name):
            return name in self._reports and condition(parse_report(self._reports[name]["data"][KEY]))

        for worker in self.workers:
            worker.wait(partial(holds, worker.name), f"the report of {worker.name}", timeout=90)

    def settle(self):
        listed = set(map(str, self.servers))
        self.wait_reports(lambda report: {s.address for s in report.servers if s.good} == listed)

    @contextmanager
    def outage_of(self, server):
        server.readiness = NOT_READY
        self.wait_reports(lambda report: report.server(str(server)).failing)
        yield
        server.revive()
        self.settle()

    @contextmanager
    def without(self, worker):
        """Stops its lbservice. Afterwards, it waits for the first report of the new process."""
        self.workers.remove(worker)
        worker.stop()
        yield
        del self._reports[worker.name]
        self.workers.append(worker.start())
        self.settle()
