"""What the pages say, read without a browser."""

import html
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

from tests.admin.test_access import csrf_in, log_in
from tests.store.rig import DAY, flap
from tests.support.service import TWISTD


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page.text)).split())


class Operator:
    def __init__(self, service, token=None):
        self._service, self.cookie = service, log_in(service, token)[0]

    def get(self, path):
        return self._service.request("GET", path, headers=self.cookie)

    def send(self, path, **form):
        """The page that follows."""
        form = urlencode({"csrf": csrf_in(self.get("/")), **form})
        answer = self._service.request("POST", f"/pools/api/{path}", form, headers=self.cookie)
        return words(self.get(answer.headers["Location"]) if answer.status == 303 else answer)


def link(page, name):
    found = re.search(rf'id="{name}"[^>]* href="([^"#]*)', page.text)
    return found and html.unescape(found[1])


def test_forms_and_notices_say_what_happened(balance, make_server, hold, tmp_path):
    a, b, default = (make_server(name) for name in "abd")
    (tmp_path / "reader").write_text("reader-secret")
    service = balance(a, b, top={"admin": {"read_token_file": tmp_path / "reader"}})
    operator, of_a, of_b = Operator(service), f"servers/{a}", f"servers/{b}"

    assert f"Nothing changed: the list had {a} already." in operator.send("add", address=str(a))
    assert service.server(a)["source"] == "settings"
    assert f"Nothing changed: {a} was not drained." in operator.send(f"{of_a}/undrain")
    assert f"Failed back to {a}, and closed 0 connections." in operator.send(f"{of_a}/failback")
    hold(service, 2)
    assert f"Failing back to {b}: 2 connections will be closed over 1 h." in operator.send(
        f"{of_b}/failback", over="1h"
    )

    assert "in 2 h 59 min;" in operator.send(f"{of_a}/drain", timeout="2h59m", preview=1)
    assert "Deadline: " in operator.send(f"{of_a}/drain", timeout="soon")
    assert "Spread the closings over: 2 s is longer than the deadline" in operator.send(
        f"{of_a}/drain", timeout=1, over=2
    )
    page = operator.send(f"{of_a}/drain", timeout="2h", reason="kernel")
    assert f"{a} is drained." in page and "kernel. 2 connections still open. The deadline is in" in page
    assert "It is drained already." in words(operator.get(f"/pools/api/{of_a}/drain"))

    for action in ("drain", "remove"):
        assert f"to {action} it anyway, tick the box" in operator.send(f"{of_b}/{action}")
    assert service.server(b)["good"]
    service.post("/api/pools/api/default", {"address": default}, "PUT")
    service.wait_checks(default, 2)
    assert f"will fall back to the default, {default}" in words(operator.get(f"/pools/api/{of_b}/drain"))
    default.stop()
    service.wait(lambda: f"The default, {default}, refuses connections." in words(operator.get("/")))
    assert f"Removed {b} from the list." in operator.send(f"{of_b}/remove", force="true")
    assert f"Nothing changed: {b} was not in the list." in operator.send(f"{of_b}/remove")

    assert operator.get("/pools/api/servers/a:1?kind=drain").status == 404
    for back, cancel in (("/", "/"), ("//evil.example", f"/pools/api/{of_a}")):
        assert f'href="{cancel}">Cancel' in operator.get(f"/pools/api/{of_a}/drain?back={back}").text
    reader = Operator(service, "reader-secret")
    form = reader.get(f"/pools/api/{of_a}/drain")
    assert "may only read" in form.text and 'name="reason"' not in form.text
    assert "/undrain" in operator.get("/").text and "/undrain" not in reader.get("/").text


