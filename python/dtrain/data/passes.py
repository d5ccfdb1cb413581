"""One pass over a DataLoader: what its iterator did, and how to make another one do the same."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from dtrain import _private
from dtrain._errors import warn
from dtrain.data import samplers, workers
from dtrain.data.inventory import Inventory, States
from dtrain.data.journal import Journal


@dataclasses.dataclass
class Record:
    """All that a checkpoint has of a pass, but for its journal and torchdata's state."""

    number: int
    origin: States  # As it was when the program asked for the iterator.
    orders: States
    length: int | None
    makes_workers: bool = True  # Persistent ones may be there from an earlier pass.
    checksum: int | None = None  # Of the first indices, to see that the same order comes again.
    given: int = 0  # By the DataLoader itself, with those that raised.
    handed: int = 0  # To the program, by any wrapper around that.
    raised: list[int] = dataclasses.field(default_factory=list)
    has_ended: bool = False
    is_closed: bool = False  # It has ended, or the program has let go of it.
    # It has only the samples after so many, since the rest was trained on with other ranks.
    skipped_samples: int = 0
    counts: list[int] = dataclasses.field(default_factory=list)  # Where each `enumerate` began.


class _Fetch(NamedTuple):
    number: int
    before: States | None
    made: tuple[int, States] | None
    own_state: Any


class Start(NamedTuple):
    """What an iterator needs to begin at a batch, and to make the following ones as they were."""

    number: int
    workers: dict[int, States]
    before: list[States | None]
    own_state: Any  # That of torchdata.


class Pass:
    def __init__(self, name: str, loader: Any, inventory: Inventory, record: Record) -> None:
        self.record, self.journal = record, Journal(name, inventory)
        self._name, self._inventory = name, inventory
        self._chain = samplers.chain_of(loader)
        self._may_draw = samplers.may_draw_later(self._chain)
        self._workers: int = loader.num_workers
        self.is_stream = isinstance(loader.dataset, IterableDataset)
        self.is_made_again = self.is_stream  # A restart cannot skip by indices.
        self.has_own_state = False  # torchdata can put the iterator back.
        self.most_recent = 0  # How many fetches a restart may have to repeat.
        self.keeps_before = False
        self.is_empty = False  # It is there only to start workers.
        self.start = Start(0, {}, [], None)  # For the fetches before those in `_recent`.
        self._recent: collections.deque[_Fetch] = collections.deque()
        self._to_repeat: dict[int, States | None] = {}
        self.restored_workers: dict[int, States] = {}
        self.unreported = 0  # Batches until every worker has reported.
        self._remaining: Iterator[Any] | None = None
        self.token = random.SystemRandom().getrandbits(63)
        self._sent = self._events = 0

    @property
    def can_skip(self) -> bool:
        return self.has_own_state or not self.is_made_again

    def go_back_to(self, start: Start) -> None:
        self.start = start._replace(before=[])
        for worker in _private.ended_workers(start.own_state or {}):
            start.workers.setdefault(worker, {})[workers.ENDED] = b""
        self.restored_workers = {worker: dict(one) for worker, one in start.workers.items()}
        self._to_repeat = dict(enumerate(start.before, start.number))
        self.record.given = start.number * self.can_skip
        if self.record.skipped_samples:
            self._inventory.write(self.journal.first or {}, is_whole=True)
            self._remaining = iter(
                samplers.remaining_batches(self._chain, self.record.skipped_samples)
            )

    def end_replay(self) -> None:
        self._to_repeat = {}
        self.journal.end_replay(self._events)

    def start_at(self, number: int, iterator: Any) -> Start:
        """`iterator` is torchdata's, where that has the state."""
        states = {worker: dict(one) for worker, one in self.start.workers.items()}
        own_state, before = self.start.own_state, []
        for fetch in self._recent:
            if fetch.number >= number:
                before.append(fetch.before)
                continue
            own_state = fetch.own_state
            if fetch.made:
                states.setdefault(fetch.made[0], {}).update(fetch.made[1])
        if self.has_own_state and iterator is not None and number == self.record.given:
            own_state = iterator.state_dict()
        return Start(self.record.given - len(before), states, before, own_state)

    def note_iterator(self, iterator: Any) -> None:
        # Without workers it has asked for no indices yet.
        if self._events == 0 and self.record.given and not self.is_stream:
            self._skip(iterator, _private.next_index(super(_Followed, iterator)))
        if self.has_own_state and self.most_recent:
            self.start = self.start._replace(own_state=copy.deepcopy(iterator.state_dict()))

    def next_index(self, iterator: Any, own: Callable[[], Any]) -> Any:
        if self.is_empty:
            raise StopIteration
        if self.is_stream or not (self.can_skip or self._workers):
            indices = own()
        else:
            if self._events == 0:
                self._skip(iterator, own)
            indices = self._index(own)
        if self._sent >= self._workers:
            return indices
        self._sent += 1
        # A stream's persistent workers have their states before they begin it.
        states = self.start.workers if self.can_skip else {}
        return workers.first_task(indices, self.token, states, self.can_skip)

    def _skip(self, iterator: Any, own: Callable[[], Any]) -> None:
        count = self.record.given
        if self.has_own_state:
            self._events = count
            return
        _private.yielded.set(iterator, count)
        for _ in range(count % self._workers if self._workers else 0):
            next(_private.worker_turns(iterator))
        # The sampler may have become shorter, and the next index then ends the pass.
        with contextlib.suppress(StopIteration):
            for _ in range(count):
                self._index(own)

    def _index(self, own: Callable[[], Any]) -> Any:
        number, record = self._events, self.record
        self._events += 1
        if self._remaining is not None:
            return next(self._remaining)
        indices = self.journal.run(number, own, self._may_draw)
        if number == 0:
            checksum = zlib.crc32(repr(indices).encode())
            if record.checksum not in (None, checksum):
                warn(
                    f"'{self._name}' does not give the batches that it gave before the restart. "
                    "Its sampler's order must follow from its epoch and from its generators"
                )
            record.checksum = checksum
        return indices

    def fetch(self, iterator: Any, own: Callable[[], Any]) -> Any:
        number = self.record.given
        if (before := self._to_repeat.get(number)) is not None:
            self._inventory.write(before, is_whole=True)
        elif self.keeps_before:
            before = self._inventory.read()
        if not self._workers and not self.can_skip:
            self._events = number + 1
            own = functools.partial(self.journal.run, number, own)
        try:
            batch = own()
        except StopIteration:
            raise
        except Exception:
            self._note(iterator, before, None)
            raise
        self._note(iterator, before, batch)
        return batch

    def _note(self, iterator: Any, before: States | None, batch: Any) -> None:
        made = batch[1:] if type(batch) is workers.Made else None
        if self._workers and self.can_skip:
            self.unreported = max(self.unreported - 1, 0) if made else self._workers
        elif self.record.given == 0:
            self._inventory.survey()
        own_state = None
        if self.has_own_state and self.most_recent:
            own_state = _private.count_batch(copy.deepcopy(iterator.state_dict()), self._workers)
        self._recent.append(_Fetch(self.record.given, before, made, own_state))
        self.record.given += 1
        while len(self._recent) > self.most_recent:
            oldest = self._recent.popleft()
            if oldest.made:
                self.start.workers.setdefault(oldest.made[0], {}).update(oldest.made[1])
            if self.has_own_state:
                self.start = self.start._replace(own_state=oldest.own_state)


