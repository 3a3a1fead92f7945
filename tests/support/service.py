"""Runs the real process."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.servers import free_address
from tests.support.waiting import wait_for

BIN = Path(sys.executable).parent
TWISTD = [BIN / "twistd", "-n", "--pidfile=", "lbservice"]
QUICK = {"interval": 0.1, "timeout": 2}


def environment(folder, **extra):
    """Cut off from the machine's own proxy, state and service manager."""
    unwanted = ("PROXY", "STATE_DIRECTORY", "NOTIFY_SOCKET", "KUBECONFIG", "PYTHONDONTWRITEBYTECODE")
    unwanted += ("INVOCATION_ID",)
    kept = {key: value for key, value in os.environ.items() if not key.upper().endswith(unwanted)}
    return kept | {"XDG_STATE_HOME": str(folder / "xdg")} | extra


def toml(table, prefix=""):
    def value(item):
        if isinstance(item, list):
            return f"[{', '.join(map(value, item))}]"
        return json.dumps(item if isinstance(item, bool | int | float) else str(item))

    return "".join(
        toml(item, f"{prefix}{key}.") if isinstance(item, dict) else f"{prefix}{key} = {value(item)}\n"
        for key, item in table.items()
        if item is not None
    )


def command(folder, *words, timeout=60, **extra):
    """Runs ``lbservice``."""
    return subprocess.run(
        [BIN / "lbservice", *map(str, words)],
        cwd=folder,
        env=environment(folder, **extra),
        capture_output=True,
        text=True,
        timeout=timeout,
    )


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


class Service:
    """``settings`` is the file's content. Change it, then call ``reload`` or ``start``."""

    def __init__(self, folder, pool=None, **top):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.listen, self.admin = free_address(), free_address()
        self.state, self.config, self.log_file = folder / "state", folder / "lbservice.toml", folder / "log"
        self.settings = {"state_dir": "state", "stop_grace": 0, **top}
        self.settings["admin"] = {"listen": self.admin, **top.get("admin", {})}
        self.settings.setdefault("pools", {"api": {"listen": self.listen, **(pool or {})}})
        self.process = None
        self._launched = []
        self.trust = None

    def write_config(self):
        self.config.write_text(toml(self.settings))

    def launch(self, flags=None, runner=None, env=None, **options):
        self.write_config()
        runner = runner or TWISTD
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(
                [*map(str, runner), *map(str, ["--config", self.config] if flags is None else flags)],
                cwd=self.folder,
                env=environment(self.folder, **(env or {})),
                **{"stdout": log, "stderr": log, "stdin": subprocess.DEVNULL, **options},
            )
        self._launched.append(self.process)
        return self

    def launch_successor(self, **options):
        """Returns the new process. ``process`` stays the old one."""
        old = self.process
        new = self.launch(["--config", self.config, "--take-over"], **options).process
        self.process = old
        return new

    def take_over(self, **options):
        old, self.process = self.process, self.launch_successor(**options)
        self.wait(lambda: old.poll() is not None or self.process.poll(), "one of the two to exit", timeout=60)
        return self.wait_up()

    def start(self, flags=None, **options):
        return self.launch(flags, **options).wait_up()

    def wait_up(self):
        self.wait(self._is_up, "the admin site", timeout=40)
        return self

    def _is_up(self):
        assert not self.process.poll(), f"it exited:\n{self.log}"
        with suppress(OSError):
            return self.request("GET", "/healthz").status == 200

    def stop(self, how=signal.SIGTERM):
        while self._launched:
            if (other := self._launched.pop()) is not self.process:
                other.kill()
                other.wait()
        if self.process is not None and self.process.poll() is None:
            self.process.send_signal(how)
            self.process.send_signal(signal.SIGCONT)
            try:
                self.process.wait(20)
            finally:
                self.process.kill()

    def restart(self, how=signal.SIGTERM):
        self.stop(how)
        return self.start()

    def reload(self):
        self.write_config()
        return self.post("/api/reload")

    @property
    def log(self):
        return self.log_file.read_text() if self.log_file.exists() else ""

    @property
    def token(self):
        return (self.state / "admin-token").read_text().strip()

    def wait(self, condition, what=None, **options):
        return wait_for(condition, what, explain=lambda: self.log[-6000:], **options)

    def wait_log(self, text):
        self.wait(lambda: text in self.log, f"the log to say {text!r}")

    def request(self, method, path, body=None, token=None, headers=None):
        headers = {**({"Authorization": f"Bearer {token}"} if token else {}), **(headers or {})}
        if not isinstance(body, bytes | str | None):
            body = json.dumps(body, default=str)
        if self.trust:
            connection = http.client.HTTPSConnection(*self.admin, timeout=20, context=self.trust)
        else:
            connection = http.client.HTTPConnection(*self.admin, timeout=20)
        with closing(connection):
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read().decode())

    def get(self, path):
        answer = self.request("GET", path)
        assert answer.status == 200, answer.text
        return answer.json

    def post(self, path, body=None, method="POST"):
        return self.request(method, path, body, self.token)

    def act(self, server, action, **body):
        return self.post(f"/api/pools/api/servers/{server}/{action}", body or None)

    def set_servers(self, *servers):
        answer = self.post("/api/pools/api/servers", {"servers": list(map(str, servers))}, "PUT")
        assert answer.status == 200, answer.text

    def command(self, *words, **options):
        return command(self.folder, *words, "--state-dir", self.state, **options)

    def pool(self, name="api"):
        return self.get(f"/api/pools/{name}")

    def servers(self, pool="api"):
        return {server["address"]: server for server in self.pool(pool)["servers"]}

    def server(self, server, pool="api"):
        return self.servers(pool).get(str(server), {})

    def history(self, server, kind="", pool="api"):
        return self.get(f"/api/pools/{pool}/servers/{server}/history?limit=1000&kind={kind}")["events"]

    def closings(self, server):
        return [(event["reason"], event["count"]) for event in self.history(server, "closed")]

    def wait_good(self, *servers, pool="api", **options):
        self.wait(
            lambda: all(self.server(s, pool).get("good") for s in servers), "servers to be good", **options
        )
        return self

    def wait_state(self, server, state, **options):
        self.wait(lambda: self.server(server).get("state") == state, f"{server} to be {state}", **options)

    def wait_listed(self, *servers, **options):
        def listed():
            return {address for address, server in self.servers().items() if server["listed"]}

        self.wait(
            lambda: listed() == set(map(str, servers)), f"the list {list(map(str, servers))}", **options
        )

    def wait_warning(self, text):
        def warnings():
            pool = self.pool()
            return [*pool["warnings"], *(w for server in pool["servers"] for w in server["warnings"])]

        self.wait(lambda: any(text in warning for warning in warnings()), f"a warning with {text!r}")

    def wait_checks(self, server, count):
        """Until that many more checks have ended."""
        seen = set()

        def enough():
            seen.add((self.server(server)["last_check"] or {}).get("time"))
            return len(seen) > count

        self.wait(enough, f"{count} more checks of {server}", timeout=60)

    def connect(self, timeout=15):
        return socket.create_connection(self.listen, timeout)

    @property
    def processes_running(self):
        return sum(process.poll() is None for process in self._launched)

    def descriptors(self):
        return len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))


def memory_kib(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0])
