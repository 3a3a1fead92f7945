"""The OpenAPI document explains everything that it names, and the real process keeps to it."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from lbservice.admin.openapi import describe_api
from tests.support.servers import free_address
from tests.support.service import BIN, QUICK, environment


def named_parts(document):
    """Each operation, parameter, object and field, with a label that says where it is."""
    for path, item in document["paths"].items():
        for parameter in item.pop("parameters"):
            yield f"{path}: {parameter['name']}", parameter
        for method, operation in item.items():
            yield f"{method} {path}", operation
            for parameter in operation["parameters"]:
                yield f"{method} {path}: {parameter['name']}", parameter
    for name, schema in document["components"]["schemas"].items():
        # An enum is explained by the field that holds it.
        if "enum" not in schema:
            yield name, schema
            for field, described in schema["properties"].items():
                yield f"{name}.{field}", described


def test_every_operation_parameter_and_field_has_a_description():
    parts = dict(named_parts(json.loads(bytes(describe_api("")))))
    assert {"get /api/pools", "get /api/events: Last-Event-ID", "DrainBody.timeout"} <= set(parts)
    assert [label for label, part in parts.items() if not part.get("description")] == []


@pytest.mark.long
def test_schemathesis_finds_no_mismatch(network, make_service, pair, pki, tmp_path):
    """In a network of its own, since it makes up addresses that the service then checks."""
    service = make_service({"servers": list(pair), "check": {"ca": pki.ca, **QUICK}})
    service.settings["pools"]["spare"] = {"listen": free_address(), "servers": ["127.0.0.1:1"]}
    service.start().wait_good(*pair)
    (tmp_path / "schemathesis.toml").write_text(
        f'hooks = "{Path(__file__).with_name("schemathesis_hooks.py")}"\n'
        f'[parameters]\npool = "api"\n"path.address" = "{pair[0]}"\n'
        '[[operations]]\ninclude-method = "PUT"\nparameters = { pool = "spare" }\n'
        # Its documented answer while a pool has no good server.
        '[[operations]]\ninclude-path = "/readyz"\n'
        "checks.not_a_server_error.expected-statuses = [200, 405, 503]\n"
    )
    words = ["run", f"http://{service.admin}/api/openapi.json", "--checks", "all"]
    words += ["--header", f"Authorization: Bearer {service.token}", "--exclude-path", "/api/events"]
    words += ["--max-examples", os.environ.get("SCHEMATHESIS_EXAMPLES", "5"), "--seed", "1"]
    words += ["--phases", "coverage,fuzzing", "--generation-database", "none"]
    done = subprocess.run(
        [BIN / "schemathesis", *words],
        cwd=tmp_path,
        env=environment(tmp_path),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-9000:] + done.stderr
