"""Leaves pods to kube-proxy, and says so."""

from twisted.internet.defer import Deferred, succeed

from lbservice.config.settings import PoolSettings
from lbservice.pods.flows import Flows
from lbservice.reporting.pods import PodsSnapshot, PodsState


class Steering:
    def __init__(self, *parts: object) -> None:
        self.flows = Flows()
        self.stopped: Deferred[None] = succeed(None)
        self.warnings: list[str] = []

    def configure(self, settings: PoolSettings) -> None:
        self.warnings = ["pods are left to kube-proxy"] if settings.pods or settings.steer else []

    def review(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def snapshot(self) -> PodsSnapshot | None:
        return PodsSnapshot(PodsState.OFF, self.warnings[0], None, 0, 0, ()) if self.warnings else None
