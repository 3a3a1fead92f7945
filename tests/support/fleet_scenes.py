"""The fleet page over staged nodes.

``python -m tests.support.fleet_scenes FOLDER`` saves the picture for the docs; ``--all`` saves every scene.
"""

import argparse
import itertools
import random
import socket
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from msgspec import structs
from twisted.internet import task
from twisted.internet.threads import deferToThread

from lbservice.base.address import parse_address
from lbservice.fleet.orders import DrainOrder
from lbservice.fleet.report import IncidentFacts, OutageReport
from lbservice.operator.nodes import Node
from lbservice.operator.records import Records, Roll, log_of, logged
from lbservice.operator.site import FleetSite
from lbservice.reporting.build import VERSION
from tests.browser.screenshots import chromium
from tests.support.fleet import A, B, C, drained, failing, fleet_of, good, node


def staged_site(reactor, reader=None):
    """The site, and its reader, which needs a ``fleet`` function."""
    reader, sock = reader or SimpleNamespace(client=SimpleNamespace()), socket.create_server(("127.0.0.1", 0))
    reader.selector, reader.client.url = None, "https://api.example:6443"
    reader.client.context = SimpleNamespace(name="admin@prod", cluster_name="prod")
    sock.setblocking(False)
    return FleetSite(reactor, reader, sock, "admin"), reader


def upgrade(count):
    """A roll is draining its second server, and zone b cannot reach the third."""
    chance, stamp = random.Random(1), round(1000 * (time.time() - 38))

    def one(number):
        name, zone = f"worker-{number:03}", "abc"[number % 3]
        if number % 200 == 10:
            return Node(name, zone=zone)
        usable = [C] if zone == "b" else [B, C]
        is_moving, home = chance.random() < 0.12, chance.choice(usable)
        servers = [drained(A, "working", 2) if is_moving else drained(A, "done")]
        servers += [
            good(s, 3 * (s == home)) if s in usable else failing(s, "timed out after 1 s") for s in (B, C)
        ]
        facts = {"heard": 0 if number == 7 else stamp + 9000, "ready": number % 400 != 9, "version": VERSION}
        return node(name, *servers, zone=zone, home=home, **facts)

    now = time.time()
    holds = [
        DrainOrder(parse_address(A), 60, None, "upgrade", "admin", stamp, "roll"),
        DrainOrder(parse_address(A), 60, None, "disk swap, do not lift", "infra", stamp + 9000, "infra"),
    ]
    earlier = [
        logged(stamp - 1000 * ago, kind, C, "admin", "") for ago, kind in ((620, "drain"), (330, "undrain"))
    ]
    began = logged(stamp - 621_000, "roll", "", "admin", f"began: {C} {A} {B}")
    roll = Roll(began.stamp, "admin", "roll", (C, A, B), 1, runner="staged", beat=round(now * 1000))
    records = Records((began, *earlier, *map(log_of, holds)), roll)
    nodes = [remembering(one(number), now) for number in range(count)]
    return fleet_of(*nodes, drains=holds, stamp=stamp + 9000, now=now, records=records)


def remembering(staged, now):
    if staged.report is None:
        return staged
    restart = OutageReport(C, now - 560, now - 380, "shutdown", planned=True)
    trouble = [OutageReport(B, now - 20, None, "timeout", closed=1)] * (staged.zone == "b")
    past = tuple(IncidentFacts((outage,)) for outage in (*trouble, restart))
    report = structs.replace(staged.report, past=past, written=now)
    return replace(staged, report=report, written=now, age=int(staged.name[-3:]) % 29)


def take_pictures(site, reader, folder, everything):
    scenes = itertools.product((1000, 12), (1280, 390), ("light", "dark"))
    with chromium() as browser:
        for count, width, scheme in scenes if everything else [next(scenes)]:
            reader.fleet = lambda count=count: upgrade(count)
            page = browser.new_page(viewport={"width": width, "height": 800}, color_scheme=scheme)
            page.goto(site.login_link())
            name = f"fleet-{count}-{width}-{scheme}" if everything else "fleet"
            page.screenshot(path=folder / f"{name}.png", full_page=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--all", action="store_true")
    chosen = parser.parse_args()
    task.react(lambda reactor: deferToThread(take_pictures, *staged_site(reactor), chosen.folder, chosen.all))
