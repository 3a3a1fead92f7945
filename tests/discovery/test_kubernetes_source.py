"""The real process against an API server that misbehaves on cue."""

import itertools
import json
import threading
import time

import pytest
import pytest_twisted
from twisted.internet import reactor

from lbservice.base.clock import within
from lbservice.base.outcome import Fault
from lbservice.cli.oneshot import Network
from lbservice.config.credentials import load_credentials
from lbservice.config.settings import CheckSettings, PoolSettings
from lbservice.discovery import watch
from lbservice.discovery.asker import Asker
from lbservice.discovery.kubernetes import ENDPOINTS, SLICES
from tests.support.kubeconfigs import write_kubeconfig
from tests.support.servers import FakeServer, free_address
from tests.support.service import QUICK

CONFIG_MAPS = "/api/v1/namespaces/kube-system/configmaps"


def slice_of(server, ready=True):
    host, port = server.address
    return {
        "metadata": {"name": str(server), "resourceVersion": "5"},
        "endpoints": [{"addresses": [host], "conditions": {"ready": ready}}],
        "ports": [{"name": "other", "port": 1}, {"name": "https", "port": port}],
    }


class FakeApi(FakeServer):
    """Lists ``items``, and tells its watchers what it is given to ``send``; None or an error ends a watch.

    A new watch hears all that was sent since the last such end, as the service may begin one at any time.
    """

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.items = [slice_of(self)]
        self._events, self._news = [], threading.Condition()
        self.routes[SLICES.partition("?")[0]] = self.list_or_watch

    def send(self, event):
        with self._news:
            self._events.append(event)
            if event is None or event[0] == "ERROR":
                self._events = []
            self._news.notify_all()

    def _replay(self, events):
        for place in itertools.count():
            with self._news:
                while place >= len(events):
                    self._news.wait()
            if events[place] is None:
                return
            yield events[place]

    def answer(self, request):
        # Taken before the request is on record, so that a test that has seen a watch can reach it.
        request.events = self._events
        super().answer(request)

    def list_or_watch(self, request):
        if "watch=true" not in request.path:
            request.reply(200, json.dumps({"metadata": {"resourceVersion": "1"}, "items": self.items}))
            return
        request.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for event in self._replay(request.events):
            line = json.dumps({"type": event[0], "object": event[1]}).encode() + b"\n"
            for part in (line[:9], line[9:]):
                request.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        request.wfile.write(b"0\r\n\r\n")

    @property
    def watches(self):
        return [path for path, _, _ in self.seen("/api") if "watch=true" in path]


@pytest.fixture
def api(make_server):
    return make_server("api", kind=FakeApi)


@pytest.fixture
def follow(make_service, pki, tmp_path):
    def start(server, **pool):
        kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", server, pki.ca, token="secret")
        return make_service({"kubeconfig": kubeconfig, "check": QUICK, **pool}).start()

    return start


def test_a_watch_brings_both_families_bookmarks_and_410(api, follow, make_server):
    six, unready = make_server(address=free_address("::1")), make_server()
    service = follow(api).wait_good(api)
    service.wait(lambda: api.watches)
    for event in [("ADDED", slice_of(six)), ("ADDED", slice_of(unready, False))]:
        api.send(event)
    service.wait_listed(api, six)
    api.send(("BOOKMARK", {"metadata": {"resourceVersion": "77"}}))
    api.send(None)
    service.wait(lambda: api.watches[-1].endswith("resourceVersion=77"))
    api.send(("ERROR", {"code": 410}))
    service.wait_listed(api)
    assert service.server(six)["source"] == "dropped by kubernetes discovery"
    assert service.pool()["sources"][0]["last_error"] is None
    assert service.post("/api/pools/api/servers", {"servers": [six]}, "PUT").status == 409
    assert {headers["Authorization"] for _, headers, _ in api.requests} == {"Bearer secret"}


def test_a_watch_leaves_a_server_that_hangs(api, follow, make_server):
    other, newcomer = make_server("other", kind=FakeApi), make_server()
    api.items = [slice_of(api), slice_of(other)]
    other.items = [*api.items, slice_of(newcomer)]
    service = follow(api).wait_good(api, other)
    api.hang()
    service.wait_listed(api, other, newcomer)


