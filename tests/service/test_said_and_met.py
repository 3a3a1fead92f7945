"""What the pages, the previews and ``--dry-run`` say, against what real clients then meet."""

import html
import json
import re
import time
from contextlib import suppress
from urllib.parse import urlencode

import pytest

from lbservice.cli.toy_server import NOT_READY
from tests.admin.test_pages import Operator
from tests.support.servers import Repeating, free_address
from tests.support.service import QUICK
from tests.support.waiting import PATIENCE

# A closing is late once the service has made this many checks since it was due. That is about a second on an
# idle machine, and as much longer as a busy one slows the service.
CHECKS_UNTIL_LATE = 8
# A countdown is in whole seconds, rounded up.
ROUNDING = 1.0


def closes_on_time(service, is_closed, earliest, latest):
    """A busy machine can only make us see a closing later, so nothing here depends on its speed."""
    service.wait(
        lambda: is_closed() or time.monotonic() > latest, timeout=latest - time.monotonic() + PATIENCE
    )
    if not is_closed():
        steadiest = max(service.servers().values(), key=lambda row: (row["listed"], row["good"]))
        service.wait_checks(steadiest["address"], CHECKS_UNTIL_LATE)
        assert is_closed(), "the closing is later than was said"
    assert time.monotonic() >= earliest, "the closing came sooner than was said"


class Change:
    """One change, as each of the three ways in describes it. ``said`` is what they agree on."""

    def __init__(self, service, action, server, **form):
        self._service, self._operator = service, Operator(service)
        self._path, self._form = f"servers/{server}/{action}", form
        listed = [address for address, row in service.servers().items() if row["listed"]]
        words = [action, server, *(f"--{k}" if v is True else f"--{k}={v}" for k, v in form.items())]
        route, body = self._path, form
        if action in ("add", "remove"):
            new = [address for address in listed if address != str(server)] + [str(server)] * (
                action == "add"
            )
            route, body, words = "list", {"servers": new}, ["set-servers", *new]
        if action == "add":
            self._path, self._form = "add", {"address": str(server)}

        before, answers = self._standing(), []
        # The command cannot empty the list.
        if words[1:]:
            done = service.command(*words, "--dry-run", "--json")
            assert done.returncode == 0, done.stderr
            answers.append(json.loads(done.stdout))
        self.asked_at = time.monotonic()
        answers.append(service.post(f"/api/pools/api/{route}/preview", body).json)
        self.said = answers[-1]
        page = self._operator.get(f"/pools/api/{self._path}?{urlencode(self._form)}").text
        self.summary = html.unescape(re.search(r'class="note effect">(.*?)</p>', page, re.DOTALL)[1])
        self.described_at = time.monotonic()

        assert self._standing() == before, "asking changed something"
        for answer in answers:
            assert (answer["closes"], answer["next"]) == (self.said["closes"], self.said["next"])
            assert _without_times(answer["summary"]) == _without_times(self.summary)

    def _standing(self):
        rows = self._service.servers().items()
        return {address: (row["listed"], row["drain"] is None, row["connections"]) for address, row in rows}

    def make(self):
        """Returns the page that follows."""
        return self._operator.send(self._path, **self._form)

    def comes_true(self, clients, newcomers):
        """Makes it, and returns how many clients were closed and which servers new ones reached."""
        service, said = self._service, self.said

        def closed():
            return sum(client.is_closed for client in clients)

        assert not closed()
        self.make()
        if said["closes"]:
            # Some deadlines count from the change, and some stood before it.
            earliest, latest = self.asked_at + said["within"] - ROUNDING, time.monotonic() + said["within"]
            closes_on_time(service, lambda: closed() >= said["closes"], earliest, latest)
        service.wait_checks(next(iter(service.servers())), 4)
        reached = newcomers(service)
        assert (closed(), reached) == (said["closes"], set(said["next"])), said
        return closed(), reached


def _without_times(sentence):
    return re.sub(r"[\d.]+ m?s\b", "", sentence)


@pytest.fixture
def servers(make_server):
    """Each answers with its address."""
    made = [make_server() for _ in range(3)]
    for server in made:
        server.name = str(server)
    return made


@pytest.fixture
def newcomers(hold):
    def reach(service):
        with suppress(OSError):
            return {client.server for client in hold(service, 6)}
        return set()

    return reach


@pytest.mark.parametrize("action", ["undrain", "add"])
def test_a_server_that_returns_takes_the_clients_off_the_default(action, servers, balance, hold, newcomers):
    a, b, default = servers
    service = balance(a, default=default)
    service.act(a, "drain", force=True)
    clients, returning = hold(service, 3), a if action == "undrain" else b
    assert clients[0].server == default.name
    change = Change(service, action, returning)
    assert "3 connections" in change.summary
    assert change.comes_true(clients, newcomers) == (3, {returning.name})


def test_a_drain_under_spread_names_the_one_that_prefer_chooses(servers, balance, hold, newcomers):
    a, b, c = servers
    service = balance(*servers, policy="spread", prefer=[a, b])
    clients = hold(service, 2)
    change = Change(service, "drain", a, timeout=0)
    assert b.name in change.summary and c.name not in change.summary
    assert change.comes_true(clients, newcomers) == (2, {b.name})


