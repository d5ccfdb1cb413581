"""What the probe costs an unchanged Python program."""

from __future__ import annotations

import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import DTRAIN, ENVIRONMENT, Kind, Row, interleave

STEPS = str(Path(__file__).with_name("probed_steps.py"))
MOST_MILLISECONDS_TO_START = 20
# What the probe does while PyTorch loads, whose own import varies by more than that takes.
WITH_PYTORCH = """
import time
from _dtrain import imports
seconds = []
def timed(part):
    def call(argument):
        start = time.perf_counter()
        part(argument)
        seconds.append(time.perf_counter() - start)
    return call
observer = imports.observer
observer.begin, observer.end = timed(observer.begin), timed(observer.end)
imports.after("torch", timed(imports._waiting["torch"]))
import torch
print(1000 * sum(seconds))
"""
# Of the standard library, the probe starts with these, which PyTorch would load in any case.
WITHOUT_PYTORCH = "import _socket, threading, zlib"


def launch(*arguments: str) -> str:
    return subprocess.check_output([*DTRAIN, *arguments], env=ENVIRONMENT, text=True)


def milliseconds_to_start(*flags: str) -> float:
    times = []
    for _ in range(30):
        start = time.perf_counter()
        launch("--max-restarts=1", *flags, "--no-python", sys.executable, "-c", WITHOUT_PYTORCH)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def run(rounds: int) -> Iterator[Row]:
    for batch, steps in [(128, 2000), (4096, 400)]:
        command = "--nproc-per-node=2", STEPS, str(batch), str(steps)
        (lines,) = interleave(rounds, functools.partial(launch, *command), warm_up=False)
        whole, probe, checks = ([1000 * float(one.split()[at]) for one in lines] for at in range(3))
        for part, target, spent in [("probe", 0.01, probe), ("probe's checks", 0.002, checks)]:
            work = f"Time in the {part}, beside the DDP step of an MLP with batches of {batch}"
            yield Row(work, "µs", target, spent, whole, kind=Kind.COST)

    with_probe, without, with_pytorch = interleave(
        rounds,
        milliseconds_to_start,
        lambda: milliseconds_to_start("--no-probe"),
        lambda: float(
            launch("--max-restarts=1", "--no-python", sys.executable, "-c", WITH_PYTORCH)
        ),
    )
    added = [a - b + c for a, b, c in zip(with_probe, without, with_pytorch)]
    work = "Time that the probe adds to a PyTorch script's start, beside its budget"
    yield Row(work, "ms", 1, added, [MOST_MILLISECONDS_TO_START], kind=Kind.COST)
