"""What a launcher costs when its ranks do nothing."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Iterator

import psutil

from benchmarks.measure import DTRAIN, ENVIRONMENT, TORCHRUN, Row, interleave, peak_mebibytes

RANKS = 8
FLAGS = [f"--nproc-per-node={RANKS}", "--no-python"]


def milliseconds(launcher: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([*launcher, *FLAGS, "true"], env=ENVIRONMENT, check=True, capture_output=True)
    return (time.perf_counter() - start) * 1000


def mebibytes(launcher: list[str]) -> float:
    """Peak resident memory of all the launcher's own processes, read while the ranks idle."""
    command = [*launcher, *FLAGS, "bash", "-c", "echo $BASHPID; exec sleep 60"]
    with subprocess.Popen(
        command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as job:
        assert job.stdout is not None
        ranks = {int(job.stdout.readline()) for _ in range(RANKS)}
        descendants = {child.pid for child in psutil.Process(job.pid).children(recursive=True)}
        total = sum(map(peak_mebibytes, {job.pid} | (descendants - ranks)))
        job.terminate()
    return total


def run(rounds: int) -> Iterator[Row]:
    times = interleave(rounds, lambda: milliseconds(DTRAIN), lambda: milliseconds(TORCHRUN))
    yield Row(f"Launching {RANKS} ranks that exit at once", "ms", 100, *times)
    sizes = interleave(rounds, lambda: mebibytes(DTRAIN), lambda: mebibytes(TORCHRUN))
    yield Row(f"Memory of the launcher, with {RANKS} ranks", "MiB", 20, *sizes)
