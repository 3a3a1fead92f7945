"""Gives an order, by editing the fleet's ConfigMap."""

import copy
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from lbservice.base.errors import Refused, UserError
from lbservice.fleet.orders import Order, collection_path, object_path
from lbservice.operator.changes import Change, DrainChange, UndrainChange
from lbservice.operator.client import ApiRefused
from lbservice.operator.draft import Draft
from lbservice.operator.guards import Review
from lbservice.operator.nodes import Fleet
from lbservice.operator.reader import FleetReader

T = TypeVar("T")

_TRIES = 20


class Objected(Refused):
    """A guard stands in the way, and force would override it."""


@dataclass(frozen=True, slots=True)
class Given:
    # None if there is nothing for the nodes to do.
    order: Order | None
    review: Review
    # The ConfigMap's data, as it was written.
    entries: dict[str, str]
    before: Fleet


def review(change: Change, fleet: Fleet) -> Review:
    mistake = fleet.wrong_config_map
    # A drain that was forced into the wrong ConfigMap can be taken out of it again.
    is_cleaning = isinstance(change, UndrainChange) and str(change.server) in fleet.orders.drained
    if mistake and not (isinstance(change, DrainChange) or is_cleaning):
        raise Refused(mistake)
    found = change.review(fleet)
    found.cautions += fleet.problems
    if mistake and not is_cleaning:
        found.objections.insert(0, mistake)
    if fleet.ignored:
        found.cautions.append(
            f"the safety checks leave out these nodes: {', '.join(node.name for node in fleet.ignored)}"
        )
    if not fleet.orders.exists:
        found.cautions.append(f"the ConfigMap {fleet.config_map} is new; nodes need a Role to follow it")
    return found


def enter(draft: Draft, change: Change, by: str, accepts: Callable[[Review], bool]) -> Given:
    found = review(change, draft.fleet)
    if not accepts(found):
        raise Objected("; ".join(found.objections or found.risks))
    if isinstance(change, DrainChange) and found.objections:
        change = replace(change, forced=True)
    return Given(change.enter(draft, by), found, draft.entries, draft.fleet)


def unless_objected(force: bool) -> Callable[[Review], bool]:
    return lambda found: force or not found.objections


def edit(reader: FleetReader, change: Callable[[Draft], T], dry_run: bool = False) -> T:
    """The write names the version that was read, so what ``change`` checked still holds, or it is redone."""
    config_map = reader.config_map
    tried: list[tuple[Draft, T]] = []
    for attempt in range(_TRIES):
        found = reader.fetch_config_map()
        fleet = reader.fleet_with(found)
        # A write whose answer was lost is sent to another server, and there conflicts with itself.
        for draft, result in tried:
            if draft.logged and draft.logged[0] in fleet.records.history:
                return result
        draft = Draft(found or {"metadata": {"name": config_map.partition("/")[2]}}, fleet)
        before = copy.deepcopy(draft.document)
        result = change(draft)
        if draft.document == before:
            return result
        tried.append((draft, result))
        method, path = ("PUT", object_path(config_map)) if found else ("POST", collection_path(config_map))
        try:
            # The API server's own dry run shows whether these credentials may write.
            reader.client.send(method, f"{path}?dryRun=All" if dry_run else path, draft.document)
        except ApiRefused as error:
            if error.status != 409:
                raise reader.blame_config_map(error) from None
            time.sleep(random.uniform(0, 0.05 * (attempt + 1)))
        else:
            with suppress(UserError):
                reader.load_orders()
            return result
    raise Refused(f"the ConfigMap {config_map} kept changing; try again")
