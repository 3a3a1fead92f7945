"""What the real process says of its own judgements, in each place where an operator looks."""

from lbservice.cli.toy_server import NOT_READY, READY


def test_a_stampede_and_its_hold_down_are_told_everywhere(balance, make_server, hold):
    servers = [make_server(name) for name in "abc"]
    service = balance(*servers)

    def fell_the_one_with_the_clients():
        client = hold(service)[0]
        (serving,) = (server for server in servers if server.name == client.ask())
        serving.readiness = NOT_READY
        service.wait(lambda: client.is_closed)
        return serving

    fell_the_one_with_the_clients()
    refuge = fell_the_one_with_the_clients()
    refuge.readiness = READY
    service.wait(lambda: service.server(refuge)["hold"])

    kinds = {event["kind"] for event in service.get("/api/pools/api/history")["events"]}
    assert {"stampede", "hold-down"} <= kinds
    assert "Stampede guard on" in service.log and f"Holding down server {refuge}" in service.log
    metrics = service.request("GET", "/metrics").text
    assert 'lbservice_stampede_guard{name="api"} 1.0' in metrics
    assert f'lbservice_server_held_down{{name="api",server="{refuge}"}} 1.0' in metrics
    for shown in (service.command("status").stdout, service.request("GET", "/").text):
        assert "The stampede guard spreads new connections" in shown and "(hold-down), so it goes" in shown
