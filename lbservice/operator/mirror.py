"""A copy of one collection of Kubernetes objects, which a thread can keep up to date."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Generic, NoReturn, TypeVar

import msgspec
from msgspec import Raw, Struct

from lbservice.base.errors import UserError
from lbservice.net.json_api import Status
from lbservice.operator.client import ApiClient, ApiRefused, decode

T = TypeVar("T")

_PAGE = 500
# Each watch is asked to end this soon, so that one that has gone silent is noticed.
_WATCH_SECONDS = 10


class _Metadata(Struct):
    name: str = ""
    version: str = msgspec.field(name="resourceVersion", default="")
    next_page: str = msgspec.field(name="continue", default="")


class _Object(Struct):
    metadata: _Metadata


class _List(_Object):
    items: list[Raw] | None


class _Event(Struct):
    type: str
    object: Raw


def keep_doing(step: Callable[[], None], on_error: Callable[[str], None]) -> None:
    """In a thread that lasts as long as the process, and at most once a second."""

    def run() -> NoReturn:
        while True:
            began = time.monotonic()
            try:
                step()
            except Exception as error:
                # Even for a bug of ours, since what is shown would otherwise grow old without a word.
                on_error(str(error) if isinstance(error, UserError) else f"internal error: {error!r}")
            time.sleep(max(began + 1 - time.monotonic(), 0))

    threading.Thread(target=run, daemon=True).start()


class Mirror(Generic[T]):
    """``read`` makes what is kept of each object. ``error`` is set while the copy may be out of date."""

    def __init__(
        self, client: ApiClient, path: str, query: Mapping[str, str], read: Callable[[Raw], T]
    ) -> None:
        self._client = client
        self._path = path
        self._query = query
        self._read = read
        self._items: dict[str, T] | None = None
        self._version = ""
        self.error: str | None = None

    @property
    def items(self) -> dict[str, T] | None:
        """None if it has never been read."""
        return None if self._items is None else self._items.copy()

    def load(self) -> None:
        items: dict[str, T] = {}
        query = {**self._query, "limit": str(_PAGE)}
        while True:
            page = self._client.get(self._path, _List, query)
            items |= {decode(raw, _Object).metadata.name: self._read(raw) for raw in page.items or []}
            if not page.metadata.next_page:
                break
            query["continue"] = page.metadata.next_page
        self._items, self._version, self.error = items, page.metadata.version, None

    def follow(self) -> None:
        keep_doing(self.catch_up, self._fail)

    def catch_up(self) -> None:
        """Lists if it must, and then watches for a while."""
        if self.error or self._items is None:
            self.load()
        self._watch()

    def _fail(self, cause: str) -> None:
        self.error = cause

    def _watch(self) -> None:
        assert self._items is not None
        query = {
            **self._query,
            "watch": "true",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(_WATCH_SECONDS),
            "resourceVersion": self._version,
        }
        for line in self._client.lines(self._path, query, _WATCH_SECONDS):
            event = decode(line, _Event)
            if event.type == "ERROR":
                status = decode(event.object, Status)
                raise ApiRefused(status.code, status.message)
            metadata = decode(event.object, _Object).metadata
            self._version = metadata.version
            if event.type == "DELETED":
                self._items.pop(metadata.name, None)
            elif event.type != "BOOKMARK":
                self._items[metadata.name] = self._read(event.object)
