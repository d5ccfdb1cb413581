"""Gives PyTorch's DataLoader a state: how its pass began, and how many batches it has given.

A restart begins that pass again from the same random states, and skips as many batches' indices.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from dtrain import _private
from dtrain._errors import warn
from dtrain.capture import generators
from dtrain.data import batch_seeds
from dtrain.data.sampler_chain import SamplerChain


@dataclasses.dataclass
class _Pass:
    number: int
    base_seed: int | None = None
    origin: dict[str, Any] | None = None  # All that decided its order.
    first_indices: int | None = None  # A checksum, which shows whether that order came again.
    given: int = 0
    has_ended: bool = False


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


class PlainLoader:
    def __init__(self, name: str, loader: Any, reads_ahead: int, ends_passes: bool) -> None:
        """With `ends_passes`, a restart after a pass's last batch begins the next pass."""
        # The loader refers to this object, and a cycle would keep its workers alive.
        self._loader: Any = weakref.proxy(loader)
        self._name = name
        self._ends_passes = ends_passes
        self._is_iterable = isinstance(loader.dataset, IterableDataset)
        self.seeds_batches = bool(loader.num_workers or reads_ahead or self._is_iterable)
        self._samplers = SamplerChain(loader)
        self.current = _Pass(0)
        self.is_resuming = False
        self._restored_epochs: list[int | None] = []
        self._last_iterator: Any = lambda: None
        _private.loader_iterator.set(loader, None)
        _private.make_iterator.set(loader, self._make_iterator)

    @property
    def has_begun(self) -> bool:
        return self.current.number > 0

    def state(self, unused: int) -> dict[str, Any]:
        """`unused` of the batches that it has given are still to be trained on."""
        state = {**vars(self.current), "epochs": self._samplers.epochs()}
        if unused and not self.is_resuming:
            state.update(given=max(self.current.given - unused, 0), has_ended=False)
        return state

    def load(self, state: dict[str, Any], saved_length: int | None) -> None:
        state = dict(state)
        self._samplers.set_epochs(state.pop("epochs"))
        self._restored_epochs = self._samplers.epochs()
        self.current = _Pass(**state)
        self.is_resuming = self.has_begun
        length = length_of(self._loader)
        if saved_length and length and saved_length != length:
            self.current.given = self.current.given * length // saved_length
            self.current.first_indices = None
        self.current.has_ended |= self.current.given == length

    def begin(self) -> None:
        """The program may hold an iterator from before the restore, which must now follow it."""
        stale = self._last_iterator()
        if stale is not None and self.is_resuming:
            _private.loader_iterator.set(self._loader, None)
            _private.shut_down_workers.get(stale, lambda: None)()
            _private.next_data.set(stale, self._go_on_lazily().__next__)

    def _go_on_lazily(self) -> Iterator[Any]:
        self._ends_passes, ends_passes = False, self._ends_passes
        iterator = iter(self._loader)
        self._ends_passes = ends_passes
        yield from iterator

    def _make_iterator(self) -> Any:
        loader = self._loader
        # The unbroken run had drawn the workers' seed before the snapshot, if it drew one.
        has_drawn = self.is_resuming
        if self.is_resuming and self.current.has_ended and self._ends_passes:
            self._repeat_to_the_end()
            has_drawn = loader.persistent_workers
        self.begin_pass(keeps_seed=has_drawn)
        generator = loader.generator
        loader.generator = torch.Generator() if has_drawn else generator
        try:
            if loader.num_workers:
                loader.check_worker_number_rationality()
            iterator = (_WithWorkers if loader.num_workers else _WithoutWorkers)(loader, self)
        finally:
            loader.generator = generator
        self._last_iterator = weakref.ref(iterator)
        return iterator

    def _repeat_to_the_end(self) -> None:
        """A sampler's own generator is then as the pass left it."""
        self.is_resuming = False
        if self._samplers.generators() and self.current.origin and not self._is_iterable:
            with self._back_at(self.current.origin):
                collections.deque(_private.index_sampler(self._loader), maxlen=0)

    def begin_pass(self, keeps_seed: bool) -> None:
        if not self.is_resuming:
            last = self.current
            self.current = _Pass(last.number + 1, last.base_seed if keeps_seed else None)
        self.is_resuming = False

    @contextlib.contextmanager
    def _back_at(self, origin: dict[str, Any]) -> Iterator[None]:
        epochs = self._samplers.epochs()
        with generators.undisturbed():
            generators.set_state(origin["random"])
            self._samplers.set_epochs(origin["epochs"])
            for generator, state in zip(self._samplers.generators(), origin["generators"]):
                generator.set_state(state)
            yield
        self._samplers.set_epochs(epochs)

    def _start(self, this: _Pass) -> tuple[list[Any], Iterator[Any]]:
        """Returns the first indices, for which a sampler draws its order, and the others."""
        if this.origin is None:
            states = [one.get_state() for one in self._samplers.generators()]
            this.origin = {
                "random": generators.get_state(),
                "epochs": self._samplers.epochs(),
                "generators": states,
            }
            indices = iter(_private.index_sampler(self._loader))
            return list(itertools.islice(indices, 1)), indices
        is_other_epoch = self._samplers.epochs() not in (
            self._restored_epochs,
            this.origin["epochs"],
        )
        if is_other_epoch and self._ends_passes:
            warn(
                f"'{self._name}' goes on in the epoch in which it was saved, not in the one that "
                "set_epoch has named; work out the epoch from the restored step"
            )
        with self._back_at(this.origin):
            indices = iter(_private.index_sampler(self._loader))
            return list(itertools.islice(indices, 1)), indices

    def indices(self, this: _Pass) -> Iterator[Any]:
        skipped = 0 if self._is_iterable else this.given
        first, others = self._start(this)
        checksum = zlib.crc32(repr(first).encode())
        if this.first_indices not in (None, checksum):
            warn(
                f"'{self._name}' does not give the batches that it gave before the restart. Its "
                "sampler's order must follow from its epoch and from the random generators"
            )
        this.first_indices = checksum
        numbered = itertools.islice(enumerate(itertools.chain(first, others)), skipped, None)
        for number, indices in numbered:
            if self.seeds_batches:
                yield batch_seeds.seeded(indices, this.base_seed or 0, this.number, number)
            else:
                yield indices

    def batches_to_repeat(self, this: _Pass) -> int:
        """An iterable dataset has no indices, so it must give its batches again to skip them."""
        return this.given if self._is_iterable else 0