def test_a_paced_drain_is_one_event_and_a_name_shows_its_addresses(make_service, pair, hold):
    a, b = pair
    name = f"localhost:{b.address.port}"
    service = make_service({"servers": [a, name]}).start().wait_good(a, name)
    service.act(a, "failback")
    hold(service, 8)
    service.act(a, "drain", timeout=1, over=1)
    service.wait(lambda: not service.server(a)["connections"])
    assert service.closings(a) == [("drain", 8)] and service.log.count("Closing ") > 1
    assert "Last closed 8 connections" in words(service.request("GET", "/"))
    page = service.request("GET", f"/pools/api/servers/{a}")
    assert words(page).count("Closed ") == 1 and 'class="drained"' in page.text
    service.wait(
        lambda: 'id="address-127.0.0.1"' in service.request("GET", f"/pools/api/servers/{name}").text
    )


def test_levelling_says_so_and_discovery_takes_away_the_list_buttons(make_service, pair, tmp_path):
    a, b = pair
    (tmp_path / "list").write_text(f"{a}\n{b}\n")
    service = make_service({"policy": "spread", "discovery": {"path": tmp_path / "list", "interval": 0.1}})
    operator = Operator(service.start().wait_good(a, b))
    assert "Nothing changed: the load was level already." in operator.send("failback")
    pages = [operator.get(path) for path in ("/", "/pools/api", f"/pools/api/servers/{a}")]
    assert all(page.status == 200 and not re.search(r"/(add|remove)\b", page.text) for page in pages)
    assert "from file discovery" in words(pages[0]) and "last success" in words(pages[0])
    assert "discovery owns this pool's list" in operator.send("add", address="127.0.0.1:1")


def test_a_full_week_is_paged_both_ways_and_read_whole_by_twenty_readers(make_service, pair):
    service = make_service({"servers": list(pair)})
    flap(service.state / "lbservice.db", pair, 20_000, time.time() - 60, 6 * DAY)
    service.start().wait_good(*pair)
    service.wait(lambda: service.request("GET", "/api/pools/api/incidents").status == 200)

    def get(path):
        return service.request("GET", path)

    def rows(page):
        return re.findall(r'id="event-(\d+)"', page.text)

    second = get(link(get("/pools/api?range=7d"), "older"))
    third = get(link(second, "older"))
    assert 'class="flapping"' in second.text and 'class="no-record"' not in second.text
    assert len(rows(third)) == 50 and rows(get(link(third, "newer"))) == rows(second)
    assert rows(get(link(third, "range-24h"))) == rows(third)
    assert "before%3D" in link(third, "log-in") and "range%3D7d" in link(third, "log-in")
    assert get(link(third, "earlier-incidents")).text.count('id="incident-1') == 10

    with ThreadPoolExecutor(20) as readers:
        answers = list(readers.map(get, [f"/api/pools/api/servers/{pair[0]}/history"] * 60))
    assert {len(answer.json["events"]) for answer in answers if answer.status != 503} == {100}


SLOW_DISK = """
import os, runpy, sys, time
from lbservice.store.recovery import RecoveringDatabase as Database

def slowly(self, work, use=Database.use):
    while os.path.exists("slow"):
        time.sleep(0.05)
    return use(self, work)

Database.use = slowly
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_a_slow_disk_is_named_on_the_page_and_holds_up_no_traffic(make_service, pair, hold):
    service = make_service({"servers": list(pair)}).start(runner=[sys.executable, "-c", SLOW_DISK, *TWISTD])
    service.wait(lambda: service.request("GET", "/api/pools/api/incidents").status == 200)
    (service.folder / "slow").touch()
    paths = ["/api/pools/api/history", f"/pools/api/servers/{pair[0]}", "/pools/api/servers/a:1", "/"]
    with ThreadPoolExecutor(4) as readers:
        answers = readers.map(lambda path: service.request("GET", path), paths)
        assert hold(service)[0].server
        api, page, unknown, dashboard = answers
    assert [answer.status for answer in (api, page, unknown, dashboard)] == [503, 200, 503, 200]
    assert "its disk is slow" in api.json["error"] and "its disk is slow" in words(page)
    (service.folder / "slow").unlink()
    service.wait(lambda: service.request("GET", paths[0]).status == 200)
