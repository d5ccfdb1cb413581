"""How long a killed rank keeps an unchanged Python DDP script from training."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import DTRAIN, ENVIRONMENT, ROOT, TORCHRUN, Row, interleave
from benchmarks.training import THEIR_BEST, json_lines

RANKS = 2
SCRIPT = str(Path(__file__).with_name("ddp_steps.py"))
TRAINER = str(ROOT / "tests" / "e2e" / "programs" / "with_transformers.py")
FRAMEWORKS = {
    "PYTHON_EXEC": str(ROOT / ".cache" / "frameworks" / "bin" / "python"),
    "HF_HUB_OFFLINE": "1",
}


def await_standbys(folder: str) -> float:
    """Returns the mebibytes of the largest. The temporary run directory is in `folder`."""
    (events,) = Path(folder).glob("*/events.jsonl")
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        ready = [event for event in json_lines(events) if event["event"] == "standby_ready"]
        sizes = {event["rank"]: float(event["memory_bytes"]) for event in ready}
        if len(sizes) == RANKS:
            return max(sizes.values()) / 2**20
        time.sleep(0.1)
    raise TimeoutError("the job has no standbys")


def milliseconds(launcher: list[str], script: str) -> float:
    variables = THEIR_BEST if launcher[0] == TORCHRUN[0] else ENVIRONMENT
    with tempfile.TemporaryDirectory() as folder:
        reports = Path(folder) / "reports"
        os.mkfifo(reports)
        command = [*launcher, f"--nproc-per-node={RANKS}", "--max-restarts=1", script, str(reports)]
        with (
            subprocess.Popen(
                command,
                env={**variables, **(FRAMEWORKS if script == TRAINER else {}), "TMPDIR": folder},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            ) as job,
            reports.open("r+b", buffering=0) as lines,
        ):
            try:
                pid = int(lines.readline())
                if launcher == DTRAIN:
                    start = time.perf_counter()
                    size = await_standbys(folder)
                    waited = time.perf_counter() - start
                    print(
                        f"{Path(script).name}: standbys of {size:.0f} MiB after {waited:.0f} s",
                        file=sys.stderr,
                    )
                time.sleep(1)
                start = time.perf_counter()
                os.kill(pid, signal.SIGKILL)
                lines.readline()
                return (time.perf_counter() - start) * 1000
            finally:
                job.terminate()


def run(rounds: int) -> Iterator[Row]:
    torchrun = [*TORCHRUN, "--standalone"]
    standby, forked, theirs = interleave(
        rounds,
        lambda: milliseconds(DTRAIN, SCRIPT),
        lambda: milliseconds([*DTRAIN, "--start-method=fork"], SCRIPT),
        lambda: milliseconds(torchrun, SCRIPT),
    )
    yield Row("Kill to next step, Python DDP", "ms", 15, standby, theirs)
    yield Row("Kill to next step, Python DDP with `--start-method fork`", "ms", 10, forked, theirs)
    times = interleave(
        rounds,
        lambda: milliseconds(DTRAIN, TRAINER),
        lambda: milliseconds(torchrun, TRAINER),
    )
    yield Row("Kill to next step, Transformers `Trainer`", "ms", 15, *times)
