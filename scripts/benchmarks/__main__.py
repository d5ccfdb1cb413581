"""Measures dtrain beside its peer. Exits with 1 if a target is missed."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import (
    chart,
    checkpoints,
    gpt,
    gradient_memory,
    horovod,
    large,
    launch,
    loaders,
    mirror,
    node_loss,
    probe,
    python_recovery,
    recovery,
    rendezvous,
    restart,
    scaling,
    step,
    store,
    verdicts,
)
from benchmarks.measure import Row

BENCHMARKS: dict[str, Callable[[int], Iterator[Row]]] = {
    "launch": launch.run,
    "horovod": horovod.run,
    "one-step": step.run_one_step,
    "step": step.run_steps,
    "resnet": step.run_resnet,
    "gpt": gpt.run,
    "gradient-memory": gradient_memory.run,
    "all-reduce": step.run_all_reduce,
    "fashion": step.run_fashion,
    "restart": restart.run,
    "python-recovery": python_recovery.run,
    "loaders": loaders.run,
    "large": large.run,
    "many-ranks": large.run_many_ranks,
    "torchft": python_recovery.run_torchft,
    "probe": probe.run,
    "verdicts": verdicts.run,
    "recovery": recovery.run,
    "node-loss": node_loss.run,
    "mirror": mirror.run,
    "checkpoints": checkpoints.run,
    "stalls": checkpoints.run_stalls,
    "scaling": scaling.run,
    "rendezvous": rendezvous.run,
    "store": store.run,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side (default: 3)")
    parser.add_argument("--chart", type=Path, help="also draw the ratios into this SVG file")
    parser.add_argument("names", nargs="*", choices=list(BENCHMARKS), help="default: all")
    arguments = parser.parse_args()

    cores = len(os.sched_getaffinity(0))
    print(f"Median (range) of {arguments.rounds} interleaved rounds on {cores} cores.\n")
    print("| Work | dtrain | Beside | Ratio | Target |\n|---|---|---|---|---|")
    rows = []
    for name in arguments.names or BENCHMARKS:
        for row in BENCHMARKS[name](arguments.rounds):
            print(row, flush=True)
            rows.append(row)
    if arguments.chart:
        arguments.chart.write_text(chart.draw(rows))
    return 0 if all(row.meets_target for row in rows) else 1


sys.exit(main())
