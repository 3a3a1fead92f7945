"""``lbservice adopt`` with a real kubelet, which starts out behind an HAProxy."""

from tests.node.machine import documented
from tests.node.node import KUBECONFIG
from tests.support.service import command

# All that adopt may change, apart from the service's own state.
_FOOTPRINT = (
    f"ls -A /etc/lbservice /etc/kubernetes\nstat -c %a {KUBECONFIG}\ncat {KUBECONFIG}\n"
    "systemctl show -p ActiveState -p UnitFileState lbservice.socket lbservice.service"
)


def _adopting(page, heading):
    """Under emulation, a start of the service can take longer than adopt waits by default."""
    script = documented(page, heading)[0].replace("lbservice adopt", "lbservice adopt --timeout 10m")
    return f"{{ {script} }} 2>&1"


def check_a_failing_adopt(node):
    node.run(f"unshare --net {documented('deploying.md', 'Installing')[0]}")
    before = node.run(_FOOTPRINT)
    # This kubelet reads a copy of its kubeconfig, so its connection never arrives.
    kubelet = "/usr/bin/kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/root/copy.conf"
    node.run(
        f"cp {KUBECONFIG} /root/copy.conf\ncd /etc/systemd/system\nmkdir kubelet.service.d\n"
        f"printf '[Service]\\nExecStart=\\nExecStart={kubelet}' >kubelet.service.d/copy.conf\n"
        "systemctl daemon-reload"
    )
    failed = node.machine.attempt("lbservice adopt --timeout 3m")
    print(failed.stderr)
    node.run(
        "rm -r /etc/systemd/system/kubelet.service.d\nsystemctl daemon-reload\nsystemctl restart kubelet"
    )
    assert failed.returncode == 1 and "the kubelet did not connect" in failed.stderr
    assert "Everything is as it was" in failed.stderr and node.run(_FOOTPRINT) == before
    node.wait_renewals()


def check_adopt_and_undo(node):
    before = node.run(_FOOTPRINT)
    print(node.run(_adopting("deploying.md", "Adopting the kubelet")))
    node.wait_served()
    pool, kubelet = node.pool(), node.process("kubelet")
    assert pool["default"] is None and not pool["warnings"] and len(pool["sources"]) == 2
    assert "nothing changed" in node.run("lbservice adopt") and node.process("kubelet") == kubelet

    node.run(f"cp -p {KUBECONFIG}.before-lbservice {KUBECONFIG}")
    node.wait(lambda: "no longer points" in str(node.pool()["warnings"]), "the warning")
    # Under emulation, doctor may also find the checks too slow, and fail for that.
    assert "no longer points" in node.machine.attempt("lbservice doctor").stdout
    fleet_view = ("status", "--fleet", "--kubeconfig", node.plane.admin_config)
    node.wait(lambda: "no longer points" in command(node.folder, *fleet_view).stdout, "the fleet's warning")
    node.run("lbservice adopt\n" + documented("retire-haproxy.md", "Replacing a node's HAProxy or nginx")[-1])
    node.wait_served()
    assert "would be cut off" in node.machine.attempt("lbservice adopt --undo").stderr

    print(node.run(_adopting("retire-haproxy.md", "Going back")))
    node.wait_renewals()
    assert node.kubelet_peers() == {"127.0.0.1:6443"} and node.run(_FOOTPRINT) == before
