"""Finds out how the program takes its batches, since a restart must fit that."""

from __future__ import annotations

import ctypes
import gc
import itertools
import sys
from collections.abc import Callable
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

from dtrain import _frames

_LIMITS = (itertools.islice, itertools.takewhile)
_WRAPPERS = frozenset([enumerate, zip, map, filter, itertools.cycle, *_LIMITS])
_COUNTERS = (type(iter(range(0))), itertools.count)


class Wrappers(NamedTuple):
    """What Python's own iterators do between the loader and the loop."""

    enumerates: list[Any]
    is_limited: bool = False  # They count the batches, and we cannot set that count.
    is_cycled: bool = False


_known: dict[tuple[Any, int], Wrappers] = {}


def _sources(wrapper: Any) -> list[Any]:
    found = gc.get_referents(wrapper)
    return [item for one in found for item in (one if type(one) is tuple else [one])]


def _around(batches: Any, frames: list[FrameType], objects: list[Any]) -> list[Any]:
    """Python shows no frame for an iterator that is written in C, so the collector finds them."""
    candidates = [one for one in objects if type(one) in _WRAPPERS]
    chain = [batches]

    def is_in_chain(source: Any) -> bool:
        if type(source) is GeneratorType:
            return source.gi_frame in frames
        return any(source is one for one in chain)

    while found := [one for one in candidates if any(map(is_in_chain, _sources(one)))]:
        chain += found
        candidates = [one for one in candidates if not any(one is other for other in found)]
    return chain[1:]


def wrappers_of(batches: Any, frames: list[FrameType]) -> Wrappers:
    if not frames:
        return Wrappers([])
    site = frames[-1].f_code, frames[-1].f_lasti
    known = _known.get(site)
    if known is not None and not known.enumerates:
        return known
    # An `enumerate` is nearly always as young as the pass.
    chain = _around(batches, frames, gc.get_objects(0) + gc.get_objects(1)) if known else []
    if enumerate not in map(type, chain):
        chain = _around(batches, frames, gc.get_objects())
    zipped = [source for one in chain if type(one) is zip for source in _sources(one)]
    found = Wrappers(
        [one for one in chain if type(one) is enumerate],
        any(type(one) in _LIMITS for one in chain) or any(type(one) in _COUNTERS for one in zipped),
        itertools.cycle in map(type, chain),
    )
    _known[site] = found._replace(enumerates=[None] * len(found.enumerates))
    return found


def count_of(counter: Any) -> int:
    return int(counter.__reduce__()[1][1])


def set_count(counter: Any, count: int) -> None:
    """An `enumerate` has no way to be moved on, so this writes its count where CPython keeps it."""
    field = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if field.value == count_of(counter):
        field.value = count
    if count_of(counter) != count:
        raise RuntimeError("dtrain cannot set the count of enumerate in this Python")


def is_loop(frame: FrameType) -> bool:
    return _frames.instruction_of(frame) == "FOR_ITER"


def at_next_yield(frame: FrameType, action: Callable[[Any], object]) -> bool:
    """Gives `action` what that generator yields. It cannot while a profiler is at work."""

    def watch(running: FrameType, event: str, value: Any) -> None:
        if event == "return" and id(running) == wanted:
            sys.setprofile(None)
            action(value)

    wanted = id(frame)
    if sys.getprofile() is not None:
        return False
    sys.setprofile(watch)
    return True
