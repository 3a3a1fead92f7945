"""One client, through the same faults, behind lbservice, nginx and two HAProxy configurations."""

import argparse
import random
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from benchmarks import common
from lbservice.cli.toy_server import NOT_READY, SHUTTING_DOWN
from tests.support.namespace import private_network
from tests.support.pki import Pki
from tests.support.servers import DISABLED, Client, FakeServer, Repeating, ask_once, free_address

BALANCERS = ("lbservice", "nginx", "HAProxy, default timing", "HAProxy, tuned")
WATCH = 12.0
# A new connection with no answer by then counts as lost.
PATIENCE = 3.0
NEVER = float("inf")


class Scene:
    def __init__(self, stack, folder, network, balancer):
        self._stack, self._folder, self.network, self._balancer = stack, folder, network, balancer
        self._pki = Pki(folder / "pki")
        self._trust, self._listen = self._pki.trusting(), free_address()
        self.servers = [
            FakeServer(str(n), self._pki.serving(), free_address(f"127.0.0.{n}")) for n in range(2, 8)
        ]
        self.default = FakeServer("default", self._pki.serving(), free_address("127.0.0.8"))
        self.default.readiness = DISABLED
        for server in (*self.servers, self.default):
            stack.callback(server.stop)
        self.service = None
        self.between_requests = threading.Lock()

    def start(self, count=3, peers_know=None, with_default=False):
        if self._balancer == "lbservice":
            pool = {"servers": self.servers[:count], "check": {"ca": self._pki.ca}}
            pool["default"] = self.default if with_default else None
            self.service = self._stack.enter_context(common.lbservice(self._folder, self._listen, pool))
        else:
            start = self._nginx if self._balancer == "nginx" else self._haproxy
            self._stack.enter_context(start(self.servers[: peers_know or count], with_default))
        # Every balancer gets its checks in, and the fault falls at a random point of their cycle.
        time.sleep(4 + 2 * random.random())

    def _nginx(self, servers, with_default):
        lines = [
            f"server {s} weight={30 ** (len(servers) - n - 1)} fail_timeout=1s;"
            for n, s in enumerate(servers)
        ]
        lines += [f"server {self.default} backup;"] * with_default
        body = (
            f"stream {{ upstream pool {{ {' '.join(lines)} }} server {{ listen {self._listen};"
            " proxy_pass pool; proxy_connect_timeout 250ms; proxy_timeout 1h; } }"
        )
        return common.nginx(self._folder, self._listen, body)

    def _haproxy(self, servers, with_default):
        check = f"check check-ssl verify required ca-file {self._pki.ca}"
        lines = ["balance first", "retries 6", "option redispatch 1", "option httpchk GET /readyz"]
        lines += ["http-check expect status 200-299,401,403", "timeout connect 250ms"]
        if "tuned" in self._balancer:
            # With no "timeout check", the interval is the deadline of the whole check, as ours is.
            check += " inter 1s fastinter 500ms fall 3 rise 2"
            check += " on-marked-down shutdown-sessions on-marked-up shutdown-backup-sessions"
        elif len(servers) > 3:
            # A refused dial marks the server down at once, as with us. Beside shutdown-sessions, that would
            # cut the client who made the dial.
            check += " observe layer4 error-limit 1 on-error mark-down"
        lines += [f"server s{server.name} {server} {check}" for server in servers]
        if len(servers) != 3:
            # Each is named again, unchecked, as a last resort. Three are left as they are: their faults
            # need every client on one server, and the default to be the only backup.
            lines += [f"server again{server.name} {server} backup" for server in servers]
        if len(servers) > 3:
            lines += ["option allbackups", "balance roundrobin"]
        lines += [f"server default {self.default} backup"] * with_default
        return common.haproxy(self._folder, self._listen, "".join(f" {line}\n" for line in lines))

    def connect(self, count):
        """The clients, and the server that has the first of them."""
        clients = [Client(self._listen, self._trust, timeout=45) for _ in range(count)]
        names = [client.ask() for client in clients]
        return clients, next((server for server in self.servers if server.name == names[0]), self.default)

    def hold(self, count=8):
        """Clients that keep asking on one connection each. Returns their server, and when each was closed."""
        (clients, server), closed = self.connect(count), []

        def keep_asking(client):
            with suppress(Exception):
                for _ in range(400):
                    client.ask()
                    time.sleep(0.1)
            closed.append(time.monotonic())

        for client in clients:
            threading.Thread(target=keep_asking, args=[client], daemon=True).start()
        return server, closed

    def ask(self):
        """When it began, how long it took, and who answered, if anyone did."""
        began, name = time.monotonic(), None
        with suppress(Exception):
            name = ask_once(self._listen, self._trust, PATIENCE)
        return began, time.monotonic() - began, None if name == DISABLED[1] else name

    def newcomers(self, seconds):
        """Ten new connections a second."""
        with (
            ThreadPoolExecutor(64) as threads,
            Repeating(lambda: threads.submit(self.ask), pause=0.1) as asking,
        ):
            time.sleep(seconds)
        return [future.result() for future in asking.results]


