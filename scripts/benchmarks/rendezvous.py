"""How gathering nodes scales: whole jobs of one `true` per node, every node a real launcher."""

from __future__ import annotations

import functools
import socket
import subprocess
import time
from collections.abc import Iterator

from benchmarks.measure import DTRAIN, ENVIRONMENT, Kind, Row, interleave

SIZES = (64, 256, 1024)


def milliseconds_per_node(nodes: int) -> float:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [*DTRAIN, f"--nnodes={nodes}", f"--master-port={port}", "--no-python"]
    environment = {**ENVIRONMENT, "DTRAIN_SECRET": "benchmark"}
    start = time.perf_counter()
    launchers = [
        subprocess.Popen(
            [*command, f"--node-rank={rank}", "true"], env=environment, stderr=subprocess.DEVNULL
        )
        for rank in range(nodes)
    ]
    statuses = {launcher.wait() for launcher in launchers}
    if statuses != {0}:
        raise RuntimeError(f"launchers of a job of {nodes} nodes ended with {statuses}")
    return (time.perf_counter() - start) * 1000 / nodes


def run(rounds: int) -> Iterator[Row]:
    sides = [functools.partial(milliseconds_per_node, size) for size in SIZES]
    smallest, *larger = interleave(rounds, *sides, warm_up=False)
    # Linear growth keeps the time per node as it is, for a ratio of 1.
    for size, measured in zip(SIZES[1:], larger):
        work = f"{size} nodes beside {SIZES[0]}: time per node"
        yield Row(work, "ms", 1.5, measured, smallest, kind=Kind.COST)
