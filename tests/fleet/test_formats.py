"""Orders and reports, which different releases and other people write."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lbservice.base.errors import BadInput
from lbservice.fleet.describe import bounded
from lbservice.fleet.orders import FAILBACK, STAMP, ConfigMap, Metadata, OrderReader
from lbservice.fleet.report import parse_report
from tests.support.fleet import A, B, report

FEW_FIELDS = """{
  "version": "0.3.0", "follows": "kube-system/lbservice-fleet", "heard": 7, "status": "degraded",
  "servers": [{"address": "10.0.0.1:6443", "state": "ACTIVE", "connections": 2, "fleet_drain": "working"}],
  "incident": {"began": 1700000000, "ended": null, "summary": "x"}, "failback": {"stamp": 6, "step": "done"}
}"""


def config_map(data=None, **annotations):
    return ConfigMap(Metadata(annotations=annotations), data)


def test_a_report_with_few_fields_is_read_and_unknown_fields_are_ignored():
    later = json.loads(FEW_FIELDS) | {"new": [1]}
    later["servers"][0] |= {"new": {}}
    found = parse_report(json.dumps(later))
    assert (found.heard, found.server(A).fleet_drain, found.failback.stamp) == (7, "working", 6)
    assert parse_report(msgspec.json.encode(found).decode()) == found


@pytest.mark.parametrize(
    "change",
    [
        {"heard": -1},
        {"summary": "x" * 501},
        {"padding": "x" * 70_000},
        {"incident": {"began": 1e300, "ended": None, "summary": ""}},
        {"servers": [{"address": "../../x", "state": ""}]},
        {"servers": [{"address": "https://a:1/path", "state": ""}]},
        {"servers": [{"address": A, "state": ""}] * 2},
        {"servers": [{"address": A, "state": "", "connections": 10**30}]},
    ],
)
def test_a_report_out_of_bounds_is_refused(change):
    with pytest.raises(BadInput):
        parse_report(json.dumps(msgspec.to_builtins(report()) | change))


@pytest.mark.parametrize("text", ["", "null", "[" * 60_000, '{"x":' * 10_000, '{"version": "\\ud800"}'])
def test_what_is_no_report_at_all_is_refused(text):
    with pytest.raises(BadInput):
        parse_report(text)


@given(st.text(st.characters(), max_size=20), st.integers(1, 200))
def test_whatever_a_node_has_to_say_fits_in_a_report(text, times):
    sent = report(summary=bounded(text * times))
    assert parse_report(msgspec.json.encode(sent).decode()) == sent


def test_a_spoilt_entry_keeps_its_meaning_until_it_is_removed():
    reader = OrderReader()
    reader.read(config_map({"one": A, "two": B}))
    orders = OrderReader(reader.understood).read(config_map({"one": "{oops", "three": "{oops"}))
    assert orders.drained == {A} and len(orders.problems) == 2


@pytest.mark.parametrize("text", ["", "{", '{"stamp": "x"}', '{"stamp": 1, "server": "no port"}', "1e999"])
def test_a_spoilt_annotation_is_a_warning_and_leaves_the_drains(text):
    orders = OrderReader().read(config_map({"one": A}, **{FAILBACK: text, STAMP: text}))
    assert (orders.drained, orders.failback, orders.stamp, len(orders.problems)) == ({A}, None, 0, 2)
