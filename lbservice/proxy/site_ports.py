"""Accepting clients for the web sites: the admin site, and the monitoring port."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from socket import socket
from typing import Any

from lbservice.base.clock import Reactor
from lbservice.proxy.listener import Listener, listen_with_transports
from lbservice.proxy.port import Port, PortKey


@dataclass(slots=True)
class _Site:
    key: PortKey
    port: Port
    # None until the site has loaded. Meanwhile its clients wait in the backlog.
    start: Callable[[socket], Listener] | None = None
    # The retired ports that this one has replaced. It serves their last clients.
    replaced: list[Port] = field(default_factory=list)


class SitePorts:
    def __init__(self) -> None:
        self._sites: dict[str, _Site] = {}
        self._pauses = 0

    def __contains__(self, name: str) -> bool:
        return name in self._sites

    def __getitem__(self, name: str) -> Port:
        return self._sites[name].port

    @property
    def by_key(self) -> dict[PortKey, Port]:
        return {site.key: site.port for site in self._sites.values()}

    def add(self, name: str, key: PortKey, port: Port) -> None:
        self._sites[name] = _Site(key, port)

    def serve(self, name: str, reactor: Reactor, factory: Any) -> None:
        self._sites[name].start = lambda sock: listen_with_transports(reactor, sock, factory)
        self._resume()

    def replaces(self, port: Port) -> bool:
        return self._site_at(port) is not None

    def serve_retired(self, port: Port) -> None:
        """The site that replaces this port, if there is one, serves it until ``forget_retired``."""
        if site := self._site_at(port):
            site.replaced.append(port)
            self._resume()

    def forget_retired(self, port: Port) -> None:
        for site in self._sites.values():
            site.replaced = [other for other in site.replaced if other is not port]

    def stop(self) -> None:
        self._pauses += 1
        for site in self._sites.values():
            for port in (site.port, *site.replaced):
                port.stop_accepting()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self._pauses -= 1
            self._resume()

    def _resume(self) -> None:
        if self._pauses:
            return
        for site in self._sites.values():
            for port in (site.port, *site.replaced):
                if site.start and not port.listener and not port.is_waiting:
                    port.listener = site.start(port.sock)

    def _site_at(self, port: Port) -> _Site | None:
        return next((site for site in self._sites.values() if port.overlaps(site.key.address)), None)
