"""The JSON API."""

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from klein import Klein
from msgspec.structs import asdict, replace
from twisted.python.failure import Failure

from lbservice.admin import documents
from lbservice.admin.access import AccessControl
from lbservice.admin.documents import answer
from lbservice.admin.openapi import MAX_PAGE, describe_api
from lbservice.admin.requests import (
    answer_error,
    event_id,
    query_of,
    read_page,
    read_query,
    shielded,
)
from lbservice.admin.server import Request
from lbservice.admin.stream import EventStream
from lbservice.base.address import Address, as_ip, parse_address
from lbservice.base.errors import BadInput, Unavailable
from lbservice.base.text import quoted
from lbservice.config import values
from lbservice.config.fields import Fields
from lbservice.config.moment import past_moment
from lbservice.reporting.digest import Digest
from lbservice.reporting.previews import ReloadPreview
from lbservice.reporting.reader import PoolReader, ServiceReader
from lbservice.reporting.snapshot import PoolSnapshot
from lbservice.reporting.totals import totals_of
from lbservice.service.bodies import DrillBody, read_json
from lbservice.service.control import Control
from lbservice.service.operations import POOL_PATH, ROUTES, SERVER_PATH, Operation
from lbservice.store.history import History
from lbservice.store.query import Query

_PLACEHOLDERS = {"pool": "<name>", "address": "<address>"}
_POOL, _SERVER = POOL_PATH.format(**_PLACEHOLDERS), SERVER_PATH.format(**_PLACEHOLDERS)
_DIGEST_PATIENCE = 5.0
_NAMES_PATIENCE = 3.0
_GET, _POST = ["GET"], ["POST"]


def _paging(request: Request, pool: PoolReader, server: Address | None, *more_keys: str) -> Query:
    fields = Fields(query_of(request), ["limit", "before", "since", "until", *more_keys])
    return read_query(fields, pool.name, server, _limit(fields))


def _limit(fields: Fields) -> int:
    return min(fields.get("limit", values.integer(1, 10**9), 100), MAX_PAGE)


def _client(value: object) -> Address:
    address = values.address(value)
    if not as_ip(address.host):
        raise BadInput(f"{quoted(value)} is not an IP address and a port")
    return address


