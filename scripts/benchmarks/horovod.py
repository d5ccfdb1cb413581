"""Starting a Horovod job, beside MPICH's mpiexec. Both run where only loopback exists."""

from __future__ import annotations

import statistics
import subprocess
import time
from collections.abc import Iterator

from ecosystems import ONLY_LOOPBACK, program_of

from benchmarks.measure import DTRAIN, ENVIRONMENT, Row, interleave

RANKS = 2
PAIRS_IN_A_ROUND = 10
# Each rank says when it has its first sum. What its exit takes is no part of the start.
FIRST_SUM = """
import os, time, torch, horovod.torch as hvd
hvd.init()
assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size() > 1
os.write(1, b"%f " % time.time())
"""


def milliseconds(launcher: list[str]) -> float:
    command = [*ONLY_LOOPBACK, *launcher, "-np", str(RANKS), program_of("horovod"), "-c", FIRST_SUM]
    # The peer's best: dtrain sets this by itself.
    environment = {**ENVIRONMENT, "OMP_NUM_THREADS": "1"}
    start = time.time()
    output = subprocess.run(command, env=environment, check=True, capture_output=True).stdout
    return 1000 * (max(map(float, output.split())) - start)


def run(rounds: int) -> Iterator[Row]:
    mpiexec = [str(program_of("horovod", "mpiexec"))]
    sides = interleave(
        rounds * PAIRS_IN_A_ROUND, lambda: milliseconds(DTRAIN), lambda: milliseconds(mpiexec)
    )
    medians = [[statistics.median(side[at::rounds]) for at in range(rounds)] for side in sides]
    yield Row(f"Start to the first sum of {RANKS} Horovod ranks, beside mpiexec", "ms", 1, *medians)
