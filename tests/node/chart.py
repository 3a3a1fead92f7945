"""The chart under a real kubelet and kube-proxy."""

from lbservice.cli.drill.plan import LISTENER, SERVICE
from tests.node.artifacts import IMAGE
from tests.node.control_plane import SERVICE_ADDRESS
from tests.node.machine import PATIENCE
from tests.node.pods import drill
from tests.support.helm import CHART, helm
from tests.support.service import command

_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
# A watch from the newest version would wait for progress reports, which an old etcd does not send.
_QUERY = "watch=1&resourceVersion=0&timeoutSeconds=3600"
_WATCH = (
    f"curl -sSN --cacert {_ACCOUNT}/ca.crt "
    f'-H "Authorization: Bearer $(cat {_ACCOUNT}/token)" '
    f"'https://{SERVICE_ADDRESS}/api/v1/namespaces/default/configmaps?{_QUERY}'"
)


def check_the_chart(node):
    plane = node.plane

    def pods():
        return plane.get(
            "/api/v1/namespaces/kube-system/pods?labelSelector=app.kubernetes.io/name=lbservice"
        )["items"]

    def install(*values):
        before = {pod["metadata"]["name"] for pod in pods()}
        usual = f"--set=image.tag=latest,fleetRoles=false,startSeconds={PATIENCE}"
        flags = [usual, f"--kubeconfig={plane.admin_config}", *values]
        helm(node.folder, "upgrade", "--install", "lbservice", CHART, "-nkube-system", *flags)

        def only_new():
            found = pods()
            ready = [p for p in found if any(c["ready"] for c in p["status"].get("containerStatuses", ()))]
            return len(found) == len(ready) == 1 and ready[0]["metadata"]["name"] not in before and ready[0]

        assert node.wait(only_new, "one new pod")["status"]["containerStatuses"][0]["restartCount"] == 0
        node.wait(lambda: node.pool()["pods"]["state"] in ("idle", "diverting"), "the steering")

    def seen_by_the_watch(name):
        plane.kubectl("create", "configmap", name)
        node.machine.wait(f"grep -q {name} /var/log/pods/default_watcher_*/watcher/0.log")

    node.import_images()
    node.start_kube_proxy()
    # As much as the pods have. With more, the emulated runtime starves them; with much less, they starve it.
    node.run("systemctl set-property --runtime system.slice CPUWeight=40")
    install()
    plane.kubectl("create", "role", "watcher", "--verb=watch", "--resource=configmaps")
    plane.kubectl("create", "rolebinding", "watch", "--role=watcher", "--serviceaccount=default:default")
    options = [f"--image={IMAGE}", "--image-pull-policy=Never", "--restart=Never", "--command"]
    plane.kubectl("run", "watcher", *options, "--", "sh", "-c", _WATCH)
    seen_by_the_watch("before-the-upgrade")
    assert node.pool()["pods"]["connections"] == 1

    install(f"--set=steer={{{plane.join_address}}}")
    seen_by_the_watch("after-the-upgrade")
    assert node.pool()["pods"]["connections"] == 1
    assert plane.get("/api/v1/namespaces/default/pods/watcher")["status"]["phase"] == "Running"
    print(node.run("grep -h 'Took over' /var/log/pods/kube-system_lbservice-*/lbservice/0.log"))
    status = command(node.folder, "status", "--fleet", "--kubeconfig", plane.admin_config)
    assert "the kubelet is not protected" in status.stdout, status.stdout + status.stderr

    plane.join_address.stop()
    node.machine.wait(f"curl -fks --max-time 20 https://{plane.join_address}/readyz")

    plane.kubectl("delete", "pod", "watcher", "--grace-period=1", "--wait=false")
    # As kubectl exec would. That itself cannot be used, since these API servers have no way to the kubelet.
    container = pods()[0]["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
    assert drill(node, f"ctr --namespace k8s.io task exec --exec-id drill {container}") == [LISTENER, SERVICE]

    helm(node.folder, "uninstall", "lbservice", "-nkube-system", f"--kubeconfig={plane.admin_config}")
    node.wait(lambda: not pods(), "the pod to go")
    node.run("systemctl stop kube-proxy\nsystemctl set-property --runtime system.slice CPUWeight=")
    assert "lbservice" not in node.run("nft list tables")
