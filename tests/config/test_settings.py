"""The file and the flags, as people type them."""

import codecs
from ipaddress import ip_network
from pathlib import Path

import pytest

from lbservice.base.address import Address
from lbservice.base.errors import BadInput
from lbservice.config.configuration import Configuration
from lbservice.config.flags import Flags
from lbservice.config.load import SettingsLoader
from lbservice.config.preference import Nearness

CLEAN = """\
state_dir = "state"
[pools.api]
listen = ["127.0.0.1:7000"]
servers = ["a.example.net:6443", "[2001:db8::1]:6443"]
policy = "spread"
drain_timeout = 90
[pools.api.check]
path = "/livez"
insecure = true
interval = "500ms"
"""


@pytest.fixture
def load(tmp_path):
    def read(content, **environment):
        path = tmp_path / "lbservice.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return SettingsLoader(path, Path("/")).load(environment)

    return read


def from_flags(*words):
    flags = Flags()
    flags.parseOptions(words)
    return flags.source().load({})


def test_the_clean_form(load, tmp_path):
    settings = load(CLEAN)
    pool = settings.pools["api"]
    assert settings.state_dir == tmp_path / "state"
    assert pool.servers == (Address("a.example.net", 6443), Address("2001:db8::1", 6443))
    assert (pool.check.type, pool.check.interval, pool.check.fall, pool.drain_timeout) == (
        "https",
        0.5,
        3,
        90,
    )


@pytest.mark.parametrize(
    "typed",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" = ", "\u00a0=\u00a0"),
        CLEAN.replace("pools.api", "Pools.API").replace("policy", "Policy").replace("spread", " SPREAD "),
        CLEAN.replace("drain_timeout", "Drain-Timeout").replace("a.example", "A.Example"),
        CLEAN.replace("true", "True"),
        CLEAN.replace("true", '"yes"'),
        CLEAN.replace("500ms", "500 ms"),
        CLEAN.replace('"500ms"', "0.5"),
        CLEAN.replace("90", '"1m30s"'),
        CLEAN.replace("90", '"1 Min 30 sec"'),
        CLEAN.replace("/livez", " livez"),
        CLEAN.replace("a.example.net:6443", "HTTPS://a.example.net:6443/"),
        CLEAN.replace("a.example.net:6443", " a.example.net : 6443 "),
        CLEAN.replace("db8::1", "DB8:0:0::01"),
        CLEAN.replace('["127.0.0.1:7000"]', '"localhost:7000"'),
        CLEAN.replace(
            '["a.example.net:6443", "[2001:db8::1]:6443"]', '"a.example.net:6443, [2001:db8::1]:6443,"'
        ),
        CLEAN.replace(':6443"]', ':6443", "a.example.net:6443"]'),
    ],
)
def test_other_spellings_mean_the_same(typed, load):
    assert typed != CLEAN and load(typed) == load(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("policy", "polcy", 'pools.api: unknown key "polcy"; did you mean "policy"?'),
        ("spread", "sprad", 'did you mean "spread"?'),
        ("[2001:db8::1]:6443", "2001:db8::1:6443", "bare IPv6 address"),
        ("a.example.net:6443", "a.example.net", "has no port"),
        ("a.example.net:6443", "192.0.2.256:1", "not a valid IP address"),
        ("a.example.net:6443", "a:70000", "has a bad port"),
        ("a.example.net:6443", "https://me:secret@a:1", "cannot hold a user name"),
        ('"500ms"', '"1,5s"', "pools.api.check.interval: "),
        ('"500ms"', "0", "too short"),
        ('"500ms"', "500ms", "need straight quotes"),
        ("90", "nan", "not a duration"),
        ("90", "-1", "not a duration"),
        ("7000", "9180", "is taken by admin.listen"),
        ("a.example.net:6443", ":7000", "has no host"),
        ("127.0.0.1:7000", "7000", "has no host"),
        ("drain_timeout = 90", 'proxy = "kubeconfig"', "needs pools.api.kubeconfig"),
        ('state_dir = "state"', 'monitor.listen = "*:7000"', "is taken by monitor.listen"),
        ("insecure = true", 'token_file = "t"', "a token goes only to a verified server"),
        ("insecure = true", 'type = "tcp"', "asks for no path"),
        ("drain_timeout = 90", 'POLICY = "spread"', "given twice"),
        ("drain_timeout = 90", 'discovery = "dns"', "discovery.name: is required"),
        ("drain_timeout = 90", 'proxy = "ftp://me:secret@a"', "not a proxy URL"),
        ("drain_timeout = 90", 'prefer = "locl"', 'a typo of "local"'),
        ("drain_timeout = 90", 'prefer = "10.0.1.0/33"', "is not a network"),
        ("drain_timeout = 90", "prefer = [1]", "pools.api.prefer: expected text"),
        ("drain_timeout = 90", "expected_servers = 0", "expected_servers: expected a whole number from 1"),
        ("drain_timeout = 90", "expected_servers = true", "expected a whole number from 1 to 2000"),
        ("drain_timeout = 90", "max_connections_per_client = -1", "expected a whole number from 1"),
        ("servers = ", "# ", "has no server"),
        ('state_dir = "state"', 'admin.listen = "0.0.0.0:1"', "admin.allow_plaintext"),
    ],
)
def test_mistakes_name_their_cause(old, new, message, load):
    with pytest.raises(BadInput) as caught:
        load(CLEAN.replace(old, new))
    assert message in str(caught.value) and "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        ("#" * 2_000_000, "1,024 KiB"),
        ("".join(f"pools.p{n}.servers = 'a:1'\n" for n in range(101)), "limit of 100"),
        (f"pools.api.servers = '{','.join(f'a:{n + 1}' for n in range(2001))}'", "limit of 2000"),
    ],
    ids=["size", "pools", "servers"],
)
def test_limits_are_enforced(content, limit, load):
    with pytest.raises(BadInput, match=limit):
        load(content)


