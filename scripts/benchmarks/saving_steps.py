"""A DDP training that saves its state in one of several ways. python_recovery.py runs it.

Rank 0 appends a JSON line to `reports.jsonl` when a step begins and when it ends.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

WORDS, WIDTH, TOKENS = 4096, 384, (4, 128)
RANK = int(os.environ["RANK"])
REPORTS = Path("reports.jsonl").open("a", buffering=1)  # noqa: SIM115


def report(**fields: object) -> None:
    if RANK == 0:
        REPORTS.write(json.dumps({"time": time.monotonic(), "pid": os.getpid(), **fields}) + "\n")


def make_model(size: str) -> tuple[nn.Module, Callable[[nn.Module], torch.Tensor]]:
    """Returns the model, and what gives its loss on a batch."""
    loss = nn.functional.cross_entropy
    if size == "tiny":
        mlp = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
        return mlp, lambda model: loss(model(torch.rand(32, 32)), torch.randint(10, (32,)))
    layer = nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH, batch_first=True)
    layers = [nn.Embedding(WORDS, WIDTH), nn.TransformerEncoder(layer, 4), nn.Linear(WIDTH, WORDS)]

    def loss_of(model: nn.Module) -> torch.Tensor:
        tokens = torch.randint(WORDS, TOKENS)
        return loss(model(tokens).flatten(0, 1), tokens.flatten())

    return nn.Sequential(*layers), loss_of


class Training:
    def __init__(self, size: str) -> None:
        dist.init_process_group("gloo")
        model, self._loss_of = make_model(size)
        self.model = nn.parallel.DistributedDataParallel(model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4)

    def step(self, number: int) -> None:
        report(began=number)
        self._loss_of(self.model).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        report(ended=number)

    def checkpointer(self) -> Any:
        import dtrain

        return dtrain.Checkpointer({"model": self.model, "optimizer": self.optimizer})


class AsyncSaver:
    def __init__(self, training: Training, reuses_buffers: bool) -> None:
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint import staging, state_dict

        self._dcp, self._state_dict, self._training = dcp, state_dict, training
        self._options: dict[str, Any] = {"process_group": dist.new_group(backend="gloo")}
        if reuses_buffers:
            self._options["async_stager"] = staging.DefaultStager(
                staging.StagingOptions(False, True, False, False)
            )
        self._saving: Any = None

    def _state(self) -> dict[str, Any]:
        states = self._state_dict.get_state_dict(self._training.model, self._training.optimizer)
        return dict(zip(["model", "optimizer"], states))

    def wait(self) -> None:
        if self._saving is not None:
            self._saving.result()

    def save(self, step: int) -> None:
        self.wait()
        saving = self._dcp.async_save(self._state(), checkpoint_id=f"saved/{step}", **self._options)
        self._saving = getattr(saving, "upload_completion", saving)

    def restore(self) -> int:
        step = max((int(done.parent.name) for done in Path().glob("saved/*/.metadata")), default=0)
        if step:
            state = self._state()
            self._dcp.load(state, checkpoint_id=f"saved/{step}")
            self._state_dict.set_state_dict(
                self._training.model,
                self._training.optimizer,
                model_state_dict=state["model"],
                optim_state_dict=state["optimizer"],
            )
        return step


def over_ranks(values: list[float], operation: Any) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, operation)
    return list(tensor.tolist())


def measure_stalls(training: Training) -> None:
    """A stall lasts until the slowest rank may change its state again."""
    steps = itertools.count(1)

    def stall(save: Callable[[int], object], settle: Callable[[], None] = lambda: None) -> float:
        times = []
        for step in itertools.islice(steps, 9):
            training.step(step)
            dist.barrier()
            began = time.perf_counter()
            save(step)
            times.append(1000 * (time.perf_counter() - began))
            settle()
        return statistics.median(over_ranks(times[2:], dist.ReduceOp.MAX))

    def torch_save(_: int) -> None:
        if RANK == 0:
            torch.save([training.model.state_dict(), training.optimizer.state_dict()], "saved.pt")

    checkpoints = training.checkpointer()
    checkpoints.restore()
    ours = stall(checkpoints.after_step)
    checkpoints.close()
    savers = [AsyncSaver(training, reuses_buffers) for reuses_buffers in (False, True)]
    report(
        dtrain=ours,
        async_save=[stall(saver.save, saver.wait) for saver in savers],
        torch_save=stall(torch_save),
        megabytes=12e-6 * sum(one.numel() for one in training.model.parameters()),
    )


def measure_share(training: Training, steps: int) -> None:
    """The rank that ends a step last waits for no other, so its `after_step` is the cost."""
    checkpoints = training.checkpointer()
    checkpoints.restore()
    times: list[float] = []

    def comparing_seconds() -> float:
        return float(checkpoints._training.call("comparing_seconds"))

    began = before = 0.0
    for step in range(1, steps + 1):
        # The first two snapshots allocate the memory.
        if step == 3:
            times, began, before = [], time.perf_counter(), comparing_seconds()
        training.step(step)
        ended = time.perf_counter()
        checkpoints.after_step(step)
        times.append(time.perf_counter() - ended)
    seconds = time.perf_counter() - began
    saving = sum(over_ranks(times, dist.ReduceOp.MIN))
    (comparing,) = over_ranks([comparing_seconds() - before], dist.ReduceOp.MIN)
    report(saving=saving, comparing=comparing, seconds=seconds, steps=len(times))


def train_with_torchft(size: str, lighthouse: str, heartbeat: float) -> None:
    """Each process is a replica. The survivor of a kill goes on alone, with half the batch."""
    import torchft

    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    bare, loss_of = make_model(size)
    inner = torch.optim.AdamW(bare.parameters(), 1e-4)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        lambda state: (bare.load_state_dict(state[0]), inner.load_state_dict(state[1])),
        lambda: [bare.state_dict(), inner.state_dict()],
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"replica{RANK}",
        heartbeat_interval=timedelta(seconds=heartbeat),
    )
    model = torchft.DistributedDataParallel(manager, bare)
    optimizer = torchft.Optimizer(manager, inner)
    while True:
        step = manager.current_step() + 1
        report(began=step)
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        if manager.current_step() >= step:
            report(ended=step, replicas=manager.num_participants())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=["dtrain", "dcp", "torchft", "stalls", "share"])
    parser.add_argument("size", choices=["transformer", "tiny"])
    parser.add_argument("--steps", type=int, help="between saves, or in all for `share`")
    parser.add_argument("--reuse-buffers", action="store_true")
    parser.add_argument("--lighthouse")
    parser.add_argument("--heartbeat", type=float)
    given = parser.parse_args()
    Path(f"pid{RANK}").write_text(str(os.getpid()))
    if given.way == "torchft":
        train_with_torchft(given.size, given.lighthouse, given.heartbeat)
    training = Training(given.size)
    if given.way == "stalls":
        measure_stalls(training)
    elif given.way == "share":
        measure_share(training, given.steps)
    elif given.way == "dtrain":
        for step in training.checkpointer().steps(10**9):
            training.step(step)
    else:
        saver = AsyncSaver(training, given.reuse_buffers)
        for step in itertools.count(saver.restore() + 1):
            training.step(step)
            if step % given.steps == 0:
                saver.save(step)
    dist.destroy_process_group()


main()
