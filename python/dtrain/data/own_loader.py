"""A tracked loader in a loop of the program's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dtrain import _private
from dtrain._errors import CheckpointError, warn
from dtrain.data.follower import Batches
from dtrain.data.habits import Habits
from dtrain.data.loaders import LoaderPart


class OwnLoader(LoaderPart):
    def __init__(self, name: str, loader: Any) -> None:
        self.habits = Habits()
        self.in_hand = 0  # The loop has a batch, and has yet to train on it.
        self.shifts_epochs = True
        self.is_in_step = False
        self.counts_from_step = False  # The program has asked for the restored step.
        # The first also learns whether a `for` takes the pass.
        self.before_batch: Callable[[Batches, bool], object] | None = None
        self.after_batch: Callable[[Batches], object] | None = None
        self._is_for_generator = False
        self._early: Batches | None = None
        self._foreign: list[tuple[Any, int]] = []
        # What the program calls the pass that was restored, what that was, and the passes since.
        self._shift: tuple[dict[str, int], dict[str, int], int] | None = None
        self._has_named_epoch: Callable[[], bool] | None = None
        super().__init__(name, loader)

    def begin(self) -> None:
        assert self.follower is not None
        position = self.position()
        if position and position[0] == position[1] and not any(self.epochs().values()):
            self._has_named_epoch = self._has_named_epoch or self.follower.inventory.watch_epochs()

    def unused(self) -> int:
        assert self.follower is not None
        record = self.follower.record
        held = self.follower.ahead + (self.habits.held_back or 0)
        return self.in_hand + (0 if record is None or record.has_ended else held)

    @property
    def is_whole(self) -> bool:
        assert self.follower is not None
        record, held = self.follower.record, self.follower.ahead + (self.habits.held_back or 0)
        # Some of the batches that the program holds would be of the pass before.
        is_astride = held > 1 and record is not None and (record.has_ended or record.handed < held)
        return self.habits.held_back is not None and not is_astride and self.follower.is_whole

    def is_at_end(self) -> bool:
        """Whether the last batch has been trained on, and the code that ends the epoch is next."""
        assert self.follower is not None
        position = self.position()
        self.habits.recall(self.follower.batches)
        is_open = position is not None and self.follower.batches is not None
        return is_open and position is not None and position[0] == position[1]

    def on_iter(self) -> bool:
        assert self.follower is not None
        is_generator = self._is_for_generator = self.habits.note_iter()
        inventory = self.follower.inventory
        watch, self._has_named_epoch = self._has_named_epoch, None
        # A generator that names epoch 0 again is to find the end of that epoch.
        self.counts_from_step &= not (watch and watch() and is_generator)
        goes_on = super().on_iter()
        named = self.epochs() if self.follower.waiting or self._shift else {}
        if self.follower.is_unclaimed and self._loaded and self.shifts_epochs:
            goes_on = self._choose_pass(named, goes_on, is_generator)
        elif self._shift is not None:
            first, true, passes = self._shift
            self._shift = first, true, passes + 1
            shifted = [path for path in first if named[path] == first[path] + passes + 1]
            inventory.set_epochs({path: true[path] + passes + 1 for path in shifted})
        return goes_on

    def _choose_pass(self, named: dict[str, int], goes_on: bool, is_generator: bool) -> bool:
        """A restarted program may count its epochs from 0 again, or from the restored step."""
        assert self.follower is not None and self._loaded is not None
        inventory, place = self.follower.inventory, self._loaded
        began, left = inventory.epochs_in(place.record.origin), inventory.epochs_in(place.own)
        set_anew = {path: one for path, one in named.items() if one != left.get(path, one)}
        position = self.position()
        if goes_on and position is not None and position[0] == position[1]:
            # The last batch is used. The program stands either at that pass's end, or at the next.
            names_next = any(one == began.get(path, -2) + 1 for path, one in set_anew.items())
            counts_next = self.counts_from_step and not set_anew and not any(began.values())
            expects_batch = self.is_in_step and not is_generator
            goes_on = not (names_next or counts_next or expects_batch)
        true = {path: began[path] + (not goes_on) for path in set_anew if path in began}
        if not goes_on and place.record.is_closed:
            # The snapshot may have come after the program had named the next epoch.
            true = {path: max(one, left[path]) for path, one in true.items()}
        wrong = {path: named[path] for path in true if named[path] < true[path]}
        self._shift = (wrong, true, 0) if wrong else None
        if wrong and self.after_batch is not None and not is_generator:
            warn(
                f"'{self.name}' goes on in the epoch in which it was saved, not in the one that "
                "set_epoch has named; work out the epoch from the restored step, or use epochs()"
            )
        inventory.set_epochs({path: left[path] if goes_on else true[path] for path in wrong})
        if goes_on:
            inventory.set_epochs(left)
        return goes_on

    def on_take(self, batches: Batches, take: Callable[[], Any]) -> Any:
        assert self.follower is not None
        self.habits.look(batches)
        is_look = not self.has_arrived and self.habits.loop is None and not self._is_for_generator
        # A look at a batch before the steps must get one, though the restored pass has none left.
        if is_look and batches.source is None and self.follower.waiting and self.is_at_end():
            self.follower.begin_pass(batches)
        if self.before_batch is not None:
            self.before_batch(batches, self.habits.loop is not None)
        batch = super().on_take(batches, take)
        self.habits.count(batch)
        if self.after_batch is not None:
            self.after_batch(batches)
        return batch

    def note_restore(self, iterators: list[Any]) -> None:
        """`iterators` are those of any loaders that exist now."""
        assert self.follower is not None
        batches, inner = self.follower.batches, self.follower.inner()
        if batches is not None and batches.taken > batches.taken_in_steps:
            self._early = batches
        self._foreign = [
            (one, _private.yielded(one))
            for one in iterators
            if _private.index_sampler(one) is _private.index_sampler(inner)
            and not hasattr(one, "followed_pass")
        ]

    def measure_ahead(self, is_anew: bool = False) -> None:
        """A step is about to begin, so what the program has taken since the last is for later."""
        assert self.follower is not None
        self.follower.ahead *= not is_anew
        if (batches := self.follower.batches) is not None and not self.habits.held_back:
            self.follower.ahead += batches.taken - batches.taken_in_steps
            batches.taken_in_steps = batches.taken

    def end_epoch(self) -> None:
        assert self.follower is not None
        self.follower.ahead = 0
        self.end_step()

    def check_habits(self, is_fresh: bool) -> None:
        assert self.follower is not None
        early, self._early = self._early, None
        foreign, self._foreign = self._foreign, []
        problem = None
        if self.habits.is_cycled:
            problem = (
                "itertools.cycle keeps its batches, and a restart would lose them; use "
                "itertools.chain.from_iterable(itertools.repeat(loader))"
            )
        elif self.habits.uses_thread:
            problem = "a thread reads it ahead of the steps; leave that to its num_workers"
        elif is_fresh and early is not None and early is self.follower.batches:
            problem = (
                "the loop has a batch from before the restore; call steps(), epochs() or restore() "
                "before you take the first batch"
            )
        elif any(
            _private.yielded(one) != count and not hasattr(one, "followed_pass")
            for one, count in foreign
        ):
            problem = "its iterator is older than the Checkpointer; make the Checkpointer first"
        if problem:
            raise CheckpointError(f"cannot keep the place in '{self.name}': {problem}")
        if self.habits.held_back is not None:
            is_in_hand = self.habits.loop is not None and self.after_batch is not None
            held = self.follower.ahead + self.habits.held_back
            self.follower.set_reads_ahead(held + (is_in_hand or not self.shifts_epochs))
