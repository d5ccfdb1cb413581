"""State outlives its node. The nodes share no folder, and a lost one takes its disk with it."""

import contextlib
import json
import os
import signal
import socket
import struct
from pathlib import Path

import psutil
import pytest
from etcd import Etcd
from fleet import SECRET, Fleet, await_copy, last_attempt, signal_all
from harness import DTRAIN, PATIENCE, SMOKE, free_port
from reference import largest_difference, weights
from workloads import ONE_THREAD, WORKLOADS, assert_no_bit_changed

pytestmark = pytest.mark.usefixtures("runs")
# It saves no checkpoint by itself.
UNSAVED = [
    ONE_THREAD,
    SMOKE,
    "optimizer={zero: true, lr: 1e-4}",
    "train={epochs: 1000000, log_every: 1}",
    "eval.every_epochs=1000000",
]


def steps_of(job):
    return [line["step"] for line in job.metrics("train")]


@pytest.mark.parametrize("kind", ["worker", "fsdp"])
def test_a_warm_spare_takes_a_lost_nodes_place(start, launch, tmp_path, kind):
    fleet = Fleet(start, tmp_path, *WORKLOADS[kind].arguments)
    coordinator, member, spare = fleet.add_in_turn(3)
    await_copy(coordinator)
    if kind != "worker":
        coordinator.wait_for(lambda: coordinator.events("spare_ready"), "the spare's imports")
    warm = {process.pid for process in spare.processes()}
    fleet.lose(member)
    await_copy(coordinator, attempt=1)
    assert len(warm) == 3  # the launcher, the keeper, and the template or the standby
    if kind != "worker":
        assert coordinator.pid_of(1, attempt=1) in warm
    assert "warning" not in coordinator.stderr.replace("Warning", "").replace("warnings", "")
    assert_no_bit_changed(launch, WORKLOADS[kind], coordinator, ranks=2)
    spare.finish(143)


@pytest.mark.parametrize("reads", ["RANK", "HOME"])
def test_a_spare_is_right_about_a_place_that_it_did_not_foresee(start, tmp_path, reads):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "early.py").write_text(
        f"import os, time\nseen = os.environ['{reads}']\nat = time.time()"
    )
    (tmp_path / "script.py").write_text(
        "import early, os, time\n"
        f"print(os.environ['RANK'], early.seen == os.environ['{reads}'], early.at)\n"
        "while not os.path.exists('done'): time.sleep(0.05)"
    )
    flags = [f"--env=PYTHONPATH={packages}", "--start-method=spawn", "--preload=early"]
    fleet = Fleet(start, tmp_path, *flags, "script.py", nodes="3")
    coordinator, second, third, spare = fleet.add_in_turn(4)
    coordinator.wait_for(lambda: coordinator.events("spare_ready"), "the spare's imports")
    lost_at = fleet.lose(second)
    spare.wait_for(lambda: spare.stdout, "its rank")
    (tmp_path / "done").touch()
    rank, is_right, imported_at = spare.finish().stdout.split()
    assert (rank, is_right, float(imported_at) < lost_at) == ("1", "True", reads != "RANK")
    assert [line[0] for line in third.finish().stdout.splitlines()] == ["2", "2"]


def test_a_job_that_shrinks_goes_on_from_the_copy(start, launch, tmp_path):
    fleet = Fleet(start, tmp_path, *UNSAVED, nodes="1:2", ranks=2)
    coordinator, member = fleet.add_in_turn(2)
    await_copy(coordinator)
    fleet.lose(member)
    coordinator.wait_for_output("resuming after step")
    (restored,) = coordinator.events("copy_restored")
    assert f"going on from the copy of step {restored['step']}, which is " in coordinator.stderr
    assert f"resuming after step {restored['step']}" in coordinator.stdout
    assert 0 < restored["age_seconds"] < PATIENCE
    coordinator.signal(signal.SIGTERM)
    steps = steps_of(coordinator.finish(143))
    assert steps == list(range(1, len(steps) + 1))
    ending = [*UNSAVED, f"train.max_steps={len(steps) + 1}"]
    ended = launch(1, "--resume", *ending, run_dir=coordinator.run_dir).finish()
    assert largest_difference(weights(ended), weights(launch(1, *ending).finish())) < 1e-4


