"""The node's pages and the fleet's in a browser: words stay whole, rows stay put, and choices are kept."""

import time
from contextlib import closing
from dataclasses import replace

import pytest_twisted
from msgspec import structs
from playwright.sync_api import expect
from twisted.internet import reactor
from twisted.internet.threads import deferToThread

from lbservice.store.database import Database
from tests.browser.test_browser import in_browser
from tests.reporting.test_long_incidents import many_outages
from tests.store.rig import NOON
from tests.support import fleet as staged
from tests.support.fleet_desk import Desk
from tests.support.fleet_scenes import staged_site, upgrade

WIDTHS = (390, 880, 960, 1010, 1280)
# Words that lie on two lines, and cards whose contents are cut off. A line may end at a hyphen or a slash.
# Each address is first made as long as an IPv4 address can be.
FLAWS = r"""() => {
    const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
    const flaws = [], texts = [];
    while (walker.nextNode()) texts.push(walker.currentNode);
    for (const text of texts) text.data = text.data.replace(/\d+\.0\.0\.\d/g, "192.168.100.101");
    for (const text of texts) {
        if (text.parentElement.closest(".hidden, .word, svg")) continue;
        for (const word of text.data.matchAll(/[^\s\/-]+/g)) {
            const range = new Range();
            range.setStart(text, word.index);
            range.setEnd(text, word.index + word[0].length);
            if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) flaws.push(word[0]);
        }
    }
    const cutOff = [...document.querySelectorAll(".card")].filter((c) => c.scrollWidth > c.clientWidth + 1);
    return [...new Set(flaws), ...cutOff.map((card) => `#${card.id} is cut off`)];
}"""


def flaws_of(page, site, paths):
    found = {}
    for path in paths:
        page.goto(site + path)
        for width in WIDTHS:
            page.set_viewport_size({"width": width, "height": 800})
            if flaws := page.evaluate(FLAWS):
                found[path, width] = flaws
    return found


def test_a_nodes_pages(balance, make_server, hold):
    a, b, c = (make_server(name) for name in "abc")
    service = balance(a, b, c, prefer=[str(a)])
    site = f"http://{service.admin}"

    def the_preferred_server_can_be_failed_back_to(page):
        service.act(a, "drain")
        hold(service, 2)
        service.act(a, "undrain")
        service.wait_good(a)
        hold(service)
        service.wait_state(a, "ACTIVE")
        for path in ("/", f"/pools/api/servers/{a}"):
            page.goto(site + path)
            expect(page.get_by_role("link", name=f"Fail back to {a}")).to_be_visible()

    def the_range_is_kept(page):
        chosen = page.locator("#range-24h")
        chosen.click()
        for name in ("api", str(b), "Pools", f"Fail back to {a}"):
            page.get_by_role("link", name=name, exact=True).first.click()
        page.get_by_role("button", name="Fail back").click()
        expect(page.get_by_role("link", name=f"Fail back to {a}")).to_have_count(0)
        page.get_by_role("link", name="History and incidents").click()
        expect(chosen).to_have_attribute("aria-current", "true")

    def rows_stay_put(page):
        page.set_viewport_size({"width": 700, "height": 1200})
        page.goto(site)
        first, last = (page.locator(".servers tbody").nth(place) for place in (0, 2))
        before = first.bounding_box()["y"]
        b.stop()
        expect(page.locator(".incident")).to_contain_text(f"{b} refused connections")
        assert first.bounding_box()["y"] == before
        last.hover()
        before = last.bounding_box()["y"]
        service.act(b, "drain", reason="a remark that takes a line of its own")
        expect(page.locator(".remarks")).to_contain_text(["a line of its own"])
        assert abs(last.bounding_box()["y"] - before) <= 1

    def a_refusal_goes_with_its_cause(page):
        c.stop()
        service.wait_state(c, "FAILED")
        page.goto(f"{site}/pools/api/servers/{a}/drain")
        page.get_by_role("button", name="Drain").click()
        outlasts_a_refresh(page, page.locator("#error"))
        c.revive()
        expect(page.locator("#error")).to_have_count(0)

    def visit(page):
        page.goto(service.post("/api/login-link").json["url"])
        the_preferred_server_can_be_failed_back_to(page)
        the_range_is_kept(page)
        rows_stay_put(page)
        assert not flaws_of(page, site, ["/", "/pools/api", f"/pools/api/servers/{b}"])
        a_refusal_goes_with_its_cause(page)

    in_browser(visit)


def test_a_long_incident_leads_with_its_cost_and_can_be_opened(make_service):
    service, shift = make_service({"servers": ["127.0.0.1:1"]}), time.time() - 3600 - NOON
    records = [structs.replace(r, time=r.time + shift, other_result=None) for r in many_outages({13: 9})]
    service.state.mkdir()
    with closing(Database(service.state / "lbservice.db")) as database:
        database.write({}, records, (records[0].time, time.time()))
    service.start().wait(lambda: service.request("GET", "/api/pools/api/incidents").status == 200)

    def visit(page):
        page.goto(f"http://{service.admin}/pools/api/servers/cp12:1")
        assert page.locator(".incidents p").first.inner_text().startswith("cp13:1 ")
        expect(page.locator(".incidents .own")).to_contain_text("cp12:1 did not answer")
        untold = page.locator(".incidents details p", has_text="cp11:1")
        expect(untold).to_be_hidden()
        page.get_by_text("All 14 outages").click()
        outlasts_a_refresh(page, untold)

    in_browser(visit)


def outlasts_a_refresh(page, element):
    expect(element).to_be_visible()
    page.locator("#version").evaluate("footer => footer.textContent = ''")
    expect(page.locator("#version")).to_contain_text("version")
    expect(element).to_be_visible()


@pytest_twisted.ensureDeferred
async def test_the_fleets_pages(cleanup):
    healthy = [staged.node("n", staged.good(staged.A, 1), staged.good(staged.B), staged.good(staged.C))]
    alone = [staged.node("n", staged.good(staged.A, 1), staged.failing(staged.B), staged.failing(staged.C))]
    site, desk = staged_site(reactor, Desk(nodes=alone))
    cleanup.callback(site.stop)
    url = site.url.rstrip("/")

    def visit(page):
        page.goto(site.login_link())
        page.goto(f"{url}/servers/{staged.A}/drain")
        page.get_by_role("button", name="Drain").click()
        outlasts_a_refresh(page, page.locator("#error"))
        desk._nodes = healthy
        expect(page.locator("#error")).to_have_count(0)

        busy = upgrade(12)
        desk.fleet = lambda: busy
        assert not flaws_of(page, url, ["/", "/nodes", "/nodes/worker-001", "/totals"])

        page.goto(url)
        before = page.locator("#servers").bounding_box()["y"]
        expect(page.locator(".waiting")).not_to_have_count(0)
        desk.fleet = lambda: replace(busy, nodes=busy.nodes[:1])
        expect(page.locator(".tile").first).to_have_text("1 node")
        assert page.locator("#servers").bounding_box()["y"] == before

    await deferToThread(in_browser, visit)
