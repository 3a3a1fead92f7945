"""The JSON API, the metrics and the probes."""

import json

from klein import Klein
from twisted.python.failure import Failure

from lbservice.admin.access import AccessControl
from lbservice.admin.documents import changed_server_document, event_document, pool_document, server_document
from lbservice.admin.metrics import CONTENT_TYPE, Metrics
from lbservice.admin.openapi import MAX_PAGE, describe_api
from lbservice.admin.requests import (
    DRAIN_KEYS,
    event_id,
    event_kind,
    json_fields,
    query_of,
    read_drain,
    set_error_status,
    shielded,
)
from lbservice.admin.server import Request
from lbservice.admin.stream import EventStream
from lbservice.base.address import parse_address
from lbservice.base.errors import Unavailable
from lbservice.config import values
from lbservice.config.fields import Fields
from lbservice.service.balancer import Balancer
from lbservice.service.control import Control
from lbservice.service.pool import Pool

_POOL = "/api/pools/<name>"
_SERVER = f"{_POOL}/servers/<address>"
_GET, _POST, _PUT = ["GET"], ["POST"], ["PUT"]


def answer(request: Request, document: object) -> bytes:
    body = json.dumps(document).encode() + b"\n"
    request.setHeader("Content-Type", "application/json")
    request.setHeader("Content-Length", str(len(body)))
    return body


class Api:
    app = Klein()

    def __init__(self, balancer: Balancer, access: AccessControl, url: str) -> None:
        self._balancer = balancer
        self._access = access
        self._url = url
        self._metrics = Metrics(balancer)

    @app.handle_errors(Exception)
    def error(self, request: Request, failure: Failure) -> bytes:
        return answer(request, {"error": set_error_status(request, failure)})

    def _actor(self, request: Request) -> str:
        return self._access.require_admin(request, request.header("X-CSRF-Token"))

    def _pool_to_read(self, request: Request, name: str) -> Pool:
        self._access.require_reader(request)
        return self._balancer.pool(name)

    def _answer_pool(self, request: Request, pool: Pool) -> bytes:
        return answer(request, pool_document(pool, self._balancer.warnings))

    def _answer_pools(self, request: Request) -> bytes:
        warnings = self._balancer.warnings
        return answer(
            request, {"pools": [pool_document(pool, warnings) for pool in self._balancer.pools.values()]}
        )

    @app.route("/api/pools", methods=_GET)
    def pools(self, request: Request) -> bytes:
        self._access.require_reader(request)
        return self._answer_pools(request)

    @app.route(_POOL, methods=_GET)
    def pool(self, request: Request, name: str) -> bytes:
        return self._answer_pool(request, self._pool_to_read(request, name))

    @app.route(_SERVER, methods=_GET)
    def server(self, request: Request, name: str, address: str) -> bytes:
        pool = self._pool_to_read(request, name)
        return answer(request, server_document(pool, pool.registry.find(parse_address(address))))

    @app.route(f"{_SERVER}/history", methods=_GET)
    async def history(self, request: Request, name: str, address: str) -> bytes:
        pool, server = self._pool_to_read(request, name), parse_address(address)
        query = Fields(query_of(request), ["limit", "before", "kind"])
        limit = min(query.get("limit", values.integer(1, 10**9), 100), MAX_PAGE)
        before, kind = query.get("before", event_id, None), query.get("kind", event_kind, None)
        records, next_page = await pool.shared.history.page(pool.name, str(server), limit, before, kind)
        if not records and before is None and kind is None:
            pool.registry.find(server)
        return answer(request, {"events": [event_document(record) for record in records], "next": next_page})

    @app.route(f"{_POOL}/servers", methods=_PUT)
    async def set_servers(self, request: Request, name: str) -> bytes:
        actor, pool = self._actor(request), self._balancer.pool(name)
        servers = json_fields(request, ["servers"]).need("servers", values.addresses)
        await shielded(Control(pool).set_servers(lambda _: servers, actor))
        return self._answer_pool(request, pool)

    @app.route(f"{_POOL}/default", methods=_PUT)
    async def set_default(self, request: Request, name: str) -> bytes:
        actor, pool = self._actor(request), self._balancer.pool(name)
        fields = json_fields(request, ["address"])
        if not fields.mentions("address") and request.body.strip() != b"null":
            raise fields.error("address", "is required; null means no default")
        await shielded(Control(pool).set_default(fields.get("address", values.address, None), actor))
        return self._answer_pool(request, pool)

    @app.route(f"{_POOL}/failback", methods=_POST)
    @app.route(f"{_SERVER}/failback", methods=_POST)
    def failback(self, request: Request, name: str, address: str | None = None) -> bytes:
        actor, pool = self._actor(request), self._balancer.pool(name)
        target = parse_address(address) if address else None
        Control(pool).failback(
            target, json_fields(request, ["over"]).get("over", values.duration, 0.0), actor
        )
        return (
            answer(request, changed_server_document(pool, target))
            if target
            else self._answer_pool(request, pool)
        )

    @app.route(f"{_SERVER}/drain", methods=_POST)
    async def drain(self, request: Request, name: str, address: str) -> bytes:
        actor, pool, server = self._actor(request), self._balancer.pool(name), parse_address(address)
        await shielded(Control(pool).drain(server, read_drain(json_fields(request, DRAIN_KEYS)), actor))
        return answer(request, changed_server_document(pool, server))

    @app.route(f"{_SERVER}/undrain", methods=_POST)
    async def undrain(self, request: Request, name: str, address: str) -> bytes:
        actor, pool, server = self._actor(request), self._balancer.pool(name), parse_address(address)
        json_fields(request, [])
        await shielded(Control(pool).undrain(server, actor))
        return answer(request, changed_server_document(pool, server))

    @app.route("/api/reload", methods=_POST)
    async def reload(self, request: Request) -> bytes:
        await shielded(self._balancer.reload(self._actor(request)))
        return self._answer_pools(request)

    @app.route("/api/login-link", methods=_POST)
    def login_link(self, request: Request) -> bytes:
        self._actor(request)
        base = self._balancer.configuration.settings.admin.public_url or self._url
        return answer(request, {"url": f"{base}/login?code={self._access.issue_link()}"})

    @app.route("/api/events", methods=_GET)
    async def events(self, request: Request) -> None:
        self._access.require_reader(request)
        shared, name = self._balancer.shared, "Last-Event-ID"
        last_seen = Fields({name: request.header(name)}, [name]).get(name, event_id, None)
        if request.method == b"GET":
            await EventStream(shared.reactor, shared.history, request, last_seen).run()

    @app.route("/api/openapi.json", methods=_GET)
    def openapi(self, request: Request) -> bytes:
        self._access.require_reader(request)
        return answer(request, describe_api(self._access.prefix))

    @app.route("/metrics", methods=_GET)
    async def metrics(self, request: Request) -> bytes:
        self._access.require_reader(request)
        request.setHeader("Content-Type", CONTENT_TYPE)
        return await self._metrics.render()

    @app.route("/healthz", methods=_GET)
    def healthz(self, request: Request) -> bytes:
        request.setHeader("Content-Type", "text/plain")
        return b"ok\n"

    @app.route("/readyz", methods=_GET)
    def readyz(self, request: Request) -> bytes:
        if self._balancer.stopping:
            raise Unavailable("the service is stopping")
        if lacking := [name for name, pool in self._balancer.pools.items() if not pool.registry.good]:
            raise Unavailable(f"no good server in: {', '.join(lacking)}")
        request.setHeader("Content-Type", "text/plain")
        return b"ok\n"
