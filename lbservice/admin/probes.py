"""The routes for machines that watch the service: ``/metrics``, ``/healthz`` and ``/readyz``."""

from collections.abc import Callable

from klein import Klein
from twisted.python.failure import Failure

from lbservice.admin.metrics import CONTENT_TYPE, Metrics
from lbservice.admin.requests import answer_error
from lbservice.admin.server import Request
from lbservice.base.errors import Unavailable
from lbservice.reporting.reader import ServiceReader


class Probes:
    app = Klein()

    def __init__(self, service: ServiceReader, guard_metrics: Callable[[Request], None]) -> None:
        self._service = service
        self._guard_metrics = guard_metrics
        self._metrics = Metrics(service)

    @app.handle_errors(Exception)
    def error(self, request: Request, failure: Failure) -> bytes:
        return answer_error(request, failure)

    @app.route("/metrics", methods=["GET"])
    async def metrics(self, request: Request) -> bytes:
        self._guard_metrics(request)
        request.setHeader("Content-Type", CONTENT_TYPE)
        return await self._metrics.render()

    @app.route("/healthz", methods=["GET"])
    def healthz(self, request: Request) -> bytes:
        request.setHeader("Content-Type", "text/plain")
        return b"ok\n"

    @app.route("/readyz", methods=["GET"])
    def readyz(self, request: Request) -> bytes:
        if self._service.process().stopping:
            raise Unavailable("the service is stopping")
        if lacking := [p.name for p in self._service.pools() if not p.has_good_server]:
            raise Unavailable(f"no good server in: {', '.join(lacking)}")
        request.setHeader("Content-Type", "text/plain")
        return b"ok\n"
