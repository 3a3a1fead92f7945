"""The doctor, check-config, and the reactor that runs them once."""

import json
import socket
import subprocess
import sys

from tests.support.kubeconfigs import write_kubeconfig
from tests.support.service import QUICK, command


def test_work_that_fails_before_its_first_await_still_stops_the_reactor():
    program = "from lbservice.cli.oneshot import run_once; run_once(lambda reactor: 1 / 0)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith("ZeroDivisionError")


def as_json(name, service):
    service.write_config()
    done = command(service.folder, name, "--json", service.config)
    return done.returncode, json.loads(done.stdout)


def test_a_port_in_use_is_a_warning_only_if_the_service_does_not_hold_it(make_service, make_server):
    def verdict():
        findings = as_json("doctor", service)[1]["reports"][0]["findings"]
        return [finding["verdict"] for finding in findings if finding["step"] == "listen"]

    service = make_service({"servers": [make_server()]}).start()
    assert verdict() == ["ok"]
    service.stop()
    with socket.create_server(service.listen):
        assert verdict() == ["warning"]


def test_check_config_reads_the_list_file(make_service, tmp_path):
    service = make_service({"discovery": {"path": (path := tmp_path / "list")}})
    code, document = as_json("check-config", service)
    assert (code, document["valid"], document["pools"]["api"]["listen"]) == (0, True, [str(service.listen)])
    assert "does not exist" in document["pools"]["api"]["warnings"][-1]
    path.write_text("# none yet\n")
    code, document = as_json("check-config", service)
    assert (code, document["valid"]) == (1, False) and "holds no address" in document["error"]


def test_a_kubeconfig_that_names_only_us_needs_a_saved_default(make_service, make_server, pki, tmp_path):
    kubeconfig, retired = tmp_path / "kubeconfig", make_server()
    service = make_service({"kubeconfig": kubeconfig, "discovery": "none", "check": QUICK})
    write_kubeconfig(kubeconfig, service.listen, pki.ca)
    code, document = as_json("check-config", service)
    assert code == 1 and "name a real server in pools.api.servers" in document["error"]
    service.start().wait_log("is lbservice's own listener")
    service.wait_warning("is lbservice's own listener")

    write_kubeconfig(kubeconfig, retired, pki.ca)
    service.wait(lambda: service.pool()["default"] == str(retired))
    assert "own listener" not in str(service.pool()["warnings"])
    service.stop()
    write_kubeconfig(kubeconfig, service.listen, pki.ca)
    assert as_json("check-config", service)[0] == 0

    retired.stop()
    code, document = as_json("doctor", service)
    report = document["reports"][-1]
    assert (code, document["problems"], report["server"], report["role"]) == (1, 1, str(retired), "default")
    assert "lbservice set-default ADDRESS" in report["findings"][-1]["fix"]
    service.settings["pools"]["api"]["servers"] = [make_server()]
    words = as_json("doctor", service)[1]["reports"][-1]["findings"][-1]["fix"].partition("with lbservice ")[
        2
    ]

    service.start()
    advised = command(service.folder, *words.split(), "--state-dir", service.state)
    assert (advised.returncode, service.pool()["default"]) == (0, None), advised.stderr


def test_with_no_settings_it_takes_those_of_the_running_service(make_service, make_server, pki, tmp_path):
    server, service = make_server(), make_service()
    (service.folder / "relative.crt").write_bytes(pki.ca.read_bytes())
    in_pod = {"STATE_DIRECTORY": str(service.state)}
    flags = ["--listen", service.listen, "--admin", service.admin, "--server", server, "--ca", "relative.crt"]
    service.start(flags, env=in_pod)

    for done in (
        command(tmp_path, "doctor", **in_pod),
        command(tmp_path, "doctor", "--state-dir", service.state),
    ):
        assert done.returncode == 0, done.stdout + done.stderr
        assert f"lbservice listens on {service.listen}" in done.stdout and "verified as" in done.stdout
    assert str(server) in command(tmp_path, "check-config", **in_pod).stdout

    service.stop()
    assert "no settings" in command(tmp_path, "doctor", **in_pod).stderr
