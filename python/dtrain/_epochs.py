"""Finds the steps within a loop over epochs, and the places from which a restart could go on.

Such a place is where the first tracked loader has just given its `for` a batch after an update, or
between two epochs. So the code that ends an epoch is never skipped.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

from dtrain._errors import CheckpointError
from dtrain._position import Position
from dtrain._training import Place, Training
from dtrain.data.follower import Batches
from dtrain.data.own_loader import OwnLoader


class Epochs:
    def __init__(self, training: Training, position: Position, loaders: list[OwnLoader]) -> None:
        self._training, self._position, self._loaders = training, position, loaders
        self._leading = loaders[0] if loaders else None
        self._batches = 0  # They stand for steps where no optimizer is tracked.
        self._first: Callable[[], Batches | None] | None = None  # The epoch's first pass.
        # The step that had been reached when each pass began.
        self._before: weakref.WeakKeyDictionary[Batches, int] = weakref.WeakKeyDictionary()
        self._abandoned_at: int | None = None
        self._has_explained = False
        self.is_save_owed = False
        for loader in loaders:
            loader.shifts_epochs = False
        if position.epoch is None:
            self._find_epoch()

    def _find_epoch(self) -> None:
        """The run may have had another kind of loop until now."""
        position, leading = self._position, self._leading
        position.epoch, position.loader = 0, None
        if self._training.step == 0:
            return
        record = leading and leading.follower and leading.follower.record
        if leading is None or not record:
            raise CheckpointError(
                "the checkpoint is from a loop without epochs(), and has no loader to tell its "
                "epoch; finish that run with the loop that it had"
            )
        place = leading.position()
        is_open = place is not None and place[0] != place[1]
        position.epoch, position.loader = record.number - is_open, leading.name if is_open else None
        if not is_open:
            leading.close_pass()

    @property
    def progress(self) -> float:
        return (self._position.epoch or 0) + (self._position.loader is not None) / 2

    @property
    def steps_under_way(self) -> int:
        updates = self._training.state.updates
        return updates.count if updates.are_visible else self._batches

    def begin(self) -> None:
        """A collective. Ranks without a loader would check in at other places than the rest."""
        if self._training.call("any", condition=not self._loaders):
            self._leading = None
        if self._leading is None:
            self._training.state.updates.before_update = self._before_update
        else:
            self._leading.before_batch = self._before_batch
            self._leading.after_batch = self._after_batch

    def end(self) -> None:
        if self._leading is not None:
            self._leading.before_batch = self._leading.after_batch = None

    def begin_epoch(self) -> None:
        training, position = self._training, self._position
        self._first = None
        if position.loader is None:
            training.settle()
            position.random = training.state.random.state()
            return
        training.set_bookmark()
        # What the top of the epoch draws is to be the same as before.
        if position.random is not None:
            training.state.random.put(position.random)

    def _before_update(self, earlier: int) -> None:
        if earlier:
            self._end_steps(Place.BAD)

    def _before_batch(self, batches: Batches, is_loop: bool) -> None:
        if batches.taken or not is_loop:
            return
        self._first = self._first or weakref.ref(batches)
        if self._training.arrive():
            self._training.settle()
            self._batches = 0
            self._training.state.updates.end_step()
        for loader in self._loaders[1:]:
            loader.measure_ahead(is_anew=True)

    def _after_batch(self, batches: Batches) -> None:
        assert self._leading is not None
        # One rank alone may take a further pass, as to evaluate, so that must bring no check-in.
        if batches.taken == 1:
            self._before[batches] = self._training.step + self.steps_under_way
        has_stepped = self._training.step + self.steps_under_way > self._before.get(batches, 0)
        if self.steps_under_way and has_stepped and not self._training.is_on_the_way:
            is_good = self._is_good(batches)
            self._position.loader = self._leading.name
            self._leading.in_hand = 1
            try:
                self._end_steps(Place.GOOD if is_good else Place.BAD)
            finally:
                self._leading.in_hand = 0
        self._batches += 1

    def _is_good(self, batches: Batches) -> bool:
        assert self._leading is not None
        habits = self._leading.habits
        if habits.loop is not None and not habits.is_limited and habits.takes_one:
            return self._first is not None and self._first() is batches and habits.is_in_loop()
        if not self._has_explained:
            self._has_explained = True
            self._training.say(
                f"the loop counts or holds the batches of '{self._leading.name}' in a way that a "
                "restart cannot repeat, so the state is saved only between epochs. A `for` over "
                "the tracked loader itself, or its enumerate or tqdm, is saved within them too"
            )
        return False

    def _end_steps(self, place: Place) -> None:
        training = self._training
        step, self._batches = training.step + self.steps_under_way, 0
        must_save, self.is_save_owed = self.is_save_owed, False
        if not training.after_step(step, must_save, place):
            training.exit()

    def count_steps(self) -> None:
        """Ends the steps under way, without a check-in."""
        count, self._batches = self.steps_under_way, 0
        if count:
            self._training.end_step(self._training.step + count)

    def end_epoch(self, is_last: bool) -> None:
        training, position = self._training, self._position
        if training.is_on_the_way:
            raise CheckpointError(
                f"the checkpoint is from within the `for` over '{position.loader}', which this "
                "epoch has not come to"
            )
        if not training.state.updates.are_visible and self._leading is None:
            self._batches = 1
        self.count_steps()
        self._go_to_next_epoch()
        must_save, self.is_save_owed = self.is_save_owed or is_last, False
        place = Place.GOOD if training.state.are_modules_whole else Place.BAD
        if not training.meet(place, must_save):
            training.exit()

    def _go_to_next_epoch(self) -> None:
        position = self._position
        position.epoch, position.loader, position.random = (position.epoch or 0) + 1, None, None
        for loader in self._loaders:
            loader.end_epoch()
        record = self._leading and self._leading.follower and self._leading.follower.record
        self._abandoned_at = record.handed if record else None

    def leave(self) -> None:
        """The program has left its loop with `break`, which may have been in mid-epoch."""
        training, leading = self._training, self._leading
        place = leading and leading.position()
        record = leading and leading.follower and leading.follower.record
        is_within = bool(place and record and place[0] not in (place[1], self._abandoned_at))
        self.count_steps()
        if leading is not None and record and is_within:
            record.is_closed, self._position.loader = False, leading.name
        elif not training.is_on_the_way:
            self._go_to_next_epoch()
