"""etcd's member list, DNS and files."""

import json
import os
import time

import pytest

from lbservice.base.address import Address
from lbservice.base.errors import BadInput
from lbservice.discovery.etcd import servers_in_members
from lbservice.discovery.file import FileReader, parse_server_file
from tests.support import needs
from tests.support.kubeconfigs import write_kubeconfig
from tests.support.servers import ask_once, free_address
from tests.support.service import BIN, QUICK


def test_only_started_voting_members_count_each_once():
    members = [
        {
            "name": "a",
            "clientURLs": ["unix://a", "https://127.0.0.1:1", "http://a:2", "https://a:1", "https://a2:1"],
        },
        {"name": "learner", "clientURLs": ["https://b:1"], "isLearner": True},
        {"peerURLs": ["https://c:2"]},
    ]
    assert servers_in_members({"members": members}, "https") == [Address("a", 1)]


def test_a_list_file_names_its_bad_line():
    with pytest.raises(BadInput, match=r"list: line 3: .*has no port"):
        parse_server_file("# servers\na:1\nb\n", "list")
    assert parse_server_file("a\nb:2 # why", "list", port=1).servers == (Address("a", 1), Address("b", 2))


def test_the_port_setting_applies_to_k3ss_default_too():
    saved = json.dumps({"ServerURL": "https://a:9345", "ServerAddresses": []})
    assert parse_server_file(saved, "it", port=6443).default == Address("a", 6443)


def test_a_broken_list_is_parsed_once(tmp_path, monkeypatch):
    (path := tmp_path / "list").write_text("nonsense\n")
    os.utime(path, (0, 0))
    reader = FileReader(path, None)
    for _ in range(2):
        with pytest.raises(BadInput, match="has no port"):
            reader.read([])
        monkeypatch.setattr("lbservice.discovery.file.read_text", None)


def test_a_half_written_file_is_never_taken_for_whole(tmp_path):
    path, known = tmp_path / "list", [Address("a", 6443), Address("b", 6443)]
    reader = FileReader(path, None)

    def written(text, age):
        path.write_text(text)
        os.utime(path, (time.time() - age, time.time() - age))
        return reader.read(known)

    assert written("a:6443\n", age=0) is None
    assert written("a:6443\nc:64", age=1) is None
    with pytest.raises(BadInput, match="cut off"):
        written("a:6443\nb:64", age=100)
    with pytest.raises(BadInput, match="not valid JSON"):
        written('{"ServerAddresses": ["a:6443"', age=100)
    assert list(written("a:6443\nb:6443", age=100).servers) == known


def test_a_file_is_followed_and_the_first_client_waits_for_it(make_service, make_server, tmp_path, pki):
    a, b, default = make_server("a"), make_server("b"), make_server("default")
    path = tmp_path / "servers"
    service = make_service({"discovery": {"path": path}, "check": {"ca": pki.ca, **QUICK}})
    path.write_bytes(f"\ufeff# first\r\nhttps://{a}/\r\n".encode())
    service.launch().wait_log("Running load balancer")
    assert ask_once(service.listen, pki.trusting()) == "a"
    path.write_text("")
    service.wait_warning("names no server")
    path.write_text(
        json.dumps({"ServerURL": f"https://{default}", "ServerAddresses": [str(b)], "Listener": None})
    )
    service.wait_listed(b)
    assert service.pool()["default"] == str(default)
    path.unlink()
    service.restart().wait_warning("does not exist")
    assert ask_once(service.listen, pki.trusting()) == "b"


def with_hosts_file(path):
    """The service sees this as /etc/hosts, and nothing else, so that no query leaves the machine."""
    needs.root("to give the service a hosts file of its own")
    (switch := path.with_name("nsswitch.conf")).write_text("hosts: files\n")
    script = f'mount --bind {path} /etc/hosts && mount --bind {switch} /etc/nsswitch.conf && exec "$@"'
    return [needs.program("unshare"), "-m", "sh", "-c", script, "sh", BIN / "lbservice", "run"]


def test_each_record_of_a_name_is_a_server(make_service, make_server, tmp_path, pki):
    port, tls = free_address().port, pki.serving(pki.issue("api.test"))
    one, two, six = (
        make_server(tls=tls, address=Address(host, port)) for host in ("127.0.0.2", "127.0.0.3", "::1")
    )
    (hosts := tmp_path / "hosts").write_text("127.0.0.2 api.test\n::1 api.test\n")
    pool = {"discovery": {"name": f"api.test:{port}", "interval": 0.1}, "check": {"ca": pki.ca, **QUICK}}
    service = make_service(pool).start(runner=with_hosts_file(hosts)).wait_good(one, six)
    hosts.write_text("")
    service.wait_warning("does not resolve")
    assert service.pool()["status"] == "ok"
    hosts.write_text("127.0.0.3 api.test\n")
    service.wait_listed(two)


def test_a_servers_name_is_resolved_again_and_its_dead_address_passed_over(
    make_service, make_server, tmp_path, pki
):
    port = free_address().port
    old, _ = (make_server(host, address=Address(host, port)) for host in ("127.0.0.2", "127.0.0.3"))
    (hosts := tmp_path / "hosts").write_text("")
    service = make_service({"servers": [f"api.test:{port}"], "check": QUICK}).start(
        runner=with_hosts_file(hosts)
    )
    service.wait_log("api.test does not resolve")
    hosts.write_text("127.0.0.9 api.test\n127.0.0.2 api.test\n")
    service.wait_good(f"api.test:{port}")
    assert ask_once(service.listen, pki.trusting()) == "127.0.0.2"
    hosts.write_text("127.0.0.3 api.test\n")
    old.stop()
    service.wait_state(f"api.test:{port}", "FAILED")
    service.wait_good(f"api.test:{port}")
    assert ask_once(service.listen, pki.trusting()) == "127.0.0.3"


def test_a_kubeconfig_that_names_our_listener_by_name_supplies_only_credentials(
    make_service, make_server, tmp_path, pki
):
    server = make_server()
    (hosts := tmp_path / "hosts").write_text("127.0.0.1 control-plane.test\n")
    kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", server, pki.ca)
    service = make_service({"kubeconfig": kubeconfig, "discovery": "none", "check": QUICK})
    service.start(runner=with_hosts_file(hosts))
    write_kubeconfig(kubeconfig, f"control-plane.test:{service.listen.port}", pki.ca)
    service.wait_log("Loaded changed credentials")
    service.wait_checks(server, 3)
    assert list(service.servers()) == [str(server)]
