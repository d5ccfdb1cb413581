"""Each rank saves its own share, and the launcher gets it to the disk whatever becomes of them."""

import contextlib
import json
import os
import signal
from pathlib import Path

import psutil
import pytest
from checkpoints import checkpoint_of, read_checkpoint, saved_steps
from harness import BIN, DTRAIN, PRIVATE_DISK, SLOW_DISK, SMOKE, WORKER, free_port, wait_until
from reference import largest_difference, weights
from safetensors.torch import load_file

STATE = [
    SMOKE,
    "model={name: convnet, dropout: 0.2}",
    "optimizer={name: adam, momentum: 0, zero: true}",
]
ENDLESS = [*STATE, "train={epochs: 100000, log_every: 1}", "eval.every_epochs=100000"]


def last_step(job):
    return job.metrics("train")[-1]["step"]


def train_a_while(launch, *flags, **options):
    job = launch(3, *flags, *ENDLESS, **options)
    job.wait_for(lambda: len(job.metrics("train")) > 20, "some steps")
    return job


def kill_every_rank(job):
    for pid in [job.pid_of(rank) for rank in range(3)]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def freeze_a_rank(job):
    job.kill_rank(1, number=signal.SIGSTOP)


def kill_the_keeper(job):
    psutil.Process(job.pid_of(0)).parent().kill()


@pytest.mark.parametrize(
    ("flags", "harm", "status"),
    [
        ([], kill_every_rank, 137),
        (["--hang-timeout=2"], freeze_a_rank, 124),
        ([], kill_the_keeper, 1),
        (["--signals-to-handle=SIGQUIT"], lambda job: job.signal(signal.SIGQUIT), 131),
    ],
    ids=["killed", "hung", "keeper", "stopped"],
)
def test_the_last_step_reaches_the_disk_without_any_rank(launch, flags, harm, status):
    job = train_a_while(launch, *flags, prefix=["prlimit", "--core=0"])
    harm(job)
    (saved,) = saved_steps(job.finish(status))
    assert 0 < saved <= last_step(job)
    assert [event["step"] for event in job.events("checkpoint_saved")] == [saved]

    ending = [*ENDLESS, f"train.max_steps={saved + 3}"]
    resumed = launch(3, "--resume", *ending, run_dir=job.run_dir).finish()
    assert f"resuming after step {saved} " in resumed.stdout
    assert largest_difference(weights(job), weights(launch(3, *ending).finish())) == 0


def test_a_save_goes_on_while_its_ranks_are_restarted(launch):
    job = launch(2, "--max-restarts=1", *ENDLESS, env=SLOW_DISK)
    job.wait_for(lambda: job.metrics("train"), "a step")
    job.signal(signal.SIGUSR1)
    (marker,) = job.wait_for(lambda: list(job.run_dir.glob("checkpoints/*/unfinished-*")), "a save")
    job.kill_rank(0)
    job.wait_for_output("resuming after step")
    assert job.wait_for(lambda: saved_steps(job), "that save") == [int(marker.parent.name[5:])]


def test_no_rank_holds_or_reads_the_state_of_another(launch):
    def costs(ranks, *flags, **options):
        job = launch(ranks, *flags, "--no-python", BIN / "checkpoint-load", 120, 1, **options)
        return job, [json.loads(line) for line in job.finish().stdout.splitlines()]

    job, saving = costs(4)
    sizes = [file.stat().st_size / 1e6 for file in checkpoint_of(job, 2).glob("rank-*")]
    assert sizes == pytest.approx([30] * 4, rel=0.01)
    _, restoring = costs(3, "--resume", run_dir=job.run_dir)
    assert max(rank["save_mb"] for rank in saving) < 120 / 20
    assert max(rank["restore_mb"] for rank in restoring) < 120 / 20
    # Each needs all 40 MB of weights, and a third of the 80 MB of Adam's state.
    assert [rank["read_mb"] for rank in restoring] == pytest.approx([40 + 80 / 3] * 3, rel=0.2)


@pytest.mark.parametrize("second_disk", [[], PRIVATE_DISK], ids=["shared", "private"])
def test_two_nodes_restart_from_memory_and_save_when_they_fail(start, launch, runs, second_disk):
    flags = ["--nnodes=2", "--nproc-per-node=2", f"--master-port={free_port()}", "--max-restarts=1"]
    command = [DTRAIN, "launch", *flags, "--run-dir=runs/x", *ENDLESS]
    job = start(*command, "--node-rank=0", run_dir=runs / "x")
    other = start(*second_disk, *command, "--node-rank=1")
    job.wait_for(lambda: len(job.metrics("train")) > 10, "some steps")
    job.kill_rank(3)
    job.wait_for_output("resuming after step")
    job.wait_until_training(1)
    assert saved_steps(job) == []
    job.kill_rank(2, attempt=1)
    other.finish(137)
    (saved,) = saved_steps(job.finish(137))

    unbroken = launch(4, *ENDLESS, f"train.max_steps={saved}").finish()
    found, expected = (read_checkpoint(checkpoint_of(one, saved)) for one in (job, unbroken))
    assert found.keys() == expected.keys()
    for name in ("data/position", *(key for key in found if "/random/" in key)):
        assert found[name].equal(expected[name]), name
    sizes = [
        sum(f.stat().st_size for f in checkpoint_of(one, saved).glob("rank-*"))
        for one in (job, unbroken)
    ]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.01), "replicated state is written once"


def test_ranks_without_our_launcher_need_no_shared_folder_either(start, runs):
    def by_hand(name, *more):
        place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        command = [WORKER, "--run-dir", f"runs/{name}", "--resume", *STATE, *more]
        ranks = [
            start(*disk, *command, env={**place, "RANK": rank, "GLOO_SOCKET_IFNAME": "lo"})
            for rank, disk in (("0", []), ("1", PRIVATE_DISK))
        ]
        for rank in ranks:
            rank.finish()
        return load_file(runs / name / "model.safetensors")

    by_hand("broken", "train.max_steps=5")
    resumed = by_hand("broken", "train.max_steps=9")
    assert largest_difference(resumed, by_hand("whole", "train.max_steps=9")) == 0


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_request_to_save_that_comes_while_the_worker_starts_is_kept(launch, method):
    job = launch(2, "--start-method", method, *ENDLESS)
    job.wait_for(lambda: job.events("attempt_started"), "the attempt")
    job.signal(signal.SIGUSR1)
    for process in job.processes():
        if process.name() == "dtrain-worker":
            process.send_signal(signal.SIGUSR2)
    job.wait_for(lambda: saved_steps(job), "a checkpoint")
    assert job.events("worker_exited") == []


@pytest.mark.parametrize(
    "handling",
    [
        "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print('signalled'))); time.sleep(1000)",
        "signal.pthread_sigmask(signal.SIG_BLOCK, {10}); signal.sigwait({10}); print('signalled')",
    ],
    ids=["handler", "sigwait"],
)
def test_a_signal_waits_for_a_script_to_be_ready(python, tmp_path, handling):
    source = f"""
        import os, signal, sys, time
        print("starting")
        while not os.path.exists("go"):
            time.sleep(0.01)
        {handling}
    """
    job = python(2, source)
    job.wait_for_output("starting", 2)
    job.signal(signal.SIGUSR1)
    status = Path(f"/proc/{job.process.pid}/status")
    wait_until(lambda: "ShdPnd:\t" + "0" * 16 in status.read_text(), "the launcher to take it")
    (tmp_path / "go").touch()
    assert job.finish().stdout.count("signalled") == 2
