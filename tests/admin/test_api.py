"""The API of the real process."""

import copy
import http.client
import json
import socket
import subprocess
from contextlib import closing

import jsonschema
import openapi_spec_validator
from prometheus_client.parser import text_string_to_metric_families

from lbservice.admin.api import Api
from lbservice.admin.probes import Probes
from lbservice.admin.stream import MAX_STREAMS
from tests.support import needs

HOSTILE = "<script>alert(1)</script>\x1b[2J\n2026-01-01 error forged {x} %s \"'"


def strict(schema):
    """With no room for a field that the description leaves out."""
    if isinstance(schema, dict):
        if "properties" in schema and schema.get("type") == "object":
            schema["additionalProperties"] = False
        for inner in schema.values():
            strict(inner)
    elif isinstance(schema, list):
        for inner in schema:
            strict(inner)
    return schema


def test_every_route_agrees_with_the_description(service, pair, hold):
    spec = service.get("/api/openapi.json")
    openapi_spec_validator.validate(spec)
    described = {
        (path, method.upper())
        for path, item in spec["paths"].items()
        for method in item
        if method != "parameters"
    }
    routed = {
        (rule.rule.replace("<name>", "{pool}").replace("<address>", "{address}"), method)
        for app in (Api.app, Probes.app)
        for rule in app.url_map.iter_rules()
        for method in rule.methods - {"HEAD"}
    }
    assert routed == described

    a, b = pair
    hold(service)
    service.act(b, "failback")
    service.act(b, "drain", timeout=0)
    service.act(b, "undrain")
    bodies = {
        "servers": {"servers": [a, b]},
        "list": {"servers": [a, b]},
        "default": {"address": None},
        "drain": {"over": "1s", "reason": "x"},
    }
    components = strict(copy.deepcopy(spec["components"]))
    order = sorted(described - {("/api/events", "GET")}, key=lambda route: ("drain" in route[0], route))
    for path, method in order:
        operation, body = (
            spec["paths"][path][method.lower()],
            bodies.get(path.removesuffix("/preview").rpartition("/")[2]),
        )
        if body:
            schema = operation["requestBody"]["content"]["application/json"]["schema"]
            jsonschema.validate(
                json.loads(json.dumps(body, default=str)), schema | {"components": components}
            )
        good = path.format(pool="api", address=b)
        tries = [(good, body, service.token), (good, "nonsense", service.token), (good, body, None)]
        tries += [(path.format(pool="api", address=x), body, service.token) for x in ("a:1", "nonsense")]
        tries += [(path.format(pool="none", address=b), body, service.token)]
        answers = [service.request(method, *attempt) for attempt in tries]
        # Only a server that discovery has dropped can be forgotten.
        assert answers[0].status == (409 if "/forget" in path else 200), (path, answers[0].text)
        for answer in answers:
            content = operation["responses"][str(answer.status)]["content"]
            kind = answer.headers.get_content_type()
            value = answer.json if kind == "application/json" else answer.text
            jsonschema.validate(value, content[kind]["schema"] | {"components": components})


def test_curl_drains_with_no_body_or_with_json_that_it_calls_a_form(service, pair):
    url = f"http://{service.admin}/api/pools/api/servers/{pair[0]}/drain"
    curl = [needs.program("curl"), "--noproxy", "*", "-H", f"Authorization: Bearer {service.token}", url]
    for more, reason in ((["-X", "POST"], ""), (["-d", '{"Reason": " a&b=c "}'], "a&b=c")):
        done = subprocess.run([*curl, *more], capture_output=True)
        assert json.loads(done.stdout)["drain"]["reason"] == reason


def test_drain_undrain_and_failback_are_recorded_with_their_actor(service, pair, hold):
    held = hold(service, 3)
    serving, other = pair if held[0].server == "a" else pair[::-1]
    first = service.act(serving, "drain", timeout="1h", reason="kernel").json
    assert (first["connections"], first["state"]) == (3, "HEALTHY")
    assert service.act(serving, "drain", timeout="2h").json["drain"] == first["drain"]
    assert hold(service)[0].server == other.name
    assert service.act(other, "drain").status == service.act(serving, "failback").status == 409
    service.act(serving, "drain", timeout=0)
    service.wait(lambda: not service.server(serving)["connections"])
    assert [service.act(serving, "undrain").json["drain"] for _ in range(2)] == [None, None]
    assert service.act(serving, "failback").json["state"] == "ACTIVE"
    acts = [(e["kind"], e["actor"]) for e in service.history(serving)[::-1] if "actor" in e]
    assert acts == [
        (kind, "token from 127.0.0.1") for kind in ("drain", "drain", "closed", "undrain", "failback")
    ]
    service.wait(lambda: service.closings(other) == [("forced failback", 1)])


