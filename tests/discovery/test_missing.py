"""Missing servers as an operator meets them, with the real process."""

import pytest

from tests.admin.test_pages import Operator, words
from tests.support.service import QUICK

# Dead servers refuse their checks here. So no check need time out, and on a busy machine none may: a server
# that works would then have an outage of its own.
PATIENT = QUICK | {"timeout": 30}


@pytest.fixture
def listing(tmp_path):
    def write(*servers):
        (tmp_path / "draft").write_text("".join(f"{server}\n" for server in servers))
        return (tmp_path / "draft").replace(tmp_path / "list")

    return write


def outages(service):
    incidents = service.get("/api/pools/api/incidents")["incidents"]
    return {outage["server"]: outage["ending"] for incident in incidents for outage in incident["outages"]}


@pytest.mark.parametrize("verifies", [True, False], ids=["kept as standbys", "only checked"])
def test_a_pool_is_degraded_until_each_is_back_replaced_or_forgotten(
    make_service, make_server, pki, listing, verifies
):
    good, new, *dead = servers = [make_server(name, tls=verifies) for name in "abcde"]
    returns, replaced, forgotten = dead
    check = {"ca": pki.ca, **PATIENT} if verifies else {"type": "http", **PATIENT}
    discovery = {"path": listing(good, *dead), "interval": 0.1}
    service = make_service({"check": check, "discovery": discovery}).start().wait_good(good, *dead)
    assert "still lists" in service.act(good, "forget").json["error"]
    assert service.act("127.0.0.1:1", "forget").status == 404

    def missing():
        return {server for server in servers if service.server(server).get("missing")}

    for server in dead:
        server.stop()
    for server in dead:
        service.wait_state(server, "FAILED")
    listing(good)
    service.wait(lambda: missing() == set(dead))
    since = service.pool()["since"]
    service.take_over() if verifies else service.restart().wait_good(good)
    assert missing() == set(dead) and (service.pool()["since"] == since or not verifies)
    status = service.command("status", "--check")
    assert status.returncode == 1 and "1 of 4 servers good: 3 servers are missing" in status.stdout
    assert f'server_missing{{name="api",server="{replaced}"}} 1' in service.request("GET", "/metrics").text
    assert service.request("GET", "/readyz").status == 200
    assert outages(service) == dict.fromkeys(map(str, dead))

    returns.revive()
    service.wait(lambda: missing() == {replaced, forgotten})
    assert "and the pool is degraded" in service.command("forget", forgotten, "--dry-run").stdout
    assert forgotten in missing()
    if verifies:
        done = service.command("forget", forgotten)
        assert done.stdout == f"{forgotten} is forgotten\n", done.stderr
    else:
        assert f"/servers/{forgotten}/forget" in service.request("GET", "/").text
        assert f"{forgotten} is forgotten." in Operator(service).send(f"servers/{forgotten}/forget")
    assert not service.server(forgotten) and not service.act(forgotten, "forget").json["changed"]
    assert f"{replaced} is missing" in words(service.request("GET", "/"))

    listing(good, new)
    service.wait(lambda: service.pool()["status"] == "ok")
    assert outages(service) == {str(returns): "back", str(replaced): "replaced", str(forgotten): "forgotten"}
    service.restart().wait_good(good, new).wait_checks(good, 8)
    assert service.pool()["status"] == "ok" and None not in outages(service).values()


@pytest.mark.parametrize("was_listed", [True, False])
def test_a_dead_default_that_is_forgotten_raises_no_alert_until_it_is_listed_again(
    make_service, make_server, pki, listing, was_listed
):
    old, good, new = (make_server(name) for name in "abc")
    discovery = {"path": listing(old, good) if was_listed else listing(good), "interval": 0.1}
    pool = {"default": old, "check": {"ca": pki.ca, **PATIENT}, "discovery": discovery}
    service = make_service(pool).start().wait_good(good)
    service.wait_checks(old, 2)
    assert service.act(old, "forget").status == 409
    old.stop()
    listing(good, new)
    service.wait_listed(good, new)
    service.wait(lambda: service.server(old)["failing"])

    assert service.command("forget", old).stdout == f"{old} is forgotten\n"
    assert f'server="{old}"' not in service.request("GET", "/metrics").text
    service.restart().wait_good(good, new)
    assert service.pool()["default"] is None and not service.server(old)
    assert not service.act(old, "forget").json["changed"]

    old.revive()
    listing(old, good, new)
    service.wait(lambda: service.pool()["default"] == str(old))
