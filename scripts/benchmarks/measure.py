"""What the benchmarks share: the two launchers, interleaving, and a row of the table."""

from __future__ import annotations

import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DTRAIN = [str(ROOT / "build" / "bin" / "dtrain"), "launch"]
TORCHRUN = [str(Path(sys.executable).with_name("torchrun")), "--local-addr=127.0.0.1"]
ENVIRONMENT = {**os.environ, "PYTHON_EXEC": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Row:
    """A comparison in which less is better."""

    work: str
    unit: str
    target: float
    ours: list[float]
    theirs: list[float]

    @property
    def ratio(self) -> float:
        return statistics.median(self.theirs) / statistics.median(self.ours)

    @property
    def meets_target(self) -> bool:
        return self.ratio >= self.target

    def _cell(self, values: list[float]) -> str:
        digits = 1 if min(values) < 100 else 0
        low, middle, high = (
            f"{v:.{digits}f}" for v in (min(values), statistics.median(values), max(values))
        )
        return f"{middle} {self.unit} ({low}-{high})"

    def __str__(self) -> str:
        target = f"{self.target:g}x, {'met' if self.meets_target else 'MISSED'}"
        cells = [
            self.work,
            self._cell(self.ours),
            self._cell(self.theirs),
            f"{self.ratio:.3g}x",
            target,
        ]
        return f"| {' | '.join(cells)} |"


def interleave(
    rounds: int, ours: Callable[[], float], theirs: Callable[[], float]
) -> tuple[list[float], list[float]]:
    """Alternates the two, so that both meet the same noise. A first round warms the caches."""
    pairs = [(ours(), theirs()) for _ in range(rounds + 1)][1:]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
