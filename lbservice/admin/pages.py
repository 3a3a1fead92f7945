"""The routes of the pages. Each works without JavaScript, which only fetches the same page again."""

from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlencode

from klein import Klein
from twisted.python.failure import Failure

from lbservice.admin import views
from lbservice.admin.access import AccessControl, NeedsToken
from lbservice.admin.actions import DONE, FORM_KEYS, Action
from lbservice.admin.frame import Frame, redirect
from lbservice.admin.requests import form_of, query_of, set_error_status, shielded
from lbservice.admin.server import Request
from lbservice.base.address import parse_address
from lbservice.base.errors import BadInput, Refused, Unavailable
from lbservice.config.fields import Fields
from lbservice.reporting.reader import ServiceReader
from lbservice.service.control import Control
from lbservice.store.history import History

_SERVER = "/pools/<name>/servers/<address>"


@dataclass(eq=False)
class Pages:
    app = Klein()

    _service: ServiceReader
    _history: History
    _control: Callable[[str], Control]
    _access: AccessControl
    _frame: Frame

    @app.handle_errors(Exception)
    async def error(self, request: Request, failure: Failure) -> bytes:
        return await self._frame.error_page(request, failure)

    @app.route("/", methods=["GET"])
    async def dashboard(self, request: Request) -> bytes:
        self._access.require_reader(request)
        pools = [await views.pool_view(pool, self._history) for pool in self._service.pools()]
        notice = DONE.get(query_of(request).get("done", ""))
        return await self._frame.page(
            request, "dashboard.html", pools=pools, warnings=self._service.process().warnings, notice=notice
        )

    @app.route(_SERVER, methods=["GET"])
    async def server(self, request: Request, name: str, address: str) -> bytes:
        self._access.require_reader(request)
        query = query_of(request)
        known = ("range", "kind", "before")
        fields = Fields({key: query[key] for key in known if key in query}, known)
        view = await views.server_view(
            self._service.pool(name), self._history, parse_address(address), fields
        )
        return await self._frame.page(request, "server.html", notice=DONE.get(query.get("done", "")), **view)

    @app.route("/pools/<name>/<any(add, failback):action>", methods=["GET", "POST"])
    @app.route(f"{_SERVER}/<any(drain, undrain, failback, remove):action>", methods=["GET", "POST"])
    async def act(self, request: Request, name: str, action: str, address: str | None = None) -> bytes:
        """GET says what it would do, and POST does it."""
        is_post = request.method == b"POST"
        typed = form_of(request) if is_post else query_of(request)
        actor = self._access.require_admin(request, typed.get("csrf", "")) if is_post else ""
        if not is_post and not self._access.session(request):
            raise NeedsToken()
        pool, server = self._service.pool(name), parse_address(address) if address else None
        form = {key: typed.get(key, "") for key in FORM_KEYS}
        chosen = Action(action, self._control(name), server, Fields(form, FORM_KEYS))
        error = effect = obstacle = None
        if is_post and "preview" not in typed:
            try:
                await shielded(chosen.perform(actor))
            except (BadInput, Refused, Unavailable):
                error = set_error_status(request, Failure())
            else:
                stays = server and action in ("drain", "undrain") and pool.snapshot([server]).servers
                page = self._frame.link(pool.name, server) if stays else f"{self._access.prefix}/"
                return redirect(request, f"{page}?{urlencode({'done': action})}")
        try:
            effect = chosen.effect()
        except (BadInput, Refused) as refusal:
            obstacle = str(refusal)
        context = {"form": form, "effect": effect, "obstacle": obstacle, "error": error}
        return await self._frame.page(
            request, "confirm.html", pool=pool.snapshot(()), action=chosen, **context
        )
