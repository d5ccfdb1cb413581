"""The training step, the all-reduce inside it, and whole commands."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from benchmarks.measure import DTRAIN, ENVIRONMENT, ROOT, Kind, Row, interleave
from benchmarks.training import (
    RECIPE,
    RUN,
    THEIR_BEST,
    THEIR_TUNED,
    ours,
    running,
    step_time,
    theirs,
)


def without_communication(model: str, steps: int) -> float:
    """Two jobs of one rank side by side, each with one rank's core and half of the batch."""
    with contextlib.ExitStack() as jobs:
        command = ours(model, steps, "train.batch_size=64", "--max-restarts=1", ranks=1)
        cpus = sorted(os.sched_getaffinity(0))
        halves = [cpus[: len(cpus) // 2], cpus[len(cpus) // 2 :]]
        pinned = [["taskset", "--cpu-list", ",".join(map(str, half)), *command] for half in halves]
        both = [jobs.enter_context(running(one)) for one in pinned]
        return max(job.milliseconds_per_step() for job in both)


def compare_steps(
    rounds: int, model: str, steps: int, targets: tuple[float, float]
) -> Iterator[Row]:
    sides = [
        lambda: step_time(ours(model, steps, "--max-restarts=1")),
        lambda: step_time(theirs(model, steps)),
        lambda: step_time(theirs(model, steps, "--tuned"), THEIR_TUNED),
        lambda: step_time(theirs(model, steps, launcher=[*DTRAIN, "--tune"])),
    ]
    if model == "mlp":
        sides.append(lambda: without_communication(model, steps))
    own, default, tuned, from_outside, *alone = interleave(rounds, *sides, warm_up=False)
    yield Row(f"C++ `{model}` step, beside default DDP", "ms", targets[0], own, default)
    yield Row(f"C++ `{model}` step, beside tuned DDP", "ms", targets[1], own, tuned)
    for times in alone:
        yield Row(
            f"C++ `{model}` step, beside the same without communication",
            "ms",
            0.87,
            own,
            times,
            kind=Kind.BESIDE_OURSELVES,
        )
    yield Row(
        f"Python `{model}` step with `--tune`, beside torchrun", "ms", None, from_outside, default
    )


def run_steps(rounds: int) -> Iterator[Row]:
    yield from compare_steps(rounds, "mlp", 900, (2.2, 2.2))
    yield from compare_steps(rounds, "convnet", 200, (2, 1.15))


def write_random_images(folder: Path, side: int, count: int) -> None:
    random = np.random.default_rng(0)
    for split, rows in (("train", count), ("test", 10)):
        images = random.integers(256, size=(rows, 3, side, side), dtype=np.uint8)
        np.save(folder / f"{split}_images", images)
        np.save(folder / f"{split}_labels", np.arange(rows) % 10)


def compare_resnets(rounds: int, side: int, batch: int, target: float) -> Row:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_random_images(folder, side, 16 * batch)
        data = f"data={{format: npy, path: {folder}}}"
        steps = f"train={{log_every: 3, batch_size: {batch}}}"
        own = ours("resnet18", 15, data, steps, "--max-restarts=1")
        flags = ["--tuned", "--log-every=3", f"--batch-size={batch}"]
        tuned = theirs("resnet18", 15, *flags, data=folder)
        times = interleave(
            rounds, lambda: step_time(own), lambda: step_time(tuned, THEIR_TUNED), warm_up=False
        )
    return Row(
        f"C++ `resnet18` step on {side}x{side} images, beside tuned DDP", "ms", target, *times
    )


def run_resnet(rounds: int) -> Iterator[Row]:
    yield compare_resnets(rounds, 32, 128, 1)
    yield compare_resnets(rounds, 224, 16, 1.1)


def all_reduce_milliseconds(backend: str, mebibytes: int) -> float:
    program = [
        str(ROOT / "build" / "bin" / "all-reduce-load"),
        backend,
        str(mebibytes),
        str(500 // mebibytes),
    ]
    command = [*DTRAIN, "--nproc-per-node=2", "--no-python", *program]
    return float(subprocess.run(command, env=ENVIRONMENT, check=True, capture_output=True).stdout)


def run_all_reduce(rounds: int) -> Iterator[Row]:
    for mebibytes, target in ((1, 10), (25, 4)):
        sides = [
            functools.partial(all_reduce_milliseconds, name, mebibytes) for name in ("auto", "gloo")
        ]
        yield Row(
            f"C++ all-reduce of {mebibytes} MiB, beside Gloo",
            "ms",
            target,
            *interleave(rounds, *sides),
        )
    sides = [
        functools.partial(step_time, ours("mlp", 150, f"ddp.backend={name}", ranks=8))
        for name in ("auto", "gloo")
    ]
    shared, gloo = interleave(rounds, *sides)
    work = "C++ `mlp` step on 8 ranks, beside the same over Gloo"
    yield Row(work, "ms", 1, shared, gloo, kind=Kind.BESIDE_OURSELVES)


def seconds_to_end(
    command: list[str],
    least_accuracy: float | None = None,
    environment: Mapping[str, str] = THEIR_BEST,
) -> float:
    start = time.perf_counter()
    with running(command, environment) as job:
        job.wait()
        elapsed = time.perf_counter() - start
        if least_accuracy and job.lines("test")[-1]["accuracy"] < least_accuracy:
            raise RuntimeError(f"{command} reached only {job.lines('test')[-1]['accuracy']}")
    return elapsed


def run_one_step(rounds: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        for split in ("train", "test"):
            np.save(f"{name}/{split}_images", np.zeros((128, 1, 28, 28), np.uint8))
            np.save(f"{name}/{split}_labels", np.arange(128) % 10)
        own = ours("mlp", 1, "data.format=npy", f"data.path={name}")
        peer = theirs("mlp", 1, data=Path(name))
        times = interleave(rounds, lambda: seconds_to_end(own), lambda: seconds_to_end(peer))
    yield Row("Launch, one step and exit, C++ beside default DDP", "s", 8, *times)


def run_fashion(rounds: int) -> Iterator[Row]:
    own = [*DTRAIN, "--nproc-per-node=2", f"--run-dir={RUN}", str(RECIPE)]
    peer = theirs("convnet", 3 * 469, "--recipe")
    times, default, tuned = interleave(
        rounds,
        lambda: seconds_to_end(own, 0.91),
        lambda: seconds_to_end(peer, 0.91),
        lambda: seconds_to_end([*peer, "--tuned"], 0.91, THEIR_TUNED),
        warm_up=False,
    )
    yield Row("Fashion-MNIST to 91%, C++ beside default DDP", "s", 2, times, default)
    yield Row("Fashion-MNIST to 91%, C++ beside tuned DDP", "s", 2.2, times, tuned)
