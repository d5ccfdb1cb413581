"""How long a killed rank keeps an unchanged Python DDP script from training."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import DTRAIN, ENVIRONMENT, ROOT, TORCHRUN, Row, interleave
from benchmarks.training import THEIR_BEST

SCRIPT = str(Path(__file__).with_name("ddp_steps.py"))
TRAINER = str(ROOT / "tests" / "e2e" / "programs" / "with_transformers.py")
FRAMEWORKS = {
    "PYTHON_EXEC": str(ROOT / ".cache" / "frameworks" / "bin" / "python"),
    "HF_HUB_OFFLINE": "1",
}


def milliseconds(launcher: list[str], script: str, seconds_of_training: float) -> float:
    variables = THEIR_BEST if launcher[0] == TORCHRUN[0] else ENVIRONMENT
    with tempfile.TemporaryDirectory() as folder:
        reports = Path(folder) / "reports"
        os.mkfifo(reports)
        command = [
            *launcher,
            "--nproc-per-node=2",
            "--max-restarts=1",
            script,
            str(reports),
        ]
        with (
            subprocess.Popen(
                command,
                env={**variables, **(FRAMEWORKS if script == TRAINER else {})},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            ) as job,
            reports.open("r+b", buffering=0) as lines,
        ):
            pid = int(lines.readline())
            time.sleep(seconds_of_training)
            start = time.perf_counter()
            os.kill(pid, signal.SIGKILL)
            lines.readline()
            elapsed = time.perf_counter() - start
            job.terminate()
    return elapsed * 1000


def run(rounds: int) -> Iterator[Row]:
    # The kill comes once a standby has had the time to do its imports beside the training.
    torchrun = [*TORCHRUN, "--standalone"]
    standby, forked, theirs = interleave(
        rounds,
        lambda: milliseconds(DTRAIN, SCRIPT, 10),
        lambda: milliseconds([*DTRAIN, "--start-method=fork"], SCRIPT, 1),
        lambda: milliseconds(torchrun, SCRIPT, 1),
    )
    yield Row("Kill to next step, Python DDP", "ms", 15, standby, theirs)
    yield Row("Kill to next step, Python DDP with `--start-method fork`", "ms", 10, forked, theirs)
    times = interleave(
        rounds,
        lambda: milliseconds(DTRAIN, TRAINER, 20),
        lambda: milliseconds(torchrun, TRAINER, 1),
    )
    yield Row("Kill to next step, Transformers `Trainer`", "ms", 10, *times)
