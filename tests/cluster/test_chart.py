"""What the chart installs, against a real API server. test_chart_upgrade.py runs its pods."""

import base64
import http.client
import json
import tomllib
from contextlib import closing

import pytest
import yaml

from tests.support import needs
from tests.support.cluster import HOSTS
from tests.support.fleet import RealFleet, report_object
from tests.support.helm import CHART, helm
from tests.support.stand_in_kubelet import token_of
from tests.support.waiting import wait_for

pytestmark = pytest.mark.cluster
REPORTS = "/api/v1/namespaces/lbservice/configmaps"


@pytest.fixture(scope="module")
def server(shared_cluster):
    return shared_cluster.api_servers(HOSTS[0])[0]


@pytest.fixture(scope="module")
def fleet(shared_cluster, server, module_cleanup):
    fleet = RealFleet(shared_cluster, server, module_cleanup)
    config = shared_cluster.kubeconfig("helm.conf", server, shared_cluster.admin)
    fleet.helm = lambda *words: helm(shared_cluster.folder, *words, "-nkube-system", f"--kubeconfig={config}")
    fleet.helm("install", "lbservice", CHART)
    fleet.kubectl = lambda *words: shared_cluster.kubectl(server, "-nkube-system", *words)
    fleet.spec = json.loads(fleet.kubectl("get", "daemonset/lbservice", "-ojson"))["spec"]["template"]["spec"]
    for name in ("one", "two"):
        fleet.add_node(name)
        pod = {"metadata": {"name": name}, "spec": fleet.spec | {"nodeName": name}}
        del pod["spec"]["priorityClassName"]
        assert fleet.call("POST", "/api/v1/namespaces/kube-system/pods", pod)[0] == 201
    return fleet


def test_it_lints_and_has_the_projects_version_and_alerts(tmp_path):
    everything = "--set=podMonitor.enabled=true,alerts.enabled=true,servers={192.0.2.1:6443}"
    everything += ",alerts.docs=https://wiki.example.net/lbservice/"
    helm(tmp_path, "lint", "--strict", CHART, everything)
    objects = list(
        filter(None, yaml.safe_load_all(helm(tmp_path, "template", CHART, "-nlbservice", everything)))
    )
    by_kind = {item["kind"]: item for item in objects}
    version = tomllib.loads((needs.ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert by_kind["DaemonSet"]["spec"]["template"]["spec"]["containers"][0]["image"].endswith(f":{version}")
    assert by_kind["PrometheusRule"]["spec"] == yaml.safe_load(
        (needs.ROOT / "deploy/alerts.yaml")
        .read_text()
        .replace(" docs/", " https://wiki.example.net/lbservice/")
    )
    assert "PodMonitor" in by_kind and "Namespace" not in by_kind


@pytest.mark.parametrize(
    ("values", "flags", "capabilities"),
    [
        ("pods=true", ["--pods"], ["NET_ADMIN", "NET_RAW"]),
        ("pods=false", [], []),
        (
            "pods=false,steer={api.example.net:6443,[2001:db8::1]:443}",
            ["--steer=api.example.net:6443", "--steer=[2001:db8::1]:443"],
            ["NET_ADMIN", "NET_RAW"],
        ),
    ],
)
def test_only_a_pod_that_steers_has_capabilities(values, flags, capabilities, tmp_path):
    text = helm(tmp_path, "template", CHART, "--show-only=templates/daemonset.yaml", f"--set={values}")
    (container,) = yaml.safe_load(text)["spec"]["template"]["spec"]["containers"]
    assert [flag for flag in container["args"] if flag.startswith(("--pods", "--steer"))] == flags
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": capabilities}


def test_a_token_writes_only_its_own_nodes_report(fleet, server, shared_cluster):
    def write(token, node, **extra):
        body = report_object(node, "uid", "{}") | extra
        trust = shared_cluster.pki.trusting()
        with closing(http.client.HTTPSConnection(*server.address, context=trust, timeout=20)) as connection:
            headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
            connection.request("POST", f"{REPORTS}?dryRun=All", json.dumps(body), headers)
            answer = connection.getresponse()
            return answer.status, answer.read().decode()

    one, two, unbound = token_of(fleet, "one"), token_of(fleet, "two"), token_of(fleet)
    wait_for(lambda: "its own node's name" in write(one, "two")[1], "the policy to be in force")
    assert write(two, "two")[0] == 201
    assert "its own node's name" in write(unbound, "two")[1]
    assert (
        "one entry named report" in write(two, "two", binaryData={"more": base64.b64encode(b"x").decode()})[1]
    )


def test_an_upgrade_keeps_the_fleets_orders(fleet):
    fleet.kubectl("patch", "configmap/lbservice-fleet", "-p", '{"data": {"order": "kept"}}')
    fleet.helm("upgrade", "lbservice", CHART, "--set=pods=false")
    assert fleet.kubectl("get", "configmap/lbservice-fleet", "-ojsonpath={.data.order}") == "kept"
    assert "--pods" not in fleet.kubectl("get", "daemonset/lbservice", "-ojson")


def test_an_install_that_may_not_make_the_policies_lets_no_node_write_reports(fleet, server, shared_cluster):
    def policies():
        kinds = "validatingadmissionpolicies,validatingadmissionpolicybindings"
        return {name.partition("/")[2] for name in fleet.kubectl("get", kinds, "-oname").split()}

    assert policies() == {"lbservice-fleet-reports", "lbservice-pod-reports"}
    fleet.helm("uninstall", "lbservice")
    assert not policies()
    # No controller runs here that would finish deleting the namespace.
    fleet.call("PUT", "/api/v1/namespaces/lbservice/finalize", {"metadata": {"name": "lbservice"}})

    rules = [
        {"apiGroups": ["", "apps", "rbac.authorization.k8s.io"], "resources": ["*"], "verbs": ["*"]},
        {
            "apiGroups": ["admissionregistration.k8s.io"],
            "resources": ["*"],
            "verbs": ["get", "list", "delete"],
        },
    ]
    role = {"metadata": {"name": "installer"}, "rules": rules}
    assert fleet.call("POST", "/apis/rbac.authorization.k8s.io/v1/clusterroles", role)[0] == 201
    fleet.kubectl("create", "clusterrolebinding", "installer", "--clusterrole=installer", "--user=installer")
    config = shared_cluster.kubeconfig("installer.conf", server, shared_cluster.pki.issue_raw("installer"))
    with pytest.raises(AssertionError, match=r"validatingadmissionpolicies.* is forbidden"):
        helm(shared_cluster.folder, "install", "lbservice", CHART, "-nkube-system", f"--kubeconfig={config}")
    code, answer = fleet.call("POST", REPORTS, report_object("two", "uid", "{}"), user="one")
    assert code == 403, answer
