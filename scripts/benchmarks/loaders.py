"""What following a loader costs. It runs this file as a program for each measurement."""

from __future__ import annotations

import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measure import ENVIRONMENT, Kind, Row

BATCHES = 150


class Pictures:
    """Crops and flips as for CIFAR, with a draw from each of the three global generators."""

    def __init__(self) -> None:
        import numpy
        import torch

        self._numpy, self._torch = numpy, torch
        self._pictures = torch.randint(256, (256, 3, 40, 40), dtype=torch.uint8)

    def __len__(self) -> int:
        return 64 * BATCHES

    def __getitem__(self, index: int) -> Any:
        left, top = random.randrange(8), self._numpy.random.randint(8)
        picture = self._pictures[index % 256, :, top : top + 32, left : left + 32] / 255
        return picture.flip(2) if self._torch.rand(()) < 0.5 else picture


def measure(workers: int, passes: int) -> None:
    """Prints the seconds of each pass, for an untracked loader and a tracked one in turn."""
    import dtrain
    import torch

    torch.set_num_threads(1)
    model = torch.nn.Sequential(
        *(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 16, 3, 2))
    )
    loaders = [torch.utils.data.DataLoader(Pictures(), 64, True, num_workers=workers) for _ in "ab"]
    # Without workers the cost is the same for each batch, and is put beside a small step.
    began = time.perf_counter()
    for _ in range(20):
        model(torch.rand(64, 3, 32, 32)).sum().backward()
    print((time.perf_counter() - began) / 20 * BATCHES)
    for _ in dtrain.Checkpointer({"data": loaders[1]}).epochs(passes):
        for loader in loaders:
            began = time.perf_counter()
            for _ in loader:
                pass
            print(time.perf_counter() - began)


def _times(workers: int, rounds: int) -> tuple[float, list[float], list[float]]:
    variables = {**ENVIRONMENT, "PYTHONPATH": str(Path(__file__).parents[1])}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", __name__, str(workers), str(8 * rounds + 1)]
        printed = subprocess.check_output(command, cwd=folder, env=variables, text=True)
    step, *times = (1000 * float(line) / BATCHES for line in printed.split())
    return step, times[2::2], times[3::2]


def run(rounds: int) -> Iterator[Row]:
    _, plain, tracked = _times(2, rounds)
    yield Row(
        "A batch of a tracked loader with 2 workers, beside an untracked",
        "ms",
        0.97,
        tracked,
        plain,
    )
    step, plain, tracked = _times(0, rounds)
    added = [ours - theirs for ours, theirs in zip(tracked, plain)]
    work = "Recording generators without workers, beside a small convolutional step with its batch"
    yield Row(work, "ms", 0.01, added, [step + one for one in plain], kind=Kind.COST)


if __name__ == "__main__":
    measure(int(sys.argv[1]), int(sys.argv[2]))
