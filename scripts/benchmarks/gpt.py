"""The step of the built-in language model."""

from __future__ import annotations

import functools
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import DTRAIN, ROOT, TORCHRUN, Row, interleave
from benchmarks.training import RUN, THEIR_TUNED, step_time

STEPS = 70


def run(rounds: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        text = Path(name) / "manual.txt"
        text.write_bytes(
            4 * b"".join(page.read_bytes() for page in sorted(ROOT.glob("docs/**/*.md")))
        )
        own = [
            *DTRAIN,
            "--nproc-per-node=2",
            f"--run-dir={RUN}",
            "--max-restarts=1",
            str(ROOT / "configs" / "gpt.yaml"),
            f"data={{path: {text}, test_share: 0.001}}",
            f"train={{max_steps: {STEPS}, log_every: 10}}",
        ]
        script = Path(__file__).with_name("torch_gpt.py")
        peer = [
            *TORCHRUN,
            "--standalone",
            "--nproc-per-node=2",
            str(script),
            str(text),
            RUN,
            str(STEPS),
        ]
        # torch.compile needs the C++ compiler that is beside this Python.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        tuned = {**THEIR_TUNED, "PATH": path, "TORCHINDUCTOR_CACHE_DIR": name}
        sides = [
            functools.partial(step_time, command, tuned) for command in (peer, [*peer, "--compile"])
        ]
        times, eager, compiled = interleave(rounds, lambda: step_time(own), *sides, warm_up=False)
    best = min(eager, compiled, key=statistics.median)
    for way, theirs in (("eager", eager), ("compiled", compiled)):
        target = 1.1 if theirs is best else None
        yield Row(f"C++ `gpt` step, beside tuned DDP, {way}", "ms", target, times, theirs)
