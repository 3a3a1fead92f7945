"""What the pages say, read without a browser."""

import html
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlencode

from lbservice.store.database import Database
from lbservice.store.records import Record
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

    assert f"Nothing changed: the list has {a} already." in operator.send("add", address=str(a))
    assert service.server(a)["source"] == "settings"
    assert f"Nothing changed: {a} is not drained." in operator.send(f"{of_a}/undrain")
    assert f"Failed back to {a}, and closed 0 connections." in operator.send(f"{of_a}/failback")
    hold(service, 2)
    assert "in 2 h 59 min." in operator.send(f"{of_a}/drain", timeout="2h59m", preview=1)
    assert f"Failing back to {b}: 2 connections will be closed over 1 h." in operator.send(
        f"{of_b}/failback", over="1h"
    )

    assert "lbservice closes 2 connections within 1 h" in operator.send(
        f"{of_a}/drain", timeout="2h", preview=1
    )
    assert "Deadline: " in operator.send(f"{of_a}/drain", timeout="soon")
    assert "Spread the closings over: 2 s is longer than the deadline" in operator.send(
        f"{of_a}/drain", timeout=1, over=2
    )
    page = operator.send(f"{of_a}/drain", timeout="2h", reason="kernel")
    assert f"{a} is drained." in page and "kernel. 2 connections still open. The deadline is in" in page
    assert f'aria-label="Drain {a}"' in operator.get("/").text
    assert "It is drained already." in words(operator.get(f"/pools/api/{of_a}/drain"))

    for action in ("drain", "remove"):
        assert f"to {action} it anyway, tick the box" in operator.send(f"{of_b}/{action}")
    assert service.server(b)["good"]
    service.post("/api/pools/api/default", {"address": default}, "PUT")
    service.wait_checks(default, 2)
    assert f"new connections will go to the default, {default}" in words(
        operator.get(f"/pools/api/{of_b}/drain")
    )
    default.stop()
    service.wait(lambda: f"The default, {default}, refuses connections." in words(operator.get("/")))
    assert f"Removed {b} from the list." in operator.send(f"{of_b}/remove", force="true")
    assert f"Nothing changed: {b} is not in the list." in operator.send(f"{of_b}/remove")

    assert operator.get("/pools/api/servers/a:1?kind=drain").status == 404
    for back, cancel in (("/", "/"), ("//evil.example", f"/pools/api/{of_a}")):
        assert f'href="{cancel}">Cancel' in operator.get(f"/pools/api/{of_a}/drain?back={back}").text
    reader = Operator(service, "reader-secret")
    form = reader.get(f"/pools/api/{of_a}/drain")
    assert "may only read" in form.text and 'name="reason"' not in form.text
    assert "/undrain" in operator.get("/").text and "/undrain" not in reader.get("/").text


def test_the_list_is_edited_from_the_dashboard_and_a_double_click_is_one_change(balance, make_server):
    a, b = make_server("a"), make_server("b")
    service = balance(a)
    operator = Operator(service)
    assert "/remove" not in operator.get("/").text + operator.get(f"/pools/api/servers/{a}").text
    form = operator.get(f"/pools/api/servers/{a}/remove")
    assert "would cut this node off" in words(form) and "anyway" not in form.text and "disabled" in form.text

    with ThreadPoolExecutor(2) as clicks:
        pages = list(clicks.map(lambda _: operator.send("add", address=b, form="one"), range(2)))
    assert all(f"Added {b} to the list." in page for page in pages)
    assert "Nothing changed" in operator.send("add", address=b, form="another")
    assert [server["source"] for server in service.servers().values()] == ["settings", "the API"]
    assert f"/servers/{b}/remove" in operator.get("/").text


def test_a_removed_server_is_tagged_and_can_be_undrained_wherever_it_is_shown(balance, make_server, hold):
    a, b = make_server("a"), make_server("b")
    service = balance(a, b)
    service.act(a, "failback")
    (client,) = hold(service)
    service.act(a, "drain", timeout="1h")
    service.set_servers(b)
    paths = ("/", "/pools/api", f"/pools/api/servers/{a}")
    pages = [service.request("GET", path).text for path in paths]
    assert all('"tag">removed' in page and f"{a}/undrain" in page for page in pages)
    client.close()
    service.wait(lambda: not service.server(a))
    assert all(f"{a}/undrain" in service.request("GET", path).text for path in paths)


def test_incidents_have_their_true_length_and_are_on_their_servers_page(make_service):
    service, began = make_service({"servers": ["127.0.0.1:1"]}), time.time() - 4 * 3600
    events = [
        (0, "a:1", "transition", {"state": "FAILED"}),
        (175 * 60 + 20, "a:1", "transition", {"state": "HEALTHY"}),
        (200 * 60, "b:1", "rescued", {"closed": 1}),
    ]
    records = [
        Record(n, began + t, "api", *what, "", "", **more) for n, (t, *what, more) in enumerate(events)
    ]
    service.state.mkdir()
    with closing(Database(service.state / "lbservice.db")) as db:
        db.write({}, records, (began, time.time()))
    service.start().wait(lambda: service.request("GET", "/api/pools/api/incidents").status == 200)
    of_a, of_b = (words(service.request("GET", f"/pools/api/servers/{server}")) for server in ("a:1", "b:1"))
    assert "lasted 2 h 55 min a:1 failed" in of_a and "rescued from" not in of_a
    assert "1 new connection was rescued from b:1" in of_b and "lasted" not in of_b


def test_a_servers_plots_outlast_a_handover_at_every_range(balance, pair):
    a, _ = pair
    service = balance(*pair)
    a.stop()
    service.wait_state(a, "FAILED")
    a.revive()
    service.wait_good(a).take_over()
    for name, period in (("2m", "10 s"), ("7d", "30 min")):
        page = service.request("GET", f"/pools/api/servers/{a}?range={name}").text
        assert 'class="failure"' in page and f"slowest in each {period}" in page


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
    assert "Nothing changed: the load is level already." in operator.send("failback")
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
