"""Gives an order, by editing the fleet's ConfigMap."""

import json
import random
import re
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import msgspec

from lbservice.base.errors import Refused, UserError
from lbservice.discovery.asker import shaped
from lbservice.fleet.operator.changes import Change, Drain, Failback, Review
from lbservice.fleet.operator.client import ApiRefused
from lbservice.fleet.operator.nodes import Fleet
from lbservice.fleet.operator.reader import FleetReader
from lbservice.fleet.orders import (
    FAILBACK,
    STAMP,
    UNDRAIN,
    ConfigMap,
    DrainOrder,
    FailbackOrder,
    Order,
    OrderReader,
    Orders,
    collection_path,
    object_path,
)

_TRIES = 20


class Objected(Refused):
    """A guard stands in the way, and force would override it."""


@dataclass(frozen=True, slots=True)
class Given:
    order: Order
    review: Review
    # The ConfigMap's data, as it was written.
    entries: dict[str, str]


def review(change: Change, fleet: Fleet) -> Review:
    found = change.review(fleet)
    found.cautions += fleet.orders.problems
    if mistake := fleet.wrong_config_map:
        if isinstance(change, Drain):
            found.objections.insert(0, mistake)
        # A drain that was forced in there can be taken out again.
        elif isinstance(change, Failback) or str(change.server) not in fleet.orders.drained:
            raise Refused(mistake)
    if not fleet.orders.exists:
        found.cautions.append(f"the ConfigMap {fleet.config_map} is new; nodes need a Role to follow it")
    return found


def give(reader: FleetReader, change: Change, by: str, force: bool) -> Given:
    """The write names the version that was reviewed, so a concurrent edit is never lost: ours is redone."""
    config_map = reader.config_map
    for attempt in range(_TRIES):
        document: Any = reader.fetch_config_map()
        orders = OrderReader().read(document and shaped(document, ConfigMap))
        found = review(change, replace(reader.fleet(), orders=orders))
        if found.objections and not force:
            raise Objected("; ".join(found.objections))
        order = change.order(max(orders.stamp + 1, round(time.time() * 1000)), by)
        target = ("PUT", object_path(config_map)) if document else ("POST", collection_path(config_map))
        document = document or {"metadata": {"name": config_map.partition("/")[2]}}
        _enter(order, document, orders)
        try:
            reader.client.send(*target, document)
        except ApiRefused as error:
            if error.status != 409:
                raise Refused(f"the ConfigMap {config_map}, in {reader.client}: {error}") from None
            time.sleep(random.uniform(0, 0.05 * (attempt + 1)))
        else:
            with suppress(UserError):
                reader.load_orders()
            return Given(order, found, document["data"])
    raise Refused(f"the ConfigMap {config_map} kept changing; try again")


def _enter(order: Order, document: Any, orders: Orders) -> None:
    entries = document["data"] = document.get("data") or {}
    annotations = document["metadata"]["annotations"] = document["metadata"].get("annotations") or {}
    annotations[STAMP] = str(order.stamp)
    if isinstance(order, FailbackOrder):
        annotations[FAILBACK] = msgspec.json.encode(order).decode()
        return
    server = str(order.server)
    own_key = re.sub(r"[^a-z0-9.-]", "_", server)[-253:]
    for key in [own_key, *(key for key, drain in orders.drains.items() if str(drain.server) == server)]:
        entries.pop(key, None)
    if isinstance(order, DrainOrder):
        fields = asdict(order) | {"server": server}
        entries[own_key] = json.dumps(
            {key: value for key, value in fields.items() if value not in (None, "")}
        )
    else:
        annotations[UNDRAIN] = msgspec.json.encode(order).decode()