def lost(answers):
    return sum(name is None for _, _, name in answers)


def freed(closed, since, count=8):
    return max(closed) - since if len(closed) == count and max(closed) - since <= WATCH else NEVER


def overload(scene):
    scene.start(1, with_default=True)
    server, closed = scene.hold(64)
    server.check_gate.clear()
    return {"lost": lost(scene.newcomers(WATCH + 6)), "cut": len(closed)}


def stuck_on_the_default(scene):
    scene.start(with_default=True)
    for server in scene.servers:
        server.stop()
    time.sleep(8 + random.random())
    server, closed = scene.hold()
    assert server is scene.default
    scene.servers[1].revive()
    began = time.monotonic()
    time.sleep(WATCH)
    return {"freed": freed(closed, began)}


def restarts(scene):
    """The peers cannot be given a new list, so they know every server from the start."""
    a, b, c, d, e, f = scene.servers
    steps = [([c], []), ([], [c]), ([b], []), ([], [b]), ([a], []), ([], [a]), ([a, b], []), ([c], [a, b])]
    steps += [([a, b], [b]), ([], [a, c]), ([a, b], [d]), ([c, d], [e, f])]
    for server in (d, e, f):
        server.stop()
    scene.start(peers_know=6)

    def ask():
        with scene.between_requests:
            return scene.ask()

    with Repeating(ask, pause=0.1) as asking:
        for stop, revive in steps:
            with scene.between_requests:
                for server in stop:
                    server.stop()
                for server in revive:
                    server.revive()
                if scene.service and {d, e} & set(revive):
                    scene.service.set_servers(*([c, d] if d in revive else [e, f]))
            time.sleep(2)
    return {"lost": lost(asking.results)}


def leaving(fault, readiness=None):
    def run(scene):
        for server in scene.servers if readiness else ():
            server.readiness = readiness
        scene.start()
        server, closed = scene.hold()
        fault(scene, server)
        began = time.monotonic()
        answers = scene.newcomers(WATCH)
        slowest = max(took for _, took, name in answers if name) if lost(answers) < len(answers) else NEVER
        return {"freed": freed(closed, began), "lost": lost(answers), "slowest": slowest}

    return run


def announced(scene):
    scene.start()
    server, closed = scene.hold()
    server.readiness, began = SHUTTING_DOWN, time.monotonic()
    answers = scene.newcomers(WATCH)
    last = max((at - began for at, _, name in answers if name == server.name), default=0)
    return {"avoided": last if last < WATCH - 1 else NEVER, "cut": len(closed), "lost": lost(answers)}


