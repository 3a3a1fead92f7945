"""Following a fleet through a loss of contact."""

import json
import time
from dataclasses import replace

import msgspec
import pytest

from lbservice.base.address import parse_address
from lbservice.base.text import rfc3339
from lbservice.config.settings import DEFAULT_FLEET
from lbservice.discovery.kubernetes import ENDPOINTS
from lbservice.fleet.report import KEY, REPORTS
from lbservice.operator import reader as reading
from lbservice.operator.client import ApiClient
from lbservice.operator.kubeconfig import KubeContext
from lbservice.operator.servers import summarize_servers
from lbservice.operator.summary import condition
from tests.support.fleet import A, B, C, report
from tests.support.fleet_api import FleetApi


def loaded_reader(make_server, reported_at, endpoints):
    """Its one node has reported that A, B and C are good."""
    api = make_server("api", tls=False, kind=FleetApi)
    metadata = {"name": "n1", "creationTimestamp": rfc3339(reported_at)}
    item = {"metadata": metadata, "data": {KEY: msgspec.json.encode(report()).decode()}}
    api.routes[REPORTS] = (200, json.dumps({"metadata": {}, "items": [item]}))
    api.routes[ENDPOINTS] = endpoints
    client = ApiClient(KubeContext("c", "c", {"server": f"http://{api}"}, {}))
    reader = reading.FleetReader(client, DEFAULT_FLEET, None)
    reader.load()
    return reader


@pytest.mark.parametrize(
    ("listed", "changed_after", "read_after", "status"),
    [
        pytest.param([A], 60, 65, "unknown", id="two servers are still down"),
        pytest.param([A, B, C], 60, 65, "ok", id="all are back"),
        pytest.param([A], -5, 5, "ok", id="the node has reported since"),
        pytest.param([A], 60, 95, "ok", id="the node has had time to report"),
        pytest.param(["192.0.2.9:6443"], 60, 65, "ok", id="the node knows them by other addresses"),
    ],
)
def test_a_single_reading_after_a_total_outage_heeds_the_endpoints(
    make_server, listed, changed_after, read_after, status
):
    reported_at = int(time.time())
    subsets = [
        {"addresses": [{"ip": host}], "ports": [{"name": "https", "port": port}]}
        for host, port in map(parse_address, listed)
    ]
    metadata = {"managedFields": [{"time": rfc3339(reported_at + changed_after)}]}
    reader = loaded_reader(
        make_server, reported_at, (200, json.dumps({"metadata": metadata, "subsets": subsets}))
    )
    fleet = replace(reader.fleet(), now=reported_at + read_after)
    found = condition(fleet, summarize_servers(fleet))
    assert found.status == status and (f"do not list {B}, {C}," in found.headline[0]) == (status == "unknown")


def test_a_report_from_before_a_loss_of_contact_is_doubted_for_a_while(make_server, monkeypatch):
    reader = loaded_reader(make_server, time.time() - 20, (403, "{}"))
    # The test polls in place of the reader's threads, which would outlive it.
    pollers = []
    monkeypatch.setattr(reading, "keep_doing", lambda *callbacks: pollers.append(callbacks))
    monkeypatch.setattr(reading.Mirror, "follow", lambda mirror: None)
    reader.follow()
    ((poll, poll_failed),) = pollers
    assert reader.fleet().doubt == ""
    poll_failed("connection refused")
    poll()
    assert (reader.fleet().outdated, reader.fleet().doubt) == ("", "1 node must report again first")
    monkeypatch.setattr(reading, "TIME_TO_REPORT", 0)
    assert reader.fleet().doubt == ""