def test_a_change_says_whether_it_changed_anything_and_who_made_it(service, pair):
    a, b = pair
    server = f"servers/{a}"
    for method, path, body in [
        ("POST", f"{server}/failback", None),
        ("POST", f"{server}/drain", {"reason": "x"}),
        ("POST", f"{server}/undrain", None),
        ("PUT", "default", {"address": "127.0.0.1:1"}),
        ("PUT", "servers", {"servers": [b, a]}),
    ]:
        answers = [service.post(f"/api/pools/api/{path}", body, method).json["changed"] for _ in range(2)]
        assert answers == [True, False], path

    reason = "10\u00a0min \U0001f469\u200d\U0001f4bb"
    for name, sent in (("José Müller", "José Müller".encode()), ("Zo\ufffd", b"Zo\xeb")):
        body, headers = {"reason": f"{name}: {reason}"}, {"X-Actor": sent}
        service.request("POST", f"/api/pools/api/{server}/drain", body, service.token, headers)
        (event, *_) = service.history(a, "drain")
        assert (event["actor"], event["reason"]) == (f"{name} (token from 127.0.0.1)", body["reason"])
    assert reason in service.request("GET", f"/pools/api/{server}").text and reason in service.log

    version = service.pool()["version"]
    assert f'lbservice_build_info{{version="{version}"}} 1' in service.request("GET", "/metrics").text
    assert f"version {version}" in service.request("GET", "/").text


def test_errors_are_json_and_name_the_cause(service, pair):
    path = f"/api/pools/api/servers/{pair[0]}"
    for method, target, body, status, words in [
        ("POST", f"{path}/drain", "{", 400, "not valid JSON"),
        ("POST", f"{path}/drain", [], 400, "JSON object"),
        ("POST", f"{path}/drain", {"timout": 1}, 400, 'did you mean "timeout"'),
        ("POST", f"{path}/drain", {"timeout": 1, "over": 2}, 400, "does not fit"),
        ("POST", f"{path}/drain", {"reason": "x" * 501}, 400, "longer than"),
        ("PUT", "/api/pools/api/servers", {"servers": []}, 409, "cut this node off"),
        ("PUT", "/api/pools/api/servers", {"servers": ["::1"]}, 400, "bare IPv6"),
        ("PUT", "/api/pools/api/default", {}, 400, "is required"),
        ("GET", f"{path}/drain", None, 405, "POST"),
        ("GET", f"{path}/history?limit=x", None, 400, "limit"),
        ("GET", f"{path}/history?since=noon", None, 400, "is not a time"),
        ("GET", "/api/pools/api/servers/a:1/history?kind=drain", None, 404, "not a server"),
        ("GET", "/api/pools/nope", None, 404, "the pools are api"),
        ("GET", "/api/nope", None, 404, "no such route"),
        ("GET", "/api/pools/%ff", None, 400, "UTF-8"),
    ]:
        answer = service.request(method, target, body, service.token)
        assert (answer.status, words in answer.json["error"]) == (status, True), answer.text
    assert service.server(pair[0])["drain"] is None


def test_history_is_paged_and_outlasts_the_server_and_its_drain(service, pair):
    a, b = pair
    for _ in range(3):
        service.act(a, "undrain")
        service.act(a, "drain")
    service.set_servers(b)
    service.restart()
    paged, before = [], ""
    while before is not None:
        page = service.get(f"/api/pools/api/servers/{a}/history?limit=2&before={before}")
        paged, before = paged + page["events"], page["next"]
    assert paged == service.history(a) == sorted(paged, key=lambda event: -event["id"])
    assert (paged[0]["kind"], paged[-1]["kind"]) == ("removed", "added")
    assert service.request("GET", f"/pools/api/servers/{a}").status == 200
    assert service.pool()["absent_drains"] == [str(a)]
    assert service.act(a, "undrain").status == 200 and service.pool()["absent_drains"] == []


