"""Follows a run's files of metrics, whose ends are cut and rewritten when steps are repeated."""

from __future__ import annotations

import collections
import contextlib
import glob
import json
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

NOT_FIGURES = ("time", "split", "step", "logged_at", "epoch", "attempt")
BYTES_AT_ONCE = 1 << 18


class Point(NamedTuple):
    step: int
    name: str
    value: float
    time: float


def points_in(line: bytes, prefix: str) -> Iterator[Point]:
    """A damaged line has none, as for every other reader of a run."""
    try:
        fields = json.loads(line)
        step, time = int(fields["step"]), float(fields["time"])
    except (ValueError, KeyError, TypeError):
        return
    prefix += f"{fields['split']}/" if "split" in fields else ""
    for name, value in fields.items():
        if name not in NOT_FIGURES and (value is None or isinstance(value, (int, float))):
            yield Point(step, prefix + name, math.nan if value is None else value, time)


class Follower:
    def __init__(self, path: str, prefix: str) -> None:
        self._path, self._prefix = path, prefix
        # The last line of each recent read, and where it began. Each has its time, so if one is
        # still there, the file has not been cut before it.
        self._marks: collections.deque[tuple[int, bytes]] = collections.deque(maxlen=256)

    def read(self) -> list[Point] | None:
        """Some of the lines that are new or changed, or None if there are none."""
        try:
            file = open(self._path, "rb")  # noqa: SIM115
        except FileNotFoundError:
            return None
        with file:
            while self._marks:
                position, line = self._marks[-1]
                file.seek(position)
                if file.read(len(line)) == line:
                    break
                self._marks.pop()
                file.seek(0)
            start = file.tell()
            lines = file.readlines(BYTES_AT_ONCE)
        if lines and not lines[-1].endswith(b"\n"):
            lines.pop()
        if not lines:
            return None
        self._marks.append((start + sum(map(len, lines[:-1])), lines[-1]))
        return [point for line in lines for point in points_in(line, self._prefix)]


def _metrics_in(folder: str) -> str:
    """The first name is used only if the user has a file of the second."""
    other = os.path.join(folder, "metrics.dtrain.jsonl")
    return other if os.path.exists(other) else os.path.join(folder, "metrics.jsonl")


class Metrics:
    def __init__(self, run_dir: str) -> None:
        self._run_dir = run_dir
        self._followers: dict[str, Follower] = {}

    def _further_folders(self) -> Iterator[str]:
        """Those of the trainings after the run's first."""
        with contextlib.suppress(OSError, ValueError, KeyError):
            with open(os.path.join(self._run_dir, "trainings.jsonl"), "rb") as lines:
                listed = [json.loads(line)["metrics"] for line in lines]
            yield from (os.path.join(self._run_dir, one) for one in listed if one != ".")

    def batches(self) -> Iterator[list[Point]]:
        """All that has been written since the last call. A point may come more than once."""
        folds = sorted(glob.glob(os.path.join(glob.escape(self._run_dir), "fold-*")))
        folders = {one: os.path.basename(one) + "/" for one in [*folds, *self._further_folders()]}
        folders[self._run_dir] = ""
        prefixes = {_metrics_in(folder): prefix for folder, prefix in folders.items()}
        prefixes[os.path.join(self._run_dir, "throughput.jsonl")] = ""
        for path, prefix in prefixes.items():
            follower = self._followers.setdefault(path, Follower(path, prefix))
            while (points := follower.read()) is not None:
                yield points


def beyond(last_steps: dict[str, int], points: list[Point]) -> list[Point]:
    """The points that carry their curves forward, in order. It moves `last_steps` past them.

    No tracker can take a point back, so a step that is repeated keeps its first value.
    """
    fresh = []
    for point in sorted(points, key=lambda point: point.step):
        if point.step > last_steps.get(point.name, -math.inf):
            last_steps[point.name] = point.step
            fresh.append(point)
    return fresh
