"""What belongs to the tracked objects, though the program has not named it."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from dtrain import _private
from dtrain.capture.part import is_of_class
from dtrain.capture.settings import unwrapped
from dtrain.capture.values import is_storable


class Found(NamedTuple):
    schedulers: list[Any]
    wrappers: list[Any]
    loaders: list[Any]
    iterators: list[Any]
    joins: list[Any]


def _list_for(kind: type) -> int | None:
    """Which of the lists that were found has the objects of this class."""
    names = {one.__name__ for one in kind.__mro__}
    if "AcceleratedScheduler" not in names and any(name.endswith("Scheduler") for name in names):
        return 0 if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict") else None
    others = ("DistributedDataParallel", "DataLoader", "_BaseDataLoaderIter", "Join")
    return next((at for at, name in enumerate(others, 1) if name in names), None)


def find_all() -> Found:
    """An optimizer does not know its schedulers, so we ask the garbage collector."""
    objects = gc.get_objects()
    lists = {kind: at for kind in {*map(type, objects)} if (at := _list_for(kind)) is not None}
    found = Found([], [], [], [], [])
    for one in [one for one in objects if type(one) in lists]:
        found[lists[type(one)]].append(one)
    # A traceback may hold one whose constructor has failed.
    found.wrappers[:] = [one for one in found.wrappers if hasattr(one, "reducer")]
    found.loaders[:] = [one for one in found.loaders if _private.loader_iterator.get(one, 0) != 0]
    found.iterators[:] = [one for one in found.iterators if _private.yielded.get(one) is not None]
    return found


class Scheduler:
    """What its state has of code, such as another scheduler, is how it was built."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler

    def state_dict(self) -> dict[str, Any]:
        return {k: v for k, v in self.scheduler.state_dict().items() if is_storable(v)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheduler.load_state_dict({**self.scheduler.state_dict(), **state})


def schedulers_of(
    name: str, optimizer: Any, found: list[Any], tracked: list[Any]
) -> dict[str, Any]:
    ours = [one for one in found if unwrapped(getattr(one, "optimizer", None)) is optimizer]
    covered = [unwrapped(one) for one in tracked]
    covered += [inner for one in ours for inner in _private.inner_schedulers.get(one, ())]
    named: dict[str, Any] = {}
    for one in ours:
        if not any(one is other for other in covered):
            key = f"{name}_{type(one).__name__}".replace(".", "_")
            while key in named:
                key += "'"
            named[key] = one
    return named


def inner_optimizers(optimizer: Any) -> Iterator[tuple[str, Any]]:
    """Those with a state of their own, which the outer one's state_dict often leaves out."""
    if is_of_class(optimizer, "ZeroRedundancyOptimizer"):
        return
    for key, value in vars(optimizer).items():
        items = enumerate(value) if isinstance(value, (list, tuple)) else [("", value)]
        for at, one in value.items() if type(value) is dict else items:
            is_other = isinstance(one, torch.optim.Optimizer) and one is not optimizer
            if is_other and one.state is not getattr(optimizer, "state", None):
                yield f"{key}{at}", one
