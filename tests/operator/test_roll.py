"""A roll's lock, and the real command with a real node, against an API server that is easy to steer."""

import json
import signal
import subprocess

import pytest
from msgspec.structs import replace

from lbservice.base.errors import Refused
from lbservice.fleet.orders import REPORTING
from lbservice.fleet.roll import ROLL, ROLL_LAPSE
from lbservice.operator.giving import edit
from lbservice.operator.records import Baseline, RollStep
from lbservice.operator.roll.record import RollLost, RollRecord, abort_roll, plan_roll
from tests.support.fleet import A, B, C
from tests.support.fleet_api import FleetApi
from tests.support.fleet_desk import Desk
from tests.support.kubeconfigs import write_kubeconfig
from tests.support.service import BIN, QUICK, command, environment
from tests.support.waiting import wait_for


def record_of(desk, by, *servers, command="upgrade --token hunter2", resume=False):
    return RollRecord(
        desk, plan_roll(desk.fleet(), servers, by, None, command, resume), desk.fleet().records.roll
    )


def nothing(draft):
    pass


def test_of_two_rolls_that_were_planned_together_the_second_to_write_is_refused():
    desk = Desk()
    first, second = record_of(desk, "ana"), record_of(desk, "ben")
    first.write(nothing)
    with pytest.raises(Refused, match="a roll by ana is running"):
        second.write(nothing)
    assert desk.fleet().records.roll.servers == (A, B, C)
    first.end(None)
    assert desk.fleet().records.roll is None


def test_a_roll_that_has_gone_quiet_can_be_taken_over_and_then_knows_it():
    desk = Desk()
    (first := record_of(desk, "ana", B, "10.0.0.1")).write(nothing)
    desk.now += ROLL_LAPSE - 1
    with pytest.raises(Refused, match="try again in 2 s"):
        record_of(desk, "ben")
    desk.now += 1
    with pytest.raises(Refused, match="is unfinished"):
        record_of(desk, "ben", C)
    (second := record_of(desk, "ben")).write(nothing)
    assert second.roll.servers == (B, A)
    with pytest.raises(RollLost, match="taken over by ben"):
        first.end(None)
    with pytest.raises(Refused, match="is running"):
        edit(desk, lambda draft: abort_roll(draft, "cy", force=False))
    edit(desk, lambda draft: abort_roll(draft, "cy", force=True))
    for step in (lambda: second.write(nothing), lambda: second.end("why")):
        with pytest.raises(RollLost, match="aborted"):
            step()


def test_only_the_same_command_resumes_a_roll_and_the_command_is_not_stored():
    desk = Desk()
    (first := record_of(desk, "ana")).write(nothing)
    first.roll = replace(first.roll, done=1, step=RollStep.UNDRAIN, baseline=Baseline((A, B, C), ("node",)))
    first.end("it crashed")
    assert "hunter2" not in json.dumps(desk.document)
    with pytest.raises(Refused, match=r"(?s)another command.*it crashed.*--resume.*--abort"):
        record_of(desk, "ben", command="reboot")
    same, other = record_of(desk, "ben").roll, record_of(desk, "ben", command="reboot", resume=True).roll
    assert (same.server, same.step) == (B, RollStep.UNDRAIN)
    assert (other.server, other.step, other.baseline) == (B, RollStep.DRAIN, same.baseline)


def test_a_roll_that_0_3_0_stored_opens_whole_and_goes_on_only_when_told_to():
    desk = Desk()
    stored = {"began": 5, "by": "ana", "holder": "job", "servers": [A, B], "done": 1, "step": "exec"}
    desk.document["metadata"]["annotations"] = {ROLL: json.dumps(stored | {"stopped": "it failed"})}
    with pytest.raises(Refused, match=f"not recorded.*running the command for {B}: it failed"):
        record_of(desk, "ben")
    roll = record_of(desk, "ben", resume=True).roll
    assert (roll.began, roll.holder, roll.server, roll.has_touched_server) == (5, "job", B, True)


def test_a_spoilt_record_stops_a_roll_until_it_is_aborted():
    desk = Desk()
    desk.document["metadata"]["annotations"] = {ROLL: '{"servers": []}'}
    with pytest.raises(Refused, match=r"not understood.*--abort"):
        record_of(desk, "ana")
    edit(desk, lambda draft: abort_roll(draft, "ana", force=False))
    record_of(desk, "ana")


