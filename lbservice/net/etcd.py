"""Whether an etcd member is a learner, which passes /health and yet rejects its clients' requests."""

import re
from contextlib import suppress

from lbservice.base.errors import BadInput
from lbservice.base.outcome import Fault
from lbservice.net import grpc
from lbservice.net.http import HttpClient

_STATUS_CALL = "/etcdserverpb.Maintenance/Status"
# Its field number in etcd's rpc.proto.
_IS_LEARNER = 10
_LEARNER_METRIC = re.compile(rb"^etcd_server_is_learner ([01])$", re.MULTILINE)
_LARGEST_STATUS = 64 * 1024
_LARGEST_METRICS = 512 * 1024


async def is_learner(traffic_port: HttpClient, health_port: HttpClient) -> bool | None:
    """None if the member will not say.

    The metric needs no credentials, but is the second choice: a learner restored from a snapshot may show 0.
    """
    with suppress(Fault, BadInput):
        status = await grpc.call(traffic_port, _STATUS_CALL, _LARGEST_STATUS)
        return grpc.is_true(grpc.fields_of(status)[_IS_LEARNER])
    try:
        with suppress(Fault):
            metrics = await health_port.fetch("GET", "/metrics", _LARGEST_METRICS)
            if found := _LEARNER_METRIC.search(metrics.body):
                return found[1] == b"1"
    finally:
        health_port.close()
    return None
