"""Lets the ranks of a DistributedDataParallel run out of data at different steps.

A rank that has joined matches the others' collectives until they have too. So a thread answers
their check-ins meanwhile, and nothing is saved. At the end all agree on the last step.
"""

from __future__ import annotations

import concurrent.futures
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.distributed.algorithms.join import Join, JoinHook

from dtrain import _private
from dtrain._frames import weakly
from dtrain.capture.reach import Found

_members: weakref.WeakSet[Joins] = weakref.WeakSet()
_answering: list[tuple[Joins, concurrent.futures.Future[Any]]] = []
_ended: list[Any] = []  # The settings that the last context left in its modules.
_under_way: list[Any] = []
_kept: list[object] = []


def _leave() -> None:
    if _answering:
        return
    for member in [*_members]:
        if (answer := member.on_leave()) is not None:
            thread = concurrent.futures.ThreadPoolExecutor(1, "dtrain-join")
            _answering.append((member, thread.submit(answer)))
            thread.shutdown(wait=False)


def _end() -> None:
    _ended[:] = _under_way
    while _answering:
        member, future = _answering.pop()
        future.result()
        member.on_end()
    _kept.clear()


class _LastHook(JoinHook):
    def post_hook(self, is_last_joiner: bool) -> None:
        _end()


@functools.cache
def _install() -> None:
    """A context may be open already, and has looked up its `__exit__`, but not what that calls."""
    count, terminate = _private.count_unjoined(Join), _private.terminate_join(Join)
    notify = Join.notify_join_context

    def count_unjoined(join: Any) -> Any:
        hooks = _private.join_hooks(join)
        if not isinstance(hooks[-1], _LastHook):
            hooks.append(_LastHook())
        _under_way[:] = [_private.join_config(one) for one in _private.joinables(join)]
        _leave()
        return count(join)

    def terminate_early(join: Any) -> None:
        try:
            terminate(join)
        finally:
            _end()

    def notify_context(joinable: Any) -> Any:
        config = _private.join_config(joinable)
        if not (config.enable and config.throw_on_early_termination):
            return notify(joinable)
        try:
            return notify(joinable)
        except RuntimeError as error:
            if "exhausted inputs" in str(error):
                _under_way[:] = [config]
                _leave()
                _end()
            raise

    _private.count_unjoined.set(Join, count_unjoined)
    _private.terminate_join.set(Join, terminate_early)
    Join.notify_join_context = staticmethod(notify_context)


class Joins:
    def __init__(
        self, found: Found, on_leave: Callable[[], Any], on_end: Callable[[], Any]
    ) -> None:
        """`on_leave` returns what answers the other ranks until all have run out of data."""
        self.on_leave, self.on_end = weakly(on_leave), weakly(on_end)
        self._wrappers = [weakref.ref(one) for one in found.wrappers]
        self._stale = [] if found.joins else [_private.join_config(one) for one in found.wrappers]
        if found.wrappers:
            _install()
            _members.add(self)

    @staticmethod
    def keep(owner: object) -> None:
        """The program may drop it as it leaves its loop, but it has yet to answer the others."""
        _kept.append(owner)

    @property
    def is_open(self) -> bool:
        alive = (one() for one in self._wrappers)
        configs = [_private.join_config(one) for one in alive if one is not None]
        over = {*map(id, self._stale), *map(id, _ended)}
        return any(one.enable and id(one) not in over for one in configs)
