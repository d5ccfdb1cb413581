"""Reads the collectives that PyTorch has recorded, for Gloo and for NCCL."""

from __future__ import annotations

import math
import os
import pickle
import sys
import time
from typing import Any

from _dtrain import harmless

# The functions that read a recorder, and the back end that they are asked for. From PyTorch 2.15
# on, NCCL's collectives are filed under a name of their own.
DUMPS = (("_dump_fr_trace",), ("_dump_nccl_trace",), ("_dump_fr_trace", "nccl2"))
BUFFER_SIZE, OLD_BUFFER_SIZE = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
LATEST = 48
# Under NCCL a rank may have queued many more behind the one that holds it up.
EARLIEST_UNFINISHED = 8
PUBLIC_NAMES = {
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "all_gather_into_tensor",
    "_reduce_scatter_base": "reduce_scatter_tensor",
}


def switch_on(version: str) -> None:
    """Up to PyTorch 2.10 it is off by default. The program does not see the variable."""
    release = tuple(map(int, version.split(".")[:2]))
    if release <= (2, 10) and not os.environ.keys() & {BUFFER_SIZE, OLD_BUFFER_SIZE}:
        os.putenv(BUFFER_SIZE if release >= (2, 8) else OLD_BUFFER_SIZE, "2000")


def _entries(dump: tuple[str, ...]) -> list[dict[str, Any]]:
    with harmless:
        # The arguments ask for all collectives, finished or not, without their stacks.
        trace = getattr(sys.modules["torch._C._distributed_c10d"], dump[0])(
            True, False, False, *dump[1:]
        )
        return [entry for entry in pickle.loads(trace)["entries"] if not entry["is_p2p"]]
    return []


def _is_done(entry: dict[str, Any]) -> bool:
    return bool(entry["retired"] or entry["state"] == "completed")


def _describe(entry: dict[str, Any]) -> dict[str, Any]:
    name = entry["profiling_name"].partition(":")[2]
    return {
        "number": entry["collective_seq_id"],
        "name": PUBLIC_NAMES.get(name, name),
        "elements": sum(map(math.prod, entry["input_sizes"])),
        "element_type": "".join(entry.get("input_dtypes", [])[:1]),
        "entered_at": entry["time_created_ns"] / 1e9,
        "is_done": _is_done(entry),
    }


class Traffic:
    """Tells whether any collective has been large enough to carry a parameter."""

    def __init__(self) -> None:
        self._since = 0

    def has_moved(self, elements: int) -> bool:
        """Since the first call. It errs towards yes, as where nothing is recorded."""
        self._since = self._since or time.time_ns()
        entries = [one for dump in DUMPS for one in _entries(dump)]
        later = (one for one in entries if one["time_created_ns"] > self._since)
        return not entries or any(_describe(one)["elements"] >= elements for one in later)


class Reader:
    def __init__(self) -> None:
        self._forgotten = dict.fromkeys(DUMPS, -1)

    def forget(self) -> None:
        """Groups that are made after all were destroyed have the old ones' names."""
        for dump in DUMPS:
            self._forgotten[dump] = max((e["record_id"] for e in _entries(dump)), default=-1)

    def read(self, members: dict[str, list[int]]) -> list[dict[str, Any]]:
        by_group: dict[tuple[str, str], list[dict[str, Any]]] = {}
        for dump in DUMPS:
            for entry in _entries(dump):
                if entry["record_id"] > self._forgotten[dump]:
                    backend = entry["profiling_name"].partition(":")[0]
                    by_group.setdefault((entry["process_group"][0], backend), []).append(entry)
        groups = []
        for (name, backend), entries in by_group.items():
            unfinished = [entry for entry in entries[:-LATEST] if not _is_done(entry)]
            calls = map(_describe, unfinished[:EARLIEST_UNFINISHED] + entries[-LATEST:])
            if name in members:
                groups.append(
                    {"name": name, "backend": backend, "members": members[name], "calls": [*calls]}
                )
        return groups
