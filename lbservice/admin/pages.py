"""The routes of the pages. Each works without JavaScript, which only fetches the same page again."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from klein import Klein
from twisted.python.failure import Failure

from lbservice.admin.access import AccessControl, NeedsToken, StaleForm, Tickets
from lbservice.admin.actions import LABELS, Action
from lbservice.admin.frame import Frame, own_path, redirect
from lbservice.admin.repeats import Repeats
from lbservice.admin.requests import form_of, query_of, set_error_status, shielded
from lbservice.admin.server import Request
from lbservice.admin.views import Place, Views, range_query
from lbservice.base.address import parse_address
from lbservice.base.errors import BadInput, Refused, Unavailable
from lbservice.reporting.reader import ServiceReader
from lbservice.service.control import Control
from lbservice.service.operations import Result

_SERVER = "/pools/<name>/servers/<address>"
# A notice tells of one moment, so it goes before it can contradict the page around it.
_NOTICE_LIFE = 8.0


@dataclass(eq=False)
class Pages:
    app = Klein()

    _service: ServiceReader
    _views: Views
    _control: Callable[[str], Control]
    _access: AccessControl
    _frame: Frame

    def __post_init__(self) -> None:
        self._notices: Tickets[Result] = Tickets(self._service.clock, _NOTICE_LIFE)
        self._repeats: Repeats[Result] = Repeats(self._service.clock)

    @app.handle_errors(Exception)
    async def error(self, request: Request, failure: Failure) -> bytes:
        return await self._frame.error_page(request, failure)

    async def _page(self, request: Request, template: str, **context: Any) -> bytes:
        notice = self._notices.find(query_of(request).get("done", ""))
        calm = all(pool.has_good_server for pool in self._service.pools())
        tone = "ok" if notice and notice.changed and calm else ""
        context |= {"notice": notice and notice.sentence, "notice_tone": tone}
        return await self._frame.page(
            request, template, range_query=range_query(query_of(request)), **context
        )

    @app.route("/", methods=["GET"])
    async def dashboard(self, request: Request) -> bytes:
        self._access.require_reader(request)
        pools = await self._views.dashboard(self._service.pools())
        return await self._page(
            request, "dashboard.html", pools=pools, warnings=self._service.process().warnings
        )

    @app.route("/pools/<name>", methods=["GET"])
    async def pool(self, request: Request, name: str) -> bytes:
        self._access.require_reader(request)
        view = await self._views.pool(self._service.pool(name), Place(query_of(request)))
        return await self._page(request, "pool.html", **view)

    @app.route(_SERVER, methods=["GET"])
    async def server(self, request: Request, name: str, address: str) -> bytes:
        self._access.require_reader(request)
        view = await self._views.server(
            self._service.pool(name), parse_address(address), Place(query_of(request))
        )
        return await self._page(request, "server.html", **view)

    @app.route("/pools/<name>/<any(add, failback):action>", methods=["GET", "POST"])
    @app.route(f"{_SERVER}/<any(drain, undrain, failback, remove, forget):action>", methods=["GET", "POST"])
    async def act(self, request: Request, name: str, action: str, address: str | None = None) -> bytes:
        """GET says what it would do, and POST does it."""
        is_post = request.method == b"POST"
        typed = form_of(request) if is_post else query_of(request)
        error = effect = obstacle = actor = None
        form_id = secrets.token_urlsafe(12)
        if is_post:
            try:
                actor = self._access.require_admin(request, typed.get("csrf", ""))
            except StaleForm:
                set_error_status(request, Failure())
                error = "nothing was changed, since the form was from an earlier login; send it again"
        elif not self._access.session(request):
            raise NeedsToken()
        pool, server = self._service.pool(name), parse_address(address) if address else None
        chosen = Action(action, self._control(name), server, {key: typed.get(key, "") for key in LABELS})
        back = own_path(typed.get("back", ""))
        kept = range_query(dict(parse_qsl(urlsplit(back or "").query)))
        if actor and "preview" not in typed:
            try:
                form = (request.path, typed.get("form") or form_id, *chosen.form.values())
                notice = await shielded(self._repeats.once(form, partial(chosen.perform, actor)))
            except (BadInput, Refused, Unavailable):
                error = set_error_status(request, Failure())
            else:
                stays = server and action in ("drain", "undrain") and pool.snapshot([server]).servers
                page = self._frame.link(pool.name, server) if stays else f"{self._access.prefix}/"
                return redirect(
                    request, f"{page}{kept}{'&' if kept else '?'}done={self._notices.issue(notice)}"
                )
        try:
            effect = await chosen.preview()
        except (BadInput, Refused) as refusal:
            obstacle = refusal
        return await self._frame.page(
            request,
            "confirm.html",
            pool=pool.snapshot(()),
            drain=server and pool.server(server, may_be_gone=True).drain,
            action=chosen,
            labels=LABELS,
            back=back,
            range_query=kept,
            store_works=self._service.process().store_works,
            effect=effect,
            obstacle=obstacle and str(obstacle),
            refused=isinstance(obstacle, Refused),
            form_id=form_id,
            error=error,
        )
