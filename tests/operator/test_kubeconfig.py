"""The operator's client and real kubectl, given the same kubeconfigs, make the same request."""

import json
import os
import select
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from lbservice.base.errors import BadInput, UserError
from lbservice.operator.client import ApiClient
from lbservice.operator.kubeconfig import choose_context
from tests.support import needs
from tests.support.certificates import Cert, is_ca, issuer_key_id, key_id, names, serving_anything
from tests.support.kubeconfigs import inline
from tests.support.servers import FakeServer
from tests.support.service import BIN, command, environment

V1 = "client.authentication.k8s.io/v1"
PLUGIN = """#!/bin/sh
case "$KUBERNETES_EXEC_INFO" in *ExecCredential*) ;; *) exit 1;; esac
printf '{"apiVersion":"VERSION","kind":"ExecCredential","status":%s}' "$(cat "$1")"
"""


class Echo(FakeServer):
    """Answers with all that tells one cluster, and one user, from another."""

    rejects = ()

    def answer(self, request):
        seen = {
            "server": self.name,
            "path": request.path.partition("?")[0],
            "certificate": request.connection.getpeercert() and request.connection.getpeercert()["subject"],
            "headers": sorted(
                (k.lower(), v) for k, v in request.headers.items() if k.startswith(("Auth", "Imp"))
            ),
        }
        request.reply(401 if request.headers["Authorization"] in self.rejects else 200, json.dumps(seen))


@pytest.fixture
def scene(tmp_path, pki, make_server, monkeypatch):
    class Scene:
        one, two = make_server("one", kind=Echo), make_server("two", kind=Echo)

        def write(self, name, server=None, user=None, current="c", context="c", **cluster):
            cluster = {key.replace("_", "-"): value for key, value in cluster.items()}
            if "certificate-authority" not in cluster:
                cluster["certificate-authority-data"] = inline(pki.ca)
            document = {
                "current-context": current,
                "contexts": [{"name": context, "context": {"cluster": context, "user": context}}],
                "clusters": [
                    {"name": context, "cluster": {"server": f"https://{server or self.one}"} | cluster}
                ],
                "users": [{"name": context, "user": user or {"token": name.replace("/", "-")}}],
            }
            (path := tmp_path / name).parent.mkdir(exist_ok=True)
            path.write_text(yaml.safe_dump(document))
            return path

        def plugin(self, status):
            (script := tmp_path / "conf/login").parent.mkdir(exist_ok=True)
            version = V1 + "beta1" * (needs.kubectl_release() < (1, 22))
            script.write_text(PLUGIN.replace("VERSION", version))
            script.chmod(0o755)
            (tmp_path / "status").write_text(json.dumps(status))
            plugin = {"command": "./login", "args": [str(tmp_path / "status")], "interactiveMode": "Never"}
            return {"exec": plugin | {"apiVersion": version}}

        def client(self, *files, context=None):
            return ApiClient(choose_context(None, context, {"KUBECONFIG": os.pathsep.join(map(str, files))}))

        def kubectl(self, *files, context=None):
            words = [
                needs.program("kubectl"),
                "get",
                "--raw",
                "/api",
                *([f"--context={context}"] if context else []),
            ]
            variables = environment(tmp_path, KUBECONFIG=os.pathsep.join(map(str, files)), HOME=str(tmp_path))
            return subprocess.run(words, env=variables, capture_output=True, text=True, timeout=60)

        def both(self, *files, **options):
            theirs = self.kubectl(*files, **options)
            assert theirs.returncode == 0, theirs.stderr
            seen = json.loads(theirs.stdout)
            assert self.client(*files, **options).get("/api", dict) == seen
            return seen

    monkeypatch.chdir(tmp_path)
    for variable in ("HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy"):
        monkeypatch.delenv(variable, raising=False)
    return Scene()


def test_several_files_are_merged(scene, tmp_path):
    first = scene.write("first", current="d")
    second = scene.write("second", scene.two, context="d")
    assert scene.both(first, second)["server"] == "two"
    assert scene.both(first, second, context="c")["server"] == "one"
    (tmp_path / "empty").touch()
    undecided = scene.write("undecided", current="", context="x")
    assert scene.both("missing", "empty", "", undecided, scene.write("last", scene.two))["server"] == "two"


def test_the_first_file_to_name_a_cluster_or_a_user_wins(scene):
    seen = scene.both(scene.write("first"), scene.write("second", scene.two))
    assert (seen["server"], seen["headers"]) == ("one", [["authorization", "Bearer first"]])