def stops_listening(scene):
    scene.start()
    clients, serving = scene.connect(8)
    for server in scene.servers:
        server.routes["/slow"] = lambda request: time.sleep(5) or request.reply(200, "finished")
    with ThreadPoolExecutor(8) as threads:
        requests = [threads.submit(client.ask, "/slow") for client in clients]
        serving.stop_listening()
        answers = scene.newcomers(6)
    return {"cut": sum(request.exception() is not None for request in requests), "lost": lost(answers)}


def slow_checks(scene):
    scene.start()
    server, closed = scene.hold()
    server.check_gate.clear()
    answers = scene.newcomers(6)
    server.check_gate.set()
    answers += scene.newcomers(6)
    return {"cut": len(closed), "lost": lost(answers)}


def hang(scene, server):
    server.hang()


# Each fault, what is shown for it, and lbservice's limit there, if it has one.
FAULTS = {
    "The only server misses its checks, but serves": (overload, {"cut": 0, "lost": 0}),
    "Clients are on the default, and a server returns": (stuck_on_the_default, {"freed": 3}),
    "Restarts and replacements": (restarts, {"lost": 0}),
    "The process hangs": (leaving(hang), {"freed": 4.5, "lost": None}),
    "The host vanishes": (
        leaving(lambda scene, server: scene.network.vanish(server.address.host)),
        {"freed": 4.5, "lost": 0, "slowest": 0.5},
    ),
    "`/readyz` answers 500": (
        leaving(lambda _, server: setattr(server, "readiness", NOT_READY)),
        {"freed": 2.5},
    ),
    "It announces its shutdown": (announced, {"avoided": 1.5, "cut": 0}),
    "It stops listening during a 5 s request": (stops_listening, {"cut": 0, "lost": 0}),
    "Checks are slow for 6 s": (slow_checks, {"cut": 0}),
    "Every check gets 401, then it hangs": (leaving(hang, (401, "")), {"freed": 4.5}),
}
MEASURES = {
    "freed": "seconds until freed",
    "avoided": "seconds until avoided",
    "slowest": "slowest new one, seconds",
    "cut": "cut needlessly",
    "lost": "new ones lost",
}


def play(fault, balancer):
    with private_network() as network, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        try:
            return FAULTS[fault][0](Scene(stack, Path(folder), network, balancer))
        except Exception as error:
            error.add_note(f"{fault}, with {balancer}")
            raise


def shown(values):
    texts = [
        "never" if v == NEVER else f"{v:.1f}" if isinstance(v, float) else str(v)
        for v in (min(values), max(values))
    ]
    return " to ".join(dict.fromkeys(texts))


def run():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="only the faults with this in their name")
    arguments = parser.parse_args()
    faults = [fault for fault in FAULTS if arguments.only in fault]
    plays = [(fault, balancer) for _ in range(arguments.rounds) for fault in faults for balancer in BALANCERS]
    print(f"{common.hardware()}; the range of {arguments.rounds} rounds", flush=True)
    results = defaultdict(list)
    with private_network(), ProcessPoolExecutor(6, max_tasks_per_child=1) as pool:
        for (fault, balancer), result in zip(plays, pool.map(play, *zip(*plays, strict=True)), strict=True):
            for measure, value in result.items():
                results[fault, measure, balancer].append(value)
    rows, missed = [], []
    for fault in faults:
        for number, (measure, limit) in enumerate(FAULTS[fault][1].items()):
            cells = [shown(results[fault, measure, balancer]) for balancer in BALANCERS]
            rows.append(["" if number else fault, MEASURES[measure], "" if limit is None else limit, *cells])
            if limit is not None and max(results[fault, measure, "lbservice"]) > limit:
                missed.append(f"{fault}: {MEASURES[measure]}")
    common.print_table(["Fault", "Measure", "Our limit", *BALANCERS], rows)
    return f"lbservice missed its limit in: {'; '.join(missed)}" if missed else 0


if __name__ == "__main__":
    common.main(run)
