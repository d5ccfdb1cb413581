"""What saving and restoring cost in time and memory."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import DTRAIN, ENVIRONMENT, ROOT, TORCHRUN, Kind, Row, interleave
from benchmarks.scaling import cost
from benchmarks.training import THEIR_TUNED, ours, running

LOAD = str(ROOT / "build" / "bin" / "checkpoint-load")
PEER = str(Path(__file__).with_name("dcp_save.py"))
RANKS = "--nproc-per-node=4"
MEGABYTES = 240
SAVES = "5"


def load_command(megabytes: int) -> list[str]:
    return [*DTRAIN, RANKS, "--run-dir=run", "--resume", "--no-python", LOAD, str(megabytes), SAVES]


def our_costs(megabytes: int) -> dict[str, float]:
    """Of the rank that paid the most, in a job that saves and a second one that restores."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            json.loads(line)
            for _ in range(2)
            for line in subprocess.check_output(
                load_command(megabytes), cwd=folder, env=ENVIRONMENT
            ).splitlines()
        ]
    return {name: max(rank[name] for rank in ranks) for name in ranks[0]}


def their_stall() -> dict[str, float]:
    command = [*TORCHRUN, "--standalone", RANKS, PEER, str(MEGABYTES), SAVES]
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.run(
            command, cwd=folder, env=THEIR_TUNED, check=True, capture_output=True, text=True
        )
    return {"stall_ms": float(printed.stdout)}


def column(results: list[dict[str, float]], name: str) -> list[float]:
    return [result[name] for result in results]


def seconds_saving_and_training(command: list[str]) -> dict[str, float]:
    with running(command) as job:
        job.wait()
        summary = json.loads((job.run_dir / "summary.json").read_text())
    return {name: summary[f"{name}_seconds"] for name in ("saving", "useful")}


def run_stalls(rounds: int) -> Iterator[Row]:
    large_model = ["model.hidden=[4096, 4096]", "optimizer={name: adam, lr: 1e-4, zero: true}"]
    without_momentum = "optimizer={momentum: 0, nesterov: false}"
    jobs = {
        "`convnet`": ours("convnet", 3 * 469, "--max-restarts=1", "eval.every_epochs=1"),
        "an `mlp` with 240 MB of state": ours(
            "mlp", 300, "--max-restarts=1", *large_model, without_momentum
        ),
    }
    for name, command in jobs.items():
        times = [seconds_saving_and_training(command) for _ in range(rounds)]
        sides = column(times, "saving"), column(times, "useful")
        work = f"Time stalled by snapshots and checkpoints, beside time in steps: {name}"
        yield Row(work, "s", 0.02, *sides, kind=Kind.COST)


def run(rounds: int) -> Iterator[Row]:
    own, peer = interleave(rounds, lambda: our_costs(MEGABYTES), their_stall, warm_up=False)
    work = "Stall of a save of 240 MB on 4 C++ ranks, beside `dcp.async_save`"
    yield Row(work, "ms", 3, column(own, "stall_ms"), column(peer, "stall_ms"))
    for verb, name in (("saving", "save_mb"), ("restoring", "restore_mb")):
        work = f"Private memory that {verb} adds to a rank, beside the state"
        yield Row(work, "MB", 0.2, column(own, name), [MEGABYTES] * rounds, kind=Kind.COST)

    large, small = interleave(
        rounds, lambda: our_costs(1200), lambda: our_costs(120), warm_up=False
    )
    for what, name in (("stall", "stall_ms"), ("saving", "save_ms"), ("restoring", "restore_ms")):
        work = f"1,200 MB of state beside 120 MB: {what}"
        yield Row(work, "ms", 11, column(large, name), column(small, name), kind=Kind.COST)
    peaks = interleave(
        rounds,
        lambda: cost(load_command(1200))[1],
        lambda: cost(load_command(120))[1],
        warm_up=False,
    )
    yield Row("1,200 MB of state beside 120 MB: memory", "MiB", 11, *peaks, kind=Kind.COST)