def open_events(service, last_seen=None):
    connection = http.client.HTTPConnection(*service.admin, timeout=20)
    connection.request("GET", "/api/events", headers={"Last-Event-ID": last_seen} if last_seen else {})
    return connection, connection.getresponse()


def next_event(response, kind):
    while line := response.readline():
        if line.startswith(b"data:") and (event := json.loads(line[5:]))["kind"] == kind:
            return event
    raise AssertionError("the stream ended")


def test_events_stream_live_and_resume_across_a_restart(service, pair):
    connection, response = open_events(service)
    with closing(connection):
        service.act(pair[0], "drain", reason=HOSTILE)
        seen = next_event(response, "drain")
    assert seen["reason"] == HOSTILE
    service.act(pair[0], "undrain")
    connection, response = open_events(service.restart(), seen["id"])
    with closing(connection):
        assert next_event(response, "undrain") == service.history(pair[0], "undrain")[0]


def test_streams_are_bounded_and_a_stalled_one_catches_up_whole(service, pair, cleanup):
    sock = cleanup.enter_context(socket.socket())
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    sock.connect(service.admin)
    sock.settimeout(20)
    sock.sendall(b"GET /api/events HTTP/1.0\r\n\r\n")
    stream = cleanup.enter_context(sock.makefile("rb"))
    assert b"200" in stream.readline()
    for number in range(300):
        service.act(pair[0], "drain", reason=f"{number} " + "\U0001f600" * 480)
    assert [next_event(stream, "drain")["reason"].split()[0] for _ in range(300)] == list(
        map(str, range(300))
    )

    statuses = []
    for _ in range(MAX_STREAMS):
        connection, response = open_events(service)
        cleanup.callback(connection.close)
        statuses.append(response.status)
    assert statuses == [200] * (MAX_STREAMS - 1) + [503]


def test_a_removed_server_shows_as_such_while_it_has_connections(service, pair, hold):
    (client,) = hold(service)
    assert ">removed<" not in service.request("GET", "/").text
    service.set_servers(*(server for server in pair if server.name != client.server))
    assert service.request("GET", "/").text.count('<span class="tag">removed</span>') == 1


def test_foreign_text_stays_text_in_pages_logs_and_terminals(service, pair):
    a, b = pair
    service.act(a, "drain", reason=HOSTILE + "\ud800")
    b.readiness = (500, HOSTILE)
    service.wait_state(b, "FAILED")
    for path in ("/", f"/pools/api/servers/{a}", f"/pools/api/servers/{b}"):
        page = service.request("GET", path).text
        assert "&lt;script&gt;alert(1)" in page and "<script>alert" not in page
    for text in (service.log, service.command("status").stdout, service.command("history", a).stdout):
        assert "\\x1b[2J" in text and "\x1b" not in text and "\n2026-01-01" not in text


def test_metrics_and_probes_follow_the_pool(service, pair, hold):
    def samples():
        families = text_string_to_metric_families(service.request("GET", "/metrics").text)
        return {
            (s.name.removeprefix("lbservice_"), *s.labels.values()): s.value
            for f in families
            for s in f.samples
        }

    a, b = pair
    service.act(a, "failback")
    hold(service, 2)
    now = samples()
    assert now["loadbalancer_server_connections", "api", str(a)] == 2
    assert [now["loadbalancer_server_health", "api", str(server)] for server in pair] == [7, 6]
    assert now["loadbalancer_dial_duration_seconds_count", "api", "success"] == 2
    assert now["checks_total", "api", "pass", str(a)] >= 2
    assert now["server_certificate_expiry_timestamp_seconds", "api", str(a)] > 2e9
    assert 0 < now["server_certificate_start_timestamp_seconds", "api", str(a)] < 2e9
    assert service.request("GET", "/readyz").status == 200

    service.act(a, "drain", timeout=0, force=True)
    service.wait(lambda: not service.server(a)["connections"])
    b.readiness = (500, "")
    service.wait_state(b, "FAILED")
    hold(service)
    service.set_servers(b)
    now = samples()
    assert (now["last_resort_dials_total", "api"], now["transitions_total", "api", str(b), "FAILED"]) == (
        1,
        1,
    )
    assert not any(str(a) in key for key in now)
    assert [service.request("GET", path).status for path in ("/readyz", "/healthz")] == [503, 200]
