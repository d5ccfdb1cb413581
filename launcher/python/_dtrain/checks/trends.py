"""`memory_grows` and `disk_fills`."""

from __future__ import annotations

import _thread
import contextlib
import os
import time
from pathlib import Path

from _dtrain import harmless, rank
from _dtrain.checks import findings

HORIZON_SECONDS = 6 * 3600
SHORTEST_WINDOW_SECONDS = 10
LEAST_GROWTH_BYTES = 128 << 20
PARTS = 5
MOST_POINTS = 200


def steady_rate(points: list[tuple[float, int]]) -> float:
    """Bytes a second, if the later half of the points rises throughout, and else 0.

    Each part counts by its lowest point, so what is freed or pruned again does not.
    """
    begin, end = (points[0][0] + points[-1][0]) / 2, points[-1][0]
    if end - begin < SHORTEST_WINDOW_SECONDS:
        return 0
    width = (end - begin) / PARTS
    starts = (begin + part * width for part in range(PARTS))
    parts = [[used for at, used in points if start < at <= start + width] for start in starts]
    if not all(parts):
        return 0
    lows = [*map(min, parts)]
    growth = lows[-1] - lows[0]
    is_steady = all(after - before > growth / PARTS / 2 for before, after in zip(lows, lows[1:]))
    return growth / (end - begin - width) if is_steady and growth >= LEAST_GROWTH_BYTES else 0


def _number(file: str | Path, label: str = "") -> int:
    return int(f"\n{Path(file).read_text()}".partition(f"\n{label}")[2].split()[0])


def _memory_left() -> int:
    """Of the machine, or of the tightest cgroup around this process."""
    left = [1024 * _number("/proc/meminfo", "MemAvailable:")]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        limit, stat = "memory.max", "anon "
        if controller == "memory":
            limit, stat = "memory.limit_in_bytes", "total_rss "
        for group in (Path(path), *Path(path).parents) if controller in ("", "memory") else ():
            folder = Path("/sys/fs/cgroup", controller, group.relative_to("/"))
            with contextlib.suppress(OSError, ValueError, IndexError):
                shared = _number(folder / "memory.stat", "total_shmem " if controller else "shmem ")
                left.append(
                    _number(folder / limit) - _number(folder / "memory.stat", stat) - shared
                )
    return min(left)


def _memory_used() -> int:
    """By this rank and its loaders' workers."""
    used, own = 0, os.getpid()
    children = []
    with contextlib.suppress(OSError):
        children = Path(f"/proc/{own}/task/{own}/children").read_text().split()
    for pid in (own, *children):
        with contextlib.suppress(OSError, IndexError):
            used += 1024 * _number(f"/proc/{pid}/status", "RssAnon:")
    return used


def _forecast(left: int, rate: float) -> str:
    seconds = max(left, 0) / rate
    soon = f"{seconds / 3600:.1f} hours" if seconds > 5400 else f"{seconds / 60:.0f} minutes"
    when = time.strftime("%H:%M", time.localtime(time.time() + seconds))
    return f"the {left / 2**30:.1f} GiB that are left will be gone in {soon}, at about {when}"


class Trends:
    def __init__(self) -> None:
        self._began = self._next_look = time.monotonic()
        self._memory: list[tuple[float, int]] = []
        self._taken: list[tuple[float, int]] = []  # Of the memory that was left, by anyone.
        self._disk: list[tuple[float, int]] = []
        self._is_asking_disk = rank.launch_variables.get("LOCAL_RANK") != "0"

    def look(self, now: float) -> None:
        if now < self._next_look:
            return
        # Only the later half of the time is judged.
        first = self._began + SHORTEST_WINDOW_SECONDS - 1
        self._next_look = max(first, now + (now - self._began) / 25)
        self._look_at_memory(now)
        if not self._is_asking_disk:
            self._is_asking_disk = True
            # A disk that hangs must not hold up the training.
            _thread.start_new_thread(self._look_at_disk, (now,))

    def _look_at_memory(self, now: float) -> None:
        _add(self._memory, now, _memory_used())
        if not (own := steady_rate(self._memory)):
            self._taken.clear()
            return
        self._taken.append((now, -(left := _memory_left())))
        (first, taken), ranks = self._taken[0], int(rank.launch_variables["LOCAL_WORLD_SIZE"])
        if now == first:
            return
        # The node's other ranks may leak as well.
        rate = min(max((-left - taken) / (now - first), own), own * ranks)
        if left / rate < HORIZON_SECONDS:
            findings.report(
                "memory_grows",
                f"The rank's memory grows by {own * 60 / 2**20:.0f} MiB a minute. At that rate "
                f"{_forecast(left, rate)}. Look for a list or a sum that keeps tensors with their "
                "graphs, and keep loss.item() in place of the loss",
            )

    def _look_at_disk(self, now: float) -> None:
        with harmless:
            folder = rank.launch_variables.get("DTRAIN_RUN_DIR") or os.getcwd()
            disk = os.statvfs(folder)
            left = disk.f_bavail * disk.f_frsize
            _add(self._disk, now, -left)
            if (rate := steady_rate(self._disk)) and left / rate < HORIZON_SECONDS:
                findings.report(
                    "disk_fills",
                    f"The disk of '{folder}' fills by {rate * 60 / 2**20:.0f} MiB a minute. At "
                    f"that rate {_forecast(left, rate)}. Keep fewer checkpoints, or make room",
                )
            self._is_asking_disk = False


def _add(points: list[tuple[float, int]], now: float, value: int) -> None:
    points.append((now, value))
    if len(points) > MOST_POINTS:
        del points[1]
