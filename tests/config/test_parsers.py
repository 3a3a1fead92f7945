"""Properties of every parser that we wrote: it gives the right value or a clear error, and nothing else."""

import json
import unicodedata
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from twisted.internet.defer import Deferred

from lbservice.base.address import Address, is_wildcard, parse_address
from lbservice.base.documents import parse_json
from lbservice.base.errors import BadInput
from lbservice.base.outcome import Fault
from lbservice.base.text import printable
from lbservice.config import load, pools, values
from lbservice.config.fields import Fields
from lbservice.config.files import decode_text
from lbservice.config.kubeconfig import parse_kubeconfig
from lbservice.discovery.etcd import servers_in_members, servers_in_message
from lbservice.discovery.file import parse_server_file
from lbservice.discovery.kubernetes import servers_in_endpoints, servers_in_slice
from lbservice.fleet.orders import parse_order
from lbservice.health.probes import read_answer
from lbservice.net.http import Response
from lbservice.net.tunnel import OutboundProxy, parse_proxy_url

thorough = settings(max_examples=300)
fragments = st.sampled_from(
    [*"[]:/.,@%-#\"'{} \n\0\ud800", "::", "://", "https", "http", "a", "1", "0", "ms", "é", "²"]
)
words = st.text(max_size=20) | st.lists(fragments, max_size=10).map("".join)
names = st.from_regex(r"[a-z]([a-z0-9-]{0,8}[a-z0-9])?(\.[a-z]{1,5}){0,2}", fullmatch=True)
ips = st.ip_addresses().filter(lambda ip: not getattr(ip, "ipv4_mapped", None)).map(str)
addresses = st.builds(Address, names | ips, st.integers(1, 65535))
scalars = words | st.integers() | st.floats() | st.booleans() | st.none() | addresses.map(str)


def documents(*keys):
    return st.recursive(
        scalars,
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(keys), inner, max_size=4),
    )


@given(addresses, st.sampled_from(["{}", " {} ", "https://{}/", "HTTP://{}"]), st.booleans())
def test_an_address_survives_being_written_in_any_way(address, form, shout):
    text = form.format(address)
    assert parse_address(text.upper() if shout else text) == address


@thorough
@given(words)
def test_whatever_is_taken_for_an_address_is_canonical(text):
    with suppress(BadInput):
        address = parse_address(text)
        assert parse_address(str(address)) == address and str(address).isascii()


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 999), st.sampled_from(["", " "]))
def test_durations_add_up(minutes, seconds, milliseconds, gap):
    parsed = values.duration(f"{minutes}{gap}m{gap}{seconds}{gap}s{gap}{milliseconds}{gap}ms")
    assert abs(parsed - (60 * minutes + seconds + milliseconds / 1000)) < 1e-9


@thorough
@given(scalars)
@example(10**5000)
@example(-(10**400))
def test_a_duration_is_finite_or_refused(value):
    with suppress(BadInput):
        assert 0 <= Fields({"a": value}, ["a"]).get("a", values.duration, 0) <= values.LONGEST_DURATION


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_keeps_its_values_as_they_were_sent(encoding):
    assert parse_json('{"reason": "10\u00a0min"}\r\n'.encode(encoding), "it") == {"reason": "10\u00a0min"}


def is_safe_to_show(text):
    """Nothing in it can break a line, steer a terminal or reorder what follows."""
    reordering = ("LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI")
    return not any(
        unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") or unicodedata.bidirectional(c) in reordering
        for c in text
    )


def only_bad_input(parse, *arguments):
    try:
        parse(*arguments)
    except BadInput as error:
        assert str(error) and is_safe_to_show(str(error))


def tables(keys):
    return st.dictionaries(st.sampled_from(keys), scalars | st.lists(scalars, max_size=2), max_size=2)


@thorough
@given(
    tables(load.TOP_KEYS[:-1]),
    tables(load.ADMIN_KEYS),
    tables(pools.POOL_KEYS),
    tables(pools.CHECK_KEYS),
    tables(pools.DISCOVERY_KEYS),
    st.integers(0, 4),
)
def test_any_settings_are_read_or_refused(top, admin, pool, check, discovery, spoilt):
    top, admin, pool, check, discovery = (
        t if n == spoilt else {} for n, t in enumerate((top, admin, pool, check, discovery))
    )
    pool = {"servers": "a:1", "check": check, "discovery": discovery, **pool}
    only_bad_input(load._read, {"admin": admin, "pools": {"api": pool}, **top}, Path("/"), {}, {})


@thorough
@given(st.binary(max_size=30) | words.map(lambda text: text.encode(errors="replace")))
@example(b"[" * 100_000)
@example(b"a=" + b"[" * 100_000)
@example(b"9" * 5000)
def test_any_bytes_are_read_or_refused(data):
    only_bad_input(parse_json, data, "it")
    for parse in (load.parse_toml, parse_server_file, parse_kubeconfig):
        only_bad_input(lambda parse=parse: parse(decode_text(data, "it"), Path("it")))


