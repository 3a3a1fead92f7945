"""Following a fleet through a loss of contact."""

import json
import time

import msgspec

from lbservice.base.text import rfc3339
from lbservice.config.settings import DEFAULT_FLEET
from lbservice.fleet.report import KEY, REPORTS
from lbservice.operator import reader as reading
from lbservice.operator.client import ApiClient
from lbservice.operator.kubeconfig import KubeContext
from tests.support.fleet import report
from tests.support.fleet_api import FleetApi


def test_a_report_from_before_a_loss_of_contact_is_doubted_for_a_while(make_server, monkeypatch):
    api = make_server("api", tls=False, kind=FleetApi)
    metadata = {"name": "n1", "creationTimestamp": rfc3339(time.time() - 20)}
    item = {"metadata": metadata, "data": {KEY: msgspec.json.encode(report()).decode()}}
    api.routes[REPORTS] = (200, json.dumps({"metadata": {}, "items": [item]}))
    api.routes["/api/v1/namespaces/default/endpoints/kubernetes"] = (403, "{}")
    client = ApiClient(KubeContext("c", "c", {"server": f"http://{api}"}, {}))
    reader = reading.FleetReader(client, DEFAULT_FLEET, None)
    reader.load()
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
    monkeypatch.setattr(reading, "_TIME_TO_REPORT", 0)
    assert reader.fleet().doubt == ""
