"""What gradients add to the peak memory of a rank, with `ddp.sharded` and without."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import DTRAIN, ROOT, Kind, Row, interleave, peak_mebibytes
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


def largest_peak(*overrides: str) -> float:
    """The most mebibytes that a rank holds during ten steps."""
    with running([*JOB, *overrides]) as job:
        first = job.first_step_after(0)["step"]
        events = json_lines(job.run_dir / "events.jsonl")
        pids = [e["pid"] for e in events if e["event"] == "worker_started"]
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak of starting up
        while job.first_step_after(time.time())["step"] < first + 10:
            pass
        return max(map(peak_mebibytes, pids))


def run(rounds: int) -> Iterator[Row]:
    frozen = "model.freeze=" + ",".join(f"fc{layer}" for layer in range(1, LAYERS + 1))
    sharded, whole, without = interleave(
        rounds,
        lambda: largest_peak("ddp.sharded=true"),
        largest_peak,
        lambda: largest_peak(frozen),
        warm_up=False,
    )
    added = ([peak - statistics.median(without) for peak in side] for side in (sharded, whole))
    work = "Gradient memory of a C++ rank with `ddp.sharded` on 4 ranks, beside the same without"
    yield Row(work, "MiB", 0.5, *added, kind=Kind.COST)
