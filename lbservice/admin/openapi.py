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
_IN_PATH = {"pool": _TEXT | {"examples": ["api"]}, "address": bodies.ADDRESS}
_ERRORS = {
    400: "The request is malformed.",
    401: "A token is needed.",
    403: "The token, the Host or the Origin is not allowed.",
    404: "There is no such pool or server.",
    409: "The request is refused as things stand. The error says why.",
    413: "The body is over 64 KiB.",
    503: "The change cannot be stored, or the answer cannot be given, just now.",
}


def _parameter(name: str, place: str, schema: Any) -> Schema:
    if place != "path":
        schema = {"anyOf": [schema, {"const": "", "description": "The same as leaving it out."}]}
    return {"name": name, "in": place, "required": place == "path", "schema": schema}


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

    def read(self, summary: str, answer: Schema | type, *errors: int, takes: Sequence[Schema] = ()) -> Schema:
        content = answer if isinstance(answer, dict) else self.json(answer)
        responses = {"200": {"description": "Done.", "content": content}}
        for status in sorted({401, 403, *errors}):
            responses[str(status)] = {"description": _ERRORS[status], "content": self.json(documents.Error)}
        return {"summary": summary, "responses": responses, "parameters": takes}

    def change(self, summary: str, answer: type, body: type[msgspec.Struct] = bodies.Nothing) -> Schema:
        operation: Schema = self.read(summary, answer, *_ERRORS) | {"security": [{"token": []}]}
        if body is not bodies.Nothing:
            required = any(field.required for field in msgspec.structs.fields(body))
            content = self.json(body)
            schema = content["application/json"]["schema"]
            if body is not bodies.ServersBody:
                content["application/json"]["schema"] = {"anyOf": [schema, {"type": "null"}]}
            operation["requestBody"] = {"required": required, "content": content}
        return operation


def _paths(operations: _Operations) -> dict[str, Schema]:
    read, change = operations.read, operations.change
    pool, server = POOL_PATH, SERVER_PATH
    limit = {
        "type": "integer",
        "minimum": 1,
        "maximum": 10**9,
        "description": f"How many to list. The default is 100, and a page holds {MAX_PAGE} at most.",
    }
    paging = [_parameter("limit", "query", limit), _parameter("before", "query", _EVENT_ID)]
    moment = {"type": "string", "format": "moment", "examples": ["2026-03-01T12:00:00Z", "2h"]}
    paging += [_parameter("since", "query", moment), _parameter("until", "query", moment)]
    period = [
        _parameter(
            "since", "query", moment | {"description": "When the period begins. The default is 30 days ago."}
        )
    ]
    events = [*paging, _parameter("kind", "query", {"enum": list(KINDS)})]
    client = {"type": "string", "format": "ip-and-port", "examples": ["127.0.0.1:50312"]}
    filters = {"server": bodies.ADDRESS, "client": client, "limit": limit, "after": _EVENT_ID}
    listing = [_parameter(name, "query", schema) for name, schema in filters.items()]
    resume = [_parameter("Last-Event-ID", "header", _EVENT_ID)]
    text, stream = {"text/plain": {"schema": _TEXT}}, {"text/event-stream": {"schema": _TEXT}}
    rehearse = "Say what the change would do, and change nothing."
    changes = {}
    for kind, parent in ROUTES:
        answer = documents.ChangedPool if parent == pool else documents.ChangedServer
        described = change(kind.offered[parent], answer, kind.body_type)
        changes[f"{parent}/{kind.name}"] = {kind.method.lower(): described}
        changes[kind.preview_path(parent)] = {"post": change(rehearse, Preview, kind.body_type)}

    return {
        "/api/pools": {"get": read("Get every pool.", documents.Pools)},
        pool: {"get": read("Get one pool.", PoolSnapshot, 400, 404)},
        f"{pool}/history": {
            "get": read("List its events, newest first.", documents.History, 400, 404, 503, takes=events)
        },
        f"{pool}/incidents": {
            "get": read(
                "List the pool's incidents, newest first.", documents.Incidents, 400, 404, 503, takes=paging
            )
        },
        f"{pool}/totals": {
            "get": read(
                "Add up a period's outages and ended connections.", Totals, 400, 404, 503, takes=period
            )
        },
        f"{pool}/connections": {
            "get": read(
                "List the pool's open connections, oldest first.", Connections, 400, 404, takes=listing
            )
        },
        server: {"get": read("Get one server.", ServerSnapshot, 400, 404)},
        f"{server}/history": {
            "get": read("List its events, newest first.", documents.History, 400, 404, 503, takes=events)
        },
        f"{server}/drill": {
            "post": change(
                "Record in the history that a drill begins.", documents.ChangedServer, bodies.DrillBody
            )
        },
        **changes,
        "/api/reload/preview": {"post": change(rehearse, ReloadPreview)},
        "/api/reload": {"post": change("Read the settings file again.", documents.ChangedPools)},
        "/api/login-link": {"post": change("Make a link that logs a browser in, once.", documents.LoginLink)},
        "/api/events": {
            "get": read("Stream the events. Each data line is an Event.", stream, 400, 503, takes=resume)
        },
        "/api/settings": {
            "get": read("Get the settings, for a bug report. The fields may change.", operations.json(dict))
        },
        "/api/openapi.json": {"get": read("Get this description of the API.", operations.json(dict))},
        "/metrics": {"get": read("Get the Prometheus metrics.", text)},
        "/healthz": {"get": read("Answers 200 while the process is alive.", text) | {"security": []}},
        "/readyz": {
            "get": read("Answers 200 if every pool has a good server.", text, 503) | {"security": []}
        },
    }


@cache
def describe_api(prefix: str) -> msgspec.Raw:
    operations = _Operations()
    paths = _paths(operations)
    for path, item in paths.items():
        item["parameters"] = [_parameter(n, "path", _IN_PATH[n]) for n in re.findall(r"{(\w+)}", path)]
    description = {
        "openapi": "3.1.0",
        "info": {"title": "lbservice", "version": VERSION},
        "servers": [{"url": prefix or "/"}],
        # On a loopback listener, reading needs no token.
        "security": [{}, {"token": []}],
        "paths": paths,
        "components": {
            "schemas": operations.schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
    # The schemas of PoolSnapshot and ServerSnapshot are published as Pool and Server.
    return msgspec.Raw(msgspec.json.encode(description).replace(b'Snapshot"', b'"'))
