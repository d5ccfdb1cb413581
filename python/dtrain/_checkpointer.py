"""The Checkpointer: a training for a loop of the program's own, and what `save` means in it."""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dtrain import _frames, _metrics
from dtrain._epochs import Epochs
from dtrain._errors import warn
from dtrain._identity import Site, digest
from dtrain._join import Joins
from dtrain._own_loop import OwnLoop
from dtrain._position import Position
from dtrain._state import TrackedState
from dtrain._training import Options, Place, Training
from dtrain.data.own_loader import OwnLoader


class _Place(enum.Enum):
    OWN_LOOP = enum.auto()  # The program calls `after_step`.
    IN_STEP = enum.auto()
    IN_EPOCH = enum.auto()
    CUT_SHORT = enum.auto()  # An exception has ended a step.
    AFTER_LOOP = enum.auto()
    ON_THE_WAY = enum.auto()  # After a loop that had ended before the restored step.


class _Counted(Iterator[int]):
    """Each `for` gets a generator of its own, which so learns at once when that loop is left."""

    def __init__(self, count: Callable[[], Iterator[int]], length: Callable[[], int]) -> None:
        self._count, self._length = count, length
        self._by_hand: Iterator[int] | None = None

    def __iter__(self) -> Iterator[int]:
        return self._by_hand or self._count()

    def __next__(self) -> int:
        self._by_hand = iter(self)
        return next(self._by_hand)

    def __len__(self) -> int:
        return max(self._length(), 0)


