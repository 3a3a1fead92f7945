"""The monitoring port: only ``/metrics``, ``/healthz`` and ``/readyz``, with no token."""

from lbservice.admin.probes import Probes
from lbservice.admin.server import Site
from lbservice.admin.site import Root, service_reader
from lbservice.service.balancer import Balancer


class MonitorSite:
    """It has the admin site's limits on clients, counted apart, so a crowd here locks no operator out."""

    def __init__(self, balancer: Balancer) -> None:
        probes = Probes(service_reader(balancer), guard_metrics=lambda request: None)
        self.factory = Site(balancer.shared.reactor, Root(None, {}, probes.app.resource()))

    def stop(self) -> None:
        self.factory.drop_all()
