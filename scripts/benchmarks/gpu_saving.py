"""What saving costs a transformer that trains on a GPU. It writes into the working directory.

    dtrain launch --max-restarts 1 --run-dir run scripts/benchmarks/gpu_saving.py

A stall is how much longer a few steps take with one save after the first than without it, from an
idle GPU to an idle GPU. So it includes what the save's background work takes from later steps.
"""

from __future__ import annotations

import argparse
import itertools
import shutil
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import dtrain
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dtrain.capture.cuda import Copier
from torch import nn
from torch.distributed.checkpoint import state_dict

WORDS, WIDTH, LAYERS, CONTEXT = 32768, 1024, 12, 1024
WINDOW = 4


class Training:
    def __init__(self, batch: int) -> None:
        layer = nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, batch_first=True)
        encoder = nn.TransformerEncoder(layer, LAYERS)
        model = nn.Sequential(nn.Embedding(WORDS, WIDTH), encoder, nn.Linear(WIDTH, WORDS))
        self.model = nn.parallel.DistributedDataParallel(model.cuda())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self._batch = batch

    def step(self) -> torch.Tensor:
        tokens = torch.randint(WORDS, (self._batch, CONTEXT), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(self.model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def milliseconds(self, steps: int, after_step: Callable[[int, torch.Tensor], object]) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for step in range(steps):
            after_step(step, self.step())
        torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - began)

    def stall(self, name: str, save: Callable[[], object], settle: Callable[[], object]) -> None:
        stalls = []
        for _ in range(7):
            plain = self.milliseconds(WINDOW, lambda *_: None)
            stalls.append(self.milliseconds(WINDOW, lambda step, _: step or save()) - plain)
            settle()
        warm = sorted(stalls[2:])  # The first two allocate memory.
        print(f"{name}: {statistics.median(warm):.1f} ms ({warm[0]:.1f} to {warm[-1]:.1f})")

    def checkpointer(self, **options: Any) -> dtrain.Checkpointer:
        state = {"model": self.model, "optimizer": self.optimizer}
        checkpoints = dtrain.Checkpointer(state, every_seconds=0, keep=1, **options)
        checkpoints.restore()
        return checkpoints


def measure_share(training: Training, steps: int) -> None:
    """With the default pacing, and a logged loss in every step."""
    checkpoints = training.checkpointer()

    def after_step(_: int, loss: torch.Tensor) -> None:
        dtrain.log(loss=loss)
        checkpoints.after_step(checkpoints.step + 1)

    training.milliseconds(steps, after_step)
    for _ in range(3):
        plain = training.milliseconds(steps, lambda *_: None)
        with mock.patch.object(Copier, "start", autospec=True, side_effect=Copier.start) as take:
            share = training.milliseconds(steps, after_step) / plain - 1
        taken = f"{take.call_count} snapshots in {steps} steps"
        print(f"a step takes {plain / steps:.1f} ms, and with {taken} {share:.1%} more")
    checkpoints.close()


def measure_ours(training: Training) -> None:
    checkpoints = training.checkpointer(every_steps=1)
    training.stall("dtrain", lambda: checkpoints.after_step(checkpoints.step + 1), checkpoints.save)
    checkpoints.close()


def measure_async_save(training: Training, name: str, **options: Any) -> None:
    group, numbers, saves = dist.new_group(backend="gloo"), itertools.count(), []

    def save() -> None:
        model, optimizer = state_dict.get_state_dict(training.model, training.optimizer)
        state, folder = {"model": model, "optimizer": optimizer}, f"saved/{next(numbers)}"
        saves.append(dcp.async_save(state, checkpoint_id=folder, process_group=group, **options))

    def settle() -> None:
        saves.pop().result()
        shutil.rmtree("saved")

    training.stall(name, save, settle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=["share", "dtrain", "dcp", "torch", "pinned"])
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--steps", type=int, default=30, help="in each measure of the share")
    given = parser.parse_args()
    dist.init_process_group("nccl")
    training = Training(given.batch)
    training.milliseconds(5, lambda *_: None)
    count = sum(one.numel() for one in training.model.parameters())
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}: {12e-9 * count:.2f} GB")
    if "share" in given.ways:
        measure_share(training, given.steps)
    if "dtrain" in given.ways:
        measure_ours(training)
    if "dcp" in given.ways:
        measure_async_save(training, "dcp.async_save")
    if "torch" in given.ways:
        state = [training.model.state_dict(), training.optimizer.state_dict()]
        training.stall("torch.save", lambda: torch.save(state, "saved.pt"), lambda: None)
    if "pinned" in given.ways:
        writer = dcp.FileSystemWriter("saved", cache_staged_state_dict=True)
        measure_async_save(training, "dcp.async_save with pinned buffers", storage_writer=writer)
    dist.destroy_process_group()


main()
