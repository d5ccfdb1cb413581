"""A training within a framework's loop.

A snapshot is taken just before the next step, when the framework has done all its logging,
evaluating and scheduling for the last one. What it does on its way back to that point after a
restart, such as drawing random numbers or beginning the epoch again, is undone there.
"""

from __future__ import annotations

import numbers
import os
import re
from collections.abc import Mapping
from typing import Any, TypedDict

import torch

from dtrain import _metrics, _training
from dtrain._errors import CheckpointError, warn
from dtrain._identity import Site
from dtrain._ranks import place_in_job
from dtrain._state import TrackedState
from dtrain.capture.settings import Settings


class Options(TypedDict, total=False):
    """As for `dtrain.Checkpointer`."""

    folder: str | os.PathLike[str] | None
    every_steps: int | None
    every_seconds: float | None
    keep: int
    snapshots: bool
    keep_every: int | None


def log(values: Mapping[str, Any], split: str, step: int) -> None:
    """A framework's metrics may also be text or tables, which its own loggers deal with."""
    figures = {
        name: value
        for name, value in values.items()
        if isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1)
    }
    _metrics.log(figures, step=step, split=split)


def require(framework: str, version: str, oldest: str) -> None:
    def numbers(text: str) -> list[int]:
        return [int(one) for one in re.findall(r"\d+", text)[:2]]

    if numbers(version) < numbers(oldest):
        raise CheckpointError(
            f"dtrain cannot resume {framework} {version} exactly; upgrade to {framework} {oldest} "
            "or newer"
        )


class Attachment:
    """One call of `attach`, which may be followed by several trainings."""

    def __init__(self, options: Options) -> None:
        self._options, self._site = _training.Options(**options), Site.here()
        self._count = 0

    def restore(
        self,
        tracked: Mapping[str, Any],
        own_step: int,
        source: str,
        settings: list[Settings] | None = None,
    ) -> Loop:
        """A collective. The framework is at `own_step`, which it may have loaded from `source`."""
        state = TrackedState(tracked, settings)
        state.is_as_built = own_step == 0
        loop = Loop(_training.Training(state, self._options, self._site.again(self._count)))
        self._count += 1
        if (
            loop.restored_step
            and own_step not in (0, loop.restored_step)
            and place_in_job()[0] == 0
        ):
            warn(
                f"the training goes on after dtrain's step {loop.restored_step}, and not after "
                f"step {own_step} of {source}; to go back to that one, use a new run directory"
            )
        return loop


class Loop:
    def __init__(self, training: _training.Training) -> None:
        self._training, self.state = training, training.state
        self.restored_step = training.restore()
        self._has_begun = False
        if self.restored_step:
            training.set_bookmark()

    @property
    def has_begun(self) -> bool:
        return self._has_begun

    def say(self, message: str) -> None:
        self._training.say(message)

    def arrive(self) -> None:
        """A collective. The framework is back where the snapshot was taken."""
        self._training.arrive()
        self._training.tell_of_loaders()

    def before_step(self, steps_done: int) -> None:
        """On a stop it saves, and raises SystemExit."""
        training = self._training
        if not self._has_begun:
            self._has_begun = True
            self.arrive()
            training.settle()
            # The framework may have resumed from a checkpoint of its own.
            training.begin_steps(steps_done)
        elif steps_done > training.step and not training.after_step(steps_done):
            training.exit()

    def finish(self, steps_done: int) -> None:
        if self._has_begun:
            self._training.end_step(steps_done)
            self._training.finish()
        else:
            self.close()

    def save_result(self) -> None:
        """A collective. The framework may have put averaged or best weights into the model."""
        if self._has_begun and not self._training.stop_signal:
            self._training.call("save_what_is_there")

    def close(self) -> None:
        training = self._training
        if training.is_open and self.restored_step and not self._has_begun:
            training.say(
                f"nothing is left to do: the training in {os.path.relpath(training.folder)!r} has "
                f"ended, after step {self.restored_step}; raise its limit to train on"
            )
        training.close()

    def abandon(self) -> None:
        self._training.leave()
