import json
from pathlib import Path

import pytest
import yaml

from lbservice.base.address import Address
from lbservice.base.errors import BadInput
from lbservice.config.credentials import load_credentials
from lbservice.config.kubeconfig import parse_kubeconfig
from lbservice.config.settings import CheckSettings, PoolSettings
from tests.support.kubeconfigs import write_kubeconfig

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
        TEXT.replace("    extensions: null", "    something-newer: 1"),
        json.dumps(yaml.load(TEXT, yaml.BaseLoader), indent="\t"),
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
        ("token: 0123", "token: [0123", "not valid YAML at line"),
        ("token: 0123", 'token: "0123\\r\\nX: y"', "must hold one token"),
    ],
)
def test_mistakes_name_their_cause_and_no_secret(old, new, message):
    with pytest.raises(BadInput) as caught:
        parse(TEXT.replace(old, new))
    assert message in str(caught.value) and "0123" not in str(caught.value)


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