def test_a_second_loss_before_the_next_snapshot_costs_nothing(start, launch, tmp_path):
    workload = WORKLOADS["ddp"]
    held_up = ["sh", "-c", 'while [ -e hold ]; do sleep 0.05; done; exec "$PYTHON_EXEC" "$@"', "-"]
    one_thread, *program = workload.arguments
    arguments = [one_thread, "--no-python", *held_up, *program]
    fleet = Fleet(
        start, tmp_path, "--max-restarts=2", *arguments, etcd=Etcd(start), tuning=",ttl=3"
    )
    coordinator, member, spare = fleet.add_in_turn(3)
    await_copy(coordinator)
    (tmp_path / "hold").touch()
    fleet.lose(member)
    coordinator.wait_for(lambda: coordinator.events("copy_repaired"), "a second holder")
    step = coordinator.events("copy_repaired")[0]["step"]
    fleet.lose(coordinator)
    (tmp_path / "hold").unlink()
    spare.wait_for_output("taking over")
    fleet.add()
    spare.wait_for(lambda: f"resuming after step {step}" in spare.stdout + spare.stderr, "the copy")
    assert spare.events("state_lost") == []
    assert_no_bit_changed(launch, workload, spare, ranks=2)


def test_a_job_waits_for_lost_state_and_says_when_it_goes_back(start, tmp_path):
    arguments = [*UNSAVED, "checkpoint.every_steps=1000000"]
    fleet = Fleet(start, tmp_path, "--heartbeat-timeout=2", *arguments, nodes="1:3")
    coordinator, *others = fleet.add_in_turn(3)
    coordinator.wait_for(
        lambda: 2 in (e["rank"] for e in coordinator.events("worker_started")), "3 nodes"
    )
    await_copy(coordinator, last_attempt(coordinator))
    signal_all(others, signal.SIGSTOP)
    coordinator.wait_for_output("for a lost node, since those that are here lack step")
    coordinator.wait_for_output("so the job goes back to")
    assert coordinator.events("state_lost")[0]["step"] > 0


def test_a_job_that_cannot_go_on_saves_the_copy(start, launch, tmp_path):
    fleet = Fleet(start, tmp_path, *UNSAVED)
    coordinator, member = fleet.add_in_turn(2)
    await_copy(coordinator)
    fleet.lose(member)
    assert coordinator.finish(1).summary["root_cause"]["kind"] == "node_lost"
    (saved,) = coordinator.events("checkpoint_saved")
    ending = [*UNSAVED, f"train.max_steps={saved['step'] + 3}"]
    ended = launch(2, "--resume", *ending, run_dir=coordinator.run_dir).finish()
    assert f"resuming after step {saved['step']}" in ended.stdout
    assert largest_difference(weights(ended), weights(launch(2, *ending).finish())) == 0


def test_a_run_whose_first_disk_is_gone_resumes_from_the_copied_checkpoint(start, tmp_path):
    fleet = Fleet(start, tmp_path, *UNSAVED)
    coordinator, member = fleet.add_in_turn(2)
    coordinator.wait_for(lambda: steps_of(coordinator), "a step")
    coordinator.signal(signal.SIGTERM)
    step = coordinator.finish(143).events("checkpoint_copied")[-1]["step"]
    fleet.lose(coordinator)
    member.finish(143)
    first = fleet.add("--resume", disk=member.run_dir.parent)
    first.wait_for_output("waiting")
    fleet.add("--resume")
    first.wait_for(lambda: len(steps_of(first)) > step, "more steps")
    assert f"resuming after step {step}" in first.stdout
    assert steps_of(first)[: step + 1] == list(range(1, step + 2))


def test_nodes_that_share_a_folder_copy_no_checkpoint(launch, tmp_path):
    place = ["--nnodes=2", f"--master-port={free_port()}"]
    nodes = [
        launch(1, *place, f"--node-rank={n}", SMOKE, run_dir=tmp_path / "shared", env=SECRET)
        for n in (0, 1)
    ]
    for node in nodes:
        node.finish()
    assert nodes[0].events("checkpoint_copied")
    assert not (tmp_path / "shared" / "copies").exists()


