"""What the benchmarks share: the two launchers, interleaving, and a row of the table."""

from __future__ import annotations

import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
DTRAIN = [str(ROOT / "build" / "bin" / "dtrain"), "launch"]
TORCHRUN = [str(Path(sys.executable).with_name("torchrun")), "--local-addr=127.0.0.1"]
ENVIRONMENT = {**os.environ, "PYTHON_EXEC": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}

Result = TypeVar("Result")


@dataclass(frozen=True)
class Row:
    """A comparison in which less is better."""

    work: str
    unit: str
    target: float | None
    ours: list[float]
    theirs: list[float]

    @property
    def ratio(self) -> float:
        return statistics.median(self.theirs) / statistics.median(self.ours)

    @property
    def meets_target(self) -> bool:
        return self.target is None or self.ratio >= self.target

    def _cell(self, values: list[float]) -> str:
        digits = 2 if min(values) < 10 else 1 if min(values) < 100 else 0
        low, middle, high = (
            f"{v:.{digits}f}" for v in (min(values), statistics.median(values), max(values))
        )
        return f"{middle} {self.unit} ({low}-{high})"

    def __str__(self) -> str:
        verdict = "met" if self.meets_target else "MISSED"
        target = f"{self.target:g}x, {verdict}" if self.target else ""
        cells = [
            self.work,
            self._cell(self.ours),
            self._cell(self.theirs),
            f"{self.ratio:.3g}x",
            target,
        ]
        return f"| {' | '.join(cells)} |"


def interleave(
    rounds: int, *sides: Callable[[], Result], warm_up: bool = True
) -> list[list[Result]]:
    """The sides take turns, so that all meet the same noise. A first round warms the caches."""
    results = [[side() for side in sides] for _ in range(rounds + warm_up)][warm_up:]
    return [list(column) for column in zip(*results)]
