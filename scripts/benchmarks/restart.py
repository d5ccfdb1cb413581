"""How long a killed rank keeps an unchanged Python DDP script from training."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import DTRAIN, TORCHRUN, Row, interleave
from benchmarks.training import THEIR_BEST

SCRIPT = str(Path(__file__).with_name("ddp_steps.py"))


def milliseconds(launcher: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        reports = Path(folder) / "reports"
        os.mkfifo(reports)
        command = [
            *launcher,
            "--standalone",
            "--nproc-per-node=2",
            "--max-restarts=1",
            SCRIPT,
            str(reports),
        ]
        with (
            subprocess.Popen(command, env=THEIR_BEST, stderr=subprocess.DEVNULL) as job,
            reports.open("r+b", buffering=0) as lines,
        ):
            pid = int(lines.readline())
            time.sleep(0.5)  # well into training
            start = time.perf_counter()
            os.kill(pid, signal.SIGKILL)
            lines.readline()
            elapsed = time.perf_counter() - start
            job.terminate()
    return elapsed * 1000


def run(rounds: int) -> Iterator[Row]:
    forking = [*DTRAIN, "--start-method=fork"]
    times = interleave(rounds, lambda: milliseconds(forking), lambda: milliseconds(TORCHRUN))
    yield Row("Kill to next step, Python DDP with `--start-method fork`", "ms", 10, *times)
