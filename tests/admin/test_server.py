"""The internal methods of Twisted that the admin site's server overrides."""

from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport
from twisted.web import http, server
from twisted.web.resource import Resource

from lbservice.admin.server import BoundedChannel, Request, Site

INTERNAL = {
    server.Request: ["gotLength", "handleContentChunk"],
    http.HTTPChannel: ["headerReceived", "requestDone"],
}
PUBLIC = {"process", "connectionMade", "connectionLost", "dataReceived"}


def test_no_other_method_is_overridden():
    for ours, theirs in ((Request, server.Request), (BoundedChannel, http.HTTPChannel)):
        methods = {name for name, value in vars(ours).items() if type(value).__name__ == "function"}
        assert {name for name in methods if hasattr(theirs, name)} - PUBLIC == set(INTERNAL[theirs])


def test_twisted_still_calls_them_in_this_order_and_with_these_arguments(monkeypatch):
    calls = []

    def spy(owner, name):
        original = getattr(owner, name)

        def record(self, argument):
            calls.append((name, Request if isinstance(argument, Request) else argument))
            return original(self, argument)

        monkeypatch.setattr(owner, name, record)

    for owner, names in INTERNAL.items():
        for name in names:
            spy(owner, name)
    clock, page, transport = Clock(), Resource(), StringTransport()
    page.isLeaf, page.render = True, lambda request: b"ok"
    channel = Site(clock, page).buildProtocol(None)
    channel.makeConnection(transport)
    channel.dataReceived(b"GET / HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi" * 2)
    assert calls == [
        ("headerReceived", b"Content-Length: 2"),
        ("gotLength", 2),
        ("handleContentChunk", b"hi"),
    ]
    assert transport.value().count(b"200 OK") == 1
    clock.advance(0)
    assert calls[3] == ("requestDone", Request) and transport.value().count(b"200 OK") == 2
