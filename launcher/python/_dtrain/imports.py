"""Sees each module being loaded, without a finder or loader of ours that a program could meet."""

from __future__ import annotations

import sys

from _dtrain import TYPE_CHECKING, harmless

if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

observer: Any = None  # The standby's, which is told of each import's beginning and end.
_waiting: dict[str, Callable[[ModuleType], None]] = {}


def after(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Calls back with the module once it has been loaded, which may be now."""
    _waiting[name] = callback
    if name in sys.modules:
        _announce(name)


def _announce(name: str) -> None:
    with harmless:
        _waiting.pop(name)(sys.modules[name])


def install() -> None:
    machinery: Any = sys.modules["_frozen_importlib"]
    original = machinery._find_and_load_unlocked

    def load(name: str, *arguments: object, **options: object) -> object:
        # Most imports are of a package's own parts, which need no note.
        is_noted = observer is not None and name.partition(".")[0] not in observer.open_packages
        watching = observer if is_noted else None
        if watching is not None:
            watching.begin(name)
        try:
            module = original(name, *arguments, **options)
        finally:
            if watching is not None:
                watching.end(name)
        if name in _waiting:
            _announce(name)
        return module

    # Tracebacks and warnings pass over the frames of this file, and so over ours.
    load.__code__ = load.__code__.replace(co_filename=original.__code__.co_filename)
    machinery._find_and_load_unlocked = load