class Checkpointer:
    """Saves and restores what it tracks, exactly, and has the ranks agree when to save or stop.

        checkpoints = dtrain.Checkpointer({"model": model, "optimizer": optimizer, "data": loader})
        for epoch in checkpoints.epochs(90):
            for x, y in loader:
                ...

    `state` names modules, optimizers, data loaders, and anything with `state_dict` and
    `load_state_dict`. The random generators of Python, NumPy and PyTorch are always tracked.

    A training goes on from whatever is in the `folder` that it names. Without one it has
    `checkpoints` in the run directory, or else in the working directory, unless that is another
    training's; it then has a folder beside that. A checkpoint is written every `every_steps` steps,
    and when the last is `every_seconds` old; for both, 0 is never. The last `keep` stay.
    Every `keep_every` steps, one is written that stays for good.
    Without `snapshots` it takes no memory: the training waits for each checkpoint, and a restart
    goes back to the last one.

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
        snapshots: bool = True,
        keep_every: int | None = 0,
    ) -> None:
        options = Options(folder, every_steps, every_seconds, keep, snapshots, keep_every)
        tracked = TrackedState(state)
        self._position = Position()
        tracked.add(self._position)
        self._loaders = [one for one in tracked.loaders if isinstance(one, OwnLoader)]
        self._training = Training(tracked, options, Site.here())
        self._place = _Place.OWN_LOOP
        self._epochs: Epochs | None = None
        self._own_loop: OwnLoop | None = None
        self._joins: Joins | None = None
        self._after_join: tuple[str, str] | None = None  # How this rank left its loop, and which.
        self._step_before_join = 0
        self._has_refused = False  # `after_step` has returned False.
        self._handled = 0  # The id of the exception in whose handler the loop runs, if any.
        self._step_under_way = 0
        self._is_save_owed = False
        self._put_back: Callable[[], object] | None = None
        self._said: set[str] = set()

    @property
    def folder(self) -> str:
        """Where the checkpoints are. Without a `folder` it is certain only after the restore."""
        return self._training.folder

    @property
    def step(self) -> int:
        """The step that was restored, or the latest since."""
        if self._place is _Place.IN_EPOCH and self._epochs is not None:
            return self._training.step + self._epochs.steps_under_way
        for loader in self._loaders if self._put_back else ():
            loader.counts_from_step = True
        return self._step_under_way if self._place is _Place.IN_STEP else self._training.step

    @property
    def exit_status(self) -> int:
        """128 plus the signal once the ranks have agreed to stop, and 0 until then."""
        return self._training.stop_signal and 128 + self._training.stop_signal

    def epochs(self, count: int) -> Iterator[int]:
        """Restores at once, and then gives the epochs that remain of 0 to `count` - 1.

        Within each, the first tracked loader goes on where it was, and a step is an update of the
        optimizer. Otherwise it is like `steps`.
        """
        is_first = self._restore_once()
        epochs = self._epochs = Epochs(self._training, self._position, self._loaders)
        place, left_at = self._find_break(count)
        if left_at is None:
            lead, ending = count - epochs.progress, f"ends after {count} epochs"
        else:
            lead, ending = left_at - self._training.step, f"was left after step {left_at}"
        if not self._enter_loop(is_first, lead, ending):
            return iter(())
        end = count if left_at is None else 0
        return _Counted(
            functools.partial(self._count_epochs, epochs, end, place),
            lambda: end - (self._position.epoch or 0),
        )

    def steps(self, count: int) -> Iterator[int]:
        """Restores at once, and then gives the steps that remain of 1 to `count`.

        After the last one it saves and closes. On a stop it saves, and raises SystemExit. A later
        call goes on from the state as it is then.
        """
        training, is_first = self._training, self._restore_once()
        place, left_at = self._find_break(count)
        end = count if left_at is None else left_at
        ending = f"{'ends at' if left_at is None else 'was left after'} step {end}"
        is_restored = is_first or self._place is _Place.ON_THE_WAY
        if not self._enter_loop(is_first, end - training.step, ending):
            return iter(())
        if is_restored and 0 < training.step < end:
            self._put_back = training.state.bookmark_draws()
        return _Counted(functools.partial(self._count_to, end, place), lambda: end - training.step)

    def _restore_once(self) -> bool:
        if self._training.has_restored:
            return False
        self._restore()
        return True

    def _restore(self) -> None:
        if (found := self._training.state.prepare()) is not None:
            self._joins = Joins(found, self._begin_join, self._end_join)
            for loader in self._loaders:
                loader.note_restore(found.iterators)
        self._training.restore()

    def _find_break(self, count: int) -> tuple[str, int | None]:
        """What stands for the caller's loop, and the step after which this launch has left it."""
        site = Site.here()
        place = digest([site.lines, site.round, count])
        return place, self._training.repeats_break(place)

    def _enter_loop(self, is_first: bool, lead: float, ending: str) -> bool:
        """`lead` is how far the loop ends after the state. Returns False if it ended before."""
        training = self._training
        is_replaying = is_first or self._place is _Place.ON_THE_WAY
        if is_replaying and not is_first:
            self._pass_code_between_loops(lead)
        if is_first and lead <= 0 < training.step:
            training.say(
                f"nothing is left to do: this loop {ending}, and "
                f"{os.path.relpath(training.folder)!r} has step {training.step}"
            )
        if is_replaying and lead < 0:
            self._place = _Place.ON_THE_WAY
            _metrics.current.is_held = True
            return False
        self._begin(_Place.AFTER_LOOP)
        return True

    def _pass_code_between_loops(self, lead: float) -> None:
        """That code has run again, though it came before the restored step."""
        self._say_once(
            f"the code between two loops runs again on the way to step {self.step}, and sees that "
            "step's weights. What it logs, or changes in what is tracked, is undone, but a file "
            "that it writes is not. Within one loop over epochs(), what is done is skipped"
        )
        _metrics.current.drop_held()
        if lead >= 0:
            self._restore()

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._training.say(message)

    def _begin(self, place: _Place) -> None:
        self._training.begin_steps(self._training.step)
        self._place, self._is_save_owed = place, False
        self._handled = id(sys.exc_info()[1])
        if self._own_loop is not None:
            self._own_loop.end()
            self._own_loop = None

    def _count_epochs(self, epochs: Epochs, count: int, place: str) -> Iterator[int]:
        training, position, consumer = self._training, self._position, _frames.consumer()
        if not training.is_stepping:
            self._begin(_Place.AFTER_LOOP)
        epochs.begin()
        try:
            while (epoch := position.epoch or 0) < count:
                epochs.begin_epoch()
                self._place = _Place.IN_EPOCH
                try:
                    yield epoch
                except GeneratorExit:
                    if training.is_stepping and self._place is _Place.IN_EPOCH:
                        self._leave_loop(_frames.how_left(consumer), place)
                    raise
                self._end_round()
                epochs.end_epoch(is_last=epoch + 1 == count)
        finally:
            epochs.end()
        self._finish()

    def _count_to(self, count: int, place: str) -> Iterator[int]:
        training, consumer = self._training, _frames.consumer()
        if not training.is_stepping:
            self._begin(_Place.AFTER_LOOP)
        self._position.epoch = self._position.loader = None
        put_back, self._put_back = self._put_back, None
        if put_back is not None:
            put_back()
        training.settle()
        for loader in self._loaders:
            loader.measure_ahead()
            loader.is_in_step = True
        while training.step < count:
            self._place, self._step_under_way = _Place.IN_STEP, training.step + 1
            try:
                yield self._step_under_way
            except GeneratorExit:
                if training.is_stepping and self._place is _Place.IN_STEP:
                    self._leave_loop(_frames.how_left(consumer), place)
                raise
            self._end_round()
            must_save, self._is_save_owed = self._is_save_owed, False
            if not training.after_step(self._step_under_way, must_save):
                training.exit()
        self._finish()

    def _end_round(self) -> None:
        self._place = _Place.AFTER_LOOP
        if not self._training.is_open:
            raise RuntimeError("the Checkpointer was closed within its loop")

    def _finish(self) -> None:
        self._training.settle()
        if self._joins and self._joins.is_open:
            self._after_join = "end", ""
            self._joins.keep(self)
        else:
            self._training.finish()

    def _leave_loop(self, how: str, place: str) -> None:
        training, was_in_epoch = self._training, self._place is _Place.IN_EPOCH
        self._place = _Place.CUT_SHORT if how == "error" else _Place.AFTER_LOOP
        if how == "error":
            training.pause()
            return
        # Python would only print an error from here. A later save meets it again.
        with contextlib.suppress(RuntimeError):
            if was_in_epoch and self._epochs is not None:
                self._is_save_owed |= self._epochs.is_save_owed
                self._epochs.leave()
            elif not training.state.updates.is_missing:
                # A loop that is left before its update ends with the step before.
                training.end_step(self._step_under_way)
        if self._joins and self._joins.is_open:
            self._after_join = how, place
            self._joins.keep(self)
        else:
            self._note_break(how, place)

    def _note_break(self, how: str, place: str) -> None:
        training = self._training
        with contextlib.suppress(RuntimeError):
            training.call("note_break", place=place * (how == "break"), step=training.step)
        if self._is_save_owed:
            training.call("save")
        training.pause()

    def _begin_join(self) -> Callable[[], object] | None:
        if not self._training.is_stepping:
            return None
        if self._place is _Place.IN_EPOCH and self._epochs is not None:
            self._epochs.count_steps()
        self._step_before_join = self._training.step
        return functools.partial(self._training.meet, Place.BAD)

    def _end_join(self) -> None:
        training, (left, self._after_join) = self._training, (self._after_join, None)
        if self._own_loop is not None:
            self._own_loop.offset += training.step - self._step_before_join
        if left is None:
            return
        if training.call("any", condition=left[0] == "end"):
            training.finish()
        else:
            self._note_break(*left)

    def restore(self) -> int:
        """Loads the latest good state, from any number of ranks. Returns its step, or 0 for none.

        Raises CheckpointError on every rank if that state does not fit. No file has then changed.
        """
        self._restore()
        self._begin(_Place.OWN_LOOP)
        self._own_loop = OwnLoop(self._training, self._position, self._loaders)
        return self._training.step

    def after_step(self, step: int) -> bool:
        """Call this after every step, counting from 1, once all that is tracked has been updated.

        It returns False, on every rank and with the state saved, when the job is to stop. A loop
        that goes on regardless gets SystemExit at its next step.
        """
        training = self._training
        if not training.is_open:
            raise RuntimeError("call restore() before after_step()")
        loop = self._own_loop = self._own_loop or OwnLoop(training, self._position, self._loaders)
        if step + loop.offset <= training.step:
            raise ValueError(
                f"step {step} cannot follow step {training.step}; count from restore() + 1"
            )
        self._place = _Place.OWN_LOOP
        must_save, self._is_save_owed = self._is_save_owed, False
        goes_on = loop.after_step(step, must_save)
        was_stopped, self._has_refused = self._has_refused, not goes_on
        if was_stopped and not goes_on:
            training.exit()
        return goes_on

    def save(self) -> None:
        """Saves the state, and waits until it is on the disk. It never counts an unfinished step.

        After the loop it writes what is there now, while a restart still gets the loop's end. In a
        step that has raised, it writes the last snapshot, and needs no other rank.
        """
        training, place, updates = self._training, self._place, self._training.state.updates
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
        elif place is _Place.IN_EPOCH and self._epochs is not None:
            self._epochs.is_save_owed = True
            training.call("save_last_snapshot")
        elif place is _Place.IN_STEP and (updates.is_missing or updates.are_pending()):
            self._is_save_owed = True
            training.call("save_last_snapshot")
        elif place is _Place.IN_STEP:
            training.call("save_within", step=self._step_under_way)
        elif place is _Place.OWN_LOOP and (updates.is_made or self._is_between_epochs()):
            self._is_save_owed = not updates.is_made
            training.call("save_last_snapshot")
            training.call("save_apart")
        else:
            if self._own_loop is not None:
                self._own_loop.note_save()
            training.call("save_what_is_there")
            training.note_own_save()

    def _is_between_epochs(self) -> bool:
        """The code that ends the epoch has yet to run, and a restart from here would skip it."""
        ending = self._own_loop and self._own_loop.ending()
        return ending is not None and not self._training.stop_signal

    def close(self) -> None:
        """Waits for the saves that are under way, and gives the signals back. It saves nothing."""
        is_cut_short = self._place is _Place.CUT_SHORT or sys.exc_info()[1] is not None
        # The program ends here, so the save that was waiting for its epoch's end is due.
        if self._own_loop and self._is_save_owed and self._training.is_open and not is_cut_short:
            self._is_save_owed = False
            self._training.call("save")
        self._training.close(is_finished=not is_cut_short)
