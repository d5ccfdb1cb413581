"""What the benchmarks share: the two launchers, interleaving, and a row of the table."""

from __future__ import annotations

import enum
import os
import re
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
DTRAIN = [str(ROOT / "build" / "bin" / "dtrain"), "launch"]
TORCHRUN = [str(Path(sys.executable).with_name("torchrun")), "--local-addr=127.0.0.1"]
ENVIRONMENT = {**os.environ, "PYTHON_EXEC": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}

Result = TypeVar("Result")


class Kind(enum.Enum):
    BESIDE_PYTORCH = "how many times better than PyTorch or torchrun"
    BESIDE_OURSELVES = "how many times better than another way of running dtrain"
    COST = "the cost as a multiple of the other figure"
    SCORE = "a count, of which more is better, as a multiple of the other"


@dataclass(frozen=True)
class Row:
    """Two measurements, of which less is better. A cost's target is an upper limit."""

    work: str
    unit: str
    target: float | None
    ours: list[float]
    theirs: list[float]
    kind: Kind = field(default=Kind.BESIDE_PYTORCH, kw_only=True)

    @property
    def ratio(self) -> float:
        ours, theirs = statistics.median(self.ours), statistics.median(self.theirs)
        return ours / theirs if self.kind in (Kind.COST, Kind.SCORE) else theirs / ours

    @property
    def meets_target(self) -> bool:
        if self.target is None:
            return True
        return self.ratio <= self.target if self.kind is Kind.COST else self.ratio >= self.target

    def _cell(self, values: list[float]) -> str:
        if self.kind is Kind.SCORE:
            return f"{values[0]} {self.unit}"
        digits = 2 if min(values) < 10 else 1 if min(values) < 100 else 0
        low, middle, high = (
            f"{v:.{digits}f}" for v in (min(values), statistics.median(values), max(values))
        )
        return f"{middle} {self.unit} ({low}-{high})"

    def __str__(self) -> str:
        verdict = "met" if self.meets_target else "MISSED"
        bound = "at most" if self.kind is Kind.COST else "at least"
        target = f"{bound} {self.target:g}x, {verdict}" if self.target else ""
        cells = [
            self.work,
            self._cell(self.ours),
            self._cell(self.theirs),
            f"{self.ratio:.3g}x",
            target,
        ]
        return f"| {' | '.join(cells)} |"


def peak_mebibytes(pid: int) -> float:
    (kibibytes,) = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) / 1024


def interleave(
    rounds: int, *sides: Callable[[], Result], warm_up: bool = True
) -> list[list[Result]]:
    """The sides take turns, so that all meet the same noise. A first round warms the caches."""
    results = [[side() for side in sides] for _ in range(rounds + warm_up)][warm_up:]
    return [list(column) for column in zip(*results)]
