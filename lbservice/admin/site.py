"""Puts the admin site together, and applies what holds for every request."""

import socket
from typing import Any

from twisted.protocols.tls import TLSMemoryBIOFactory
from twisted.python.failure import Failure
from twisted.web.resource import Resource

from lbservice.admin.access import AccessControl
from lbservice.admin.api import Api, answer
from lbservice.admin.pages import Pages
from lbservice.admin.rendering import Renderer
from lbservice.admin.requests import set_error_status
from lbservice.admin.server import CurrentCertificate, Request, Site
from lbservice.base.errors import BadInput, UserError
from lbservice.proxy.listener import bound_accepts
from lbservice.service.balancer import Balancer

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # With no-referrer, a browser sends "Origin: null" with our own forms.
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Server": "lbservice",
}
_API_ROOTS = (b"api", b"metrics", b"healthz", b"readyz")


class Root(Resource):
    isLeaf = True

    def __init__(self, access: AccessControl, api: Api, pages: Pages) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._access = access
        self._api, self._pages = api.app.resource(), pages.app.resource()

    def render(self, request: Request) -> Any:
        for name, value in _HEADERS.items():
            request.setHeader(name, value)
        try:
            self._access.check_host(request)
            segments = self._route(request)
        except UserError:
            return answer(request, {"error": set_error_status(request, Failure())})
        # Klein routes by path alone, but reads the Host, and fails on a malformed one.
        request.getRequestHostname = lambda: b"localhost"  # type: ignore[method-assign]
        request.postpath = segments or [b""]
        return (self._api if segments and segments[0] in _API_ROOTS else self._pages).render(request)  # type: ignore[arg-type]

    def _route(self, request: Request) -> list[bytes]:
        """The path's segments. A reverse proxy may or may not have taken its prefix off."""
        segments = [segment for segment in request.postpath or [] if segment]
        try:
            b"".join(segments).decode()
        except UnicodeDecodeError:
            raise BadInput("the path is not UTF-8") from None
        if any(b"/" in segment for segment in segments):
            raise BadInput("the path holds an escaped slash; name a server as host:port")
        prefix = self._access.prefix.encode().split(b"/")[1:]
        return segments[len(prefix) :] if segments[: len(prefix)] == prefix else segments


class AdminSite:
    def __init__(
        self, balancer: Balancer, renderer: Renderer, sock: socket.socket, url: str, own_token: str | None
    ) -> None:
        reactor = balancer.shared.reactor
        access = AccessControl(
            reactor,
            lambda: (balancer.configuration.settings.admin, balancer.configuration.admin_secrets),
            own_token,
            instance=f"{balancer.shared.node} {balancer.folder.path} {url}",
        )
        self._site = Site(
            reactor, Root(access, Api(balancer, access, url), Pages(balancer, access, renderer))
        )
        factory: Any = self._site
        if balancer.configuration.admin_secrets.tls:
            certificate: Any = CurrentCertificate(lambda: balancer.configuration.admin_secrets.tls)
            factory = TLSMemoryBIOFactory(certificate, False, factory, reactor)
        self._port = reactor.adoptStreamPort(sock.fileno(), sock.family, factory)
        bound_accepts(self._port)

    def stop(self) -> None:
        self._port.stopListening()
        self._site.drop_all()
