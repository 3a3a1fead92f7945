"""The JSON API."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from klein import Klein
from msgspec.structs import replace
from twisted.python.failure import Failure

from lbservice.admin import bodies, documents
from lbservice.admin.access import AccessControl
from lbservice.admin.bodies import read_json
from lbservice.admin.documents import answer
from lbservice.admin.openapi import MAX_PAGE, describe_api
from lbservice.admin.requests import (
    answer_error,
    event_id,
    event_kind,
    query_of,
    shielded,
)
from lbservice.admin.server import Request
from lbservice.admin.stream import EventStream
from lbservice.base.address import parse_address
from lbservice.config import values
from lbservice.config.fields import Fields
from lbservice.reporting.reader import PoolReader, ServiceReader
from lbservice.reporting.snapshot import PoolSnapshot
from lbservice.service.control import Control
from lbservice.store.history import History

_POOL = "/api/pools/<name>"
_SERVER = f"{_POOL}/servers/<address>"
_GET, _POST, _PUT = ["GET"], ["POST"], ["PUT"]


@dataclass(eq=False)
class Api:
    app = Klein()

    _service: ServiceReader
    _history: History
    _control: Callable[[str], Control]
    _reload: Callable[[str], Coroutine[Any, Any, None]]
    _access: AccessControl
    _url: str

    @app.handle_errors(Exception)
    def error(self, request: Request, failure: Failure) -> bytes:
        return answer_error(request, failure)

    def _actor(self, request: Request) -> str:
        return self._access.require_admin(request, request.header("X-CSRF-Token"))

    def _pool_to_read(self, request: Request, name: str) -> PoolReader:
        self._access.require_reader(request)
        return self._service.pool(name)

    def _document(self, pool: PoolReader) -> PoolSnapshot:
        snapshot = pool.snapshot()
        return replace(snapshot, warnings=snapshot.warnings + self._service.process().warnings)

    def _answer_pools(self, request: Request) -> bytes:
        return answer(request, documents.Pools([self._document(pool) for pool in self._service.pools()]))

    @app.route("/api/pools", methods=_GET)
    def pools(self, request: Request) -> bytes:
        self._access.require_reader(request)
        return self._answer_pools(request)

    @app.route(_POOL, methods=_GET)
    def pool(self, request: Request, name: str) -> bytes:
        return answer(request, self._document(self._pool_to_read(request, name)))

    @app.route(_SERVER, methods=_GET)
    def server(self, request: Request, name: str, address: str) -> bytes:
        return answer(request, self._pool_to_read(request, name).server(parse_address(address)))

    @app.route(f"{_SERVER}/history", methods=_GET)
    async def history(self, request: Request, name: str, address: str) -> bytes:
        pool, server = self._pool_to_read(request, name), parse_address(address)
        query = Fields(query_of(request), ["limit", "before", "kind"])
        limit = min(query.get("limit", values.integer(1, 10**9), 100), MAX_PAGE)
        before, kind = query.get("before", event_id, None), query.get("kind", event_kind, None)
        records, next_page = await self._history.page(pool.name, str(server), limit, before, kind)
        if not records and before is None and kind is None:
            pool.server(server)
        return answer(request, documents.History(list(map(documents.Event.of, records)), next_page))

    @app.route(f"{_POOL}/servers", methods=_PUT)
    async def set_servers(self, request: Request, name: str) -> bytes:
        actor, pool = self._actor(request), self._service.pool(name)
        servers = read_json(bodies.ServersBody, request.body).servers
        await shielded(self._control(name).set_servers(lambda _: servers, actor))
        return answer(request, self._document(pool))

    @app.route(f"{_POOL}/default", methods=_PUT)
    async def set_default(self, request: Request, name: str) -> bytes:
        actor, pool = self._actor(request), self._service.pool(name)
        await shielded(
            self._control(name).set_default(read_json(bodies.DefaultBody, request.body).address, actor)
        )
        return answer(request, self._document(pool))

    @app.route(f"{_POOL}/failback", methods=_POST)
    @app.route(f"{_SERVER}/failback", methods=_POST)
    def failback(self, request: Request, name: str, address: str | None = None) -> bytes:
        actor, pool = self._actor(request), self._service.pool(name)
        target = parse_address(address) if address else None
        over = read_json(bodies.FailbackBody, request.body).over
        self._control(name).failback(target, over, actor)
        return answer(request, pool.server(target, may_be_gone=True) if target else self._document(pool))

    @app.route(f"{_SERVER}/drain", methods=_POST)
    async def drain(self, request: Request, name: str, address: str) -> bytes:
        actor, pool, server = self._actor(request), self._service.pool(name), parse_address(address)
        await shielded(self._control(name).drain(server, read_json(bodies.DrainBody, request.body), actor))
        return answer(request, pool.server(server, may_be_gone=True))

    @app.route(f"{_SERVER}/undrain", methods=_POST)
    async def undrain(self, request: Request, name: str, address: str) -> bytes:
        actor, pool, server = self._actor(request), self._service.pool(name), parse_address(address)
        read_json(bodies.Nothing, request.body)
        await shielded(self._control(name).undrain(server, actor))
        return answer(request, pool.server(server, may_be_gone=True))

    @app.route("/api/reload", methods=_POST)
    async def reload(self, request: Request) -> bytes:
        await shielded(self._reload(self._actor(request)))
        return self._answer_pools(request)

    @app.route("/api/login-link", methods=_POST)
    def login_link(self, request: Request) -> bytes:
        self._actor(request)
        base = self._access.public_url or self._url
        return answer(request, documents.LoginLink(f"{base}/login?code={self._access.issue_link()}"))

    @app.route("/api/events", methods=_GET)
    async def events(self, request: Request) -> None:
        self._access.require_reader(request)
        name = "Last-Event-ID"
        last_seen = Fields({name: request.header(name)}, [name]).get(name, event_id, None)
        if request.method == b"GET":
            await EventStream(self._service.clock, self._history, request, last_seen).run()

    @app.route("/api/openapi.json", methods=_GET)
    def openapi(self, request: Request) -> bytes:
        self._access.require_reader(request)
        return answer(request, describe_api(self._access.prefix))
