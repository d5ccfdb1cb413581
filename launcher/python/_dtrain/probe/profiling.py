"""Runs torch.profiler over a few steps, for `dtrain profile`."""

from __future__ import annotations

import os
from typing import Any

from _dtrain import channel, rank


class Profile:
    def __init__(self, torch: Any, steps: int) -> None:
        self._torch = torch
        self._steps = steps
        self._profiler: Any = None
        self._first_step = 0

    def advance(self, step: int) -> bool:
        """Is called at the end of each step, until it returns False."""
        try:
            if self._profiler is None:
                self._begin(step + 1)
            if step < self._first_step + self._steps - 1:
                return True
            outcome = {"file": self._finish()}
        except Exception as error:
            outcome = {"problem": str(error)}
        if channel.current is not None:
            channel.current.send("Profiled", **outcome)
        return False

    def _begin(self, first_step: int) -> None:
        if self._torch.autograd._profiler_enabled():
            raise RuntimeError("the program is running a profiler of its own")
        kinds = self._torch.profiler.ProfilerActivity
        activities = [kinds.CPU, kinds.CUDA] if self._torch.cuda.is_initialized() else [kinds.CPU]
        self._first_step = first_step
        self._profiler = self._torch.profiler.profile(activities=activities, record_shapes=True)
        self._profiler.start()

    def _finish(self) -> str:
        self._profiler.stop()
        name = f"profile_step_{self._first_step}.json"
        path = os.path.join(rank.log_folder, name)
        self._profiler.export_chrome_trace(path)
        # The profiler only logs a failure to write.
        os.stat(path)
        return name
