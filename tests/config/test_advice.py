"""A refusal's advice fits the mistake that was made."""

import base64
import re
import shlex
import ssl

import pytest

from lbservice.base.errors import BadInput
from lbservice.config.configuration import Configuration
from lbservice.config.flags import Flags
from lbservice.config.load import SettingsLoader
from lbservice.discovery.file import parse_server_file
from tests.support.kubeconfigs import write_kubeconfig

POOL = '[pools.api]\ndefault = "a:1"\n'


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """Of these flags, where ``file`` holds ``content``."""

    def read(words, content=""):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        flags = Flags()
        with pytest.raises(BadInput) as refused:
            flags.parseOptions(shlex.split(words))
            Configuration.read(flags.source())
        return str(refused.value)

    monkeypatch.chdir(tmp_path)
    return read


@pytest.mark.parametrize(
    ("lines", "advice"),
    [
        ("listen = 127.0.0.1:7445", "(at line 3, column 15); write one key = value a line"),
        ("policy = \u201cspread\u201d", "(at line 3, column 10)"),
        ('default = "b:1"', "Cannot overwrite a value (at line 3"),
        ('idle_timeout = "never"', "false to turn it off"),
        ("max_connections = 0", "false turns it off"),
        ("listen = 7445", "write 127.0.0.1:7445"),
        ("port = 7445", "port in the address"),
        ("check.retries = 3", "use fall and rise"),
        ('check.mode = "http"', "use type"),
        ("check = true", "its type in quotes"),
        ("[admin]\nport = 1", "use listen"),
        ("[api]", "the keys here are"),
        ('servers = "10.0.0.1 6443"', "write 10.0.0.1:6443"),
        ('servers = "a:1 backup"', "write only host:port"),
        ('servers = "a:1/readyz"', "check.path"),
        ('servers = "${CP}:1"', "not filled in"),
        ('discovery.name = "_etcd._tcp.a.test"', "SRV records"),
    ],
)
def test_settings(lines, advice, refusal):
    assert advice in refusal("--config file", f"{POOL}{lines}\n")


@pytest.mark.parametrize(
    ("mistake", "advice", "mended"),
    [
        ("listen = 7445", "write 127.0.0.1:7445", 'listen = "127.0.0.1:7445"'),
        ("max_connections = 0", "false turns it off", "max_connections = false"),
        ('httpchk = "/up"', 'check.type = "http"', 'check = {type = "http", path = "/up"}'),
        ('check = {type = "tcp", path = "/"}', "use http or https", 'check = {type = "http", path = "/"}'),
        ('check = {type = "tcp", ca = "ca"}', "use tls or https", 'check = {type = "tls", ca = "ca"}'),
        ('check = {type = "http", ca = "ca"}', "use https, or", 'check = {type = "https", ca = "ca"}'),
        (
            'check.token_file = "token"',
            "needs pools.api.check.ca",
            'check = {token_file = "token", ca = "ca"}',
        ),
        (
            'kubeconfig = "plugin"',
            "set check.token_file",
            'kubeconfig = "plugin"\ncheck.token_file = "token"',
        ),
        (
            '[admin]\nlisten = "0.0.0.0:9180"',
            "admin.allow_plaintext",
            '[admin]\nlisten = "0.0.0.0:9180"\nallow_plaintext = true',
        ),
    ],
)
def test_settings_load_once_the_advice_is_followed(mistake, advice, mended, refusal, pki, tmp_path):
    (tmp_path / "ca").write_bytes(pki.ca.read_bytes())
    (tmp_path / "token").write_text("secret")
    plugin = write_kubeconfig(tmp_path / "plugin", "a:1", pki.ca, token="t")
    plugin.write_text(plugin.read_text().replace("token: t", "exec: {command: aws}"))
    assert advice in refusal("--config file", f"{POOL}{mistake}\n")
    (tmp_path / "file").write_text(f"{POOL}{mended}\n")
    assert list(Configuration.read(SettingsLoader(tmp_path / "file", tmp_path)).credentials) == ["api"]


