"""deploy/examples/patroni.toml, before a real PostgreSQL primary and replica that Patroni manages."""

import http.client
import json
import re
import shutil
import signal
import subprocess
import tempfile
import tomllib
from contextlib import closing, suppress
from pathlib import Path

import pytest

from lbservice.base.address import Address
from lbservice.config.load import SettingsLoader
from tests.support import needs
from tests.support.cluster import HOSTS, STARTUP, Daemon
from tests.support.servers import Repeating
from tests.support.service import command
from tests.support.waiting import wait_for

EXAMPLE = needs.ROOT / "deploy/examples/patroni.toml"


def test_the_table_for_haproxys_users_leads_to_the_example(tmp_path):
    page = (needs.ROOT / "docs/migrating.md").read_text()
    haproxy = re.search(r"(?s)```haproxy\n(.*?)```", page)[1]
    lines = ["[pools.postgres]", f"servers = {json.dumps(re.findall(r'[0-9.]+:5432', haproxy))}"]
    for theirs, ours in re.findall(r"(?m)^\| (`.*?) \| (.*) \|$", page):
        if any(re.search(rf" {re.escape(words)}\s", haproxy) for words in re.findall("`(.*?)`", theirs)):
            lines += re.findall(r"`([\w.]+ = .*?)`", ours)
    (file := tmp_path / "followed.toml").write_text("\n".join(lines))
    assert SettingsLoader(file, tmp_path).load().pools == SettingsLoader(EXAMPLE, tmp_path).load().pools


class Member(Daemon):
    """Patroni and its PostgreSQL, which refuses to run as root."""

    def __init__(self, folder, host, etcd):
        programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
        if programs is None:
            pytest.skip("needs Debian's postgresql")
        self.host, self.file = host, folder / f"{host}.json"
        access = ["host all all 0.0.0.0/0 trust", "host replication all 0.0.0.0/0 trust"]
        self.settings = {
            "scope": "test",
            "name": host,
            "restapi": {"listen": f"{host}:8008", "connect_address": f"{host}:8008"},
            "etcd3": {"host": str(etcd)},
            "bootstrap": {"dcs": {"loop_wait": 1}, "initdb": ["no-sync"]},
            "watchdog": {"mode": "off"},
            "postgresql": {
                "listen": f"{host}:5432",
                "connect_address": f"{host}:5432",
                "bin_dir": str(programs),
                "data_dir": str(folder / host),
                "pgpass": str(folder / f"{host}.pgpass"),
                "pg_hba": access,
                "basebackup": [{"checkpoint": "fast"}, "no-sync"],
                "authentication": {role: {"username": "postgres"} for role in ("superuser", "replication")},
                "parameters": {"unix_socket_directories": "", "fsync": "off"},
            },
        }
        self.write_settings()
        as_postgres = [needs.program("setpriv"), "--reuid=postgres", "--regid=postgres", "--clear-groups"]
        words = [
            *as_postgres,
            "env",
            f"--chdir={folder}",
            f"HOME={folder}",
            needs.program("patroni"),
            self.file,
        ]
        super().__init__(words, folder / f"{host}.log", Address(host, 5432))

    def write_settings(self):
        self.file.write_text(json.dumps(self.settings))

    def may_lead(self, may):
        self.settings["tags"] = {"nofailover": not may}
        self.write_settings()
        self.process.send_signal(signal.SIGHUP)
        self.wait(lambda: ("nofailover" in self.ask("GET", "/patroni")[1]) is not may)

    def ask(self, method, path, body=None):
        with suppress(OSError), closing(http.client.HTTPConnection(self.host, 8008, timeout=60)) as api:
            api.request(method, path, body and json.dumps(body))
            answer = api.getresponse()
            return answer.status, answer.read().decode()
        return None, ""

    def wait(self, condition):
        wait_for(condition, timeout=STARTUP, explain=lambda: self.log.read_text()[-3000:])

    def wait_to_be(self, role):
        self.wait(lambda: self.ask("GET", f"/{role}")[0] == 200)


@pytest.fixture
def members(network, cleanup, tmp_path):
    """The primary, and its replica."""
    needs.root("to run PostgreSQL as its own user")
    # That user cannot enter pytest's folders.
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    url = "http://127.0.0.1:2379"
    words = [needs.program("etcd"), f"--data-dir={tmp_path}/etcd"]
    words += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
    etcd = Daemon(words, tmp_path / "etcd.log", Address("127.0.0.1", 2379))
    pair = [Member(folder, host, etcd) for host in HOSTS[:2]]
    shutil.chown(folder, "postgres")
    cleanup.callback(etcd.start().stop)
    for member, role in zip(pair, ("primary", "replica"), strict=True):
        network.add_host(member.host)
        # On SIGTERM, Patroni stops its PostgreSQL too.
        cleanup.callback(member.start().stop, signal.SIGTERM)
        member.wait_to_be(role)
    return pair


@pytest.mark.cluster
def test_no_client_reaches_a_replica_in_a_switchover_or_with_no_leader(members, make_service):
    first, second = members
    pool = tomllib.loads(EXAMPLE.read_text())["pools"]["postgres"] | {"servers": members}
    service = make_service(pool).start().wait_good(first)

    def query():
        """Which server answered and whether it is a replica, or nothing if the client was turned away."""
        sql = "select host(inet_server_addr()), pg_is_in_recovery()"
        words = [needs.program("psql"), "-XAt", "-h", "127.0.0.1", "-p", "5000", "-U", "postgres", "-c", sql]
        return subprocess.run(words, capture_output=True, text=True, timeout=60).stdout.strip()

    def wait_until_ok():
        service.wait(lambda: service.pool()["status"] == "ok", timeout=60)

    def incidents():
        return service.get("/api/pools/api/incidents")["incidents"]

    with Repeating(query, pause=0.2) as clients:

        def wait_for_clients_to_meet(answer, count=1):
            since = len(clients.results)
            service.wait(lambda: clients.results[since:].count(answer) >= count, timeout=60)

        wait_for_clients_to_meet(f"{first.host}|f")
        wait_until_ok()
        assert incidents() == []
        assert command(service.folder, "doctor").returncode == 0

        status, said = first.ask("POST", "/switchover", {"leader": first.host, "candidate": second.host})
        assert status == 200, said
        wait_for_clients_to_meet(f"{second.host}|f")
        first.wait_to_be("replica")
        wait_until_ok()
        assert all(incident["ended"] for incident in incidents())

        first.may_lead(False)
        second.stop(signal.SIGTERM)
        service.wait(lambda: service.pool()["status"] == "down")
        wait_for_clients_to_meet("", count=5)
        assert first.ask("GET", "/replica")[0] == 200

        first.may_lead(True)
        wait_for_clients_to_meet(f"{first.host}|f")
        assert service.pool()["status"] == "degraded"
    assert clients.errors == []
    assert set(clients.results) == {f"{first.host}|f", f"{second.host}|f", ""}
