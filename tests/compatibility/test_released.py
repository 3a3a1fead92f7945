"""Whatever the last release offered is still there, unless the changelog says that it is gone."""

import json
import re

import pytest

from tests.compatibility.in_a_cluster import observe_in_a_cluster
from tests.compatibility.surface import FIXTURE, observe
from tests.support import needs

RELEASED = json.loads(FIXTURE.read_text())
# What this release removes on purpose: the name that CHANGELOG.md must give, and its items in released.json.
REMOVED = {
    "pods_max_connections": r"^pods_max_connections$",
    "cap": r"\.pods\.cap\b",
    "blocked": r"\.pods\.blocked\b",
    "lbservice_pods_blocked": r"\blbservice_pods_blocked\b",
}


def check(released, today):
    gone = {(kind, item) for kind, items in released.items() for item in items if item not in today[kind]}
    on_purpose = {
        (kind, item)
        for kind, items in released.items()
        for item in items
        if any(re.search(pattern, item) for pattern in REMOVED.values())
    }
    assert sorted(gone - on_purpose) == [], today.get("refusals of settings")
    assert sorted(on_purpose - gone) == [], "these are listed as removed, and are still there"


def test_nothing_that_was_released_is_gone(tmp_path):
    check(RELEASED["alone"], observe(tmp_path, {}))


@pytest.mark.cluster
def test_nothing_that_was_released_for_pods_and_the_fleet_is_gone(tmp_path):
    check(RELEASED["in a cluster"], observe_in_a_cluster(tmp_path, {}))


@pytest.mark.parametrize("name", REMOVED)
def test_the_changelog_names_what_is_removed(name):
    newest_release = re.split(r"(?m)^## ", (needs.ROOT / "CHANGELOG.md").read_text())[1]
    assert f"`{name}`" in newest_release