@dataclass(eq=False)
class Api:
    app = Klein()

    _service: ServiceReader
    _history: History
    _digest: Digest
    _control: Callable[[str], Control]
    _reload: Callable[[str], Coroutine[Any, Any, bool]]
    _preview_reload: Callable[[], Coroutine[Any, Any, ReloadPreview]]
    _access: AccessControl
    _url: str
    _streams: set[EventStream] = field(default_factory=set)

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

    def _documents(self) -> list[PoolSnapshot]:
        return [self._document(pool) for pool in self._service.pools()]

    @app.route("/api/pools", methods=_GET)
    def pools(self, request: Request) -> bytes:
        self._access.require_reader(request)
        return answer(request, documents.Pools(self._documents()))

    @app.route(_POOL, methods=_GET)
    def pool(self, request: Request, name: str) -> bytes:
        return answer(request, self._document(self._pool_to_read(request, name)))

    @app.route(_SERVER, methods=_GET)
    def server(self, request: Request, name: str, address: str) -> bytes:
        return answer(request, self._pool_to_read(request, name).server(parse_address(address)))

    @app.route(f"{_POOL}/history", methods=_GET)
    @app.route(f"{_SERVER}/history", methods=_GET)
    async def history(self, request: Request, name: str, address: str | None = None) -> bytes:
        pool, server = self._pool_to_read(request, name), parse_address(address) if address else None
        query = _paging(request, pool, server, "kind")
        records, more = await read_page(self._history, query, pool, server)
        events = list(map(documents.Event.of, records))
        return answer(request, documents.History(events, records[-1].id if more else None))

    @app.route(f"{_POOL}/incidents", methods=_GET)
    async def incidents(self, request: Request, name: str) -> bytes:
        pool = self._pool_to_read(request, name)
        query = _paging(request, pool, None)
        if problem := await self._digest.wait(_DIGEST_PATIENCE):
            raise Unavailable(problem)
        found = pool.incidents(query.limit + 1, query.since, until=query.until, before=query.before)
        page = found[: query.limit]
        return answer(request, documents.Incidents(page, page[-1].id if len(found) > len(page) else None))

    @app.route(f"{_POOL}/totals", methods=_GET)
    async def totals(self, request: Request, name: str) -> bytes:
        pool = self._pool_to_read(request, name)
        since = Fields(query_of(request), ["since"]).get("since", past_moment, None)
        if problem := await self._digest.wait(_DIGEST_PATIENCE):
            raise Unavailable(problem)
        return answer(request, totals_of(pool, pool.snapshot(), self._service.wall.now(), since))

    @app.route(f"{_POOL}/connections", methods=_GET)
    async def connections(self, request: Request, name: str) -> bytes:
        pool = self._pool_to_read(request, name)
        fields = Fields(query_of(request), ["server", "client", "limit", "after"])
        server, client = fields.get("server", values.address, None), fields.get("client", _client, None)
        after, limit = fields.get("after", event_id, -1), _limit(fields)
        if server:
            # Raises NotFound, since an empty list would say that a mistyped server has no client left.
            pool.server(server)
        return answer(
            request, await pool.open_connections.page(server, client, after, limit, _NAMES_PATIENCE)
        )

    @app.route(f"{_SERVER}/drill", methods=_POST)
    def drill(self, request: Request, name: str, address: str) -> bytes:
        actor, server = self._actor(request), parse_address(address)
        self._control(name).note_drill(server, read_json(DrillBody, request.body).seconds, actor)
        fields = asdict(self._service.pool(name).server(server))
        return answer(request, documents.ChangedServer(**fields, changed=True))

    def _operation(
        self, request: Request, kind: type[Operation[Any]], name: str, address: str | None
    ) -> Operation[Any]:
        control, server = self._control(name), parse_address(address) if address else None
        return kind(control, server, read_json(kind.body_type, request.body))

    # These two serve every operation. Their routes are added below the class.

    async def perform(
        self, request: Request, kind: type[Operation[Any]], name: str, address: str | None = None
    ) -> bytes:
        actor, pool = self._actor(request), self._service.pool(name)
        operation = self._operation(request, kind, name, address)
        changed = (await shielded(operation.perform(actor))).changed
        if operation.address is None:
            return answer(request, documents.ChangedPool(**asdict(self._document(pool)), changed=changed))
        fields = asdict(pool.server(operation.address, may_be_gone=True))
        return answer(request, documents.ChangedServer(**fields, changed=changed))

    async def preview(
        self, request: Request, kind: type[Operation[Any]], name: str, address: str | None = None
    ) -> bytes:
        self._actor(request)
        return answer(request, await self._operation(request, kind, name, address).preview())

    @app.route("/api/reload/preview", methods=_POST)
    async def preview_reload(self, request: Request) -> bytes:
        self._actor(request)
        return answer(request, await self._preview_reload())

    @app.route("/api/reload", methods=_POST)
    async def reload(self, request: Request) -> bytes:
        changed = await shielded(self._reload(self._actor(request)))
        return answer(request, documents.ChangedPools(self._documents(), changed))

    @app.route("/api/settings", methods=_GET)
    def settings(self, request: Request) -> bytes:
        self._access.require_reader(request)
        return answer(request, documents.plain_settings(self._service.settings()))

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
            await EventStream(self._service.clock, self._history, request, last_seen).run(self._streams)

    @app.route("/api/openapi.json", methods=_GET)
    def openapi(self, request: Request) -> bytes:
        self._access.require_reader(request)
        return answer(request, describe_api(self._access.prefix))


for _kind, _parent in ROUTES:
    for _handler, _method, _path in (
        (Api.perform, _kind.method, f"{_parent}/{_kind.name}"),
        (Api.preview, "POST", _kind.preview_path(_parent)),
    ):
        _rule = _path.format(**_PLACEHOLDERS)
        Api.app.route(_rule, methods=[_method], endpoint=_rule, defaults={"kind": _kind})(_handler)
