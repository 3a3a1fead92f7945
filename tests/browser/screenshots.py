"""Stages healthy, degraded, fallback and large pools, and takes their pictures.

``python -m tests.browser.screenshots FOLDER`` saves the README's picture; ``--all`` saves every scene.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

from lbservice.base.address import Address
from tests.store.rig import DAY, flap
from tests.support import needs
from tests.support.namespace import private_network
from tests.support.pki import Pki
from tests.support.servers import Client, FakeServer
from tests.support.service import BIN, Service

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
]


@contextmanager
def chromium():
    path = needs.program("chromium", "chromium-browser", "google-chrome")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=_QUIET) as browser,
    ):
        yield browser


def stage(stack, folder, network, browser, save):
    hosts = [network.add_host(f"10.0.0.{n}") for n in range(1, 60)]
    pki = Pki(folder / "pki")
    tls = pki.serving(pki.issue("127.0.0.1", *hosts))
    servers = [FakeServer(host, tls, Address(host, 6443)) for host in hosts]
    for server in servers:
        stack.callback(server.stop)
    (a, b, c), default = servers[:3], servers[8]
    pool = {"servers": [a, b, c], "default": default, "check": {"ca": pki.ca}, "listen": "127.0.0.1:7445"}
    service = Service(folder / "service", pool)
    stack.callback(service.stop)
    named = ["unshare", "--uts", "sh", "-c", 'hostname worker-7 && exec "$@"', "sh", BIN / "lbservice", "run"]
    service.start(runner=named).wait_good(a, b, c).act(a, "failback")
    link, page = service.post("/api/login-link").json["url"], browser.new_page()
    page.goto(link)

    def connect(count, checks):
        for _ in range(count):
            client = Client(("127.0.0.1", 7445), pki.trusting())
            stack.callback(client.close)
            client.ask()
        service.wait_checks(c, checks)

    def shoot(name, path="/", width=1200, scheme="light"):
        page.set_viewport_size({"width": width, "height": 400})
        page.emulate_media(color_scheme=scheme)
        page.goto(f"http://{service.admin}{path}")
        save(name, page)

    connect(14, 40)
    shoot("healthy")
    a.hang()
    connect(3, 0)
    service.wait(lambda: service.closings(a))
    connect(14, 20)
    a.stop()
    connect(0, 5)
    idle = b if service.server(c)["connections"] else c
    shoot("confirm", f"/pools/api/servers/{idle}/drain")
    service.act(idle, "drain", reason="kernel upgrade")
    connect(0, 10)
    shoot("dashboard")
    shoot("phone", width=390, scheme="dark")
    a.revive()
    service.wait_good(a)
    connect(0, 5)
    shoot("pool", "/pools/api")
    shoot("pool-phone", "/pools/api", width=390, scheme="dark")
    shoot("drained", f"/pools/api/servers/{idle}", scheme="dark")
    shoot("drain-again", f"/pools/api/servers/{idle}/drain", width=390, scheme="dark")
    shoot("server", f"/pools/api/servers/{a}")
    shoot("server-phone", f"/pools/api/servers/{a}", width=390)
    for server in (a, b, c):
        server.stop()
    connect(5, 4)
    shoot("fallback", scheme="dark")
    service.set_servers(a, *servers[9:58])
    service.wait_good(servers[57])
    shoot("fifty")
    service.stop()
    for file in service.state.glob("lbservice.db*"):
        file.unlink()
    flap(service.state / "lbservice.db", [a, b], 20_000, time.time() - DAY, 3 * DAY)
    service.start(runner=named).wait_state(a, "FAILED")
    shoot("week", "/pools/api?range=7d", scheme="dark")
    shoot("login", "/login", width=390)
    shoot("error", "/pools/none", width=390)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--all", action="store_true")
    arguments = parser.parse_args()

    def save(name, page):
        if arguments.all or name == "dashboard":
            page.screenshot(path=arguments.folder / f"{name}.png", full_page=True)

    with private_network() as network, tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        stage(stack, Path(folder), network, stack.enter_context(chromium()), save)


if __name__ == "__main__":
    main()
