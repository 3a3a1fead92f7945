"""An operator at a real browser."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from tests.browser.screenshots import chromium
from tests.support.servers import Repeating, ask_once

expect.set_options(timeout=20_000)


def in_browser(visit, **options):
    """In a thread of its own: Playwright and pytest-twisted both want the main thread's greenlets."""

    def run():
        with chromium() as browser:
            page, complaints = browser.new_context(**options).new_page(), []
            page.on("pageerror", lambda error: complaints.append(str(error)))
            page.on("console", lambda m: "Content Security Policy" in m.text and complaints.append(m.text))
            visit(page)
            assert not complaints

    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()


@pytest.fixture
def scene(balance, make_server):
    a, b = make_server("a"), make_server("b")
    service = balance(a, b)
    service.act(a, "failback")
    return service, a, b


def log_in(page, service):
    page.get_by_label("Admin token").fill(service.token)
    page.keyboard.press("Enter")


def test_an_operator_drains_fails_back_and_finds_it_in_the_history(scene, hold, pki):
    service, a, b = scene
    hold(service, 12)
    trust = pki.trusting()

    def visit(page):
        page.goto(f"http://{service.admin}/")
        expect(page.locator(".condition")).to_contain_text("Both servers have been good")
        page.get_by_role("link", name=f"Drain {a}", exact=True).click()
        log_in(page, service)
        with Repeating(lambda: ask_once(service.listen, trust), pause=0.1) as traffic:
            page.get_by_label("Deadline").fill("5 s")
            page.get_by_label("Reason").press_sequentially("kernel upg")
            expect(page.locator("#effect")).to_contain_text(
                re.compile(rf"Closes 1\d connections in 5 s\. New connections go to {b}")
            )
            page.keyboard.type("rade")
            expect(page.get_by_label("Reason")).to_have_value("kernel upgrade")
            page.keyboard.press("Enter")
            expect(page.locator("#remaining")).to_have_text("12")
            page.get_by_role("link", name="Undrain").first.focus()
            expect(page.locator("#remaining")).to_have_text("0")
            page.keyboard.press("Enter")
            page.get_by_role("button", name="Undrain").click()
        assert "b" in traffic.results and not traffic.errors
        hold(service, 3)
        page.get_by_role("link", name=f"Fail back to {a}").click()
        expect(page.locator("#effect")).to_contain_text("Closes 3 connections now. New connections go to")
        page.get_by_role("button", name="Fail back").click()
        page.get_by_role("link", name=str(a), exact=True).click()
        # This also waits for the page's script, which is what notices the stop.
        page.wait_for_url(f"**/servers/{a}")

        service.stop()
        expect(page.get_by_role("alert")).to_contain_text("Lost the service")
        service.start()
        expect(page.locator("#lost")).to_be_hidden()
        page.reload()
        for text in (
            "kernel upgrade",
            "Closed 12 connections",
            "Undrained",
            "Failback to it",
            "browser from 127.0.0.1",
        ):
            expect(page.locator("#history")).to_contain_text(text)
        expect(page.locator(".timeline.tall .not-running")).to_have_count(2)
        page.get_by_role("link", name="closed", exact=True).click()
        expect(page.locator("#history tbody tr")).to_have_count(1)

    in_browser(visit)


def test_the_pages_work_on_a_phone_without_javascript(scene, make_server, hold):
    service, a, b = scene
    c = make_server("c")

    def visit(page):
        page.goto(f"http://{service.admin}/")
        page.get_by_role("link", name="Add a server").click()
        log_in(page, service)
        page.get_by_label("Address").fill("nonsense")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("has no port")
        expect(page.get_by_label("Address")).to_have_value("nonsense")
        page.get_by_label("Address").fill(str(c))
        page.keyboard.press("Enter")
        for server in (b, c):
            page.get_by_role("link", name=str(server), exact=True).click()
            assert page.locator("main").bounding_box()["width"] <= 390
            page.get_by_role("link", name=f"Remove {server}").click()
            page.get_by_role("button", name="Remove").click()
        service.wait_listed(a)
        hold(service)
        page.get_by_role("link", name=f"Drain {a}", exact=True).click()
        page.get_by_label("Deadline").fill("0")
        page.get_by_role("button", name="Preview").click()
        expect(page.locator("#effect")).to_contain_text("now. New connections are refused")
        page.get_by_label("Drain it anyway").check()
        page.get_by_role("button", name="Drain").click()
        page.get_by_role("link", name="Pools", exact=True).click()
        expect(page.locator(".pool.down .condition")).to_contain_text("everything is drained")

    in_browser(visit, java_script_enabled=False, viewport={"width": 390, "height": 800})
