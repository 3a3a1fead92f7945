"""Stands in for an operator's reader and client, with a ConfigMap in memory and nodes that always answer."""

import copy
from dataclasses import replace

from msgspec import structs

from lbservice.config.settings import DEFAULT_FLEET
from lbservice.operator.client import ApiRefused
from lbservice.operator.giving import edit, enter, unless_objected
from lbservice.operator.reader import read_orders
from tests.support.fleet import fleet_of, node


class Desk:
    config_map = DEFAULT_FLEET

    def __init__(self, data=None, nodes=None):
        self.client, self.now, self.loses_an_answer = self, 1e9, False
        self.document = {"metadata": {}, "data": data or {}}
        self._nodes = nodes or [node("n", home="10.0.0.1:6443")]

    def give(self, change, by="ben", force=False):
        return edit(self, lambda draft: enter(draft, change, by, unless_objected(force)))

    def fleet(self):
        return self.fleet_with(self.document)

    def fleet_with(self, document):
        orders, records = read_orders(document)
        nodes = [
            replace(n, report=n.report and structs.replace(n.report, heard=orders.stamp)) for n in self._nodes
        ]
        return fleet_of(*nodes, orders=orders, records=records, now=self.now)

    def fetch_config_map(self):
        return copy.deepcopy(self.document)

    def load_orders(self):
        pass

    def send(self, method, path, document):
        self.document = copy.deepcopy(document)
        if self.loses_an_answer:
            self.loses_an_answer = False
            raise ApiRefused(409, "the second try conflicts with the first")
