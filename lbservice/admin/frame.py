"""What every page has around it: the base template's values, logging in, errors and static files."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

from klein import Klein
from twisted.python.failure import Failure

from lbservice.admin.access import AccessControl, NeedsToken
from lbservice.admin.rendering import Renderer
from lbservice.admin.requests import form_of, query_of, set_error_status
from lbservice.admin.server import Request
from lbservice.base.clock import Clock, WallClock
from lbservice.base.errors import BadInput, NotFound
from lbservice.reporting.build import VERSION

_OWN_PATH = re.compile(r"/(\w[\w.%:/\[\]-]*)?(\?[\w.%+&=~-]*)?(#\w+)?", re.ASCII)
# A ticked box is not carried through a login: what it agreed to may have changed since.
_NOT_CARRIED = ("csrf", "force", "form", "preview", "done", "token", "code", "then")


@dataclass(eq=False)
class Frame:
    app = Klein()
    ROOTS = (b"login", b"logout", b"static")

    _clock: Clock
    _wall: WallClock
    _node: str
    _access: AccessControl
    _renderer: Renderer
    login_hint: str = ""

    def link(self, pool: str, address: object = None) -> str:
        server = f"/servers/{quote(str(address), safe=':')}" if address else ""
        return f"{self._access.prefix}/pools/{pool}{server}"

    async def page(self, request: Request, template: str, **context: Any) -> bytes:
        request.setHeader("Content-Type", "text/html; charset=utf-8")
        session = self._access.session(request)
        common = {
            "base": self._access.prefix,
            "link": self.link,
            "here": _path_of(request),
            "place_here": _place_of(request),
            "version": VERSION,
            "node": self._node,
            "session": session,
            # One who has not logged in is asked to, on the way to the change.
            "may_change": session is None or session.may_change,
            "now": self._wall.now(),
            "range_query": "",
            "notice": None,
            "notice_tone": "ok",
            "error": None,
        }
        return await self._renderer.render(self._clock, template, common | context)

    @app.handle_errors(Exception)
    async def error(self, request: Request, failure: Failure) -> bytes:
        return await self.error_page(request, failure)

    async def error_page(self, request: Request, failure: Failure) -> bytes:
        message = set_error_status(request, failure)
        if isinstance(failure.value, NeedsToken):
            return await self._login_page(request, _place_of(request), None)
        may_pass = request.code == 503 and request.method == b"GET"
        return await self.page(request, "error.html", message=message, may_pass=may_pass)

    async def _login_page(self, request: Request, then: str, error: str | None) -> bytes:
        return await self.page(request, "login.html", then=then, error=error, login_hint=self.login_hint)

    @app.route("/login", methods=["GET", "POST"])
    async def login(self, request: Request) -> bytes:
        typed = form_of(request) if request.method == b"POST" else query_of(request)
        then = own_path(typed.get("then", "")) or "/"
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
        return redirect(request, self._access.prefix + then)

    @app.route("/logout", methods=["POST"])
    def logout(self, request: Request) -> bytes:
        self._access.log_out(request, form_of(request).get("csrf", ""))
        return redirect(request, f"{self._access.prefix}/")

    @app.route("/static/<name>", methods=["GET"])
    def static(self, request: Request, name: str) -> bytes:
        if name not in self._renderer.static:
            raise NotFound("there is no such file")
        content_type, body = self._renderer.static[name]
        request.setHeader("Content-Type", content_type)
        return body


def own_path(text: str) -> str | None:
    """The text, if a link to it stays on this site."""
    return text if _OWN_PATH.fullmatch(text) else None


def _place_of(request: Request) -> str:
    """The path, with the query or what was typed into the form, to come back to after a login."""
    try:
        typed = form_of(request) if request.method == b"POST" else query_of(request)
    except BadInput:
        typed = {}
    query = urlencode({key: value for key, value in typed.items() if value and key not in _NOT_CARRIED})
    anchor = "#history" if typed.keys() & {"before", "after", "kind"} else ""
    return _path_of(request) + (f"?{query}" if query else "") + anchor


def _path_of(request: Request) -> str:
    """Without the reverse proxy's prefix."""
    segments = [*(request.prepath or []), *(request.postpath or [])]
    return "/" + "/".join(quote(segment, safe=":") for segment in segments)


def redirect(request: Request, location: str) -> bytes:
    request.setResponseCode(303)
    request.setHeader("Location", location)
    return b""
