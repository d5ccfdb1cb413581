"""Has a loader's workers report their generators with each batch, and take them back.

Workers may be running before the Checkpointer exists. So all of this reaches them inside the
loader's own messages, which run `_arrive` or `_begin_pass` when a worker unpickles them.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from dtrain import _native, _private
from dtrain.data.inventory import Inventory, States, read_globals

ENDED = "ended"  # Among a worker's states: its part of the stream is used up.


class Made(NamedTuple):
    """A batch or its exception, and the states that have changed since the worker's last one."""

    batch: Any
    worker: int
    changes: States


class Started(NamedTuple):
    """What a persistent worker begins a pass with."""

    worker: int
    states: States


class Message:
    """It turns into the result of a call, in the worker that unpickles it."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def first_task(indices: Any, token: int, states: dict[int, States], reports: bool) -> Message:
    """Any worker may get it. Each takes its `states` once for each `token`."""
    return Message(_arrive, indices, token, states, reports)


def new_pass(token: int, states: dict[int, States]) -> Message:
    """For the message with which a persistent worker begins a pass, and which it sends back."""
    return Message(_begin_pass, token, states)


class _Worker:
    def __init__(self) -> None:
        _native.library.dtrain_outlive_stop_signals()
        self.info: Any = get_worker_info()
        self.token = 0
        self.reports = self.has_ended = False
        self.waiting: States = {}
        self.reported: States = {}
        self._inventories = [Inventory({"dataset": self.info.dataset})]
        for kind in _private.fetchers():
            kind.fetch = functools.partialmethod(_fetch, kind.fetch)

    def meet(self, collate: Any) -> None:
        """Only a fetcher has the function that collates."""
        if len(self._inventories) == 1:
            self._inventories.append(Inventory({"collate": collate}))

    def survey(self) -> None:
        for inventory in self._inventories:
            inventory.survey()

    def read(self) -> States:
        own = (pair for one in self._inventories for pair in one.read_own().items())
        return {**dict(own), **read_globals()}

    def write(self, states: States) -> None:
        for inventory in self._inventories:
            inventory.write(states)


_worker = functools.cache(_Worker)


def _arrive(indices: Any, token: int, states: dict[int, States], reports: bool) -> Any:
    worker = _worker()
    if worker.token != token:
        worker.token, worker.reports, worker.reported = token, reports, {}
        worker.waiting = {**worker.waiting, **states.get(worker.info.id, {})}
        worker.has_ended = ENDED in states.get(worker.info.id, {})
    return indices


def _begin_pass(token: int, states: dict[int, States]) -> Started:
    worker = _worker()
    given = {**worker.waiting, **(states.get(worker.info.id, {}) if worker.token != token else {})}
    worker.write(given)
    worker.waiting = {path: one for path, one in given.items() if path.startswith("collate")}
    return Started(worker.info.id, {**worker.read(), **worker.waiting})


def _fetch(fetcher: Any, fetch: Any, indices: Any) -> Any:
    worker = _worker()
    # A dataset may have a loader of its own inside.
    if fetcher.dataset is not worker.info.dataset:
        return fetch(fetcher, indices)
    worker.meet(fetcher.collate_fn)
    if worker.waiting:
        worker.write(worker.waiting)
        worker.waiting = {}
    if worker.has_ended:
        fetcher.ended = True
    try:
        batch = fetch(fetcher, indices)
    except StopIteration:
        raise
    except Exception:
        if not worker.reports:
            raise
        batch = _private.exception_wrapper()(where=f"in DataLoader worker process {worker.info.id}")
    if not worker.reported:
        worker.survey()
    if not worker.reports:
        worker.reported = {"": b""}
        return batch
    before, worker.reported = worker.reported, worker.read()
    changes = {path: one for path, one in worker.reported.items() if before.get(path) != one}
    return Made(batch, worker.info.id, changes)
