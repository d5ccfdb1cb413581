"""A Checkpointer within a framework's loop.

A snapshot is taken just before the next step, when the framework has done all its logging,
evaluating and scheduling for the last one. On its way back to that point after a restart, the
framework draws random numbers and may step a scheduler, so there the small state is put back.
"""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import torch

from dtrain import _metrics
from dtrain._checkpointer import Checkpointer
from dtrain._errors import warn
from dtrain._ranks import place_in_job


class Options(TypedDict, total=False):
    """As for `dtrain.Checkpointer`."""

    folder: str | os.PathLike[str] | None
    every_steps: int | None
    every_seconds: float | None
    keep: int


def check(options: Mapping[str, Any]) -> None:
    """Refuses a bad option at the line that has it, and not once the training starts."""
    Checkpointer({}, **options)


def log(values: Mapping[str, Any], split: str, step: int) -> None:
    """A framework's metrics may also be text or tables, which its own loggers deal with."""
    figures = {
        name: value
        for name, value in values.items()
        if isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1)
    }
    _metrics.log(figures, step=step, split=split)


def steady(loader: Any) -> Any:
    """For an evaluation's loader. With persistent workers it draws their seed once in each process,
    and so once more after a restart. From a generator of its own that does no harm.
    """
    inner = getattr(loader, "base_dataloader", loader)
    if getattr(inner, "persistent_workers", False) and inner.generator is None:
        inner.generator = torch.Generator().manual_seed(torch.initial_seed())
    return loader


class Loop:
    def __init__(self, state: Mapping[str, Any], options: Options) -> None:
        """Restores, which is a collective."""
        self._checkpointer = Checkpointer(state, **options)
        self._checkpointer._load()
        self.restored_step = self._checkpointer.step
        self._has_begun = False
        self._put_back: Callable[[], object] | None = None
        if self.restored_step:
            self._put_back = self._checkpointer._state.bookmark()

    def before_step(self, steps_done: int) -> None:
        """On a stop it saves, and raises SystemExit."""
        checkpointer = self._checkpointer
        if not self._has_begun:
            self._has_begun = True
            if self._put_back:
                self._put_back()
            self._put_back = None
            # The framework may have resumed from a checkpoint of its own.
            checkpointer._step = checkpointer._ended_step = steps_done
            checkpointer._begin_steps()
        elif steps_done > checkpointer.step and not checkpointer.after_step(steps_done):
            checkpointer._exit()

    def finish(self, steps_done: int) -> None:
        if self._has_begun:
            self._checkpointer._end_step(steps_done)
            self._checkpointer.save()
        self._checkpointer.close()

    def abandon(self) -> None:
        self._checkpointer._close(is_done=False)


def warn_if_overruled(loop: Loop, own_step: int, source: str) -> None:
    """The framework had loaded a checkpoint of its own, of that step, before ours was restored."""
    if loop.restored_step and own_step not in (0, loop.restored_step) and place_in_job()[0] == 0:
        warn(
            f"the training goes on after dtrain's step {loop.restored_step}, and not after step "
            f"{own_step} of {source}; to go back to that one, use a new run directory"
        )
