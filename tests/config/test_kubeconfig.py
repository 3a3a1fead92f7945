import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from twisted.internet.defer import maybeDeferred

from lbservice.base.address import Address
from lbservice.base.errors import BadInput, ReadFailed
from lbservice.base.log import Log
from lbservice.config.credential_watch import CredentialWatch
from lbservice.config.credentials import load_credentials
from lbservice.config.files import read_file
from lbservice.config.kubeconfig import parse_kubeconfig
from lbservice.config.settings import CheckSettings, PoolSettings
from tests.support.kubeconfigs import write_kubeconfig
from tests.support.world import FakeClock

TEXT = """\
apiVersion: v1
kind: Config
preferences: {}
current-context: "no"
contexts:
- {name: other, context: {cluster: other}}
- name: no
  context: {cluster: local, user: me, namespace: default}
clusters:
- {name: other, cluster: {server: "https://other.example.net"}}
- name: local
  cluster:
    server: https://192.0.2.1:6443
    certificate-authority: pki/ca.crt
    tls-server-name: kubernetes
    extensions: null
users:
- name: me
  user:
    client-certificate-data: aGVsbG8=
    client-key: /keys/me.key
    token: 0123
"""


def parse(text, context=None):
    return parse_kubeconfig(text, Path("/etc/kubernetes/admin.conf"), context)


def test_the_current_context_is_read():
    config = parse(TEXT)
    assert (config.server, config.server_name, config.token) == (
        Address("192.0.2.1", 6443),
        "kubernetes",
        "0123",
    )
    assert (config.ca, config.key) == (Path("/etc/kubernetes/pki/ca.crt"), Path("/keys/me.key"))
    assert config.cert.data == b"hello"
    assert parse(TEXT, "other").server == Address("other.example.net", 443)


@pytest.mark.parametrize(
    "typed",
    [
        f"---\n{TEXT}---\n",
        TEXT.replace("\n", " \t\n"),
        TEXT.replace("server:", "Server:").replace("tls-server-name", "TLS_Server_Name"),
        TEXT.replace("https://192.0.2.1:6443", '" 192.0.2.1:6443/ "'),
        TEXT.replace("aGVsbG8=", "aGVs\n      bG8="),
        TEXT.replace("tls-server-name: kubernetes", "<<: [{tls-server-name: kubernetes, server: 'a:1'}]"),
        TEXT.replace("    extensions: null", "    something-newer: 1"),
        json.dumps(yaml.load(TEXT, yaml.BaseLoader), indent="\t"),
        json.dumps(yaml.load(TEXT, yaml.BaseLoader) | {"remark": "\N{ROCKET}"}),
    ],
)
def test_other_spellings_mean_the_same(typed):
    assert parse(typed) == parse(TEXT)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "token: 0123",
            "exec: {command: aws-iam-authenticator}",
            'plugin "aws-iam-authenticator" is not supported',
        ),
        ("token: 0123", "auth-provider: {name: oidc}", 'plugin "oidc" is not supported'),
        ('current-context: "no"', "current-context: gone", 'no context is named "gone"; it has other, no'),
        ('current-context: "no"', "", "no context is chosen"),
        ("certificate-authority:", "certificate-autority:", 'did you mean "certificate-authority"'),
        ("aGVsbG8=", "DATA+OMITTED!", "needs --raw"),
        ("    token: 0123", "\ttoken: 0123", "indent with spaces"),
        ("token: 0123", "token: [0123", "not valid YAML at line"),
        ("token: 0123", 'token: "0123\\r\\nX: y"', "must hold one token"),
    ],
)
def test_mistakes_name_their_cause_and_no_secret(old, new, message):
    with pytest.raises(BadInput) as caught:
        parse(TEXT.replace(old, new))
    assert message in str(caught.value) and "0123" not in str(caught.value)


