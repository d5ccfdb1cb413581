"""The coordinator is lost with its disk, and is replaced at its address or by an election."""

import re
import signal
import time

import pytest
from etcd import Etcd, make_certificates
from fleet import Fleet, await_copy, event_names, signal_all
from harness import DTRAIN
from workloads import WORKLOADS, assert_no_bit_changed

pytestmark = pytest.mark.usefixtures("runs")
UNTIL_DONE = [
    "--no-python",
    "sh",
    "-c",
    "echo $TORCHELASTIC_RESTART_COUNT: $RANK of $WORLD_SIZE; until [ -e done ]; do sleep .05; done",
]


def assert_record_is_whole(job, attempts):
    names = event_names(job)
    assert (names[0], names.count("job_started")) == ("job_started", 1)
    assert [event["attempt"] for event in job.events("attempt_started")] == list(range(attempts))
    assert len(job.events("worker_started")) == 2 * attempts
    assert [loss["kind"] for loss in job.summary["failures"]] == ["node_lost"] * (attempts - 1)


@pytest.mark.parametrize(
    ("kind", "keeps_disk"), [("worker", False), ("worker", True), ("ddp", False)]
)
def test_a_replacement_adopts_the_job(start, launch, tmp_path, kind, keeps_disk):
    fleet = Fleet(start, tmp_path, "--max-restarts=1", *WORKLOADS[kind].arguments)
    coordinator, member = fleet.add_in_turn(2)
    await_copy(coordinator)
    fleet.lose(coordinator, keeps_disk)
    member.wait_for_output("for a coordinator at that address")
    replacement = fleet.add(disk=coordinator.run_dir.parent if keeps_disk else None)
    await_copy(replacement, attempt=1)
    assert "restart 1 of 1" in replacement.stderr
    replacement.signal(signal.SIGTERM)
    member.finish(143)
    assert replacement.finish(143).summary["restarts"] == 1
    assert_record_is_whole(replacement, attempts=2)
    assert_no_bit_changed(launch, WORKLOADS[kind], replacement, ranks=2)


def test_the_budget_goes_on_and_a_wrong_replacement_does_no_harm(start, tmp_path):
    fleet = Fleet(start, tmp_path, "--max-restarts=1", *UNTIL_DONE)
    coordinator, member = fleet.add_in_turn(2)
    member.wait_for_output("0: 1 of 2")
    fleet.lose(coordinator)
    stranger = fleet.add(env={"DTRAIN_SECRET": "a guess"})
    member.wait_for_output("the secrets differ")
    fleet.lose(stranger)
    replacement = fleet.add()
    member.wait_for_output("1: 1 of 2")
    fleet.lose(replacement)
    assert member.finish(1).stderr.count("lost the coordinator") == 2


def test_members_give_up_waiting_and_a_new_job_is_not_let_into_the_run(start, tmp_path):
    fleet = Fleet(start, tmp_path, "--max-restarts=1", *UNTIL_DONE, tuning=",join_timeout=3")
    coordinator, member = fleet.add_in_turn(2)
    member.wait_for_output("0: 1 of 2")
    fleet.lose(coordinator, keeps_disk=True)
    assert "found no coordinator within 3 s" in member.finish(1).stderr
    before = (coordinator.run_dir / "events.jsonl").read_text()
    assert (
        "a run never overwrites another"
        in fleet.add(disk=coordinator.run_dir.parent).finish(2).stderr
    )
    assert (coordinator.run_dir / "events.jsonl").read_text() == before


