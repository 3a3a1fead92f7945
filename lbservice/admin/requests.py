"""What the API and the pages share in reading a request and in answering an error."""

import errno
import math
import sys
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from twisted.internet.defer import Deferred
from twisted.logger import Logger
from twisted.python.failure import Failure
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from lbservice.admin.access import Denied, NeedsToken
from lbservice.admin.documents import Error, answer
from lbservice.admin.server import Request
from lbservice.base.address import Address
from lbservice.base.errors import BadInput, NotFound, Refused, Unavailable
from lbservice.base.text import describe_os_error
from lbservice.config import values
from lbservice.config.fields import Fields
from lbservice.config.moment import moment
from lbservice.reporting.reader import PoolReader
from lbservice.store.history import History, Page
from lbservice.store.query import Query
from lbservice.store.records import KINDS

T = TypeVar("T")

_STATUSES = {BadInput: 400, NeedsToken: 401, Denied: 403, NotFound: 404, Refused: 409, Unavailable: 503}

event_id: Callable[[object], int] = values.integer(0, 10**18 - 1)
event_kind: Callable[[object], str] = values.choice(*KINDS)

_log = Logger()


def _pairs(encoded: bytes) -> dict[str, str]:
    try:
        return dict(parse_qsl(encoded.decode(errors="replace"), keep_blank_values=True, max_num_fields=50))
    except ValueError:
        raise BadInput("too many fields") from None


def query_of(request: Request) -> dict[str, str]:
    return _pairs(request.uri.partition(b"?")[2])


def form_of(request: Request) -> dict[str, str]:
    return _pairs(request.body)


def read_query(fields: Fields, pool: str, server: Address | None, limit: int) -> Query:
    return Query(
        pool,
        server and str(server),
        limit,
        kind=fields.get("kind", event_kind, None),
        before=fields.get("before", event_id, sys.maxsize),
        after=fields.get("after", event_id, None),
        since=fields.get("since", moment, -math.inf),
        until=fields.get("until", moment, math.inf),
    )


async def read_page(history: History, query: Query, pool: PoolReader, server: Address | None) -> Page:
    """Raises NotFound for an address that the pool has never had."""
    page = await history.page(query)
    if server and not page.records and not (await history.page(Query(query.pool, query.server, 1))).records:
        pool.server(server)
    return page


def shielded(change: Coroutine[Any, Any, T]) -> Deferred[T]:
    """Klein cancels a handler when its client leaves. The change goes on to its end all the same."""
    outer: Deferred[T] = Deferred()
    Deferred.fromCoroutine(change).chainDeferred(outer)
    return outer


def answer_error(request: Request, failure: Failure) -> bytes:
    return answer(request, Error(set_error_status(request, failure)))


def set_error_status(request: Request, failure: Failure) -> str:
    """Returns what to tell the user."""
    error = failure.value
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 0)
    message = str(error)
    if isinstance(error, MethodNotAllowed):
        allowed = ", ".join(sorted(error.valid_methods or ()))
        request.setHeader("Allow", allowed)
        status, message = 405, f"this route takes {allowed}"
    elif isinstance(error, HTTPException):
        status, message = 404, "there is no such route; /api/openapi.json lists those of the API"
    elif isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        status, message = 503, f"{describe_os_error(error)}; raise the limit (LimitNOFILE, ulimit -n)"
    elif not status:
        _log.failure("Unexpected error in the admin site", failure)
        status, message = 500, "internal error; the log has the details"
    if status == 401:
        request.setHeader("WWW-Authenticate", 'Bearer realm="lbservice"')
    request.setResponseCode(status)
    return message
