"""What failures and checkpoints cost a `convnet` job."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterator

from benchmarks.measure import TORCHRUN, Row, interleave
from benchmarks.training import Job, json_lines, ours, running, step_time, theirs

ENDLESS = 10**6
OURS = ours("convnet", ENDLESS, "--max-restarts=99", "train.log_every=1")
THEIRS = theirs(
    "convnet",
    ENDLESS,
    "--log-every=1",
    "--checkpoint-every=10",
    launcher=[*TORCHRUN, "--max-restarts=99"],
)
BETWEEN_KILLS = 5
KILLS = 3


def kill_rank_1(job: Job) -> None:
    events = json_lines(job.run_dir / "events.jsonl")
    started = [e["pid"] for e in events if e["event"] == "worker_started" and e["rank"] == 1]
    pid = started[-1] if started else int((job.run_dir / "pid1").read_text())
    # torchrun's next rank 1 may not have got far enough to say who it is.
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def milliseconds_to_next_step(command: list[str]) -> float:
    with running(command) as job:
        job.first_step_after(job.first_step_after(0)["time"] + 1)
        killed = time.time()
        kill_rank_1(job)
        # A step that was in flight may still end; no restart is that quick.
        return float(1000 * (job.first_step_after(killed + 0.015)["time"] - killed))


def milliseconds_per_kept_step(command: list[str], kills: bool) -> float:
    with running(command) as job:
        first = job.first_step_after(job.first_step_after(0)["time"] + 1)
        for _ in range(KILLS):
            if kills:
                kill_rank_1(job)
            time.sleep(BETWEEN_KILLS)
        end = time.time()
        return float(1000 * (end - first["time"]) / max(job.lines()[-1]["step"] - first["step"], 1))


def run(rounds: int) -> Iterator[Row]:
    times = interleave(
        rounds, lambda: milliseconds_to_next_step(OURS), lambda: milliseconds_to_next_step(THEIRS)
    )
    yield Row("SIGKILL to next step, `convnet`", "ms", 15, *times)

    own_killed, own, their_killed, their = interleave(
        rounds,
        lambda: milliseconds_per_kept_step(OURS, kills=True),
        lambda: milliseconds_per_kept_step(OURS, kills=False),
        lambda: milliseconds_per_kept_step(THEIRS, kills=True),
        lambda: milliseconds_per_kept_step(THEIRS, kills=False),
        warm_up=False,
    )
    yield Row("step with a kill every 5 s (peer: unbroken)", "ms", 0.9, own_killed, own)
    yield Row("the same two for torchrun", "ms", None, their_killed, their)


def run_checkpoints(rounds: int) -> Iterator[Row]:
    command = ours("convnet", 1000, "--max-restarts=1", "eval.every_epochs=1")
    times = interleave(
        rounds,
        lambda: step_time(command),
        lambda: step_time([*command, "checkpoint.enabled=false"]),
        warm_up=False,
    )
    yield Row("`convnet` step with checkpoints (peer: without)", "ms", 0.98, *times)
