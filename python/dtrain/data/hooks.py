"""Sends `iter(loader)` to the loader's follower, if it has one."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from dtrain.data import passes

_followers: weakref.WeakValueDictionary[tuple[type, int], Any] = weakref.WeakValueDictionary()
own_iter: dict[type, Callable[[Any], Any]] = {}
# Each is told of a DataLoader without a follower, before that begins a pass.
observers: weakref.WeakSet[Any] = weakref.WeakSet()


def is_followed(loader: Any) -> bool:
    found = _followers.get((DataLoader, id(loader)))
    return found is not None and found.inner() is loader


def watch_class(kind: Any) -> None:
    """Python looks `__iter__` up in the class, whose other objects behave as before."""
    if kind in own_iter:
        return
    own = own_iter[kind] = kind.__iter__

    @functools.wraps(own)
    def iterate(loader: Any) -> Any:
        if kind is DataLoader and not is_followed(loader):
            for observer in observers:
                observer.meet(loader)
        follower = _followers.get((kind, id(loader)))
        if follower is None or not (loader is follower.outer() or loader is follower.inner()):
            passes.release(loader)
            return own(loader)
        return follower.intercept(kind, loader, own)

    kind.__iter__ = iterate


def hook(kind: type, loader: Any, follower: Any) -> None:
    watch_class(kind)
    _followers[kind, id(loader)] = follower


def defining_class(loader: Any) -> type:
    return next(one for one in type(loader).__mro__ if "__iter__" in vars(one))


def follower_of(outer: Any) -> Any:
    found = _followers.get((defining_class(outer), id(outer)))
    return found if found is not None and found.outer() is outer else None
