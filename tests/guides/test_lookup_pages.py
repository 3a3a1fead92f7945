"""The examples in the pages on one node's API, commands, history and monitoring."""

import os
from pathlib import Path

import pytest

from lbservice.base.address import Address
from tests.guides.transcripts import IS_RECORDING, Guide
from tests.support import needs
from tests.support.service import BIN, QUICK, environment


@pytest.fixture
def servers(network, make_server, pki):
    """Two listed servers, and then the default. With a third, a hash would choose where clients move to."""
    hosts = [f"10.99.0.{number}" for number in (11, 12, 10)]
    for host in hosts:
        network.add_host(host)
    tls = pki.serving(pki.issue(*hosts, "127.0.0.1"))
    return [make_server(tls=tls, address=Address(host, 6443)) for host in hosts]


@pytest.fixture
def service(servers, make_service, hold, pki):
    """It has the usual ports and state folder, and three clients on its first server."""
    *listed, default = servers
    service = make_service(monitor={"listen": "127.0.0.1:9181"})
    service.listen, service.admin = Address("127.0.0.1", 7445), Address("127.0.0.1", 9180)
    service.state = service.folder / "xdg/lbservice"
    del service.settings["state_dir"], service.settings["admin"]
    # A recording keeps the default times, so that the pages show them.
    check = {"ca": pki.ca} | ({} if IS_RECORDING else QUICK)
    service.settings["pools"]["api"] = {"servers": listed, "default": default, "check": check}
    service.start(runner=[BIN / "lbservice", "run"]).wait_good(*listed)
    assert service.act(listed[0], "failback").status == 200
    hold(service, 3)
    service.wait_checks(default, 1)
    return service


def follow(page, service):
    guide, env = Guide(page), environment(service.folder, TOKEN=service.token, SUDO_USER="admin")
    guide.names[str(service.folder / "xdg")] = "/var/lib"
    guide.names[str(service.folder)] = "/etc/lbservice"

    def run(beginning, code=0):
        if beginning == "curl":
            needs.program("curl")
        guide.run(beginning, service.folder, env, code=code)

    return guide, run


def hang_and_revive(server, service):
    server.hang()
    service.wait(lambda: service.closings(server), "its connections to be closed")
    server.revive()
    service.wait_good(server)


def test_the_api(service, servers):
    guide, run = follow("api.md", service)
    this_process = f"{Path('/proc/self/comm').read_text().strip()} (pid {os.getpid()})"
    guide.names[this_process] = "kubelet (pid 812)"
    for _ in ("a reading", "a drain", "a change with no token"):
        run("curl")
    service.act(servers[1], "undrain")
    run("curl")
    run("lbservice connections")
    guide.ends()


def test_the_commands(service, servers):
    guide, run = follow("commands.md", service)
    run("lbservice status")
    run("lbservice drain")
    hang_and_revive(servers[0], service)
    run("lbservice totals")
    run("lbservice check-config")
    servers[1].stop()
    run("lbservice doctor", code=1)
    run("lbservice drain", code=1)
    guide.ends()


def test_the_history(service, servers):
    guide, run = follow("history.md", service)
    hang_and_revive(servers[0], service)
    run("lbservice incidents")
    run("lbservice history")
    run("lbservice history --kind")
    guide.ends()


def test_the_metrics_and_the_log(service, servers):
    guide, run = follow("monitoring.md", service)
    run("curl")
    hang_and_revive(servers[0], service)
    service.set_servers(servers[1])
    service.wait_log("Updated load balancer")
    guide.command("lbservice run --config")
    guide.shows(service.log)
    guide.ends()
