"""A node's totals, from the real process, against what its clients met."""

import re

from tests.support.service import QUICK


def test_the_api_the_page_and_the_metrics_give_what_the_clients_met(make_server, make_service, hold):
    first, second = make_server("first"), make_server("second")
    service = make_service({"servers": [first, second], "check": QUICK}).start()
    service.wait_good(first, second).act(first, "failback")
    clients = hold(service, 3)
    service.act(second, "failback")
    service.wait(lambda: all(client.is_closed for client in clients))
    first.stop()

    def totals(query=""):
        return service.get(f"/api/pools/api/totals{query}")

    service.wait(lambda: totals()["endings"]["moved"] == len(clients) and totals()["outages"])
    found = totals()
    rows = {row["server"]: row for row in found["servers"]}
    failed, sound = rows[str(first)], rows[str(second)]
    assert (failed["outages"], failed["endings"]["moved"], sound["outages"]) == (1, 3, 0)
    assert failed["availability"] < sound["availability"] == 1
    assert (found["outages"], found["cut_off"], found["at_least"]) == (1, 0, False)
    assert 0 < found["known"] < 600 and found["known_share"] < 0.001
    page = service.request("GET", "/pools/api").text
    assert re.search(r'In all</th>.*<td class="number">3</td>', page, re.DOTALL)

    metrics = service.request("GET", "/metrics").text
    assert f'lbservice_totals_connections{{ending="moved",name="api",server="{first}"}} 3.0' in metrics
    assert f'lbservice_totals_outages{{name="api",planned="false",server="{first}"}} 1.0' in metrics

    for since, cause in (("2999-01-01", "in the future"), ("90d", "30 d at most")):
        answer = service.request("GET", f"/api/pools/api/totals?since={since}")
        assert answer.status == 400 and cause in answer.text
    assert totals("?since=0001-01-01")["since"].startswith("1970")
