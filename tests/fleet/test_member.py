"""The real process and the real commands, against an API server that is easy to steer."""

import json
import re
import subprocess
import sys

import pytest

from lbservice.fleet.orders import FAILBACK, REPORTING, STAMP
from tests.support.fleet_api import FleetApi
from tests.support.kubeconfigs import write_kubeconfig
from tests.support.servers import Repeating
from tests.support.service import QUICK, command


@pytest.fixture
def api(make_server):
    return make_server("api", kind=FleetApi)


@pytest.fixture
def credentials(api, pki, tmp_path):
    return lambda token: write_kubeconfig(tmp_path / "kubeconfig", api, pki.ca, token=token)


@pytest.fixture
def scene(api, credentials, make_server, make_service):
    other = make_server("other")
    # Left alone it would answer anything with 200, and be taken for an API server.
    other.routes |= dict.fromkeys(api.routes, (503, ""))
    pool = {"servers": [api, other], "discovery": "none", "fleet": True, "check": QUICK}
    return make_service({"kubeconfig": credentials("first"), **pool}), other


def test_a_spoilt_entry_keeps_its_meaning_through_new_credentials_and_a_restart(api, scene, credentials):
    service, other = scene

    def spoil(stamp):
        api.order({"one": f'{{"server": oops {stamp}'}, {STAMP: str(stamp)})
        service.wait(lambda: api.report and api.report.heard == stamp)
        assert service.server(other)["drain"]["fleet"]

    api.order({"one": str(other)})
    service.start().wait(lambda: service.server(other)["drain"])
    api.order({"one": "{"})
    service.wait_warning("not understood")
    credentials("second")
    service.wait(
        lambda: any("second" in r[1]["Authorization"] for r in api.seen("/api/v1/namespaces/kube-s"))
    )
    spoil(1)
    service.restart()
    spoil(2)
    api.order({})
    service.wait_good(other)


def test_a_busy_connection_is_left_open_only_while_every_holder_allows_it(api, scene, hold):
    service, other = scene
    service.start().wait_good(api, other).act(other, "failback")
    (client,) = hold(service)
    entry = {"server": str(other), "timeout": 0}

    def answer_to(stamp, entries):
        api.order({key: json.dumps(value) for key, value in entries.items()}, {STAMP: str(stamp)})
        service.wait(lambda: api.report and api.report.heard == stamp and seen().fleet_drain == "done")
        return seen().connections, seen().left_busy

    def seen():
        return api.report.server(str(other))

    # A request that never ends.
    client.sock.sendall(b"GET / HTTP/1.1\r\n")
    with Repeating(lambda: client.sock.sendall(b"A: b\r\n"), pause=1):
        rolls = {"roll": entry | {"leave_busy": True}}
        assert answer_to(1, rolls) == (1, 1) and not client.is_closed
        assert answer_to(2, rolls | {"ana": entry}) == (0, 0)


def test_a_failback_is_obeyed_once_and_not_by_a_node_that_is_newer(api, scene, hold):
    service, other = scene

    def order(stamp):
        api.order(
            {}, {STAMP: str(stamp), FAILBACK: json.dumps({"stamp": stamp, "server": str(other), "by": "ana"})}
        )

    def answered(stamp):
        service.wait(
            lambda: api.report and api.report.failback.stamp == stamp and api.report.failback.step == "done"
        )
        return [event["actor"] for event in service.history(other, "failback")]

    order(1)
    service.start().wait_good(api, other).act(api, "failback")
    (client,) = hold(service)
    assert answered(1) == [] and not client.is_closed
    order(2)
    assert answered(2) == ["fleet (ana)"] and client.is_closed
    service.stop()
    api.report = None
    service.start()
    assert answered(2) == ["fleet (ana)"]

    # The ConfigMap is put back to an older copy, and then to the newer one.
    service.wait_good(api, other).act(api, "failback")
    (client,) = hold(service)
    for stamp in (1, 2):
        order(stamp)
        assert answered(stamp) == ["fleet (ana)"] and not client.is_closed


