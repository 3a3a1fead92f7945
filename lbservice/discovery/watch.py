"""Kubernetes's list-and-watch, over any kind of object."""

import json
import random
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from lbservice.base.clock import Clock, sleep, within
from lbservice.base.outcome import Fault, Outcome
from lbservice.config.values import MAX_SERVERS
from lbservice.discovery.asker import LARGEST_ANSWER, MALFORMED, Asker, fault_in
from lbservice.net.http import HttpClient, Response

# The server is asked to end each watch after this long. One that then stays open has gone silent, which
# bookmarks cannot show, since no server promises to send them.
WATCH_SECONDS = (30, 45)
_SILENT_AFTER = 5.0


class _Gone(Exception):
    """The version is too old to watch from."""


class Watcher:
    """``path`` has a query already. ``on_objects`` gets all of the objects, after every change."""

    def __init__(
        self, clock: Clock, asker: Asker, path: str, on_objects: Callable[[list[Any]], None]
    ) -> None:
        self._clock = clock
        self._asker = asker
        self._path = path
        self._on_objects = on_objects
        self._objects: dict[str, Any] = {}
        self._version = ""
        self._watching: HttpClient | None = None
        self._moving = False

    def review(self) -> None:
        """Leave a server that has gone bad now, instead of waiting for its silence to show."""
        if self._watching and self._watching.channel and self._asker.should_move():
            self._moving = True
            self._watching.channel.abort()

    async def follow(self) -> float:
        """List, then watch for as long as that works. Returns the pause before listing again."""
        await self._asker.ask(self._path, self._take_list)
        client = self._asker.client
        assert client is not None
        self._watching, self._moving = client, False
        try:
            while not self._asker.should_move():
                seconds, began = random.randint(*WATCH_SECONDS), self._clock.seconds()
                await within(self._clock, seconds + _SILENT_AFTER, self._watch(client, seconds))
                self._on_objects(list(self._objects.values()))
                await sleep(self._clock, max(began + 1 - self._clock.seconds(), 0))
        except _Gone:
            return random.uniform(0.5, 1.0)
        except TimeoutError:
            raise Fault(Outcome.TIMEOUT, f"{client.address}: the watch went silent") from None
        except Fault as fault:
            if not self._moving:
                raise type(fault)(fault.outcome, f"{client.address}: {fault.detail}") from None
        except MALFORMED as error:
            raise Fault(Outcome.ERROR, f"{client.address}: the watch is not understood: {error!r}") from None
        finally:
            self._watching = None
            client.close()
        return random.uniform(0, 0.5)

    def _take_list(self, answer: Any) -> None:
        objects = {item["metadata"]["name"]: item for item in answer["items"] or []}
        version = str(answer["metadata"]["resourceVersion"])
        self._on_objects(list(objects.values()))
        self._objects, self._version = objects, version

    async def _watch(self, client: HttpClient, seconds: int) -> None:
        query = f"&watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}"
        head = await client.request(
            "GET", f"{self._path}{query}&resourceVersion={quote(self._version, safe='')}"
        )
        if head.status != 200:
            raise _Gone() if head.status == 410 else fault_in(await client.finish(head, LARGEST_ANSWER))
        async for line in client.lines(LARGEST_ANSWER):
            if line.strip():
                self._take_event(json.loads(line))

    def _take_event(self, event: Any) -> None:
        kind, item = event["type"], event["object"]
        if kind == "ERROR":
            status = Response(int(item["code"]), {}, json.dumps(item).encode())
            raise _Gone() if status.status == 410 else fault_in(status)
        self._version = str(item["metadata"]["resourceVersion"])
        if kind == "DELETED":
            self._objects.pop(item["metadata"]["name"], None)
        elif kind != "BOOKMARK":
            self._objects[item["metadata"]["name"]] = item
            if len(self._objects) > MAX_SERVERS:
                raise ValueError("too many objects")
        self._on_objects(list(self._objects.values()))
