"""The pages' story against what the clients saw, and the site as people reach it."""

import re
import subprocess
import time
from contextlib import suppress
from datetime import datetime

from playwright.sync_api import expect

from tests.browser.test_browser import in_browser, log_in
from tests.store.rig import flap
from tests.support import needs
from tests.support.servers import ask_once, free_address


def test_a_hang_a_stop_and_a_return_are_told_as_the_clients_saw_them(balance, make_server, hold, pki):
    a, b = make_server("a"), make_server("b")
    service = balance(a, b, check={"ca": pki.ca, "interval": 0.2, "timeout": 1})
    service.act(a, "failback")

    def latest():
        return service.pool()["last_incident"]

    def when(key):
        return datetime.fromisoformat(latest()[key]).timestamp()

    def ages():
        return [connection["age"] for connection in service.get("/api/pools/api/connections")["connections"]]

    def visit(page):
        page.goto(f"http://{service.admin}/")
        page.get_by_role("link", name="History and incidents").click()
        story = page.locator(".incidents p").first
        held = hold(service, 8)
        hung = time.time()
        a.hang()
        assert [ask_once(service.listen, pki.trusting())] == ["b"]
        service.wait(lambda: all(client.is_closed for client in held))
        # One of them comes back, which makes b the active server.
        assert [ask_once(service.listen, pki.trusting())] == ["b"]
        expect(story).to_contain_text(re.compile(rf"{a} did not answer at .*, and is not back yet: 8 conn"))
        expect(story).to_contain_text("1 new connection was rescued.")
        assert -1 < when("began") - hung < 2
        a.stop()
        expect(story).to_contain_text(", then refused connections at ")
        revived = time.time()
        a.revive()
        expect(story).to_contain_text("and was back at ")
        assert (
            revived < when("ended") < time.time()
            and f"back at {latest()['ended'][11:19]}" in story.inner_text()
        )
        expect(page.locator(f'[id="lane-{a}"] .timeline .failed').first).to_be_visible()

        held = hold(service, 3)
        assert {client.server for client in held} == {"b"}
        service.wait_checks(a, 2)
        # A connection that is closed in its first 0.25 s counts as finished, so let these grow older.
        service.wait(lambda: min(ages()) > 0.5)
        b.stop()
        service.wait(lambda: all(client.is_closed for client in held))
        for client in held:
            client.close()
        expect(story).to_contain_text(re.compile(rf"^{b} .*: 3 open connections were lost"))
        assert (latest()["lost"], latest()["closed"], latest()["refused"]) == (3, 0, 0)
        expect(page.locator(".incidents li")).to_have_count(2)
        page.get_by_role("link", name="Pools", exact=True).click()
        expect(page.locator(".incident")).to_contain_text(latest()["summary"])
        expect(page.locator(".remarks")).to_contain_text(["rescued 1 new connection from it"])

    in_browser(visit)


NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  server {{
    listen {front} ssl; ssl_certificate {cert}; ssl_certificate_key {cert};
    location /lb/ {{ proxy_pass https://{admin}/; }}
  }}
}}
"""


def test_an_operator_works_over_tls_behind_nginx_with_a_prefix(
    make_service, make_server, pki, cleanup, tmp_path
):
    a, b, c = (make_server(name) for name in "abc")
    front, cert = free_address(), pki.issue("127.0.0.1")
    service = make_service({"servers": [a, b, c]}, admin={"public_url": f"https://{front}/lb", "cert": cert})
    service.trust = pki.trusting()
    flap(service.state / "lbservice.db", [b], 60, time.time() - 10, 3600)
    service.start()
    (tmp_path / "nginx.conf").write_text(NGINX.format(front=front, cert=cert, admin=service.admin))
    nginx = cleanup.enter_context(
        subprocess.Popen([needs.program("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"])
    )
    cleanup.callback(nginx.terminate)

    def is_up():
        with suppress(OSError):
            return ask_once(front, pki.trusting())

    service.wait(is_up)
    service.wait(lambda: service.request("GET", "/readyz").status == 200)

    def visit(page):
        page.goto(f"https://{front}/lb/pools/api?range=24h")
        log_in(page, service)
        expect(page.get_by_role("link", name="24 h")).to_have_attribute("aria-current", "true")
        older = page.get_by_role("link", name="Older", exact=True)
        older.focus()
        service.act(b, "drain", reason="a newer event", force=True)
        expect(page.locator("#history")).to_contain_text("a newer event")
        expect(older).to_be_focused()

        page.get_by_role("link", name="Pools", exact=True).click()
        page.get_by_role("link", name=f"Drain {a}", exact=True).click()
        page.get_by_role("link", name="Cancel").click()
        expect(page).to_have_url(f"https://{front}/lb/?range=24h")
        page.get_by_role("link", name=f"Drain {a}", exact=True).click()
        page.get_by_label("Reason").fill("typed & kept")
        page.context.clear_cookies()
        expect(page.locator("#lost")).to_contain_text("what you typed is kept")
        page.keyboard.press("Enter")
        log_in(page, service)
        expect(page.get_by_label("Reason")).to_have_value("typed & kept")
        page.get_by_role("button", name="Drain").click()
        expect(page.locator("#notice")).to_have_text(f"{a} is drained.")

        form = page.context.new_page()
        form.goto(f"https://{front}/lb/pools/api/servers/{c}/drain")
        service.set_servers(a, b)
        expect(form.locator("#lost")).to_contain_text("is not a server of this pool")
        form.close()
        expect(page.locator("#notice")).to_have_count(0)
        service.stop()
        expect(page).to_have_title(re.compile("^Lost the service"))

    in_browser(visit, ignore_https_errors=True)
