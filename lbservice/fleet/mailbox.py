"""A node's own ConfigMap: finding out which that is, and writing it."""

from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct

from lbservice.base.documents import decode_as, parse_json
from lbservice.base.errors import UserError
from lbservice.fleet.node_event import EVENTS
from lbservice.fleet.orders import Metadata
from lbservice.fleet.report import KEY, REPORTS, Report
from lbservice.net.http import Response
from lbservice.net.json_api import fault_in

_WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
_NODE_USER = "system:node:"
_NODE_OF_POD = "authentication.kubernetes.io/node-name"

Send = Callable[[str, str, bytes | None], Coroutine[Any, Any, Response]]


class NotANode(UserError):
    """There is no Node to report for: not yet, no longer, or because this is a central balancer."""


class _Object(Struct):
    metadata: Metadata


class _User(Struct):
    username: str = ""
    extra: dict[str, list[str]] = {}


class _ReviewStatus(Struct, rename="camel"):
    user_info: _User


class _Review(Struct):
    status: _ReviewStatus


def _answer(response: Response) -> object:
    if response.status // 100 != 2:
        raise fault_in(response)
    return parse_json(response.body, "its answer")


class Mailbox:
    def __init__(self, send: Send, host_name: Callable[[], str]) -> None:
        self._send = send
        self._host_name = host_name
        self._owner: Metadata | None = None
        self._version = ""
        self.node = ""

    async def write(self, report: Report) -> None:
        """Names the version that it replaces, so that a write that was held up cannot undo a later one."""
        version, self._version = self._version, ""
        response = await self._store("PUT", report, version)
        if response.status == 409:
            response = await self._store("PUT", report)
        if response.status == 404:
            # It may have gone with its Node, and a new Node of that name has another uid.
            self._owner = None
            response = await self._store("POST", report)
        self._version = decode_as(_answer(response), _Object).metadata.resource_version

    async def has_lost_its_node(self) -> bool:
        """Then the report is gone too, or is about to be, even if a Node of that name is back."""
        # With this version, the API server answers from its cache.
        response = await self._send("GET", f"{self._node_path}?resourceVersion=0", None)
        uid = None if response.status == 404 else decode_as(_answer(response), _Object).metadata.uid
        if self._owner and self._owner.uid != uid:
            self._owner = None
        return self._owner is None

    @property
    def _node_path(self) -> str:
        return f"/api/v1/nodes/{quote(self.node, safe='')}"

    async def post_event(self, event: object) -> None:
        response = await self._send("POST", EVENTS, msgspec.json.encode(event))
        if response.status != 409:
            _answer(response)

    async def _store(self, method: str, report: Report, version: str = "") -> Response:
        owner = self._owner = self._owner or await self._find_node()
        metadata = {
            "name": owner.name,
            "resourceVersion": version,
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": owner.name, "uid": owner.uid}],
        }
        document = {"metadata": metadata, "data": {KEY: msgspec.json.encode(report).decode()}}
        path = REPORTS if method == "POST" else f"{REPORTS}/{owner.name}"
        return await self._send(method, path, msgspec.json.encode(document))

    async def _find_node(self) -> Metadata:
        self.node = self.node or await self._own_name()
        response = await self._send("GET", self._node_path, None)
        if response.status == 404:
            raise NotANode(f"there is no Node named {self.node}")
        return decode_as(_answer(response), _Object).metadata

    async def _own_name(self) -> str:
        """A kubelet's credentials name its Node, and so does a pod's token. Otherwise the host does."""
        response = await self._send("POST", _WHO_AM_I, b"{}")
        user = _User() if response.status == 404 else decode_as(_answer(response), _Review).status.user_info
        if user.username.startswith(_NODE_USER):
            return user.username.removeprefix(_NODE_USER)
        return next(iter(user.extra.get(_NODE_OF_POD, ())), self._host_name().lower())
