"""Follows every DataLoader: how long the training waits for it, and which samples it gives."""

from __future__ import annotations

import collections
import functools
import sys
from time import monotonic
from typing import Any

from _dtrain import TYPE_CHECKING, harmless

if TYPE_CHECKING:
    from collections.abc import Callable

MOST_BATCHES_IN_STEP = 256
INDICES_OF_ORDER = 64


class Pass:
    """One iterator's way through its dataset."""

    def __init__(self) -> None:
        self.asked: dict[int, Any] = {}  # The indices that are under way, by their task's number.
        self.order: list[Any] = []  # The first that it has given.
        self.is_training = False  # An update has come between two of its batches.
        self.first_update = -1
        self.is_judged = False  # Its order has been compared with the last pass's.
        self.runs_ahead = False
        self.held: Any = None


class Batches:
    def __init__(self) -> None:
        self.updates = 0
        self.waited = 0.0  # Seconds, in training passes.
        self.has_loader = False
        self.on_training_batch: Callable[[Any, Pass], None] | None = None
        self._fetched_at = -1  # The updates that had been made when a batch was last asked for.
        self._of_step: collections.deque[Any] = collections.deque(maxlen=MOST_BATCHES_IN_STEP)
        self._source: Pass | None = None

    @property
    def has_begun_next_step(self) -> bool:
        return self._fetched_at == self.updates

    def of_step(self) -> list[list[int]]:
        """The indices of the latest step's batches, as far as they are numbers."""
        with harmless:
            batches = (one if hasattr(one, "__len__") else [one] for one in self._of_step)
            return [[index.__index__() for index in one] for one in batches]
        return []

    def keep_last(self, count: int) -> None:
        """A restore has fetched batches again, of which the program gets only the last few."""
        while len(self._of_step) > count:
            self._of_step.popleft()

    def _hand(self, this: Pass, indices: Any, trains: bool) -> None:
        if not trains or this is not self._source or not self.has_begun_next_step:
            self._of_step.clear()
        self._source = this
        if trains:
            self._fetched_at = self.updates
        if indices is not None:
            self._of_step.append(indices)

    def note(self, iterator: Any, ending: type | None, seconds: float, trains: bool) -> None:
        """`ending` is the type of the exception that came in place of a batch."""
        this = _pass_of(iterator)
        indices = this.asked.pop(getattr(iterator, "_rcvd_idx", 1) - 1, None)
        if ending is not None and ending is not StopIteration:
            self._source = None
            return self._hand(this, indices, trains)
        if this.first_update < 0:
            self.has_loader, this.first_update = True, self.updates
            this.runs_ahead = _is_asked_by_accelerate()
        this.is_training = this.is_training or self.updates > this.first_update
        if this.is_training:
            self.waited += seconds
        if ending is None and len(this.order) < INDICES_OF_ORDER:
            this.order += indices if isinstance(indices, list) else [indices]
        if this.is_training and not this.is_judged and self.on_training_batch is not None:
            self.on_training_batch(iterator, this)
        if this.runs_ahead:
            indices, this.held = this.held, indices
        if indices is not None or ending is None:
            self._hand(this, indices, trains)
        return None


def _pass_of(iterator: Any) -> Pass:
    found: Pass | None = iterator.__dict__.get("_dtrain_pass")
    if found is None:
        found = iterator._dtrain_pass = Pass()
    return found


def _is_asked_by_accelerate() -> bool:
    """Its loaders hand each batch on only when they have the next."""
    frame: Any = sys._getframe()
    while frame is not None and not frame.f_code.co_filename.endswith("accelerate/data_loader.py"):
        frame = frame.f_back
    return frame is not None


seen = Batches()


def install(torch: Any) -> None:
    kind = torch.utils.data.dataloader._BaseDataLoaderIter
    own_next, own_index, own_reset = kind.__next__, kind._next_index, kind._reset
    is_grad_enabled = torch.is_grad_enabled

    @functools.wraps(own_index)
    def next_index(iterator: Any) -> Any:
        indices = own_index(iterator)
        asked = _pass_of(iterator).asked
        asked[getattr(iterator, "_send_idx", 0)] = indices
        # Batches that come out of order are never taken from here.
        if len(asked) > 4 * MOST_BATCHES_IN_STEP:
            del asked[next(iter(asked))]
        return indices

    @functools.wraps(own_reset)
    def reset(iterator: Any, *arguments: Any, **options: Any) -> Any:
        iterator._dtrain_pass = Pass()
        return own_reset(iterator, *arguments, **options)

    @functools.wraps(own_next)
    def next_batch(iterator: Any) -> Any:
        began, ending = monotonic(), None
        try:
            return own_next(iterator)
        except BaseException as error:
            ending = type(error)
            raise
        finally:
            with harmless:
                seen.note(iterator, ending, monotonic() - began, is_grad_enabled())

    kind.__next__, kind._next_index, kind._reset = next_batch, next_index, reset
