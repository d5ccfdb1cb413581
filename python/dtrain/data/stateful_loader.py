"""torchdata's StatefulDataLoader, which knows its place but not what its dataset draws."""

from __future__ import annotations

import collections
import copy
import weakref
from typing import Any

from dtrain import _private
from dtrain.data import batch_seeds
from dtrain.data.sampler_chain import SamplerChain


class StatefulLoader:
    def __init__(self, loader: Any, reads_ahead: int) -> None:
        # The loader refers to this object, and a cycle would keep its workers alive.
        self._loader: Any = weakref.proxy(loader)
        self._samplers = SamplerChain(loader)
        self.passes = 0
        self._epochs = self._samplers.epochs()  # As they were when this pass began.
        self.base_seed: int | None = None
        self.is_resuming = False
        # Its state before each of the last batches, for a framework that fetches them early.
        self.earlier: collections.deque[Any] = collections.deque(maxlen=reads_ahead)
        self._stale: Any = None
        if _private.iterates_for_state(loader):
            _private.loader_iterator.set(loader, None)
            _private.iterates_for_state.set(loader, False)
        _private.make_iterator.set(loader, self._make_iterator)

    @property
    def has_begun(self) -> bool:
        return _private.loader_iterator(self._loader) is not None

    def begin_pass(self) -> None:
        self.passes += 1
        self._epochs = self._samplers.epochs()

    def _make_iterator(self) -> Any:
        loader = self._loader
        state, loader.next_iter_state = loader.next_iter_state, None
        if state is None:
            self.begin_pass()
        if loader.num_workers:
            loader.check_worker_number_rationality()
        return (_WithWorkers if loader.num_workers else _WithoutWorkers)(loader, state, self)

    def state(self, unused: int) -> dict[str, Any]:
        # Asking a loader that has not begun would begin it, and draw a random number.
        place = self._loader.state_dict() if self.has_begun else {}
        if unused and self.earlier:
            place = self.earlier[-min(unused, len(self.earlier))]
        return {
            "loader": place,
            "passes": self.passes,
            "epochs": self._epochs,
            "base_seed": self.base_seed,
        }

    def load(self, state: dict[str, Any], _saved_length: int | None) -> None:
        self._stale = self._stale or _private.loader_iterator(self._loader)
        self._loader.load_state_dict(state["loader"])
        self.passes, self.base_seed = state["passes"], state["base_seed"]
        # A DistributedSampler has no state, and the program has yet to call its set_epoch.
        self._epochs = state["epochs"]
        self._samplers.set_epochs(self._epochs)
        self.is_resuming = bool(state["loader"])

    def begin(self) -> None:
        stale, self._stale = self._stale, None
        if not self.is_resuming:
            return
        # This makes the iterator now, before the random generators are restored.
        self._loader.state_dict()
        if stale is not None:
            _private.shut_down_workers.get(stale, lambda: None)()
            _private.next_data.set(stale, _private.loader_iterator(self._loader).__next__)


_Base: Any
_SingleProcess: Any
_MultiProcessing: Any
_Base, _SingleProcess, _MultiProcessing = _private.stateful_iterators()


class _Followed(_Base):
    def __init__(self, loader: Any, state: Any, follower: StatefulLoader) -> None:
        self._follower = follower
        self._seeds_batches = bool(loader.num_workers or follower.earlier.maxlen)
        super().__init__(loader, state)

    def _reset(self, loader: Any, first_iter: bool = False, **options: Any) -> None:
        if not first_iter:
            self._follower.begin_pass()
        super()._reset(loader, first_iter, **options)

    def _next_index(self) -> Any:
        indices, follower = super()._next_index(), self._follower
        if not self._seeds_batches:
            return indices
        if follower.base_seed is None:
            follower.base_seed = self._base_seed
        number = self._sampler_iter_yielded
        return batch_seeds.seeded(indices, follower.base_seed or 0, follower.passes, number)

    def __next__(self) -> Any:
        earlier = self._follower.earlier
        before = copy.deepcopy(self.state_dict()) if earlier.maxlen else None
        batch = super().__next__()
        earlier.append(before)
        return batch


class _WithWorkers(_Followed, _MultiProcessing):
    pass


class _WithoutWorkers(_Followed, _SingleProcess):
    @property
    def _dataset_fetcher(self) -> Any:
        return self._fetcher

    @_dataset_fetcher.setter
    def _dataset_fetcher(self, fetcher: Any) -> None:
        self._fetcher = batch_seeds.SeedingFetcher(fetcher) if self._seeds_batches else fetcher
