"""Programs that link the library: the examples, Parallel, and shared memory under faults."""

import signal

import pytest
from harness import BIN, SMOKE
from reference import largest_difference, weights
from safetensors.torch import load_file

ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def test_the_distributed_example_gives_the_serial_ones_result(start, launch):
    program = BIN / "example-distributed"
    jobs = [start(BIN / "example-serial"), start(program), launch(2, "--no-python", program)]
    serial, *others = (float(job.finish().stdout.removeprefix("loss ")) for job in jobs)
    assert serial < 0.45, "guessing gives 0.69"
    assert others == pytest.approx([serial, serial], abs=1e-3)


@pytest.mark.parametrize(
    ("method", "models", "mains"), [("fork", "one model", 1), ("spawn", "a model each", 7)]
)
def test_parallel_starts_ranks_after_threaded_work_and_more_than_once(start, method, models, mains):
    lines = start(BIN / "parallel-program", method, "none").finish().stdout.splitlines()
    assert lines.count("main begins") == mains
    assert [line for line in lines if line != "main begins"] == [
        f"3 ranks, {models}",
        "again 3",
        "main ends",
    ]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_parallel_is_supervised(start, method):
    failed = start(BIN / "parallel-program", method, "throw").finish(1)
    assert "root cause: rank 1" in failed.stderr
    assert "out of ideas" in failed.stderr
    restarted = start(BIN / "parallel-program", method, "once").finish()
    assert "restart 1 of 1" in restarted.stderr


def test_a_peer_that_leaves_shared_memory_is_an_error_and_is_blamed(start):
    job = start(BIN / "parallel-program", "fork", "leave").finish(1)
    assert "exited with status 0 while other ranks still needed it" in job.stderr


def test_too_little_shared_memory_falls_back_to_gloo(launch, config):
    small = [config, "model.hidden=[8]"]
    job = launch(3, *small, prefix=["prlimit", "--fsize=200000"]).finish()
    assert job.stderr.count("of shared memory: File too large; using Gloo") == 1
    assert "(cpu, gloo," in job.stdout
    assert largest_difference(weights(job), weights(launch(3, *small).finish())) < 1e-6


def test_an_own_loop_survives_a_kill_and_a_stop_with_the_same_result(launch, start):
    program = ["--no-python", BIN / "example-own-loop", "1500"]
    expected = launch(2, *program).finish().stdout
    assert float(expected.rpartition(" ")[2]) > 0.8

    job = launch(2, "--max-restarts=1", *program)
    job.wait_for(lambda: list(job.run_dir.glob("checkpoints/step-*00")), "a checkpoint")
    job.kill_rank(1)
    job.pid_of(0, attempt=1)
    job.signal(signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    assert launch(2, "--resume", *program, run_dir=job.run_dir).finish().stdout == expected


def test_a_task_of_ones_own_follows_its_weights_on_any_rank_count(launch, tmp_path):
    for ranks in (1, 3):
        launch(ranks, "--no-python", BIN / "example-own-task", f"fit{ranks}").finish()
    one, three = (load_file(tmp_path / f"fit{ranks}" / "model.safetensors") for ranks in (1, 3))
    assert (one["line.weight"].item(), one["line.bias"].item()) == pytest.approx((0.75, 0.25), 1e-3)
    assert largest_difference(one, three) < 1e-6


def test_trainers_in_threads_do_not_disturb_each_other(start, launch, tmp_path):
    config = tmp_path / "dropout.yaml"
    config.write_text(SMOKE.read_text().replace("name: mlp", "name: mlp, dropout: 0.3"))
    rates = ["0.01", "0.02", "0.05"]
    start(BIN / "example-threads", config, "search", *rates, env=ONE_THREAD).finish()
    for rate in rates:
        alone = launch(1, config, f"optimizer.lr={rate}", env=ONE_THREAD).finish()
        found = load_file(tmp_path / "search" / rate / "model.safetensors")
        assert largest_difference(found, weights(alone)) == 0
