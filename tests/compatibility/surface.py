"""What outside programs can rely on, as seen from outside the running service and its commands.

``python -m tests.compatibility.surface`` observes the latest release, as root, and writes released.json.
"""

import http.client
import json
import re
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from tests.compatibility.described import described
from tests.compatibility.documents import fields_of, metrics_of
from tests.compatibility.in_a_cluster import observe_in_a_cluster
from tests.compatibility.trouble import observe_trouble
from tests.support.kubeconfigs import write_kubeconfig
from tests.support.pki import Pki
from tests.support.released import COMMITS, unpack_release
from tests.support.servers import Client, FakeServer, free_address
from tests.support.service import QUICK, Service, command, toml

FIXTURE = Path(__file__).with_name("released.json")
_SETTINGS = sorted(FIXTURE.parent.glob("*.toml"))
_POOL, _SERVER = "/api/pools/{pool}", "/api/pools/{pool}/servers/{address}"
_GONE = "127.0.0.1:2"
_LOG_BEGINNINGS = (
    r"Running load balancer api \S+ -> \[",
    r"Adding server to load balancer api: \S+",
    r"Removing server from load balancer api: \S+",
    r"Updated load balancer api server addresses -> \[",
    r"Server \S+@UNCHECKED->RECOVERING from successful health check",
    r"Closing 1 connections? to load balancer server \S+@",
)


def _first_streamed_event(service):
    with closing(http.client.HTTPConnection(*service.admin, timeout=20)) as connection:
        connection.request("GET", "/api/events", headers={"Last-Event-ID": "1"})
        events = (json.loads(line[5:]) for line in connection.getresponse() if line.startswith(b"data:"))
        return next(event for event in events if event["kind"] == "transition")


def _observe_service(folder, pki, env, cleanup):
    a, b, c = servers = [FakeServer(name, pki.serving(), None) for name in "abc"]
    for server in servers:
        cleanup.callback(server.stop)
    (folder / "list").write_text(f"{c}\n{_GONE}\n")
    check = {"ca": pki.ca, "cert": pki.issue("client"), **QUICK}
    service = Service(folder / "service", {"servers": servers, "check": check}, log={"format": "json"})
    # A pool that asks for a tcp check has a warning, so the shape of warnings is seen too.
    found = {"listen": "127.0.0.1:0", "discovery": {"path": folder / "list"}, "check": {"type": "tcp"}}
    service.settings["pools"]["found"] = found
    monitor = service.settings["monitor"] = {"listen": free_address()}
    cleanup.callback(service.stop)
    service.start(env=env).wait_good(*servers).wait_good(c, pool="found")
    seen = defaultdict(set)

    def call(method, route, body=None, kind=None, pool="api", address=a):
        answer = service.post(route.format(pool=pool, address=address), body, method)
        seen["routes"].add(f"{method} {route} {answer.status} {answer.headers.get_content_type()}")
        if kind:
            seen["fields"].update(fields_of(answer.json, kind))
        return answer

    call("POST", f"{_SERVER}/failback", {"over": 0}, "failback")
    client = Client(service.listen, pki.trusting())
    cleanup.callback(client.close)
    client.ask()
    call("POST", f"{_SERVER}/drain/preview", {"timeout": 1}, "preview")
    call("POST", f"{_POOL}/list/preview", {"servers": [b]}, "preview")
    call("POST", f"{_POOL}/default/preview", {"address": c}, "preview")
    for route in (f"{_SERVER}/failback/preview", f"{_POOL}/failback/preview", "/api/reload/preview"):
        call("POST", route)
    call("POST", f"{_SERVER}/drain", {"timeout": 0, "over": 0, "reason": "test", "force": True}, "drain")
    service.wait(lambda: service.closings(a))
    service.wait(lambda: service.pool("found")["last_incident"], f"{_GONE} to fail")
    call("GET", "/api/pools", kind="pools")
    call("GET", _POOL, kind="pool")
    call("GET", f"{_POOL}/history?since=1h&until=0s", kind="pool history")
    call("GET", f"{_POOL}/incidents", kind="incidents")
    call("GET", _SERVER, kind="server")
    call("GET", f"{_SERVER}/history?limit=1000&before=&kind=", kind="history")
    seen["fields"].update(fields_of(_first_streamed_event(service), "stream"))
    seen["metrics"].update(metrics_of(call("GET", "/metrics").text))
    call("POST", f"{_SERVER}/undrain/preview", kind="preview")
    call("POST", f"{_SERVER}/undrain", kind="undrain")
    call("POST", f"{_POOL}/failback", {"over": "1s"}, "pool failback")
    call("PUT", f"{_POOL}/servers", {"servers": [a, b]}, "set servers")
    call("PUT", f"{_POOL}/default", {"address": c}, "set default")
    call("POST", "/api/login-link", kind="login")
    call("POST", "/api/reload", kind="reload")
    call("POST", f"{_SERVER}/forget")
    (folder / "list").write_text(f"{c}\n")
    service.wait(lambda: service.server(_GONE, "found")["missing"])
    call("POST", f"{_SERVER}/forget/preview", kind="preview", pool="found", address=_GONE)
    call("POST", f"{_SERVER}/forget", kind="forget", pool="found", address=_GONE)
    call("GET", "/api/pools/unknown", kind="error")
    for route in ("/healthz", "/readyz", "/api/settings", "/", "/login", _POOL[4:], _SERVER[4:]):
        call("GET", route)
    for route in ("/healthz", "/readyz", "/metrics"):
        with closing(http.client.HTTPConnection(*monitor["listen"], timeout=20)) as connection:
            connection.request("GET", route)
            seen["routes"].add(f"monitor GET {route} {connection.getresponse().status}")
    description = call("GET", "/api/openapi.json").json
    seen["described"] = described(description)
    for route, methods in description["paths"].items():
        seen["routes"].update(f"described {name} {route}" for name in methods if name != "parameters")

    service.set_servers(a, b, "127.0.0.1:1")
    for case, words in {
        "status": ["status", "--json"],
        "report": ["report", "--output", "report.json", "--json"],
        "history command": ["history", "--pool", "api", "--json"],
        "dry run": ["drain", b, "--pool", "api", "--force", "--dry-run", "--json"],
        "failed check": ["status", "--check"],
        "wait ran out": ["undrain", "127.0.0.1:1", "--wait", "--wait-timeout", "0"],
        "unknown pool": ["status", "--pool", "unknown"],
        "bad usage": ["drain"],
        "unreachable": ["status", "--admin", "127.0.0.1:1"],
    }.items():
        done = service.command(*words, **env)
        seen["exit codes"].add(f"{case}: {done.returncode}")
        if "--json" in words:
            seen["fields"].update(fields_of(json.loads(done.stdout), case))
    examined = {"listen": "127.0.0.1:0", "servers": [a, "127.0.0.1:1"], "check": check}
    (folder / "one.toml").write_text(toml({"pools": {"api": examined}}))
    for name in ("check-config", "doctor"):
        done = command(folder, name, "one.toml", "--json", **env)
        seen["exit codes"].add(f"{name}: {done.returncode}")
        seen["fields"].update(fields_of(json.loads(done.stdout), name))
    service.stop()
    lines = [json.loads(line) for line in service.log.splitlines()]
    seen["fields"].update(fields_of(lines, "log"))
    seen["log"] = {start for start in _LOG_BEGINNINGS for line in lines if re.match(start, line["message"])}
    return seen


