"""Ranks that stop or stall, and slow ones that must be left alone."""

import fcntl
import os
import signal
import time

import pytest
from harness import PROGRAMS, SMOKE
from reference import write_idx_folder

FAULTY = PROGRAMS / "faulty_ddp.py"
HANG = 124


@pytest.mark.parametrize(("ranks", "method"), [(2, "spawn"), (3, "fork")])
def test_the_python_rank_with_the_odd_stack_is_named(launch, ranks, method):
    job = launch(ranks, "--hang-timeout=3", "--start-method", method, FAULTY, "1:sleep:2").finish(
        HANG
    )
    cause = job.summary["root_cause"]
    assert (cause["rank"], cause["kind"]) == (1, "hang")
    assert "wait_for_data_that_never_comes" in cause["detail"]
    (others,) = cause["context"]
    assert others.startswith("rank 0: " if ranks == 2 else "ranks 0, 2: ")
    assert "faulty_ddp.py" in others


@pytest.mark.parametrize(("fault", "sign"), [("sleep", "never_comes"), ("SIGSTOP", "SIGSTOP")])
def test_when_the_waiting_rank_times_out_first_it_is_not_blamed(launch, fault, sign):
    job = launch(2, "--shutdown-timeout=1000", FAULTY, f"1:{fault}:2", env={"GROUP_TIMEOUT": "3"})
    cause = job.finish(HANG).summary["root_cause"]
    assert (cause["rank"], cause["lost_peer"]) == (1, [0])
    assert sign in cause["detail"]


def test_a_stopped_rank_is_named_and_may_go_on(shell, tmp_path):
    job = shell(2, "[ $RANK = 0 ] || kill -STOP $$; until [ -e done ]; do sleep 0.05; done")
    job.wait_for_output("is stopped by SIGSTOP")
    assert f"(pid {job.pid_of(1)})" in job.stderr
    os.kill(job.pid_of(1), signal.SIGCONT)
    job.wait_for_output("rank 1 runs again")
    (tmp_path / "done").touch()
    job.finish()


def test_our_worker_reports_where_each_rank_is(launch):
    job = launch(3, "--hang-timeout=2", SMOKE, "train.epochs=100000")
    job.wait_for_output("step 50/")
    os.kill(job.pid_of(2), signal.SIGSTOP)
    cause = job.finish(HANG).summary["root_cause"]
    assert cause["rank"] == 2
    assert "SIGSTOP: at step " in cause["detail"]
    assert cause["context"]


@pytest.mark.parametrize("save_every", ["null", 1])
def test_the_worker_that_fell_behind_is_named(launch, tmp_path, save_every):
    """Rank 0 blocks on metrics.jsonl, which has become a pipe that nobody reads.

    If each step is saved, the others wait for it within a snapshot.
    """
    data = write_idx_folder(tmp_path / "data")
    labels = data / "train-labels-idx1-ubyte.gz"
    content = labels.read_bytes()
    labels.unlink()
    os.mkfifo(labels)
    overrides = [f"data={{format: idx, path: {data}}}", "train={epochs: 100000, log_every: 1}"]
    overrides += ["eval.every_epochs=1000", f"checkpoint.every_steps={save_every}"]
    job = launch(3, "--hang-timeout=2", SMOKE, *overrides)
    with labels.open("wb") as slow_disk:
        os.mkfifo(job.run_dir / "metrics.jsonl")
        unread = os.open(job.run_dir / "metrics.jsonl", os.O_RDWR)
        fcntl.fcntl(unread, fcntl.F_SETPIPE_SZ, 16384)
        time.sleep(5)  # a start-up that outlasts the timeout is the point
        slow_disk.write(content)
    cause = job.finish(HANG).summary["root_cause"]
    os.close(unread)
    assert "step 50/" in job.stdout
    assert (cause["rank"], cause["kind"]) == (0, "hang")
    assert "at step" in cause["detail"]


@pytest.mark.parametrize(
    "sign_of_life",
    ["echo tick; sleep 0.1", 'touch "$DTRAIN_HEARTBEAT_FILE"; sleep 0.1', ":"],
    ids=["output", "heartbeat-file", "cpu-before-any-output"],
)
def test_progress_on_one_rank_is_no_hang(shell, sign_of_life):
    busy = f"while ((SECONDS < 5)); do {sign_of_life}; done"
    shell(2, f"if [ $RANK = 0 ]; then {busy}; else sleep 4; fi", "--hang-timeout=1.5").finish()


def test_spinning_after_the_first_output_is_a_hang_and_is_restarted(shell):
    script = "echo up; while [ $TORCHELASTIC_RESTART_COUNT = 0 ]; do :; done"
    job = shell(1, script, "--hang-timeout=1", "--max-restarts=1").finish()
    assert [event["kind"] for event in job.events("attempt_failed")] == ["hang"]
