"""The routes of the fleet's pages. They read from memory; only a change waits for the API server."""

from typing import Any

from klein import Klein
from twisted.python.failure import Failure

from lbservice.admin.access import AccessControl, NeedsToken
from lbservice.admin.frame import Frame, redirect
from lbservice.admin.requests import form_of, query_of, set_error_status
from lbservice.admin.server import Request
from lbservice.base.address import parse_address
from lbservice.base.errors import BadInput, NotFound, Refused, Unavailable
from lbservice.base.text import quoted
from lbservice.base.workers import Workers
from lbservice.config import values
from lbservice.config.fields import Fields
from lbservice.fleet.operator import progress, summary
from lbservice.fleet.operator.changes import USUAL_TIMEOUT, Change, Drain, Failback, Undrain
from lbservice.fleet.operator.giving import give, review
from lbservice.fleet.operator.nodes import Fleet
from lbservice.fleet.operator.picture import columns_of, picture
from lbservice.fleet.operator.progress import current_orders, progress_of
from lbservice.fleet.operator.reader import FleetReader

_FORM_KEYS = ("timeout", "over", "reason", "force")
_MOST_LISTED = 200


def _read_change(action: str, address: str | None, fields: Fields) -> Change:
    server, over = parse_address(address) if address else None, fields.get("over", values.duration, None)
    if server is None or action == "failback":
        return Failback(server, over or 0.0)
    if action == "undrain":
        return Undrain(server)
    return Drain(
        server, fields.get("timeout", values.duration, None), over, fields.get("reason", values.reason, "")
    )


class FleetPages:
    app = Klein()

    def __init__(
        self, reader: FleetReader, worker: Workers, access: AccessControl, frame: Frame, operator: str
    ) -> None:
        self._reader = reader
        self._worker = worker
        self._access = access
        self._frame = frame
        self._operator = operator

    async def _page(self, request: Request, template: str, fleet: Fleet, **context: Any) -> bytes:
        common = {"fleet": fleet, "client": self._reader.client, "summary": summary, "progress": progress}
        return await self._frame.page(request, template, **common, **context)

    @app.handle_errors(Exception)
    async def error(self, request: Request, failure: Failure) -> bytes:
        return await self._frame.error_page(request, failure)

    @app.route("/healthz", methods=["GET"])
    def healthz(self, request: Request) -> bytes:
        return b"ok\n"

    @app.route("/", methods=["GET"])
    async def overview(self, request: Request) -> bytes:
        self._access.require_reader(request)
        fleet = self._reader.fleet()
        servers, orders = summary.summarize_servers(fleet), current_orders(fleet)
        columns = columns_of(servers)
        return await self._page(
            request,
            "fleet.html",
            fleet,
            selector=self._reader.selector,
            condition=summary.condition(fleet, servers),
            overall=progress_of(fleet, *orders),
            orders=[(order, progress_of(fleet, order)) for order in orders],
            servers=columns,
            other_servers=len(servers) - len(columns),
            zones=picture(fleet, columns),
            oddities=summary.oddities(fleet, servers),
        )

    @app.route("/nodes", methods=["GET"])
    async def nodes(self, request: Request) -> bytes:
        self._access.require_reader(request)
        fleet, query = self._reader.fleet(), query_of(request)
        servers = summary.summarize_servers(fleet)
        chosen = {node.name for node in fleet.nodes if query.get("name", "").strip().lower() in node.name}
        if key := query.get("group"):
            rows = [row for zone in picture(fleet, columns_of(servers)) for row in zone.rows]
            groups = {row.key: row.nodes for row in rows}
            groups |= {odd.key: odd.nodes for odd in summary.oddities(fleet, servers)}
            chosen &= {node.name for node in groups.get(key, [])}
        found = [
            (node, verdict)
            for node, verdict in progress_of(fleet, *current_orders(fleet)).verdicts
            if node.name in chosen and query.get("standing", "") in ("", verdict.standing)
        ]
        return await self._page(
            request, "fleet_nodes.html", fleet, query=query, found=len(found), listed=found[:_MOST_LISTED]
        )

    @app.route("/nodes/<name>", methods=["GET"])
    async def node(self, request: Request, name: str) -> bytes:
        self._access.require_reader(request)
        fleet = self._reader.fleet()
        for node, verdict in progress_of(fleet, *current_orders(fleet)).verdicts:
            if node.name == name:
                return await self._page(request, "fleet_node.html", fleet, subject=node, verdict=verdict)
        raise NotFound(fleet.unreadable or f"there is no Node named {quoted(name)}")

    @app.route("/<any(failback):action>", methods=["GET", "POST"])
    @app.route("/servers/<address>/<any(drain, undrain, failback):action>", methods=["GET", "POST"])
    async def act(self, request: Request, action: str, address: str | None = None) -> bytes:
        """GET says what it would do, and POST does it."""
        is_post = request.method == b"POST"
        typed = form_of(request) if is_post else query_of(request)
        if is_post:
            self._access.require_admin(request, typed.get("csrf", ""))
        elif not self._access.session(request):
            raise NeedsToken()
        form = {key: typed.get(key, "") for key in _FORM_KEYS}
        fields, found, error, obstacle = Fields(form, _FORM_KEYS), None, None, None
        if is_post and "preview" not in typed:
            try:
                change, force = (
                    _read_change(action, address, fields),
                    fields.get("force", values.boolean, False),
                )
                await self._worker.run(give, self._reader, change, self._operator, force)
                return redirect(request, "/")
            except (BadInput, Refused, Unavailable):
                error = set_error_status(request, Failure())
        fleet = self._reader.fleet()
        try:
            found = review(_read_change(action, address, fields), fleet)
        except (BadInput, Refused) as refusal:
            obstacle = str(refusal)
        context = {
            "form": form,
            "review": found,
            "obstacle": obstacle,
            "error": error,
            "usual": USUAL_TIMEOUT,
        }
        return await self._page(
            request, "fleet_confirm.html", fleet, action=action, address=address, **context
        )