class _Indices:
    """Stands for the sampler. A loader asks for iterators that it never uses, so this is lazy."""

    def __init__(self, follower: PlainLoader, sampler: Any) -> None:
        self._follower, self._sampler = follower, sampler
        self.this = follower.current

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._follower.indices(self.this)


_Base: Any
_SingleProcess: Any
_MultiProcessing: Any
_Base, _SingleProcess, _MultiProcessing = _private.plain_iterators()


class _Followed(_Base):
    def __init__(self, loader: Any, follower: PlainLoader) -> None:
        self._follower = follower
        self._indices = _Indices(follower, _private.index_sampler(loader))
        self._to_repeat = follower.batches_to_repeat(follower.current)
        super().__init__(loader)

    @property
    def _index_sampler(self) -> _Indices:
        return self._indices

    @_index_sampler.setter
    def _index_sampler(self, _sampler: Any) -> None:
        """PyTorch's constructor sets the loader's own, which `_indices` stands for."""

    @property
    def _base_seed(self) -> int | None:
        return self._indices.this.base_seed

    @_base_seed.setter
    def _base_seed(self, drawn: int) -> None:
        if self._indices.this.base_seed is None:
            self._indices.this.base_seed = drawn

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        if not first_iter:
            self._follower.begin_pass(keeps_seed=True)
            self._indices.this, self._to_repeat = self._follower.current, 0
        super()._reset(loader, first_iter)

    def _next_data(self) -> Any:
        this = self._indices.this
        try:
            while self._to_repeat:
                self._to_repeat -= 1
                super()._next_data()
            batch = super()._next_data()
        except StopIteration:
            this.has_ended = True
            raise
        this.given += 1
        return batch


class _WithWorkers(_Followed, _MultiProcessing):
    pass


class _WithoutWorkers(_Followed, _SingleProcess):
    def __init__(self, loader: Any, follower: PlainLoader) -> None:
        super().__init__(loader, follower)
        if follower.seeds_batches:
            self._dataset_fetcher: Any = batch_seeds.SeedingFetcher(self._dataset_fetcher)