@pytest.fixture
def scene(make_server, make_service, pki, tmp_path):
    class Scene:
        api, other = make_server("api", kind=FleetApi), make_server("other")
        other.routes |= dict.fromkeys(api.routes, (503, ""))
        kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", api, pki.ca, token="t")
        flags = ("--fleet", "--kubeconfig", kubeconfig)

        def roll(self, *words):
            return command(tmp_path, "roll", *self.flags, "--timeout=0", "--soak=0", *words)

        def held(self):
            return [json.loads(entry)["holder"] for entry in self.api.orders["data"].values()]

    scene = Scene()
    scene.api.order({}, {REPORTING: "on"})
    pool = {"servers": [scene.api, scene.other], "discovery": "none", "fleet": True, "check": QUICK}
    scene.service = make_service({"kubeconfig": scene.kubeconfig, **pool}).start()
    wait_for(lambda: scene.api.report and scene.api.report.status == "ok")
    return scene


def test_a_failure_leaves_the_server_drained_and_a_command_that_worked_is_not_run_again(scene, tmp_path):
    other = scene.other
    failed = scene.roll(other, "--exec=exit 7")
    assert failed.returncode == 1 and f"the command exited with 7 for {other}" in failed.stderr
    assert f"{other} stays drained" in failed.stderr and scene.held() == ["roll"]

    ready, other.readiness = other.readiness, (500, "broken")
    counted = f"--exec=echo $LBSERVICE_HOST >> {tmp_path}/calls"
    late = scene.roll(other, counted, "--resume", "--wait-timeout=4s")
    assert late.returncode == 4 and f"{other} stays drained" in late.stderr and scene.held() == ["roll"]

    other.readiness = ready
    unready = scene.roll(counted, "--ready=echo $LBSERVICE_SERVER lags; false", "--wait-timeout=4s")
    assert unready.returncode == 4 and f"the --ready command exited with 1 ({other} lags)" in unready.stderr

    done = scene.roll(counted, "--json", "--ready=true")
    assert done.returncode == 0, done.stderr
    answer = json.loads(done.stdout)
    assert answer["servers"] == [str(other)] and answer["stopped"] is None
    assert [(result["outcome"], result["exit_code"]) for result in answer["results"]] == [("rolled", None)]
    assert (tmp_path / "calls").read_text() == f"{other.address.host}\n" and scene.held() == []


def test_a_server_that_was_stopped_just_before_its_undrain_is_not_taken_to_be_back(scene, tmp_path):
    service, other = scene.service, scene.other
    # So it stays good, as it does for the first moments with the usual settings.
    service.settings["pools"]["api"]["check"] = {**QUICK, "fall": 1000, "interval": 0.5}
    assert service.reload().status == 200
    assert command(tmp_path, "drain", *scene.flags, other, "--timeout=0").returncode == 0
    service.wait(lambda: service.server(other)["drain"])
    other.readiness = (500, "broken")
    service.wait(lambda: not service.server(other)["last_check"]["ok"])
    for flags in (scene.flags, ["--state-dir", service.state]):
        waited = command(tmp_path, "undrain", *flags, other, "--wait", "--wait-timeout=2.5s")
        assert waited.returncode == 4, waited.stdout
        assert "no check since the undrain" in waited.stderr
    other.revive()
    service.wait(lambda: not scene.api.report.server(str(other)).unproven)


def test_a_job_that_is_ended_ends_its_command_and_an_abort_lifts_only_the_rolls_drain(
    scene, tmp_path, cleanup
):
    assert command(tmp_path, "drain", *scene.flags, scene.other, "--holder=ana").returncode == 0
    script = "(trap 'touch ended; exit' TERM; touch began; for n in $(seq 600); do sleep 0.1; done) & wait"
    words = [BIN / "lbservice", "roll", *scene.flags, str(scene.other), "--timeout=0", "--exec", script]
    roll = subprocess.Popen(words, cwd=tmp_path, env=environment(tmp_path), stdin=subprocess.DEVNULL)
    cleanup.callback(roll.kill)
    wait_for((tmp_path / "began").exists, timeout=60)
    roll.send_signal(signal.SIGTERM)
    assert roll.wait(30) == 130 and wait_for((tmp_path / "ended").exists)
    assert scene.held() == ["ana", "roll"]
    assert "Gave up the roll" in scene.roll("--abort").stdout
    assert scene.held() == ["ana"] and ROLL not in scene.api.orders["metadata"]["annotations"]
