"""The Checkpointer: a training for a loop of the program's own, and what `save` means in it."""

from __future__ import annotations

import contextlib
import enum
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from dtrain import _frames, _metrics
from dtrain._errors import warn
from dtrain._identity import Site, digest
from dtrain._state import TrackedState
from dtrain._training import Options, Training


class _Place(enum.Enum):
    OWN_LOOP = enum.auto()  # The program calls `after_step`.
    IN_STEP = enum.auto()
    CUT_SHORT = enum.auto()  # An exception has ended a step.
    AFTER_LOOP = enum.auto()
    ON_THE_WAY = enum.auto()  # After a loop that had ended before the restored step.


class _Updates:
    """Sees whether the tracked optimizers have made the update of the step under way."""

    def __init__(self, optimizers: list[Any]) -> None:
        self.is_made = False
        self.is_expected = bool(optimizers)
        self._hooks = [one.register_step_post_hook(self._note) for one in optimizers]

    def _note(self, *_: object) -> None:
        # torch.compile traces hooks, and must find nothing here that breaks its graph.
        if not torch.compiler.is_compiling():
            self.is_made = True

    def end_step(self) -> None:
        self.is_expected, self.is_made = self.is_made, False

    @property
    def is_missing(self) -> bool:
        return self.is_expected and not self.is_made

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()


class _Steps(Iterator[int]):
    """Each `for` gets a generator of its own, which so learns at once when that loop is left."""

    def __init__(self, checkpointer: Checkpointer, count: int, place: str) -> None:
        self._checkpointer, self._count, self._place = checkpointer, count, place
        self._by_hand: Iterator[int] | None = None

    def __iter__(self) -> Iterator[int]:
        return self._by_hand or self._checkpointer._count_to(self._count, self._place)

    def __next__(self) -> int:
        self._by_hand = iter(self)
        return next(self._by_hand)

    def __len__(self) -> int:
        return max(self._count - self._checkpointer.step, 0)


