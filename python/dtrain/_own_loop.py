"""A loop that calls `after_step`, where the end of a pass comes before the end of its epoch."""

from __future__ import annotations

import functools

from dtrain import _identity
from dtrain._frames import weakly
from dtrain._position import Position
from dtrain._training import Place, Training
from dtrain.data.follower import Batches
from dtrain.data.own_loader import OwnLoader


class OwnLoop:
    def __init__(self, training: Training, position: Position, loaders: list[OwnLoader]) -> None:
        self._training, self._position, self._loaders = training, position, loaders
        self._waits_for: OwnLoader | None = None  # All ranks check in at its next pass.
        self._rates: object = None
        self._loop: object = None
        self.offset = 0  # The steps that other ranks took after this one had run out of data.
        for loader in loaders:
            loader.counts_from_step = loader.is_in_step = True
            loader.before_batch = functools.partial(weakly(self._before_batch), loader.name)
            loader.after_batch = functools.partial(weakly(self._after_batch), loader.name)
        position.epoch = None
        if training.step and position.loader in [one.name for one in loaders]:
            # The program may also set a new rate here, and mean it.
            training.set_bookmark(keeps_settings=not position.sets_rates)

    def end(self) -> None:
        for loader in self._loaders:
            loader.before_batch = loader.after_batch = None

    def _read_rates(self) -> object:
        optimizers = self._training.state.optimizers
        return [
            _identity.sample(group.get("lr"))
            for one in optimizers
            for group in one.owner.param_groups
        ]

    def _before_batch(self, name: str, batches: Batches, is_loop: bool) -> None:
        if batches.taken or not is_loop:
            return
        if name != self._position.loader:
            return
        if self._training.arrive():
            self._training.settle()
        elif self._rates is not None:
            self._position.sets_rates = self._rates != self._read_rates()

    def _after_batch(self, name: str, batches: Batches) -> None:
        loader = self._waits_for
        if loader is None or (loader.name, loader.habits.loop, batches.taken) != (
            name,
            self._loop,
            1,
        ):
            return
        self._waits_for, loader.in_hand = None, 1
        try:
            self._training.check_in(
                place=Place.GOOD if self._training.state.is_whole else Place.BAD
            )
        finally:
            loader.in_hand = 0

    def ending(self) -> OwnLoader | None:
        """The loader whose last batch the step has taken."""
        ends = [one for one in self._loaders if one.is_at_end() and not one.habits.is_lazy]
        return ends[0] if ends else None

    def note_save(self) -> None:
        """The program saves by itself, perhaps after the last pass."""
        places = {one.name: one.position() for one in self._loaders}
        place = places.get(self._position.loader or "")
        if place is None or place[0] == place[1]:
            self._position.loader = None

    def after_step(self, step: int, must_save: bool) -> bool:
        training, ending = self._training, self.ending()
        training.settle()
        around = next((one for one in self._loaders if one.habits.encloses_caller()), None)
        self._position.loader = around.name if around else None
        place = Place.GOOD
        if ending is not None:
            place = Place.END_OF_PASS if ending is around else Place.BAD
            self._rates, self._loop = self._read_rates(), ending.habits.loop
        goes_on = training.after_step(step + self.offset, must_save, place)
        self._waits_for = ending if training.checks_in_at_next_pass else None
        return goes_on
