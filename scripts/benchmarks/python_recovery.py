"""What snapshots cost a Python script, and how much work a kill then loses."""

from __future__ import annotations

import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measure import DTRAIN, ENVIRONMENT, ROOT, TORCHRUN, Kind, Row, interleave
from benchmarks.restart import await_standbys
from benchmarks.training import THEIR_BEST, json_lines

SCRIPT = str(Path(__file__).with_name("saving_steps.py"))
FRAMEWORKS = ROOT / ".cache" / "frameworks" / "bin"
TWO_RANKS = ["--nproc-per-node=2", "--max-restarts=1"]
DICE = random.Random(1)

Report = dict[str, Any]


class Loss(NamedTuple):
    milliseconds: float
    steps: int


@contextlib.contextmanager
def running(command: list[str], variables: Mapping[str, str]) -> Iterator[Path]:
    quiet = subprocess.DEVNULL
    with tempfile.TemporaryDirectory() as folder:
        options = {**variables, "TMPDIR": folder, "OMP_NUM_THREADS": "1"}
        with subprocess.Popen(command, cwd=folder, env=options, stdout=quiet, stderr=quiet) as job:
            try:
                yield Path(folder)
            finally:
                job.terminate()


def await_report(
    folder: Path, is_wanted: Callable[[Report], object], patience: int = 180
) -> Report:
    """It reads only what is new, since the ranks need the cores."""
    deadline = time.monotonic() + patience
    path, seen = folder / "reports.jsonl", 0
    while time.monotonic() < deadline:
        time.sleep(0.5)
        if path.exists():
            with path.open("rb") as file:
                file.seek(seen)
                lines = file.read().split(b"\n")[:-1]
            seen += sum(len(line) + 1 for line in lines)
            for report in filter(is_wanted, map(json.loads, lines)):
                return dict(report)
    raise TimeoutError(f"the job in {folder} has stopped making steps")


def measure(way: str, size: str, field: str, *more: str) -> Report:
    with running([*DTRAIN, "--nproc-per-node=2", SCRIPT, way, size, *more], ENVIRONMENT) as folder:
        return await_report(folder, lambda report: field in report)


def kill_and_wait(folder: Path, span: float, is_one_process: bool = False) -> Loss:
    """The loss is how much later than without the kill the first new step ends."""
    settled = time.monotonic()
    time.sleep(4 + DICE.uniform(0, span))
    killed = time.monotonic()
    os.kill(int((folder / "pid1").read_text()), signal.SIGKILL)
    time.sleep(3)
    reports = json_lines(folder / "reports.jsonl")
    old = [r for r in reports if r["pid"] == reports[0]["pid"]]
    old = [r for r in old if r["time"] < killed or not is_one_process]
    ends = [r for r in old if "ended" in r and r["time"] > settled]
    step_time = statistics.median(b["time"] - a["time"] for a, b in zip(ends, ends[1:]))
    # Under torchft a step may still end just after the kill, so the first lone one counts.
    new = await_report(
        folder,
        lambda r: r.get("ended", 0) > ends[-1]["ended"] and r.get("replicas", 1) == 1,
        patience=2 if is_one_process else 60,
    )
    expected = ends[-1]["time"] + (new["ended"] - ends[-1]["ended"]) * step_time
    again = await_report(
        folder, lambda r: "began" in r and r["time"] > killed and r not in old[-2:]
    )
    begun = max(r.get("began", 0) for r in old)
    return Loss(1000 * (new["time"] - expected), begun + 1 - again["began"])


def lose_with_dtrain(size: str) -> Loss:
    with running([*DTRAIN, *TWO_RANKS, SCRIPT, "dtrain", size], ENVIRONMENT) as folder:
        await_report(folder, lambda report: "ended" in report)
        await_standbys(str(folder))
        return kill_and_wait(folder, span=1)


def lose_with_dcp(every_steps: int, span: float, flags: list[str]) -> Loss:
    script = [SCRIPT, "dcp", "transformer", f"--steps={every_steps}", *flags]
    with running([*TORCHRUN, "--standalone", *TWO_RANKS, *script], THEIR_BEST) as folder:
        await_report(folder, lambda report: report.get("ended", 0) > every_steps)
        return kill_and_wait(folder, span)


