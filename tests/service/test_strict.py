"""A strict pool of a primary and a replica, whose check answers 503 by design."""

import json

import pytest

from tests.support.servers import Client
from tests.support.service import QUICK, command

REPLICA, PRIMARY = (503, "replica"), (200, "primary")


@pytest.fixture
def pair(make_server):
    primary, replica = make_server("primary", tls=False), make_server("replica", tls=False)
    replica.readiness = REPLICA
    return primary, replica


@pytest.fixture
def service(pair, make_service):
    service = make_service({"servers": list(pair), "strict": True, "check": {"type": "http", **QUICK}})
    service.start().wait_good(pair[0])
    wait_status(service, "ok")
    return service


def wait_status(service, status):
    service.wait(lambda: service.pool()["status"] == status, f"the pool to be {status}")


def incidents(service):
    return service.get("/api/pools/api/incidents")["incidents"]


def test_a_replica_has_an_outage_only_while_it_does_not_answer(service, pair):
    replica = pair[1]

    def metric():
        line = f'lbservice_server_passive{{name="api",server="{replica}"}} '
        return float(service.request("GET", "/metrics").text.partition(line)[2].split()[0])

    assert (incidents(service), metric(), service.server(replica)["passive"]) == ([], 1, True)
    assert "1 good server and 1 passive" in service.pool()["summary"] and " warning " not in service.log

    replica.stop()
    wait_status(service, "degraded")
    (incident,) = service.wait(lambda: incidents(service))
    assert (incident["ended"], incident["servers"], metric()) == (None, [str(replica)], 0)

    replica.routes["/readyz"] = REPLICA
    replica.revive()
    wait_status(service, "ok")
    service.wait(lambda: incidents(service)[0]["ended"])
    service.restart()
    wait_status(service, "ok")
    assert [found["outages"][0]["ending"] for found in incidents(service)] == ["back"]


def test_a_primary_that_steps_down_loses_its_clients_and_the_incident_ends_with_a_new_one(
    service, pair, cleanup
):
    primary, replica = pair
    client = Client(service.listen)
    cleanup.callback(client.close)
    assert client.ask() == "primary"
    primary.readiness = REPLICA
    service.wait(lambda: client.is_closed)
    wait_status(service, "down")
    findings = json.loads(command(service.folder, "doctor", "--json").stdout)["reports"][0]["findings"]
    assert "every client is refused" in findings[-1]["found"]

    replica.readiness = PRIMARY
    wait_status(service, "ok")
    (incident,) = incidents(service)
    # The client had no primary to go to, so it was lost and not moved.
    assert incident["ended"] and (incident["closed"], incident["lost"]) == (0, 1) and incident["cut_off"] > 0
    assert f"{primary} became passive" in incident["summary"]


def test_an_error_is_still_an_outage(service, pair):
    pair[1].readiness = (500, "broken")
    wait_status(service, "degraded")
