"""What a mirror costs a job that leaves a core free."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import DTRAIN, ENVIRONMENT, ROOT, Kind, Row, interleave

# A checkpoint of 48 MB every 5 s is far more than a real job sends.
SETTINGS = ["model.hidden=[2048,2048]", "train.epochs=8", "checkpoint.every_seconds=5"]


def milliseconds_of_step(is_mirrored: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--run-dir={folder}/run", *[f"--mirror=file://{folder}/mirror"] * is_mirrored]
        command = [*DTRAIN, *flags, str(ROOT / "configs" / "smoke.yaml"), *SETTINGS]
        subprocess.check_output(command, env={**ENVIRONMENT, "OMP_NUM_THREADS": "1"})
        summary = json.loads(Path(folder, "run", "summary.json").read_text())
        last = json.loads(Path(folder, "run", "metrics.jsonl").read_text().splitlines()[-1])
    return 1000 * float(summary["useful_seconds"] + summary["saving_seconds"]) / int(last["step"])


def run(rounds: int) -> Iterator[Row]:
    ours, plain = interleave(
        rounds,
        lambda: milliseconds_of_step(True),
        lambda: milliseconds_of_step(False),
        warm_up=False,
    )
    work = "A C++ step on one core with a mirror in a folder, beside the same without"
    yield Row(work, "ms", 1.01, ours, plain, kind=Kind.COST)