def test_retry_after_is_obeyed_and_errors_show(api, follow):
    times = []

    def throttle(request):
        times.append(time.monotonic())
        request.wfile.write(b"HTTP/1.1 429 Slow\r\nRetry-After: 2\r\nContent-Length: 0\r\n\r\n")

    path = SLICES.partition("?")[0]
    api.routes[path] = throttle
    service = follow(api)
    service.wait_warning("HTTP 429")
    api.routes[path] = lambda request: times.append(time.monotonic()) or request.reply(200, '{"items": 7}')
    service.wait_warning("not understood")
    assert times[-1] - times[0] >= 2
    api.routes[path] = api.list_or_watch
    service.wait_listed(api)
    assert "not understood" in service.pool()["sources"][0]["last_error"]["detail"]


def test_endpoints_are_polled_when_slices_are_forbidden(api, follow):
    host, port = api.address
    api.routes[SLICES.partition("?")[0]] = (403, '{"message": "forbidden"}')
    api.routes[ENDPOINTS] = (
        200,
        json.dumps({"subsets": [{"addresses": [{"ip": host}], "ports": [{"port": 1}]}]}),
    )
    service = follow(api, discovery={"interval": 0.1, "port": port})
    service.wait_listed(api)
    api.routes[ENDPOINTS] = (200, "{}")
    service.wait_warning("names no server")
    assert service.server(api)["listed"] and len(api.seen("/apis")) == 1


def test_a_typo_in_the_fleets_config_map_lifts_no_drain(api, follow, make_server):
    def config_map(**data):
        return {"metadata": {"name": "lbservice-fleet", "resourceVersion": "9"}, "data": data}

    other = make_server()
    api.routes[CONFIG_MAPS], api.items = api.list_or_watch, [config_map(one=str(other))]
    service = follow(api, servers=[api, other], discovery="none", fleet=True)
    service.wait(lambda: service.server(other)["drain"])
    api.send(("MODIFIED", config_map(one='{"server": oops')))
    service.wait_warning('fleet entry "one" is not understood')
    assert service.server(other)["drain"]["fleet"]
    api.send(("DELETED", config_map()))
    service.wait_good(other)


def test_a_path_in_the_kubeconfigs_url_goes_before_checks_and_discovery(api, follow):
    api.routes = {f"/k8s/c-1{path}": route for path, route in (api.routes | {"/readyz": (200, "ok")}).items()}
    follow(f"{api}/k8s/c-1/").wait_good(api)
    assert len(api.seen("/k8s/c-1/")) == len(api.seen("/"))


@pytest.fixture
def asker(api, pki, cleanup):
    pool = PoolSettings("api", check=CheckSettings("https", ca=pki.ca))
    network = Network(reactor, pool, load_credentials(pool))
    network.servers = [free_address(), api.address]
    asker = Asker(reactor, network)
    cleanup.callback(asker.close)
    return asker


@pytest.mark.parametrize(
    ("status", "is_working", "returned"),
    [(201, False, True), (409, True, True), (409, False, False), (429, True, False), (500, True, False)],
)
@pytest_twisted.ensureDeferred
async def test_a_write_believes_a_refusal_only_from_a_working_server(
    status, is_working, returned, api, asker, monkeypatch
):
    api.routes["/thing"] = (status, "{}")
    monkeypatch.setattr(Network, "is_working", lambda self, address: is_working)
    try:
        assert (await asker.send("POST", "/thing", b"{}", "text/x")).status == status and returned
    except Fault:
        assert not returned
    assert api.seen("/thing")[0][1]["Content-Type"] == "text/x"


@pytest_twisted.ensureDeferred
async def test_a_watch_that_goes_silent_is_given_up(asker, monkeypatch):
    monkeypatch.setattr(watch, "WATCH_SECONDS", (0, 0))
    monkeypatch.setattr(watch, "_SILENT_AFTER", 0.3)
    with pytest.raises(Fault, match="went silent"):
        await within(reactor, 20, watch.Watcher(reactor, asker, SLICES, len).follow())


@pytest.mark.parametrize("objects", [1, 2], ids=["in the list", "in the watch"])
@pytest_twisted.ensureDeferred
async def test_a_bug_in_our_callback_is_not_blamed_on_the_server(objects, api, asker):
    def buggy(found):
        if len(found) == objects:
            raise KeyError("ours")

    api.send(("ADDED", {"metadata": {"name": "second", "resourceVersion": "6"}}))
    with pytest.raises(KeyError, match="ours"):
        await within(reactor, 20, watch.Watcher(reactor, asker, SLICES, buggy).follow())
