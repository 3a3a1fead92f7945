"""The alerts and the dashboard: on made-up series for 300 nodes, and on real instances."""

import json
import re
import subprocess
from contextlib import suppress
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import yaml

from tests.support import needs
from tests.support.programs import run
from tests.support.servers import free_address
from tests.support.service import QUICK
from tests.support.waiting import wait_for

DEPLOY = needs.ROOT / "deploy"
NODES = 300
FAILED, STANDBY, HEALTHY = 1, 2, 5


def on_nodes(metric, labels, value, nodes=range(NODES)):
    """One steady series on each of these nodes."""
    pairs = "".join(f',{key}="{text}"' for key, text in labels.items())
    return [
        {
            "series": f'lbservice_{metric}{{job="lbservice",name="api",instance="n{n}"{pairs}}}',
            "values": f"{value}x20",
        }
        for n in nodes
    ]


def server(name, state, nodes=range(NODES), passing=None, **flags):
    """The series that each of these nodes has for a server. ``flags`` are those below."""
    labels = {"server": name}
    passes = "0+30" if (state != FAILED if passing is None else passing) else 7
    series = on_nodes("loadbalancer_server_health", labels, state, nodes)
    series += on_nodes("checks_total", labels | {"result": "pass"}, passes, nodes)
    for flag in ("missing", "default", "drained", "passive"):
        series += on_nodes(f"server_{flag}", labels, flags.get(flag, 0), nodes)
    return series


def firing(tmp_path, cases):
    """Each case is the alerts that fire once each, the series, and optionally the minute to look at."""
    tests = [
        {
            "name": f"case {number}",
            "interval": "1m",
            "input_series": series,
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": f"{minute[0] if minute else 18}m",
                    "exp_samples": [
                        {"labels": f'{{alertname="Lbservice{alert}"}}', "value": 1}
                        for alert in alerts.split()
                    ],
                }
            ],
        }
        for number, (alerts, series, *minute) in enumerate(cases)
    ]
    (tmp_path / "test.json").write_text(
        json.dumps({"rule_files": [str(DEPLOY / "alerts.yaml")], "tests": tests})
    )
    run(needs.program("promtool"), "test", "rules", tmp_path / "test.json")


def test_trouble_that_300_nodes_see_raises_one_alert(tmp_path):
    few, rest = range(10), range(10, NODES)
    degraded = on_nodes("pool_status", {"status": "degraded"}, 1)
    cases = [
        ("ServerFailed", server("cp1", FAILED) + degraded),
        ("ServerFailed", server("cp1", STANDBY, passing=False, missing=1)),
        ("ServerFailed", server("cp1", STANDBY, passing=False, default=1)),
        ("", server("cp1", STANDBY, default=1)),
        ("", server("replica", FAILED, passive=1)),
        ("", server("replica", FAILED, passive=1, drained=1)),
        ("", server("cp1", STANDBY, passing=False)),
        ("NodesDisagree", server("cp1", FAILED, few) + server("cp1", HEALTHY, rest)),
        ("ListsDisagree", server("cp1", HEALTHY, few) + degraded),
        ("DrainSetAside", on_nodes("server_drain_set_aside", {"server": "cp1"}, 1)),
        ("ManyNodesWithNoGoodServer", on_nodes("pool_status", {"status": "down"}, 1)),
        ("SourceFailing", on_nodes("source_up", {"source": "kubernetes"}, 0)),
    ]
    firing(tmp_path, cases)


FIVE = range(5)


def pool(status, *servers):
    """Of five nodes. Each server is its state and its flags."""
    series = on_nodes("pool_status", {"status": status}, 1, FIVE)
    for number, (state, flags) in enumerate(servers):
        series += server(f"cp{number}", state, FIVE, **flags)
    return series


def test_maintenance_that_goes_wrong_pages_someone_and_a_normal_one_does_not(tmp_path):
    good, dead = (HEALTHY, {}), (FAILED, {})
    drained, restarting = (HEALTHY, {"drained": 1}), (FAILED, {"drained": 1})
    dropped = (STANDBY, {"drained": 1, "passing": False})
    missing = (STANDBY, {"missing": 1, "passing": False})
    cases = [
        ("", pool("degraded", restarting, good, good), 14),
        ("DrainedServerDown", pool("degraded", restarting, good, good)),
        ("DrainedServerDown", pool("degraded", dropped, good, good)),
        ("", pool("degraded", drained, good, good)),
        ("OneServerLeft", pool("degraded", restarting, dead, good), 3),
        ("OneServerLeft", pool("degraded", missing, missing, good), 3),
        ("OneServerLeft", pool("degraded", drained, drained, good), 3),
        ("OneServerLeft", pool("degraded", dead, good), 3),
        ("", pool("degraded", restarting, good), 14),
        ("", pool("degraded", dead, good, good), 3),
        ("", pool("ok", good)),
    ]
    firing(tmp_path, cases)


