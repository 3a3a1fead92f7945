"""The fleet's pages, served over a fleet that is staged."""

import re
from dataclasses import replace

import httpx
import pytest
import pytest_twisted
from twisted.internet import reactor
from twisted.internet.threads import deferToThread

from lbservice.base.address import parse_address
from lbservice.fleet.orders import DrainOrder
from lbservice.fleet.report import (
    FailbackReport,
    IncidentFacts,
    IncidentReport,
    IncidentWithoutOutage,
    OutageReport,
    ServerReport,
)
from lbservice.operator.changes import DrainChange
from lbservice.operator.nodes import Node
from lbservice.operator.records import Logged, Records, Roll
from tests.support.fleet import A, B, C, drained, failing, fleet_of, full_days, good, node
from tests.support.fleet_desk import Desk
from tests.support.fleet_scenes import staged_site

MARKUP = '"><script>alert(1)</script>'
PAGES = ["/", "/nodes", "/nodes/n", f"/servers/{B}/drain", f"/servers/{A}/undrain", "/failback"]


@pytest.fixture
def browse(cleanup):
    site, reader = staged_site(reactor)
    cleanup.callback(site.stop)
    client = cleanup.enter_context(httpx.Client(base_url=site.url, trust_env=False, timeout=30))

    async def browse(fleet, *paths):
        reader.fleet = lambda: fleet
        return [await deferToThread(client.get, path) for path in (site.login_link(), *paths)][1:]

    return browse


@pytest_twisted.ensureDeferred
async def test_what_nodes_and_operators_wrote_stays_text(browse):
    words = dict.fromkeys(("version", "summary", "home"), MARKUP)
    hostile = node(
        "n",
        drained(A, MARKUP),
        ServerReport(B, MARKUP, failing=True, cause=MARKUP),
        zone=MARKUP,
        warnings=(MARKUP,),
        incident=IncidentReport(0, None, MARKUP),
        failback=FailbackReport(0, MARKUP, MARKUP),
        past=(IncidentFacts((OutageReport(MARKUP, 0, 1, MARKUP, MARKUP),), cut_off=1),),
        days=full_days(0, [MARKUP])[-1:],
        without_outage=(IncidentWithoutOutage(0, 1, MARKUP),),
        **words,
    )
    others = Node("bad", bad_report=MARKUP), Node("other", follows_other=MARKUP), node("well")
    drain = DrainOrder(parse_address(A), reason=MARKUP, by=MARKUP, holder=MARKUP)
    records = Records((Logged(1, *[MARKUP] * 4),), Roll(1, MARKUP, MARKUP, (MARKUP,), stopped=MARKUP))
    fleet = fleet_of(hostile, *others, drains=[drain], records=records)
    pages = await browse(
        fleet, *PAGES, f"/nodes?standing={MARKUP}", "/past", "/totals", f"/servers/{B}/forget"
    )
    assert [page.status_code for page in pages] == [200] * 10
    assert not any("<script>alert" in page.text for page in pages)
    assert all("&lt;script&gt;alert" in page.text for page in pages[:3])


@pytest_twisted.ensureDeferred
async def test_a_fleet_that_cannot_be_read_is_never_shown_as_empty_or_confirmed(browse):
    drains = [DrainOrder(parse_address(A))]
    (page,) = await browse(fleet_of(drains=drains, unreadable="HTTP 403"), "/")
    assert "HTTP 403" in page.text and "unconfirmed" in page.text and "not reporting" not in page.text
    fleet = fleet_of(node("n", drained(A, "done"), good(B)), drains=drains)
    assert "✓ safe to restart" in (await browse(fleet, "/"))[0].text
    (page,) = await browse(replace(fleet, outdated="cannot reach", now=60), "/")
    assert "<title>Fleet UNKNOWN" in page.text and "as of <time>00:00:00" in page.text
    assert "out of date: cannot reach" in page.text and "safe to restart" not in page.text
    assert [page.status_code for page in await browse(fleet_of(), *PAGES)] == [200, 200, 404, 200, 200, 200]


@pytest_twisted.ensureDeferred
async def test_reports_from_before_a_loss_of_contact_do_not_make_the_fleet_ok(browse):
    old = [replace(node(name), written=50) for name in "ab"]
    (page,) = await browse(fleet_of(*old, now=100, contact_lost=60), "/")
    assert "<title>Fleet UNKNOWN" in page.text and "2 nodes must report again" in page.text
    (page,) = await browse(fleet_of(*(replace(n, written=99) for n in old), now=100, contact_lost=60), "/")
    assert "Every server is good" in page.text


@pytest_twisted.ensureDeferred
async def test_the_servers_shares_add_up_to_the_nodes(browse):
    nodes = [node(f"n{n}", good(A, 1), good(B, 1), good(C)) for n in range(5)]
    (page,) = await browse(fleet_of(*nodes), "/")
    assert re.findall(r"<span><strong>([\d.]+) nodes?</strong>", page.text) == ["2.5", "2.5", "0"]


