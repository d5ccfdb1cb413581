"""Training jobs of either side, and their logs."""

from __future__ import annotations

import contextlib
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.measure import DTRAIN, ENVIRONMENT, ROOT, TORCHRUN

FASHION = ROOT / "data" / "fashion-mnist"
RECIPE = ROOT / "configs" / "fashion_mnist.yaml"
PEER = Path(__file__).with_name("torch_train.py")
# Without this, torchrun reuses its store and the restarted ranks often hang on stale keys.
THEIR_BEST = {**ENVIRONMENT, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
THEIR_TUNED = {
    **THEIR_BEST,
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}
RUN = "run"  # in the job's own working directory


def json_lines(file: Path) -> list[dict[str, Any]]:
    text = file.read_text() if file.exists() else ""
    return [json.loads(line) for line in text[: text.rfind("\n") + 1].splitlines()]


def ours(model: str, steps: int, *more: str, ranks: int = 2) -> list[str]:
    plain = [
        "optimizer.lr=0.01",
        "schedule={name: constant, warmup_epochs: 0}",
        "eval.every_epochs=1e6",
    ]
    length = f"train={{epochs: null, max_steps: {steps}}}"
    flags = [f"--nproc-per-node={ranks}", f"--run-dir={RUN}"]
    return [*DTRAIN, *flags, str(RECIPE), f"model.name={model}", *plain, length, *more]


def theirs(
    model: str, steps: int, *more: str, data: Path = FASHION, launcher: Sequence[str] = TORCHRUN
) -> list[str]:
    return [
        *launcher,
        "--standalone",
        "--nproc-per-node=2",
        str(PEER),
        model,
        str(data),
        RUN,
        str(steps),
        *more,
    ]


@dataclass(frozen=True)
class Job:
    process: subprocess.Popen[bytes]
    run_dir: Path

    def lines(self, split: str = "train") -> list[dict[str, Any]]:
        return [
            line for line in json_lines(self.run_dir / "metrics.jsonl") if line["split"] == split
        ]

    def wait(self) -> None:
        if self.process.wait() != 0:
            raise RuntimeError(f"{self.process.args!r} ended with {self.process.returncode}")

    def first_step_after(self, moment: float) -> dict[str, Any]:
        while self.process.poll() is None:
            time.sleep(0.2)
            if later := [line for line in self.lines() if line["time"] > moment]:
                return later[0]
        raise RuntimeError(f"{self.process.args!r} ended early")

    def milliseconds_per_step(self) -> float:
        """From the second line of the log, which is after the warm-up, to the last."""
        self.wait()
        _, first, *_, last = self.lines()
        return float(1000 * (last["time"] - first["time"]) / (last["step"] - first["step"]))


@contextlib.contextmanager
def running(command: list[str], environment: Mapping[str, str] = THEIR_BEST) -> Iterator[Job]:
    quiet = subprocess.DEVNULL
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command, cwd=folder, env=environment, stdout=quiet, stderr=quiet
        ) as process,
    ):
        try:
            yield Job(process, Path(folder) / RUN)
        finally:
            process.terminate()


def step_time(command: list[str], environment: Mapping[str, str] = THEIR_BEST) -> float:
    with running(command, environment) as job:
        return job.milliseconds_per_step()