@pytest.mark.parametrize("key", ["expected_servers", "max_connections", "max_connections_per_client"])
@pytest.mark.parametrize(("typed", "count"), [("1", 1), ('" 3 "', 3), ('"off"', None), ("false", None)])
def test_a_count_may_be_off_and_is_so_by_default(key, typed, count, load):
    assert getattr(load(CLEAN).pools["api"], key) is None
    assert getattr(load(CLEAN.replace("drain_timeout = 90", f"{key} = {typed}")).pools["api"], key) == count


@pytest.mark.parametrize("typed", ["*:8443", ":8443", " * : 8443"])
def test_haproxys_forms_of_a_listener_mean_every_address(typed, load):
    assert load(CLEAN.replace("127.0.0.1:7000", typed)).pools["api"].listen == (Address("0.0.0.0", 8443),)


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("weight", "; there are no weights; see policy and prefer"),
        ("maxconn", "; use max_connections"),
        ("Timeout_Client", "; use idle_timeout"),
        ("check.inter", "; use check.interval"),
        ("rise", "; it belongs in [pools.NAME.check]"),
        ("server", '; did you mean "servers"?'),
        ("check.pth", '; did you mean "path"?'),
        ("colour", ""),
        ("description", ""),
    ],
)
def test_a_hint_for_an_unknown_key_is_apt_or_absent(key, hint, load):
    with pytest.raises(BadInput) as caught:
        load(CLEAN.replace("drain_timeout", key).partition("[pools.api.check]")[0])
    assert str(caught.value).endswith(f'unknown key "{key.removeprefix("check.")}"{hint}')


def test_prefer_takes_words_networks_hosts_and_addresses_in_order(load):
    typed = "Subnet, local, 10.0.1.5/24, 2001:db8::/64, 2001:db8::1, [::1], A.test, a.test:1, https://b.test/"
    networks = map(ip_network, ["10.0.1.0/24", "2001:db8::/64", "2001:db8::1/128", "::1/128"])
    assert load(CLEAN.replace("drain_timeout = 90", f'prefer = "{typed}"')).pools["api"].prefer == (
        (Nearness.SUBNET, Nearness.LOCAL, *networks, "a.test", Address("a.test", 1), Address("b.test", 443))
    )


