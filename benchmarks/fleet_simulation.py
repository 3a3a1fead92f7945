"""Simulated nodes. Each has a real Node, certificate and connection, and keeps the service's own pace."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from lbservice.config.settings import DEFAULT_FLEET
from lbservice.fleet.orders import STAMP, object_path
from lbservice.fleet.pace import ReportPace
from lbservice.fleet.report import MOST_OUTAGES, REPORTS, IncidentFacts, OutageReport
from tests.support.fleet import ZONE, Caller, failing, full_days, good, report, report_object

# Most of a real Node's size is its list of images.
_IMAGES = [
    {"names": [f"registry.example/team/image-{n}@sha256:{n:064}", f"registry.example/team/image-{n}:v1"]}
    for n in range(40)
]
_STARTED = time.time()


class SimulatedNode:
    def __init__(self, fleet, number, servers):
        self.name, self._fleet = f"simulated-{number:04}", fleet
        self._servers, self._home = servers, servers[number % len(servers)]
        fleet.add_node(self.name, labels={ZONE: "abc"[number % 3]}, images=_IMAGES)
        self.call = Caller(fleet.cluster, fleet.entry, fleet.pems[self.name])
        self.pace, self.is_writing = ReportPace(random.random), False
        # As many outages as a report holds, which each node saw at a moment of its own.
        times = [_STARTED - 3600 * n + random.uniform(0, 3) for n in range(1, MOST_OUTAGES + 1)]
        outages = [
            OutageReport(servers[0], round(t, 1), round(t + 60, 1), "timeout", "back", closed=2, freed_in=2.5)
            for t in times
        ]
        self._past = tuple(IncidentFacts((outage,)) for outage in outages)
        self._days = full_days(_STARTED, servers)
        first = self.report(None)
        status, answer = self.call("POST", REPORTS, self._object(first))
        assert status == 201, answer
        # As in a fleet whose nodes were started at different times.
        self.pace.wrote(first, time.monotonic() - random.uniform(0, 63))

    def report(self, lost, heard=0):
        """Its count of connections never stays the same, which is the most that a node at rest can write."""
        used = self._home if self._home != lost else next(s for s in self._servers if s != lost)
        count = int(time.monotonic()) % 1000 + 1
        servers = [failing(s) if s == lost else good(s, count * (s == used)) for s in self._servers]
        summary = "Both servers have been good for 3 h."
        return report(*servers, home=used, summary=summary, past=self._past, days=self._days, heard=heard)

    def _object(self, sent):
        return report_object(self.name, self._fleet.uids[self.name], replace(sent, written=time.time()))

    def write(self, sent):
        began = time.monotonic()
        status, answer = self.call("PUT", f"{REPORTS}/{self.name}", self._object(sent))
        assert status == 200, answer
        self.pace.wrote(sent, time.monotonic())
        self.is_writing = False
        return began, time.monotonic()


class Simulation:
    def __init__(self, fleet, count, servers):
        self._threads = ThreadPoolExecutor(64)
        with ThreadPoolExecutor(4) as threads:
            self._nodes = list(threads.map(lambda n: SimulatedNode(fleet, n, servers), range(count)))
        self._fleet, self._heard = fleet, 0
        self._lost, self._writes, self._stopping = None, [], threading.Event()
        self._loop = threading.Thread(target=self._run)
        self._loop.start()

    def hear_orders(self):
        """Until they have, the commands take them to be silent."""
        found = self._fleet.call("GET", object_path(DEFAULT_FLEET))[1]
        self._heard = int(found["metadata"]["annotations"][STAMP])

    def lose(self, server):
        """Every node sees it fail at one moment, and needs a new connection to say so."""
        for node in self._nodes:
            if not node.is_writing:
                node.call.close()
        self._lost = server

    def writes_since(self, moment):
        """When each began and ended. It raises if one failed."""
        return [times for write in list(self._writes) if (times := write.result())[0] >= moment]

    def stop(self):
        self._stopping.set()
        self._loop.join()
        self._threads.shutdown()

    def _run(self):
        while not self._stopping.wait(0.25):
            for node in self._nodes:
                sent, now = node.report(self._lost, self._heard), time.monotonic()
                if not node.is_writing and node.pace.due(sent, now) <= now:
                    node.is_writing = True
                    self._writes.append(self._threads.submit(node.write, sent))
