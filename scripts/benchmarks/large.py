"""What checkpoints cost with a frozen model, a slow disk, many tensors and many ranks."""

from __future__ import annotations

import functools
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import DTRAIN, ENVIRONMENT, ROOT, Kind, Row, interleave

BIN = ROOT / "build" / "bin"
SCRIPT = Path(__file__).with_name("large_steps.py")
cost = functools.partial(Row, kind=Kind.COST)


def report_of(*command: object, **variables: object) -> dict[str, float]:
    environment = {**ENVIRONMENT, **{name: str(value) for name, value in variables.items()}}
    with tempfile.TemporaryDirectory() as folder:
        output = subprocess.check_output([*map(str, command)], cwd=folder, env=environment)
    return dict(json.loads(output.splitlines()[-1]))


def run(rounds: int) -> Iterator[Row]:
    python = ROOT / ".cache" / "frameworks-models" / "bin" / "python"
    model = ROOT / ".cache" / "distilgpt2"
    lora = report_of(*DTRAIN, SCRIPT, "lora", PYTHON_EXEC=python, MODEL=model, HF_HUB_OFFLINE=1)
    written, held, changing, frozen = (size / 1e6 for size in lora.values())
    work = "A later LoRA checkpoint of distilgpt2, beside the state that changes"
    yield cost(work, "MB", 1.2, [written], [changing])
    work = "Memory for its snapshots, beside the frozen part once and the rest twice"
    yield cost(work, "MB", 1.01, [held], [frozen + 2 * changing])

    slow = [
        report_of(*DTRAIN, SCRIPT, "slow-saves", LD_PRELOAD=BIN / "slow-disk.so")
        for _ in range(rounds)
    ]
    work = f"100 steps with a save of {slow[0]['save']:.1f} s due every 0.3 s, beside none"
    times = ([one[side] for one in slow] for side in ("tracked", "plain"))
    yield Row(work, "s", 0.95, *times, kind=Kind.BESIDE_OURSELVES)

    sides = (functools.partial(report_of, *DTRAIN, SCRIPT, "restore", n) for n in (50000, 5000))
    times = ([one["seconds"] for one in side] for side in interleave(rounds, *sides, warm_up=False))
    yield cost("Restoring 50,000 tensors, beside 5,000", "s", 11, *times)


def run_many_ranks(rounds: int) -> Iterator[Row]:
    program, work = BIN / "many-ranks", "a 70B model on 8,192 simulated ranks, beside the target"
    with tempfile.TemporaryDirectory() as folder:
        commit = report_of(program, "commit", folder, 8192)
        restores = [report_of(program, "restore", folder, 8192) for _ in range(rounds)]
    yield cost(f"Processor time to commit {work}", "s", 1, [commit["seconds"]], [5])
    for field, unit, target in [("seconds", "s", 1), ("megabytes", "MB", 100)]:
        found = [one[field] for one in restores]
        yield cost(f"A rank's bookkeeping to restore {work}", unit, 1, found, [target])
    many, few = (report_of(program, "check-in", ranks) for ranks in (1024, 64))
    for field in ("bytes", "descriptors"):
        work = "A rank's check-in among 1,024 simulated ranks, beside 64"
        yield cost(work, field, 1.01, [many[field]], [few[field]])
