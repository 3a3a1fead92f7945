"""The routes of the pages. Each works without JavaScript, which only fetches the same page again."""

import re
from typing import Any
from urllib.parse import quote, urlencode

from klein import Klein
from twisted.python.failure import Failure

from lbservice.admin import views
from lbservice.admin.access import AccessControl, NeedsToken
from lbservice.admin.actions import DONE, FORM_KEYS, Action
from lbservice.admin.rendering import Renderer
from lbservice.admin.requests import form_of, query_of, set_error_status, shielded
from lbservice.admin.server import Request
from lbservice.base.address import Address, parse_address
from lbservice.base.errors import BadInput, NotFound, Refused, Unavailable
from lbservice.config.fields import Fields
from lbservice.service.balancer import Balancer
from lbservice.service.pool import Pool

_SERVER = "/pools/<name>/servers/<address>"
_OWN_PATH = re.compile(r"/(pools/[\w.%:/\[\]-]+)?", re.ASCII)


class Pages:
    app = Klein()

    def __init__(self, balancer: Balancer, access: AccessControl, renderer: Renderer) -> None:
        self._balancer = balancer
        self._access = access
        self._renderer = renderer

    def _link(self, pool: Pool, address: Address | None = None) -> str:
        server = f"/servers/{quote(str(address), safe=':')}" if address else ""
        return f"{self._access.prefix}/pools/{pool.name}{server}"

    async def _page(self, request: Request, template: str, **context: Any) -> bytes:
        shared = self._balancer.shared
        request.setHeader("Content-Type", "text/html; charset=utf-8")
        common = {
            "base": self._access.prefix,
            "link": self._link,
            "here": _path_of(request),
            "node": shared.node,
            "session": self._access.session(request),
            "clock": shared.reactor.seconds,
            "wall": shared.wall,
            "notice": None,
            "error": None,
        }
        return await self._renderer.render(shared.reactor, template, common | context)

    def _redirect(self, request: Request, location: str) -> bytes:
        request.setResponseCode(303)
        request.setHeader("Location", location)
        return b""

    @app.handle_errors(Exception)
    async def error(self, request: Request, failure: Failure) -> bytes:
        message = set_error_status(request, failure)
        if isinstance(failure.value, NeedsToken):
            return await self._login_page(request, _path_of(request), None)
        return await self._page(request, "error.html", message=message)

    async def _login_page(self, request: Request, then: str, error: str | None) -> bytes:
        return await self._page(request, "login.html", then=then, error=error)

    @app.route("/", methods=["GET"])
    async def dashboard(self, request: Request) -> bytes:
        self._access.require_reader(request)
        pools = [await views.pool_view(pool) for pool in list(self._balancer.pools.values())]
        notice = DONE.get(query_of(request).get("done", ""))
        return await self._page(
            request, "dashboard.html", pools=pools, warnings=self._balancer.warnings, notice=notice
        )

    @app.route(_SERVER, methods=["GET"])
    async def server(self, request: Request, name: str, address: str) -> bytes:
        self._access.require_reader(request)
        query = query_of(request)
        known = ("range", "kind", "before")
        fields = Fields({key: query[key] for key in known if key in query}, known)
        view = await views.server_view(self._balancer.pool(name), parse_address(address), fields)
        return await self._page(request, "server.html", notice=DONE.get(query.get("done", "")), **view)

    @app.route("/pools/<name>/<any(add, failback):action>", methods=["GET", "POST"])
    @app.route(f"{_SERVER}/<any(drain, undrain, failback, remove):action>", methods=["GET", "POST"])
    async def act(self, request: Request, name: str, action: str, address: str | None = None) -> bytes:
        """GET says what it would do, and POST does it."""
        is_post = request.method == b"POST"
        typed = form_of(request) if is_post else query_of(request)
        actor = self._access.require_admin(request, typed.get("csrf", "")) if is_post else ""
        if not is_post and not self._access.session(request):
            raise NeedsToken()
        pool, server = self._balancer.pool(name), parse_address(address) if address else None
        form = {key: typed.get(key, "") for key in FORM_KEYS}
        chosen = Action(action, pool, server, Fields(form, FORM_KEYS))
        error = effect = obstacle = None
        if is_post and "preview" not in typed:
            try:
                await shielded(chosen.perform(actor))
            except (BadInput, Refused, Unavailable):
                error = set_error_status(request, Failure())
            else:
                stays = server and action in ("drain", "undrain") and server in pool.registry.servers
                page = self._link(pool, server) if stays else f"{self._access.prefix}/"
                return self._redirect(request, f"{page}?{urlencode({'done': action})}")
        try:
            effect = chosen.effect()
        except (BadInput, Refused) as refusal:
            obstacle = str(refusal)
        return await self._page(
            request, "confirm.html", action=chosen, form=form, effect=effect, obstacle=obstacle, error=error
        )

    @app.route("/login", methods=["GET", "POST"])
    async def login(self, request: Request) -> bytes:
        typed = form_of(request) if request.method == b"POST" else query_of(request)
        then = typed["then"] if _OWN_PATH.fullmatch(typed.get("then", "")) else "/"
        try:
            if request.method == b"POST":
                self._access.check_origin(request)
                self._access.log_in(request, typed.get("token", "").strip())
            elif "code" in typed and request.method == b"GET":
                self._access.log_in_with_link(request, typed["code"])
            else:
                return await self._login_page(request, then, None)
        except NeedsToken:
            return await self._login_page(request, then, set_error_status(request, Failure()))
        return self._redirect(request, self._access.prefix + then)

    @app.route("/logout", methods=["POST"])
    def logout(self, request: Request) -> bytes:
        self._access.log_out(request, form_of(request).get("csrf", ""))
        return self._redirect(request, f"{self._access.prefix}/")

    @app.route("/static/<name>", methods=["GET"])
    def static(self, request: Request, name: str) -> bytes:
        if name not in self._renderer.static:
            raise NotFound("there is no such file")
        content_type, body = self._renderer.static[name]
        request.setHeader("Content-Type", content_type)
        return body


def _path_of(request: Request) -> str:
    """Without the reverse proxy's prefix."""
    segments = [*(request.prepath or []), *(request.postpath or [])]
    return "/" + "/".join(quote(segment, safe=":") for segment in segments)