def test_status_tells_the_copys_age_and_its_port_wants_the_secret(start, launch):
    place = ["--nnodes=2", f"--master-port={free_port()}"]
    coordinator, member = (
        launch(1, *place, f"--node-rank={n}", *UNSAVED, env=SECRET) for n in (0, 1)
    )
    await_copy(coordinator)
    copy = json.loads(start(DTRAIN, "status", "--json", coordinator.run_dir).finish().stdout)[
        "copy"
    ]
    assert 0 < copy["step"] <= steps_of(coordinator)[-1]
    assert copy["age_seconds"] >= 0
    assert (
        "copy on other nodes: step" in start(DTRAIN, "status", coordinator.run_dir).finish().stdout
    )

    connections = psutil.Process(member.process.pid).net_connections()
    (address,) = [one.laddr for one in connections if one.status == "LISTEN"]
    assert address.ip == "127.0.0.1"
    with socket.create_connection(address, PATIENCE) as stranger:
        greeting = stranger.recv(4096)
        stranger.sendall(greeting + struct.pack("<QQ", 32, 0) + bytes(32))
        assert stranger.recv(4096) == b""


@pytest.mark.parametrize("flag", ["--no-secret", "--no-copies"])
def test_there_are_no_copies_without_a_secret_or_if_unwanted(start, tmp_path, flag):
    fleet = Fleet(start, tmp_path, flag, SMOKE)
    nodes = [fleet.add() for _ in range(2)]
    for node in nodes:
        assert node.finish().events("copy_ready") == []
        assert not (node.run_dir / "copies").exists()


def test_a_host_that_keeps_failing_is_left_out(start, tmp_path):
    script = '[ -n "$BAD" ] && exit 3; [ $WORLD_SIZE = 1 ] || sleep 1000'
    fleet = Fleet(
        start, tmp_path, "--max-restarts=5", "--no-python", "sh", "-c", script, nodes="1:2"
    )
    coordinator = fleet.add("--rdzv-conf=last_call_timeout=100")
    coordinator.wait_for(lambda: coordinator.events("node_joined"), "the coordinator")
    named = ["unshare", "-ru", "sh", "-c", 'hostname lemon && exec "$@"', "-"]
    bad = fleet.add("--env=BAD=1", prefix=named)
    summary = coordinator.finish().summary
    assert (summary["left_out"], summary["restarts"], last_attempt(coordinator)) == (
        ["lemon"],
        3,
        3,
    )
    for node in (coordinator, bad.finish()):
        assert "left out, for being the root cause again and again: lemon" in node.stderr


def test_what_is_frozen_goes_to_another_node_once_and_outlives_its_own(start, tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, time, torch, dtrain\n"
        "torch.distributed.init_process_group('gloo')\n"
        "# A restart builds other values, so that the right ones can only come from the copy.\n"
        "own = os.environ['RANK'] + '.' + os.environ['TORCHELASTIC_RESTART_COUNT']\n"
        "state = {'model': torch.nn.ParameterList([torch.full([1 << 20], float(own))])}\n"
        "for step in dtrain.Checkpointer(state, every_steps=40).steps(10**9):\n"
        "    print('holds', state['model'][0].unique().tolist(), flush=True)\n"
        "    time.sleep(0.02)\n"
    )
    fleet = Fleet(start, tmp_path, "--start-method=fork", "script.py")
    coordinator, member, spare = fleet.add_in_turn(3)

    def frozen_copies():
        copies = []
        for one in Path(f"/proc/{coordinator.process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                copies += [one.stat()] if "dtrain-copy" in os.readlink(one) else []
        return {one.st_ino for one in copies if one.st_size > 1 << 20}

    await_copy(coordinator)
    first = frozen_copies()
    coordinator.wait_for(lambda: len(coordinator.events("checkpoint_copied")) > 2, "three copies")
    assert len(first) == 1
    assert frozen_copies() == first
    fleet.lose(member)
    spare.wait_for_output("holds")
    assert {line for line in spare.stdout.splitlines() if "holds" in line} == {"holds [1.0]"}
