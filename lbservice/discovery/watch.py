"""Kubernetes's list-and-watch, over any kind of object."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from msgspec import Struct

from lbservice.base.clock import Clock, sleep, within
from lbservice.base.documents import decode_as, parse_json
from lbservice.base.errors import BadInput
from lbservice.base.outcome import Fault, Outcome
from lbservice.config.values import MAX_SERVERS
from lbservice.discovery.asker import Asker
from lbservice.net.http import HttpClient
from lbservice.net.json_api import LARGEST_ANSWER, HttpFault, Status, fault_in

# The server is asked to end each watch after this long. One that then stays open has gone silent, which
# bookmarks cannot show, since no server promises to send them.
WATCH_SECONDS = (30, 45)
_SILENT_AFTER = 5.0


class _Metadata(Struct, rename="camel"):
    name: str = ""
    resource_version: str = ""


class _Object(Struct):
    metadata: _Metadata


class _List(_Object):
    items: list[Any] | None


class _Event(Struct):
    type: str
    object: Any


@dataclass
class Watcher:
    """``on_objects`` gets all of the objects after every change, each as ``read`` parsed it.

    ``path`` has a query already. ``read`` raises BadInput for an object of the wrong shape.
    """

    clock: Clock
    asker: Asker
    path: str
    on_objects: Callable[[list[Any]], None]
    read: Callable[[Any], object] = lambda item: item

    def __post_init__(self) -> None:
        self._objects: dict[str, Any] = {}
        self._version = ""
        self._watching: HttpClient | None = None
        self._moving = False

    def review(self) -> None:
        """Leave a server that has gone bad now, instead of waiting for its silence to show."""
        if self._watching and self._watching.channel and self.asker.should_move():
            self._moving = True
            self._watching.channel.abort()

    async def follow(self) -> float:
        """List, then watch for as long as that works. Returns the pause before listing again."""
        self._objects, self._version = await self.asker.ask(self.path, self._read_list)
        self.on_objects(list(self._objects.values()))
        client = self.asker.client
        assert client is not None
        self._watching, self._moving = client, False
        try:
            while not self.asker.should_move():
                seconds, began = random.randint(*WATCH_SECONDS), self.clock.seconds()
                await within(self.clock, seconds + _SILENT_AFTER, self._watch(client, seconds))
                self.on_objects(list(self._objects.values()))
                await sleep(self.clock, max(began + 1 - self.clock.seconds(), 0))
        except TimeoutError:
            raise Fault(Outcome.TIMEOUT, f"{client.address}: the watch went silent") from None
        except Fault as fault:
            # 410 means that our version is too old to watch from.
            if isinstance(fault, HttpFault) and fault.status == 410:
                return random.uniform(0.5, 1.0)
            if not self._moving:
                fault.detail = f"{client.address}: {fault.detail}"
                raise
        finally:
            self._watching = None
            client.close()
        return random.uniform(0, 0.5)

    def _read_list(self, answer: object) -> tuple[dict[str, Any], str]:
        listed = decode_as(answer, _List)
        objects = {decode_as(item, _Object).metadata.name: self.read(item) for item in listed.items or []}
        return objects, listed.metadata.resource_version

    async def _watch(self, client: HttpClient, seconds: int) -> None:
        version = quote(self._version, safe="", errors="replace")
        query = f"&watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={version}"
        head = await client.request("GET", self.path + query)
        if head.status != 200:
            raise fault_in(await client.finish(head, LARGEST_ANSWER))
        async for line in client.lines(LARGEST_ANSWER):
            if line.strip():
                try:
                    self._take_event(decode_as(parse_json(line, "it"), _Event))
                except BadInput as error:
                    raise Fault(Outcome.ERROR, f"the watch is not understood: {error}") from None
                self.on_objects(list(self._objects.values()))

    def _take_event(self, event: _Event) -> None:
        if event.type == "ERROR":
            status = decode_as(event.object, Status)
            raise HttpFault(status.code, status.message, retry_after=int(status.code == 429))
        metadata = decode_as(event.object, _Object).metadata
        self._version = metadata.resource_version
        if event.type == "DELETED":
            self._objects.pop(metadata.name, None)
        elif event.type != "BOOKMARK":
            self._objects[metadata.name] = self.read(event.object)
            if len(self._objects) > MAX_SERVERS:
                raise BadInput("it has too many objects")
