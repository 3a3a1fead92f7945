"""``lbservice demo``: the real service, in front of local servers that the user can break."""

import atexit
import http.client
import random
import shlex
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import trustme

from lbservice.base.address import Address, parse_address
from lbservice.base.errors import BadInput, UserError
from lbservice.cli.client import Client
from lbservice.cli.remote import show_pools
from lbservice.cli.toy_server import NOT_READY, SHUTTING_DOWN, ToyServer
from lbservice.config.places import DEFAULT_ADMIN
from lbservice.config.settings import DEFAULT_LISTEN
from lbservice.terminal.exits import Exit, Unreachable
from lbservice.terminal.output import say

_LBSERVICE = [sys.executable, "-m", "lbservice"]
_CLIENTS = 8
_START_TIMEOUT = 30.0
_WAKE_EVERY = 0.5

_HELP = """\
Type a command and a server (1, 2, 3, default, or all for the first three):
  stop 1      close its port and its connections
  hang 1      accept connections, but answer nothing
  wedge 1     serve old connections, answer no new one: watch the race rescue new clients
  fail 1      answer /readyz with 500
  shutdown 1  announce a shutdown, and go on serving
  revive 1    make it well again
Or a command alone:
  restart     replace the balancer's process, and keep every connection
  status, login, help, quit
Or one of lbservice's own commands, with its usual flags, such as "drain 1 --timeout 5s --wait":
  drain, undrain, failback, connections, history, incidents, totals
Start with "hang" and the ACTIVE server. On a real node, "lbservice drill" tries the same safely."""

_REAL_COMMANDS = ("drain", "undrain", "failback", "connections", "history", "incidents", "totals")

_FAULTS: dict[str, Callable[[ToyServer], None]] = {
    "stop": ToyServer.stop,
    "hang": ToyServer.hang,
    "wedge": ToyServer.wedge,
    "fail": lambda server: setattr(server, "readiness", NOT_READY),
    "shutdown": lambda server: setattr(server, "readiness", SHUTTING_DOWN),
    "revive": ToyServer.revive,
}


class DemoClients:
    """Clients that keep a connection for a while, as a kubelet does, and reconnect when it is closed."""

    def __init__(self, address: Address, trust: ssl.SSLContext) -> None:
        self.answers: Counter[str] = Counter()
        self._address = address
        self._trust = trust
        # One more asks once on each connection, as kubectl does.
        for requests in [*[range(100, 600)] * _CLIENTS, range(1, 2)]:
            threading.Thread(target=self._run, args=[requests], daemon=True).start()

    def _run(self, requests: range) -> None:
        while True:
            connection = http.client.HTTPSConnection(*self._address, timeout=45, context=self._trust)
            try:
                with closing(connection):
                    for _ in range(random.choice(requests)):
                        connection.request("GET", "/")
                        self.answers[connection.getresponse().read().decode()] += 1
                        time.sleep(random.uniform(0.3, 0.7))
            except (OSError, http.client.HTTPException):
                self.answers["reconnects"] += 1
                time.sleep(0.3)


class DemoService:
    def __init__(self, flags: list[str], state: Path) -> None:
        self._state_flag = f"--state-dir={state}"
        self._command = [*_LBSERVICE, "run", "--take-over", *flags, self._state_flag]
        self._launched: list[subprocess.Popen[bytes]] = []
        self.process = self._launch()

    def restart(self) -> None:
        old, self.process = self.process, self._launch()
        while old.poll() is None:
            if self.process.poll() is not None:
                self.process = old
                raise Unreachable("the new process did not take over; see its messages above")
            time.sleep(0.05)
        say(f"restart: process {self.process.pid} has replaced process {old.pid}")

    def run_command(self, words: list[str]) -> None:
        """Runs ``lbservice WORDS`` against this service. The command prints its own answer or error."""
        subprocess.run([*_LBSERVICE, *words, self._state_flag], stdin=subprocess.DEVNULL)

    def close(self) -> None:
        # Two, if the demo ends in the middle of a restart.
        for process in self._launched:
            process.terminate()
            process.wait()

    def _launch(self) -> subprocess.Popen[bytes]:
        self._launched.append(
            subprocess.Popen(self._command, stdin=subprocess.DEVNULL, start_new_session=True)
        )
        return self._launched[-1]


