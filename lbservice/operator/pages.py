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
from lbservice.base.totals import DAY, USUAL_DAYS
from lbservice.base.workers import Workers
from lbservice.config import values
from lbservice.config.fields import Fields
from lbservice.config.moment import past_moment
from lbservice.fleet.orders import DrainOrder
from lbservice.operator import progress, summary
from lbservice.operator import servers as server_words
from lbservice.operator.changes import (
    USUAL_TIMEOUT,
    Change,
    DrainChange,
    FailbackChange,
    ForgetChange,
    OverExceedsTimeout,
    UndrainChange,
)
from lbservice.operator.giving import Objected, edit, enter, review
from lbservice.operator.nodes import Fleet
from lbservice.operator.picture import columns_of, picture
from lbservice.operator.progress import current_orders, progress_of
from lbservice.operator.reader import FleetReader
from lbservice.operator.servers import summarize_servers
from lbservice.operator.timeline import timeline
from lbservice.operator.totals import fleet_totals, remarks

# The forms' fields, and the labels by which errors name them.
_LABELS = {
    "timeout": "Deadline",
    "over": "Spread the closings over",
    "reason": "Reason",
    "holder": "Holder",
    "force": "The tick box",
}
_MOST_LISTED = 200
_RECENT = 8


def _read_change(action: str, address: str | None, form: dict[str, str], operator: str) -> Change:
    fields = Fields(form, _LABELS, labels=_LABELS)
    server, over = parse_address(address) if address else None, fields.get("over", values.duration, None)
    if server is None or action == "failback":
        return FailbackChange(server, over or 0.0)
    if action == "forget":
        return ForgetChange(server)
    holder = fields.get("holder", values.reason, "")
    if action == "undrain":
        return UndrainChange(server, holder or operator, by=operator)
    timeout, reason = fields.get("timeout", values.duration, None), fields.get("reason", values.reason, "")
    return DrainChange(server, timeout, over, reason, holder or operator)


def _in_the_forms_words(error: Exception) -> str:
    return f"{_LABELS['over']}: {error}" if isinstance(error, OverExceedsTimeout) else str(error)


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
        servers = context.get("all_servers") or summarize_servers(fleet)
        context |= {"all_servers": servers, "condition": summary.condition(fleet, servers)}
        # "As of" must stand still while nothing new is heard.
        context |= {"now": fleet.contact if fleet.outdated else fleet.now, "client": self._reader.client}
        context["operator"] = self._operator
        words = {"summary": summary, "progress": progress, "server_words": server_words}
        return await self._frame.page(request, template, fleet=fleet, **words, **context)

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
        servers, orders = summarize_servers(fleet), current_orders(fleet)
        columns = columns_of(servers)
        return await self._page(
            request,
            "fleet.html",
            fleet,
            selector=self._reader.selector,
            all_servers=servers,
            overall=progress_of(fleet, *orders),
            orders=[(order, progress_of(fleet, order)) for order in orders],
            drain_states={
                str(order.server): summary.drain_state(fleet, order, servers)
                for order in orders
                if isinstance(order, DrainOrder)
            },
            servers=columns,
            other_servers=sum(not server.only_node for server in servers) - len(columns),
            zones=picture(fleet, columns),
            outliers=summary.outliers(fleet, servers),
            past=timeline(fleet, _RECENT),
        )

    @app.route("/past", methods=["GET"])
    async def past(self, request: Request) -> bytes:
        self._access.require_reader(request)
        fleet = self._reader.fleet()
        return await self._page(request, "fleet_past.html", fleet, past=timeline(fleet, _MOST_LISTED))

    @app.route("/totals", methods=["GET"])
    async def totals(self, request: Request) -> bytes:
        self._access.require_reader(request)
        fleet, fields = self._reader.fleet(), Fields(query_of(request), ["since"])
        found = fleet_totals(fleet, fields.get("since", past_moment, fleet.now - USUAL_DAYS * DAY))
        context = {"totals": found.totals, "remarks": remarks(found)}
        return await self._page(request, "fleet_totals.html", fleet, **context)

    @app.route("/nodes", methods=["GET"])
    async def nodes(self, request: Request) -> bytes:
        self._access.require_reader(request)
        fleet, query = self._reader.fleet(), query_of(request)
        servers = summarize_servers(fleet)
        chosen = {node.name for node in fleet.nodes if query.get("name", "").strip().lower() in node.name}
        if key := query.get("group"):
            rows = [row for zone in picture(fleet, columns_of(servers)) for row in zone.rows]
            groups = {row.key: row.nodes for row in rows}
            groups |= {odd.key: odd.nodes for odd in summary.outliers(fleet, servers)}
            chosen &= {node.name for node in groups.get(key, [])}
        overall = progress_of(fleet, *current_orders(fleet))
        found = [
            (node, verdict)
            for node, verdict in overall.verdicts
            if node.name in chosen and query.get("standing", "") in ("", verdict.standing)
        ]
        context = {"query": query, "overall": overall, "found": len(found), "listed": found[:_MOST_LISTED]}
        return await self._page(request, "fleet_nodes.html", fleet, **context)

    @app.route("/nodes/<name>", methods=["GET"])
    async def node(self, request: Request, name: str) -> bytes:
        self._access.require_reader(request)
        fleet = self._reader.fleet()
        overall = progress_of(fleet, *current_orders(fleet))
        for node, verdict in overall.verdicts:
            if node.name == name:
                context = {"subject": node, "verdict": verdict, "overall": overall}
                return await self._page(request, "fleet_node.html", fleet, **context)
        raise NotFound(fleet.unreadable or f"there is no Node named {quoted(name)}")

    @app.route("/<any(failback):action>", methods=["GET", "POST"])
    @app.route("/servers/<address>/<any(drain, undrain, failback, forget):action>", methods=["GET", "POST"])
    async def act(self, request: Request, action: str, address: str | None = None) -> bytes:
        """GET says what it would do, and POST does it."""
        is_post = request.method == b"POST"
        typed = form_of(request) if is_post else query_of(request)
        if is_post:
            self._access.require_admin(request, typed.get("csrf", ""))
        elif not self._access.session(request):
            raise NeedsToken()
        form, found, error, obstacle = {key: typed.get(key, "") for key in _LABELS}, None, None, None
        if is_post and "preview" not in typed:
            try:
                await self._worker.run(
                    self._give, _read_change(action, address, form, self._operator), form["force"]
                )
                return redirect(request, "/")
            except (BadInput, NotFound, Refused, Unavailable) as refusal:
                set_error_status(request, Failure())
                error = _in_the_forms_words(refusal)
                if isinstance(refusal, Objected):
                    error = f"nothing was changed, since {refusal}; to go on all the same, tick the box"
        fleet = self._reader.fleet()
        try:
            found = review(_read_change(action, address, form, self._operator), fleet)
        except (BadInput, NotFound, Refused) as refusal:
            obstacle = _in_the_forms_words(refusal)
        context: dict[str, Any] = {"form": form, "review": found, "obstacle": obstacle, "error": error}
        context["usual"] = USUAL_TIMEOUT
        return await self._page(
            request, "fleet_confirm.html", fleet, action=action, address=address, **context
        )

    def _give(self, change: Change, ticked: str) -> None:
        """Blocks. A tick holds only for the objections that were shown beside it."""
        edit(
            self._reader,
            lambda draft: enter(draft, change, self._operator, lambda r: r.consent in ("", ticked)),
        )