class Checkpointer:
    """Saves and restores what it tracks, exactly, and has the ranks agree when to save or stop.

        checkpoints = dtrain.Checkpointer({"model": model, "optimizer": optimizer, "data": loader})
        for step in checkpoints.steps(10_000):
            ...

    `state` names modules, optimizers, data loaders, and anything with `state_dict` and
    `load_state_dict`. The random generators of Python, NumPy and PyTorch are always tracked.

    A training goes on from whatever is in the `folder` that it names. Without one it has
    `checkpoints` in the run directory, or else in the working directory, unless that is another
    training's; it then has a folder beside that. A checkpoint is written every `every_steps` steps,
    and when the last is `every_seconds` old; for both, 0 is never. The last `keep` stay.

    Every rank must call the same methods in the same order. Between `restore` and `close`, SIGTERM,
    SIGINT and SIGHUP mean "save and stop", and SIGUSR1 "save and go on".
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        folder: str | os.PathLike[str] | None = None,
        every_steps: int | None = 0,
        every_seconds: float | None = 60,
        keep: int = 2,
    ) -> None:
        options = Options(folder, every_steps, every_seconds, keep)
        self._training = Training(TrackedState(state), options, Site.here())
        self._place = _Place.OWN_LOOP
        self._updates = _Updates([])
        self._handled = 0  # The id of the exception in whose handler the loop runs, if any.
        self._step_under_way = 0
        self._is_save_owed = False
        self._said: set[str] = set()

    @property
    def folder(self) -> str:
        """Where the checkpoints are. Without a `folder` it is certain only after the restore."""
        return self._training.folder

    @property
    def step(self) -> int:
        """The step that was restored, or the latest since."""
        return self._step_under_way if self._place is _Place.IN_STEP else self._training.step

    @property
    def exit_status(self) -> int:
        """128 plus the signal once the ranks have agreed to stop, and 0 until then."""
        return self._training.stop_signal and 128 + self._training.stop_signal

    def steps(self, count: int) -> Iterator[int]:
        """Restores at once, and then gives the steps that remain of 1 to `count`.

        After the last one it saves and closes. On a stop it saves, and raises SystemExit. A later
        call goes on from the state as it is then.
        """
        training, site = self._training, Site.here()
        place = digest([site.lines, site.round, count])
        is_first = not training.has_restored
        if is_first:
            training.restore()
        left_at = training.repeats_break(place)
        end = count if left_at is None else left_at
        is_replaying = is_first or self._place is _Place.ON_THE_WAY
        if is_replaying and not is_first:
            self._pass_code_between_loops(end)
        if is_first and end <= training.step > 0:
            how = "ends at" if left_at is None else "was left after"
            training.say(
                f"nothing is left to do: this loop {how} step {end}, and "
                f"{os.path.relpath(training.folder)!r} has step {training.step}"
            )
        if is_replaying and end < training.step:
            self._place = _Place.ON_THE_WAY
            _metrics.current.is_held = True
            return iter(())
        self._begin(_Place.AFTER_LOOP)
        return _Steps(self, end, place)

    def _pass_code_between_loops(self, end: int) -> None:
        """That code has run again, though it came before the restored step."""
        self._say_once(
            f"the code between two calls of steps() runs again on the way to step {self.step}, and "
            "sees that step's weights. What it logs, or changes in what is tracked, is undone, but "
            "a file that it writes is not"
        )
        _metrics.current.drop_held()
        if end >= self._training.step:
            self._training.restore()

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._training.say(message)

    def _begin(self, place: _Place) -> None:
        self._training.begin_steps(self._training.step)
        self._place, self._is_save_owed = place, False
        self._handled = id(sys.exc_info()[1])
        self._updates.remove()
        self._updates = _Updates(self._training.state.hookable_optimizers())

    def _count_to(self, count: int, place: str) -> Iterator[int]:
        training, consumer = self._training, _frames.consumer()
        if not training.is_stepping:
            self._begin(_Place.AFTER_LOOP)
        while training.step < count:
            self._place, self._step_under_way = _Place.IN_STEP, training.step + 1
            try:
                yield self._step_under_way
            except GeneratorExit:
                if training.is_stepping and self._place is _Place.IN_STEP:
                    self._leave_loop(_frames.how_left(consumer), place)
                raise
            self._place = _Place.AFTER_LOOP
            self._updates.end_step()
            must_save, self._is_save_owed = self._is_save_owed, False
            if not training.is_open:
                raise RuntimeError("the Checkpointer was closed within its loop")
            if not training.after_step(self._step_under_way, must_save):
                training.exit()
        self._updates.remove()
        training.finish()

    def _leave_loop(self, how: str, place: str) -> None:
        training = self._training
        self._updates.remove()
        self._place = _Place.CUT_SHORT if how == "error" else _Place.AFTER_LOOP
        if how != "error":
            # A loop that is left before its update ends with the step before.
            training.step = self._step_under_way - self._updates.is_missing
            # Python would only print an error from here. A later save meets it again.
            with contextlib.suppress(RuntimeError):
                training.call("note_break", place=place * (how == "break"), step=training.step)
            if self._is_save_owed:
                training.call("save")
        training.pause()

    def restore(self) -> int:
        """Loads the latest good state, from any number of ranks. Returns its step, or 0 for none.

        Raises CheckpointError on every rank if that state does not fit. No file has then changed.
        """
        self._training.restore()
        self._begin(_Place.OWN_LOOP)
        return self._training.step

    def after_step(self, step: int) -> bool:
        """Call this after every step, counting from 1, once all that is tracked has been updated.

        It returns False, on every rank and with the state saved, when the job is to stop. A loop
        that goes on regardless gets SystemExit at its next step.
        """
        training = self._training
        if not training.is_open:
            raise RuntimeError("call restore() before after_step()")
        if step <= training.step:
            raise ValueError(
                f"step {step} cannot follow step {training.step}; count from restore() + 1"
            )
        was_stopped = training.stop_signal != 0
        self._place = _Place.OWN_LOOP
        self._updates.end_step()
        goes_on = training.after_step(step)
        if was_stopped:
            training.exit()
        return goes_on

    def save(self) -> None:
        """Saves the state, and waits until it is on the disk. It never counts an unfinished step.

        After the loop it writes what is there now, while a restart still gets the loop's end. In a
        step that has raised, it writes the last snapshot, and needs no other rank.
        """
        training, place = self._training, self._place
        if not training.has_restored:
            raise RuntimeError("call save() after restore() or steps()")
        is_failing = sys.exc_info()[1] is not None and id(sys.exc_info()[1]) != self._handled
        if place is _Place.ON_THE_WAY:
            return
        if place is _Place.CUT_SHORT or is_failing:
            saved = training.call("save_last_snapshot")
            if place is not _Place.AFTER_LOOP or saved < training.step:
                kept = f"keeps the state after step {saved}" if saved else "has nothing to keep"
                warn(f"an exception has come before the end of a step, so save() {kept}")
        elif place is _Place.IN_STEP and self._updates.is_missing:
            self._is_save_owed = True
            training.call("save_last_snapshot")
        elif place is _Place.IN_STEP:
            training.call("save_within", step=self._step_under_way)
        elif place is _Place.OWN_LOOP and self._updates.is_made:
            training.call("save_last_snapshot")
            training.call("save_apart")
        else:
            training.call("save_what_is_there")

    def close(self) -> None:
        """Waits for the saves that are under way, and gives the signals back. It saves nothing."""
        self._updates.remove()
        is_cut_short = self._place is _Place.CUT_SHORT or sys.exc_info()[1] is not None
        self._training.close(is_finished=not is_cut_short)