@thorough
@given(
    documents("server", "certificate-authority", "certificate-authority-data", "tls-server-name"),
    documents("token", "tokenFile", "exec", "command", "client-key-data"),
    documents("name", "context", "cluster", "user"),
)
def test_any_kubeconfig_is_read_or_refused(cluster, user, contexts):
    for part in ({"cluster": cluster}, {"user": user}, {"contexts": contexts}):
        document = {
            "clusters": [{"name": "a", "cluster": part.get("cluster", {"server": "a:1"})}],
            "users": [{"name": "a", "user": part.get("user")}],
            "contexts": part.get("contexts"),
        }
        only_bad_input(parse_kubeconfig, yaml.safe_dump(document), Path("/k"))


@given(st.lists(addresses, max_size=5, unique=True), st.sampled_from(["\n", " # why\n", "\n\n", ", "]))
def test_a_list_file_gives_back_its_servers(servers, separator):
    assert list(parse_server_file(separator.join(map(str, servers)), "it").servers) == servers
    saved = json.dumps(
        {"ServerURL": "https://a:1", "ServerAddresses": list(map(str, servers)), "Listener": None}
    )
    assert list(parse_server_file(saved, "it").servers) == servers


@thorough
@given(documents("server", "timeout", "over", "reason", "by") | words)
def test_any_fleet_entry_or_proxy_url_is_read_or_refused(entry):
    only_bad_input(parse_order, entry if isinstance(entry, str) else json.dumps(entry))
    only_bad_input(parse_proxy_url, str(entry))


@thorough
@given(addresses, words)
def test_no_proxy_exempts_what_it_names_whatever_stands_beside_it(target, noise):
    def applies(*bypass):
        return OutboundProxy("http", Address("a", 1), bypass=bypass).applies_to(target)

    assert not applies(noise, target.host) and not applies(noise, str(target))
    assert applies(str(Address(target.host, target.port % 65535 + 1)), f"x{target.host}", f"{noise}!")


def answers_naming(host, port):
    """Well-formed answers, each with its parser."""
    ports = [{"name": "metrics", "port": 9}, {"name": "https", "port": port}]
    endpoint = {"addresses": [host, "192.0.2.9"], "conditions": {"ready": True}}
    member = {"name": "a", "isLearner": False, "clientURLs": [f"https://{Address(host, port)}"]}
    return [
        (servers_in_endpoints, {"subsets": [{"addresses": [{"ip": host}], "ports": ports}]}),
        (servers_in_slice, {"endpoints": [endpoint], "ports": ports}),
        (lambda answer: servers_in_members(answer, "https"), {"members": [member]}),
    ]


def with_each_part_replaced(document, junk):
    yield junk
    if isinstance(document, dict | list):
        for key in document if isinstance(document, dict) else range(len(document)):
            for part in with_each_part_replaced(document[key], junk):
                changed = document.copy()
                changed[key] = part
                yield changed


@given(addresses, documents("name", "addresses", "ip", "port"))
def test_an_answer_to_discovery_gives_its_address_and_a_spoilt_one_only_bad_input(address, junk):
    for read, answer in answers_naming(*address):
        assert read(answer) == [address] or is_wildcard(address.host)
        for spoilt in with_each_part_replaced(answer, junk):
            with suppress(BadInput):
                assert all(parse_address(str(server)) == server for server in read(spoilt))


@thorough
@given(st.binary(max_size=40), st.sampled_from([b"", b"\x12\x0c\x12\1a\x22\7", b"\x12\4"]))
def test_any_protocol_buffer_is_read_or_refused(rest, start):
    only_bad_input(servers_in_message, start + rest, "https")


@given(st.integers(100, 599), st.binary(max_size=2000), words)
@example(500, "\u202e\x1b".encode(), "\u202e\u2028\x9b\n")
def test_foreign_text_is_made_printable(status, body, text):
    detail = read_answer(Response(status, {}, body)).detail
    assert is_safe_to_show(detail + printable(text)) and len(detail) < 2500


@thorough
@given(
    st.sampled_from(["http", "socks5"]),
    st.sampled_from([b"", b"HTTP/1.1 200", b"\5\0\5\0\0", b"\5\2"]),
    st.binary(),
)
def test_any_reply_from_a_proxy_opens_the_tunnel_or_is_a_fault(scheme, start, rest):
    class Wire:
        left = start + rest

        def send(self, data):
            assert data

        async def receive(self, count):
            if len(self.left) < count:
                raise ConnectionError
            data, self.left = self.left[:count], self.left[count:]
            return data

    results = []
    tunnel = OutboundProxy(scheme, Address("p", 1), "user", "password").open_tunnel(Wire(), Address("a", 1))
    Deferred.fromCoroutine(tunnel).addBoth(results.append)
    assert results[0] is None or results[0].check(Fault, ConnectionError)