def test_a_node_that_starts_during_a_drain_leaves_the_server_as_soon_as_another_is_good(api, scene, hold):
    service, other = scene
    ready, other.readiness = other.readiness, (500, "not yet")
    api.order({"one": json.dumps({"server": str(api), "timeout": "1h"})})
    service.start().wait(lambda: api.report and api.report.server(str(api)).fleet_drain == "set aside")
    (client,) = hold(service)
    other.readiness = ready
    service.wait(lambda: client.is_closed, timeout=20)


def test_a_take_over_does_not_cut_a_drain_short(api, scene, hold):
    service, other = scene
    service.start().wait_good(api, other).act(other, "failback")
    (client,) = hold(service)
    service.wait(lambda: api.report)
    api.order({"one": json.dumps({"server": str(other), "timeout": "1h", "over": 0})})
    service.wait(lambda: service.server(other)["drain"])
    service.take_over()
    api.report = None
    service.wait(lambda: api.report)
    assert not client.is_closed


def test_the_fleets_past_and_totals_are_the_nodes_own_also_after_a_restart(api, scene, credentials, hold):
    service, other = scene

    def fleet(verb):
        done = command(service.folder, verb, "--fleet", "--json", "--kubeconfig", credentials("first"))
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    service.start().wait_good(api, other).act(other, "failback")
    clients = hold(service, 3)
    service.act(api, "failback")
    service.wait(lambda: all(client.is_closed for client in clients))
    other.stop()
    service.wait(lambda: api.report and api.report.outages)
    service.stop()
    api.report = None
    service.start().wait(lambda: api.report and api.report.outages and api.report.days)

    own, of_the_fleet = json.loads(service.command("totals", "--json").stdout), fleet("totals")
    assert own["endings"]["moved"] == len(clients) and own["outages"] == 1
    assert [of_the_fleet[key] for key in ("endings", "outages")] == [own["endings"], 1]
    assert re.search(r"in all +1 +0 +- +[\d.]+% +\d+ +3 +0 ", service.command("totals").stdout)
    assert [incident["servers"] for incident in fleet("incidents")["incidents"]] == [[str(other)]]


def test_a_fleet_with_no_credentials_is_not_valid_but_stops_no_start(api, pki, make_service):
    service = make_service({"servers": [api], "fleet": True, "check": {"ca": pki.ca}}).start()
    service.wait_warning("fleet needs credentials")
    done = command(service.folder, "check-config", service.config)
    assert done.returncode == 1 and "pools.api.fleet needs credentials" in done.stderr


def test_an_operator_who_may_not_read_the_reports_is_told_and_not_reassured(api, credentials, tmp_path):
    def run(*words):
        return command(tmp_path, *words, "--fleet", "--kubeconfig", credentials("operator"))

    for path in ("nodes", "namespaces/lbservice/configmaps", "namespaces/default/endpoints/kubernetes"):
        api.routes[f"/api/v1/{path}"] = (403, '{"message": "forbidden\\u001b[2J"}')
    api.order({}, {REPORTING: "on"})
    drain = run("drain", "10.0.0.1:6443", "--timeout=0", "--wait")
    assert drain.returncode == 4 and drain.stderr.count("warning: cannot check") == 2
    assert "cannot be read" in drain.stderr and "\x1b" not in drain.stderr
    status = run("status")
    assert (
        status.returncode == 1
        and "Drain of 10.0.0.1:6443" in status.stdout
        and "0 nodes" not in status.stdout
    )


def test_the_daemon_imports_nothing_of_the_operators_side():
    daemon = "lbservice.cli.main, lbservice.cli.service, lbservice.plugin, lbservice.service.pool"
    script = f"import sys, {daemon}, lbservice.admin.site; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "lbservice.fleet.reporter" in loaded
    assert not {"httpx", "lbservice.operator"} & set(loaded)