def test_a_forced_drain_of_a_failing_server_closes_at_its_deadline(servers, balance, hold, newcomers):
    a = servers[0]
    service = balance(a)
    clients, a.readiness = hold(service, 2), NOT_READY
    service.wait_state(a, "FAILED")
    assert "kept" in service.server(a)["fate"]
    # A busy machine may not get to look during the short drain below. It cannot miss this one.
    service.act(a, "drain", timeout="1h", force=True)
    fates = {service.server(a)["fate"]}
    service.act(a, "undrain")
    change = Change(service, "drain", a, timeout=1.5, force=True)
    with Repeating(lambda: service.server(a)) as shown:
        assert change.comes_true(clients, newcomers) == (2, set())
    fates |= {row["fate"] for row in shown.results if row["drain"] and row["connections"]}
    assert all("closed" in fate and "kept" not in fate for fate in fates), fates


def test_a_long_drain_of_a_removed_server_ends_with_the_removal(servers, balance, hold, newcomers):
    a, b, _ = servers
    # The drain must be described and given while the removal is under way. If the machine was too busy for
    # that, the attempt shows nothing, and the next has a longer removal.
    for drain_timeout in (5, 20, 55):
        service = balance(a, b, prefer=[a], drain_timeout=drain_timeout)
        clients, removal_ends = hold(service, 2), time.monotonic() + drain_timeout
        service.set_servers(b)
        try:
            change = Change(service, "drain", a, timeout="5m")
            change.make()
        except Exception:
            if time.monotonic() < removal_ends:
                raise
        if time.monotonic() < removal_ends:
            break
        service.stop()
    else:
        pytest.fail("every removal had ended before the drain was given")
    # The drain itself closes none, since the removal comes first.
    assert (change.said["closes"], change.said["within"]) == (0, None) and "5 min" not in change.summary
    left = float(re.search(r"closes 2 connections (?:with)?in ([\d.]+) s", change.summary)[1])
    earliest, latest = change.asked_at + left - ROUNDING, change.described_at + left
    closes_on_time(service, lambda: all(client.is_closed for client in clients), earliest, latest)
    assert newcomers(service) == set(change.said["next"]) == {b.name}


def test_a_removed_server_that_is_the_default_is_still_reached(servers, balance, hold, newcomers):
    a = servers[0]
    service = balance(a, default=a, drain_timeout=0)
    clients = hold(service, 2)
    change = Change(service, "remove", a)
    assert "refused" not in change.summary and a.name in change.summary
    assert change.comes_true(clients, newcomers) == (0, {a.name})


def test_a_drained_server_that_is_added_back_stays_drained(servers, balance, hold, newcomers):
    a, b, _ = servers
    service = balance(a, b, prefer=[a])
    service.act(a, "drain")
    service.set_servers(b)
    clients = hold(service, 2)
    change = Change(service, "add", a)
    assert "drained" in change.summary and "becomes good" not in change.summary
    assert change.comes_true(clients, newcomers) == (0, {b.name})


def test_a_deadline_is_never_rounded_down(servers, balance, hold):
    a, b, _ = servers
    service = balance(a, b, prefer=[a])
    hold(service, 2)
    change = Change(service, "drain", a, timeout="3h")
    assert (change.said["closes"], round(change.said["within"])) == (2, 3 * 3600)
    page, again = change.make(), service.command("drain", a, "--timeout=3h").stdout
    for text in (change.summary, page, again, service.server(a)["fate"]):
        assert re.search(r" 3 h| 2 h 59 min \d+ s", text) and not re.search(r" 2 h(?! 59 min \d)", text), text


def test_the_countdown_of_a_grace_ends_when_the_connections_do(servers, balance, hold):
    a, b, _ = servers
    service = balance(a, b, prefer=[a])
    (client,) = hold(service)
    # Its checks time out, but it goes on sending to its client.
    a.check_gate.clear()

    def announced():
        """The earliest and the latest time that the countdown can mean, if there is one."""
        asked_at, fate = time.monotonic(), service.server(a)["fate"]
        if left := re.search(r"([\d.]+) s\b", fate or ""):
            return asked_at + float(left[1]) - ROUNDING, time.monotonic() + float(left[1])
        return None

    with Repeating(announced, pause=0.2) as shown, Repeating(client.ask, pause=0.05) as asking:
        closes_on_time(service, lambda: asking.errors, *service.wait(announced))
        closed_at = time.monotonic()
    earliest, latest = zip(*filter(None, shown.results), strict=True)
    assert len(earliest) > 1 and max(earliest) <= min(*latest, closed_at), shown.results


def test_a_strict_pool_says_what_ails_each_server(servers, make_service, pki, newcomers):
    a, dead = servers[0], free_address()
    pool = {"servers": [a, dead], "strict": True, "check": {"ca": pki.ca, **QUICK}}
    service = make_service(pool).start().wait_good(a)
    service.wait_state(dead, "FAILED")
    assert Change(service, "drain", a, force=True).comes_true([], newcomers) == (0, set())
    for text in (
        service.pool()["summary"],
        service.command("status").stdout,
        service.request("GET", "/").text,
    ):
        assert f"{a} is drained" in text and f"{dead} refuses" in text and "everything" not in text, text


def test_a_failback_that_only_ends_the_stampede_guard_says_so(servers, balance, hold, newcomers):
    a, b, c = servers
    service = balance(*servers, prefer=[a, b])
    for server in (a, b):
        (client,), server.readiness = hold(service), NOT_READY
        service.wait(lambda client=client: client.is_closed)
    clients = hold(service, 2)
    assert service.pool()["stampede_guard_until"] and service.server(c)["state"] == "ACTIVE"
    change = Change(service, "failback", c)
    assert "stampede guard" in change.summary and (change.said["closes"], change.said["next"]) == (
        0,
        [c.name],
    )
    assert "Nothing changed" not in change.make()
    assert not service.pool()["stampede_guard_until"] and not any(client.is_closed for client in clients)
    assert newcomers(service) == {c.name}