def test_a_roll_has_stopped_when_most_nodes_that_follow_the_fleet_say_so(tmp_path):
    def roll(stopped, following):
        series = on_nodes("roll_stopped", {}, 1, range(stopped))
        series += on_nodes("roll_stopped", {}, 0, range(stopped, 10))
        return series + on_nodes("source_up", {"source": "fleet drains"}, 1, range(following))

    cases = [("RollStopped", roll(10, 10), 3), ("RollStopped", roll(3, 3), 3)]
    firing(tmp_path, [*cases, ("", roll(1, 10)), ("", roll(0, 10))])


def test_a_default_that_is_forgotten_ends_its_alert(tmp_path):
    series = server("cp1", STANDBY, FIVE, passing=False, default=1)
    for one in series:
        one["values"] = one["values"].replace("x20", "x10 stale")
    firing(tmp_path, [("ServerFailed", series, 10), ("", series, 12)])


def test_a_certificate_is_judged_by_the_share_of_its_lifetime_that_is_left(tmp_path):
    def certificate(whose, hours_left, hours):
        labels, nodes = ({"server": "cp1"}, FIVE) if whose == "server" else ({}, range(1))
        expiry = 18 * 60 + round(hours_left * 3600)
        times = {"expiry": expiry, "start": expiry - hours * 3600}
        return [
            series
            for end, moment in times.items()
            for series in on_nodes(f"{whose}_certificate_{end}_timestamp_seconds", labels, moment, nodes)
        ]

    year = 365 * 24
    ages = [(20, 24, False), (2.5, 24, False), (2, 24, True), (-1, 24, True)]
    ages += [(15 * 24, year, False), (13 * 24, year, True)]
    cases = [
        ("CertificateExpiring" if fires else "", certificate(whose, left, hours))
        for whose in ("server", "client")
        for left, hours, fires in ages
    ]
    firing(tmp_path, cases)


class Prometheus:
    """Runs the shipped files, with only their targets and their lengths of time changed."""

    def __init__(self, folder, targets, cleanup):
        settings = yaml.safe_load((DEPLOY / "prometheus.yaml").read_text())
        settings["global"] = {"scrape_interval": "1s", "evaluation_interval": "250ms"}
        settings["scrape_configs"][0]["static_configs"] = [{"targets": list(map(str, targets))}]
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(settings))
        rules = re.sub(r"for: \d+m", "for: 1s", (DEPLOY / "alerts.yaml").read_text())
        (folder / "alerts.yaml").write_text(rules)
        self._address = free_address()
        flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", "--log.level=error"]
        words = [needs.program("prometheus"), *flags, f"--web.listen-address={self._address}"]
        process = cleanup.enter_context(subprocess.Popen(words, cwd=folder))
        cleanup.callback(process.kill)

    def ask(self, what, **query):
        url = f"http://{self._address}/api/v1/{what}?{urlencode(query)}"
        with build_opener(ProxyHandler({})).open(url, timeout=20) as answer:
            return json.load(answer)["data"]

    def firing(self):
        with suppress(URLError):
            return [alert["labels"] for alert in self.ask("alerts")["alerts"] if alert["state"] == "firing"]


def test_a_real_prometheus_runs_every_rule_and_panel(tmp_path, cleanup, make_service, make_server, pki, hold):
    good, dead = make_server("good"), make_server("dead")
    pool = {"servers": [good, dead], "check": {"ca": pki.ca, **QUICK}}
    targets = [free_address() for _ in range(2)]
    nodes = [make_service(pool, monitor={"listen": target}) for target in targets]
    prometheus = Prometheus(tmp_path, targets, cleanup)
    for node in nodes:
        hold(node.start().wait_good(good, dead))
    dead.stop()
    # A file that does not load gives one node a warning.
    nodes[0].settings["mistake"] = 1
    nodes[0].reload()

    expected = {("LbserviceServerFailed", str(dead)), ("LbserviceNeedsAttention", str(targets[0]))}
    expected.add(("LbserviceOneServerLeft", None))

    def alerts():
        return sorted(
            (a["alertname"], a.get("server") or a.get("instance")) for a in prometheus.firing() or []
        )

    wait_for(lambda: alerts() == sorted(expected), "one alert for each fault", 60, alerts)
    (group,) = prometheus.ask("rules")["groups"]
    assert {rule["health"] for rule in group["rules"]} == {"ok"}

    dashboard = json.loads((DEPLOY / "grafana.json").read_text())
    for panel in dashboard["panels"]:
        query = panel["targets"][0]["expr"]
        for variable, value in {"$job": "lbservice", "$pool": "api", "$__rate_interval": "1m"}.items():
            query = query.replace(variable, value)
        wait_for(lambda query=query: prometheus.ask("query", query=query)["result"], panel["title"])


def test_drills_are_not_taken_for_flapping(tmp_path):
    def falls(drilled_at, drilled_node):
        return [
            *on_nodes("transitions_total", {"server": "a", "to": "FAILED"}, "0+1", [0]),
            *on_nodes("server_last_drill_timestamp_seconds", {"server": "a"}, drilled_at, [drilled_node]),
        ]

    firing(
        tmp_path, [("", falls(600, 0)), ("ServerFlapping", falls(60, 0)), ("ServerFlapping", falls(600, 1))]
    )