@pytest_twisted.ensureDeferred
async def test_a_thousand_nodes_make_a_small_page_whose_groups_lead_to_their_nodes(browse):
    nodes = [node(f"n{n}", good(A, 1), failing(B) if n < 300 else good(B)) for n in range(1000)]
    (page,) = await browse(fleet_of(*nodes), "/")
    assert len(page.text) < 20_000
    links = dict(re.findall(r'href="(/nodes\?group=\w+)">(\d+ nodes)', page.text))
    assert sorted(links.values()) == ["300 nodes", "300 nodes", "700 nodes"]
    for listing, count in zip(await browse(fleet_of(*nodes), *links), links.values(), strict=True):
        assert f"{count} in this group" in listing.text


@pytest_twisted.ensureDeferred
async def test_a_second_unavailable_server_needs_a_tick_that_holds_only_for_what_it_stood_beside(cleanup):
    desk = Desk({"ben": B})
    site, _ = staged_site(reactor, desk)
    cleanup.callback(site.stop)
    client = cleanup.enter_context(httpx.Client(base_url=site.url, trust_env=False, timeout=30))

    def fields(page):
        return dict(re.findall(r'name="(csrf|force)" value="([^"]+)"', page.text))

    def visit():
        client.get(site.login_link())
        path = f"/servers/{A}/drain"
        page = client.get(path)
        assert "may lose its quorum" in page.text and f"{B} is draining" in page.text
        assert "Deadline: " in client.get(path, params={"timeout": "soon"}).text
        assert (
            "Spread the closings over: 2 min is" in client.get(path, params={"timeout": 1, "over": "2m"}).text
        )
        assert client.post(path, data=fields(page) | {"force": ""}).status_code == 409
        desk.document["data"]["cy"] = C
        again = client.post(path, data=fields(page))
        assert again.status_code == 409 and " checked" not in again.text and len(desk.document["data"]) == 2
        assert client.post(path, data=fields(again)).status_code == 303
        assert desk.fleet().orders.drained == {A, B, C}

    await deferToThread(visit)


@pytest_twisted.ensureDeferred
async def test_reading_needs_the_login(cleanup):
    site, reader = staged_site(reactor)
    cleanup.callback(site.stop)
    reader.fleet = lambda: fleet_of(node("n", good(A), zone="secret-zone"))
    client = cleanup.enter_context(httpx.Client(base_url=site.url, trust_env=False, timeout=30))
    for path in (*PAGES, "/past", "/totals"):
        page = await deferToThread(client.get, path)
        assert page.status_code == 401 and "Log in" in page.text and "secret-zone" not in page.text
    await deferToThread(client.get, site.login_link())
    assert "secret-zone" in (await deferToThread(client.get, "/nodes/n")).text


def row_of(page, address):
    return " ".join(re.search(rf'<tr id="server-{address}">.*?</tr>', page.text, re.DOTALL)[0].split())


@pytest_twisted.ensureDeferred
async def test_a_drained_servers_row_tells_how_far_the_drain_is_and_offers_another(browse):
    theirs = DrainOrder(parse_address(A), holder="ben", forced=True)
    (page,) = await browse(fleet_of(node("n", drained(A, "working", 2), good(B)), drains=[theirs]), "/")
    row = row_of(page, A)
    assert "Draining, with 1 node to go." in row and "Drained" not in row and ">forced<" in row
    assert f"/servers/{A}/drain" in row and "Undrain" not in row

    mine = DrainOrder(parse_address(A), holder="admin")
    (page,) = await browse(fleet_of(node("n", drained(A, "done"), good(B)), drains=[mine]), "/")
    row = row_of(page, A)
    assert "Drained, and safe to restart." in row and "forced" not in row and "Undrain" in row


@pytest_twisted.ensureDeferred
@pytest.mark.parametrize(("holder", "needs_a_tick"), [("ben", True), ("admin", False)])
async def test_lifting_anothers_drain_names_its_holder_and_needs_a_tick(cleanup, holder, needs_a_tick):
    desk = Desk()
    desk.give(DrainChange(parse_address(A), reason="disk swap", holder=holder), by=holder, force=True)
    site, _ = staged_site(reactor, desk)
    cleanup.callback(site.stop)
    client = cleanup.enter_context(httpx.Client(base_url=site.url, trust_env=False, timeout=30))

    def visit():
        client.get(site.login_link())
        (lift,) = re.findall(r'href="([^"]+)" aria-label="Lift', client.get("/").text)
        page = client.get(lift)
        form = dict(re.findall(r'name="(csrf|force|holder)" value="([^"]+)"', page.text))
        assert ("force" in form) == ("lifts the drain held by ben (disk swap)" in page.text) == needs_a_tick
        if needs_a_tick:
            assert client.post(lift, data=form | {"force": ""}).status_code == 409
            assert desk.fleet().orders.drained == {A}
        assert client.post(lift, data=form).status_code == 303 and not desk.fleet().orders.drained
        last = desk.fleet().records.history[-1]
        assert (last.by, last.detail) == ("admin", f"lifted the drain held by {holder}")

    await deferToThread(visit)