def test_a_path_in_the_servers_url_is_kept(scene, tmp_path):
    config = scene.write("config", f"{scene.one}/k8s/clusters/c-1/")
    # "get --raw" would drop the path, so this takes the first request of an ordinary call.
    paths, answer = [], scene.one.answer
    scene.one.answer = lambda request: (paths.append(request.path.partition("?")[0]), answer(request))
    variables = environment(tmp_path, KUBECONFIG=str(config), HOME=str(tmp_path))
    subprocess.run([needs.program("kubectl"), "version"], env=variables, capture_output=True, timeout=60)
    assert scene.client(config).get("/version", dict)["path"] == paths[0] == "/k8s/clusters/c-1/version"


def test_a_plugin_gives_a_token_or_a_certificate_and_no_key_is_left_on_disk(
    scene, pki, make_server, tmp_path, monkeypatch
):
    seen = scene.both(scene.write("conf/config", user=scene.plugin({"token": "sso"})))
    assert seen["headers"] == [["authorization", "Bearer sso"]]
    strict = make_server("strict", pki.serving(wants_client=True), kind=Echo)
    pem = pki.issue_raw("ana").read_text()
    user = scene.plugin({"clientCertificateData": pem, "clientKeyData": pem})
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    assert "ana" in str(scene.both(scene.write("conf/config", strict, user))["certificate"])
    assert not list((tmp_path / "temporary").iterdir())


def test_a_plugin_is_told_of_the_cluster_what_kubectl_tells_it(scene, pki, tmp_path):
    user = scene.plugin({"token": "sso"})
    script = f'echo "$KUBERNETES_EXEC_INFO" >> {tmp_path}/told; exec {tmp_path}/conf/login {tmp_path}/status'
    user["exec"] |= {"command": "sh", "args": ["-c", script], "provideClusterInfo": True}
    config = {"audience": "prod", "retries": 3, "debug": True, "zip": "007", "list": [1.5, None, "true"]}
    extensions = [
        {"name": "client.authentication.k8s.io/exec", "extension": config},
        {"name": "x", "extension": {}},
    ]
    scene.both(scene.write("config", user=user, certificate_authority=str(pki.ca), extensions=extensions))
    theirs, ours = (json.loads(line)["spec"] for line in (tmp_path / "told").read_text().splitlines() if line)
    if needs.kubectl_release() < (1, 22):
        del ours["interactive"]
    assert ours == theirs and ours["cluster"]["config"] == config


def test_a_ca_that_was_renewed_with_the_same_key_is_accepted(scene, make_server, tmp_path):
    old = Cert("ca", is_ca())
    leaf = Cert("server", names("IP:127.0.0.1"), issuer_key_id(b"old"), issuer=old)
    server = make_server("renewed", serving_anything(leaf.write(tmp_path / "server.pem")), kind=Echo)
    (tmp_path / "renewed.crt").write_bytes(Cert("ca", is_ca(), key_id(b"new"), key=old.key).pem)
    assert (
        scene.both(scene.write("config", server, certificate_authority="renewed.crt"))["server"] == "renewed"
    )


def test_a_plugins_instructions_reach_the_terminal(scene, cleanup):
    plugin = scene.plugin({"token": "sso"})
    plugin["exec"] |= {"command": "sh", "args": ["-c", "echo Visit the login page >&2; exit 1"]}
    terminal, theirs = (cleanup.enter_context(os.fdopen(fd, "r+b", 0)) for fd in os.openpty())
    words = [BIN / "lbservice", "status", "--fleet", "--kubeconfig", scene.write("config", user=plugin)]
    assert subprocess.run(words, stderr=theirs, timeout=60).returncode == 1
    assert terminal.read(4096).startswith(b"Visit the login page")


def test_a_token_that_lapses_is_asked_for_again(scene):
    client = scene.client(scene.write("conf/config", user=scene.plugin({"token": "old"})))
    scene.plugin({"token": "new"})
    scene.one.rejects = ["Bearer old"]
    assert client.get("/api", dict)["headers"] == [["authorization", "Bearer new"]]


@pytest.mark.parametrize(("year", "token"), [(2000, "new"), (2999, "old")])
def test_a_plugin_is_run_again_once_its_credentials_have_expired(scene, year, token):
    user = scene.plugin({"token": "old", "expirationTimestamp": f"{year}-01-01T00:00:00.123456789Z"})
    client = scene.client(scene.write("conf/config", user=user))
    scene.plugin({"token": "new"})
    assert client.get("/api", dict)["headers"] == [["authorization", f"Bearer {token}"]]


def test_a_plugin_gets_its_variables_and_may_give_a_token_with_a_certificate(scene, pki, make_server):
    pem = pki.issue_raw("ana").read_text()
    user = scene.plugin({"token": "sso", "clientCertificateData": pem, "clientKeyData": pem})
    user["exec"] |= {
        "command": "sh",
        "args": ["-c", 'exec conf/login "$FILE"'],
        "env": [{"name": "FILE", "value": "status"}],
    }
    strict = make_server("strict", pki.serving(wants_client=True), kind=Echo)
    seen = scene.both(scene.write("config", strict, user))
    assert "ana" in str(seen["certificate"]) and seen["headers"] == [["authorization", "Bearer sso"]]