def test_a_rebooted_node_rejoins_with_its_own_run_directory(start, tmp_path):
    fleet = Fleet(start, tmp_path, "--max-restarts=1", *UNTIL_DONE)
    coordinator, member = fleet.add_in_turn(2)
    member.wait_for_output("0: 1 of 2")
    fleet.lose(member, keeps_disk=True)
    rebooted = fleet.add(disk=member.run_dir.parent)
    rebooted.wait_for_output("1: 1 of 2")
    (tmp_path / "done").touch()
    assert coordinator.finish().summary["restarts"] == 1
    rebooted.finish()

    another = Fleet(start, tmp_path, *UNTIL_DONE)
    another.add().wait_for_output("waiting")
    refused = another.add(disk=member.run_dir.parent).finish(2)
    assert "holds another run" in refused.stderr


def test_fresh_nodes_give_way_to_a_survivor_that_comes_late(start, launch, tmp_path):
    workload = WORKLOADS["worker"]
    fleet = Fleet(start, tmp_path, "--max-restarts=1", *workload.arguments)
    coordinator, survivor = fleet.add_in_turn(2)
    coordinator.wait_for(lambda: len(coordinator.events("checkpoint_copied")) > 20, "progress")
    reached = coordinator.events("checkpoint_copied")[-1]["step"]
    fleet.lose(coordinator)
    survivor.wait_for_output("for a coordinator at that address")
    signal_all([survivor], signal.SIGSTOP)
    replacement, _ = fleet.add_in_turn(2)
    replacement.wait_for(lambda: replacement.metrics("train"), "a step of the fresh job")
    signal_all([survivor], signal.SIGCONT)
    replacement.wait_for_output("resuming after step")
    assert int(re.findall(r"resuming after step (\d+)", replacement.stdout)[0]) >= reached
    assert "refused" not in survivor.stderr
    assert_no_bit_changed(launch, workload, replacement, ranks=2)


def test_without_a_secret_there_is_no_takeover(start, tmp_path):
    fleet = Fleet(start, tmp_path, "--no-secret", "--max-restarts=1", *UNTIL_DONE)
    coordinator, member = fleet.add_in_turn(2)
    member.wait_for_output("0: 1 of 2")
    fleet.lose(coordinator)
    assert "lost the coordinator" in member.finish(1).stderr


def find_successor(fleet):
    def successors():
        return [node for node in fleet.nodes if node.events("coordinator_replaced")]

    return fleet.nodes[0].wait_for(successors, "a successor")[0]


@pytest.mark.parametrize("kind", ["worker", "ddp"])
def test_a_survivor_is_elected(start, launch, tmp_path, kind):
    arguments = WORKLOADS[kind].arguments
    fleet = Fleet(start, tmp_path, *arguments, etcd=Etcd(start), tuning=",ttl=3")
    coordinator, *_ = fleet.add_in_turn(3)
    await_copy(coordinator)
    fleet.lose(coordinator)
    successor = find_successor(fleet)
    await_copy(successor, attempt=1)
    assert "resuming after step" in successor.stdout
    successor.signal(signal.SIGTERM)
    for node in fleet.nodes:
        node.finish(143)
    assert successor.summary["restarts"] == 0
    assert_record_is_whole(successor, attempts=2)
    assert_no_bit_changed(launch, WORKLOADS[kind], successor, ranks=2)


def test_a_frozen_coordinator_is_voted_out_and_comes_back_as_a_member(start, tmp_path):
    flags = ["--heartbeat-timeout=3", "--max-restarts=1"]
    fleet = Fleet(start, tmp_path, *flags, *UNTIL_DONE, etcd=Etcd(start))
    coordinator, member = fleet.add_in_turn(2)
    member.wait_for_output("0: 1 of 2")
    signal_all([coordinator], signal.SIGSTOP)
    member.wait_for_output("taking over the job")
    signal_all([coordinator], signal.SIGCONT)
    coordinator.wait_for_output("1: 1 of 2")
    assert "the coordinator no longer" in coordinator.stderr
    (tmp_path / "done").touch()
    assert member.finish().summary["restarts"] == 1
    assert "node_lost" not in event_names(coordinator.finish())


