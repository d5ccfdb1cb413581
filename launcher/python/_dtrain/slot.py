"""The rank's ProgressSlot (runtime/rank/progress.h), as an array of 64-bit integers."""

from __future__ import annotations

import functools
import mmap
import os

from _dtrain import rank

WORDS = 16
STEP = 1
LAST_SIGN_OF_LIFE = 3
STEP_TIME = 6
FIRST_STEP_BEGAN = 7
LAST_STEP_ENDED = 8
STOP_ORDER = 9
LAST_COLLECTIVE = 11
FIRST_STEP = 12
STEPS_TO_PROFILE = 13
HAS_CHECKPOINTER = 14


@functools.cache
def own() -> memoryview:
    index, path = rank.launch_variables["DTRAIN_PROGRESS"].split(":")
    # In a container with a /proc of its own, the path could be another process's file.
    if not os.readlink(path).startswith("/memfd:dtrain-progress"):
        raise FileNotFoundError(path)
    with open(path, "r+b") as file:
        words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
    return words[int(index) * WORDS :][:WORDS]
