"""Who may do what: tokens, browser sessions, and the checks against requests from other sites."""

import hashlib
import hmac
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar
from urllib.parse import urlsplit

from lbservice.admin.server import Request
from lbservice.base.address import is_loopback, parse_address
from lbservice.base.bounded import put_newest
from lbservice.base.clock import Clock
from lbservice.base.errors import BadInput, UserError
from lbservice.base.text import printable
from lbservice.config.admin_secrets import AdminSecrets
from lbservice.config.settings import AdminSettings

T = TypeVar("T")

SESSION_LIFE = 8 * 3600
LINK_LIFE = 600
_MOST_TICKETS = 200


class NeedsToken(UserError):
    pass


class Denied(UserError):
    pass


class StaleForm(Denied):
    def __init__(self) -> None:
        super().__init__("the form is out of date, or from another site; load the page again")


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def _same(given: str, wanted: str | None) -> bool:
    return wanted is not None and hmac.compare_digest(_digest(given), _digest(wanted))


class Tickets(Generic[T]):
    """Random secrets that expire. They are looked up by digest, so that timing tells nothing about them."""

    def __init__(self, clock: Clock, life: float) -> None:
        self._clock = clock
        self._life = life
        self._issued: dict[bytes, tuple[float, T]] = {}

    def issue(self, value: T) -> str:
        secret = secrets.token_urlsafe(32)
        put_newest(self._issued, _digest(secret), (self._clock.seconds() + self._life, value), _MOST_TICKETS)
        return secret

    def find(self, secret: str) -> T | None:
        expires, value = self._issued.get(_digest(secret), (0.0, None))
        return value if self._clock.seconds() < expires else None

    def spend(self, secret: str) -> T | None:
        value = self.find(secret)
        self._issued.pop(_digest(secret), None)
        return value


@dataclass(frozen=True, slots=True)
class Session:
    csrf: str
    # Of the token that it was made with, so that replacing the token ends it.
    token_digest: bytes
    may_change: bool


class AccessControl:
    """With ``is_private``, reading needs a login even on loopback."""

    def __init__(
        self,
        clock: Clock,
        current: Callable[[], tuple[AdminSettings, AdminSecrets]],
        own_token: str | None,
        instance: str,
        is_private: bool = False,
    ) -> None:
        self._current = current
        self._is_private = is_private
        self._own_token = own_token or secrets.token_urlsafe(32)
        self._sessions: Tickets[Session] = Tickets(clock, SESSION_LIFE)
        self._links: Tickets[bytes] = Tickets(clock, LINK_LIFE)
        # Cookies ignore ports, and operators tunnel to several nodes on localhost.
        self.cookie_name = f"lbservice_{_digest(instance).hex()[:12]}"

    @property
    def _settings(self) -> AdminSettings:
        return self._current()[0]

    @property
    def _token(self) -> str:
        return self._current()[1].token or self._own_token

    @property
    def public_url(self) -> str:
        return self._settings.public_url or ""

    @property
    def prefix(self) -> str:
        return urlsplit(self.public_url).path

    def check_host(self, request: Request) -> None:
        """Stops a page on another site from reading ours by rebinding its own name to loopback."""
        if not is_loopback(self._settings.listen.host):
            return
        try:
            host = parse_address(request.header("Host") or "localhost", default_port=80).host
        except BadInput:
            host = ""
        if not is_loopback(host) and (not host or host != urlsplit(self.public_url).hostname):
            raise Denied("this site answers only to loopback names; behind a proxy, set admin.public_url")

    def check_origin(self, request: Request) -> None:
        origin = request.header("Origin").lower()
        public = urlsplit(self.public_url)
        own = f"{'https' if request.isSecure() else 'http'}://{request.header('Host').lower()}"
        if origin and origin not in (own, public.netloc and f"{public.scheme}://{public.netloc}"):
            raise Denied("the request comes from another site; behind a proxy, set admin.public_url")

    def session(self, request: Request) -> Session | None:
        session = self._sessions.find(self._cookie(request))
        if session is None:
            return None
        token = self._token if session.may_change else self._current()[1].read_token
        return session if token and session.token_digest == _digest(token) else None

    def require_reader(self, request: Request) -> None:
        if is_loopback(self._settings.listen.host) and not (self.public_url or self._is_private):
            return
        token = self._bearer(request)
        if not (
            self.session(request) or _same(token, self._token) or _same(token, self._current()[1].read_token)
        ):
            raise NeedsToken("reading needs a token here; send Authorization: Bearer TOKEN")

    def require_admin(self, request: Request, csrf: str) -> str:
        """Returns who is acting, for the history."""
        self.check_origin(request)
        token, session = self._bearer(request), self.session(request)
        peer = getattr(request.getClientAddress(), "host", "?")
        if _same(token, self._token):
            user = printable((request.getHeader(b"X-Actor") or b"").decode(errors="replace").strip(), 64)
            return f"{user} (token from {peer})" if user else f"token from {peer}"
        if _same(token, self._current()[1].read_token) or (not token and session and not session.may_change):
            raise Denied("that token may only read; changes need the admin token")
        if token or session is None:
            wrong = "that is not the admin token" if token else "changes need the admin token"
            raise NeedsToken(
                f"{wrong}; send Authorization: Bearer TOKEN, with admin-token from the state folder"
            )
        if not _same(csrf, session.csrf):
            raise StaleForm()
        return f"browser from {peer}"

    def issue_link(self) -> str:
        return self._links.issue(_digest(self._token))

    def log_in_with_link(self, request: Request, code: str) -> None:
        if self._links.spend(code) != _digest(self._token):
            raise NeedsToken("that link has been used, or has expired")
        self.log_in(request, self._token)

    def log_in(self, request: Request, token: str) -> None:
        may_change = _same(token, self._token)
        if not may_change and not _same(token, self._current()[1].read_token):
            raise NeedsToken("that is not this site's token")
        session = Session(secrets.token_urlsafe(32), _digest(token), may_change)
        self._set_cookie(request, self._sessions.issue(session), SESSION_LIFE)

    def log_out(self, request: Request, csrf: str) -> None:
        self.check_origin(request)
        if (session := self.session(request)) and not _same(csrf, session.csrf):
            raise StaleForm()
        self._sessions.spend(self._cookie(request))
        self._set_cookie(request, "", 0)

    def _cookie(self, request: Request) -> str:
        return (request.getCookie(self.cookie_name.encode()) or b"").decode("latin-1")

    def _set_cookie(self, request: Request, value: str, life: int) -> None:
        request.addCookie(
            self.cookie_name,
            value,
            path=self.prefix or "/",
            max_age=str(life),
            secure=request.isSecure() or self.public_url.startswith("https:"),
            httpOnly=True,
            sameSite="strict",
        )

    @staticmethod
    def _bearer(request: Request) -> str:
        scheme, _, token = request.header("Authorization").strip().partition(" ")
        return token.strip() if scheme.lower() == "bearer" else ""