def test_a_suspension_longer_than_the_lease_costs_no_restart(start, tmp_path):
    fleet = Fleet(start, tmp_path, "--heartbeat-timeout=2", *UNTIL_DONE, etcd=Etcd(start))
    coordinator, member = fleet.add_in_turn(2)
    member.wait_for_output("0: 1 of 2")
    signal_all(fleet.nodes, signal.SIGSTOP)
    time.sleep(4)  # The gap is the fault.
    (tmp_path / "done").touch()
    signal_all(fleet.nodes, signal.SIGCONT)
    assert (coordinator.finish().stdout, member.finish().stdout) == ("0: 0 of 2\n", "0: 1 of 2\n")


def test_a_job_outlasts_the_loss_of_etcd_and_a_late_node_learns_of_its_end(start, tmp_path):
    etcd = Etcd(start)
    flags = ["--heartbeat-timeout=2", "--max-restarts=1"]
    fleet = Fleet(start, tmp_path, *flags, *UNTIL_DONE, etcd=etcd)
    coordinator, member, late = fleet.add_in_turn(3)
    member.wait_for_output("0: 1 of 2")
    etcd.server.clean_up()
    for node in fleet.nodes:
        node.wait_for_output("waiting for etcd at")
    signal_all([late], signal.SIGSTOP)
    (tmp_path / "done").touch()
    etcd.start()
    assert {node.finish().stdout.splitlines()[-1] for node in (coordinator, member)} == {
        "1: 0 of 2",
        "1: 1 of 2",
    }
    signal_all([late], signal.SIGCONT)
    assert "the job has ended without this node" in late.finish().stderr


def test_a_node_that_seeks_a_leader_waits_on_etcd(start, tmp_path):
    etcd = Etcd(start)
    etcd.put("/dtrain/a/coordinator/0", "one that never announces itself")
    before = etcd.count_requests()
    place = ["--nnodes=2", "--rdzv-backend=etcd", f"--rdzv-endpoint={etcd.endpoint}", "--rdzv-id=a"]
    node = start(DTRAIN, "launch", *place, "--rdzv-conf=join_timeout=3", *UNTIL_DONE)
    assert "found no coordinator" in node.finish(1).stderr
    assert 0 < etcd.count_requests() - before < 10


def test_etcd_with_tls_and_torchruns_options(start, tmp_path):
    make_certificates(tmp_path)
    etcd = Etcd(start, tls=True)
    (tmp_path / "done").touch()

    def node(tuning, backend="etcd", endpoints=etcd.endpoint):
        place = [
            "--nnodes=2",
            f"--rdzv-backend={backend}",
            f"--rdzv-endpoint={endpoints}",
            "--rdzv-id=a",
        ]
        return start(
            DTRAIN, "launch", *place, f"--rdzv-conf=etcd_prefix=/team,{tuning}", *UNTIL_DONE
        )

    own = "protocol=https,ssl_cert=client.pem,ssl_cert_key=client.key"
    for tuning, complaint in [
        (f"{own},ca_cert=stranger.pem", "certificate verify failed"),
        (f"{own},ca_cert=missing.pem", "missing.pem"),
        (f"{own},ca_cert=ca.key", "PEM form"),
        ("ca_cert=ca.pem", "add protocol=https"),
    ]:
        assert complaint in node(tuning).finish(2).stderr
    by_name = node(
        f"{own},ca_cert=ca.pem", endpoints=etcd.endpoint.replace("127.0.0.1", "localhost")
    )
    assert "certificate verify failed" in by_name.finish(2).stderr
    nodes = [
        node("protocol=https,cacert=ca.pem,cert=client.pem,key=client.key"),
        node(f"{own},ca_cert=ca.pem", "etcd-v2", f"127.0.0.1:1,{etcd.endpoint}"),
    ]
    assert sorted(one.finish().stdout for one in nodes) == ["0: 0 of 2\n", "0: 1 of 2\n"]
    assert etcd.notice("/team/a/notice")["exit_code"] == 0
