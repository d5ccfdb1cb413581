"""Failures in the middle of training. scripts/soak runs the first test with many more."""

import json
import os
import signal
from pathlib import Path

import pytest
from chaos import survive
from checkpoints import saved_steps
from harness import SMOKE, free_port
from reference import largest_difference, weights

KILLS = int(os.environ.get("DTRAIN_TEST_KILLS", "12"))
SEED = int(os.environ.get("DTRAIN_TEST_SEED", "1"))


@pytest.mark.timeout(300 + 5 * KILLS)
def test_random_kills_change_no_bit(launch):
    summary = survive(launch, SEED, KILLS)
    costs = [failure["seconds_lost"] for failure in summary["failures"]]
    assert len(costs) == summary["restarts"] == KILLS
    assert min(costs) > 0
    assert 0 < summary["useful_seconds"] < summary["wall_seconds"] - sum(costs)
    assert summary["goodput"] == pytest.approx(
        summary["useful_seconds"] / summary["wall_seconds"], abs=1e-3
    )


def test_a_restart_needs_neither_the_disk_nor_the_data(launch, config, data):
    arguments = [config, "train={epochs: 1000000, log_every: 1}", "eval.every_epochs=1000000"]
    # Process ids come round again, so a file of another program may have one of ours in its name.
    earlier = set(Path("/dev/shm").iterdir())
    job = launch(2, "--max-restarts=1", *arguments)
    job.wait_for(lambda: len(job.metrics("train")) > 5, "some steps")
    data.rename(data.with_name("gone"))
    job.kill_rank(0)
    job.wait_for_output("resuming after step")
    assert saved_steps(job) == []
    shared = {m.path for p in job.processes() for m in p.memory_maps() if "/dev/shm/" in m.path}
    pids = [job.pid_of(0), job.pid_of(1), *(process.pid for process in job.processes())]
    job.signal(signal.SIGKILL)
    job.wait_until_nothing_is_left()
    assert [path for path in shared if Path(path).exists()] == []
    assert {file for pid in pids for file in Path("/dev/shm").glob(f"*_{pid}_*")} <= earlier


def test_folds_go_on_where_they_were(launch):
    arguments = [SMOKE, "folds=3", "model.dropout=0.2", "train.epochs=8"]
    job = launch(2, "--max-restarts=1", *arguments)
    job.wait_for_output("fold 3/3: epoch 1/8  test")
    job.kill_rank(0)
    unbroken = launch(2, *arguments).finish()
    assert job.finish().stdout.count("fold 1/3: training") == 1
    assert job.summary["restarts"] == 1
    found, expected = (
        json.loads((one.run_dir / "folds.json").read_text()) for one in (job, unbroken)
    )
    assert found == expected


def test_a_job_that_shrinks_goes_on_from_where_it_was(launch, config):
    arguments = [
        config,
        "optimizer={zero: true, lr: 1e-4}",
        "train.log_every=1",
        "eval.every_epochs=1000000",
    ]
    place = [
        "--nnodes=1:2",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--rdzv-id=x",
    ]
    flags = [*place, "--rdzv-conf=last_call_timeout=0", *arguments, "train.epochs=1000000"]
    job = launch(1, *flags)
    job.wait_for(lambda: job.metrics("train"), "a step")
    guest = launch(2, *flags)
    job.wait_for_output("on 3 ranks")
    guest.signal(signal.SIGKILL)
    job.wait_for_output("on 1 rank\n")
    job.signal(signal.SIGTERM)
    steps = [line["step"] for line in job.finish(143).metrics("train")]
    assert steps == list(range(1, len(steps) + 1))
    ending = ["train.epochs=1000000", f"train.max_steps={len(steps) + 1}"]
    launch(1, "--resume", *arguments, *ending, run_dir=job.run_dir).finish()
    assert largest_difference(weights(job), weights(launch(1, *arguments, *ending).finish())) < 1e-4