def lose_with_torchft(timeout_ms: int) -> Loss:
    # torchft listens on every address and calls the host by name, so it gets a network of its own.
    script = f"""ip link set lo up; hostname localhost
        "$0/torchft_lighthouse" --min_replicas 1 --join_timeout_ms 100 --quorum_tick_ms 10 \\
            --heartbeat_timeout_ms {timeout_ms} &
        for rank in 0 1; do
            RANK=$rank "$0/python" "$1" torchft tiny --lighthouse http://localhost:29510 \\
                --heartbeat {timeout_ms / 3000} &
        done
        trap 'kill -KILL $(jobs -p)' TERM; wait"""
    command = ["unshare", "-rnu", "bash", "-c", script, str(FRAMEWORKS), SCRIPT]
    # Its survivor often fails an assertion in its DDP hook, and such a try is not held against it.
    for _ in range(20):
        with running(command, ENVIRONMENT) as folder, contextlib.suppress(TimeoutError):
            await_report(folder, lambda report: report.get("replicas") == 2, patience=40)
            return kill_and_wait(folder, span=1, is_one_process=True)
        print(f"torchft with {timeout_ms} ms did not go on, and gets another try", file=sys.stderr)
    raise TimeoutError("torchft does not recover")


def share_rows(work: str, runs: list[Report]) -> Iterator[Row]:
    whole, comparing = ([1000 * run[field] for run in runs] for field in ("seconds", "comparing"))
    saving = [1000 * (run["saving"] - run["comparing"]) for run in runs]
    for part, target, times in [("snapshots", 0.02, saving), ("fingerprints", 0.01, comparing)]:
        row = f"Time in {part}, beside all the time, {work}"
        yield Row(row, "ms", target, times, whole, kind=Kind.COST)


def run(rounds: int) -> Iterator[Row]:
    stalls = [measure("stalls", "transformer", "dtrain") for _ in range(rounds)]
    ours, theirs = [one["dtrain"] for one in stalls], [min(one["async_save"]) for one in stalls]
    work = f"Stall of a Python snapshot of {stalls[0]['megabytes']:.0f} MB, beside"
    yield Row(f"{work} `dcp.async_save`", "ms", 3, ours, theirs)
    yield Row(f"{work} `torch.save`", "ms", 12, ours, [one["torch_save"] for one in stalls])
    shares = [measure("share", "transformer", "saving", "--steps=42") for _ in range(rounds)]
    yield from share_rows("Python transformer", shares)

    # The peer is charged only for its stall, and not for the writing that slows its next steps.
    each = statistics.median(one["saving"] / one["steps"] for one in shares)
    step_time = statistics.median(one["seconds"] / one["steps"] for one in shares)
    every_steps = max(int(statistics.median(theirs) / 1000 / each), 1)
    fresh, reused = map(statistics.median, zip(*(one["async_save"] for one in stalls)))
    print(
        f"a step takes {step_time:.2f} s; async_save stalls {fresh:.0f} ms, or {reused:.0f} ms if "
        f"it reuses its buffers, and saves every {every_steps} steps",
        file=sys.stderr,
    )
    flags = ["--reuse-buffers"] * (reused < fresh)
    lost, lost_by_peer = interleave(
        2 * rounds,
        lambda: lose_with_dtrain("transformer"),
        lambda: lose_with_dcp(every_steps, every_steps * step_time, flags),
        warm_up=False,
    )
    most = [float(max(one.steps for one in lost))]
    work = "Most steps begun twice after a kill, beside the one in flight"
    yield Row(work, "steps", 1, most, [1], kind=Kind.COST)
    times = ([one.milliseconds for one in side] for side in (lost, lost_by_peer))
    yield Row("Work lost to a kill, Python transformer, beside `dcp.async_save`", "ms", 4, *times)


def run_torchft(rounds: int) -> Iterator[Row]:
    shares = [measure("share", "tiny", "saving", "--steps=10000") for _ in range(rounds)]
    yield from share_rows("tiny Python model", shares)
    ours, tuned, hasty = interleave(
        2 * rounds,
        lambda: lose_with_dtrain("tiny").milliseconds,
        lambda: lose_with_torchft(300).milliseconds,
        lambda: lose_with_torchft(60).milliseconds,
        warm_up=False,
    )
    work = "Work lost to a kill, tiny Python model, beside torchft with a heartbeat timeout of"
    yield Row(f"{work} 300 ms", "ms", 1, ours, tuned)
    yield Row(f"{work} 60 ms", "ms", None, ours, hasty)
