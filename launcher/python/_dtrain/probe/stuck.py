"""Ends a rank that would sit out the shutdown timeout, waiting for a peer that has failed.

Python runs a signal's handler only between two instructions, which such a rank never reaches.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from _dtrain import slot

SECONDS_IN_ONE_CALL = 2
AT_ONCE = 2  # As in StopOrder.


class Watch:
    def __init__(self, has_unfinished_collective: Callable[[], bool]) -> None:
        self._has_unfinished_collective = has_unfinished_collective
        self._place: object = None
        self._since = 0.0

    def look(self) -> None:
        if slot.own()[slot.STOP_ORDER] & 0xFFFFFFFF != AT_ONCE:
            return
        main = threading.main_thread()
        top: Any = sys._current_frames()[main.ident or 0]
        place, now = (id(top), top.f_code, top.f_lasti), time.monotonic()
        if place != self._place:
            self._place, self._since = place, now
        # Another thread may still be writing a checkpoint.
        is_only_thread = all(one.daemon or one is main for one in threading.enumerate())
        if now - self._since > SECONDS_IN_ONE_CALL and is_only_thread and self._waits(top):
            os.kill(os.getpid(), signal.SIGKILL)

    def _waits(self, top: Any) -> bool:
        if top.f_code.co_filename.endswith("torch/distributed/distributed_c10d.py"):
            return True
        handler = getattr(signal.getsignal(signal.SIGTERM), "__code__", None)
        is_in_handler = any(frame.f_code is handler for frame, _ in traceback.walk_stack(top))
        return not is_in_handler and self._has_unfinished_collective()
