"""A stacked control plane with a fleet around it, and a roll whose command the test carries out."""

import json
import shlex
import signal
import threading

from tests.support.cluster import HOSTS
from tests.support.fleet import RealFleet
from tests.support.waiting import wait_for

QUICK = {"discovery": {"interval": 0.5}, "check": {"interval": 0.5, "timeout": 2}}
_VARIABLES = ("SERVER", "HOST", "NODE", "INDEX", "COUNT")


class ControlPlane:
    """Three hosts, each with an etcd member and an API server that uses all three members."""

    def __init__(self, cluster, cleanup):
        self.cluster, self._cleanup, self._rolls = cluster, cleanup, 0
        self.members = [cluster.etcd(host, HOSTS[:3]) for host in HOSTS[:3]]
        cluster.wait_ready(*self.members, path="/health")
        self.servers = self.add_servers(*HOSTS[:3])
        self.fleet = RealFleet(cluster, self.servers[0], cleanup)
        self.fleet.apply_roles()
        self.nodes = []

    def add_servers(self, *hosts):
        members = ",".join(f"https://{member}" for member in self.members)
        return self.cluster.api_servers(*hosts, etcd_servers=members, shutdown_delay_duration="0s")

    def add_node(self, name, **options):
        self.nodes.append(self.fleet.member(name, **options).wait_up())
        return self.nodes[-1]

    def settle(self):
        """Waits until every node has reported that every server is good."""
        self.cluster.wait_ready(*self.servers)

        def is_well(node):
            found = self.fleet.report_of(node.name)
            return found and {s.address for s in found.servers if s.good} == set(map(str, self.servers))

        for node in self.nodes:
            node.wait(lambda node=node: is_well(node), timeout=90)

    def restart(self, server):
        """As kubeadm does it: a graceful stop, and then a start."""
        server.stop(signal.SIGTERM)
        server.start()

    def roll(self, *words, folder=None):
        """Give an earlier roll's ``folder`` to run the same command as that one."""
        self._rolls += 1
        return Roll(self.fleet, folder or self.cluster.folder / f"roll{self._rolls}", words)


class Roll:
    """The command notes its variables, and then waits until the test lets it return."""

    def __init__(self, fleet, folder, words):
        folder.mkdir(exist_ok=True)
        self.folder, self._calls, self._go = folder, folder / "calls", folder / "go"
        self._calls.write_text("")
        variables = ",".join(f"$LBSERVICE_{name}" for name in _VARIABLES)
        script = f'echo "{variables}" >> calls; until rm go 2>/dev/null; do sleep 0.1; done'
        command = f"cd {shlex.quote(str(folder))}; {script}"
        self.process = fleet.begin("roll", "--json", "--exec", command, *words)
        self._lines, self._seen = [], 0
        self._reader = threading.Thread(target=lambda: self._lines.extend(self.process.stderr), daemon=True)
        self._reader.start()

    @property
    def notes(self):
        return "".join(self._lines)

    @property
    def calls(self):
        """The variables of each call of the command."""
        lines = self._calls.read_text().splitlines()
        return [dict(zip(_VARIABLES, line.split(","), strict=True)) for line in lines]

    def _wait(self, condition, what):
        found = wait_for(lambda: condition() or not self._reader.is_alive(), what, 120, lambda: self.notes)
        assert found and condition(), f"the roll ended before {what}\n{self.notes}"

    def says(self, text):
        """Waits for a line that comes after the last one that was waited for."""

        def places():
            return [place for place in range(self._seen, len(self._lines)) if text in self._lines[place]]

        self._wait(places, repr(text))
        self._seen = places()[0] + 1

    def reaches(self, server):
        self._wait(lambda: str(server) in [call["SERVER"] for call in self.calls], f"the call for {server}")

    def let_return(self):
        self._go.touch()

    def ends(self, code):
        """Returns its JSON, if it printed any."""
        self._reader.join(180)
        assert self.process.wait(1) == code, self.notes
        return json.loads(self.process.stdout.read() or "null")
