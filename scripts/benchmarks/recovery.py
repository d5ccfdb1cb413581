"""What failures cost a `convnet` job."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.measure import TORCHRUN, Kind, Row, interleave
from benchmarks.training import Job, json_lines, ours, running, theirs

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


@dataclass(frozen=True)
class Stretch:
    """The steps that a job kept, from one that was warm until `end`."""

    lines: list[dict[str, Any]]
    end: float

    def milliseconds_per_step(self) -> float:
        first, last = self.lines[0], self.lines[-1]
        return float(1000 * (self.end - first["time"]) / max(last["step"] - first["step"], 1))

    def milliseconds_per_calm_step(self) -> float:
        """Of those that came 2 s or more after a kill, and so met the same machine."""
        kills = [self.end - BETWEEN_KILLS * (index + 1) for index in range(KILLS)]
        return 1000 * statistics.fmean(
            later["time"] - line["time"]
            for line, later in itertools.pairwise(self.lines)
            if any(
                kill + 2 <= line["time"] and later["time"] < kill + BETWEEN_KILLS for kill in kills
            )
        )


def stretch(command: list[str], kills: bool) -> Stretch:
    with running(command) as job:
        first = job.first_step_after(job.first_step_after(0)["time"] + 1)
        for _ in range(KILLS):
            if kills:
                kill_rank_1(job)
            time.sleep(BETWEEN_KILLS)
        end = time.time()
        return Stretch(
            [first, *(line for line in job.lines() if line["step"] > first["step"])], end
        )


def run(rounds: int) -> Iterator[Row]:
    times = interleave(
        rounds, lambda: milliseconds_to_next_step(OURS), lambda: milliseconds_to_next_step(THEIRS)
    )
    yield Row("Kill to next step, C++ `convnet` beside Python under torchrun", "ms", 15, *times)

    sides = interleave(
        rounds,
        lambda: stretch(OURS, kills=True),
        lambda: stretch(OURS, kills=False),
        lambda: stretch(THEIRS, kills=True),
        lambda: stretch(THEIRS, kills=False),
        warm_up=False,
    )
    own_killed, own, their_killed, their = (
        [one.milliseconds_per_step() for one in side] for side in sides
    )
    calm = [killed.milliseconds_per_calm_step() for killed in sides[0]]
    killed = "C++ `convnet` step with a kill every 5 s"
    yield Row(
        f"{killed}, beside an unbroken job", "ms", 0.9, own_killed, own, kind=Kind.BESIDE_OURSELVES
    )
    yield Row(
        f"{killed}, beside its steps between kills",
        "ms",
        0.9,
        own_killed,
        calm,
        kind=Kind.BESIDE_OURSELVES,
    )
    work = "Python step under torchrun with a kill every 5 s, beside an unbroken job"
    yield Row(work, "ms", None, their_killed, their, kind=Kind.COST)