def test_the_monitor_port_is_off_unless_set_and_its_flag_wins(load, tmp_path):
    assert load(CLEAN).monitor is None
    assert load(f'monitor.listen = "0.0.0.0:9181"\n{CLEAN}').monitor == Address("0.0.0.0", 9181)
    for typed, expected in ((":1", Address("0.0.0.0", 1)), ("off", None)):
        loader = SettingsLoader(tmp_path / "lbservice.toml", tmp_path, overrides={"--monitor": typed})
        assert loader.load({}).monitor == expected


def test_the_environments_proxy_is_never_for_loopback_but_a_named_one_is(load):
    targets = [Address(host, 1) for host in ("127.0.0.1", "127.9.9.9", "::1", "localhost", "192.0.2.1")]
    for setting, expected in (("environment", [False] * 4 + [True]), ("https://p", [True] * 5)):
        pool = load(f"pools.api = {{servers = 'a:1', proxy = '{setting}'}}", HTTPS_PROXY="https://p").pools[
            "api"
        ]
        assert (
            pool.proxy.address == Address("p", 443) and list(map(pool.proxy.applies_to, targets)) == expected
        )


def test_the_state_folder_comes_from_the_environment(load):
    bare = "pools.api.servers = 'a:1'"
    assert load(bare, STATE_DIRECTORY="/a:/b", XDG_STATE_HOME="/x").state_dir == Path("/a")
    assert load(bare, XDG_STATE_HOME="/x").state_dir == Path("/x/lbservice")


def test_a_proxy_from_the_environment_is_opt_in_and_obeys_no_proxy(load):
    variables = {"HTTPS_PROXY": "proxy.example.net:3128", "no_proxy": "192.0.2.0/24, .inner.example.net,b:1"}
    assert load("pools.api.servers = 'a:1'", **variables).pools["api"].proxy is None
    proxy = load("pools.api = {servers = 'a:1', proxy = 'environment'}", **variables).pools["api"].proxy
    targets = [("192.0.2.9", 1), ("x.inner.example.net", 1), ("b", 1), ("b", 2), ("winner.example.net", 1)]
    assert [proxy.applies_to(Address(*target)) for target in targets] == [False, False, False, True, True]


def test_flags_describe_the_same_pool_as_a_file(load):
    words = ["--Server=a.example.net:6443,[2001:db8::1]:6443", "--server", "https://a.example.net:6443"]
    words += ["--listen", "127.0.0.1:7000", "--policy", "Spread", "--check_path", "livez", "--insecure"]
    same = CLEAN.replace("drain_timeout = 90", "").replace('interval = "500ms"', "")
    assert from_flags(*words).pools == load(same).pools


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--server", "a"], "--server: "),
        (["--sever", "a:1"], "did you mean --server?"),
        (["--server", "a:1", "b:1"], "follows no flag"),
        (["--config", "x", "--server", "a:1"], "cannot be combined with --config"),
        (["--server", "a:1", "--token-file", "t"], "needs --ca"),
        (["--server", "a:1", "--admin", "nonsense"], "--admin: "),
    ],
)
def test_mistakes_in_flags_name_the_flag(words, message):
    with pytest.raises(BadInput) as caught:
        from_flags(*words)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("check.ca = 'missing'", "pools.api.check.ca: .*missing does not exist"),
        ("check.ca = 'lbservice.toml'", "pools.api.check.ca: .*holds no whole PEM certificate"),
        ("check.ca = '.'", "pools.api.check.ca: .*directory"),
        ("check = {{cert = '{one}', key = '{other}'}}", "pools.api.check.cert: .*is not a usable key"),
        ("check = {{cert = '{ca}'}}", "holds no whole PEM private key"),
    ],
)
def test_bad_credential_files_are_named(setting, message, tmp_path, pki):
    path = tmp_path / "lbservice.toml"
    setting = setting.format(one=pki.issue("a"), other=pki.issue("b"), ca=pki.ca)
    path.write_text(f"[pools.api]\nservers = 'a:1'\n{setting}")
    with pytest.raises(BadInput, match=message):
        Configuration.read(SettingsLoader(path, tmp_path))
