"""Every counter goes on through a handover."""

import signal
import socket
import time
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families

from lbservice.base.address import Address
from tests.support.hellos import made_hello
from tests.support.pod_scene import Scene
from tests.support.servers import echo, read_all
from tests.support.service import QUICK
from tests.support.waiting import wait_for


def counted(service):
    """Each counter and histogram in /metrics, with the value of each of its series."""
    return {
        family.name: {(s.name, *sorted(s.labels.items())): s.value for s in family.samples}
        for family in text_string_to_metric_families(service.request("GET", "/metrics").text)
        if family.type != "gauge"
    }


def test_no_counter_in_the_metrics_starts_again(network, make_server, pki, tmp_path, raw_server, cleanup):
    """A new counter fails this until the scene makes it count, and then until the handover carries it."""
    node = Scene(make_server, pki, tmp_path, cleanup).node()
    host = node.servers[0].address.host
    mute, answering = raw_server(read_all, Address(host, 1001)), raw_server(echo, Address(host, 1002))
    service, racing, dead = node.lbservice, Address("127.0.0.1", 1001), Address("127.0.0.1", 1002)
    service.settings["pools"] |= {
        "racing": {"listen": racing, "servers": [mute, answering], "prefer": [mute], "check": QUICK},
        "dead": {"listen": dead, "servers": [Address(host, 1003)], "check": QUICK},
    }
    service.start().wait_live().wait_good(mute, answering, pool="racing")
    service.wait(lambda: service.server(Address(host, 1003), "dead")["failing"])
    node.bridged.way()
    with node.entered():
        rescued = cleanup.enter_context(socket.create_connection(racing, 20))
        with suppress(ConnectionError), socket.create_connection(dead, 20) as refused:
            refused.recv(1)
    rescued.sendall(made_hello())
    assert rescued.recv(1)
    drain = {"timeout": 0, "force": True}
    assert service.post(f"/api/pools/racing/servers/{answering}/drain", drain).status == 200
    # More stalls than a busy machine might give the successor.
    for _ in range(2):
        service.process.send_signal(signal.SIGSTOP)
        time.sleep(0.5)
        service.process.send_signal(signal.SIGCONT)
        service.wait_up()

    def at_zero():
        return [name for name, series in counted(service).items() if not any(series.values())]

    wait_for(lambda: not at_zero(), "every counter to have counted", explain=at_zero)
    before = counted(service)
    after = counted(service.take_over().wait_live())
    assert not [
        (series, value, after[name].get(series))
        for name, family in before.items()
        for series, value in family.items()
        if after[name].get(series, -1) < value
    ]
    # Nor is any counted twice.
    for name in ("lbservice_refused_connections", "lbservice_pods_accepted_connections"):
        assert after[name] == before[name]
    assert service.pods()["accepted"] == 1
    assert "rescued 1 new connection" in str(service.server(mute, "racing")["notes"])