class _Followed:
    """Goes before one of PyTorch's or torchdata's iterators in the order of base classes."""

    followed_pass: Pass | None = None

    def _next_index(self) -> Any:
        own = super()._next_index  # type: ignore[misc]
        return self.followed_pass.next_index(self, own) if self.followed_pass else own()

    def _next_data(self) -> Any:
        own = super()._next_data  # type: ignore[misc]
        batch = self.followed_pass.fetch(self, own) if self.followed_pass else own()
        if type(batch) is workers.Made:
            batch = batch.batch
            if isinstance(batch, _private.exception_wrapper()):
                batch.reraise()
        return batch

    def _get_data(self) -> Any:
        answer = super()._get_data()  # type: ignore[misc]
        if type(started := getattr(answer[0], "seed", None)) is workers.Started:
            self._shared_seed = None
            if self.followed_pass:
                self.followed_pass.start.workers[started.worker] = started.states
        return answer


@functools.cache
def _followed(kind: type) -> Any:
    return kind if issubclass(kind, _Followed) else type(kind.__name__, (_Followed, kind), {})


def release(loader: Any) -> None:
    """The loader's persistent iterator is about to make a pass that nobody follows."""
    if isinstance(kept := _private.loader_iterator.get(loader), _Followed):
        kept.followed_pass = None


def adopt(iterator: Any, this: Pass) -> None:
    iterator.__class__ = _followed(iterator.__class__)
    iterator.followed_pass = this


def construct(loader: Any, this: Pass, is_stateful: bool) -> Any:
    """As the loader would, but the iterator is followed before it asks for its first indices."""
    kind = _followed(_private.iterator_class(is_stateful, loader.num_workers > 0))
    iterator = kind.__new__(kind)
    iterator.followed_pass = this
    arguments = []
    if is_stateful:
        arguments, loader.next_iter_state = [loader.next_iter_state], None
    if loader.num_workers:
        loader.check_worker_number_rationality()
    iterator.__init__(loader, *arguments)
    return iterator
