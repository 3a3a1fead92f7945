"""A folder imports only from the rows below its own."""

import ast

import pytest

from tests.support.needs import ROOT

PACKAGE = ROOT / "lbservice"
ROWS = [
    {"__main__"},
    {"plugin", "cli"},
    {"operator"},
    {"admin", "handover", "terminal"},
    {"service"},
    {"fleet", "pods"},
    {"reporting"},
    {"proxy", "health", "discovery", "store"},
    {"config"},
    {"registry", "net"},
    {"base"},
    {"__init__"},
]
DEPTH = {part: depth for depth, row in enumerate(ROWS) for part in row}


def imported_parts(source):
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import hides its layer"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (name.split(".")[1] for name in names if name.startswith("lbservice."))


def forbidden(part, source):
    return sorted(
        {other for other in imported_parts(source) if other != part and DEPTH[other] <= DEPTH[part]}
    )


def test_no_import_points_up_or_sideways():
    found = {
        str(path): forbidden(path.relative_to(PACKAGE).parts[0].removesuffix(".py"), path.read_text())
        for path in PACKAGE.rglob("*.py")
    }
    assert found and not {path: others for path, others in found.items() if others}


@pytest.mark.parametrize(
    ("source", "wrong"),
    [
        ("from lbservice.service.pool import Pool", ["service"]),
        ("def late():\n    import lbservice.health.agent", ["health"]),
        ("from lbservice import store", ["store"]),
        ("from lbservice.net.dial import Dial\nfrom lbservice.proxy import relay", []),
    ],
)
def test_every_form_of_import_is_seen(source, wrong):
    assert forbidden("proxy", source) == wrong


def test_the_registry_is_imported_only_by_its_front_door():
    outside = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "registry"]
    assert not [path for path in outside if "lbservice.registry." in path.read_text()]
