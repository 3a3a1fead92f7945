"""The fleet's site, which runs in the operator's own command and not on a node."""

import secrets
import socket

from lbservice.admin.access import AccessControl
from lbservice.admin.frame import Frame
from lbservice.admin.rendering import Renderer
from lbservice.admin.server import Site
from lbservice.admin.site import Root
from lbservice.base.clock import Reactor, WallClock
from lbservice.base.workers import Workers
from lbservice.config.admin_secrets import AdminSecrets
from lbservice.config.settings import AdminSettings
from lbservice.operator.pages import FleetPages
from lbservice.operator.reader import FleetReader
from lbservice.proxy.listener import bound_address, listen_with_transports

_LOGIN_HINT = "The command lbservice dashboard printed it as it started."


class FleetSite:
    def __init__(self, reactor: Reactor, reader: FleetReader, sock: socket.socket, operator: str) -> None:
        address = bound_address(sock)
        self.url = f"http://{address}"
        self.token = secrets.token_urlsafe(32)
        settings = AdminSettings(listen=address), AdminSecrets(self.token, None, None)
        # Other users of this machine can reach loopback, and must not see what the kubeconfig fetches.
        access = AccessControl(reactor, lambda: settings, self.token, f"fleet {self.url}", is_private=True)
        self._access = access
        name = reader.client.context.name
        frame = Frame(reactor, WallClock(reactor), name, access, Renderer(fleet=True), _LOGIN_HINT)
        pages = FleetPages(reader, Workers(reactor, "orders", 1), access, frame, operator)
        root = Root(access, dict.fromkeys(Frame.ROOTS, frame.app.resource()), pages.app.resource())
        self._site = Site(reactor, root)
        self._listener = listen_with_transports(reactor, sock, self._site)

    def stop(self) -> None:
        self._listener.stop()
        self._site.drop_all()

    def login_link(self) -> str:
        return f"{self.url}/login?code={self._access.issue_link()}"
