"""What gradients add to the peak memory of a rank, with `ddp.sharded` and without."""

from __future__ import annotations

import re
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import DTRAIN, ROOT, Kind, Row, interleave
from benchmarks.training import RUN, json_lines, running

LAYERS = 12
JOB = [
    *DTRAIN,
    "--nproc-per-node=4",
    f"--run-dir={RUN}",
    str(ROOT / "configs" / "smoke.yaml"),
    f"model.hidden={[2048] * LAYERS}",
    # Plain SGD keeps no state, so only gradients differ between the sides.
    "optimizer={momentum: 0, lr: 0.001, zero: true}",
    "train={batch_size: 8, log_every: 1, epochs: 1000}",
    "checkpoint.enabled=false",
]


def peak_mebibytes(*overrides: str) -> float:
    """The most that a rank holds during ten steps."""
    with running([*JOB, *overrides]) as job:
        first = job.first_step_after(0)["step"]
        events = json_lines(job.run_dir / "events.jsonl")
        ranks = [Path(f"/proc/{e['pid']}") for e in events if e["event"] == "worker_started"]
        for rank in ranks:
            (rank / "clear_refs").write_text("5")  # forgets the peak of starting up
        while job.first_step_after(time.time())["step"] < first + 10:
            pass
        peaks = [re.findall(r"VmHWM:\s+(\d+)", (rank / "status").read_text()) for rank in ranks]
        return max(int(peak[0]) for peak in peaks) / 1024


def run(rounds: int) -> Iterator[Row]:
    frozen = "model.freeze=" + ",".join(f"fc{layer}" for layer in range(1, LAYERS + 1))
    sharded, whole, without = interleave(
        rounds,
        lambda: peak_mebibytes("ddp.sharded=true"),
        peak_mebibytes,
        lambda: peak_mebibytes(frozen),
        warm_up=False,
    )
    added = ([peak - statistics.median(without) for peak in side] for side in (sharded, whole))
    work = "Gradient memory of a C++ rank with `ddp.sharded` on 4 ranks, beside the same without"
    yield Row(work, "MiB", 0.5, *added, kind=Kind.COST)
