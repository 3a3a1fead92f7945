"""The pages under a real hand: nothing moves away from it, and nothing stays wrong."""

import sys

from playwright.sync_api import expect

from tests.admin.test_pages import SLOW_DISK
from tests.browser.test_browser import in_browser
from tests.support.service import TWISTD


def test_forms_and_notices_under_a_quick_hand(balance, make_server):
    a, b, c = (make_server(name) for name in "abc")
    service = balance(a, b, c)

    def visit(page):
        page.goto(service.post("/api/login-link").json["url"])
        page.get_by_role("link", name=f"Drain {a}", exact=True).click()
        page.get_by_label("Deadline").fill("soon")
        page.keyboard.press("Enter")
        expect(page.locator("#error")).to_contain_text("Deadline")
        page.get_by_label("Deadline").fill("5s")
        expect(page.locator("#error")).to_have_count(0)
        page.get_by_role("link", name="Cancel").click()

        page.get_by_role("link", name=f"Remove {c}").click()
        page.get_by_role("button", name="Remove").dblclick()
        expect(page.locator("#notice")).to_have_text(f"Removed {c} from the list.")
        drain_b = page.get_by_role("link", name=f"Drain {b}", exact=True)
        moved = drain_b.evaluate("""link => {
            const before = link.getBoundingClientRect().y;
            document.getElementById("notice").remove();
            return link.getBoundingClientRect().y - before;
        }""")
        assert moved == 0

        # A row that replaces the one under the pointer puts another server's button there.
        drain_b.hover()
        page.evaluate("""() => {
            window.swallowed = new Promise((done) => new MutationObserver((_, observer) => {
                if (!document.body.innerText.includes("127.0.0.1:1\\n")) return;
                observer.disconnect();
                const click = new MouseEvent("click", { bubbles: true, cancelable: true, detail: 1 });
                done(!document.body.dispatchEvent(click));
            }).observe(document.body, { childList: true, subtree: true }));
        }""")
        service.set_servers(a, "127.0.0.1:1")
        assert page.evaluate("window.swallowed")

    in_browser(visit)


def test_a_phone_stays_where_it_was_and_a_503_page_recovers(make_service, make_server):
    a, b = make_server("a"), make_server("b")
    service = make_service({"servers": [a, b]}).start()
    service.set_servers(a)
    service.stop()
    service.start(runner=[sys.executable, "-c", SLOW_DISK, *TWISTD])

    def visit(page):
        page.goto(f"http://{service.admin}/pools/api/servers/{a}")
        page.get_by_role("link", name="7 d").click()
        expect(page.get_by_role("link", name="7 d")).to_have_attribute("aria-current", "true")
        expect(page.get_by_role("link", name="7 d")).to_be_in_viewport()
        assert page.evaluate("scrollY") > 200
        assert page.locator(".timeline.tall .brief").first.bounding_box()["width"] >= 4

        (service.folder / "slow").touch()
        assert page.goto(f"http://{service.admin}/pools/api/servers/{b}").status == 503
        (service.folder / "slow").unlink()
        expect(page.locator("#summary")).to_contain_text("This server has left the pool")

    in_browser(visit, viewport={"width": 390, "height": 500})
