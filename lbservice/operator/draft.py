"""An edit of the fleet's ConfigMap, before it is written."""

import json
import re
import statistics
import zlib
from dataclasses import asdict
from functools import cached_property
from typing import Any

import msgspec

from lbservice.fleet.orders import STAMP, DrainOrder
from lbservice.operator.nodes import Fleet
from lbservice.operator.records import HISTORY, MOST_LOGGED, Logged


def _plain_key(server: object) -> str:
    return re.sub(r"[^a-z0-9.-]", "_", str(server))[-253:]


class Draft:
    """``fleet`` has the orders as they were before the edit. What the edit does not know, it keeps."""

    def __init__(self, document: dict[str, Any], fleet: Fleet) -> None:
        self.fleet = fleet
        self.document = document
        metadata = document["metadata"]
        self.entries: dict[str, str] = document.get("data") or {}
        self._annotations: dict[str, str] = metadata.get("annotations") or {}
        document["data"], metadata["annotations"] = self.entries, self._annotations
        self.logged: list[Logged] = []

    def new_stamp(self) -> int:
        stamp = max(self._least_stamp, *(entry.stamp + 1 for entry in self.logged), 0)
        self._annotations[STAMP] = str(stamp)
        return stamp

    @cached_property
    def _least_stamp(self) -> int:
        fleet = self.fleet
        # The median, so that no one node can set it.
        heard = statistics.median_low([r.newest_heard for _, r in fleet.everyone_reporting] or [0])
        return max(fleet.orders.stamp + 1, heard + 1, round(fleet.now * 1000))

    def log(self, entry: Logged) -> None:
        self.logged.append(entry)
        self.annotate(HISTORY, [*self.fleet.records.history, *self.logged][-MOST_LOGGED:])

    def annotate(self, key: str, value: object) -> None:
        if value is None:
            self._annotations.pop(key, None)
        else:
            self._annotations[key] = msgspec.json.encode(value).decode()

    def hold(self, order: DrainOrder) -> None:
        """A server's first holder gets a key that is just its address, so that scripts can find the entry."""
        for key, held in self.fleet.orders.holds_on(order.server).items():
            if held.holder == order.holder:
                del self.entries[key]
        key = _plain_key(order.server)
        while key in self.entries:
            key = f"{_plain_key(order.server)[-240:]}.{zlib.crc32(f'{key} {order.holder}'.encode()):08x}"
        fields = asdict(order) | {"server": str(order.server)}
        given = {
            name: value for name, value in fields.items() if value not in (None, "") and value is not False
        }
        self.entries[key] = json.dumps(given)

    def spoilt_keys(self, server: object) -> list[str]:
        """Nodes go on obeying an entry that an edit spoilt. Only its key still tells what it was for."""
        keys = self.entries.keys() - self.fleet.orders.drains.keys()
        return [key for key in keys if _plain_key(server) in (key, key.rpartition(".")[0])]
