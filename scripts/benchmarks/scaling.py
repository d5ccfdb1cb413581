"""Whether ten times the work costs at most ten times as much, and waiting costs nothing."""

from __future__ import annotations

import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator

import psutil

from benchmarks.measure import DTRAIN, ENVIRONMENT, TORCHRUN, Kind, Row, interleave
from benchmarks.training import ours


def cost(command: list[str]) -> tuple[float, float]:
    """Milliseconds, and the peak MiB of the largest process."""
    with tempfile.TemporaryDirectory() as folder:
        start, peak = time.perf_counter(), 0
        with subprocess.Popen(
            command, cwd=folder, env=ENVIRONMENT, stdout=subprocess.DEVNULL
        ) as job:
            root = psutil.Process(job.pid)
            while job.poll() is None:
                try:
                    peak = max(
                        peak, *(p.memory_info().rss for p in [root, *root.children(recursive=True)])
                    )
                    job.wait(0.05)
                except (psutil.NoSuchProcess, subprocess.TimeoutExpired):
                    continue
        if job.returncode != 0:
            raise RuntimeError(f"{command} ended with {job.returncode}")
        return 1000 * (time.perf_counter() - start), peak / 2**20


def ranks(scale: int) -> list[str]:
    return [*DTRAIN, f"--nproc-per-node={50 * scale}", "--no-python", "sleep", "0.1"]


def log_volume(scale: int) -> list[str]:
    return [*DTRAIN, "--nproc-per-node=2", "--no-python", "seq", str(2_000_000 * scale)]


def data(scale: int) -> list[str]:
    return ours("mlp", 100 * scale, f"data={{format: generated, train_samples: {12_800 * scale}}}")


def tenfold(rounds: int, work: str, command: Callable[[int], list[str]]) -> Iterator[Row]:
    large, small = interleave(
        rounds, lambda: cost(command(10)), lambda: cost(command(1)), warm_up=False
    )
    for index, (what, unit) in enumerate((("time", "ms"), ("memory", "MiB"))):
        sides = [[one[index] for one in side] for side in (large, small)]
        yield Row(f"{work}: {what}", unit, 11, *sides, kind=Kind.COST)


def idle_cpu_milliseconds(launcher: list[str]) -> float:
    """Over two seconds in which the ranks sleep."""
    command = [*launcher, "--nproc-per-node=2", "--no-python", "sh", "-c", "echo; exec sleep 60"]
    with subprocess.Popen(
        command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as job:
        assert job.stdout is not None
        job.stdout.read(2)
        time.sleep(0.3)
        pids = [job.pid, *(child.pid for child in psutil.Process(job.pid).children(recursive=True))]
        clocks = [(~pid << 3) | 2 for pid in pids]  # Linux's CPU clock of each process
        before = sum(map(time.clock_gettime, clocks))
        time.sleep(2)
        used = sum(map(time.clock_gettime, clocks)) - before
        job.terminate()
    return max(1000 * used, 0.01)


def run(rounds: int) -> Iterator[Row]:
    times = interleave(
        rounds,
        lambda: idle_cpu_milliseconds(DTRAIN),
        lambda: idle_cpu_milliseconds(TORCHRUN),
        warm_up=False,
    )
    yield Row("CPU time of the launcher in 2 idle seconds", "ms", 10, *times)
    for work, command in (
        ("500 ranks beside 50", ranks),
        ("40 million lines of output beside 4 million", log_volume),
        ("128,000 samples beside 12,800", data),
    ):
        yield from tenfold(rounds, work, command)