@pytest.mark.parametrize(
    ("flag", "content", "advice"),
    [
        ("--config", "apiVersion: v1\nclusters: []\n", "not valid TOML"),
        ("--kubeconfig", POOL, "not valid YAML at line 2"),
        ("--kubeconfig", "kind: KubeletConfiguration\nclusterDNS: []\n", "not a kubeconfig"),
        ("--kubeconfig", base64.b64encode(b"apiVersion: v1\n"), "not a kubeconfig"),
        ("--server a:1 --ca file --token-file", "Bearer abc", 'leave out the word "Bearer"'),
    ],
)
def test_a_file_of_another_kind(flag, content, advice, refusal):
    assert advice in refusal(f"{flag} file", content)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--cacert x", "did you mean --ca?"),
        ("--check-type tcp", "did you mean --check?"),
        ("--check-port 9200", "set check.port in a settings file"),
        ("-server a:1", "did you mean --server?"),
        ("\u2013server a:1", "two plain hyphens"),
        ("--server --ca x", "--server needs a value"),
        ("--server a:1 --insecure true", "--insecure takes no value"),
        ("lbservice.toml", "put --config before it"),
        ("--kubeconfig a:b", "name one file"),
        ("--server a:1 --admin 0.0.0.0:9180", "in a settings file, set admin.cert"),
        ("--server a:1 --admin off", "is not a switch"),
    ],
)
def test_flags(words, advice, refusal):
    assert advice in refusal(words)


def test_certificates_and_keys(refusal, pki):
    ca, key = pki.ca.read_text(), pki.authority.private_key_pem.bytes()
    for flag, content, advice in [
        ("--ca", key, "no whole PEM certificate"),
        ("--ca", ssl.PEM_cert_to_DER_cert(ca), "no whole PEM certificate"),
        ("--ca", ca[:200], "to END CERTIFICATE"),
        ("--cert", ca, "give the key's own file"),
    ]:
        assert advice in refusal(f"--server a:1 {flag} file", content)


def test_kubeconfigs(refusal, pki, tmp_path):
    text = write_kubeconfig(tmp_path / "kubeconfig", "a:1", pki.ca, token="t").read_text()
    for data, advice in [
        ("DATA+OMITTED", "needs --raw"),
        ("/pki/ca.crt", "take -data off"),
        ("LS0", "not valid base64"),
    ]:
        assert advice in refusal("--kubeconfig file", re.sub("(?<=-data: ).*", data, text))
    assert "needs --raw" in refusal("--kubeconfig file", text.replace("token: t", "token: REDACTED"))


def test_a_key_in_the_place_of_its_path_is_not_repeated(refusal, pki, tmp_path):
    key = pki.authority.private_key_pem.bytes()
    encoded = base64.b64encode(key).decode()
    text = write_kubeconfig(tmp_path / "kubeconfig", "a:1", pki.ca, encoded).read_text()
    told = refusal("--kubeconfig file", text)
    assert "add -data" in told and encoded[:40] not in told
    told = refusal("--config file", f'{POOL}check.key = """{key.decode()}"""')
    assert "give the file's path" in told and "BEGIN" not in told


@pytest.mark.parametrize("port", [None, 6443])
@pytest.mark.parametrize(
    "text",
    [
        "server cp1 a:1 check",
        "- a:1",
        '["a:1"]',
        "[masters]\na:1",
        "servers:\na:1",
        '{"servers": ["a:1"]}',
        "a 1",
        "servers = a:1",
        "servers=a",
        "// first",
        "```",
        "'a'",
        "[",
    ],
)
def test_a_server_list_in_another_format_is_never_read_as_hosts(text, port):
    with pytest.raises(BadInput, match=r"^file(: line 1: | is JSON)"):
        parse_server_file(text, "file", port)
