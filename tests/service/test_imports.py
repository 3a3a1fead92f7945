"""Every node pays in memory for what the service imports."""

import json
import signal
import sys

from tests.support.service import BIN

REPORT_ON_SIGNAL = """
import json, pathlib, signal, sys
signal.signal(signal.SIGWINCH, lambda *_: pathlib.Path("modules").write_text(json.dumps(
    [name for name, module in list(sys.modules.items()) if getattr(module, "__file__", None)]
)))
"""
LIBRARIES = {
    *("twisted", "attr", "attrs", "constantly", "incremental", "typing_extensions", "zope"),
    *("idna", "service_identity"),
    # Klein and Twisted's web server import these.
    *("automat", "hyperlink"),
    *("OpenSSL", "cryptography", "_cffi_backend", "h11", "klein", "werkzeug", "markupsafe"),
    *("lbservice", "msgspec", "prometheus_client", "webencodings"),
}
# What Python and the installer load into every process.
STARTUP = {"__main__", "sitecustomize", "_distutils_hack"}


def modules_after(paths, make_service, make_server, pki, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(REPORT_ON_SIGNAL)
    server = make_server()
    service = make_service({"servers": [server], "check": {"ca": pki.ca, "interval": 0.1}})
    service.start(runner=[BIN / "lbservice", "run"], env={"PYTHONPATH": str(tmp_path)}).wait_good(server)
    assert {path: service.request("GET", path).status for path in paths} == paths
    assert service.act(server, "drain", force=True).status == 200
    service.process.send_signal(signal.SIGWINCH)
    service.wait((service.folder / "modules").exists)
    service.stop()
    assert "Traceback" not in service.log
    return set(json.loads((service.folder / "modules").read_text()))


def libraries_in(modules):
    return {name.partition(".")[0] for name in modules} - sys.stdlib_module_names - STARTUP


def test_a_node_that_is_only_probed_and_commanded_loads_no_more_than_that_needs(
    make_service, make_server, pki, tmp_path
):
    paths = {"/metrics": 200, "/readyz": 200, "/api/openapi.json": 200, "/api/nothing": 404}
    modules = modules_after(paths, make_service, make_server, pki, tmp_path)
    assert "twisted" in modules and libraries_in(modules) <= LIBRARIES
    assert "lbservice.operator" not in modules


def test_pages_load_jinja_when_the_first_is_opened(make_service, make_server, pki, tmp_path):
    paths = {"/": 200, "/pools/api": 200, "/login": 200, "/nothing": 404}
    modules = modules_after(paths, make_service, make_server, pki, tmp_path)
    assert libraries_in(modules) - LIBRARIES == {"jinja2"}
