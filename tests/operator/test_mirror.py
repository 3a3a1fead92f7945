"""The operator's copy of a collection, against a server that misbehaves on cue."""

import json

import pytest

from lbservice.base.errors import UserError
from lbservice.operator.client import ApiClient
from lbservice.operator.kubeconfig import KubeContext
from lbservice.operator.mirror import Mirror


def thing(name, text=""):
    return {"metadata": {"name": name, "resourceVersion": "7"}, "text": text}


def page(*things, more=""):
    return json.dumps({"metadata": {"resourceVersion": "1", "continue": more}, "items": things})


def events(*pairs):
    return "".join(
        json.dumps({"type": kind, "object": item}, ensure_ascii=False) + "\n" for kind, item in pairs
    )


@pytest.fixture
def mirror_of(make_server):
    def make(*answers):
        server, remaining = make_server(tls=False), iter(answers)
        server.routes["/things"] = lambda request: request.reply(200, next(remaining))
        client = ApiClient(KubeContext("c", "c", {"server": f"http://{server}"}, {}))
        return Mirror(client, "/things", {}, lambda raw: json.loads(bytes(raw))["text"]), server

    return make


def test_it_reads_every_page_and_then_follows_changes(mirror_of):
    changes = events(("DELETED", thing("a")), ("MODIFIED", thing("b", "x\u2028y")), ("BOOKMARK", thing("")))
    mirror, server = mirror_of(page(thing("a"), more="next"), page(thing("b")), changes, "")
    assert mirror.items is None
    mirror.catch_up()
    assert mirror.items == {"b": "x\u2028y"}
    mirror.catch_up()
    paths = [path for path, _, _ in server.requests]
    assert "continue=next" in paths[1] and paths[3].endswith("resourceVersion=7")


@pytest.mark.parametrize("answer", [events(("ERROR", {"code": 410, "message": "too old"})), "<html>\n"])
def test_a_watch_that_fails_keeps_what_was_known_until_a_new_list(mirror_of, answer):
    mirror, _ = mirror_of(page(thing("a")), answer, page(thing("b")), "")
    with pytest.raises(UserError) as failure:
        mirror.catch_up()
    assert mirror.items == {"a": ""}
    mirror.error = str(failure.value)
    mirror.catch_up()
    assert (mirror.items, mirror.error) == ({"b": ""}, None)
