"""The guides to work on one node, followed step by step."""

from functools import partial

from tests.deploy.test_adopt import VIRTUAL, node  # noqa: F401
from tests.guides.transcripts import Guide
from tests.support.pod_scene import Scene, start
from tests.support.pods import SERVICE
from tests.support.service import environment


def test_a_node_is_adopted_and_given_back(node):  # noqa: F811
    node.point_at(VIRTUAL)
    for page, command in (("join.md", "lbservice adopt"), ("undo.md", "lbservice adopt --undo")):
        guide = Guide(page)
        guide.names[str(node.root)] = ""
        guide.run(command, node.root, environment(node.root, **node.env), f"--kubeconfig={node.kubeconfig}")
        guide.ends()


def test_the_drill(network, make_server, pki, tmp_path, cleanup):
    scene, guide = Scene(make_server, pki, tmp_path, cleanup), Guide("drill.md")
    host = scene.node([scene.server(f"10.99.0.1{n}") for n in (1, 2)], check={"ca": pki.ca})
    service = start(host)
    guide.names |= {str(service.listen): "127.0.0.1:7445", SERVICE.host: "10.96.0.1"}
    flags = f"--state-dir={service.state} --pod-network={host.routed.path}"
    with host.entered():
        for _ in ("the dry run", "the drill"):
            guide.run("lbservice drill", tmp_path, environment(tmp_path), flags)
    guide.ends()


def test_a_central_balancer_is_retired(stage):
    guide, balancer = Guide("retire-haproxy.md"), stage.endpoint
    stage.add_workers("worker1", steer=[balancer])
    (worker,) = stage.workers
    guide.names[str(worker.listen)] = "127.0.0.1:7445"
    run = partial(guide.run, folder=stage.folder, env=stage.env)
    worker.wait_log(f"Steering {balancer} to")
    stage.connect(balancer.address)
    worker.wait(lambda: worker.pool()["steer"][0]["connections"] == 1)
    run("lbservice status", flags=f"--state-dir={worker.state}")

    balancer.stop()
    stage.connect(balancer.address)
    stage.wait_reports(lambda report: report.server(str(balancer)).failing)
    run("lbservice forget --fleet")
    worker.wait(lambda: worker.pool()["default"] is None)
    guide.ends()
