"""Makes ``twistd lbservice`` and ``twist lbservice`` work."""

from twisted.application.service import ServiceMaker

lbservice = ServiceMaker(
    "lbservice", "lbservice.plugin", "A failover load balancer for TCP services.", "lbservice"
)