@pytest.mark.parametrize("own", ["token_file", "cert"])
def test_a_plugin_is_no_obstacle_beside_credentials_of_our_own(own, tmp_path, pki):
    path = write_kubeconfig(tmp_path / "k", "a:1", pki.ca, token="unused")
    path.write_text(path.read_text().replace("token: unused", "exec: {command: aws}"))
    (token := tmp_path / "token").write_text("ours")
    check = CheckSettings("https", **{own: token if own == "token_file" else pki.issue("me")})
    access = load_credentials(PoolSettings("api", kubeconfig=path, check=check)).access
    assert access.token == "ours" if own == "token_file" else access.tls.client_validity


@pytest.mark.parametrize(
    ("tail", "prefix"), [("", ""), ("/", ""), ("/k8s/c-1/", "/k8s/c-1"), ("/a b?x=/y", "/a%20b")]
)
def test_the_path_of_the_servers_url_is_kept(tail, prefix):
    assert parse(TEXT.replace("192.0.2.1:6443", f"192.0.2.1:6443{tail}")).path_prefix == prefix


@pytest.mark.parametrize("setting", [None, True, False])
def test_a_proxy_url_is_used_when_asked_for_and_never_ignored_in_silence(setting, tmp_path, pki):
    path = write_kubeconfig(tmp_path / "k", "a:1", pki.ca, proxy_url="socks5://me:secret@p:1")
    pool = PoolSettings("api", kubeconfig=path, uses_proxy_url=setting, check=CheckSettings("https"))
    credentials = load_credentials(pool)
    assert (credentials.proxy and credentials.proxy.address) == (Address("p", 1) if setting else None)
    said = " ".join(credentials.warnings)
    assert ('pools.api.proxy = "kubeconfig"' in said) == (setting is None) and "secret" not in said


def test_aliases_within_the_limits_work():
    typed = TEXT.replace("preferences: {}", "preferences: {a: &url 'https://192.0.2.1:6443'}")
    assert parse(typed.replace("server: https://192.0.2.1:6443", "server: *url")) == parse(TEXT)


def test_a_broken_kubeconfig_is_read_once_and_again_when_it_changes(tmp_path, pki, monkeypatch):
    path = write_kubeconfig(tmp_path / "k", "a:1", pki.ca)
    pool, clock, changes, reads = PoolSettings("api", kubeconfig=path), FakeClock(), [], []
    watch = CredentialWatch(clock, SimpleNamespace(run=maybeDeferred), Log(), changes.append)
    watch.follow(pool, load_credentials(pool))
    errors = [ReadFailed("too many open files")]

    def counted(*arguments):
        reads.append(arguments)
        if errors:
            raise errors.pop()
        return read_file(*arguments)

    monkeypatch.setattr("lbservice.config.credentials.read_file", counted)
    path.write_text("clusters: [")
    clock.advance(60)
    assert len(reads) == 2 and "not valid YAML" in watch.problem
    write_kubeconfig(path, "b:1", pki.ca)
    clock.advance(60)
    assert (len(reads), watch.problem) == (3, None)
    assert [change.kubeconfig_server for change in changes] == [Address("b", 1)]


def test_a_token_is_held_back_from_unverified_servers(tmp_path, pki):
    path = write_kubeconfig(tmp_path / "k", "a:1", pki.ca, token="t", insecure_skip_tls_verify=True)
    credentials = load_credentials(PoolSettings("api", kubeconfig=path, check=CheckSettings("https")))
    assert not credentials.access.verifies and "the token is not sent" in credentials.warnings[-1]


def test_a_missing_kubeconfig_or_key_is_waited_for_only_if_a_server_is_named(tmp_path, pki):
    half_there = write_kubeconfig(tmp_path / "k", "a:1", pki.ca, tmp_path / "not-yet.pem")
    for path in (tmp_path / "missing", half_there):
        credentials = load_credentials(PoolSettings("api", kubeconfig=path, servers=(Address("a", 1),)))
        assert (credentials.waiting, credentials.check_type) == (True, "tcp")
        with pytest.raises(BadInput, match="also name a server"):
            load_credentials(PoolSettings("api", kubeconfig=path))
