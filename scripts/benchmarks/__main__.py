"""Measures dtrain beside its peer. Exits with 1 if a target is missed."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterator

from benchmarks import launch, rendezvous, restart, store
from benchmarks.measure import Row

BENCHMARKS: dict[str, Callable[[int], Iterator[Row]]] = {
    "launch": launch.run,
    "restart": restart.run,
    "rendezvous": rendezvous.run,
    "store": store.run,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="runs of each side (default: 7)")
    parser.add_argument("names", nargs="*", choices=list(BENCHMARKS), help="default: all")
    arguments = parser.parse_args()

    cores = len(os.sched_getaffinity(0))
    print(f"Median (range) of {arguments.rounds} interleaved rounds on {cores} cores.\n")
    print("| Work | dtrain | Peer | Ratio | Target |\n|---|---|---|---|---|")
    all_met = True
    for name in arguments.names or BENCHMARKS:
        for row in BENCHMARKS[name](arguments.rounds):
            print(row, flush=True)
            all_met &= row.meets_target
    return 0 if all_met else 1


sys.exit(main())