def test_the_oidc_providers_stored_token_is_sent(scene):
    user = {"auth-provider": {"name": "oidc", "config": {"id-token": "stored"}}}
    seen = scene.client(scene.write("config", user=user)).get("/api", dict)
    assert seen["headers"] == [["authorization", "Bearer stored"]]


def test_paths_are_relative_to_their_file_and_impersonation_is_sent(scene, pki, tmp_path):
    user = {"tokenFile": "token", "as": "ana", "as-groups": ["a", "b"], "as-user-extra": {"why": ["x"]}}
    config = scene.write("conf/config", user=user, certificate_authority="ca.crt")
    for name, text in {"ca.crt": pki.ca.read_text(), "token": "beside\n"}.items():
        (tmp_path / "conf" / name).write_text(text)
        (tmp_path / name).write_text("in-the-working-folder")
    headers = scene.both(config)["headers"]
    assert ["authorization", "Bearer beside"] in headers and len(headers) == 5


@pytest.fixture
def make_proxy(raw_server, scene):
    """An HTTP proxy that takes every name to the second server."""

    def serve(client, tls):
        client = tls.wrap_socket(client, server_side=True) if tls else client
        client.recv(65536)
        with client, socket.create_connection(scene.two.address) as server:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {client: server, server: client}
            while data := (source := select.select(other, [], [])[0][0]).recv(65536):
                other[source].sendall(data)

    return lambda tls=None: raw_server(lambda client: serve(client, tls))


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_proxy_url_is_used_with_the_servers_tls_name(scene, make_proxy, pki, scheme):
    url = f"{scheme}://{make_proxy(pki.serving() if scheme == 'https' else None)}"
    config = scene.write("config", "127.0.0.77:1", proxy_url=url, tls_server_name="localhost")
    assert scene.both(config)["server"] == "two"


def test_loopback_is_not_sent_to_the_environments_proxy(scene, make_proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://{make_proxy()}")
    assert scene.client(scene.write("config")).get("/api", dict)["server"] == "one"


def test_a_server_with_the_wrong_name_is_not_trusted(scene):
    config = scene.write("config", tls_server_name="elsewhere")
    assert scene.kubectl(config).returncode
    with pytest.raises(UserError, match="certificate"):
        scene.client(config).get("/api", dict)


def running(command, *args, **settings):
    return {"user": {"exec": {"command": command, "args": list(args), "apiVersion": V1} | settings}}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"current": ""}, "has chosen no context; it has c"),
        ({"current": "C"}, 'no context named "C"'),
        ({"certificate_authority": "gone.crt"}, "gone.crt"),
        (running("no-such-login", installHint="Ask\nAna."), "not installed; Ask Ana."),
        (running("false"), "failed with exit code 1"),
        (running("/dev/null"), "cannot be run: permission denied"),
        (running("echo", "Welcome"), "what it printed is not valid JSON"),
        (running("echo", json.dumps({"apiVersion": V1})), "missing required field `status`"),
        (running("echo", json.dumps({"apiVersion": V1, "status": {}})), "neither a token nor"),
        (running("echo", json.dumps({"apiVersion": "v2", "status": {}})), 'answered in "v2"'),
        (running("true", apiVersion=f"{V1}alpha1"), "its apiVersion must be"),
        (running("true", interactiveMode="Always"), "not a terminal"),
        (running("true", env=[{"name": "a=b"}]), "cannot be passed"),
        ({"user": {"auth-provider": {"name": "gcp"}}}, '"gcp" is not supported'),
        ({"user": {"client-certificate-data": "DATA+OMITTED"}}, "needs --raw"),
        ({"user": {"as-groups": "admins"}}, "Expected `array`"),
        ({"proxy_url": "ftp://127.0.0.1:1"}, "Unknown scheme for proxy"),
        ({"user": {"exec": "x"}}, "config: Expected `object`"),
    ],
)
def test_a_kubeconfig_that_cannot_be_used_names_the_cause(scene, fields, message):
    with pytest.raises(BadInput, match=message):
        scene.client(scene.write("config", **fields))


def test_a_command_ends_with_one_line_and_its_code(scene, tmp_path):
    config = scene.write("config")
    scene.one.stop()
    cases = [(["--kubeconfig", "missing"], 1), (["--kubeconfig", config], 3)]
    with ThreadPoolExecutor(2) as threads:
        runs = threads.map(lambda case: command(tmp_path, "drain", "--fleet", "a:1", *case[0]), cases)
    assert [(run.returncode, run.stderr.count("\n")) for run in runs] == [(code, 1) for _, code in cases]
