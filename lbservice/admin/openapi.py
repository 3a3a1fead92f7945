"""The description of the API. A test holds every route and every answer to it."""

import re
from importlib.metadata import version
from typing import Any

import msgspec

from lbservice.admin import documents
from lbservice.config.values import LONGEST_REASON
from lbservice.registry.events import Kind

Schema = dict[str, Any]

MAX_PAGE = 1000
_VERSION = version("lbservice")

_TEXT, _FLAG, _COUNT = {"type": "string"}, {"type": "boolean"}, {"type": "integer"}
_TIME = {"type": "string", "format": "date-time"}
_DURATION = {"type": ["number", "string"], "description": 'Seconds, or such as "250ms" or "1m30s".'}
_ERRORS = {
    400: "The request is malformed.",
    401: "A token is needed.",
    403: "The token, the Host or the Origin is not allowed.",
    404: "There is no such pool or server.",
    409: "The present state forbids it.",
    413: "The body is over 64 KiB.",
    503: "It cannot be stored or served just now.",
}


def _object(required: dict[str, Any], optional: dict[str, Any] | None = None) -> Schema:
    return {"type": "object", "required": list(required), "properties": required | (optional or {})}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _schemas() -> Schema:
    answers = [documents.Error, documents.Pools, documents.History, documents.LoginLink]
    _, schemas = msgspec.json.schema_components(
        answers, schema_hook=lambda _: _TIME, ref_template="#/components/schemas/{name}"
    )
    # The API calls a PoolSnapshot a Pool.
    return dict(msgspec.json.decode(msgspec.json.encode(schemas).replace(b"Snapshot", b"")))


def _json(schema: Any) -> Schema:
    return {"application/json": {"schema": schema}}


def _read(summary: str, content: Schema, *errors: int, parameters: list[Schema] | None = None) -> Schema:
    responses = {"200": {"description": "Done.", "content": content}}
    for status in sorted({401, 403, *errors}):
        responses[str(status)] = {"description": _ERRORS[status], "content": _json(_ref("Error"))}
    return {"summary": summary, "responses": responses, "parameters": parameters or []}


def _change(summary: str, answer: str, body: Schema | None = None) -> Schema:
    operation = _read(summary, _json(_ref(answer)), *_ERRORS)
    operation["security"] = [{"token": []}]
    if body:
        operation["requestBody"] = {"required": bool(body["required"]), "content": _json(body)}
    return operation


def _parameter(name: str, place: str, schema: Any) -> Schema:
    return {"name": name, "in": place, "required": place == "path", "schema": schema}


def _paths() -> dict[str, Schema]:
    pool = "/api/pools/{pool}"
    server = pool + "/servers/{address}"
    over = _object({}, {"over": _DURATION})
    reason = _TEXT | {"maxLength": LONGEST_REASON}
    drain = _object({}, {"timeout": _DURATION, "over": _DURATION, "reason": reason, "force": _FLAG})
    paging = [
        _parameter("limit", "query", _COUNT | {"minimum": 1, "maximum": MAX_PAGE, "default": 100}),
        _parameter("before", "query", _COUNT),
        _parameter("kind", "query", {"enum": list(Kind)}),
    ]
    resume = [_parameter("Last-Event-ID", "header", _COUNT)]
    text = {"text/plain": {"schema": _TEXT}}
    return {
        "/api/pools": {"get": _read("Every pool.", _json(_ref("Pools")))},
        pool: {"get": _read("One pool.", _json(_ref("Pool")), 404)},
        f"{pool}/servers": {
            "put": _change(
                "Replace the list.", "Pool", _object({"servers": {"type": "array", "items": _TEXT}})
            )
        },
        f"{pool}/default": {
            "put": _change("Set the default.", "Pool", _object({"address": {"type": ["string", "null"]}}))
        },
        f"{pool}/failback": {"post": _change("Move every connection to the best server.", "Pool", over)},
        server: {"get": _read("One server.", _json(_ref("Server")), 400, 404)},
        f"{server}/history": {
            "get": _read("Its events, newest first.", _json(_ref("History")), 400, 404, parameters=paging)
        },
        f"{server}/drain": {
            "post": _change("Give it no new connection, and close its open ones.", "Server", drain)
        },
        f"{server}/undrain": {"post": _change("Lift its drain.", "Server")},
        f"{server}/failback": {"post": _change("Move every connection to it.", "Server", over)},
        "/api/reload": {"post": _change("Read the file again.", "Pools")},
        "/api/login-link": {"post": _change("A link that logs a browser in, once.", "LoginLink")},
        "/api/events": {
            "get": _read(
                "Each data line is an Event.", {"text/event-stream": {}}, 400, 503, parameters=resume
            )
        },
        "/api/openapi.json": {"get": _read("This description.", _json({"type": "object"}))},
        "/metrics": {"get": _read("Prometheus metrics.", text)},
        "/healthz": {"get": _read("The process is alive.", text) | {"security": []}},
        "/readyz": {"get": _read("Every pool has a good server.", text, 503) | {"security": []}},
    }


def describe_api(prefix: str) -> Schema:
    paths = _paths()
    for path, item in paths.items():
        item["parameters"] = [_parameter(name, "path", _TEXT) for name in re.findall(r"{(\w+)}", path)]
    return {
        "openapi": "3.1.0",
        "info": {"title": "lbservice", "version": _VERSION},
        "servers": [{"url": prefix or "/"}],
        # On a loopback listener, reading needs no token.
        "security": [{}, {"token": []}],
        "paths": paths,
        "components": {
            "schemas": _schemas(),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