def _observe_commands(folder, env):
    def help_of(*words):
        return command(folder, *words, "--help", **env).stdout

    names = re.findall(r"^    ([a-z][a-z-]+)(?:  |$)", help_of(), re.MULTILINE)
    with ThreadPoolExecutor(2) as threads:
        helps = dict(zip(names, threads.map(help_of, names), strict=True))
    flags = {
        f"{name} {flag}"
        for name, text in helps.items()
        for flag in re.findall(r"^ +(?:-\w[^,\n]*, )?(--[a-z][a-z-]*)", text, re.MULTILINE)
    }
    return {"commands": set(names), "flags": flags}


def _observe_settings(folder, pki, env):
    """An unknown key is refused, so each key of a file that is accepted is still a setting."""
    pem = pki.issue("localhost")
    (folder / "ca.crt").write_bytes(pki.ca.read_bytes())
    (folder / "both.pem").write_bytes(pem.read_bytes())
    for name in ("token", "read-token"):
        (folder / name).write_text(name)
    (folder / "list").write_text("127.0.0.1:6443\n")
    write_kubeconfig(folder / "kubeconfig", "127.0.0.1:6443", pki.ca, pem)
    keys, refusals = set(), set()
    for file in _SETTINGS:
        (folder / "all.toml").write_text(file.read_text())
        done = command(folder, "check-config", "all.toml", **env)
        if done.returncode:
            refusals.add(done.stderr)
        else:
            keys.update(re.findall(r"^([\w.]+) =", file.read_text(), re.MULTILINE))
    return {"settings": keys, "refusals of settings": refusals}


def observe(folder, env):
    pki = Pki(folder / "pki")
    with ExitStack() as cleanup:
        seen = _observe_service(folder, pki, env, cleanup)
        seen["log"] |= observe_trouble(folder, pki, env, cleanup)
    return {**seen, **_observe_commands(folder, env), **_observe_settings(folder, pki, env)}


def record(scratch):
    env = unpack_release(scratch / "release", list(COMMITS)[-1])
    surface = {}
    for part, observer in {"alone": observe, "in a cluster": observe_in_a_cluster}.items():
        seen = observer(Path(tempfile.mkdtemp(dir=scratch)), env)
        surface[part] = {kind: sorted(items) for kind, items in sorted(seen.items()) if items}
    FIXTURE.write_text(json.dumps(surface, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch))
