"""What check-config says of settings that the unit could not start with, and which secrets are hidden."""

import json
import os
import shutil
from pathlib import Path

import pytest

from lbservice.cli.host.secrets import wanted_hidden
from lbservice.cli.host.units import SERVICE, Unit
from tests.support import needs
from tests.support.kubeconfigs import write_kubeconfig
from tests.support.service import command, toml
from tests.support.stand_in_node import install_units


@pytest.fixture
def env(tmp_path):
    return install_units(tmp_path, needs.ROOT / "deploy")


@pytest.fixture
def check(tmp_path, env, network):
    needs.root("to give a folder away")

    def check(where="etc/lbservice/next.toml", top=None, **pool):
        (tmp_path / where).write_text(
            toml({"pools": {"api": {"servers": ["127.0.0.1:1"], **pool}}, **(top or {})})
        )
        return json.loads(command(tmp_path, "check-config", where, "--json", **env).stdout)

    return check


def test_a_file_that_the_unit_could_not_read_is_refused(check, tmp_path, pki):
    theirs, hidden = tmp_path / "theirs", tmp_path / "hidden"
    for folder in (theirs, hidden):
        folder.mkdir(mode=0o700)
        shutil.copy(pki.ca, folder)
    assert check(check={"ca": theirs / "ca.crt"})["valid"]
    os.chown(theirs, 65534, 65534)
    assert "may not override file permissions" in check(check={"ca": theirs / "ca.crt"})["error"]
    elsewhere = check("elsewhere.toml", check={"ca": theirs / "ca.crt"})
    assert elsewhere["valid"] and "could not read" in elsewhere["warnings"][0]

    drop_in = tmp_path / "units/lbservice.service.d/more.conf"
    drop_in.write_text(f"[Service]\nInaccessiblePaths=-{hidden}\n")
    (tmp_path / "link").symlink_to(hidden)
    kubeconfig = write_kubeconfig(
        tmp_path / "kubeconfig", "127.0.0.1:1", pki.ca, shutil.copy(pki.issue("n"), tmp_path / "link")
    )
    assert f"hides {hidden}" in check(kubeconfig=kubeconfig)["error"]
    assert "hides /root" in check(discovery={"path": "/root/lbservice-no-such-list"})["error"]
    drop_in.write_text("[Service]\nProtectHome=read-only\n")
    assert check(discovery={"path": "/root/lbservice-no-such-list"})["valid"]


def test_an_address_that_the_unit_could_not_bind_is_refused(check, make_server):
    taken = make_server(tls=False).address
    assert f"is listening on {taken}" in check(listen=f"0.0.0.0:{taken.port}")["error"]
    assert f"is listening on {taken}" in check(top={"monitor": {"listen": taken}})["error"]
    assert "cannot listen on 192.0.2.1:7445" in check(listen="192.0.2.1:7445")["error"]
    assert check(listen="192.0.2.1:7445", freebind=True)["valid"]


def test_the_running_services_own_ports_are_no_obstacle(check, make_service):
    service = make_service({"servers": ["127.0.0.1:1"]}).start()
    assert check(listen=service.listen, top={"admin": {"listen": service.admin}})["valid"]


def test_secrets_are_hidden_unless_the_settings_name_them(tmp_path, env, monkeypatch, pki):
    monkeypatch.setenv("SYSTEMD_UNIT_PATH", env["SYSTEMD_UNIT_PATH"])
    folder = tmp_path / "etc/kubernetes"
    (folder / "pki/etcd").mkdir(parents=True)
    for name in ("super-admin.conf", "kubelet.conf", "pki/ca.key", "pki/ca.crt", "pki/etcd/peer.key"):
        (folder / name).touch()
    write_kubeconfig(
        folder / "admin.conf", "127.0.0.1:1", pki.ca, shutil.copy(pki.issue("n"), folder / "pki/own.key")
    )
    (tmp_path / "etc/lbservice/link").symlink_to(folder / "admin.conf")
    (tmp_path / "etc/lbservice/lbservice.toml").write_text('pools.api.kubeconfig = "link"')
    found = {
        path.relative_to(folder): hide
        for path, hide in wanted_hidden(Unit(SERVICE), tmp_path)
        if path.is_relative_to(folder)
    }
    hidden, spared = ("super-admin.conf", "pki/ca.key", "pki/etcd/peer.key"), ("admin.conf", "pki/own.key")
    assert found == {Path(name): name in hidden for name in (*hidden, *spared)}
