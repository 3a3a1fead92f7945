"""The description of the API. A test holds every route and every answer to it."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import msgspec

from lbservice.admin import documents
from lbservice.base.totals import Totals
from lbservice.reporting.build import VERSION
from lbservice.reporting.connections import Connections
from lbservice.reporting.previews import Preview, ReloadPreview
from lbservice.reporting.snapshot import PoolSnapshot, ServerSnapshot
from lbservice.service import bodies
from lbservice.service.operations import POOL_PATH, ROUTES, SERVER_PATH
from lbservice.store.records import KINDS

Schema = dict[str, Any]

MAX_PAGE = 1000

_TEXT = {"type": "string"}
_TIME = {"type": "string", "format": "date-time"}
_EVENT_ID = {"type": "integer", "minimum": 0, "maximum": 10**18 - 1}
_MOMENT = {"type": "string", "format": "moment", "examples": ["2026-03-01T12:00:00Z", "2h"]}
_CLIENT = {"type": "string", "format": "ip-and-port", "examples": ["127.0.0.1:50312"]}
_INTRODUCTION = (
    "lbservice is a failover load balancer. This API shows and changes the one that runs on this node."
    " It has one or more pools, each a set of interchangeable servers."
    " The manual's glossary explains the other words that are used here."
)
_TOKEN = (
    "The admin token, which is the file `admin-token` in the state folder. Every change needs it."
    " Reading needs a token too, unless the site listens on loopback and has no `admin.public_url`."
)
_ERRORS = {
    400: "The request is malformed.",
    401: "A token is needed.",
    403: "The token, the Host or the Origin is not allowed.",
    404: "There is no such pool or server.",
    409: "The request is refused as things stand. The error says why.",
    413: "The body is over 64 KiB.",
    503: "The service cannot store the change or give the answer just now. Try again later.",
}


def _parameter(name: str, schema: Any, description: str, place: str = "query") -> Schema:
    if place != "path":
        schema = {"anyOf": [schema, {"const": "", "description": "The same as leaving it out."}]}
    return {
        "name": name,
        "in": place,
        "description": description,
        "required": place == "path",
        "schema": schema,
    }


_IN_PATH = {
    "pool": _parameter("pool", _TEXT | {"examples": ["api"]}, "The pool's name.", "path"),
    "address": _parameter("address", bodies.ADDRESS, "The server, as host:port.", "path"),
}
_LIMIT = _parameter(
    "limit",
    {"type": "integer", "minimum": 1, "maximum": 10**9},
    f"How many to list. The default is 100, and a page holds {MAX_PAGE} at most.",
)
_NEXT_PAGE = "To get the next page, give the field `next` of the page that you have."
_PAGING = [
    _LIMIT,
    _parameter("before", _EVENT_ID, _NEXT_PAGE),
    _parameter("since", _MOMENT, "Leave out what was over before this. Give a time, or an age such as `2h`."),
    _parameter("until", _MOMENT, "Leave out what began after this. Give a time, or an age such as `2h`."),
]
_KIND = _parameter("kind", {"enum": list(KINDS)}, "List only the events of this kind.")
_PERIOD = _parameter(
    "since",
    _MOMENT,
    "When the period begins. Give a time, or an age such as `7d`. The default is 30 days ago.",
)
_CONNECTION_FILTERS = [
    _parameter("server", bodies.ADDRESS, "List only the connections to this server, given as host:port."),
    _parameter("client", _CLIENT, "List only the connection from this IP address and port."),
    _LIMIT,
    _parameter("after", _EVENT_ID, _NEXT_PAGE),
]
_RESUME = _parameter(
    "Last-Event-ID",
    _EVENT_ID,
    "To resume a stream, give the id of the last event that you received.",
    "header",
)


class _Operations:
    """Describes operations, and collects the schemas that they refer to."""

    def __init__(self) -> None:
        self.schemas: Schema = {}

    def json(self, document: type) -> Schema:
        (schema,), components = msgspec.json.schema_components(
            [document], schema_hook=lambda _: _TIME, ref_template="#/components/schemas/{name}"
        )
        self.schemas |= components
        return {"application/json": {"schema": schema}}

    def read(
        self, description: str, answer: Schema | type, *errors: int, takes: Sequence[Schema] = ()
    ) -> Schema:
        """The description's first sentence is also the operation's summary."""
        content = answer if isinstance(answer, dict) else self.json(answer)
        responses = {"200": {"description": "Done.", "content": content}}
        for status in sorted({401, 403, *errors}):
            responses[str(status)] = {"description": _ERRORS[status], "content": self.json(documents.Error)}
        summary = description.partition(". ")[0].removesuffix(".")
        return {"summary": summary, "description": description, "responses": responses, "parameters": takes}

    def change(self, description: str, answer: type, body: type[msgspec.Struct] = bodies.Nothing) -> Schema:
        operation: Schema = self.read(description, answer, *_ERRORS) | {"security": [{"token": []}]}
        if body is not bodies.Nothing:
            required = any(field.required for field in msgspec.structs.fields(body))
            content = self.json(body)
            schema = content["application/json"]["schema"]
            if body is not bodies.ServersBody:
                content["application/json"]["schema"] = {"anyOf": [schema, {"type": "null"}]}
            operation["requestBody"] = {"required": required, "content": content}
        return operation


def _changes(operations: _Operations) -> dict[str, Schema]:
    change = operations.change
    paths = {}
    for kind, parent in ROUTES:
        path, method = f"{parent}/{kind.name}", kind.method
        answer = documents.ChangedPool if parent == POOL_PATH else documents.ChangedServer
        paths[path] = {method.lower(): change(kind.offered[parent], answer, kind.body_type)}
        paths[kind.preview_path(parent)] = {"post": change(_previews(method, path), Preview, kind.body_type)}
    drill = (
        "Record in the history that a drill begins. `lbservice drill` calls this. It changes nothing else."
    )
    reload = "Read the settings file again. A bad file is refused, and the settings in force then stay."
    login = "Make a link that logs a browser in to the dashboard."
    return paths | {
        f"{SERVER_PATH}/drill": {"post": change(drill, documents.ChangedServer, bodies.DrillBody)},
        "/api/reload/preview": {"post": change(_previews("POST", "/api/reload"), ReloadPreview)},
        "/api/reload": {"post": change(reload, documents.ChangedPools)},
        "/api/login-link": {"post": change(login, documents.LoginLink)},
    }


def _previews(method: str, path: str) -> str:
    return (
        f"Preview `{method} {path}`. This says what that request would do, and changes nothing."
        " It is refused if that request would be."
    )


def _readings(operations: _Operations) -> dict[str, Schema]:
    read, pool, server = operations.read, POOL_PATH, SERVER_PATH
    text, stream = {"text/plain": {"schema": _TEXT}}, {"text/event-stream": {"schema": _TEXT}}
    readings = {
        "/api/pools": read("Get every pool, with its status and its servers.", documents.Pools),
        pool: read("Get one pool, with its status and its servers.", PoolSnapshot, 400, 404),
        f"{pool}/history": read(
            "List the events of the pool and its servers, newest first.",
            documents.History,
            400,
            404,
            503,
            takes=[*_PAGING, _KIND],
        ),
        f"{pool}/incidents": read(
            "List the pool's incidents, newest first. An incident is one stretch of trouble.",
            documents.Incidents,
            400,
            404,
            503,
            takes=_PAGING,
        ),
        f"{pool}/totals": read(
            "Add up a period's outages, availability and ended connections. The period ends now.",
            Totals,
            400,
            404,
            503,
            takes=[_PERIOD],
        ),
        f"{pool}/connections": read(
            "List the pool's open connections, oldest first."
            " A client that is still waiting for a server is not listed.",
            Connections,
            400,
            404,
            takes=_CONNECTION_FILTERS,
        ),
        server: read("Get one server, with its state and its latest check.", ServerSnapshot, 400, 404),
        f"{server}/history": read(
            "List the server's events, newest first. This also works for a server that has left the pool.",
            documents.History,
            400,
            404,
            503,
            takes=[*_PAGING, _KIND],
        ),
        "/api/events": read(
            "Stream the events as they happen. They are server-sent events, each with an Event as its data.",
            stream,
            400,
            503,
            takes=[_RESUME],
        ),
        "/api/settings": read(
            "Get the settings in force, without secrets. This is for bug reports, and its fields may change.",
            operations.json(dict),
        ),
        "/api/openapi.json": read("Get this description of the API.", operations.json(dict)),
        "/metrics": read("Get the Prometheus metrics.", text),
        "/healthz": read("Ask whether the process is alive. If it is, the answer is 200.", text)
        | {"security": []},
        "/readyz": read(
            "Ask whether every pool has a good server. The answer is 200 if so, and otherwise 503.", text, 503
        )
        | {"security": []},
    }
    return {path: {"get": reading} for path, reading in readings.items()}


@cache
def describe_api(prefix: str) -> msgspec.Raw:
    operations = _Operations()
    paths = _readings(operations) | _changes(operations)
    for path, item in paths.items():
        item["parameters"] = [_IN_PATH[name] for name in re.findall(r"{(\w+)}", path)]
    description = {
        "openapi": "3.1.0",
        "info": {"title": "lbservice", "version": VERSION, "description": _INTRODUCTION},
        "servers": [{"url": prefix or "/"}],
        "security": [{}, {"token": []}],
        "paths": paths,
        "components": {
            "schemas": operations.schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "description": _TOKEN}},
        },
    }
    # The schemas of PoolSnapshot and ServerSnapshot are published as Pool and Server.
    return msgspec.Raw(msgspec.json.encode(description).replace(b'Snapshot"', b'"'))
