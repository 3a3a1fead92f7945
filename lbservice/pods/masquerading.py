"""Learns whose source addresses kube-proxy hides behind the node's, so that steering hides the same ones.

A steered packet never reaches kube-proxy's rules, which is where that is decided. So we look at the flows
that kube-proxy has made. Until it has made one for a source, that source's connections are left to it.
"""

from ipaddress import ip_network
from typing import NamedTuple

from lbservice.base.bounded import put_newest
from lbservice.pods.kernel.conntrack import Entry
from lbservice.pods.kernel.firewall import is_of_this_node
from lbservice.pods.kernel.rules import Source

# kube-proxy's settings may change, so after this long it gets one more connection from each source.
_TRUSTED_FOR = 300.0
_MOST_SOURCES = 256


class _Lesson(NamedTuple):
    is_masqueraded: bool
    learnt_at: float


def source_of(client: str) -> Source:
    """kube-proxy knows pods by their range of addresses. A node's pods share one of about this size."""
    if is_of_this_node(client):
        return Source(ip_network(client), is_host=True)
    return Source(ip_network((client, 64 if ":" in client else 24), strict=False), is_host=False)


class Masquerading:
    def __init__(self) -> None:
        self._lessons: dict[Source, _Lesson] = {}

    def learn_from_new_flow(self, flow: Entry, now: float) -> bool:
        """For a flow that kube-proxy has just made. Returns whether it contradicts what we had learnt."""
        if not _can_teach(flow):
            return False
        source = source_of(flow.key.client.host)
        earlier = self._lessons.get(source)
        put_newest(self._lessons, source, _Lesson(flow.is_masqueraded, now), _MOST_SOURCES)
        return earlier is not None and earlier.is_masqueraded != flow.is_masqueraded

    def learn_from_old_flow(self, flow: Entry, now: float) -> None:
        """kube-proxy's settings may have changed since, so such a flow only fills a gap."""
        if source_of(flow.key.client.host) not in self._lessons:
            self.learn_from_new_flow(flow, now)

    def known(self, now: float, may_ask_again: bool) -> dict[Source, bool]:
        """``may_ask_again`` says that any server would do just now, so kube-proxy may as well pick one."""
        return {
            source: lesson.is_masqueraded
            for source, lesson in self._lessons.items()
            if not may_ask_again or now - lesson.learnt_at < _TRUSTED_FOR
        }


def _can_teach(flow: Entry) -> bool:
    """A packet for a server on this very node is never masqueraded, whatever kube-proxy's settings are."""
    return not is_of_this_node(flow.server.host)
