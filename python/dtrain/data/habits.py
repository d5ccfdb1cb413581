"""How a loop of the program's own takes a loader's batches."""

from __future__ import annotations

import threading
from typing import Any

from dtrain import _frames
from dtrain.data import consumer
from dtrain.data.follower import Batches


def _ids_in(value: Any, depth: int = 0) -> set[int]:
    """Of a batch and its tensors."""
    items = list(value.values()) if isinstance(value, dict) else value
    if not isinstance(items, (list, tuple)) or depth == 2:
        return {id(value)} if hasattr(value, "shape") or depth == 0 else set()
    return {id(value)}.union(*(_ids_in(one, depth + 1) for one in items[:8]))


def _where() -> tuple[Any, int]:
    frame = [None, *_frames.consumers()][-1]
    return (None, 0) if frame is None else (frame.f_code, frame.f_lasti)


class Habits:
    def __init__(self) -> None:
        self.loop: tuple[Any, int] | None = None  # The `for` that takes the pass under way.
        self.is_limited = self.is_cycled = self.uses_thread = False
        self.is_lazy = False  # The pass began within the call that asked for a batch.
        # The batches that a generator of the program's holds back. None while that is not known.
        self.held_back: int | None = 0
        self.takes_one = True  # For each item that the loop gets.
        self._thread = threading.get_ident()
        self._began_at: tuple[Any, int] = (None, 0)
        self._pulls: list[int] | None = [0]  # For each of that generator's first yields.
        self._last: Any = None
        self._is_watching = False

    def note_iter(self) -> bool:
        """Returns whether a generator has asked."""
        self._began_at = _where()
        return len(list(_frames.consumers())) > 1

    def is_in_loop(self) -> bool:
        return self.loop is not None and self.loop == _where()

    def encloses_caller(self) -> bool:
        return self.loop is not None and _frames.is_inside(*self.loop)

    def recall(self, batches: Batches | None) -> None:
        """Another pass may have come since that one began."""
        if batches is not None and batches.use is not None:
            self.loop, self.is_lazy, self.is_limited = batches.use

    def look(self, batches: Batches) -> None:
        """The program is asking for a batch."""
        if batches.taken:
            self.recall(batches)
            return
        self.uses_thread |= threading.get_ident() != self._thread
        frames = list(_frames.consumers())
        is_loop = bool(frames) and consumer.is_loop(frames[-1])
        self.loop = _where() if is_loop else None
        self.is_lazy = not is_loop and _where() == self._began_at
        counters, self.is_limited, is_cycled = consumer.wrappers_of(batches, frames)
        self.is_cycled |= is_cycled
        batches.use = self.loop, self.is_lazy, self.is_limited
        place = batches.follower.waiting if batches.source is None else None
        if place is not None and len(place.record.counts) == len(counters):
            for counter, start in zip(counters, place.record.counts):
                consumer.set_count(counter, start + self._first_count(place))
        elif place is not None:
            first = self._first_count(place)
            place.record.counts = [consumer.count_of(one) - first for one in counters]
        elif batches.this is not None:
            batches.this.record.counts = [consumer.count_of(one) for one in counters]

    @staticmethod
    def _first_count(place: Any) -> int:
        used = place.record.handed - place.unused
        return int(used - sum(number < used for number in place.record.raised))

    def count(self, batch: Any) -> None:
        """A generator that fetches ahead takes more for its first yield than for its second."""
        if self._pulls is None:
            return
        self._pulls[-1] += 1
        self._last = batch
        if self._is_watching:
            return
        frames = list(_frames.consumers())
        self._is_watching = len(frames) > 1 and consumer.at_next_yield(frames[-2], self._note_yield)
        if not self._is_watching:
            self._pulls, self._last, self.held_back = None, None, 0

    def _note_yield(self, value: Any) -> None:
        assert self._pulls is not None
        pulls, last, self._last, self._is_watching = self._pulls, self._last, None, False
        if pulls == [1] or _ids_in(last) & _ids_in(value):
            self._pulls, self.held_back = None, 0
        elif len(pulls) == 1:
            self._pulls, self.held_back, self.takes_one = [*pulls, 0], None, False
        else:
            self._pulls, self.held_back = None, max(pulls[0] - pulls[1], 0)