def _usual_or_free_port(address: Address) -> str:
    with suppress(OSError), socket.create_server(address):
        return str(address)
    return f"{address.host}:0"


def _wait_for_service(service: subprocess.Popen[bytes], state: Path) -> tuple[Client, Address]:
    deadline = time.monotonic() + _START_TIMEOUT
    while service.poll() is None and time.monotonic() < deadline:
        if (state / "admin.json").exists():
            client = Client(None, str(state), None, None)
            pool = client.call("GET", "/api/pools/api")
            if pool["status"] == "ok":
                return client, parse_address(pool["listen"][0])
        time.sleep(0.1)
    raise Unreachable("the service did not start; see its messages above")


def _arguments_in(line: str, servers: dict[str, ToyServer]) -> list[str]:
    """The words after the command. If the first is one of the demo's servers, its address takes its place."""
    try:
        words = shlex.split(line)[1:]
    except ValueError as error:
        raise BadInput(str(error)) from None
    if words and (server := servers.get(words[0].lower())):
        words[0] = str(server.address)
    return words


def _obey_commands(
    servers: dict[str, ToyServer], service: DemoService, client: Client, clients: DemoClients
) -> None:
    for line in sys.stdin:
        verb, *names = line.lower().split() or ["status"]
        names = ["1", "2", "3"] if names == ["all"] else names
        try:
            if verb in ("quit", "exit", "q"):
                return
            if verb == "status":
                show_pools(client.call("GET", "/api/pools")["pools"])
                say("  Clients so far: " + ", ".join(f"{k}: {n}" for k, n in sorted(clients.answers.items())))
            elif verb == "restart" and not names:
                service.restart()
                say(f"The dashboard needs a new login: {client.call('POST', '/api/login-link')['url']}")
            elif verb == "login":
                say(client.call("POST", "/api/login-link")["url"])
            elif verb in _REAL_COMMANDS:
                service.run_command([verb, *_arguments_in(line, servers)])
            elif verb in _FAULTS and names and set(names) <= set(servers):
                for name in names:
                    _FAULTS[verb](servers[name])
                    say(f"{verb}: {servers[name].name} ({servers[name].address})")
            else:
                print(_HELP, flush=True)
        except (UserError, OSError) as error:
            say(f"That did not work: {error}")
    # With no terminal there is still the dashboard.
    while True:
        signal.pause()


def demo(arguments: Namespace) -> int:
    authority = trustme.CA()
    serving, trust = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    authority.configure_trust(trust)
    servers = {
        name: ToyServer(f"server {name}" if name.isdigit() else name, serving)
        for name in ("1", "2", "3", "default")
    }
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    # A signal that comes just before the wait for input, or to another thread, is handled only once it wakes.
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, _WAKE_EVERY, _WAKE_EVERY)
    # At exit Python restores the default, under which an alarm kills.
    atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)

    with tempfile.TemporaryDirectory(prefix="lbservice-demo-") as folder:
        ca, state = Path(folder, "ca.crt"), Path(folder, "state")
        authority.cert_pem.write_to_path(ca)
        flags = [f"--server={servers[name].address}" for name in "123"]
        flags += [f"--default={servers['default'].address}", f"--ca={ca}"]
        flags += [
            f"--listen={_usual_or_free_port(DEFAULT_LISTEN)}",
            f"--admin={_usual_or_free_port(DEFAULT_ADMIN)}",
        ]
        with closing(DemoService(flags, state)) as service, suppress(KeyboardInterrupt):
            client, listen = _wait_for_service(service.process, state)
            clients = DemoClients(listen, trust)
            print()
            for server in servers.values():
                say(f"{server.name} is {server.address}")
            link = client.call("POST", "/api/login-link")["url"]
            say(f"Open the dashboard (this link logs in, once): {link}")
            print(f"\n{_HELP}\n", flush=True)
            _obey_commands(servers, service, client, clients)
    return Exit.DONE
