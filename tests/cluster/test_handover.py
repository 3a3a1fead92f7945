"""An upgrade from one installed wheel to another, under a real ``kubectl get --watch``."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support import needs
from tests.support.cluster import HOSTS
from tests.support.programs import run
from tests.support.service import BIN, environment

pytestmark = pytest.mark.cluster


@pytest.fixture
def installs(tmp_path):
    """Today's code as two releases, each in an environment of its own."""
    copy = tmp_path / "copy"
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "dropin.cache", "dist", "state", "venv")
    shutil.copytree(needs.ROOT, copy, ignore=unwanted)
    project, runners = copy / "pyproject.toml", {}
    for version in ("7.0.0", "7.1.0"):
        project.write_text(re.sub(r"(?m)^version = .*", f'version = "{version}"', project.read_text()))
        venv = tmp_path / version
        run(BIN / "uv", "venv", "--python", sys.executable, venv)
        run(BIN / "uv", "build", "--python", sys.executable, "--wheel", "--out-dir", venv, copy)
        run(BIN / "uv", "pip", "install", "--python", venv, *venv.glob("*.whl"))
        runners[version] = [venv / "bin/lbservice", "run"]
    shutil.rmtree(copy)
    return runners


# The installs come first: the cluster's network reaches no registry.
def test_a_watch_runs_on_through_an_upgrade(installs, cluster, make_service, cleanup):
    (server,) = cluster.api_servers(HOSTS[0])
    service = make_service({"servers": [server], "check": {"ca": cluster.pki.ca}})
    service.start(runner=installs["7.0.0"]).wait_good(server)
    config, output = cluster.kubeconfig("watch.conf", service.listen, cluster.admin), cluster.folder / "watch"
    words = [f"--kubeconfig={config}", f"--cache-dir={cluster.folder}/cache", "get", "namespaces", "--watch"]
    watch = subprocess.Popen(
        [needs.program("kubectl"), *words],
        stdout=cleanup.enter_context(output.open("w")),
        stderr=subprocess.STDOUT,
        env=environment(cluster.folder),
    )
    cleanup.enter_context(watch)
    cleanup.callback(watch.kill)

    def watch_sees(name):
        cluster.kubectl(server, "create", "namespace", name)
        service.wait(lambda: name in output.read_text(), f"the watch to show {name}")

    def clients():
        return run(needs.program("ss"), "-Htn", "state", "established", "dst", service.listen).stdout.split()[
            2::4
        ]

    watch_sees("before")
    connections = clients()
    # As a package manager does, before the restart.
    shutil.rmtree(cluster.folder / "7.0.0")
    service.take_over(runner=installs["7.1.0"])
    watch_sees("after")
    assert [e["detail"] for e in service.get("/api/pools/api/history?kind=handover")["events"]] == [
        "from 7.0.0 to 7.1.0"
    ]
    assert connections and clients() == connections and watch.poll() is None
