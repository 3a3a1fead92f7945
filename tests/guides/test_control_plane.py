"""The guides to work on a control plane, followed step by step."""

import os
import shutil
from functools import partial

import pytest

from lbservice.cli.toy_server import NOT_READY
from tests.guides.transcripts import IS_RECORDING, Guide
from tests.support.needs import ROOT

# A recording keeps the default times, so that the page shows them.
HURRY = "" if IS_RECORDING else "--timeout=0 --soak=1s"

# It stands for everything that the script does on a host, and fails while a file has the host's name.
SSH = """#!/bin/sh
if [ -e "$LBSERVICE_HOST" ]; then exit 1; fi
"""


def follow(page, stage):
    guide = Guide(page)
    return guide, partial(guide.run, folder=stage.folder, env=stage.env)


def test_an_upgrade_that_stops_and_goes_on(stage):
    stage.add_workers("worker1", "worker2")
    shutil.copy(ROOT / "deploy/examples/kubeadm-upgrade.sh", stage.folder)
    ssh, broken = stage.folder / "ssh", stage.folder / stage.servers[1].address.host
    ssh.write_text(SSH)
    ssh.chmod(0o755)
    stage.env["PATH"] = f"{stage.folder}{os.pathsep}{stage.env['PATH']}"
    guide, run = follow("upgrade.md", stage)

    run("lbservice status --fleet --check")
    run("lbservice roll")
    broken.touch()
    run("lbservice roll", flags=HURRY, code=1)
    run("lbservice status --fleet")
    broken.unlink()
    run("lbservice roll", flags=HURRY)
    guide.ends()


def test_a_failed_etcd_member(stage):
    stage.add_workers("worker1", "worker2")
    guide, run = follow("etcd-member.md", stage)
    server = stage.servers.pop()
    stage.etcd[server].stop()
    server.readiness = NOT_READY
    stage.wait_reports(lambda report: report.server(str(server)).missing)

    run("lbservice status --fleet")
    run("lbservice drain --fleet", code=1)
    run("lbservice drain --fleet")
    server.revive()
    stage.servers.append(server)
    stage.wait_reports(lambda report: report.server(str(server)).listed)
    run("lbservice undrain --fleet")
    guide.ends()


def test_a_host_is_replaced(stage):
    stage.add_workers("worker1", "worker2")
    guide, run = follow("replace-control-plane.md", stage)
    old = stage.servers[0]
    stage.add_host(4)
    stage.settle()

    run("lbservice status --fleet")
    run("lbservice drain --fleet", flags="" if IS_RECORDING else "--timeout=0")
    stage.remove_host(old)
    stage.wait_reports(lambda report: report.server(str(old)).missing)
    run("lbservice undrain --fleet")
    run("lbservice forget --fleet")
    stage.wait_reports(lambda report: report.status == "ok")
    run("lbservice status --fleet --check")
    guide.ends()


@pytest.mark.long
def test_the_fleets_commands(stage):
    stage.add_workers("worker1", "worker2", prefer=[stage.servers[0]])
    guide, run = follow("fleet.md", stage)
    for worker in stage.workers:
        stage.connect(worker.listen)
    if IS_RECORDING:
        # A report's counts can be a minute old. The comparison leaves them out.
        stage.wait_reports(lambda report: report.server(str(stage.servers[0])).connections)

    run("lbservice status --fleet")
    run("lbservice roll")
    run("lbservice drain --fleet", flags="" if IS_RECORDING else "--timeout=0")
    run("lbservice undrain --fleet")
    run("lbservice failback --fleet", flags="" if IS_RECORDING else "--over=1s")

    with stage.outage_of(stage.servers[1]):
        run("lbservice drain --fleet", code=1)
    run("lbservice history --fleet")
    run("lbservice incidents --fleet")

    with stage.without(stage.workers[1]), stage.outage_of(stage.servers[2]):
        pass
    run("lbservice incidents --fleet")
    guide.ends()
