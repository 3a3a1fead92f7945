"""The files in deploy/ and the docs, checked by what can check them."""

import re
import shutil
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from lbservice.admin.metrics import FAMILIES
from lbservice.config import load, pools
from lbservice.config.flags import Flags
from tests.support import needs
from tests.support.diagram import order_table, state_diagram
from tests.support.programs import run
from tests.support.service import BIN, command

DEPLOY, DOCS = needs.ROOT / "deploy", needs.ROOT / "docs"
OTHER_UNITS = ("lbservice.socket", "lbservice-secrets.path", "lbservice-secrets.service")


def test_systemd_accepts_the_units_and_finds_them_hardened(tmp_path):
    units = [tmp_path / name for name in ("lbservice.service", *OTHER_UNITS)]
    for unit in units:
        unit.write_text((DEPLOY / unit.name).read_text().replace("/opt/lbservice/bin", str(BIN)))
    programs = set(re.findall(r"^Exec\w+=[-+]*(\S+)", units[0].read_text(), re.MULTILINE))
    assert programs == {str(BIN / "lbservice"), str(BIN / "python3"), "/bin/sh"}, (
        "a minimal system may lack any other"
    )
    analyze = needs.program("systemd-analyze")
    verified = run(analyze, "verify", *units)
    assert "lbservice" not in verified.stdout + verified.stderr
    run(analyze, "security", "--offline=true", "--threshold=30", units[0])


@pytest.mark.parametrize("example", sorted(path.name for path in (DEPLOY / "examples").glob("*.toml")))
def test_the_examples_are_valid(example, tmp_path, pki):
    shutil.copy(DEPLOY / "examples" / example, tmp_path)
    pem = pki.issue("admin")
    for name, source in {
        "ca.crt": pki.ca,
        "server-ca.crt": pki.ca,
        "admin.crt": pem,
        "admin.key": pem,
        "healthcheck-client.crt": pem,
        "healthcheck-client.key": pem,
    }.items():
        shutil.copy(source, tmp_path / name)
    (tmp_path / "prometheus-token").write_text("token")
    done = command(tmp_path, "check-config", example)
    assert done.returncode == 0 and "The settings are valid" in done.stdout, done.stderr


def test_the_alerts_name_real_metrics_and_fire(tmp_path, balance, make_server, pki):
    server = make_server()
    check = {"ca": pki.ca, "cert": pki.issue("client")}
    service = balance(server, check=check, discovery={"path": "list"})
    # One metric exists only after a drill.
    assert service.act(server, "drill", **{"for": 5}).status == 200
    metrics = service.request("GET", "/metrics").text
    promtool, rules = needs.program("promtool"), DEPLOY / "alerts.yaml"
    run(promtool, "check", "metrics", input=metrics)
    assert set(re.findall(r"lbservice_\w+", rules.read_text())) <= set(
        re.findall(r"^\w+", metrics, re.MULTILINE)
    )

    series = {"fallback": "0 0 1 1 1 0", "down": "0 0 0 0 0 0", "ok": "1 1 0 0 0 1"}
    firing = {
        "exp_labels": {"severity": "critical", "name": "api", "instance": "n"},
        "exp_annotations": {
            "summary": "Pool api on n has no good server.",
            "runbook_url": "docs/on-call.md#no-server-is-good",
        },
    }
    case = {
        "interval": "1m",
        "input_series": [
            {
                "series": f'lbservice_pool_status{{name="api",instance="n",status="{status}"}}',
                "values": values,
            }
            for status, values in series.items()
        ],
        "alert_rule_test": [
            {"eval_time": time, "alertname": "LbserviceNoGoodServer", "exp_alerts": alerts}
            for time, alerts in (("1m", []), ("4m", [firing]), ("5m", []))
        ],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(rules)], "tests": [case]}))
    run(promtool, "test", "rules", tmp_path / "test.yaml")


def test_the_lock_file_has_every_dependency_at_an_allowed_version():
    locked = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", (DEPLOY / "requirements.lock").read_text()))
    for line in tomllib.loads((needs.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        wanted = Requirement(line)
        assert wanted.name in locked and locked[wanted.name] in wanted.specifier, f"{line}: run make lock"


@pytest.mark.parametrize(("draw", "page"), [(state_diagram, "behaviour.md"), (order_table, "rules.md")])
def test_the_docs_are_drawn_from_the_tables(draw, page):
    assert draw() in (DOCS / page).read_text(), "paste: python -m tests.support.diagram"


def test_the_docs_name_every_setting_flag_and_metric():
    keys = [
        *load.TOP_KEYS,
        *load.ADMIN_KEYS,
        *load.LOG_KEYS,
        *pools.POOL_KEYS,
        *pools.CHECK_KEYS,
        *pools.DISCOVERY_KEYS,
    ]
    flags = [f"--{name.rstrip('=')}" for name in Flags().longOpt if name not in ("help", "version")]
    words = set(re.findall(r"[\w-]+", (DOCS / "settings.md").read_text()))
    assert {*keys, *flags} <= words
    assert [
        name for name in FAMILIES if f"lbservice_{name}" not in (DOCS / "monitoring.md").read_text()
    ] == []
