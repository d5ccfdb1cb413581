"""Loaders that are not tracked, as for evaluation, but carry something from pass to pass.

Persistent workers draw their seed once in each process and keep their generators. A loader may
also have generators of its own. Its place within a pass is not kept.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from dtrain import _private
from dtrain._identity import length_of
from dtrain._ranks import place_in_job
from dtrain.capture import tree
from dtrain.capture.part import Part
from dtrain.capture.pieces import Capture
from dtrain.capture.saved import Saved
from dtrain.data import follower, hooks, places
from dtrain.data.follower import Batches, Follower, Place


class _Loader:
    def __init__(self, key: str, loader: Any, is_lasting: bool) -> None:
        self.follower = Follower(key, loader)
        self.follower.set_reads_ahead(0)
        self.follower.listen(self)
        # One that the program makes during the training may be made anew for each pass.
        self.is_lasting = is_lasting
        self.is_for_evaluation = False
        self.encoder = places.Encoder()
        self.loaded: Place | None = None

    @staticmethod
    def on_iter() -> bool:
        return False

    @staticmethod
    def on_take(_batches: Batches, take: Callable[[], Any]) -> Any:
        return take()

    def place(self) -> Place | None:
        """None if it has nothing that a restart needs, or may be in the middle of a pass."""
        followed, inner = self.follower, self.follower.inner()
        record = followed.record
        if inner is None or record is None or not followed.is_heard_by(self):
            return None
        has_lost_workers = inner.persistent_workers and _private.loader_iterator(inner) is None
        is_over = record.has_ended or record.handed == record.length or followed.batches is None
        if not followed.waiting and (has_lost_workers or not (is_over or self.is_for_evaluation)):
            return None
        record.is_closed = True
        return followed.place(0) if self.is_lasting or record.number > 1 else None

    def load(self, state: dict[str, Any], has_other_ranks: bool) -> None:
        place = places.decode(state, self.follower)
        assert place is not None
        self.loaded, _ = places.refit(place, state, self.follower, has_other_ranks)
        self.follower.load(self.loaded)


class UntrackedLoaders(Part):
    kind = "loaders"
    is_optional = True

    def __init__(self) -> None:
        super().__init__("dtrain/loaders", None)
        self._loaders: dict[str, _Loader] = {}
        self._met: weakref.WeakSet[Any] = weakref.WeakSet()
        self._saved: dict[str, Any] = {}
        self._has_other_ranks = False
        hooks.watch_class(DataLoader)
        hooks.observers.add(self)

    def meet_evaluation(self, loader: Any) -> None:
        """A framework may keep such a loader's last iterator, but will never go on with it."""
        self.meet(loader, is_lasting=True)
        for one in self._loaders.values():
            one.is_for_evaluation |= one.follower.outer() is loader

    def meet(self, loader: Any, is_lasting: bool = False) -> None:
        if loader in self._met:
            return
        self._met.add(loader)
        inner = follower.inner_loader(loader)
        if inner is None or hooks.is_followed(inner) or hasattr(inner, "state_dict"):
            return
        is_persistent = inner.persistent_workers and inner.num_workers
        if not is_persistent and not (is_lasting and follower.inventory_of(inner).has_generators()):
            return
        self._loaders = {
            k: one for k, one in self._loaders.items() if one.follower.outer() is not None
        }
        kinds = (type(one).__name__ for one in (inner.dataset, inner.sampler))
        key = f"{'.'.join(kinds)}.{length_of(inner.dataset)}.{inner.batch_size}"
        while key in self._loaders:
            key += "'"
        adopted = self._loaders[key] = _Loader(key, loader, is_lasting)
        if key in self._saved:
            adopted.load(self._saved.pop(key), self._has_other_ranks)

    def capture(self, capture: Capture) -> dict[str, Any]:
        state = dict(self._saved)
        for key, one in self._loaders.items():
            if (place := one.place()) is not None:
                state[key] = one.encoder.encode(one.follower, place)
        return {"state": capture.encode(self.name, state)}

    def read(self, entry: dict[str, Any], saved: Saved) -> None:
        self._saved = tree.decode(entry["state"], saved.fetch)
        self._has_other_ranks = saved.world_size != place_in_job()[1]
        for key, one in self._loaders.items():
            if key in self._saved and one.follower.outer() is not None:
                one.load(self._saved.pop(key), self._has_other_ranks)

    def compare(self, entry: dict[str, Any], first: dict[str, Any], saved: Saved) -> None:
        """They are meant to differ."""

    def bookmark(self) -> Callable[[], object]:
        return self._arrive

    def _arrive(self) -> None:
        for one in self._loaders.values():
            followed = one.follower
            is_idle = followed.outer() is not None and followed.batches is None
            if one.loaded and is_idle and not followed.waiting:
                followed.load(one.loaded)
