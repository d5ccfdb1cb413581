"""What the loss of a node costs, and what its second copy does. The nodes share no folder."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from etcd import Etcd
from fleet import Fleet, await_copy, last_attempt
from harness import DTRAIN, SMOKE, Job
from workloads import ONE_THREAD, WORKLOADS, assert_no_bit_changed

from benchmarks.measure import Kind, Row, interleave

LEASE = 2
NAMES = {"worker": "C++", "ddp": "Python DDP", "fsdp": "Python FSDP2"}
# With ZeRO the optimizer's state is sharded, so each node has 20 MB that no other has.
SHARDED = [
    ONE_THREAD,
    SMOKE,
    "model.hidden=[2048, 2048]",
    "optimizer={name: adam, lr: 1e-4, momentum: 0, zero: true}",
    "train={epochs: 1000000, log_every: 1, batch_size: 256}",
    "eval.every_epochs=1000000",
]


class Site(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._numbers = itertools.count()

    def start(self, *command: object, **options: object) -> Any:
        job = Job(command, self.folder, **options)
        self.callback(job.clean_up)
        return job

    def launch(self, ranks: int, *arguments: object, run_dir: Path | None = None) -> Any:
        run_dir = run_dir or self.folder / f"run{next(self._numbers)}"
        flags = [f"--run-dir={run_dir}", f"--nproc-per-node={ranks}"]
        return self.start(DTRAIN, "launch", *flags, *arguments, run_dir=run_dir)


def lose(kind: str, loses_coordinator: bool) -> float:
    """Returns the milliseconds until a step of the next attempt has been logged."""
    workload = WORKLOADS[kind]
    with Site() as site:
        etcd = Etcd(site.start) if loses_coordinator else None
        arguments = ["--max-restarts=1", *workload.arguments]
        tuning = f",ttl={LEASE}" if etcd else ""
        fleet = Fleet(site.start, site.folder, *arguments, etcd=etcd, tuning=tuning)
        first, member, _ = fleet.add_in_turn(3)
        await_copy(first)
        if kind != "worker":
            first.wait_for(lambda: first.events("spare_ready"), "the spare")
        time.sleep(3 if kind == "worker" else 12)  # for the imports that the first steps make
        victim = first if loses_coordinator else member
        killed = fleet.lose(victim)
        time.sleep(1 + 1.5 * LEASE * loses_coordinator)  # so that looking takes no core

        def leaders() -> list[Any]:
            return [node for node in fleet.nodes if last_attempt(node) == 1]

        (leader,) = fleet.nodes[0].wait_for(leaders, "the next attempt")
        await_copy(leader, attempt=1)
        stepped = leader.wait_for(
            lambda: [
                line["time"] for line in leader.metrics("train") if line["time"] > killed + 0.02
            ],
            "a step",
        )[0]
        assert_no_bit_changed(site.launch, workload, leader, ranks=2)
        return float(1000 * (stepped - killed))


def train(*flags: str) -> tuple[float, float]:
    """Returns a step's milliseconds, and how many of them the two launchers each use a core."""
    with Site() as site:
        fleet = Fleet(site.start, site.folder, *flags, *SHARDED)
        nodes = fleet.add_in_turn(2)
        nodes[0].wait_for(lambda: len(nodes[0].metrics("train")) > 20, "the first steps")

        def look() -> tuple[Any, float]:
            used = sum(sum(psutil.Process(node.process.pid).cpu_times()[:2]) for node in nodes)
            return nodes[0].metrics("train")[-1], used

        before, used_before = look()
        time.sleep(15)
        after, used_after = look()
        steps = after["step"] - before["step"]
        return 1000 * (after["time"] - before["time"]) / steps, 500 * (
            used_after - used_before
        ) / steps


def run(rounds: int) -> Iterator[Row]:
    for kind, name in NAMES.items():
        times = [lose(kind, loses_coordinator=False) for _ in range(rounds)]
        yield Row(
            f"A node is killed, to the next step, {name}, beside 1 s",
            "ms",
            1,
            times,
            [1000],
            kind=Kind.COST,
        )
    for kind in ("worker", "ddp"):
        times = [lose(kind, loses_coordinator=True) for _ in range(rounds)]
        work = f"The coordinator is killed, with etcd, {NAMES[kind]}, beside its lease and 2 s"
        yield Row(work, "ms", 1, times, [1000 * (LEASE + 2)], kind=Kind.COST)
    copied, plain = interleave(rounds, train, lambda: train("--no-copies"), warm_up=False)
    steps = [[step for step, _ in side] for side in (copied, plain)]
    yield Row(
        "A C++ step with the second copy, beside `--no-copies`", "ms", 1.03, *steps, kind=Kind.COST
    )
    usual = statistics.median(used for _, used in plain)
    work = "A node's processor time for the copy, per step, beside the step"
    yield Row(work, "ms", 0.03, [used - usual for _, used in copied], steps[1], kind=Kind.COST)
