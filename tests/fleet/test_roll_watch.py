"""A node tells a roll that runs from one that has stopped, or was killed."""

import json

from lbservice.fleet.orders import ConfigMap, Metadata, OrderReader
from lbservice.fleet.roll import ROLL, ROLL_LAPSE, RollWatch


def orders_with(**record):
    annotations = {ROLL: json.dumps({"servers": ["a:1"], "step": "a later one", **record})} if record else {}
    return OrderReader().read(ConfigMap(Metadata(annotations=annotations)))


def test_a_roll_has_stopped_when_it_says_so_or_its_beats_end():
    watch = RollWatch()
    watch.hear(orders_with(runner="r", beat=1).roll, 0)
    watch.hear(orders_with(runner="r", beat=2).roll, 10)
    # Another order brings the same beat again.
    watch.hear(orders_with(runner="r", beat=2).roll, 30)
    assert watch.state(10 + ROLL_LAPSE - 1, can_hear=True) == "running"
    assert watch.state(10 + ROLL_LAPSE, can_hear=True) == "stopped"
    assert watch.state(1000, can_hear=False) == "running"
    watch.hear(orders_with(stopped="the command failed").roll, 1000)
    assert watch.state(1000, can_hear=False) == "stopped"
    watch.hear(orders_with().roll, 1001)
    assert watch.state(2000, can_hear=True) is None


def test_a_beat_is_no_order_for_the_nodes_to_answer():
    assert orders_with(runner="r", beat=1) == orders_with(runner="r", beat=2)
